"""Applies a condition's settings, and verifiably restores the initial ones."""

import logging
from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager, suppress
from itertools import islice
from typing import NamedTuple, Self

from ramp_study.analysis.trace import are_distinct_levels, get_tolerance_mhz
from ramp_study.backends.settings.changes import (
    Change,
    JournalEntry,
    LockClocks,
    ResetAppClocks,
    SetAppClocks,
    SettingRefusedError,
    SettingsPort,
    SettingsState,
    UnlockClocks,
    describe_change,
    is_in_force,
    is_visible,
    list_needed_changes,
)
from ramp_study.backends.settings.journal import Journal
from ramp_study.backends.settings.watchdog import defer_signals
from ramp_study.core.conditions import Condition
from ramp_study.core.errors import GpuError, RampStudyError

# A GeForce's highest supported clock is beyond what its voltage allows, so it runs somewhat below.
MIN_REACHABLE_FRACTION = 0.8
_UNLOCK_TIMEOUT_S = 30.0  # a GeForce holds its clock for up to 18 s after its last kernel
_POLL_INTERVAL_S = 0.1

# Application clocks restored while persistence is still off are dropped again, hence a second pass.
_UNDO_PASSES = 2

_logger = logging.getLogger(__name__)


class ClockBaseline(NamedTuple):
    """The SM clock before any change, and a function that measures `busy_mhz` again."""

    busy_mhz: float
    idle_mhz: float
    measure_busy_mhz: Callable[[], float]


def is_at_pin(sm_mhz: float, pin_mhz: int, highest_mhz: int | None) -> bool:
    """Return whether a pin at `pin_mhz` would give `sm_mhz` under light load."""
    is_highest = pin_mhz >= (highest_mhz or pin_mhz)
    min_mhz = MIN_REACHABLE_FRACTION * pin_mhz if is_highest else pin_mhz - get_tolerance_mhz(pin_mhz)
    return min_mhz <= sm_mhz <= pin_mhz + get_tolerance_mhz(pin_mhz)


def verify_pin_removed(
    pin: LockClocks | SetAppClocks, entry: JournalEntry, port: SettingsPort, baseline: ClockBaseline | None
) -> bool:
    """Return True if the SM clock shows that `pin` is gone, and False if it cannot tell.

    Raise GpuError if the clock stays at the pin. `baseline` is None in a process that cannot launch kernels.
    """
    pin_mhz = pin.sm_mhz if isinstance(pin, LockClocks) else pin.clocks.sm_mhz
    idle_mhz = entry.idle_sm_mhz or min(entry.initial_state.supported_sm_mhz, default=0)
    if isinstance(pin, LockClocks) and are_distinct_levels(idle_mhz, pin_mhz):
        return _wait_for_unlock(pin_mhz, idle_mhz, entry.initial_state, port)
    if baseline is None or not are_distinct_levels(baseline.busy_mhz, pin_mhz):
        return False
    if not are_distinct_levels(busy_mhz := baseline.measure_busy_mhz(), pin_mhz):
        raise GpuError(
            f"the driver ignored the request to remove the pin at {pin_mhz} MHz: the SM clock runs at "
            f"{busy_mhz:.0f} MHz under load, against {baseline.busy_mhz:.0f} MHz before the change"
        )
    return True


def _wait_for_unlock(lock_mhz: int, idle_mhz: float, state: SettingsState, port: SettingsPort) -> bool:
    sample = None
    with closing(port.poll_sm_clock(_POLL_INTERVAL_S)) as samples:
        for sample in islice(samples, round(_UNLOCK_TIMEOUT_S / _POLL_INTERVAL_S)):
            # Any other reading below the lock may be throttling from the last trial, so only the final one counts.
            is_above_lock = sample.sm_mhz > lock_mhz + get_tolerance_mhz(lock_mhz)
            if is_above_lock or not are_distinct_levels(sample.sm_mhz, idle_mhz):
                return True
    if sample is None:
        return False
    if not is_at_pin(sample.sm_mhz, lock_mhz, state.highest_sm_mhz):
        return True
    unlocked_busy_mhz = state.highest_sm_mhz or lock_mhz
    if state.app_clocks and not state.has_default_app_clocks:
        unlocked_busy_mhz = state.app_clocks.sm_mhz
    if sample.process_count and not are_distinct_levels(unlocked_busy_mhz, lock_mhz):
        return False  # another process would hold an unlocked clock at the same level
    raise GpuError(
        f"the driver ignored the request to unlock the SM clock, which still reads {sample.sm_mhz} MHz "
        f"after {_UNLOCK_TIMEOUT_S:g} s"
    )


