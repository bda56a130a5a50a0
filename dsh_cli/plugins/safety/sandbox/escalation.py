"""Parsing the `outside_sandbox` tool argument, which the tools and the approval check must interpret identically."""

import re
from typing import Annotated

from pydantic import BeforeValidator

_NEGATIVE_VALUE_PATTERN = re.compile(
    r"(?i)(?:no|false|none|null|nil|0|n/?a|not (?:needed|required|applicable)|否|无|不需要)?"
)


def parse_escalation_reason(value: object) -> str:
    """Return `value` as the model's reason for leaving the sandbox, or "" if the call stays in the sandbox.

    Some models set every optional argument, and pass a value such as "no" for this one.
    """
    reason = str(value)
    if _NEGATIVE_VALUE_PATTERN.fullmatch(reason.strip(" \n.。-")):
        return ""
    return reason


EscalationReason = Annotated[str, BeforeValidator(parse_escalation_reason)]
