"""Integer columns as a small Parquet file with a checksum."""

import zlib
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import NamedTuple

import msgspec
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from ramp_study.core.trial import MISSING, Integers

ORIGIN_KEY, CHECKSUM_KEY = b"ramp_study.origin", b"ramp_study.crc32"
CHECKSUM_PLACEHOLDER = b"00000000"
_THRIFT_HEADER_BYTES = 2  # the field header and the length, between a metadata key and a short value


class Origin(msgspec.Struct, frozen=True):
    """The run or recording that a file belongs to, and the file's zero-based index in it."""

    id: str = msgspec.field(name="id")
    index: int = msgspec.field(name="index")


def insert_checksum(content: bytes) -> bytes:
    """Set the value of CHECKSUM_KEY in the Parquet file `content` to the CRC-32 of all its other bytes."""
    start = content.rindex(CHECKSUM_KEY) + len(CHECKSUM_KEY) + _THRIFT_HEADER_BYTES
    before, after = content[:start], content[start + len(CHECKSUM_PLACEHOLDER) :]
    return b"%b%08x%b" % (before, zlib.crc32(after, zlib.crc32(before)), after)


def verify_checksum(content: bytes) -> None:
    """Raise ValueError on a mismatch. A file of release 0.2.1 or earlier has neither key, and passes.

    The keys are searched in the raw bytes, so that damage to one key or to the footer cannot disable the check.
    """
    if CHECKSUM_KEY in content:
        if insert_checksum(content) != content:
            raise ValueError("its checksum does not match its content")
    elif ORIGIN_KEY in content:
        raise ValueError("its checksum is missing")


class ColumnFile(NamedTuple):
    columns: dict[str, Integers]
    metadata: dict[bytes, bytes]
    origin: Origin | None  # None in a file of release 0.2.1 or earlier


def encode_columns(columns: Mapping[str, Integers], metadata: Mapping[bytes, bytes], origin: Origin) -> bytes:
    table = pa.table({name: _to_arrow(np.ascontiguousarray(values)) for name, values in columns.items()})
    sink = pa.BufferOutputStream()
    with pq.ParquetWriter(
        sink,
        table.schema,
        compression="zstd",
        use_dictionary=False,
        column_encoding="DELTA_BINARY_PACKED",
        write_statistics=False,
        write_page_checksum=True,
        store_schema=False,
    ) as writer:
        writer.write_table(table)
        writer.add_key_value_metadata(
            {**metadata, ORIGIN_KEY: msgspec.json.encode(origin), CHECKSUM_KEY: CHECKSUM_PLACEHOLDER}
        )
    return insert_checksum(bytes(sink.getvalue()))


def _to_arrow(values: Integers) -> pa.Array:
    # From buffers, because pa.array imports pandas wherever that is installed.
    valid = np.packbits(values != MISSING, bitorder="little")
    return pa.Array.from_buffers(pa.int64(), len(values), [pa.py_buffer(valid), pa.py_buffer(values)])


def _to_numpy(column: pa.ChunkedArray) -> Integers:
    array = column.combine_chunks()
    valid, data = array.buffers()
    values = np.frombuffer(data, dtype=np.int64, count=len(array))
    if not array.null_count:
        return values
    return np.where(np.unpackbits(np.frombuffer(valid, np.uint8), count=len(array), bitorder="little"), values, MISSING)


def read_columns(path: Path, names: Iterable[str]) -> ColumnFile:
    """Return the columns `names`. Raise ValueError, KeyError or OSError if the file is damaged."""
    content = path.read_bytes()
    verify_checksum(content)
    try:
        with pq.ParquetFile(pa.BufferReader(content), page_checksum_verification=True) as file:
            footer, table = file.metadata, file.read(use_threads=False)
    except pa.ArrowException as error:
        raise ValueError(error) from None
    if set(table.schema.types) != {pa.int64()}:
        raise ValueError("not all its columns are int64")
    if table.num_rows != footer.num_rows:
        raise ValueError(f"it has {table.num_rows} rows, and its footer gives {footer.num_rows}")
    metadata = footer.metadata or {}
    origin = msgspec.json.decode(metadata[ORIGIN_KEY], type=Origin) if ORIGIN_KEY in metadata else None
    return ColumnFile({name: _to_numpy(table[name]) for name in names}, metadata, origin)