class SettingsManager:
    """The only caller of a port's `write`. The GPU's lock must be held for this object's lifetime."""

    def __init__(self, port: SettingsPort, journal: Journal, allow_changes: bool) -> None:
        self._port = port
        self._journal = journal
        self._allow_changes = allow_changes
        self._entry: JournalEntry | None = None
        self.baseline: ClockBaseline | None = None  # set before the first change, by a caller that can load the GPU
        self.warn: Callable[[str], None] = lambda _line: None  # receives what `restore` skipped or could not verify

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_exception: object) -> None:
        try:
            self.restore()
        except RampStudyError:
            # Not a `finally`: after an interrupt that precedes `restore`, the watchdog is still needed.
            self._journal.close()
            raise

    def recover(self, stale_entry: JournalEntry | None = None) -> list[str]:
        """Undo `stale_entry`, by default the journal of an interrupted run. Return a line for each action."""
        if self._entry or (stale_entry := stale_entry or self._journal.load()) is None:
            return []
        if stale_entry.boot_id != self._journal.boot_id:
            self._journal.clear()
            return ["discarded an interrupted run's journal: its settings ended with the reboot"]
        if reason := self._port.get_refusal_reason():
            return [f"an interrupted run's settings are not undone, and its journal is kept: {reason}"]
        with defer_signals():
            self._entry = stale_entry
            written_steps, warnings = self._undo_entry(stale_entry)
        lines = [f"undid an interrupted run's change: {describe_change(change)}" for change in written_steps] + warnings
        return lines or ["removed an interrupted run's journal: the settings were already restored"]

    def recover_if_permitted(self) -> list[str]:
        """Call `recover` at the start of a run. Raise GpuError if that needs a change that is not permitted."""
        stale_entry = self._journal.load()
        is_permitted = self._allow_changes and not self._port.get_refusal_reason()
        if stale_entry and stale_entry.boot_id == self._journal.boot_id and not is_permitted:
            changes = "; ".join(map(describe_change, stale_entry.changes)) or "none recorded"
            raise GpuError(
                f"an interrupted run's changes may still be in force ({changes}), and this run may not change "
                "GPU settings; run `ramp-study restore` first"
            )
        return self.recover(stale_entry)

    def list_changes(self, condition: Condition) -> list[Change]:
        """Return what `apply` would change, relative to the initial state. Calls no setter."""
        if not condition.has_settings:
            return []
        return self._list_permitted_changes(condition, self.read_initial_state())

    def read_initial_state(self) -> SettingsState:
        """Return the settings as they were before this run's changes."""
        return self._entry.initial_state if self._entry else self._port.read()

    def apply(self, condition: Condition) -> None:
        """Replace the previous condition. A pin needs the caller to hold the driver if persistence is off."""
        self.restore()
        if self._allow_changes:
            self.recover()  # an interrupted run's journal must never be overwritten
        if not condition.has_settings:
            return
        initial_state = self._port.read()
        if changes := self._list_permitted_changes(condition, initial_state):
            with self._restore_on_error():
                idle_sm_mhz = self.baseline.idle_mhz if self.baseline else None
                entry = self._entry = JournalEntry(self._journal.boot_id, initial_state, idle_sm_mhz=idle_sm_mhz)
                for change in changes:
                    entry = self._apply_change(change, entry)

    def reapply(self) -> None:
        """Set the pins again that the driver may have dropped. On failure, restore the initial state."""
        if self._entry is None or not (pins := self._entry.list_pins()):
            return
        with self._restore_on_error():
            state = self._port.read()
            for pin in pins:
                if state.persistence is False and not is_in_force(pin, state):
                    self._port.write(pin)
                    self._verify_change(pin)

    def restore(self) -> None:
        """Restore the initial state. If that fails, raise GpuError and keep the journal."""
        if self._entry:
            with defer_signals():
                _, warnings = self._undo_entry(self._entry)
            for line in warnings:
                self.warn(line)

    def refresh_journal(self) -> None:
        """Write the journal again if it was deleted, and restart its watchdog if that was killed."""
        if self._entry:
            with defer_signals():
                self._update_journal(self._entry)

    def _list_permitted_changes(self, condition: Condition, initial_state: SettingsState) -> list[Change]:
        changes = list_needed_changes(condition, initial_state)
        if changes and (reason := self._port.get_refusal_reason()):
            raise SettingRefusedError(f"may not {describe_change(changes[0])}: {reason}")
        if changes and not self._allow_changes:
            raise SettingRefusedError(
                f"may not {describe_change(changes[0])} without --allow-state-changes; pass it, "
                "or give an administrator the commands from `ramp-study doctor`"
            )
        return changes

    @contextmanager
    def _restore_on_error(self) -> Iterator[None]:
        with defer_signals():
            try:
                yield
            except Exception:
                self.restore()
                raise

    def _apply_change(self, change: Change, before: JournalEntry) -> JournalEntry:
        _logger.debug("changing a setting: %s", describe_change(change))
        after = before.add_change(change)
        self._journal.save(after)
        self._entry = after
        try:
            self._port.write(change)
        except SettingRefusedError:
            # Undoing a refused lock would erase someone else's.
            self._update_journal(before)
            raise
        self._verify_change(change)
        return after

    def _verify_change(self, change: Change) -> None:
        if not isinstance(change, LockClocks) and not is_visible(change, self._port.read()):
            raise SettingRefusedError(
                f"the driver accepted the request to {describe_change(change)} but reads back otherwise; "
                "give an administrator the commands from `ramp-study doctor`",
                "without effect",
            )

    def _update_journal(self, entry: JournalEntry) -> None:
        """Replace the entry. Ignore a write error, because a full disk must not prevent restoring."""
        self._entry = entry
        with suppress(RampStudyError):
            self._journal.save(entry)

    def _undo_entry(self, entry: JournalEntry) -> tuple[list[Change], list[str]]:
        """Return the steps written, and a warning for each step that was skipped or could not be verified."""
        try:
            result = self._write_undo(entry) if entry.changes else ([], [])
        except RampStudyError as error:
            self.refresh_journal()
            # Never a SettingRefusedError, which would promise that the settings are unchanged.
            raise GpuError(
                f"GPU settings were not restored ({error}); "
                "the journal is kept, so run `ramp-study restore` as the same user"
            ) from error
        self._journal.clear()
        self._entry = None
        return result

    def _write_undo(self, entry: JournalEntry) -> tuple[list[Change], list[str]]:
        """Write every undo step, even after one fails. Return as `_undo_entry` does."""
        written_steps: list[Change] = []
        failures: dict[Change, RampStudyError] = {}
        state = self._port.read()
        warnings = [
            f"did not {describe_change(step)}: {reason}"
            for step in entry.list_undo_steps()
            if not is_visible(step, state) and (reason := entry.get_skip_reason(step, state))
        ]
        for _ in range(_UNDO_PASSES):
            if not (steps := _list_pending_steps(entry, state, written_steps)):
                break
            failures.clear()
            for step in steps:
                try:
                    self._write_undo_step(step)
                except RampStudyError as error:
                    failures[step] = error
                    continue
                if step not in written_steps:
                    written_steps.append(step)
            state = self._port.read()
        warnings += self._verify_unreadable_steps(entry, written_steps)
        for step in _list_pending_steps(entry, state, written_steps):
            if step in failures:
                raise failures[step]
            if not _is_dropped_by_driver(step, state):
                raise GpuError(f"the driver ignored the request to {describe_change(step)}")
        return written_steps, warnings

    def _verify_unreadable_steps(self, entry: JournalEntry, written_steps: list[Change]) -> list[str]:
        """Raise if the driver ignored an undo step that NVML cannot read back. Return a warning if that is unknown."""
        for pin in entry.changes:
            if not isinstance(pin, LockClocks | SetAppClocks):
                continue
            step = UnlockClocks() if isinstance(pin, LockClocks) else ResetAppClocks()
            if step in written_steps and _is_unreadable(step, entry):
                is_verified = verify_pin_removed(pin, entry, self._port, self.baseline)
                self._update_journal(
                    entry.remove_changes(type(pin))
                )  # a later recovery must not erase someone else's pin
                if not is_verified:
                    return [
                        f"could not verify the request to {describe_change(step)}: "
                        "the SM clock reads the same either way"
                    ]
        return []

    def _write_undo_step(self, step: Change) -> None:
        _logger.debug("restoring a setting: %s", describe_change(step))
        try:
            self._port.write(step)
        except SettingRefusedError as error:
            # A GPU without lock support has no lock to undo; the run died before it could journal the refusal.
            if not (isinstance(step, UnlockClocks) and error.skip_reason == "unsupported"):
                raise


def _is_unreadable(step: Change, entry: JournalEntry) -> bool:
    return isinstance(step, UnlockClocks) or (isinstance(step, ResetAppClocks) and entry.pins_default_app_clocks)


def _list_pending_steps(entry: JournalEntry, state: SettingsState, written_steps: list[Change]) -> list[Change]:
    """Return the undo steps still to write. A step that cannot be read back is written once."""
    return [
        step
        for step in entry.list_undo_steps()
        if not (step in written_steps if _is_unreadable(step, entry) else is_visible(step, state))
        and not entry.get_skip_reason(step, state)
    ]


def _is_dropped_by_driver(step: Change, state: SettingsState) -> bool:
    """Return whether the driver reset the clocks of `step`, as it does with persistence off and no client."""
    return isinstance(step, SetAppClocks) and state.persistence is False and state.has_default_app_clocks
