"""Worker processes: each serves the methods of one object, and ends with its parent."""

import ctypes
import logging
import os
import pickle
import queue
import signal
import subprocess
import sys
import tempfile
import threading
import traceback
from collections.abc import Callable, Mapping
from contextlib import suppress
from importlib import import_module
from pathlib import Path
from typing import IO, Any, NamedTuple, Self, cast

from ramp_study.core.errors import RampStudyError, WorkerError, WorkerTimeoutError

_MODULE = "ramp_study.backends.worker_process"
_DEFAULT_TIMEOUT_S = 120.0
_EXIT_TIMEOUT_S = 30
_MAX_STDERR_BYTES = 16_384
_PR_SET_PDEATHSIG = 1

_logger = logging.getLogger(_MODULE)
_package_logger = logging.getLogger("ramp_study")


class _Request(NamedTuple):
    method_name: str
    arguments: tuple[object, ...]
    log_level: int


class _LogEntry(NamedTuple):
    logger_name: str
    level: int
    message: str


class _Reply(NamedTuple):
    result: object
    error: RampStudyError | None
    log_entries: list[_LogEntry]


def start_detached_module(
    module: str, *arguments: str, variables: Mapping[str, str | None] | None = None, stderr: IO[bytes] | None = None
) -> subprocess.Popen[bytes]:
    """Start `python -m module` with pipes for stdin and stdout. A variable that is None is unset in the process."""
    environment = {**os.environ, **(variables or {}), "PYTHONPATH": os.pathsep.join(sys.path)}

    def start_process(creation_flags: int = 0) -> subprocess.Popen[bytes]:
        return subprocess.Popen(
            [sys.executable, "-P", "-m", module, *arguments],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=stderr,
            env={name: value for name, value in environment.items() if value is not None},
            start_new_session=True,
            creationflags=creation_flags,
        )

    if sys.platform == "win32":
        # Windows ignores start_new_session. CREATE_NO_WINDOW gives the process a console of its own.
        flags = subprocess.CREATE_NO_WINDOW | subprocess.CREATE_NEW_PROCESS_GROUP
        with suppress(PermissionError):  # the job object, such as an SSH session's, forbids breakaway
            return start_process(flags | subprocess.CREATE_BREAKAWAY_FROM_JOB)
        return start_process(flags)
    return start_process()


def _start_reader(stream: IO[bytes], messages: queue.SimpleQueue[Any], on_end: Callable[[], None]) -> None:
    """Start a thread that unpickles `stream` into `messages`, and then calls `on_end`."""

    def read_messages() -> None:
        with suppress(EOFError, OSError, ValueError, pickle.UnpicklingError):
            while True:
                messages.put(pickle.load(stream))
        on_end()

    threading.Thread(target=read_messages, daemon=True).start()


