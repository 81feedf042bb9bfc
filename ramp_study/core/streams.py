"""Standard streams whose write errors cannot interrupt a command."""

import errno
import os
import sys
from collections.abc import Callable
from contextlib import suppress
from typing import Any, TextIO

# Windows reports a pipe without a reader as EINVAL.
_CLOSED_PIPE_ERRNOS = (errno.EPIPE, errno.EINVAL) if sys.platform == "win32" else (errno.EPIPE,)


class GuardedStream:
    """Discards output after a write error. `error` keeps that error, unless the reader only closed the pipe."""

    def __init__(self, stream: TextIO | None) -> None:
        """`stream` is None if the process started with that file descriptor closed."""
        self._stream = stream or open(os.devnull, "w", encoding="utf-8")  # noqa: PTH123, SIM115
        self.error: OSError | None = None

    def __getattr__(self, name: str) -> Any:
        return getattr(self._stream, name)

    def write(self, text: str) -> int:
        self._call_guarded(lambda: self._stream.write(text))
        return len(text)

    def flush(self) -> None:
        self._call_guarded(self._stream.flush)

    def _call_guarded(self, operation: Callable[[], object]) -> None:
        try:
            operation()
        except OSError as error:
            if error.errno not in _CLOSED_PIPE_ERRNOS:
                self.error = error
            # Drain the buffer, or the interpreter's flush at exit fails and changes the exit code to 120.
            with suppress(OSError), open(os.devnull, "wb") as null_device:  # noqa: PTH123
                os.dup2(null_device.fileno(), self._stream.fileno())
                self._stream.flush()

    def flush_and_describe_error(self) -> str | None:
        self.flush()
        return f"cannot write the output: {self.error.strerror}" if self.error else None
