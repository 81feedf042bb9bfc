"""A fake `ramp_study.backends.cuda.launcher`: kernels that count cycles at the stub's clock.

A load raises that clock at once. So does a context, as on an H100, unless the boost is disabled.
"""

import ctypes
import json
import os
import time
from collections import deque
from functools import cached_property
from pathlib import Path

import numpy as np

from ramp_study.backends.cuda import nvml
from ramp_study.backends.executor import Executor
from ramp_study.backends.protocols import Batch, get_sample_interval_ns
from ramp_study.core.conditions import BOOST_VARIABLE

_GPU_DIRECTORY = Path(os.environ["NVML_STUB_DIR"])
_TIMER_TICK_NS = 1024
_TIMER_OFFSET_NS = 1_700_000_000_000_000_000
_LAUNCH_GAP_NS = 6_000
_MAX_PROBE_NS = 1_000_000  # too short to raise the clock
_set_flag = ctypes.CDLL("libnvidia-ml.so.1").stub_set_flag


def _read(name):
    return int((_GPU_DIRECTORY / name).read_text())


class CudaLauncher:
    def __init__(self, target):
        self._target = target
        self.sample_interval_ns = get_sample_interval_ns(_TIMER_TICK_NS)
        self._context_flags, self._queue, self._prepared = [], deque(), set()
        self._last_time_ns = self._done_ns = self._cycles = 0
        self._collected_ns = None

    def get_time_ns(self):
        # Launches are submitted and collected without delay, so that a busy machine cannot degrade their alignment.
        self._last_time_ns = self._collected_ns or time.perf_counter_ns() - self._target.origin_ns
        self._collected_ns = None
        return self._last_time_ns

    def sleep_until(self, t_ns):
        while (remaining_ns := t_ns - self.get_time_ns()) > 0:
            time.sleep(remaining_ns / 1e9)

    @cached_property
    def _handle(self):
        nvml.call("nvmlInit")
        return nvml.call("nvmlDeviceGetHandleByUUID", self._target.uuid)

    def init_driver(self):
        assert self._handle

    def open_context(self):
        if not self._context_flags:
            self.init_driver()
            is_boosted = os.environ.get(BOOST_VARIABLE) != "1" and not _read("geforce")
            self._context_flags = [_set_flag(b"context"), *([_set_flag(b"busy")] if is_boosted else [])]

    def close_context(self):
        while self._context_flags:
            os.close(self._context_flags.pop())

    def measure_timer_tick_ns(self):
        self.open_context()
        return _TIMER_TICK_NS

    def prepare(self, workload):
        self.open_context()
        is_new = workload not in self._prepared
        self._prepared.add(workload)
        return is_new

    def launch(self, workload, duration_ns, *, is_first, sparse_samples=False):
        assert self._context_flags
        busy_flag = _set_flag(b"busy") if duration_ns > _MAX_PROBE_NS or not is_first else None
        interval_count = max(1, round(duration_ns / self.sample_interval_ns))
        t_ns = (
            max(self._last_time_ns, self._done_ns)
            + _LAUNCH_GAP_NS
            + np.arange(interval_count + 1) * self.sample_interval_ns
        )
        if busy_flag is not None:
            t_ns[interval_count // 2 + 1 :] += 1_000_000 * _read("preempted_ms")
        cycles = self._cycles + (t_ns - self._done_ns) * self.read_nvml_clocks_mhz()[0] // 1000
        self._done_ns, self._cycles = int(t_ns[-1]), int(cycles[-1])
        self._queue.append((busy_flag, self._done_ns, Batch(_TIMER_OFFSET_NS + t_ns, cycles, 0, 1)))

    def collect(self):
        busy_flag, done_ns, batch = self._queue.popleft()
        self.sleep_until(done_ns + _LAUNCH_GAP_NS)
        if busy_flag is not None:
            os.close(busy_flag)
        self._collected_ns = done_ns + _LAUNCH_GAP_NS
        return batch

    def read_nvml_clocks_mhz(self):
        sm_mhz = nvml.call("nvmlDeviceGetClockInfo", self._handle, nvml.SM_CLOCK)
        return sm_mhz, nvml.call_optional("nvmlDeviceGetClockInfo", self._handle, nvml.MEMORY_CLOCK)


def _log_and_run(executor, steps, first_step_index, run=Executor.run):
    """Count trials independently of the run directory, and pause in the one that the test selects."""
    if first_step_index == 0:
        with (_GPU_DIRECTORY / "trials").open("a") as log:
            log.write(json.dumps({name: _read(name) for name in ("persistence", "app_sm_mhz", "locked_mhz")}) + "\n")
        number = len((_GPU_DIRECTORY / "trials").read_text().splitlines())
        while _read("paused_trial") == number:
            time.sleep(0.1)
    return run(executor, steps, first_step_index)


Executor.run = _log_and_run
