"""Puts conditions in force, and verifies that they stay so."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from ramp_study.analysis.trace import are_distinct_levels, get_tolerance_mhz
from ramp_study.backends.protocols import LiveSettings
from ramp_study.backends.session import GpuSession
from ramp_study.backends.settings.changes import Change, LockClocks, SetAppClocks, SetPersistence, SettingRefusedError
from ramp_study.backends.settings.manager import MIN_REACHABLE_FRACTION, ClockBaseline, is_at_pin
from ramp_study.core.conditions import DEFAULT, Condition, get_no_boost_unsupported_reason
from ramp_study.core.errors import WorkerError
from ramp_study.core.gpu_info import POWER_CAP, THROTTLE_REASONS, GpuInfo
from ramp_study.core.manifest import Manifest
from ramp_study.core.schedule import QUIET_S, CloseContext, Schedule, Traffic, Work
from ramp_study.core.trial import MISSING, Trial
from ramp_study.core.units import to_ns
from ramp_study.core.workloads import get_workload_spec
from ramp_study.experiments.calibration import make_settling_idle, make_settling_load
from ramp_study.experiments.traces import get_true_clock

_SETTING_TITLES = ("persistence mode", "the SM application clock", "the memory application clock")
_MIN_LOCKED_FRACTION = 0.95  # of the measured locked clock, which temperature moves by a few steps
_MIN_DEVIATION_S = 0.25
# An idle GeForce or GB10 reports the power cap whether it is locked or not.
_SLOWDOWN_REASONS = sum(THROTTLE_REASONS.values()) & ~POWER_CAP

_MAX_IDLE_CLOCK_FACTOR = 1.5  # over the lowest supported clock
_PERSISTENCE_OFF = SetPersistence(False)


class VerifiedLock(NamedTuple):
    requested_mhz: int
    measured_mhz: float  # lower than requested where the highest supported clock is out of reach


def find_settings_change(expected: LiveSettings, actual: LiveSettings) -> str | None:
    """Describe the first setting that differs. One that either side does not report is skipped."""
    for title, before, after in zip(_SETTING_TITLES, expected, actual, strict=True):
        if before is not None and after is not None and before != after:
            return f"{title} changed from {_format_setting(before)} to {_format_setting(after)}"
    return None


def _format_setting(value: bool | int) -> str:
    if isinstance(value, bool):
        return "on" if value else "off"
    return f"{value} MHz"


def find_lock_change(trial: Trial, lock: VerifiedLock) -> str | None:
    """Describe how the SM clock in `trial` contradicts `lock`, which NVML cannot read back."""
    max_mhz = lock.requested_mhz + get_tolerance_mhz(lock.requested_mhz)
    if len(trace := get_true_clock(trial)) and trace.mean_mhz() > max_mhz:
        return f"the SM clock left its lock at {lock.requested_mhz} MHz and ran at {trace.mean_mhz():.0f} MHz"

    t_ns, sm_mhz, reasons = trial.samples.t_ns, trial.samples.fields["sm_mhz"], trial.samples.fields["reasons"]
    if not len(t_ns):
        return None
    may_be_throttled = (reasons != MISSING) & (reasons & _SLOWDOWN_REASONS != 0)
    for step, event in zip(trial.info.schedule.steps, trial.info.events, strict=True):
        if isinstance(step, Work | Traffic) and get_workload_spec(step.workload).power_fraction != 0:
            may_be_throttled |= (t_ns >= event.begin_ns) & (t_ns <= event.end_ns + to_ns(QUIET_S))
    is_low = (sm_mhz != MISSING) & (sm_mhz < _MIN_LOCKED_FRACTION * lock.measured_mhz) & ~may_be_throttled
    # A sample holds until the next one. The first QUIET_S may still show the previous trial's throttling.
    durations_ns = np.diff(np.maximum(t_ns, t_ns[0] + to_ns(QUIET_S)))
    is_deviation = (is_low | (sm_mhz > max_mhz))[:-1] & ~may_be_throttled[1:] & (durations_ns > 0)
    if durations_ns[is_deviation].sum() < to_ns(_MIN_DEVIATION_S):
        return None
    return f"the SM clock left its lock at {lock.requested_mhz} MHz and read {sm_mhz[:-1][is_deviation][-1]} MHz"


def has_custom_power_limit(gpu_info: GpuInfo) -> bool:
    return gpu_info.power_limit_w is not None and gpu_info.default_power_limit_w not in (None, gpu_info.power_limit_w)


def list_condition_changes(gpu: GpuSession, condition: Condition) -> list[Change]:
    """Return the changes that `condition` needs, calling no setter. Raise SettingRefusedError if it is unavailable."""
    if condition.no_boost and (reason := get_no_boost_unsupported_reason(gpu.gpu_info.driver)):
        raise SettingRefusedError(reason, "unsupported")
    changes, gpu_info = gpu.settings_manager.list_changes(condition), gpu.gpu_info
    if _PERSISTENCE_OFF in changes and has_custom_power_limit(gpu_info):
        raise SettingRefusedError(
            f"turning persistence off would lose this GPU's power limit of {gpu_info.power_limit_w:g} W; "
            "have an administrator turn it off, and measure the GPU as found"
        )
    return changes


class ConditionController:
    """Switches a GPU between conditions. `measure` runs and stores the trials that verify a setting."""

    def __init__(self, gpu: GpuSession, measure: Callable[[Condition, str, Schedule], Trial]) -> None:
        self._gpu, self._measure = gpu, measure
        self._current = DEFAULT
        self._initial_settings = LiveSettings(
            gpu.gpu_info.persistence, gpu.gpu_info.app_sm_mhz, gpu.gpu_info.app_memory_mhz
        )
        self._changes: list[Change] = []  # in force
        self._lock: VerifiedLock | None = None

    def enter(self, condition: Condition, manifest: Manifest) -> None:
        """Put `condition` in force, or raise SettingRefusedError."""
        if condition == self._current:
            return
        changes = list_condition_changes(self._gpu, condition)
        self._apply(DEFAULT)
        if changes:
            self._check_before_changes(changes, manifest)
        self._apply(condition)
        self._changes = changes
        for pin in (change for change in changes if isinstance(change, LockClocks | SetAppClocks)):
            try:
                self._check_pin(pin, condition, manifest)
            except SettingRefusedError:
                self._apply(DEFAULT)
                raise

    def reapply_pins(self) -> None:
        """Set the pins again after the driver was released, which drops them while persistence is off."""
        self._gpu.acquire_driver()
        try:
            self._gpu.settings_manager.reapply()
        except SettingRefusedError:
            self._reset_to_default()
            raise

    def find_outside_change(self, trial: Trial) -> str | None:
        """Describe a setting that stopped being the current condition's during `trial`, or return None."""
        if trial.info.schedule.releases_driver:
            return None  # the driver drops pins in such a trial; the next trial is checked
        expected = self._initial_settings
        for change in self._changes:
            if isinstance(change, SetPersistence):
                expected = expected._replace(persistence=change.enabled)
            elif isinstance(change, SetAppClocks):
                expected = expected._replace(app_sm_mhz=change.clocks.sm_mhz, app_memory_mhz=change.clocks.memory_mhz)
        if description := find_settings_change(expected, self._gpu.read_live_settings()):
            return description
        if self._lock is None or trial.info.interference:  # another process's load can throttle a locked clock
            return None
        return find_lock_change(trial, self._lock)

    def _reset_to_default(self) -> None:
        self._current, self._changes, self._lock = DEFAULT, [], None

    def _apply(self, condition: Condition) -> None:
        if self._current.has_settings or condition.has_settings:
            self._gpu.stop_worker()
            self._gpu.acquire_driver()
            self._reset_to_default()  # the state that remains if `apply` is refused
            self._gpu.settings_manager.apply(condition)
        self._current = condition

    def _measure_levels_mhz(self, condition: Condition, case: str, manifest: Manifest) -> tuple[float, float]:
        """Return the clock under light load, and idle without a context, because a context can act like a lock."""
        schedule = Schedule(
            (make_settling_load(manifest, condition), CloseContext(), make_settling_idle(manifest, condition))
        )
        load, _, rest = self._measure(condition, case, schedule).info.events
        return load.level_mhz or 0, rest.level_mhz or 0

    def _check_before_changes(self, changes: list[Change], manifest: Manifest) -> None:
        """Raise if another process uses the GPU, or if `changes` would erase a pin that cannot be read back."""
        settings_manager = self._gpu.settings_manager
        if settings_manager.baseline is None or self._may_have_other_processes():
            # Like any trial, this one detects another process, waits for it to end, and raises if it does not.
            levels_mhz = self._measure_levels_mhz(DEFAULT, "lock-check", manifest)
            settings_manager.baseline = ClockBaseline(*levels_mhz, lambda: self._measure_busy_mhz(manifest))
        busy_mhz, idle_mhz, _ = settings_manager.baseline
        drops_pins = _PERSISTENCE_OFF in changes
        erases_lock = drops_pins or any(isinstance(change, LockClocks) for change in changes)
        if erases_lock and _is_apparently_locked(self._gpu.gpu_info, busy_mhz, idle_mhz):
            raise SettingRefusedError(
                f"the GPU behaves as if someone has locked its clock ({busy_mhz:.0f} MHz busy, {idle_mhz:.0f} MHz "
                "at rest), and that lock could not be restored; ask whoever set it, or measure the GPU as found"
            )
        erases_app_clocks = drops_pins or any(isinstance(change, SetAppClocks) for change in changes)
        app_mhz = self._gpu.gpu_info.app_sm_mhz or 0
        if (
            erases_app_clocks
            and not are_distinct_levels(busy_mhz, app_mhz)
            and settings_manager.read_initial_state().may_auto_boost
        ):
            raise SettingRefusedError(
                f"the GPU does not boost above its default application clock of {app_mhz} MHz, as if someone has "
                "pinned it there, and a reset would remove that pin; ask whoever set it, or measure the GPU as found"
            )

    def _may_have_other_processes(self) -> bool:
        try:
            return self._gpu.count_other_processes() > 0
        except WorkerError:
            return True  # the check trial replaces the dead sampler

    def _measure_busy_mhz(self, manifest: Manifest) -> float:
        """Return the SM clock under light load. Stores no trial, because it also runs after an error or Ctrl-C."""
        self._gpu.stop_processes()
        try:
            trial = self._gpu.run(Schedule((make_settling_load(manifest, DEFAULT),), poll=False), no_boost=False)
        finally:
            self._gpu.stop_worker()
        return trial.info.events[0].level_mhz or 0

    def _check_pin(self, pin: LockClocks | SetAppClocks, condition: Condition, manifest: Manifest) -> None:
        pin_mhz = pin.sm_mhz if isinstance(pin, LockClocks) else pin.clocks.sm_mhz
        busy_mhz, idle_mhz = self._measure_levels_mhz(condition, "pin-check", manifest)
        is_effective = is_at_pin(busy_mhz, pin_mhz, self._gpu.gpu_info.max_sm_mhz)
        if isinstance(pin, LockClocks):
            baseline = self._gpu.settings_manager.baseline
            assert baseline
            # On a GPU that idles at its busy clock, a flat clock short of the pin is no evidence of a lock.
            is_unchanged = not are_distinct_levels(idle_mhz, baseline.idle_mhz) and are_distinct_levels(
                idle_mhz, pin_mhz
            )
            is_effective = is_effective and not are_distinct_levels(busy_mhz, idle_mhz) and not is_unchanged
        if not is_effective:
            raise SettingRefusedError(
                f"the driver accepted a pin at {pin_mhz} MHz, but the clock ran at {busy_mhz:.0f} MHz under "
                f"load and {idle_mhz:.0f} MHz at rest; try another clock",
                "without effect",
            )
        if isinstance(pin, LockClocks):
            self._lock = VerifiedLock(pin_mhz, min(busy_mhz, idle_mhz))


def _is_apparently_locked(gpu_info: GpuInfo, busy_mhz: float, idle_mhz: float) -> bool:
    is_flat = not are_distinct_levels(busy_mhz, idle_mhz)
    if gpu_info.min_sm_mhz is None and gpu_info.app_sm_mhz:
        # A GB10 lists no supported clocks, and unlocked it may idle at its application clock.
        is_capped = busy_mhz < gpu_info.app_sm_mhz - get_tolerance_mhz(gpu_info.app_sm_mhz)
        return is_capped or (is_flat and are_distinct_levels(idle_mhz, gpu_info.app_sm_mhz))
    return (
        is_flat
        or idle_mhz > _MAX_IDLE_CLOCK_FACTOR * (gpu_info.min_sm_mhz or idle_mhz)
        or busy_mhz < MIN_REACHABLE_FRACTION * (gpu_info.app_sm_mhz or gpu_info.max_sm_mhz or 0)
    )
