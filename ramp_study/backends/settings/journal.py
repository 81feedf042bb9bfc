"""The journal of changed settings, and the locks that give one run a GPU."""

import os
import stat
import sys
from collections.abc import Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager
from pathlib import Path
from typing import Protocol

import msgspec
import portalocker

from ramp_study.backends.settings.changes import JournalEntry
from ramp_study.core.errors import GpuError, StorageError

STATE_VARIABLE = "RAMP_STUDY_STATE_DIR"

_BOOT_ID = Path("/proc/sys/kernel/random/boot_id")

# Undoing takes a few NVML sessions, and each may spend 3 s initialising the GPU.
_WATCHDOG_TIMEOUT_S = 60.0


def get_shared_directory() -> Path:
    """Return a directory that is the same for every user and local to the machine, unlike TMPDIR or a home."""
    if directory := os.environ.get(STATE_VARIABLE):
        return Path(directory)
    if sys.platform == "win32":
        return Path(os.environ["PROGRAMDATA"], "ramp-study")
    return Path("/tmp")


def get_journal_directory() -> Path:
    if sys.platform == "win32":
        return Path(os.environ.get(STATE_VARIABLE) or os.environ["LOCALAPPDATA"], "ramp-study-journals")
    return get_shared_directory() / f"ramp-study-journals-{os.geteuid()}"


class Journal(Protocol):
    boot_id: str

    def load(self) -> JournalEntry | None: ...

    def save(self, entry: JournalEntry) -> None:
        """Store `entry` durably before returning."""

    def clear(self) -> None: ...

    def close(self) -> None:
        """Release the journal's resources, and keep its entry."""
        return


class MemoryJournal(Journal):
    """For a simulated GPU, whose settings also end with the process."""

    def __init__(self) -> None:
        self.boot_id = ""
        self._entry: JournalEntry | None = None

    def load(self) -> JournalEntry | None:
        return self._entry

    def save(self, entry: JournalEntry) -> None:
        self._entry = entry

    def clear(self) -> None:
        self._entry = None


class FileJournal(Journal):
    """One file per GPU, in a directory that only this user can write to."""

    def __init__(self, uuid: str) -> None:
        self.boot_id = _BOOT_ID.read_text().strip() if _BOOT_ID.exists() else ""
        self.path = get_journal_directory() / f"{uuid}.json"
        self._temporary_path = self.path.with_suffix(".part")

    def load(self) -> JournalEntry | None:
        with self._convert_os_errors("read"):
            if not (_is_private(self.path.parent) and self.path.exists()):
                return None
            content = self.path.read_bytes()
        try:
            return msgspec.json.decode(content, type=JournalEntry)
        except msgspec.DecodeError as error:
            raise StorageError(
                f"the settings journal {self.path} is damaged or from another version ({error}); "
                "check the GPU's settings with nvidia-smi, then delete it"
            ) from None

    def save(self, entry: JournalEntry) -> None:
        directory = self.path.parent
        with self._convert_os_errors("write"):
            directory.mkdir(mode=0o700, parents=True, exist_ok=True)
            if not _is_private(directory):
                raise StorageError(
                    f"{directory} is not this user's private directory, so a journal there could be forged; "
                    f"remove it, or set {STATE_VARIABLE}"
                )
            with self._temporary_path.open("wb") as file:
                file.write(msgspec.json.encode(entry))
                file.flush()
                # The rename needs no sync: a crash that loses it also ends the settings.
                os.fsync(file.fileno())
            self._temporary_path.replace(self.path)

    def clear(self) -> None:
        with self._convert_os_errors("remove"):
            if _is_private(self.path.parent):
                self.path.unlink(missing_ok=True)
                self._temporary_path.unlink(missing_ok=True)

    @contextmanager
    def _convert_os_errors(self, action: str) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            raise StorageError(
                f"cannot {action} the settings journal {self.path}: {error.strerror}; "
                "check the space and permissions there"
            ) from None


def list_journalled_uuids() -> list[str]:
    """Return the GPUs that this user has changed and not yet restored, including those of live runs."""
    directory = get_journal_directory()
    return sorted(path.stem for path in directory.glob("*.json")) if _is_private(directory) else []


def _is_private(directory: Path) -> bool:
    if sys.platform == "win32":
        return directory.is_dir()  # the profile's access list protects it
    if not os.path.lexists(directory):
        return False
    status = directory.lstat()
    others_may_write = status.st_mode & (stat.S_IWGRP | stat.S_IWOTH)
    return stat.S_ISDIR(status.st_mode) and status.st_uid == os.geteuid() and not others_may_write


class GpuBusyError(GpuError):
    """Another run, or its watchdog, holds the GPU."""


@contextmanager
def lock_gpu(uuid: str) -> Iterator[None]:
    """Lock the GPU for the block. Raise GpuBusyError if a run is alive; wait for the watchdog of a killed one."""
    with _acquire_lock(f"{uuid}.run", 0, f"another ramp-study run is using {uuid}; wait for it or choose another GPU"):
        with lock_watchdog(uuid):
            pass
        yield


def lock_watchdog(uuid: str) -> AbstractContextManager[None]:
    """Return the lock that a watchdog holds from before the first change, so that a kill never unlocks the GPU."""
    busy_message = f"the watchdog of a killed run is still restoring {uuid}; try again, or check it with nvidia-smi"
    # Every release uses this file name, so that they exclude each other.
    return _acquire_lock(f"{uuid}.guardian", _WATCHDOG_TIMEOUT_S, busy_message)


@contextmanager
def _acquire_lock(name: str, timeout_s: float, busy_message: str) -> Iterator[None]:
    # The file is never removed: two runs could then lock two files of one name.
    path = get_shared_directory() / f"ramp-study-{name}.lock"
    with ExitStack() as stack:
        try:
            path.parent.mkdir(parents=True, exist_ok=True)
            stack.enter_context(
                portalocker.Lock(path, "rb", timeout=timeout_s, check_interval=0.05, opener=_open_shared)
            )
        except portalocker.AlreadyLocked:
            raise GpuBusyError(busy_message) from None
        except (OSError, portalocker.LockException) as error:
            raise StorageError(f"cannot lock {path}: {error}; remove it, or set {STATE_VARIABLE}") from None
        yield


def _open_shared(path: str, flags: int) -> int:
    """Open read-only a file that any user may have created, and return its descriptor."""
    if sys.platform == "win32":
        return os.open(path, flags | os.O_CREAT)
    try:
        descriptor = os.open(path, flags | os.O_CREAT | os.O_EXCL, 0o444)
        os.fchmod(descriptor, 0o444)  # whatever the umask
    except FileExistsError:
        # fs.protected_regular refuses O_CREAT on another user's file, even to root. A FIFO would block.
        descriptor = os.open(path, flags | os.O_NOFOLLOW | os.O_NONBLOCK)
    if not stat.S_ISREG(os.fstat(descriptor).st_mode):
        os.close(descriptor)
        raise OSError("not a regular file")
    return descriptor
