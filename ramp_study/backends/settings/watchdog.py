"""Restores settings however a run ends: signal handling, and the watchdog process."""

import logging
import os
import signal
import subprocess
import sys
import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager, suppress
from types import FrameType

import msgspec

from ramp_study.backends.settings.changes import JournalEntry
from ramp_study.backends.settings.journal import FileJournal, lock_watchdog
from ramp_study.backends.worker_process import start_detached_module
from ramp_study.core.errors import GpuError, RampStudyError

# Batch schedulers announce a job's end with SIGUSR1, SIGUSR2 or SIGXCPU.
_TERMINATING_NAMES = ("SIGTERM", "SIGHUP", "SIGQUIT", "SIGUSR1", "SIGUSR2", "SIGXCPU", "SIGBREAK")
_TERMINATING = [signal.Signals[name] for name in _TERMINATING_NAMES if hasattr(signal, name)]
ENDING_SIGNALS = [signal.SIGINT, *_TERMINATING]

_READY = b"ready"

_logger = logging.getLogger(__name__)


def interrupt_on_termination() -> AbstractContextManager[None]:
    """Turn terminating signals into KeyboardInterrupt, so that they unwind as Ctrl-C does."""
    return _set_signal_handler(signal.default_int_handler, _TERMINATING)


def ignore_all_signals() -> None:
    """Ignore every signal that can be ignored, for the rest of this process."""
    for number in signal.valid_signals():
        with suppress(OSError):  # SIGKILL and SIGSTOP
            signal.signal(number, signal.SIG_IGN)


@contextmanager
def defer_signals() -> Iterator[None]:
    """Deliver Ctrl-C and terminating signals only when the block is over."""
    received: list[int] = []
    try:
        with _set_signal_handler(lambda number, _frame: received.append(number), ENDING_SIGNALS):
            yield
    finally:
        for number in received:
            signal.raise_signal(number)


@contextmanager
def _set_signal_handler(handler: Callable[[int, FrameType | None], object], numbers: Sequence[int]) -> Iterator[None]:
    with ExitStack() as handlers:
        if threading.current_thread() is threading.main_thread():
            for number in numbers:
                previous = signal.getsignal(number)
                # A signal that is ignored, as under nohup, stays so. None is a C handler, which cannot be restored.
                if previous not in (signal.SIG_IGN, None):
                    handlers.callback(signal.signal, number, previous)
                    signal.signal(number, handler)
        yield


class WatchdogJournal(FileJournal):
    """A journal with a watchdog process while it has an entry. `module`, given the UUID, calls `run_watchdog`."""

    def __init__(self, uuid: str, module: str) -> None:
        super().__init__(uuid)
        self._module, self._uuid = module, uuid
        self._sent_entry: JournalEntry | None = None
        self._watchdog: subprocess.Popen[bytes] | None = None

    def save(self, entry: JournalEntry) -> None:
        if self._watchdog is None or self._watchdog.poll() is not None:
            self._start_watchdog()
        self._send_entry(entry)
        super().save(entry)

    def _send_entry(self, entry: JournalEntry) -> None:
        """Give the watchdog its own copy of `entry`, since the journal file can be deleted."""
        if entry == self._sent_entry:
            return
        assert self._watchdog
        assert self._watchdog.stdin
        try:
            self._watchdog.stdin.write(msgspec.json.encode(entry) + b"\n")
            self._watchdog.stdin.flush()
        except OSError as error:
            raise GpuError(f"cannot write to the settings watchdog: {error.strerror}; try again") from None
        self._sent_entry = entry

    def clear(self) -> None:
        super().clear()
        self.close()

    def close(self) -> None:
        if self._watchdog:
            with suppress(OSError), self._watchdog as watchdog:  # closes the pipes and waits
                watchdog.kill()
            self._watchdog = self._sent_entry = None

    def _start_watchdog(self) -> None:
        self.close()
        try:
            self._watchdog = start_detached_module(self._module, self._uuid)
        except OSError as error:
            raise GpuError(f"cannot start the settings watchdog: {error}; try again") from None
        if not any(line.strip() == _READY for line in self._watchdog.stdout or ()):
            self.close()
            raise GpuError("the settings watchdog did not start; check that ramp_study is fully installed")
        _logger.debug("started the watchdog process, pid %d", self._watchdog.pid)


def run_watchdog(uuid: str, recover: Callable[[JournalEntry | None], list[str]]) -> None:
    """Wait for the parent to die, then `recover`. A parent that has restored kills this process first."""
    # Schedulers signal every process of a job, and may kill the run before it has restored.
    ignore_all_signals()
    try:
        with lock_watchdog(uuid):
            try:
                os.write(sys.stdout.fileno(), _READY + b"\n")
            except OSError:
                return  # the parent died before its first change, so any journal belongs to another run
            entry = None
            for message in sys.stdin.buffer:
                if message.endswith(b"\n"):  # otherwise the parent died while writing, before its setter call
                    entry = msgspec.json.decode(message, type=JournalEntry)
            lines = recover(entry)
    except RampStudyError as error:
        lines = [str(error)]
    with suppress(OSError):  # the terminal may have closed with the run
        for line in lines:
            print(f"ramp-study: {line}", file=sys.stderr)
