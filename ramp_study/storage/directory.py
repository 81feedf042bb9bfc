"""The layout that runs and recordings share: a versioned manifest, and numbered parts that are only appended."""

import os
import re
import secrets
from collections.abc import Callable, Iterable
from datetime import datetime
from functools import cached_property
from pathlib import Path
from typing import ClassVar

import msgspec

from ramp_study.core.errors import StorageError
from ramp_study.storage.atomic_write import write_atomically
from ramp_study.storage.parquet import ColumnFile, Origin, read_columns

RUN_MANIFEST, RECORDING_MANIFEST = "manifest.json", "recording.json"
_PART_NAME = re.compile(r"(?!0000)([0-9]{4}|[1-9][0-9]{4,})\.parquet")


class _Versioned(msgspec.Struct):
    format: int


class _Identity(msgspec.Struct, omit_defaults=True):
    """The manifest keys that tie the parts to it. They are independent of the keys that a user may edit."""

    id: str | None = None  # None in a manifest that release 0.2.1 or earlier wrote
    id_from_index: int = 0  # the parts before this index were stored before the manifest had its id


class VersionedDirectory[Manifest: msgspec.Struct]:
    _KIND: ClassVar[str]
    _VERSION: ClassVar[int]
    _MANIFEST: ClassVar[str]
    _PARTS: ClassVar[str]
    _OTHER_REMEDY: ClassVar[str] = ""  # for a directory that is in use

    def __init__(self, path: Path) -> None:
        self.path = path

    @property
    def report_path(self) -> Path:
        return self.path / "report.html"

    def check_unused(self) -> None:
        if self.path.exists() and (not self.path.is_dir() or any(self.path.iterdir())):
            raise self._make_in_use_error()

    def create(self, manifest: Manifest) -> None:
        self.check_unused()
        try:
            (self.path / self._PARTS).mkdir(parents=True)  # atomic, so only one of two concurrent runs succeeds
        except FileExistsError:
            raise self._make_in_use_error() from None
        except OSError as error:
            raise StorageError(f"cannot create {self.path}: {error.strerror}") from None
        self.save_manifest(manifest)

    def _make_in_use_error(self) -> StorageError:
        return StorageError(
            f"{self.path} is not empty, and a {self._KIND} never overwrites anything; "
            f"choose another directory{self._OTHER_REMEDY}"
        )

    def save_manifest(self, manifest: Manifest) -> None:
        encoded = msgspec.json.encode(
            {"format": self._VERSION, **msgspec.to_builtins(self._identity), **msgspec.to_builtins(manifest)}
        )
        write_atomically(self.path / self._MANIFEST, msgspec.json.format(encoded) + b"\n")

    @cached_property
    def _identity(self) -> _Identity:
        """The identity to write: the stored one, or else a new one for the parts that are still to come."""
        if (self.path / self._MANIFEST).exists() and (identity := self._read_manifest(_Identity)).id:
            return identity
        return _Identity(secrets.token_hex(8), self._count_parts())

    def _get_origin(self, index: int) -> Origin:
        assert self._identity.id
        return Origin(self._identity.id, index)

    def _read_manifest[Fields](self, fields_type: type[Fields]) -> Fields:
        path = self.path / self._MANIFEST
        try:
            text = path.read_text(encoding="utf-8-sig")
            if (version := msgspec.json.decode(text, type=_Versioned).format) > self._VERSION:
                raise StorageError(
                    f"{self.path} has {self._KIND} format {version}, and this release reads up to {self._VERSION}; "
                    "upgrade ramp-study"
                )
            return msgspec.json.decode(text, type=fields_type)
        except (FileNotFoundError, NotADirectoryError):
            if not self.path.exists():
                raise StorageError(f"{self.path} does not exist; check the path") from None
            raise StorageError(f"{self.path} has no {self._MANIFEST}; give the directory of a {self._KIND}") from None
        except OSError as error:
            raise StorageError(f"cannot read {path}: {error.strerror}") from None
        except (msgspec.DecodeError, ValueError, RecursionError) as error:
            raise make_damaged_error(path, error) from None

    def _get_part_path(self, index: int) -> Path:
        return self.path / self._PARTS / f"{index + 1:04}.parquet"

    def _count_parts(self) -> int:
        """Return the highest number among the files that are named as `_get_part_path` names them."""
        matches = (_PART_NAME.fullmatch(path.name) for path in (self.path / self._PARTS).glob("*.parquet"))
        return max((int(match[1]) for match in matches if match), default=0)

    def _read_parts(
        self, min_count: int, names: Iterable[str], add_part: Callable[[ColumnFile], None], was_resumed: bool = False
    ) -> None:
        """Pass each part's columns `names` to `add_part`, with its origin only if the manifest confirms that.

        A killed writer may have left more than `min_count` parts.
        """
        count, identity = max(min_count, self._count_parts()), self._read_manifest(_Identity)
        for index in range(count):
            path = self._get_part_path(index)
            if not path.exists():
                raise make_damaged_error(
                    path, f"it is missing, and the files go up to {self._get_part_path(count - 1).name}"
                )
            try:
                file = read_columns(path, names)
                expected_id = identity.id if index >= identity.id_from_index else None
                self._check_origin(file.origin, index, expected_id, was_resumed)
                add_part(file if expected_id else file._replace(origin=None))
            except (OSError, KeyError, ValueError, msgspec.DecodeError) as error:
                raise make_damaged_error(path, error) from None

    def _check_origin(self, origin: Origin | None, index: int, expected_id: str | None, was_resumed: bool) -> None:
        # Release 0.2.1 drops the id from the manifest of a run that it resumes, while the earlier parts keep theirs.
        may_have_lost_id = was_resumed and expected_id is None
        if (origin.id if origin else None) != expected_id and not may_have_lost_id:
            raise ValueError(f"it belongs to another {self._KIND}")
        if origin and origin.index != index:
            raise ValueError(f"it was stored as {self._get_part_path(origin.index).name}, and then copied or renamed")


def make_default_path(gpu_name: str, started: datetime, suffix: str = "") -> Path:
    slug = re.sub(r"[^a-z0-9]+", "-", gpu_name.lower().removeprefix("nvidia")).strip("-")[:40]
    return Path("results", f"{started:%Y%m%d-%H%M%S}-{slug}-{secrets.token_hex(2)}{suffix}")


def make_damaged_error(path: Path, cause: object) -> StorageError:
    return StorageError(f"{path} is damaged ({' '.join(str(cause).split())}); restore it from a copy, or run again")


def is_recording(path: Path) -> bool:
    """Return whether `record` stored this directory."""
    return os.path.exists(path / RECORDING_MANIFEST)  # noqa: PTH110 (it never raises)
