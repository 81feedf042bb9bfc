"""Brings the caller's GPU to a verified clock."""

from ramp_study.analysis.trace import are_distinct_levels
from ramp_study.backends.executor import Executor, launch_probe
from ramp_study.backends.protocols import InProcessGpu
from ramp_study.core.schedule import QUIET_S, Idle, SettleRule, Work
from ramp_study.core.units import NS_PER_S
from ramp_study.core.workloads import LIGHT_WORKLOAD
from ramp_study.experiments.calibration import WARM_S, get_idle_timeout_s, make_fall_rule, make_rise_rule

IDLE_OBSERVATION_S = 3.0  # longer than the hold time of a data-centre GPU
_MIN_WARM_UP_S = 0.01


def get_time_s(gpu: InProcessGpu) -> float:
    """Return the host time of `gpu`, which is virtual on the simulator."""
    return gpu.get_time_ns() / NS_PER_S


class ClockController:
    def __init__(self, gpu: InProcessGpu) -> None:
        self._gpu, self._executor = gpu, Executor(gpu)
        self._rise_rule = make_rise_rule(gpu.gpu_info)
        self.full_mhz = 0.0  # under light load; known after the first warm-up
        self.no_change_timeout_s = get_idle_timeout_s(gpu.gpu_info, IDLE_OBSERVATION_S)

    def warm_up(self, min_duration_s: float = _MIN_WARM_UP_S) -> None:
        """Run light load until the clock is up. Restarting the governor's hold time takes `WARM_S`."""
        work = Work(workload=LIGHT_WORKLOAD, duration_s=min_duration_s, until=self._rise_rule)
        (event,) = self._executor.run([work]).events
        self.full_mhz = event.level_mhz or 0.0
        # Later warm-ups stop at this level, capped because the clock can overshoot after heavy work.
        self._rise_rule = SettleRule(
            sm_mhz=min(self.full_mhz, self._gpu.gpu_info.max_sm_mhz or self.full_mhz),
            memory_mhz=self._gpu.read_nvml_clocks_mhz()[1],
            no_change_timeout_s=2 * QUIET_S,
            timeout_s=self._rise_rule.timeout_s,
        )

    def wait_for_idle_clock(self) -> bool:
        """Idle until the clock has fallen and settled. Return False if it stays up."""
        self.warm_up(WARM_S)
        idle = Idle(until=make_fall_rule(self._gpu.gpu_info, self.no_change_timeout_s))
        (event,) = self._executor.run([idle]).events
        return are_distinct_levels(self.full_mhz, event.level_mhz or self.full_mhz)

    def probe_mhz(self) -> float:
        """Return the true clock, from a kernel that is too short to move it."""
        return launch_probe(self._gpu).mhz
