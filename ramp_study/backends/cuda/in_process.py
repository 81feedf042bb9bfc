"""A real GPU, used through the calling process's own CUDA context."""

import random
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from functools import cached_property
from typing import Any, Self

import cupy
import numpy as np

from ramp_study.backends.cuda import driver, nvml
from ramp_study.backends.cuda.launcher import CudaLauncher, SampleBuffer
from ramp_study.backends.cuda.sampler import find_reader, open_sampler_process
from ramp_study.backends.cuda.settings import NvmlSettings
from ramp_study.backends.protocols import CycleSample, Function, NvmlReading, NvmlSampler
from ramp_study.backends.settings.changes import AdminCommand, list_admin_commands
from ramp_study.core.errors import GpuError
from ramp_study.core.gpu_info import THROTTLE_REASONS
from ramp_study.core.units import to_ns

_FLUSH_FACTOR = 3  # times the size of the L2 cache, whose replacement is not strictly least-recently-used
_THROTTLE_MASK = sum(THROTTLE_REASONS.values())
_MAX_TIMESTAMP_ATTEMPTS = 20


class BackgroundLoop:
    """Call `initialize`, then `step` repeatedly, each time after as many seconds as it returned."""

    def __init__(self, step: Callable[[], float], initialize: Callable[[], None]) -> None:
        self._step, self._initialize = step, initialize
        self._should_stop = threading.Event()
        self._error: BaseException | None = None
        self._thread = threading.Thread(target=self._run_loop, name="ramp_study.keep_warm", daemon=True)

    def __enter__(self) -> Self:
        self._thread.start()
        return self

    def __exit__(self, _type: object, exception: BaseException | None, _traceback: object) -> None:
        self._should_stop.set()
        self._thread.join()
        if exception is None:
            self.raise_pending_error()
        elif self._error:
            exception.add_note(f"The {self._thread.name} thread had also failed: {self._error!r}")

    def raise_pending_error(self) -> None:
        """Raise the exception that ended the thread, unless it has been raised already."""
        if error := self._error:
            self._error = None
            raise error

    def _run_loop(self) -> None:
        try:
            self._initialize()
            while not self._should_stop.wait(self._step()):
                pass
        except BaseException as error:
            self._error = error


class InProcessCudaGpu(CudaLauncher):
    is_simulated = False

    def __init__(self, ordinal: int, context: int) -> None:
        bus_id = cupy.cuda.runtime.deviceGetPCIBusId(ordinal)
        nvml.call("nvmlInit")
        (uuid,) = nvml.read_uuids([bus_id])
        self.gpu_info = nvml.read_gpu_info(nvml.get_handle(uuid), ordinal)
        super().__init__(nvml.WorkerTarget(ordinal, bus_id, uuid, self.gpu_info.max_sm_mhz, origin_ns=0))
        self._context, self._has_context = context, True
        self._read_reasons = find_reader("reasons", self._handle) or (lambda _: 0)
        self._timestamp_kernel = self._kernels.get("write_timestamp")
        self._pulse_kernel = self._kernels.get("run_pulse")
        self._timestamp_buffer, self._cancel_flag = SampleBuffer(), SampleBuffer()
        self._pulse_stream = cupy.cuda.Stream(non_blocking=True)
        self._pulse_event = cupy.cuda.Event(True, True)  # blocking, and without timing
        self._events: list[Any] = []
        self._random = random.Random(0)
        self.set_pulses_cancelled(False)
        self.measure_timer_tick_ns()

    def open_sampler(self) -> AbstractContextManager[NvmlSampler]:
        return open_sampler_process(self._target.uuid)

    def add_user_time(self, duration_s: float) -> None:
        """Do nothing: a real GPU has run that code itself."""

    def sleep(self, duration_s: float) -> None:
        time.sleep(duration_s)

    def synchronize(self) -> None:
        driver.synchronize()

    def read_nvml(self) -> NvmlReading:
        sm_mhz, memory_mhz = self.read_nvml_clocks_mhz()
        utilisation_pct, reasons = nvml.read_utilisation_pct(self._handle) or 0, self._read_reasons(self._handle) or 0
        return NvmlReading(sm_mhz, memory_mhz or 0, utilisation_pct, bool(reasons & _THROTTLE_MASK))

    def read_energy_j(self) -> float | None:
        energy_mj = nvml.call_optional("nvmlDeviceGetTotalEnergyConsumption", self._handle)
        return None if energy_mj is None else energy_mj / 1000

    def count_other_processes(self) -> int:
        return max((nvml.count_compute_processes(self._handle) or 0) - 1, 0)

    def list_admin_commands(self) -> list[AdminCommand]:
        return list_admin_commands(NvmlSettings(self._target.uuid).read(), self._target.bus_id)

    def sample_cycles(self) -> CycleSample:
        self._timestamp_buffer.samples[0] = 0
        for _ in range(_MAX_TIMESTAMP_ATTEMPTS):
            self._timestamp_kernel((self._kernels.sm_count,), (1,), (np.uint64(self._timestamp_buffer.address),))
            driver.synchronize()
            if self._timestamp_buffer.samples[0, 0]:
                return CycleSample(*self._timestamp_buffer.samples[0].tolist())
        raise GpuError(
            f"the timestamp kernel was not scheduled on SM 0 in {_MAX_TIMESTAMP_ATTEMPTS} attempts; "
            f"stop other work on GPU {self.gpu_info.index}"
        )

    @cached_property
    def _flush_memory(self) -> Any:
        return cupy.cuda.Memory(_FLUSH_FACTOR * cupy.cuda.Device().attributes["L2CacheSize"])

    def _queue_flush(self, stream: int, launch_count: int = 1) -> None:
        size = self._flush_memory.size // launch_count
        for index in range(launch_count):
            cupy.cuda.runtime.memsetAsync(self._flush_memory.ptr + index * size, 0, size, stream)

    def flush_l2(self) -> None:
        self._queue_flush(0)
        driver.synchronize()

    def time_flushed_calls_s(self, function: Function, call_count: int, stream: int) -> list[float]:
        self._events += [cupy.cuda.Event() for _ in range(2 * call_count - len(self._events))]
        pairs = list(zip(self._events[: 2 * call_count : 2], self._events[1 : 2 * call_count : 2], strict=True))
        for begin, end in pairs:
            # A kernel's time depends on its launch index modulo 4, which a fixed number of launches would alias.
            self._queue_flush(stream, launch_count=self._random.choice((1, 2)))
            cupy.cuda.runtime.eventRecord(begin.ptr, stream)
            function()
            cupy.cuda.runtime.eventRecord(end.ptr, stream)
        driver.synchronize()
        return [cupy.cuda.get_elapsed_time(begin, end) / 1000 for begin, end in pairs]

    def run_pulse(self, duration_s: float) -> None:
        with self._pulse_stream:
            self._pulse_kernel((1,), (1,), (np.uint64(self._cancel_flag.address), np.uint64(to_ns(duration_s))))
            self._pulse_event.record()
        self._pulse_event.synchronize()

    def set_pulses_cancelled(self, is_cancelled: bool) -> None:
        self._cancel_flag.samples[0, 0] = is_cancelled

    @contextmanager
    def run_in_background(self, step: Callable[[], float]) -> Iterator[Callable[[], None]]:
        with BackgroundLoop(step, initialize=lambda: driver.make_current(self._context)) as loop:
            yield loop.raise_pending_error
