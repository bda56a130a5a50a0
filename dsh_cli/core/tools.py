"""Wraps a Python function as a tool: its signature is the argument schema, and its docstring is the description."""

import contextlib
import functools
import inspect
import re
import warnings
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any, ClassVar, Literal, get_args, get_type_hints
from weakref import WeakKeyDictionary

from pydantic import BaseModel, ConfigDict, ValidationError, create_model
from pydantic.json_schema import GenerateJsonSchema, JsonSchemaValue
from pydantic_core import core_schema, from_json, to_json

from dsh_cli.core.errors import ErrorKind, ToolError, UsageError
from dsh_cli.core.persona import Persona
from dsh_cli.core.records import Call, FileChange, ToolResult, ToolSpec
from dsh_cli.util.threads import invoke_callback

if TYPE_CHECKING:
    from dsh_cli.core.agent import Agent

# Consecutive "read" calls run in parallel, and so do consecutive "delegate" calls, which start subagents.
# A "write" call runs alone.
ToolAccess = Literal["read", "write", "delegate"]

# What a tool does. Approvals, secret checks, instructions and the front ends act on this, not on the tool's name.
# A "shell" tool has the argument `command`, and may have `workdir`. A "read" or "edit" tool has `file_path`.
ToolKind = Literal[
    "shell", "read", "edit", "search", "fetch", "checklist", "question", "job_output", "subagent", "workflow", "other"
]

# A tool that declares no kind gets that of the built-in tool with its name, so a replacement keeps the same guards.
# The table also covers logged calls of tools that are not loaded.
DEFAULT_TOOL_KINDS: frozendict[str, ToolKind] = frozendict(
    bash="shell",
    read="read",
    write="edit",
    edit="edit",
    web_search="search",
    web_fetch="fetch",
    todo_write="checklist",
    ask_user="question",
    job_output="job_output",
    subagent="subagent",
    subagent_fork="subagent",
    workflow="workflow",
)

TOOL_NAME_PATTERN = re.compile(r"[a-zA-Z0-9_-]{1,64}")


def format_exit_status(exit_code: int) -> str:
    """Return the text that reports `exit_code` to the model at the end of a command's output."""
    return f"exit code: {exit_code}"


@dataclass(frozen=True)
class Result:
    """What a tool function returns if text is not enough. The fields are copied to the ToolResult."""

    text: str  # The text that the model receives.
    images: tuple[str, ...] = ()  # Images for the model, as data URLs.
    display: str = ""  # Text that only the user sees, such as a diff.
    exit_code: int | None = None  # The exit code of a shell command that ran to completion.
    error_kind: ErrorKind | None = None  # Set for the failures that callers treat specially.
    file_change: FileChange | None = None  # Set if the call changed a file; `display` then holds the diff.
    summary: str = ""  # A short description for the user, such as "12 lines".


@dataclass
class Invocation:
    """The context of a running call. A tool function receives it in every parameter that has this type."""

    agent: Agent
    call: Call
    progress: Callable[[], str] = str  # Returns the partial output to send to the model if the call is interrupted.


