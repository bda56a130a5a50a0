"""Converts termination signals into a graceful shutdown."""

import asyncio
import os
import signal
from collections.abc import Callable


class ShutdownSignalHandler:
    """Calls `request_shutdown` on the first signal, and exits the process immediately on the second.

    The forced exit is safe: the session log is already written, and a watchdog terminates the running commands.
    """

    def __init__(self, request_shutdown: Callable[[], object], *signal_numbers: signal.Signals) -> None:
        self.exit_code: int | None = None  # 128 plus the number of the first signal, once one has arrived.
        self.on_forced_exit: Callable[[], object] = lambda: None
        self.should_ignore: Callable[[int], bool] = lambda signal_number: False
        self._request_shutdown = request_shutdown
        for signal_number in signal_numbers:
            # A signal that is already ignored, such as SIGHUP under nohup, stays ignored.
            if signal.getsignal(signal_number) is not signal.SIG_IGN:
                asyncio.get_running_loop().add_signal_handler(signal_number, self._handle_signal, signal_number)

    def _handle_signal(self, signal_number: int) -> None:
        if self.should_ignore(signal_number):
            return
        if self.exit_code:
            self.on_forced_exit()
            os._exit(self.exit_code)
        self.exit_code = 128 + signal_number
        self._request_shutdown()
