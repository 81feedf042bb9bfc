"""Output files, which replace only this product's earlier output of the same kind."""

import os
import re
import stat
import zlib
from collections.abc import Iterable, Mapping
from contextlib import suppress
from pathlib import Path
from typing import Literal

import msgspec
import pyarrow as pa
import pyarrow.parquet as pq

from ramp_study.core.errors import InputError, StorageError
from ramp_study.storage.atomic_write import write_atomically
from ramp_study.storage.directory import RECORDING_MANIFEST, RUN_MANIFEST

OutputKind = Literal["report", "comparison", "trace export", "metrics export"]

PARQUET_KIND_KEY = b"ramp_study.export"  # in the schema's metadata

_MAX_DOCUMENT_BYTES = 1 << 28  # a larger file is no report
_EDGE_BYTES = 4096  # read from each end of an export, which can be of any size

_JSON_KEYS: dict[OutputKind, list[set[str]]] = {
    "report": [{"source", "label", "notes", "gpus"}, {"source", "models", "runs", "left_out"}],
    "comparison": [{"verdict", "source", "base", "new", "obstacles", "metrics"}],
}
_EXPORT_PATTERNS: dict[OutputKind, bytes] = {
    "trace export": (
        rb"source,run,gpu,label,condition,trial,left_out,t_s,phase[\w,]*\n.*"
        rb'|\{"traceEvents":\[.*,"displayTimeUnit":"ms","otherData":\{"source":"(hardware|log|simulated|, )+"\}\}'
    ),
    "metrics export": (
        rb"source,run,gpu,label,card,driver,name,condition,workload,domain,sensor,gap_s,busy_s,"
        rb"unit,shape,status,value,low,high,n,minimum,maximum,note[\w,]*\n.*"
    ),
}
# Releases up to 0.2.1 wrote HTML and Markdown without a signature line.
_HTML_HEAD = rb'<!doctype html>\n(?:<.*>\n){4}<link rel="icon" href="data:,">\n<title>GPU clock ramps'
_MARKDOWN_LINES = rb"(?:(?:(?:\*\*|## |- |\| ).*)?\n)*+"
_UNSIGNED_PATTERNS: dict[OutputKind, list[bytes]] = {
    "report": [
        _HTML_HEAD + rb"(?:: | across a fleet)(?s:.*)</html>\n?",
        rb"# GPU clock ramps: (?s:.*)\nramp-study [\d.]+, seed \d+, [\d-]{10}\n",
        rb"# GPU clock ramps: .* \(.+\n(?=\n(?:\*\*|## ))"
        + rb"(?:%b|This command logs all that is needed:\n\n    .*\n)*+" % _MARKDOWN_LINES,
        rb"# GPU clock ramps across a fleet\n%bEach figure is the median card's; .*\n" % _MARKDOWN_LINES,
    ],
    "comparison": [
        _HTML_HEAD + rb" compared: (?s:.*)</html>\n?",
        rb"# GPU clock ramps\. (?s:.*)its plain 90% interval lies within the margin\.\n",
    ],
}

_MANIFEST_NAMES = (RUN_MANIFEST, RECORDING_MANIFEST)


def sign_document(content: bytes, kind: OutputKind) -> bytes:
    """Append a line with `kind` and a checksum to HTML or Markdown, so that an edited copy is not recognised."""
    body = content.rstrip(b"\n") + b"\n\n"
    signature = b"ramp-study %b, checksum %08x" % (kind.encode(), zlib.crc32(body))
    return body + (b"<!-- %b -->\n" if body.startswith(b"<!") else b"%b\n") % signature


def is_output_of_kind(path: Path, kind: OutputKind) -> bool:
    """Return True if the regular file at `path` is an output of `kind`. Raises OSError if it is unreadable."""
    if kind in _EXPORT_PATTERNS:
        edges = _read_edges(path)
        if edges.startswith(b"PAR1"):
            return _read_parquet_kind(path) == kind.encode()
        return bool(re.fullmatch(_EXPORT_PATTERNS[kind], edges, re.DOTALL))
    if path.stat().st_size > _MAX_DOCUMENT_BYTES:
        return False
    content = path.read_bytes().replace(b"\r\n", b"\n")  # git converts line endings on Windows
    if content.startswith(b"{"):
        return _has_json_keys(content, _JSON_KEYS[kind])
    is_signed = content == sign_document(content.rpartition(b"\n\n")[0], kind)
    return is_signed or any(re.fullmatch(pattern, content) for pattern in _UNSIGNED_PATTERNS[kind])