class WorkerProcess[Service]:
    """A process that holds one instance of `Service`.

    multiprocessing would import the user's main script again, and share its Ctrl-C.
    """

    def __init__(self, service_type: type[Service], variables: Mapping[str, str | None] | None = None) -> None:
        """`variables` are added to the process's environment; one that is None is removed from it."""
        module = service_type.__module__
        self._name = module.rpartition(".")[2]
        self._stderr = tempfile.TemporaryFile()  # noqa: SIM115
        self._process = start_detached_module(
            _MODULE, module, service_type.__name__, variables=variables, stderr=self._stderr
        )
        _logger.debug("started the %s process, pid %d, with variables %s", self._name, self._process.pid, variables)
        self._replies: queue.SimpleQueue[_Reply | None] = queue.SimpleQueue()
        assert self._process.stdout
        _start_reader(self._process.stdout, self._replies, on_end=lambda: self._replies.put(None))

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_exception: object) -> None:
        self.stop()

    def call[*Arguments, Result](
        self,
        method: Callable[[Service, *Arguments], Result],
        *arguments: *Arguments,
        timeout_s: float = _DEFAULT_TIMEOUT_S,
    ) -> Result:
        """Call `method`, an unbound method of `Service`, in the process and return its result.

        Raises:
            RampStudyError: As the method raised it, with the process's traceback as a note.
            WorkerError: The method raised any other exception, or the process died.
            WorkerTimeoutError: There was no reply within `timeout_s`.
        """
        assert self._process.stdin
        with suppress(OSError):  # a dead process is reported below, with its stderr
            pickle.dump(_Request(method.__name__, arguments, _package_logger.getEffectiveLevel()), self._process.stdin)
            self._process.stdin.flush()
        try:
            reply = self._replies.get(timeout=timeout_s)
        except queue.Empty:
            raise WorkerTimeoutError(f"the {self._name} process hung for {timeout_s:.0f} s") from None
        reply = reply or _Reply(None, self._make_exit_error(), [])
        for entry in reply.log_entries:
            logging.getLogger(entry.logger_name).log(entry.level, "%s process: %s", self._name, entry.message)
        if reply.error:
            _logger.debug("%s failed: %s", method.__qualname__, "\n".join([str(reply.error), *reply.error.__notes__]))
            raise reply.error
        return cast(Result, reply.result)

    def _make_exit_error(self) -> WorkerError:
        exit_code = self._process.wait()
        self._stderr.seek(max(self._stderr.seek(0, os.SEEK_END) - _MAX_STDERR_BYTES, 0))
        output = self._stderr.read().decode(errors="replace").strip()
        last_line = output.rpartition("\n")[2]
        error = WorkerError(f"the {self._name} process died (exit {exit_code}) {last_line}".strip())
        error.add_note(f"Output of the {self._name} process:\n{output}")
        return error

    def stop(self) -> None:
        self._process.kill()
        with suppress(subprocess.TimeoutExpired):  # a process that is blocked on a lost GPU cannot be killed
            self._process.wait(_EXIT_TIMEOUT_S)
        for stream in (self._process.stdin, self._stderr):
            assert stream
            with suppress(OSError):
                stream.close()
        _logger.debug("stopped the %s process, pid %d", self._name, self._process.pid)


class _LogBuffer(logging.Handler):
    """Keeps a worker's log entries until its next reply."""

    def __init__(self) -> None:
        super().__init__()
        self._entries: list[_LogEntry] = []

    def emit(self, record: logging.LogRecord) -> None:
        self._entries.append(_LogEntry(record.name, record.levelno, record.getMessage()))

    def pop_entries(self) -> list[_LogEntry]:
        entries, self._entries = self._entries, []
        return entries


def serve(module: str, class_name: str) -> None:
    """Instantiate the service in this process, and answer requests until the parent closes the pipe."""
    if sys.platform == "linux":  # a process that is stopped or holds the GIL would never see its pipe close
        ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)
    reply_stream = os.fdopen(os.dup(1), "wb")
    os.dup2(2, 1)  # a library's prints must not corrupt the replies
    request_stream = os.fdopen(os.dup(0), "rb")
    # Only the private duplicate is read. On Windows, a thread blocked on the inherited stdin can hang the start of
    # a subprocess or the loading of a DLL; anywhere, user code that reads stdin would consume requests.
    with Path(os.devnull).open("rb") as null_device:
        os.dup2(null_device.fileno(), 0)
    _package_logger.addHandler(log_buffer := _LogBuffer())
    _package_logger.propagate = False
    service = getattr(import_module(module), class_name)()
    requests: queue.SimpleQueue[_Request] = queue.SimpleQueue()
    _start_reader(request_stream, requests, on_end=lambda: os._exit(0))
    while True:
        request, result, error = requests.get(), None, None
        _package_logger.setLevel(request.log_level)
        try:
            result = getattr(service, request.method_name)(*request.arguments)
        except Exception as exception:
            error = _convert_exception(exception, f"{class_name}.{request.method_name}")
        pickle.dump(_Reply(result, error, log_buffer.pop_entries()), reply_stream)
        reply_stream.flush()


def _convert_exception(exception: Exception, method_name: str) -> RampStudyError:
    """Return an error that the parent can unpickle. Pickling drops the traceback, so it becomes a note."""
    note = f"Traceback of {method_name} in its process:\n{''.join(traceback.format_exception(exception)).rstrip()}"
    if not isinstance(exception, RampStudyError):
        summary = " ".join(f"{type(exception).__name__}: {exception}".split())
        exception = WorkerError(f"{method_name} failed: {summary}")
    exception.add_note(note)
    return exception


if __name__ == "__main__":
    # Under its own name, so that the parent can unpickle the replies.
    import_module(_MODULE).serve(*sys.argv[1:])
