"""The public Python API. Every front end is a client of it.

async with Dsh() as dsh:
    outcome = await dsh.start().run("Fix the failing test.")
"""

lazy from dsh_cli.api.dsh import Dsh
lazy from dsh_cli.api.tasks import Task
lazy from dsh_cli.config.options import Options
lazy from dsh_cli.core.agent import Agent
lazy from dsh_cli.core.errors import DshError, LimitError, ToolError, UsageError
lazy from dsh_cli.core.events import CallDelta, Changed, Notice, Progress, Question, ReasoningDelta, Retrying, TextDelta
lazy from dsh_cli.core.hooks import Hooks
lazy from dsh_cli.core.model import Model, ModelInfo, Request
lazy from dsh_cli.core.persona import Persona
lazy from dsh_cli.core.records import Call, Message, Note, Outcome, Reply, Spend, ToolResult, UserMessage
lazy from dsh_cli.core.registry import Finding
lazy from dsh_cli.core.report import Report
lazy from dsh_cli.core.storage.custom_store import MemoryStorage, Storage
lazy from dsh_cli.core.tools import Invocation, Result, Tool
lazy from dsh_cli.host.context import Context
lazy from dsh_cli.tree.data import Metadata
lazy from dsh_cli.tree.integration import Integration
lazy from dsh_cli.tree.nodes import Digest, Node, overlaps
lazy from dsh_cli.tree.profiles import Profile
lazy from dsh_cli.tree.tree import Tree
lazy from dsh_cli.tree.turns import TurnResult, TurnStream

__all__ = [
    "Agent",
    "Call",
    "CallDelta",
    "Changed",
    "Context",
    "Digest",
    "Dsh",
    "DshError",
    "Finding",
    "Hooks",
    "Integration",
    "Invocation",
    "LimitError",
    "MemoryStorage",
    "Message",
    "Metadata",
    "Model",
    "ModelInfo",
    "Node",
    "Note",
    "Notice",
    "Options",
    "Outcome",
    "Persona",
    "Profile",
    "Progress",
    "Question",
    "ReasoningDelta",
    "Reply",
    "Report",
    "Request",
    "Result",
    "Retrying",
    "Spend",
    "Storage",
    "Task",
    "TextDelta",
    "Tool",
    "ToolError",
    "ToolResult",
    "Tree",
    "TurnResult",
    "TurnStream",
    "UsageError",
    "UserMessage",
    "overlaps",
]
