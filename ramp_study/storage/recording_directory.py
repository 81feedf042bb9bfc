"""A recording's directory: a manifest, and a file for every few seconds of NVML samples."""

import msgspec
import numpy as np

from ramp_study.core.gpu_info import GpuInfo
from ramp_study.core.trial import Integers, NvmlSamples
from ramp_study.storage.atomic_write import write_atomically
from ramp_study.storage.directory import RECORDING_MANIFEST, VersionedDirectory
from ramp_study.storage.parquet import ColumnFile, encode_columns

# Every format that a release has written must stay readable.
FORMAT_VERSION = 1
COLUMNS = ("t_ns", "sm_mhz", "memory_mhz", "power_mw", "temperature_c", "utilisation_pct", "reasons")


class RecordingManifest(msgspec.Struct, kw_only=True):
    """Nothing here names the machine or the command."""

    tool_version: str = msgspec.field(name="tool_version")
    started: str = msgspec.field(name="started")  # UTC, ISO 8601
    label: str | None = msgspec.field(name="label")
    gpu_info: GpuInfo = msgspec.field(name="card")
    poll_s: float = msgspec.field(name="poll_s")
    power_is_instant: bool = msgspec.field(name="power_is_instant")
    system: dict[str, str] = msgspec.field(name="system")
    variables: dict[str, str] = msgspec.field(name="variables")
    notes: list[str] = msgspec.field(name="notes")
    chunk_count: int = msgspec.field(name="chunk_count", default=0)  # when this was written
    finished: bool = msgspec.field(name="finished", default=False)


class RecordingDirectory(VersionedDirectory[RecordingManifest]):
    _KIND, _VERSION, _MANIFEST, _PARTS = "recording", FORMAT_VERSION, RECORDING_MANIFEST, "samples"

    def add_chunk(self, manifest: RecordingManifest, samples: NvmlSamples) -> None:
        columns = {"t_ns": samples.t_ns, **samples.fields}
        content = encode_columns({name: columns[name] for name in COLUMNS}, {}, self._get_origin(manifest.chunk_count))
        write_atomically(self._get_part_path(manifest.chunk_count), content)
        manifest.chunk_count += 1

    def read(self) -> tuple[RecordingManifest, dict[str, Integers]]:
        manifest = self._read_manifest(RecordingManifest)
        chunks: list[dict[str, Integers]] = []

        def append_chunk(file: ColumnFile) -> None:
            previous_ns = [chunk["t_ns"][-1:] for chunk in chunks[-1:]]
            if (np.diff(np.concatenate([*previous_ns, file.columns["t_ns"]])) < 0).any():
                raise ValueError("its samples are out of order, or begin before those of the previous file end")
            chunks.append(file.columns)

        self._read_parts(manifest.chunk_count, COLUMNS, append_chunk)
        empty = np.empty(0, dtype=np.int64)
        columns = {name: np.concatenate([empty, *(chunk.pop(name) for chunk in chunks)]) for name in COLUMNS}
        return manifest, columns
