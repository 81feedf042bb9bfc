"""GPU settings: the changes that put a condition in force, and those that undo them."""

import shlex
from collections.abc import Generator, Sequence
from typing import NamedTuple, Protocol

import msgspec

from ramp_study.core.conditions import Condition, Pin, SkipReason
from ramp_study.core.errors import GpuError
from ramp_study.core.gpu_info import RELEASE_HAZARD_DESCRIPTIONS, ReleaseHazard

SETTING_CONDITIONS = (
    Condition(persistence=True),
    Condition(persistence=False),
    Condition(pin=Pin("app-clocks")),
    Condition(pin=Pin("locked-clocks")),
)


class SettingRefusedError(GpuError):
    """A condition cannot be put in force. The GPU's settings are unchanged."""

    def __init__(self, message: str, skip_reason: SkipReason = "not permitted") -> None:
        super().__init__(message)
        self.skip_reason = skip_reason


class AppClocks(msgspec.Struct, frozen=True):
    memory_mhz: int = msgspec.field(name="memory_mhz")
    sm_mhz: int = msgspec.field(name="sm_mhz")


class SettingsState(msgspec.Struct, frozen=True):
    """What can be read back; a clock lock cannot. None: the GPU or driver has no such setting."""

    persistence: bool | None = msgspec.field(name="persistence")
    app_clocks: AppClocks | None = msgspec.field(name="app_clocks")
    supported_mhz: dict[int, list[int]] = msgspec.field(name="supported_mhz")  # memory clock -> ascending SM clocks
    mig: bool = msgspec.field(name="mig", default=False)
    default_app_clocks: AppClocks | None = msgspec.field(name="default_app_clocks", default=None)
    max_sm_mhz: int | None = msgspec.field(name="max_sm_mhz", default=None)
    power_limit_mw: int | None = msgspec.field(name="power_limit_mw", default=None)  # the administrator's
    release_hazard: ReleaseHazard | None = msgspec.field(name="release_hazard", default=None)

    @property
    def supported_sm_mhz(self) -> list[int]:
        """Ascending, over all memory clocks. Empty on a GPU without a memory clock, such as the GB10."""
        return sorted({sm_mhz for clocks in self.supported_mhz.values() for sm_mhz in clocks})

    @property
    def highest_sm_mhz(self) -> int | None:
        return max(self.supported_sm_mhz, default=self.max_sm_mhz)

    @property
    def has_default_app_clocks(self) -> bool:
        return self.app_clocks is not None and self.app_clocks == self.default_app_clocks

    @property
    def may_auto_boost(self) -> bool:
        """Whether the default pair is below the highest clock, where it reads the same pinned or auto-boosting."""
        clocks = self.app_clocks
        return clocks is not None and self.has_default_app_clocks and clocks.sm_mhz < (self.highest_sm_mhz or 0)


class ClockSample(NamedTuple):
    sm_mhz: int
    process_count: int


class SetPersistence(msgspec.Struct, frozen=True, tag="SetPersistence"):
    enabled: bool = msgspec.field(name="enabled")


class SetAppClocks(msgspec.Struct, frozen=True, tag="SetAppClocks"):
    clocks: AppClocks = msgspec.field(name="clocks")


class ResetAppClocks(msgspec.Struct, frozen=True, tag="ResetAppClocks"):
    """Unlike setting the default pair, this also turns auto boost back on."""


class LockClocks(msgspec.Struct, frozen=True, tag="LockClocks"):
    sm_mhz: int = msgspec.field(name="sm_mhz")


class UnlockClocks(msgspec.Struct, frozen=True, tag="UnlockClocks"):
    pass


Change = SetPersistence | SetAppClocks | ResetAppClocks | LockClocks | UnlockClocks


def describe_change(change: Change) -> str:
    """Return a verb phrase for `change`, such as "unlock the SM clock"."""
    match change:
        case SetPersistence(enabled):
            return f"turn persistence mode {'on' if enabled else 'off'}"
        case SetAppClocks(clocks):
            return f"set application clocks to {clocks.sm_mhz} MHz (memory {clocks.memory_mhz} MHz)"
        case ResetAppClocks():
            return "reset application clocks"
        case LockClocks(sm_mhz):
            return f"lock the SM clock at {sm_mhz} MHz"
        case UnlockClocks():
            return "unlock the SM clock"


class SettingsPort(Protocol):
    def read(self) -> SettingsState: ...

    def poll_sm_clock(self, interval_s: float) -> Generator[ClockSample]:
        """Yield a sample at once, then one every `interval_s`. Ends only if the clock cannot be read."""

    def get_refusal_reason(self) -> str | None:
        """Return why every write will be refused, if that is known without attempting one."""

    def write(self, change: Change) -> None:
        """Raise SettingRefusedError if `change` is refused. The driver may accept a change and not apply it."""


