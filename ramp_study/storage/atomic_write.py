"""Writes a file completely or not at all."""

import os
import secrets
import stat
import sys
from contextlib import suppress
from pathlib import Path

from ramp_study.core.errors import StorageError


def write_atomically(path: Path, content: bytes) -> None:
    """Write `content` to a temporary file beside `path`, and rename that."""
    staged = path.with_name(f".{path.name}.{secrets.token_hex(4)}.part")
    try:
        with staged.open("xb") as file:
            _copy_permissions(path, file.fileno())
            file.write(content)
            file.flush()
            os.fsync(file.fileno())
        staged.replace(path)
    except OSError as error:
        raise StorageError(f"cannot write {path}: {error.strerror}") from None
    finally:
        with suppress(OSError):
            staged.unlink()


def _copy_permissions(path: Path, descriptor: int) -> None:
    """Give `descriptor` the mode of the regular file at `path`, if there is one, and its owner where permitted."""
    if sys.platform == "win32" or not os.path.lexists(path):  # Windows inherits the directory's access list
        return
    status = path.lstat()
    if stat.S_ISREG(status.st_mode):
        with suppress(OSError):
            os.fchown(descriptor, status.st_uid if os.geteuid() == 0 else -1, status.st_gid)
        with suppress(OSError):  # FAT and some network file systems have no modes
            os.fchmod(descriptor, stat.S_IMODE(status.st_mode))
