"""Installs fakes of CUDA, the host name and the clock in a process on the stub."""

import _socket
import os
import queue
import signal
import sys
import time
from contextlib import suppress
from importlib.util import spec_from_file_location
from pathlib import Path

_STUB = Path(__file__).parents[1]
_MODULES = {"cupy": _STUB / "fake_cupy.py", "ramp_study.backends.cuda.launcher": _STUB / "fake_launcher.py"}
_SPEED_UP = 20
_MIN_SLEEP_S = 0.004  # or polling would take a whole core


class _Finder:
    @staticmethod
    def find_spec(name, path=None, target=None):
        return spec_from_file_location(name, _MODULES[name]) if name in _MODULES else None


class _Queue(queue.SimpleQueue):
    """Times out only when the test triggers it, because accelerated timeouts would expire on a busy machine."""

    def get(self, block=True, timeout=None):
        if timeout is None or not block:
            return super().get(block)
        while True:
            with suppress(queue.Empty):
                return super().get(timeout=0.05)
            with suppress(FileNotFoundError):
                Path(os.environ["NVML_STUB_DIR"], "timeout").unlink()
                raise queue.Empty


def install():
    queue.SimpleQueue = _Queue
    sys.meta_path.insert(0, _Finder)
    real_ns, real_sleep = time.perf_counter_ns, time.sleep
    time.perf_counter_ns = lambda: _SPEED_UP * real_ns()
    time.sleep = lambda duration_s: real_sleep(max(duration_s / _SPEED_UP, _MIN_SLEEP_S))
    host_name, (system, _, *rest) = os.environ["NVML_STUB_HOST"], os.uname()
    os.uname, _socket.gethostname = lambda: os.uname_result((system, host_name, *rest)), lambda: host_name
    # Whatever started pytest may have had these ignored.
    signal.signal(signal.SIGINT, signal.default_int_handler)
    signal.signal(signal.SIGHUP, signal.SIG_DFL)
