"""A simulated GPU on which a test launches kernels with injected causes of latency."""

import math

from ramp_study.backends.simulator.profile import load_profile
from ramp_study.backends.simulator.session import InProcessSimulatedGpu
from ramp_study.core.units import to_ns

_LAUNCH_S, _COLD_HOST_S, _FLUSH_S = 12e-6, 220e-6, 50e-6


class SimulatedCaller(InProcessSimulatedGpu):
    def __init__(self, profile="h100", no_boost=False, seed=0):
        super().__init__(load_profile(profile), seed, no_boost)
        self.is_cache_cold, self.total_pulse_s, self._last_launch_ns = True, 0.0, 0

    def run_kernel(self, full_clock_s, workload="spin", fixed_s=0.0, cold_cache_s=0.0):
        """Launch a kernel that takes `full_clock_s` at the full clock, plus `fixed_s` at any clock."""
        idle_s = (self.get_time_ns() - self._last_launch_ns) / 1e9
        self.run_on_host(_LAUNCH_S + _COLD_HOST_S * (1 - math.exp(-idle_s / 0.2)))
        self._last_launch_ns, chip = self.get_time_ns(), self.chip
        end_cycles = chip.cycles + full_clock_s * 1e6 * self.gpu_info.max_sm_mhz
        while end_cycles - chip.cycles > 2:
            mhz, constant_ns = chip.set_load(workload)
            chip.advance(chip.t_ns + min(constant_ns, math.ceil(1e3 * (end_cycles - chip.cycles) / mhz)), workload)
        chip.advance(chip.t_ns + to_ns(fixed_s + (cold_cache_s if self.is_cache_cold else 0)), workload)
        self.is_cache_cold = False

    def run_on_host(self, duration_s):
        self.sleep_until(self.get_time_ns() + to_ns(duration_s * self._rng.uniform(0.95, 1.05)))

    def run_pulse(self, duration_s):
        assert not self.are_pulses_cancelled
        self.total_pulse_s += duration_s
        super().run_pulse(duration_s)

    def _queue_flush(self):
        self.run_kernel(0, fixed_s=_FLUSH_S)
        self.is_cache_cold = True
