"""Converts dsh errors to JSON-RPC errors. Editors display only the message, so it states the cause and the fix."""

import functools
from collections.abc import Awaitable, Callable

from acp import RequestError

from dsh_cli.api import DshError
from dsh_cli.api.internal import MissingKeyError, TurnStatus
from dsh_cli.util.paths import get_user_config_directory

INVALID_PARAMS = -32602
RESOURCE_NOT_FOUND = -32002
_INTERNAL_ERROR = -32603
_AUTH_REQUIRED = -32000


def build_request_error(status: TurnStatus, message: str) -> RequestError:
    error_code = INVALID_PARAMS if status == "misconfigured" else _INTERNAL_ERROR
    return RequestError(error_code, message, {"status": status})


def translate_errors[**P, T](method: Callable[P, Awaitable[T]]) -> Callable[P, Awaitable[T]]:
    """Decorate a protocol method so that it raises RequestError in place of DshError."""

    @functools.wraps(method)
    async def call_method(*args: P.args, **kwargs: P.kwargs) -> T:
        try:
            return await method(*args, **kwargs)
        except MissingKeyError:
            env_path = get_user_config_directory() / ".env"
            raise RequestError(
                _AUTH_REQUIRED,
                f"No API key is set. Add the line DEEPSEEK_API_KEY=sk-... to {env_path}, or run `dsh` "
                "in a terminal to enter and save a key. Then try again.",
            ) from None
        except DshError as error:
            raise build_request_error(error.status, str(error)) from None

    return call_method
