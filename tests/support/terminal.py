"""Runs dsh on a pseudo-terminal, and reads its screen through a terminal emulator."""

import contextlib
import os
import termios
import time

import pexpect
import pyte
from pexpect.fdpexpect import fdspawn

ENTER = "\r"
ESC = "\x1b"
TAB = "\t"
UP = "\x1b[A"
DOWN = "\x1b[B"
# Text that resembles Rich markup, followed by the escape sequences that clear the screen and set the window title.
TERMINAL_INJECTION_TEXT = "[/tmp/x] list[str] \x1b[2J\x1b]0;title\x07"


def encode_ctrl_key(letter):
    """Return the control character for Ctrl and `letter`."""
    return chr(ord(letter) & 0x1F)


def encode_paste(text):
    """Return `text` as a bracketed paste."""
    return f"\x1b[200~{text}\x1b[201~"


class PseudoTerminal:
    """A terminal that runs `dsh *arguments` with the additional environment variables `env`.

    The screen is updated only by `read_output` and the methods that wait.
    """

    def __init__(self, harness, arguments, columns=80, rows=24, cold=False, **env):
        self.screen = pyte.HistoryScreen(columns, rows, history=5_000)
        self.stream = pyte.Stream(self.screen)
        self.raw_output = ""  # All output so far, including escape sequences.
        # The slave stays open here, because reading the master fails while no process has the slave open.
        master_descriptor, self._slave_descriptor = os.openpty()
        termios.tcsetwinsize(master_descriptor, (rows, columns))
        self.pty_master = fdspawn(master_descriptor, encoding="utf-8")
        extra_env = {"TERM": "xterm-256color"} | env
        device_path = os.ttyname(self._slave_descriptor)
        self.process = harness.fork_cli(*arguments, extra_env=extra_env, terminal=device_path, cold=cold)

    def close(self):
        """Close both ends of the pseudo-terminal."""
        self.pty_master.close()
        os.close(self._slave_descriptor)

    @property
    def lines(self):
        """The lines of the scrollback and the screen, without trailing spaces."""
        columns = range(self.screen.columns)
        scrollback_lines = ["".join(row[column].data for column in columns) for row in self.screen.history.top]
        return [line.rstrip() for line in (*scrollback_lines, *self.screen.display)]

    @property
    def text(self):
        """The `lines`, joined by newlines."""
        return "\n".join(self.lines)

    def read_output(self):
        """Feed one read of output to the emulator, waiting up to 30 ms for it."""
        with contextlib.suppress(pexpect.TIMEOUT, pexpect.EOF):
            output = self.pty_master.read_nonblocking(size=65_536, timeout=0.03)
            self.raw_output += output
            self.stream.feed(output)

    def wait_until(self, condition):
        """Read output until `condition()` is true. After 30 seconds, fail with `text` as the message."""
        deadline = time.monotonic() + 30
        while not condition():
            assert time.monotonic() < deadline, self.text
            self.read_output()

    def read_for_seconds(self, seconds):
        """Read output until `seconds` have elapsed."""
        deadline = time.monotonic() + seconds
        self.wait_until(lambda: time.monotonic() > deadline)

    def wait_for_text(self, *texts):
        """Wait until the scrollback and the screen contain all of `texts`."""

        def has_all_texts():
            terminal_text = self.text
            return all(text in terminal_text for text in texts)

        self.wait_until(has_all_texts)

    def press_keys(self, *keys):
        """Send each of `keys`, which may be any string, in a separate write."""
        for key in keys:
            time.sleep(0.05)  # Without a delay, dsh would treat consecutive keys as one paste.
            self.pty_master.send(key)

    def wait_for_input_line(self, text):
        """Wait until the cursor's line equals `text`. The cursor is in the editor only while no turn is running."""
        self.wait_until(lambda: self.screen.display[self.screen.cursor.y].rstrip() == text.rstrip())

    def wait_for_prompt(self):
        """Wait for the status line and an empty input line."""
        self.wait_for_text("% context")
        self.wait_for_input_line("›")

    def submit_line(self, line):
        """Wait for the prompt, then type `line` and press Enter."""
        self.wait_for_prompt()
        self.press_keys(line + ENTER)

    def select_option(self, option):
        """Wait for a dialog that has the option labelled `option`, and press its number key."""

        def find_option_number():
            for row in self.screen.display:
                if row.rstrip().endswith(f"  {option}"):
                    return row.split()[0]
            return None

        self.wait_until(find_option_number)
        self.read_for_seconds(0.9)  # A dialog accepts a key only after an interval without input.
        self.press_keys(find_option_number())

    def wait_for_exit(self):
        """Read output until dsh exits, and return its exit code."""
        self.wait_until(lambda: self.process.poll() is not None)
        self.read_output()
        return self.process.returncode

    def exit_repl(self):
        """Press Ctrl-D at the prompt, and return the exit code."""
        self.wait_for_prompt()
        self.press_keys(encode_ctrl_key("d"))
        return self.wait_for_exit()
