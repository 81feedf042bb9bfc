"""Each condition's first trial, which finds the GPU's clock levels and the waits that it needs."""

from dataclasses import dataclass

import msgspec
import numpy as np

from ramp_study.analysis.trace import are_distinct_levels, get_tolerance_mhz
from ramp_study.core.conditions import Condition
from ramp_study.core.gpu_info import GpuInfo
from ramp_study.core.manifest import Manifest
from ramp_study.core.schedule import QUIET_S, Idle, Schedule, SettleRule, Work
from ramp_study.core.trial import Trial
from ramp_study.core.units import NS_PER_S
from ramp_study.core.workloads import LIGHT_WORKLOAD
from ramp_study.experiments.traces import get_nvml_readings, get_nvml_value, get_step_clock

CALIBRATION_CASE = "idle-scout"
_RISE_NO_CHANGE_TIMEOUT_S = 3.0
_RISE_TIMEOUT_S = 20.0
_FALL_TIMEOUT_S = 120.0
# GPUs that lower their memory clock when idle, such as GeForce, are known to hold their clocks for up to 18 s.
_DEEP_IDLE_OBSERVATION_S = 30.0
_DEEP_IDLE_MEMORY_FRACTION = 0.3
_EXPECTED_FALL_OBSERVATION_S = 20.0
# The previous worker's boost ends up to 2 s after it, and lowers the clock. The new worker's start takes the rest.
_BOOST_EXPIRY_S = 1.6
WARM_S = 0.45  # two governor periods of 200 ms: at least one is fully busy, which restarts the hold time
PHASE_JITTER_S = 0.2  # a random delay of up to this long spreads trials over the governor period


def get_idle_timeout_s(gpu_info: GpuInfo, min_timeout_s: float) -> float:
    """Return how long an idle clock must stay up before it counts as not falling."""
    deep_idle_mhz = _DEEP_IDLE_MEMORY_FRACTION * (gpu_info.max_memory_mhz or 0)
    if gpu_info.min_memory_mhz and gpu_info.min_memory_mhz > deep_idle_mhz:
        return min_timeout_s
    return max(min_timeout_s, _DEEP_IDLE_OBSERVATION_S)


def make_rise_rule(gpu_info: GpuInfo, is_pinned: bool = False) -> SettleRule:
    return SettleRule(
        sm_mhz=None if is_pinned else gpu_info.max_sm_mhz,
        memory_mhz=gpu_info.max_memory_mhz,
        no_change_timeout_s=_RISE_NO_CHANGE_TIMEOUT_S,
        timeout_s=_RISE_TIMEOUT_S,
    )


def make_fall_rule(gpu_info: GpuInfo, no_change_timeout_s: float) -> SettleRule:
    return SettleRule(
        sm_mhz=gpu_info.min_sm_mhz,
        no_change_timeout_s=no_change_timeout_s,
        timeout_s=no_change_timeout_s + _FALL_TIMEOUT_S,
    )


def make_settling_load(manifest: Manifest, condition: Condition) -> Work:
    """Return light load that lasts until the clock has settled, at a level that need not be known."""
    until = make_rise_rule(manifest.gpu_info, bool(condition.pin and condition.pin.sm_mhz))
    return Work(role="load", workload=LIGHT_WORKLOAD, duration_s=WARM_S, until=until)


def make_settling_idle(manifest: Manifest, condition: Condition, has_context: bool = True) -> Idle:
    """Return an idle step that lasts until the clock has fallen, or has stayed up for the plan's longest idle time."""
    gpu_info, idle = manifest.gpu_info, manifest.plan.idle
    traffic_gaps_s = (pattern.gap_s for pattern in idle.traffic)
    observation_s = max((idle.observation_s, idle.sustain_s or 0, *idle.fixed_gaps_s, *traffic_gaps_s))
    # Where a fall is expected, a longer timeout costs time only on a GPU that needs it.
    if (condition.no_boost or not has_context) and not condition.pin:
        observation_s = max(observation_s, _EXPECTED_FALL_OBSERVATION_S)
    return Idle(role="watch", until=make_fall_rule(gpu_info, get_idle_timeout_s(gpu_info, observation_s)))


