"""Exports of traces and metrics: CSV, Parquet, and trace events for Perfetto."""

import csv
import io
import re
from collections.abc import Callable, Iterator, Sequence
from datetime import datetime
from functools import partial
from typing import Any

import msgspec
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from ramp_study.core.text import escape_unprintable
from ramp_study.results.result import GpuResult
from ramp_study.results.tables import build_metrics_table, build_traces_table
from ramp_study.results.traces import Series, TraceSegment
from ramp_study.storage.outputs import PARQUET_KIND_KEY, OutputKind

Encoder = Callable[[Sequence[GpuResult]], bytes]
_Event = dict[str, Any]

_US_PER_S = 1e6
_TRIALS_THREAD_ID, _PHASES_THREAD_ID = 1, 2
_CSV_BATCH_ROWS = 50_000


def get_encoders(kind: OutputKind) -> dict[str, Encoder]:
    """Return the encoder for each file suffix that an export of `kind` may have."""
    is_metrics = kind == "metrics export"
    build_table = build_metrics_table if is_metrics else build_traces_table
    encoders: dict[str, Encoder] = {
        ".csv": lambda results: _encode_csv(build_table(results), _format_exact if is_metrics else "{:.12g}".format),
        ".parquet": lambda results: _encode_parquet(build_table(results), kind),
    }
    return encoders if is_metrics else {**encoders, ".json": _encode_trace_events}


def _encode_parquet(table: pa.Table, kind: OutputKind) -> bytes:
    output = io.BytesIO()
    pq.write_table(table.replace_schema_metadata({PARQUET_KIND_KEY: kind}), output, compression="zstd")
    return output.getvalue()


def _escape_formula(text: str) -> str:
    """Put ' before what a spreadsheet would run as a formula. Some split a line at its semicolons."""
    return re.sub(r"(^|;)(?=[\s\"]*[=+\-@])", r"\1'", escape_unprintable(text))


def _format_exact(value: float) -> str:
    return repr(value).removesuffix(".0")


def _format_time(t_s: float) -> str:
    return f"{t_s:.9f}".rstrip("0").rstrip(".")


def _encode_csv(table: pa.Table, format_float: Callable[[float], str]) -> bytes:
    by_type: dict[pa.DataType, Callable[[Any], str]] = {
        pa.string(): _escape_formula,
        pa.float64(): format_float,
        pa.timestamp("ms"): partial(datetime.isoformat, timespec="seconds"),
    }
    formatters = [
        _format_time if field.name.endswith("t_s") else by_type.get(field.type, str) for field in table.schema
    ]
    output = io.StringIO()
    writer = csv.writer(output, lineterminator="\n")
    writer.writerow(table.column_names)
    for batch in table.to_batches(_CSV_BATCH_ROWS):
        writer.writerows(zip(*map(_format_column, batch.columns, formatters), strict=True))
    return output.getvalue().encode()


def _format_column(column: pa.Array, format_value: Callable[[Any], str]) -> list[str]:
    """Return each cell as text. Most columns have few distinct values, so each of those is formatted once."""
    encoded = column.dictionary_encode(null_encoding="encode")
    texts = ["" if value is None else format_value(value) for value in encoded.dictionary.to_pylist()]
    return np.array(texts, dtype=object)[encoded.indices.to_numpy()].tolist()  # type: ignore[no-any-return]


def _encode_trace_events(results: Sequence[GpuResult]) -> bytes:
    """Return a process for each GPU, with a counter for each quantity and slices for the trials and phases."""
    events = [{**event, "pid": pid} for pid, result in enumerate(results, 1) for event in _iterate_events(result)]
    sources = ", ".join(sorted({result.source for result in results}))
    return msgspec.json.encode({"traceEvents": events, "displayTimeUnit": "ms", "otherData": {"source": sources}})


def _iterate_events(result: GpuResult) -> Iterator[_Event]:
    parts = (result.label, f"GPU {result.index}", result.name, result.driver and f"driver {result.driver}")
    name = ("SIMULATED: " if result.source == "simulated" else "") + ", ".join(filter(None, parts))
    yield {"ph": "M", "name": "process_name", "tid": 0, "args": {"name": name}}
    for thread_id, title in ((_TRIALS_THREAD_ID, "trials"), (_PHASES_THREAD_ID, "phases")):
        yield {"ph": "M", "name": "thread_name", "tid": thread_id, "args": {"name": title}}
    for segment in result.iterate_segments():
        yield from _iterate_slices(segment)
        for series in segment.series:
            yield from _iterate_counter_events(series)


def _iterate_slices(segment: TraceSegment) -> Iterator[_Event]:
    times_s = [t_s for phase in segment.phases for t_s in (phase.begin_s, phase.end_s)]
    times_s += [float(series.t_s[end]) for series in segment.series if len(series.t_s) for end in (0, -1)]
    if times_s:
        name = f"{segment.condition}: {segment.name}" + (" (left out)" if segment.exclusion_reason else "")
        arguments = {"left_out": segment.exclusion_reason or ""}
        yield _make_slice(name, _TRIALS_THREAD_ID, min(times_s), max(times_s)) | {"args": arguments}
    for phase in segment.phases:
        yield _make_slice(phase.name, _PHASES_THREAD_ID, phase.begin_s, phase.end_s)


def _make_slice(name: str, thread_id: int, begin_s: float, end_s: float) -> _Event:
    # Whole microseconds, so that rounding cannot make neighbours overlap, which Perfetto rejects.
    begin_us, end_us = round(begin_s * _US_PER_S), round(end_s * _US_PER_S)
    return {"ph": "X", "name": name, "tid": thread_id, "ts": begin_us, "dur": end_us - begin_us}


def _iterate_counter_events(series: Series) -> Iterator[_Event]:
    """Yield the changes and the last reading, because a counter holds its value."""
    is_known = np.isfinite(series.values)
    t_us, values = (series.t_s[is_known] * _US_PER_S).round(3), series.values[is_known]
    is_kept = np.diff(values, prepend=np.nan) != 0
    is_kept[-1:] = True
    for timestamp, value in zip(t_us[is_kept].tolist(), values[is_kept].tolist(), strict=True):
        yield {"ph": "C", "name": series.name, "tid": 0, "ts": timestamp, "args": {"value": value}}
