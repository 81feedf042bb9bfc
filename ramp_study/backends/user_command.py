"""Runs the user's command with this process's standard streams, forwarding signals and its exit code."""

import os
import shutil
import signal
import subprocess
import sys
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress

from ramp_study.core.errors import InputError

_FORWARDED_SIGNALS = ("SIGINT", "SIGQUIT", "SIGBREAK", "SIGTERM", "SIGHUP", "SIGUSR1", "SIGUSR2")
_KEYBOARD_SIGNALS = ("SIGINT", "SIGQUIT", "SIGBREAK")


class UserCommand:
    """With empty `arguments` it runs nothing, and ends at the first signal."""

    def __init__(self, arguments: Sequence[str]) -> None:
        self._arguments, self._has_received_signal = arguments, False
        self._process: subprocess.Popen[bytes] | None = None
        self._program = shutil.which(arguments[0]) if arguments else None
        if arguments and not self._program:
            raise InputError(f"cannot run {arguments[0]!r}: there is no such program, or it is not executable")

    @contextmanager
    def run(self) -> Iterator[None]:
        """Start the command, and wait for it at the end of the block, even after an exception."""
        with ExitStack() as handlers:
            for number in (signal.Signals[name] for name in _FORWARDED_SIGNALS if hasattr(signal, name)):
                # A signal that is ignored, as under nohup, stays ignored for the command too.
                if signal.getsignal(number) not in (signal.SIG_IGN, None):
                    handlers.callback(signal.signal, number, signal.signal(number, self._handle_signal))
            if self._program and not self._has_received_signal:
                self._start()
                handlers.callback(self._wait)
            yield

    def _start(self) -> None:
        try:
            # The command inherits open descriptors, such as a shell's <(...).
            self._process = subprocess.Popen(self._arguments, executable=self._program, close_fds=False)
        except OSError as error:
            raise InputError(f"cannot run {self._arguments[0]!r}: {error.strerror}") from None
        if self._has_received_signal:  # while it was starting
            self._process.terminate()

    def _wait(self) -> None:
        if self._process:
            self._process.wait()

    def _handle_signal(self, number: int, _frame: object) -> None:
        self._has_received_signal = True
        # The terminal has already signalled the command, and a second Ctrl-C would interrupt its clean-up.
        if self._process and not (signal.Signals(number).name in _KEYBOARD_SIGNALS and _is_foreground_process()):
            self._process.send_signal(number)

    @property
    def has_ended(self) -> bool:
        return self._process.poll() is not None if self._process else self._has_received_signal

    @property
    def exit_code(self) -> int:
        """The command's exit code as a shell reports it: 128 + N after signal N."""
        if not self._process:
            return 128 + signal.SIGINT if self._program else 0  # a signal preceded the start
        code = self._process.returncode
        return 128 - code if code < 0 else code


def _is_foreground_process() -> bool:
    if sys.platform == "win32":
        return True
    with suppress(OSError), open(os.ctermid(), "rb", buffering=0) as terminal:  # noqa: PTH123
        return os.tcgetpgrp(terminal.fileno()) == os.getpgrp()
    return False
