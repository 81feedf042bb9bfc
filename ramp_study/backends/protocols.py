"""What the executor and the profiling functions need from a real or simulated GPU."""

from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import NamedTuple, Protocol

from ramp_study.backends.settings.changes import AdminCommand
from ramp_study.core.gpu_info import GpuInfo
from ramp_study.core.trial import Integers, NvmlSamples
from ramp_study.core.workloads import Workload

_MIN_SAMPLE_INTERVAL_NS = 10_000
_TIMER_TICKS_PER_SAMPLE = 100  # keeps the timer's quantisation error under 1% of an interval

Function = Callable[[], object]


def get_sample_interval_ns(timer_tick_ns: int) -> int:
    """Return the time between in-kernel cycle samples for a device timer with this resolution."""
    return max(_MIN_SAMPLE_INTERVAL_NS, _TIMER_TICKS_PER_SAMPLE * timer_tick_ns)


class CycleSample(NamedTuple):
    timer_ns: int  # the device's timer
    cycles: int

    def compute_mhz_since(self, earlier: "CycleSample") -> float:
        """Return the mean SM clock between `earlier` and this sample."""
        return 1e3 * (self.cycles - earlier.cycles) / (self.timer_ns - earlier.timer_ns)


class Batch(NamedTuple):
    """The cycle samples of one launch of a built-in kernel, or of several library or function calls."""

    timer_ns: Integers  # the device's timer
    cycles: Integers
    sm_index: int
    launch_count: int

    def get_sample(self, index: int) -> CycleSample:
        return CycleSample(int(self.timer_ns[index]), int(self.cycles[index]))

    @property
    def mhz(self) -> float:
        """The mean SM clock. Needs two samples."""
        return self.get_sample(-1).compute_mhz_since(self.get_sample(0))


class KernelLauncher(Protocol):
    sample_interval_ns: int

    def get_time_ns(self) -> int: ...

    def sleep_until(self, t_ns: int) -> None: ...

    def init_driver(self) -> None: ...

    def open_context(self) -> None: ...

    def close_context(self) -> None: ...

    def prepare(self, workload: Workload) -> bool:
        """Build `workload` and launch it once. Return False if it was already prepared."""

    def launch(self, workload: Workload, duration_ns: int, *, is_first: bool, sparse_samples: bool = False) -> None:
        """Start about `duration_ns` of work. A built-in workload is only queued; a user function blocks.

        Args:
            is_first: The launch begins a burst.
            sparse_samples: Take one cycle sample for the batch instead of one for each library call.
        """

    def collect(self) -> Batch:
        """Wait for the oldest launch, and return its samples."""

    def read_nvml_clocks_mhz(self) -> tuple[float, float | None]:
        """Return NVML's SM and memory clocks."""


class NvmlReading(NamedTuple):
    """NVML's cached values; 0 for each that it does not report."""

    sm_mhz: float
    memory_mhz: float
    utilisation_pct: int
    is_throttled: bool


class LiveSettings(NamedTuple):
    """The settings that are read back after each trial. None means that the driver does not report it."""

    persistence: bool | None
    app_sm_mhz: int | None
    app_memory_mhz: int | None


class NvmlSampler(Protocol):
    def start(self) -> None: ...

    def stop(self) -> NvmlSamples: ...


class InProcessGpu(KernelLauncher, Protocol):
    """A GPU used through the calling process's own CUDA context."""

    gpu_info: GpuInfo
    is_simulated: bool

    def open_sampler(self) -> AbstractContextManager[NvmlSampler]:
        """Return a sampler that polls NVML without using the caller's interpreter."""

    def add_user_time(self, duration_s: float) -> None:
        """Report that the caller's own code ran for `duration_s`, which a simulated GPU cannot observe."""

    def sleep(self, duration_s: float) -> None:
        """Sleep without busy-waiting, as an idle server does."""

    def synchronize(self) -> None:
        """Wait for every stream of the context."""

    def read_nvml(self) -> NvmlReading: ...

    def read_energy_j(self) -> float | None: ...

    def count_other_processes(self) -> int: ...

    def list_admin_commands(self) -> list[AdminCommand]: ...

    def sample_cycles(self) -> CycleSample:
        """Read the cycle counter of SM 0."""

    def flush_l2(self) -> None: ...

    def time_flushed_calls_s(self, function: Function, call_count: int, stream: int) -> list[float]:
        """Return each call's time on `stream`. Each follows a flush of the L2 cache, which is not timed."""

    def run_pulse(self, duration_s: float) -> None:
        """Keep one GPU thread busy on a separate stream, and wait for it."""

    def set_pulses_cancelled(self, is_cancelled: bool) -> None:
        """While `is_cancelled` is true, `run_pulse` ends at once. Thread-safe."""

    def run_in_background(self, step: Callable[[], float]) -> AbstractContextManager[Callable[[], None]]:
        """Call `step` repeatedly, each time after as many seconds as it returned.

        An exception from `step` ends the calls. The yielded function raises it, or else the end of the block does.
        """
