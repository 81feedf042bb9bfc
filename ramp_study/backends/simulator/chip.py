"""The simulated GPU's clocks and settings, and NVML's view of them, in virtual time."""

import math
from bisect import bisect_right
from collections.abc import Callable, Generator
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from ramp_study.analysis.governor import GovernorState
from ramp_study.backends.settings.changes import (
    AppClocks,
    Change,
    ClockSample,
    LockClocks,
    ResetAppClocks,
    SetAppClocks,
    SetPersistence,
    SettingRefusedError,
    SettingsState,
    UnlockClocks,
)
from ramp_study.backends.simulator.profile import Profile
from ramp_study.core.gpu_info import POWER_CAP
from ramp_study.core.units import NS_PER_S, to_ns
from ramp_study.core.workloads import Workload, get_workload_spec

_POWER_CONTROL_NS = 10_000_000
_NVML_PERIOD_FACTOR = 1.00016  # NVML's timer drifts against the governor's
_IDLE_REASON = 0x1
_AMBIENT_C, _DEGREES_PER_W = 30.0, 0.05


@dataclass
class _Timer:
    due_ns: int
    period_ns: int
    action: Callable[[], None]


class NvmlReport(NamedTuple):
    """One update of NVML's cached fields, in the order of NVML_FIELDS."""

    sm_mhz: int
    memory_mhz: int
    power_mw: int
    temperature_c: int
    utilisation_pct: int
    reasons: int


