"""Launches the workloads on a real GPU, in the process that owns the CUDA context."""

import ctypes
import gc
import logging
import threading
import time
from collections import deque
from collections.abc import Callable
from functools import cached_property
from importlib import import_module
from importlib.resources import files
from typing import Any, NamedTuple, Protocol

import cupy
import numpy as np

from ramp_study.backends.cuda import driver, nvml
from ramp_study.backends.executor import QUEUE_DEPTH
from ramp_study.backends.protocols import Batch, get_sample_interval_ns
from ramp_study.backends.user_function import load_function, translate_user_errors
from ramp_study.core.errors import GpuError, InputError
from ramp_study.core.units import NS_PER_S
from ramp_study.core.workloads import Workload, get_workload_spec

_KERNEL_SOURCE = files(__package__).joinpath("kernels.cu").read_text()
_BUFFER_CAPACITY, _SAMPLE_BYTES = 4096, 16
_HOST_ALLOC_PORTABLE_MAPPED = 3  # cudaHostAllocPortable | cudaHostAllocMapped
_BLOCK_THREADS, _BLOCKS_PER_SM = 256, 4
_MAX_COPY_BYTES = 1 << 30  # far more than any L2 cache
_MEMORY_FRACTION = 0.25  # of the free memory, for any one workload
_GEMM_LAUNCH_S = 0.0015
_GEMM_SIZES = (512, 1024, 2048, 3072, 4096, 6144, 8192, 12288, 16384)
_DEFAULT_MAX_SM_MHZ = 1500  # only sizes the GEMM, if NVML reports no maximum
_BUSY_WAIT_NS = 1_000_000  # a sleep overshoots, so a busy-wait replaces its end

# A timestamp leaves the GPU idle for some tens of microseconds, so shorter calls share one.
_CALL_GROUP_NS = 500_000
_WARM_UP_CALL_COUNT = 2  # a JIT compiler or graph capture can also slow the second call
_UTILISATION_TIMEOUT_S = 2.5  # NVML's longest utilisation window plus its longest update period, with a margin
_UTILISATION_POLL_S = 0.01
_UTILISATION_LAG_S = 0.4  # until NVML shows the import's own kernels, on a data-centre GPU

_logger = logging.getLogger(__name__)


class SampleBuffer:
    """Mapped host memory that kernels write cycle samples to, so that reading them adds no copy to the stream."""

    def __init__(self) -> None:
        self.address = cupy.cuda.runtime.hostAlloc(_BUFFER_CAPACITY * _SAMPLE_BYTES, _HOST_ALLOC_PORTABLE_MAPPED)
        memory = (ctypes.c_int64 * (2 * _BUFFER_CAPACITY)).from_address(self.address)
        self.samples = np.ctypeslib.as_array(memory).reshape(-1, 2)
        self.done_event = cupy.cuda.Event(disable_timing=True)
        self.timestamp_count = self.launch_count = 0


class Kernels:
    def __init__(self) -> None:
        self._module = cupy.RawModule(code=_KERNEL_SOURCE, options=("--std=c++14",))
        self.sm_count = cupy.cuda.Device().attributes["MultiProcessorCount"]

    def get(self, name: str) -> Any:
        return self._module.get_function(name)

    def measure_timer_tick_ns(self, buffer: SampleBuffer) -> int:
        sample_count = 64
        self.get("sample_timer_ticks")((1,), (1,), (np.uint64(buffer.address), np.int32(sample_count)))
        cupy.cuda.runtime.deviceSynchronize()
        intervals_ns = np.diff(buffer.samples[:sample_count, 0])
        # A slow SM skips ticks of a fine timer; a coarse one advances by uneven multiples of 32 ns.
        return int(np.gcd.reduce(intervals_ns) if intervals_ns.min() < 900 else np.median(intervals_ns))

    def make_random_float16(self, shape: tuple[int, ...]) -> Any:
        values = cupy.empty(shape, dtype=cupy.float16)
        self.get("fill_random")((self.sm_count * 8,), (_BLOCK_THREADS,), (values, np.uint64(values.size)))
        return values


class LoadOptions(NamedTuple):
    """The argument of a workload's factory."""

    workload: Workload
    kernels: Kernels
    scratch_buffer: SampleBuffer
    sample_interval_ns: int
    max_sm_mhz: float
    read_utilisation_pct: Callable[[], int | None]


class Load(Protocol):
    def launch(self, buffer: SampleBuffer, duration_ns: int, *, is_first: bool, sparse_samples: bool) -> None: ...

    def read(self, buffer: SampleBuffer) -> Batch: ...