class Tool:
    """A function that the model can call. A synchronous function runs in a thread."""

    def __init__(
        self,
        function: Callable[..., Any],
        *,
        name: str | None = None,
        description: str | None = None,
        access: ToolAccess | Callable[[dict[str, Any]], ToolAccess] = "write",
        kind: ToolKind | None = None,
        on_request: bool = False,
        optional: bool = False,
        listed: Callable[[Persona], bool] = lambda persona: True,
        writes: Callable[[Agent, dict[str, Any]], Path] | None = None,
        schema: dict[str, Any] | None = None,
        cwd: Callable[[Agent], Path] = lambda agent: agent.cwd,
    ) -> None:
        """The keyword arguments are documented in docs/plugins.md. Raise UsageError if one is invalid."""
        self.name = name or function.__name__
        if not TOOL_NAME_PATTERN.fullmatch(self.name):
            raise UsageError(f"Invalid tool name {self.name!r}. Use up to 64 ASCII letters, digits, _ and -.")
        if not callable(access) and access not in get_args(ToolAccess):
            valid_values = ", ".join(get_args(ToolAccess))
            raise UsageError(f"The tool {self.name} has the unknown access {access!r}. Use one of: {valid_values}.")
        if kind is not None and kind not in get_args(ToolKind):
            valid_values = ", ".join(get_args(ToolKind))
            raise UsageError(f"The tool {self.name} has the unknown kind {kind!r}. Use one of: {valid_values}.")
        self.kind: ToolKind = kind or DEFAULT_TOOL_KINDS.get(self.name, "other")
        self.optional = optional  # If true, the tool is not added to a session that started without it.
        self.writes = writes  # Returns the only file that a call changes, so that undo need not scan the workspace.
        self.cwd = cwd
        self._function = function
        self._access = access
        self._requires_explicit_listing = on_request
        self._persona_filter = listed
        signature = _ToolSignature.from_function(function)
        self._invocation_parameters = signature.invocation_parameters
        self._arguments_model: type[BaseModel] | None = None  # None if the tool has an explicit `schema`.
        if schema is None:
            self._arguments_model, schema = signature.model_and_schema
        self.spec = ToolSpec(self.name, " ".join((description or function.__doc__ or "").split()), schema)

    def is_listed(self, persona: Persona) -> bool:
        """Return whether the tool's `listed` and `on_request` arguments offer it to `persona`."""
        if not self._persona_filter(persona):
            return False
        return not self._requires_explicit_listing or persona.lists_tool_by_name(self.name)

    def parse_arguments(self, arguments: str) -> dict[str, Any]:
        """Convert the JSON text `arguments` to keyword arguments for the function. Raise ToolError if it is invalid."""
        if self._arguments_model is None:
            return {"arguments": from_json(arguments)}
        fields = self._arguments_model.model_fields
        # Some models send null for each optional argument that they omit.
        values = {
            name: value
            for name, value in from_json(arguments).items()
            if value is not None or name not in fields or fields[name].is_required()
        }
        try:
            return dict(self._arguments_model.model_validate(values))
        except ValidationError as error:
            parameter_names = ", ".join(fields) or "none"
            details = format_validation_errors(error)
            raise ToolError(f"Invalid arguments ({details}). Parameters of {self.name}: {parameter_names}.") from None

    def get_access(self, arguments: dict[str, Any]) -> ToolAccess:
        """Return the access of a call with `arguments`. Assume "write" if the `access` function fails."""
        with contextlib.suppress(Exception):
            access = self._access(arguments) if callable(self._access) else self._access
            if access in get_args(ToolAccess):
                return access
        return "write"

    async def run(self, invocation: Invocation, arguments: dict[str, Any]) -> Result:
        """Call the function with the parsed `arguments`, and return its value as a Result."""
        injected_arguments = dict.fromkeys(self._invocation_parameters, invocation)
        value = await invoke_callback(functools.partial(self._function, **arguments, **injected_arguments))
        return coerce_result_fields(_convert_to_result(value))


def _convert_to_result(value: Any) -> Result:
    if isinstance(value, Result):
        return value
    if value is None:
        return Result("")
    if isinstance(value, dict | list):
        return Result(to_json(value, fallback=str).decode())
    return Result(value)


def coerce_result_fields(result: Result | ToolResult) -> Result:
    """Copy a plugin's `result` to a plain Result with the declared types. Other types would make the log unreadable.

    `dataclasses.replace` is unsuitable, because a subclass may have more fields or its own constructor.
    """
    return Result(
        text=str(result.text),
        images=tuple(map(str, result.images or ())),
        display=str(result.display or ""),
        exit_code=int(result.exit_code) if isinstance(result.exit_code, int) else None,
        error_kind=coerce_error_kind(result.error_kind),
        file_change=result.file_change if result.file_change in get_args(FileChange) else None,
        summary=str(result.summary or ""),
    )


def coerce_error_kind(error_kind: ErrorKind | None) -> ErrorKind | None:
    """Return None if a plugin has set `error_kind` to a value that the log cannot store."""
    return error_kind if error_kind in get_args(ErrorKind) else None


