import logging
import os
import subprocess
import sys
from types import SimpleNamespace
from unittest.mock import MagicMock

import pytest

from ramp_study.backends import worker_process
from ramp_study.backends.worker_process import WorkerProcess
from ramp_study.core.errors import InputError, WorkerError

WINDOWS_FLAGS = {
    "CREATE_NO_WINDOW": 0x8000000,
    "CREATE_NEW_PROCESS_GROUP": 0x200,
    "CREATE_BREAKAWAY_FROM_JOB": 0x1000000,
}


class Service:
    def read_stdin(self):
        child_output = subprocess.check_output([sys.executable, "-c", "import sys; print(repr(sys.stdin.read()))"])
        return sys.stdin.read(), child_output.decode().strip()

    def divide(self, dividend, divisor):
        logging.getLogger("ramp_study.service").debug("dividing by %d", divisor)
        return dividend / divisor

    def reject(self):
        raise InputError("invalid plan")

    def exit(self):
        print("first line\nlast line", file=sys.stderr, flush=True)
        os._exit(9)


@pytest.mark.parametrize(("errors", "expected_flags"), [([], 0x9000200), ([PermissionError], 0x8000200)])
def test_start_detached_module_leaves_the_console_and_if_allowed_the_job_on_windows(
    monkeypatch, errors, expected_flags
):
    popen = MagicMock(side_effect=[*errors, "process"])
    monkeypatch.setattr(
        worker_process, "subprocess", SimpleNamespace(Popen=popen, PIPE=subprocess.PIPE, **WINDOWS_FLAGS)
    )
    monkeypatch.setattr(
        worker_process, "sys", SimpleNamespace(platform="win32", executable=sys.executable, path=sys.path)
    )
    assert worker_process.start_detached_module("watchdog") == "process"
    assert popen.call_args.kwargs["creationflags"] == expected_flags


@pytest.fixture
def worker():
    with WorkerProcess(Service) as process:
        yield process


def test_worker_and_its_subprocesses_do_not_have_the_request_pipe_as_stdin(worker):
    assert worker.call(Service.read_stdin) == ("", "''")


def test_worker_errors_keep_their_type_and_traceback(worker, caplog):
    caplog.set_level(logging.DEBUG, "ramp_study")
    with pytest.raises(InputError) as expected:
        worker.call(Service.reject)
    with pytest.raises(WorkerError) as unexpected:
        worker.call(Service.divide, 1, 0)
    assert str(expected.value) == "invalid plan"
    assert str(unexpected.value) == "Service.divide failed: ZeroDivisionError: division by zero"
    assert "in reject" in expected.value.__notes__[0]
    assert "return dividend / divisor" in unexpected.value.__notes__[0]
    assert unexpected.value.__notes__[0] in caplog.text


def test_worker_log_entries_reach_the_parent_at_its_level(worker, caplog):
    assert worker.call(Service.divide, 6, 2) == 3
    caplog.set_level(logging.DEBUG, "ramp_study")
    worker.call(Service.divide, 6, 3)
    assert caplog.record_tuples == [("ramp_study.service", logging.DEBUG, "test_worker_process process: dividing by 3")]


def test_worker_exit_reports_its_last_line_and_keeps_its_output(worker):
    with pytest.raises(WorkerError) as raised:
        worker.call(Service.exit)
    assert str(raised.value).endswith("process died (exit 9) last line")
    assert "first line" in raised.value.__notes__[0]