def get_power_window_s(manifest: Manifest) -> float:
    """Return how long after a change NVML's power reading still includes time from before it."""
    return 0.25 if manifest.sensors.power_is_instant else 1.25


def make_calibration_schedule(manifest: Manifest, condition: Condition) -> Schedule:
    """Return a load and a fall. The fall has no idle probes, so that no kernel of ours can keep the clock up."""
    load = make_settling_load(manifest, condition)
    if condition.no_boost:
        load = msgspec.structs.replace(load, duration_s=_BOOST_EXPIRY_S)
    rest = Idle(role="rest", duration_s=get_power_window_s(manifest))
    return Schedule((load, make_settling_idle(manifest, condition), rest))


@dataclass(frozen=True)
class Calibration:
    """One condition's clock levels and approximate ramp times."""

    busy_mhz: float
    busy_memory_mhz: float | None
    idle_mhz: float
    idle_memory_mhz: float | None
    rise_s: float  # until the clock stayed at `busy_mhz`, plus WARM_S
    hold_s: float  # as NVML reported it; `settle_s` if the SM clock never fell
    settle_s: float  # from the end of the load to the end of the observation

    @classmethod
    def from_trial(cls, trial: Trial) -> "Calibration":
        load, idle = (trial.info.events[trial.find_step(role)] for role in ("load", "watch"))
        assert load.level_mhz
        assert idle.level_mhz
        t_s, mhz = get_nvml_readings(trial, "sm_mhz", idle.begin_ns)
        peak_mhz = mhz.max()
        fallen_s = t_s[(t_s > max(t_s[mhz.argmax()], 0)) & (mhz < peak_mhz - 2 * get_tolerance_mhz(peak_mhz))]
        settle_s = (idle.end_ns - idle.begin_ns) / NS_PER_S
        rise = get_step_clock(trial, trial.find_step("load"))
        rising_s = rise.t_s[rise.mhz < load.level_mhz - 2 * get_tolerance_mhz(load.level_mhz)]
        return cls(
            busy_mhz=load.level_mhz,
            busy_memory_mhz=get_nvml_value(trial, "memory_mhz", load.end_ns),
            idle_mhz=idle.level_mhz,
            idle_memory_mhz=get_nvml_value(trial, "memory_mhz", trial.info.events[-1].end_ns),
            rise_s=WARM_S + float(np.max(rising_s, initial=0)),
            hold_s=float(np.min(fallen_s, initial=settle_s)),
            settle_s=settle_s,
        )

    @property
    def sm_falls(self) -> bool:
        return are_distinct_levels(self.busy_mhz, self.idle_mhz)

    @property
    def falls(self) -> bool:
        """Whether the SM clock or the memory clock fell in idle."""
        return self.sm_falls or are_distinct_levels(self.busy_memory_mhz or 0, self.idle_memory_mhz or 0)

    def make_busy_rule(self, verify: bool = False) -> SettleRule:
        return SettleRule(
            sm_mhz=self.busy_mhz,
            memory_mhz=self.busy_memory_mhz,
            no_change_timeout_s=self.rise_s + QUIET_S,
            timeout_s=3 * self.rise_s + 2 * QUIET_S,
            verify=verify,
        )

    def make_idle_rule(self, verify: bool = False) -> SettleRule:
        return SettleRule(
            sm_mhz=self.idle_mhz,
            memory_mhz=self.idle_memory_mhz,
            no_change_timeout_s=2 * self.hold_s + 2 * QUIET_S,
            timeout_s=4 * self.settle_s + 4 * QUIET_S,
            verify=verify,
        )

    def make_warm_up(self, rng: np.random.Generator, min_duration_s: float = 0.0) -> Work:
        """Return light load that ends at a verified full clock, and at a random phase of the governor period."""
        jitter_s = rng.uniform(0, PHASE_JITTER_S) if self.falls else 0.0
        duration_s = max(min_duration_s, WARM_S if self.falls else 0.05) + jitter_s
        until = self.make_busy_rule(verify=True)
        return Work(role="warm", workload=LIGHT_WORKLOAD, duration_s=duration_s, until=until, extend_s=0.1)

    def make_cool_down(self) -> Idle:
        """Return an idle step that ends at a verified idle clock."""
        return Idle(role="cold", until=self.make_idle_rule(verify=True))