def _read_edges(path: Path) -> bytes:
    with path.open("rb") as file:
        head = file.read(_EDGE_BYTES)
        file.seek(max(len(head), file.seek(0, os.SEEK_END) - _EDGE_BYTES))
        return (head + file.read(_EDGE_BYTES)).replace(b"\r\n", b"\n")


def _read_parquet_kind(path: Path) -> bytes | None:
    try:
        with path.open("rb") as file:
            return (pq.read_schema(file).metadata or {}).get(PARQUET_KIND_KEY)
    except (pa.ArrowException, ValueError):
        return None


def _has_json_keys(content: bytes, key_sets: list[set[str]]) -> bool:
    try:
        keys = msgspec.json.decode(content, type=dict[str, msgspec.Raw]).keys()
    except (msgspec.DecodeError, ValueError, RecursionError):
        return False
    return any(required_keys <= keys for required_keys in key_sets)


def select_format[Format](output: Path, formats: Mapping[str, Format]) -> Format:
    """Return the entry of `formats` for the suffix of `output`."""
    if output.suffix.lower() not in formats:
        suffixes = " or ".join(suffix for suffix in formats if suffix != ".htm")
        raise InputError(f"{output} has no supported suffix; end it in {suffixes}")
    return formats[output.suffix.lower()]


class OutputFile:
    """Checks `path` on construction, before any work is done, and again on writing.

    `force` is None for a command that has no --force.
    """

    def __init__(self, path: Path, kind: OutputKind, inputs: Iterable[Path], force: bool | None) -> None:
        self._path, self._kind, self._inputs, self._force = path, kind, tuple(inputs), force
        self._resolve_destination()

    def write(self, content: bytes) -> None:
        write_atomically(self._resolve_destination(), content)

    def _resolve_destination(self) -> Path:
        """Follow a symbolic link only to an earlier output; `force` replaces any other link, not its target."""
        path, target = self._path, Path(os.path.realpath(self._path))
        self._check_not_protected(target)
        try:
            destination = target if self._is_earlier_output(target) else self._require_new_or_forced()
            if not stat.S_ISDIR(destination.parent.stat().st_mode) or not os.access(destination.parent, os.W_OK):
                raise StorageError(f"cannot write {path}: {destination.parent} is not a writable directory")
        except OSError as error:
            raise StorageError(f"cannot write {path}: {error.strerror}") from None
        return destination

    def _check_not_protected(self, target: Path) -> None:
        path = self._path
        if path.name.lower() in _MANIFEST_NAMES or target.name.lower() in _MANIFEST_NAMES:
            raise InputError(f"{path} is the name of a stored manifest; choose another output")
        if target.suffix == ".parquet" and target.stem.isdigit() and target.parent.name in ("trials", "samples"):
            raise InputError(f"{path} is the path of a stored trial or chunk; choose another output")
        for input_path in (source / name for source in self._inputs for name in ("", *_MANIFEST_NAMES)):
            with suppress(OSError):  # one of the two does not exist
                if path.samefile(input_path):
                    raise InputError(f"{path} is an input; choose another output")

    def _is_earlier_output(self, target: Path) -> bool:
        try:
            return target.is_file() and is_output_of_kind(target, self._kind)
        except OSError:
            return False

    def _require_new_or_forced(self) -> Path:
        path = self._path
        try:
            mode = path.lstat().st_mode
        except FileNotFoundError:
            return path
        if not (stat.S_ISREG(mode) or stat.S_ISLNK(mode)):
            raise InputError(f"{path} is not a regular file; choose another output")
        if not self._force:
            remedy = "move it away" if self._force is None else "choose another output, or add --force to replace it"
            raise InputError(f"{path} exists and is not an unedited ramp-study {self._kind}; {remedy}")
        return path
