"""A real GPU's settings: the only caller of NVML setters, and the watchdog's entry point."""

import logging
import os
import sys
import time
from collections.abc import Generator
from contextlib import suppress
from pathlib import Path
from typing import Any

from ramp_study.backends.cuda import nvml
from ramp_study.backends.settings.changes import (
    AppClocks,
    Change,
    ClockSample,
    JournalEntry,
    LockClocks,
    ResetAppClocks,
    SetAppClocks,
    SetPersistence,
    SettingRefusedError,
    SettingsState,
    UnlockClocks,
    describe_change,
)
from ramp_study.backends.settings.journal import FileJournal
from ramp_study.backends.settings.manager import SettingsManager
from ramp_study.backends.settings.watchdog import WatchdogJournal, run_watchdog
from ramp_study.core.errors import GpuError, RampStudyError

_HOST_PID_NAMESPACE = "pid:[4026531836]"  # the kernel's PROC_PID_INIT_INO
# A container can share the host's PID namespace and still lack the persistence daemon's socket.
_CONTAINER_MARKERS = (".dockerenv", "run/.containerenv", ".singularity.d", "run/systemd/container")

READ_ONLY_VARIABLE = "RAMP_STUDY_READ_ONLY"
_UNSUPPORTED = (*nvml.UNAVAILABLE, nvml.INVALID_ARGUMENT, nvml.FREQUENCY_NOT_SUPPORTED)

_logger = logging.getLogger(__name__)


class DriverClients:
    """The processes that have a GPU's device file open. Monitors do, without appearing in NVML's process lists."""

    def __init__(self, minor_number: int | None, root: Path = Path("/")) -> None:
        self._minor_number, self._root = minor_number, root

    def count_visible(self) -> int:
        return self._scan_processes()[0]

    def get_unverifiable_reason(self) -> str | None:
        """Return why a count of 0 would not prove that the driver is cold, or None if it would."""
        if sys.platform != "linux" or self._minor_number is None:
            return "the GPU's device file is unknown"
        if self._is_container():
            return "a container sees neither the host's clients of the driver nor its persistence daemon"
        if os.geteuid() or self._scan_processes()[1]:
            return "only root can list the open files of every process"
        with suppress(OSError):
            if "GpuInitOnProbe: 1" in (self._root / "proc/driver/nvidia/params").read_text():
                return "NVreg_GpuInitOnProbe keeps the GPU initialised"
        return None

    def _is_container(self) -> bool:
        try:
            has_host_pids = str((self._root / "proc/self/ns/pid").readlink()) == _HOST_PID_NAMESPACE
            return not has_host_pids or any((self._root / marker).exists() for marker in _CONTAINER_MARKERS)
        except OSError:
            return True

    def _scan_processes(self) -> tuple[int, int]:
        """Return the number of clients, and the number of processes whose open files could not be read."""
        client_count = unreadable_count = 0
        for process_directory in (self._root / "proc").glob("[0-9]*"):
            try:
                client_count += any(map(self._is_device_file, (process_directory / "fd").iterdir()))
            except OSError as error:  # other than a PermissionError, the process has exited
                unreadable_count += isinstance(error, PermissionError)
        return client_count, unreadable_count

    def _is_device_file(self, descriptor_link: Path) -> bool:
        try:
            return descriptor_link.readlink() == Path(f"/dev/nvidia{self._minor_number}")
        except FileNotFoundError:  # closed since the directory was listed
            return False