def list_needed_changes(condition: Condition, state: SettingsState) -> list[Change]:
    """Return the changes from `state` to `condition`, or raise SettingRefusedError if it is unsupported.

    Persistence comes first, because pins depend on it.
    """
    requested: list[Change] = []
    if condition.persistence is not None:
        if state.persistence is None:
            raise _make_unsupported_error("this GPU or platform has no persistence mode; leave it out of the condition")
        if state.release_hazard and not (condition.persistence and state.persistence):
            # Turning persistence on is refused too, because its undo turns persistence off.
            hazard = RELEASE_HAZARD_DESCRIPTIONS[state.release_hazard]
            raise _make_unsupported_error(f"persistence mode is never changed or measured off here: {hazard}")
        requested.append(SetPersistence(condition.persistence))
    if condition.pin:
        requested.append(_make_pin_change(condition.pin, state))
    changes = [change for change in requested if not is_in_force(change, state)]
    if changes and state.mig:
        raise _make_unsupported_error(
            "the GPU is in MIG mode, where its instances share these settings; use a whole GPU"
        )
    return changes


def is_visible(change: Change, state: SettingsState) -> bool:
    """Return whether `state` shows `change` in force. A lock cannot be read back, so it is never visible."""
    match change:
        case SetPersistence(enabled):
            return state.persistence == enabled
        case SetAppClocks(clocks):
            return state.app_clocks == clocks
        case ResetAppClocks():
            return state.has_default_app_clocks
        case _:
            return False


def is_in_force(change: Change, state: SettingsState) -> bool:
    """Return whether `state` proves that `change` needs no setter call."""
    return is_visible(change, state) and not (isinstance(change, SetAppClocks) and state.may_auto_boost)


def _make_pin_change(pin: Pin, state: SettingsState) -> Change:
    if pin.kind == "locked-clocks":
        return LockClocks(_resolve_sm_mhz(pin, state))
    if state.app_clocks is None:
        raise _make_unsupported_error(
            "this GPU or driver has no application clocks (deprecated, and gone from driver 590 on); "
            "use locked-clocks, which also holds the clock while idle"
        )
    sm_mhz = _resolve_sm_mhz(pin, state)
    memory_clocks_mhz = [
        memory_mhz for memory_mhz, sm_clocks_mhz in state.supported_mhz.items() if sm_mhz in sm_clocks_mhz
    ]
    # Keep the memory clock if it supports this SM clock, so that the condition changes only one setting.
    current_memory_mhz = state.app_clocks.memory_mhz
    return SetAppClocks(
        AppClocks(current_memory_mhz if current_memory_mhz in memory_clocks_mhz else max(memory_clocks_mhz), sm_mhz)
    )


def _resolve_sm_mhz(pin: Pin, state: SettingsState) -> int:
    supported_mhz: Sequence[int] = state.supported_sm_mhz
    if not supported_mhz and pin.kind == "locked-clocks" and state.max_sm_mhz:
        # Supported clocks are listed per memory clock. Without one, only the check under load validates a lock.
        supported_mhz = range(1, state.max_sm_mhz + 1)
    if not supported_mhz:
        raise _make_unsupported_error(f"the driver lists no supported clocks; leave {pin.kind} out of the condition")
    requested_mhz = pin.sm_mhz or supported_mhz[-1]
    nearest_mhz = min(supported_mhz, key=lambda sm_mhz: abs(sm_mhz - requested_mhz))
    if nearest_mhz != requested_mhz:
        raise _make_unsupported_error(
            f"{requested_mhz} MHz is not a supported clock; the nearest is {pin.kind}={nearest_mhz}"
        )
    return requested_mhz


def _make_unsupported_error(message: str) -> SettingRefusedError:
    return SettingRefusedError(message, "unsupported")