class _KernelLoad:
    """A kernel that runs for a given time and samples its own cycle counter."""

    def __init__(self, kernel: Any, block_count: int, thread_count: int, sample_interval_ns: int, *data: Any) -> None:
        self._kernel, self._grid, self._block, self._data = kernel, (block_count,), (thread_count,), data
        self._sampling_arguments = (np.int32(_BUFFER_CAPACITY), np.uint64(sample_interval_ns))

    def launch(self, buffer: SampleBuffer, duration_ns: int, *, is_first: bool, sparse_samples: bool) -> None:
        arguments = (np.uint64(buffer.address), *self._sampling_arguments, np.uint64(duration_ns), *self._data)
        self._kernel(self._grid, self._block, arguments)

    def read(self, buffer: SampleBuffer) -> Batch:
        sample_count, sm_index = buffer.samples[0].tolist()
        timer_ns, cycles = buffer.samples[1 : sample_count + 1].T.copy()
        return Batch(timer_ns, cycles, sm_index, launch_count=1)


def build_spin_load(options: LoadOptions) -> Load:
    return _KernelLoad(options.kernels.get("spin"), 1, 1, options.sample_interval_ns)


def build_fma_load(options: LoadOptions) -> Load:
    sink = cupy.empty(_BLOCK_THREADS, dtype=cupy.float32)
    block_count = _BLOCKS_PER_SM * options.kernels.sm_count
    return _KernelLoad(options.kernels.get("run_fma"), block_count, _BLOCK_THREADS, options.sample_interval_ns, sink)