class _ToolSignature:
    """The parameters of a tool function: those that receive the Invocation, and those that the model supplies."""

    _method_cache: ClassVar[WeakKeyDictionary[Any, _ToolSignature]] = WeakKeyDictionary()

    def __init__(self, function: Callable[..., Any]) -> None:
        hints = get_type_hints(function, include_extras=True)
        parameters = inspect.signature(function).parameters
        self.invocation_parameters = [name for name in parameters if hints.get(name) is Invocation]
        self._field_definitions: dict[str, Any] = {}
        for name, parameter in parameters.items():
            is_variadic = parameter.kind in (parameter.VAR_POSITIONAL, parameter.VAR_KEYWORD)
            if is_variadic or name in self.invocation_parameters:
                continue
            annotation = hints.get(name, _infer_type_from_default(parameter.default))
            default = ... if parameter.default is parameter.empty else parameter.default
            self._field_definitions[name] = (annotation, default)

    @classmethod
    def from_function(cls, function: Callable[..., Any]) -> _ToolSignature:
        """Inspect `function`. Methods are cached, since a batch or an editor loads the same plugins many times."""
        if not inspect.ismethod(function):
            return cls(function)
        if cached_signature := cls._method_cache.get(function.__func__):
            return cached_signature
        return cls._method_cache.setdefault(function.__func__, cls(function))

    @functools.cached_property
    def model_and_schema(self) -> tuple[type[BaseModel], dict[str, Any]]:
        """The pydantic model that validates the arguments, and its JSON Schema."""
        config = ConfigDict(extra="forbid", coerce_numbers_to_str=True)
        # pydantic warns about a parameter such as `json`, whose name shadows an attribute of BaseModel.
        with warnings.catch_warnings(action="ignore"):
            model: type[BaseModel] = create_model("Arguments", __config__=config, **self._field_definitions)
        return model, model.model_json_schema(schema_generator=_CompactSchemaGenerator)


def format_validation_errors(error: ValidationError, root_name: str = "") -> str:
    """Describe the first five errors for the model. `root_name` is the location of an error that has no field."""
    descriptions = []
    for details in error.errors()[:5]:
        location = ".".join(map(str, details["loc"])) or root_name
        descriptions.append(f"{location}: {details['msg']}")
    return "; ".join(descriptions)


def _infer_type_from_default(default: Any) -> type:
    return type(default) if isinstance(default, int | float) else str


class _CompactSchemaGenerator(GenerateJsonSchema):
    """Omits titles, null alternatives and falsy defaults, which would only add tokens to every request."""

    def generate(self, schema: core_schema.CoreSchema, mode: Any = "validation") -> JsonSchemaValue:
        json_schema = super().generate(schema, mode)
        definitions = json_schema.pop("$defs", {})
        for model_schema in (json_schema, *definitions.values()):
            model_schema.pop("title", None)
            model_schema.pop("additionalProperties", None)
        inlined_schema: JsonSchemaValue = _inline_references(json_schema, definitions)
        return inlined_schema

    def field_title_should_be_set(self, schema: Any) -> bool:
        return False

    def nullable_schema(self, schema: core_schema.NullableSchema) -> JsonSchemaValue:
        return self.generate_inner(schema["schema"])

    def default_schema(self, schema: core_schema.WithDefaultSchema) -> JsonSchemaValue:
        if schema.get("default"):
            return super().default_schema(schema)
        return self.generate_inner(schema["schema"])


def _inline_references(node: Any, definitions: dict[str, Any]) -> Any:
    """Replace each `$ref` in `node` with its definition, since some servers do not support `$ref`.

    A recursive reference is replaced with an empty schema, which accepts any value.
    """
    if isinstance(node, list):
        return [_inline_references(item, definitions) for item in node]
    if not isinstance(node, dict):
        return node
    if "$ref" not in node:
        return {key: _inline_references(value, definitions) for key, value in node.items()}
    sibling_keywords = dict(node)
    definition_name = sibling_keywords.pop("$ref").rpartition("/")[2]
    remaining_definitions = dict(definitions)
    definition = remaining_definitions.pop(definition_name, {})
    return _inline_references(definition | sibling_keywords, remaining_definitions)