class NvmlSettings:
    """Each operation has its own session and handle: turning persistence off can invalidate a handle."""

    def __init__(self, uuid: str) -> None:
        self._uuid = uuid

    def read(self) -> SettingsState:
        with nvml.open_device(self._uuid) as handle:
            persistence = _read_setting("nvmlDeviceGetPersistenceMode", handle)
            mig_modes = _read_setting("nvmlDeviceGetMigMode", handle)  # current, pending
            return SettingsState(
                persistence=None if persistence is None else bool(persistence),
                app_clocks=_read_app_clocks("nvmlDeviceGetApplicationsClock", handle),
                supported_mhz=nvml.read_supported_clocks_mhz(handle),
                mig=bool(mig_modes and mig_modes[0]),
                default_app_clocks=_read_app_clocks("nvmlDeviceGetDefaultApplicationsClock", handle),
                max_sm_mhz=nvml.call_optional("nvmlDeviceGetMaxClockInfo", handle, nvml.SM_CLOCK),
                power_limit_mw=nvml.call_optional("nvmlDeviceGetPowerManagementLimit", handle),
                release_hazard=nvml.read_release_hazard(handle),
            )

    def poll_sm_clock(self, interval_s: float) -> Generator[ClockSample]:
        with nvml.open_device(self._uuid) as handle:
            while sm_mhz := nvml.call_optional("nvmlDeviceGetClockInfo", handle, nvml.SM_CLOCK):
                yield ClockSample(sm_mhz, nvml.count_compute_processes(handle) or 0)
                time.sleep(interval_s)

    def get_refusal_reason(self) -> str | None:
        if os.environ.get(READ_ONLY_VARIABLE, "") in ("", "0"):
            return None
        return f"{READ_ONLY_VARIABLE} forbids every change; unset it if this GPU's settings are yours to change"

    def write(self, change: Change) -> None:
        if reason := self.get_refusal_reason():
            raise SettingRefusedError(f"may not {describe_change(change)}: {reason}")
        with nvml.open_device(self._uuid) as handle:
            setter, arguments = _get_setter_call(change)
            _logger.debug("calling %s%s", setter, arguments)
            try:
                nvml.call(setter, handle, *arguments)
            except nvml.NvmlError as error:
                raise _convert_setter_error(change, error) from None


def create_settings_manager(uuid: str, allow_changes: bool) -> SettingsManager:
    """Return a manager whose journal has a watchdog process while any setting is changed."""
    return SettingsManager(
        NvmlSettings(uuid), WatchdogJournal(uuid, "ramp_study.backends.cuda.settings"), allow_changes
    )


def recover_journal(uuid: str, entry: JournalEntry | None = None) -> list[str]:
    """Undo `entry`, by default this GPU's journal, or raise. The caller holds the GPU's lock or its watchdog's."""
    journal = FileJournal(uuid)
    if entry:
        with suppress(RampStudyError):
            journal.save(entry)  # for `restore`, should this process be killed too
    lines = SettingsManager(NvmlSettings(uuid), journal, allow_changes=True).recover(entry)
    if journal.load():
        raise GpuError("; ".join(lines))
    return lines


def _get_setter_call(change: Change) -> tuple[str, tuple[int, ...]]:
    match change:
        case SetPersistence(enabled):
            return "nvmlDeviceSetPersistenceMode", (nvml.FEATURE_ENABLED if enabled else nvml.FEATURE_DISABLED,)
        case SetAppClocks(clocks):
            return "nvmlDeviceSetApplicationsClocks", (clocks.memory_mhz, clocks.sm_mhz)
        case ResetAppClocks():
            return "nvmlDeviceResetApplicationsClocks", ()
        case LockClocks(sm_mhz):
            return "nvmlDeviceSetGpuLockedClocks", (sm_mhz, sm_mhz)
        case UnlockClocks():
            return "nvmlDeviceResetGpuLockedClocks", ()


def _convert_setter_error(change: Change, error: nvml.NvmlError) -> GpuError:
    """Return SettingRefusedError only if `error` proves that nothing changed. After any other, the change is undone."""
    if error.code == nvml.NO_PERMISSION:
        return SettingRefusedError(
            f"not permitted to {describe_change(change)}; run as root (in a container, with CAP_SYS_ADMIN), "
            "or give an administrator the commands from `ramp-study doctor`"
        )
    if error.code in _UNSUPPORTED:
        remedy = "use locked-clocks" if isinstance(change, SetAppClocks) else "leave this condition out"
        return SettingRefusedError(
            f"this GPU or driver cannot {describe_change(change)} ({error}); {remedy}", "unsupported"
        )
    return nvml.NvmlError(f"could not {describe_change(change)}: {error}", error.code)


def _read_setting(getter: str, *arguments: object) -> Any:
    """Return None only if the setting is unavailable: a transient error must not hide one that needs restoring."""
    try:
        return nvml.call(getter, *arguments)
    except nvml.NvmlError as error:
        if error.code in (*nvml.UNAVAILABLE, nvml.NO_PERMISSION):
            return None
        raise


def _read_app_clocks(getter: str, handle: nvml.Handle) -> AppClocks | None:
    memory_mhz, sm_mhz = (_read_setting(getter, handle, clock) for clock in (nvml.MEMORY_CLOCK, nvml.GRAPHICS_CLOCK))
    return AppClocks(memory_mhz, sm_mhz) if memory_mhz and sm_mhz else None


if __name__ == "__main__":
    uuid = sys.argv[1]
    run_watchdog(uuid, lambda entry: recover_journal(uuid, entry))
