"""The session tree options that a persona file can also set.

A branch is a session that is forked from another, and a profile is a persona that is used for a new branch.
Consolidation summarizes one session into its session memory. Integration compares the session memories of a session's
branches. A trigger is an event that starts either of them automatically.
"""

from typing import Annotated, Any, Literal

from pydantic import BeforeValidator, Field, NonNegativeInt, PositiveInt

from dsh_cli.config.options import Options

# Whether a profile's prompt goes before or after the value of `--system-prompt`, or replaces it ("preset").
PromptMode = Literal["prepend", "append", "preset"]
# The history that a new branch starts with: nothing, a copy of the source session's messages, or a summary of them.
ContextKind = Literal["none", "inherit", "summary"]
# "onSwitch" fires when the user moves to another session of the tree, and "onLeave" whenever the session is closed.
TreeTrigger = Literal["manual", "everyNTurns", "onSwitch", "onArchive", "onLeave"]
PROFILE_ONLY_KEYS = ("systemPromptMode", "context")  # Persona keys that apply only when a branch is forked.
_STRING_AS_LIST = BeforeValidator(lambda value: [value] if isinstance(value, str) else value)


class ConsolidationOptions(Options):
    """When and how a session is consolidated into its session memory."""

    trigger: Annotated[tuple[TreeTrigger, ...], _STRING_AS_LIST] = Field(
        ("manual",),
        description="When to consolidate: one or more of `manual`, `everyNTurns`, `onSwitch`, `onArchive`, `onLeave`.",
    )
    every_n_turns: PositiveInt = Field(3, description="The interval, in turns, of the `everyNTurns` trigger.")
    prompt: str = Field("", description="What the session memory should contain. Replaces the default instructions.")
    json_schema: dict[str, Any] | None = Field(
        None, alias="schema", description="A JSON Schema for the session memory. Without one, it is plain text."
    )


class IntegrationOptions(Options):
    """When and how the branches of a session are integrated."""

    trigger: Annotated[tuple[TreeTrigger | Literal["afterConsolidate"], ...], _STRING_AS_LIST] = Field(
        ("manual",), description="When to integrate: any of the consolidation triggers, or `afterConsolidate`."
    )
    every_n_turns: PositiveInt = Field(3, description="The interval, in turns, of the `everyNTurns` trigger.")
    prompt: str = Field("", description="What to look for across branches. Replaces the default instructions.")


class SplitGuardOptions(Options):
    """Limits on how often the model may create a branch."""

    min_turns: NonNegativeInt = Field(3, description="Completed turns required before the model may create a branch.")
    cooldown_turns: NonNegativeInt = Field(5, description="Minimum turns between two branches that the model creates.")


class TreeOptions(Options):
    """The options shared by the tree plugin and persona files."""

    consolidation: ConsolidationOptions = Field(
        default_factory=ConsolidationOptions.model_construct, description="Options for updating the session memory."
    )
    integration: IntegrationOptions = Field(
        default_factory=IntegrationOptions.model_construct, description="Options for comparing a session's branches."
    )
    split_guard: SplitGuardOptions = Field(
        default_factory=SplitGuardOptions.model_construct, description="Limits on the `create_session` tool."
    )
    branch_persona: str = Field("", description="The default profile for new branches.")
