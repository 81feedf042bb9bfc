"""The KernelLauncher of a simulated GPU."""

from collections import deque

import numpy as np

from ramp_study.analysis.trace import Floats
from ramp_study.backends.protocols import Batch, get_sample_interval_ns
from ramp_study.backends.simulator.chip import Chip, SimulatedSettings
from ramp_study.backends.simulator.profile import Profile
from ramp_study.core.trial import Integers
from ramp_study.core.units import to_ns
from ramp_study.core.workloads import Workload, get_workload_spec

_LAUNCH_NS, _WAKE_NS = 6_000, 5_000
_TIMER_OFFSET_NS, _TIMER_DRIFT = 1_700_000_000_000_000_000, 20e-6
_CYCLE_JITTER = 12
_LIBRARY_CALL_S = 0.0012  # at the ceiling
_TIMESTAMP_COST = 0.004  # as a fraction of a library call
_DRIVER_INIT_S, _CONTEXT_CLOSE_S = 0.05, 0.07


class SimulatedLauncher:
    def __init__(self, profile: Profile, rng: np.random.Generator) -> None:
        self._profile, self._rng = profile, rng
        self.chip = Chip(profile, rng)
        self.settings = SimulatedSettings(profile, self.chip, self.sleep_with_jitter)
        self.sample_interval_ns = get_sample_interval_ns(profile.timer_tick_ns)
        self.no_boost = self.is_driver_cold = False
        self._now_ns, self._cycles = 0, 0.0
        self._has_context = False
        self._prepared: set[Workload] = set()
        self._queue: deque[tuple[int, Batch]] = deque()

    def get_time_ns(self) -> int:
        return self._now_ns

    def sleep_until(self, t_ns: int) -> None:
        self._now_ns = max(self._now_ns, t_ns)
        self.chip.advance(self._now_ns)

    def sleep_with_jitter(self, duration_s: float) -> None:
        self.sleep_until(self._now_ns + to_ns(duration_s * self._rng.uniform(0.9, 1.1)))

    def init_driver(self) -> None:
        self.sleep_with_jitter(_DRIVER_INIT_S + (self._profile.context.cold_driver_s if self.is_driver_cold else 0))
        self.is_driver_cold = False

    def open_context(self) -> None:
        self.sleep_with_jitter(self._profile.context.create_s / 2)
        if not self.no_boost:
            self.chip.start_boost()
        self.sleep_with_jitter(self._profile.context.create_s / 2)
        self._has_context = True

    def close_context(self) -> None:
        if self._has_context:
            self.sleep_with_jitter(_CONTEXT_CLOSE_S)
            self.chip.stop_boost()
        self._has_context, self._prepared = False, set()

    def prepare(self, workload: Workload) -> bool:
        if not self._has_context:
            self.open_context()
        is_new = workload not in self._prepared
        self._prepared.add(workload)
        return is_new

    def launch(self, workload: Workload, duration_ns: int, *, is_first: bool, sparse_samples: bool = False) -> None:
        if is_first:
            self.chip.advance(self._now_ns + _LAUNCH_NS)
        is_sampled_in_kernel = get_workload_spec(workload).timestamping == "in-kernel"
        if is_sampled_in_kernel:
            interval_count = max(1, round(duration_ns / self.sample_interval_ns))
            t_ns = self.chip.t_ns + np.arange(interval_count + 1) * duration_ns // interval_count
            cycles, launch_count = self._count_cycles(t_ns, workload), 1
        else:
            samples = self._run_library_calls(workload, duration_ns, sparse_samples)
            launch_count = len(samples) - 1
            samples = (samples[:1] if is_first else []) + (samples[-1:] if sparse_samples else samples[1:])
            t_ns, cycles = np.array([t_ns for t_ns, _ in samples]), np.array([cycles for _, cycles in samples])
        jittered_cycles = cycles.astype(np.int64) + self._rng.integers(0, _CYCLE_JITTER, len(t_ns))
        timer_ns = _TIMER_OFFSET_NS + t_ns + (t_ns * _TIMER_DRIFT).astype(np.int64)
        first_index = 1 if is_sampled_in_kernel and not is_first else 0  # the previous launch ended with that sample
        batch = Batch(timer_ns[first_index:], jittered_cycles[first_index:], 0, launch_count)
        self._queue.append((self.chip.t_ns + _WAKE_NS, batch))

    def _count_cycles(self, t_ns: Integers, workload: Workload) -> Floats:
        """Run `workload` until the last of `t_ns`, and return the cycle count at each."""
        # Plain floats: most launches have a constant clock, and numpy would cost more than the sum.
        clocks = self.chip.advance(end_ns := int(t_ns[-1]), workload)
        edges_ns, totals = [*(from_ns for from_ns, _ in clocks), end_ns], [self._cycles]
        for (from_ns, mhz), until_ns in zip(clocks, edges_ns[1:], strict=True):
            totals.append(totals[-1] + (until_ns - from_ns) * mhz / 1e3)
        self._cycles = totals[-1]
        counts: Floats = np.interp(t_ns, edges_ns, totals)
        return counts

    def _run_library_calls(self, workload: Workload, duration_ns: int, sparse_samples: bool) -> list[tuple[int, float]]:
        """Run calls of a fixed cycle count for about `duration_ns`. Return the time and cycles at each boundary."""
        end_ns, samples = self.chip.t_ns + duration_ns, [(self.chip.t_ns, self._cycles)]
        call_cycles = _LIBRARY_CALL_S * 1e6 * self._profile.governor.ceiling_mhz
        while len(samples) == 1 or self.chip.t_ns + (samples[-1][0] - samples[-2][0]) / 2 < end_ns:
            has_timestamp = not sparse_samples or len(samples) == 1
            remaining_cycles = call_cycles * (1 + _TIMESTAMP_COST) if has_timestamp else call_cycles
            while remaining_cycles > 10:
                mhz, constant_ns = self.chip.set_load(workload)
                elapsed_ns = min(constant_ns, max(1, round(1e3 * remaining_cycles / mhz)))
                self.chip.advance(self.chip.t_ns + elapsed_ns, workload)
                remaining_cycles -= elapsed_ns * mhz / 1e3
                self._cycles += elapsed_ns * mhz / 1e3
            samples.append((self.chip.t_ns, self._cycles))
        return samples

    def collect(self) -> Batch:
        done_ns, batch = self._queue.popleft()
        self._now_ns = max(self._now_ns, done_ns)
        return batch

    def read_nvml_clocks_mhz(self) -> tuple[float, float | None]:
        report = self.chip.get_report(self._now_ns)
        return report.sm_mhz, report.memory_mhz