class Chip:
    def __init__(self, profile: Profile, rng: np.random.Generator) -> None:
        self._profile, self._rng = profile, rng
        self._governor = GovernorState(profile.governor, profile.governor.floor_mhz)
        self.t_ns = 0
        self.cycles = 0.0  # the SM's counter, which also runs while idle
        self.locked_mhz = profile.settings.locked_mhz
        self.app_mhz = profile.governor.ceiling_mhz
        self._boost_until_ns: float = 0
        self._context_phase_ns = to_ns(rng.uniform(0, profile.context.timer_s))
        self._load: Workload | None = None
        self._power_fraction, self._is_heavy = 0.0, False  # of `_load`
        self._throttle_depth, self._heavy_changed_ns = 0.0, 0
        self._busy_ns = self._busy_at_period_start_ns = self._busy_at_window_start_ns = self._utilisation_pct = 0
        self._timers = [
            _Timer(to_ns(rng.uniform(0, period_s)) + 1, to_ns(period_s), action)
            for period_s, action in (
                (profile.governor.period_s, self._run_governor),
                (profile.nvml.utilisation_window_s, self._close_window),
                (profile.nvml.refresh_s * _NVML_PERIOD_FACTOR, self._update_nvml),
            )
        ]
        self.refreshes_ns: list[int] = []
        self.reports: list[NvmlReport] = []
        self._update_nvml()

    def get_report(self, t_ns: int) -> NvmlReport:
        return self.reports[bisect_right(self.refreshes_ns, t_ns) - 1]

    def start_boost(self) -> None:
        if self._profile.context.boosts:
            self._boost_until_ns = math.inf
            self._governor = GovernorState(self._profile.governor, self._profile.governor.ceiling_mhz)

    def stop_boost(self) -> None:
        if self._boost_until_ns == math.inf:
            timer_ns = to_ns(self._profile.context.timer_s)
            self._boost_until_ns = self.t_ns + 2 * timer_ns - (self.t_ns - self._context_phase_ns) % timer_ns

    def set_load(self, load: Workload | None) -> tuple[float, int]:
        """Switch to `load`. Return the true clock, and the nanoseconds for which it stays constant."""
        if load != self._load:
            spec = get_workload_spec(load) if load else None
            is_heavy = spec is not None and spec.may_throttle
            if is_heavy != self._is_heavy:
                self._heavy_changed_ns = self.t_ns
            self._load, self._is_heavy = load, is_heavy
            self._power_fraction = (spec and spec.power_fraction) or 0.0
        next_ns = min(timer.due_ns for timer in self._timers)
        if self._is_controlling_power:
            next_ns = min(next_ns, (self.t_ns // _POWER_CONTROL_NS + 1) * _POWER_CONTROL_NS)
        return self._compute_sm_mhz(is_reported=False), next_ns - self.t_ns

    def advance(self, until_ns: int, load: Workload | None = None) -> list[tuple[int, float]]:
        """Run `load` until `until_ns`. Return each time at which the true clock may have changed, and its value."""
        clocks = []
        while self.t_ns < until_ns:
            mhz, duration_ns = self.set_load(load)
            clocks.append((self.t_ns, mhz))
            duration_ns = min(duration_ns, until_ns - self.t_ns)
            if load:
                self._busy_ns += duration_ns
            self.t_ns += duration_ns
            self.cycles += duration_ns * mhz / 1e3
            if self._is_controlling_power and self.t_ns % _POWER_CONTROL_NS == 0:
                self._run_power_controller()
            for timer in self._timers:
                if timer.due_ns == self.t_ns:
                    timer.due_ns += timer.period_ns
                    timer.action()
        return clocks

    @property
    def _is_controlling_power(self) -> bool:
        return self._profile.throttle is not None and (self._is_heavy or self._throttle_depth > 1e-3)

    def _compute_sm_mhz(self, is_reported: bool) -> float:
        governor, throttle = self._profile.governor, self._profile.throttle
        mhz = self.locked_mhz or min(self._governor.mhz, self.app_mhz)
        if not throttle:
            return mhz
        # NVML reports the cap, but not the immediate drop at the start of heavy load.
        cap_mhz = throttle.compute_cap_mhz(self._throttle_depth, self._is_heavy, governor.ceiling_mhz)
        if self._is_heavy and is_reported and self._throttle_depth < 0.1:
            return mhz
        step_count = round((governor.ceiling_mhz - cap_mhz) / governor.step_mhz)
        return min(mhz, governor.ceiling_mhz - step_count * governor.step_mhz)

    def _run_power_controller(self) -> None:
        assert self._profile.throttle
        elapsed_s = (self.t_ns - self._heavy_changed_ns) / NS_PER_S
        self._throttle_depth = self._profile.throttle.compute_depth(
            self._throttle_depth, self._is_heavy, elapsed_s - _POWER_CONTROL_NS / NS_PER_S, elapsed_s
        )

    def _run_governor(self) -> None:
        governor = self._profile.governor
        busy_fraction = (self._busy_ns - self._busy_at_period_start_ns) / to_ns(governor.period_s)
        self._busy_at_period_start_ns = self._busy_ns
        if self.t_ns < self._boost_until_ns:
            return
        if self._boost_until_ns:
            self._boost_until_ns, self._governor.low_period_count = 0, governor.hold_period_count - 1
        self._governor.advance(busy_fraction)

    def _close_window(self) -> None:
        window_ns = to_ns(self._profile.nvml.utilisation_window_s)
        self._utilisation_pct = round(100 * (self._busy_ns - self._busy_at_window_start_ns) / window_ns)
        self._busy_at_window_start_ns = self._busy_ns

    def _update_nvml(self) -> None:
        governor, power, memory_levels_mhz = self._profile.governor, self._profile.power, self._profile.memory_mhz
        sm_mhz = self._compute_sm_mhz(is_reported=True)
        amplitude_mhz = max(governor.ceiling_mhz - governor.floor_mhz, 1)
        clock_fraction = (sm_mhz - governor.floor_mhz) / amplitude_mhz
        power_w = power.floor_w + clock_fraction * (power.ceiling_w - power.floor_w)
        power_w += self._power_fraction * (power.limit_w - power.ceiling_w) + self._rng.normal(0, 0.2)
        governor_fraction = (self._governor.mhz - governor.floor_mhz) / amplitude_mhz
        memory_mhz = memory_levels_mhz[min(int(governor_fraction * len(memory_levels_mhz)), len(memory_levels_mhz) - 1)]
        reasons = 0 if self._load else _IDLE_REASON
        if self._throttle_depth > 0.1:
            reasons = POWER_CAP
        temperature_c = _AMBIENT_C + _DEGREES_PER_W * power_w
        values = (sm_mhz, memory_mhz, 1000 * power_w, temperature_c, self._utilisation_pct, reasons)
        self.refreshes_ns.append(self.t_ns)
        self.reports.append(NvmlReport(*(round(value) for value in values)))


class SimulatedSettings:
    def __init__(self, profile: Profile, chip: Chip, sleep: Callable[[float], None]) -> None:
        self._profile, self._chip, self._sleep = profile, chip, sleep
        self.persistence = profile.settings.persistence

    def get_refusal_reason(self) -> str | None:
        return None

    def read(self) -> SettingsState:
        governor, memory_mhz = self._profile.governor, round(max(self._profile.memory_mhz))
        ceiling_mhz = round(governor.ceiling_mhz)
        supported = [
            *range(round(governor.floor_mhz), ceiling_mhz, max(1, round(governor.step_mhz))),
            ceiling_mhz,
        ]
        has_app_clocks = self._profile.settings.app_clocks
        return SettingsState(
            persistence=self.persistence,
            app_clocks=AppClocks(memory_mhz, round(self._chip.app_mhz)) if has_app_clocks else None,
            supported_mhz={memory_mhz: supported},
            default_app_clocks=AppClocks(memory_mhz, ceiling_mhz) if has_app_clocks else None,
        )

    def poll_sm_clock(self, interval_s: float) -> Generator[ClockSample]:
        while True:
            yield ClockSample(self._chip.get_report(self._chip.t_ns).sm_mhz, process_count=0)
            self._sleep(interval_s)

    def write(self, change: Change) -> None:
        if self._profile.settings.setters == "not permitted":
            raise SettingRefusedError("the simulated driver refused: only an administrator may do that")
        if self._profile.settings.setters == "ignored":
            return
        match change:
            case SetPersistence():
                self.persistence = change.enabled
            case SetAppClocks():
                self._chip.app_mhz = change.clocks.sm_mhz
            case ResetAppClocks():
                self._chip.app_mhz = self._profile.governor.ceiling_mhz
            case LockClocks():
                self._chip.locked_mhz = change.sm_mhz
            case UnlockClocks():
                self._chip.locked_mhz = None

    def drop_pins(self) -> None:
        """Reset the pins, as the driver does when its last client leaves with persistence off."""
        self._chip.app_mhz = self._profile.governor.ceiling_mhz
        self._chip.locked_mhz = self._profile.settings.locked_mhz
