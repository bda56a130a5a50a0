"""The options of the mcp entry."""

from typing import Literal, Self

from pydantic import ConfigDict, Field, PositiveInt, model_validator

from dsh_cli.config.options import Options


class McpServerOptions(Options):
    model_config = ConfigDict(coerce_numbers_to_str=True)

    command: str = Field("", description="The executable of a stdio server.")
    args: tuple[str, ...] = Field((), description="The arguments of `command`.")
    env: dict[str, str] = Field(
        default_factory=dict, description="Environment variables to add to those that shell commands receive."
    )
    cwd: str = Field(
        "",
        description="Where `command` runs. Defaults to the working directory, or that of a project's `.mcp.json`.",
    )
    url: str = Field("", description="The URL of an HTTP server.")
    headers: dict[str, str] = Field(
        default_factory=dict, description="HTTP headers to send to the server, such as `Authorization`."
    )
    type: Literal["stdio", "http", "streamable-http", "sse"] | None = Field(
        None, description="The transport. Required only for `sse`, the older HTTP transport."
    )
    disabled: bool = Field(False, description="Disables the server.")

    @model_validator(mode="after")
    def _validate_transport(self) -> Self:
        if not self.disabled and bool(self.command) == bool(self.url):
            raise ValueError("set exactly one of command and url")
        return self


class Config(Options):
    servers: dict[str, McpServerOptions] = Field(
        default_factory=dict,
        description="The servers, by name. Each overrides a server of the same name in `.mcp.json`.",
    )
    read_files: bool = Field(True, description="Whether `.mcp.json` files are read.")
    start_timeout_ms: PositiveInt = Field(
        15_000, description="How long the first model request waits for the servers, counted from their start."
    )
    call_timeout_ms: PositiveInt = Field(120_000, description="The timeout of one tool call.")