class JournalEntry(msgspec.Struct, frozen=True, forbid_unknown_fields=True):
    boot_id: str = msgspec.field(name="boot_id")
    initial_state: SettingsState = msgspec.field(name="found")
    changes: tuple[Change, ...] = msgspec.field(name="changes", default=())  # made, or about to be
    # Measured before any change, with no CUDA context.
    idle_sm_mhz: float | None = msgspec.field(name="idle_sm_mhz", default=None)

    def add_change(self, change: Change) -> "JournalEntry":
        return msgspec.structs.replace(self, changes=(*self.changes, change))

    def remove_changes(self, change_type: type[Change]) -> "JournalEntry":
        kept = tuple(change for change in self.changes if not isinstance(change, change_type))
        return msgspec.structs.replace(self, changes=kept)

    def list_pins(self) -> list[Change]:
        """Return the pins that must stay in force while the changes do."""
        own_pins: list[Change] = [change for change in self.changes if not isinstance(change, SetPersistence)]
        if self._has_change(SetAppClocks) or self.initial_state.has_default_app_clocks:
            return own_pins
        return self._list_app_clock_undo_steps() + own_pins

    def list_undo_steps(self) -> list[Change]:
        """Return the steps that restore the affected settings. Persistence comes last, because pins depend on it."""
        steps: list[Change] = [UnlockClocks()] if self._has_change(LockClocks) else []
        steps += self._list_app_clock_undo_steps()
        if self._has_change(SetPersistence):
            steps.append(SetPersistence(bool(self.initial_state.persistence)))
        return steps

    @property
    def pins_default_app_clocks(self) -> bool:
        """Whether the changes pin the initial pair, so that neither the pin nor its reset can be read back."""
        return self.initial_state.app_clocks is not None and SetAppClocks(self.initial_state.app_clocks) in self.changes

    def get_skip_reason(self, step: Change, state: SettingsState) -> str | None:
        """Return why the undo `step` must not be written in `state`, or None if it may be."""
        has_foreign_clocks = self._has_foreign_app_clocks(state)
        if isinstance(step, SetAppClocks | ResetAppClocks) and has_foreign_clocks:
            return "someone else has changed the application clocks since"
        if step != SetPersistence(False):
            return None
        if state.release_hazard:
            return RELEASE_HAZARD_DESCRIPTIONS[state.release_hazard]
        if has_foreign_clocks and not state.has_default_app_clocks:
            return "the driver would drop the application clocks that someone else has set since"
        if self.initial_state.power_limit_mw and state.power_limit_mw not in (None, self.initial_state.power_limit_mw):
            return "the driver would drop the power limit that someone else has set since"
        return None

    def _has_foreign_app_clocks(self, state: SettingsState) -> bool:
        clocks = state.app_clocks
        if clocks is None or clocks == self.initial_state.app_clocks or SetAppClocks(clocks) in self.changes:
            return False
        # With persistence off, the driver itself returns to the default pair when its last client leaves.
        was_off = False in (self.initial_state.persistence, state.persistence) or SetPersistence(False) in self.changes
        return not (was_off and state.has_default_app_clocks)

    def _list_app_clock_undo_steps(self) -> list[Change]:
        # Turning persistence off affects them too: the driver drops them with its last client.
        is_affected = self._has_change(SetAppClocks) or SetPersistence(False) in self.changes
        if not (is_affected and self.initial_state.app_clocks):
            return []
        return [
            ResetAppClocks()
            if self.initial_state.has_default_app_clocks
            else SetAppClocks(self.initial_state.app_clocks)
        ]

    def _has_change(self, change_type: type[Change]) -> bool:
        return any(isinstance(change, change_type) for change in self.changes)


class AdminCommand(msgspec.Struct, frozen=True):
    condition: str
    command: str
    undo: str


def list_admin_commands(state: SettingsState, selector: str) -> list[AdminCommand]:
    """Return the nvidia-smi commands for each condition that is supported and not already in force."""
    commands = []
    for condition in SETTING_CONDITIONS:
        try:
            changes = list_needed_changes(condition, state)
        except SettingRefusedError:
            continue
        if changes:
            undo = JournalEntry("", state, tuple(changes)).list_undo_steps()
            if condition.persistence is False:
                # The driver has no client between two commands, so persistence must be restored first.
                undo = undo[::-1] if state.app_clocks != state.default_app_clocks else undo[-1:]
            command, undo_command = (_format_command(steps, selector) for steps in (changes, undo))
            commands.append(AdminCommand(condition.name, command, undo_command))
    return commands


def _format_command(changes: list[Change], selector: str) -> str:
    return " && ".join(f"nvidia-smi -i {shlex.quote(selector)} {_format_option(change)}" for change in changes)


def _format_option(change: Change) -> str:
    match change:
        case SetPersistence(enabled):
            return f"-pm {enabled:d}"
        case SetAppClocks(clocks):
            return f"-ac {clocks.memory_mhz},{clocks.sm_mhz}"
        case ResetAppClocks():
            return "-rac"
        case LockClocks(sm_mhz):
            return f"-lgc {sm_mhz},{sm_mhz}"
        case UnlockClocks():
            return "-rgc"