def build_copy_load(options: LoadOptions) -> Load:
    available_bytes = int(_MEMORY_FRACTION * cupy.cuda.runtime.memGetInfo()[0] / 2)
    size_bytes = min(_MAX_COPY_BYTES, 1 << (available_bytes.bit_length() - 1))
    source, destination = options.kernels.make_random_float16((2, size_bytes // 2))
    data = (source, destination, np.uint32(size_bytes // 16 - 1))  # the last is a mask for float4 indices
    block_count = _BLOCKS_PER_SM * options.kernels.sm_count
    return _KernelLoad(options.kernels.get("copy"), block_count, _BLOCK_THREADS, options.sample_interval_ns, *data)


class _TimestampedLoad:
    """A load of other code's kernels, with a timestamp kernel between them."""

    def __init__(self, kernels: Kernels) -> None:
        self._timestamp_kernel, self._sm_count = kernels.get("write_timestamp"), kernels.sm_count

    def _launch_timestamp(self, buffer: SampleBuffer) -> None:
        address = buffer.address + _SAMPLE_BYTES * buffer.timestamp_count
        self._timestamp_kernel((self._sm_count,), (1,), (np.uint64(address),))
        buffer.timestamp_count += 1

    def read(self, buffer: SampleBuffer) -> Batch:
        samples = buffer.samples[: buffer.timestamp_count]
        timer_ns, cycles = samples[samples[:, 0] != 0].T.copy()  # 0: no block was scheduled on SM 0
        return Batch(timer_ns, cycles, sm_index=0, launch_count=buffer.launch_count)


class _GemmLoad(_TimestampedLoad):
    """Half-precision matrix products through cuBLAS."""

    def __init__(self, options: LoadOptions) -> None:
        super().__init__(options.kernels)
        available_bytes = _MEMORY_FRACTION * cupy.cuda.runtime.memGetInfo()[0]
        sizes = [size for size in _GEMM_SIZES if 6 * size**2 <= available_bytes] or [_GEMM_SIZES[0]]
        trial_size = max(size for size in sizes if size <= 4096)
        # Sized in cycles, so that the size does not depend on the current clock.
        target_cycles = _GEMM_LAUNCH_S * options.max_sm_mhz * 1e6
        ideal_size = trial_size * (target_cycles / self._set_size(options, trial_size)) ** (1 / 3)
        self._set_size(options, min(sizes, key=lambda size: abs(np.log(size / ideal_size))))
        cupy.get_default_memory_pool().free_all_blocks()

    def _set_size(self, options: LoadOptions, size: int) -> float:
        """Allocate matrices of `size` × `size`, and return the cycles that their product takes."""
        self._left, self._right, self._product = options.kernels.make_random_float16((3, size, size))
        for launch_count in (1, 3):  # the first call loads cuBLAS
            self._product_ns = 1.0
            self.launch(options.scratch_buffer, launch_count, is_first=True, sparse_samples=False)
            cupy.cuda.runtime.deviceSynchronize()
            batch = self.read(options.scratch_buffer)
        return float(np.median(np.diff(batch.cycles)))

    def launch(self, buffer: SampleBuffer, duration_ns: int, *, is_first: bool, sparse_samples: bool) -> None:
        buffer.launch_count = min(max(1, round(duration_ns / self._product_ns)), _BUFFER_CAPACITY - 1)
        buffer.samples[: buffer.launch_count + 1] = buffer.timestamp_count = 0
        if is_first:
            self._launch_timestamp(buffer)
        for remaining_count in reversed(range(buffer.launch_count)):
            cupy.dot(self._left, self._right, out=self._product)
            if not sparse_samples or not remaining_count:
                self._launch_timestamp(buffer)

    def read(self, buffer: SampleBuffer) -> Batch:
        batch = super().read(buffer)
        if len(batch.timer_ns) >= max(2, batch.launch_count):
            self._product_ns = float(np.diff(batch.timer_ns).mean())
        return batch


def build_gemm_load(options: LoadOptions) -> Load:
    return _GemmLoad(options)


class _FunctionLoad(_TimestampedLoad):
    """Calls of a user's function.

    The function may use any stream, so only a wait for the whole context orders a timestamp after its work.
    """

    def __init__(self, options: LoadOptions) -> None:
        super().__init__(options.kernels)
        self._name, self._context = options.workload, driver.get_current_context()
        self._function = load_function(self._name)
        self._call_count, self._call_ns = 0, 1.0  # of the last group
        for _ in range(_WARM_UP_CALL_COUNT):
            with translate_user_errors(self._name):
                self._function()
            self._check_context()
            self.run_calls(0)

    def _check_context(self) -> None:
        if (context := driver.get_current_context()) and context != self._context:
            raise InputError(
                f"{self._name} made a CUDA context of its own current; a workload must use the primary context, "
                "as PyTorch and cupy do"
            )
        driver.make_current(self._context)

    def run_calls(self, call_count: int) -> None:
        """Call the function `call_count` times, and wait for all its streams."""
        with translate_user_errors(self._name):
            for _ in range(call_count):
                self._function()
        try:
            driver.synchronize()
        except GpuError as error:
            raise GpuError(f"{self._name} failed on the GPU: {error}") from None

    def launch(self, buffer: SampleBuffer, duration_ns: int, *, is_first: bool, sparse_samples: bool) -> None:
        buffer.timestamp_count = buffer.launch_count = 0
        now_ns = time.perf_counter_ns()
        end_ns = now_ns + duration_ns
        if is_first:
            self._launch_timestamp(buffer)
            self._call_count = 0
        while True:
            # A call takes longer at a low clock, so each burst starts with one call and at most doubles its groups.
            group_ns = end_ns - now_ns if sparse_samples else min(end_ns - now_ns, _CALL_GROUP_NS)
            self._call_count = max(1, min(round(group_ns / self._call_ns), 2 * self._call_count))
            self.run_calls(self._call_count)
            self._launch_timestamp(buffer)
            buffer.launch_count += self._call_count
            begin_ns, now_ns = now_ns, time.perf_counter_ns()
            self._call_ns = max(now_ns - begin_ns, 1) / self._call_count
            if now_ns + self._call_ns / 2 >= end_ns or buffer.timestamp_count == _BUFFER_CAPACITY:
                return

    def _launch_timestamp(self, buffer: SampleBuffer) -> None:
        buffer.samples[buffer.timestamp_count] = 0
        super()._launch_timestamp(buffer)


def build_function_load(options: LoadOptions) -> Load:
    """Import and warm up the user's function. Raise InputError if it does not use the GPU."""
    load, spin_load = _FunctionLoad(options), build_spin_load(options)
    # The function's garbage can hold GPU memory, so it is collected as in the user's own program. Freezing the
    # objects of the import keeps those collections short.
    gc.freeze()
    gc.enable()

    def run_spin() -> None:
        spin_load.launch(options.scratch_buffer, _CALL_GROUP_NS, is_first=True, sparse_samples=False)
        driver.synchronize()

    time.sleep(_UTILISATION_LAG_S)
    # NVML's utilisation is evidence only if it is 0 at rest and responds to a kernel of this package.
    if (
        _wait_for_utilisation(options, lambda: time.sleep(_UTILISATION_POLL_S), is_busy=False)
        and not _wait_for_utilisation(options, lambda: load.run_calls(1), is_busy=True)
        and _wait_for_utilisation(options, run_spin, is_busy=True)
    ):
        raise InputError(
            f"{options.workload} ran nothing on the GPU: its utilisation stayed at 0% during "
            f"{_UTILISATION_TIMEOUT_S:g} s of calls; check that it launches kernels and its data is on the GPU"
        )
    return load


def _wait_for_utilisation(options: LoadOptions, action: Callable[[], None], *, is_busy: bool) -> bool:
    """Repeat `action` until NVML's utilisation is above 0 (`is_busy`) or 0. Return False on a timeout."""
    has_matched, should_stop = threading.Event(), threading.Event()

    def poll() -> None:  # in a thread, because one call can outlast NVML's utilisation window
        while not should_stop.wait(_UTILISATION_POLL_S):
            if (utilisation_pct := options.read_utilisation_pct()) is not None and (utilisation_pct > 0) == is_busy:
                has_matched.set()

    if options.read_utilisation_pct() is None:
        return False
    thread = threading.Thread(target=poll, daemon=True)
    thread.start()
    try:
        action()
        deadline_s = time.perf_counter() + _UTILISATION_TIMEOUT_S
        while not has_matched.is_set() and time.perf_counter() < deadline_s:
            action()
    finally:
        should_stop.set()
        thread.join()
    return has_matched.is_set()


class CudaLauncher:
    def __init__(self, target: nvml.WorkerTarget) -> None:
        self._target = target
        self.sample_interval_ns = get_sample_interval_ns(target.timer_tick_ns)
        self._loads: dict[Workload, Load] = {}
        self._queue: deque[tuple[Load, SampleBuffer]] = deque()
        self._has_context = False

    def get_time_ns(self) -> int:
        return time.perf_counter_ns() - self._target.origin_ns

    def sleep_until(self, t_ns: int) -> None:
        if (sleep_ns := t_ns - self.get_time_ns() - _BUSY_WAIT_NS) > 0:
            time.sleep(sleep_ns / NS_PER_S)
        while self.get_time_ns() < t_ns:
            pass

    def init_driver(self) -> None:
        ordinal, expected_bus_id = self._target.ordinal, self._target.bus_id
        if (bus_id := cupy.cuda.runtime.deviceGetPCIBusId(ordinal)) != expected_bus_id:
            raise GpuError(f"CUDA device {ordinal} is now {bus_id}, but the GPU being measured is {expected_bus_id}")

    def open_context(self) -> None:
        cupy.cuda.runtime.setDevice(self._target.ordinal)
        cupy.cuda.runtime.free(0)
        self._has_context = True

    def close_context(self) -> None:
        """Destroy the primary context. This process cannot launch again, because cupy's caches refer to it."""
        if self._has_context:
            # cupy wraps no call that does this.
            driver.call("cuDevicePrimaryCtxReset_v2", self._target.ordinal)
            self._has_context = False

    @cached_property
    def _kernels(self) -> Kernels:
        if not self._has_context:
            self.init_driver()
            self.open_context()
        return Kernels()

    @cached_property
    def _buffers(self) -> deque[SampleBuffer]:
        return deque(SampleBuffer() for _ in range(QUEUE_DEPTH + 1))

    @cached_property
    def _handle(self) -> nvml.Handle:
        # Opened on first use: otherwise NVML, and not the timed CUDA call, would initialise a cold driver.
        nvml.call("nvmlInit")
        return nvml.get_handle(self._target.uuid)

    def measure_timer_tick_ns(self) -> int:
        timer_tick_ns = self._kernels.measure_timer_tick_ns(self._buffers[0])
        self.sample_interval_ns = get_sample_interval_ns(timer_tick_ns)
        return timer_tick_ns

    def prepare(self, workload: Workload) -> bool:
        if workload in self._loads:
            return False
        begin_ns = self.get_time_ns()
        self.launch(workload, 10 * self.sample_interval_ns, is_first=True)
        self.collect()
        self.read_nvml_clocks_mhz()
        _logger.debug("prepared %s in %.3f s", workload, (self.get_time_ns() - begin_ns) / NS_PER_S)
        return True

    def _build_load(self, workload: Workload) -> Load:
        module, _, name = get_workload_spec(workload).factory.partition(":")
        factory: Callable[[LoadOptions], Load] = getattr(import_module(module), name)
        options = LoadOptions(
            workload=workload,
            kernels=self._kernels,
            scratch_buffer=self._buffers[0],
            sample_interval_ns=self.sample_interval_ns,
            max_sm_mhz=self._target.max_sm_mhz or _DEFAULT_MAX_SM_MHZ,
            read_utilisation_pct=lambda: nvml.read_utilisation_pct(self._handle),
        )
        return factory(options)

    def launch(self, workload: Workload, duration_ns: int, *, is_first: bool, sparse_samples: bool = False) -> None:
        if workload not in self._loads:
            self._loads[workload] = self._build_load(workload)
        load, buffer = self._loads[workload], self._buffers[0]
        self._buffers.rotate()
        load.launch(buffer, duration_ns, is_first=is_first, sparse_samples=sparse_samples)
        buffer.done_event.record()
        self._queue.append((load, buffer))

    def collect(self) -> Batch:
        load, buffer = self._queue.popleft()
        buffer.done_event.synchronize()
        return load.read(buffer)

    def read_nvml_clocks_mhz(self) -> tuple[float, float | None]:
        return (
            nvml.call("nvmlDeviceGetClockInfo", self._handle, nvml.SM_CLOCK),
            nvml.call_optional("nvmlDeviceGetClockInfo", self._handle, nvml.MEMORY_CLOCK),
        )
