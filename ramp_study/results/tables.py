"""Metrics and traces as Arrow tables, for `GpuResult` and `export`.

Released columns keep their names and order, so a new one goes at the end.
"""

from collections.abc import Iterator, Sequence
from contextlib import suppress
from datetime import UTC, datetime

import msgspec
import numpy as np
import pyarrow as pa

from ramp_study.results.result import GpuResult
from ramp_study.results.traces import TraceSegment

_TEXT, _FLOAT, _INTEGER, _BOOLEAN = pa.string(), pa.float64(), pa.int64(), pa.bool_()
_ORIGIN_COLUMNS = {"source": _TEXT, "run": _INTEGER, "gpu": _INTEGER, "label": _TEXT}
_METRIC_COLUMNS = {
    **dict.fromkeys(("name", "condition", "workload", "domain", "sensor"), _TEXT),
    **dict.fromkeys(("gap_s", "busy_s"), _FLOAT),
    **dict.fromkeys(("unit", "shape", "status"), _TEXT),
    **dict.fromkeys(("value", "low", "high"), _FLOAT),
    "n": _INTEGER,
    **dict.fromkeys(("minimum", "maximum"), _FLOAT),
    "note": _TEXT,
}
_METRICS_SCHEMA = pa.schema(
    {
        **_ORIGIN_COLUMNS,
        "card": _TEXT,
        "driver": _TEXT,
        **_METRIC_COLUMNS,
        "date": pa.timestamp("ms"),
        "settings": _TEXT,
        "persistence": _BOOLEAN,
        "app_clock_mhz": _INTEGER,
        "is_clock_locked": _BOOLEAN,
        "locked_clock_mhz": _INTEGER,
        "power_limit_w": _FLOAT,
        "mig": _BOOLEAN,
        "boost_disabled": _BOOLEAN,
    }
)


def build_metrics_table(results: Sequence[GpuResult]) -> pa.Table:
    """Return a row for each metric of each result."""
    rows = []
    for number, result in enumerate(results, 1):
        settings = ", ".join(f"{title} {text}" for title, text in result.settings.describe().items() if text)
        shared = {
            **_get_origin(number, result),
            "card": result.name,
            "driver": result.driver,
            "date": _parse_date(result.started),
            "settings": settings or None,
            **msgspec.structs.asdict(result.settings),
        }
        rows += [shared | {key: getattr(metric, key) for key in _METRIC_COLUMNS} for metric in result.metrics]
    return pa.Table.from_pylist(rows, _METRICS_SCHEMA)


def build_traces_table(results: Sequence[GpuResult]) -> pa.Table:
    """Return a row for each moment at which something was read. A quantity that was not read then is null."""
    segments = [
        (_get_origin(number, result), segment)
        for number, result in enumerate(results, 1)
        for segment in result.iterate_segments()
    ]
    schema = pa.schema(
        {
            **_ORIGIN_COLUMNS,
            **dict.fromkeys(("condition", "trial", "left_out"), _TEXT),
            "t_s": _FLOAT,
            "phase": _TEXT,
            **dict.fromkeys((series.name for _, segment in segments for series in segment.series), _FLOAT),
            "workload": _TEXT,
            **dict.fromkeys(("gap_s", "busy_s", "trial_t_s"), _FLOAT),
        }
    )
    batches = [pa.record_batch(list(_iterate_columns(schema, *entry)), schema=schema) for entry in segments]
    return pa.Table.from_batches(batches, schema)


def _get_origin(number: int, result: GpuResult) -> dict[str, object]:
    return {"source": result.source, "run": number, "gpu": result.index, "label": result.label}


def _parse_date(started: str | None) -> datetime | None:
    """Return `started` without a time zone: in UTC if it has one, and else as logged."""
    with suppress(ValueError):
        date = datetime.fromisoformat(started or "")
        return date.astimezone(UTC).replace(tzinfo=None) if date.tzinfo else date
    return None


def _iterate_columns(schema: pa.Schema, origin: dict[str, object], segment: TraceSegment) -> Iterator[pa.Array]:
    t_s = np.unique(np.concatenate([[], *(series.t_s for series in segment.series)]))
    phase_indices = np.full(len(t_s), len(segment.phases))
    for index, phase in enumerate(segment.phases):
        phase_indices[np.searchsorted(t_s, phase.begin_s) : np.searchsorted(t_s, phase.end_s)] = index
    columns = {
        "t_s": pa.array(t_s.round(9)),
        "trial_t_s": pa.array((t_s - t_s[:1]).round(9)),
        "phase": pa.array([*(phase.name for phase in segment.phases), None], _TEXT).take(phase_indices),
    }
    for series in segment.series:
        values, is_known = np.full(len(t_s), np.nan), np.isfinite(series.values)
        values[np.searchsorted(t_s, series.t_s[is_known])] = series.values[is_known]
        columns[series.name] = pa.array(values, mask=np.isnan(values))
    constants = {
        **origin,
        **segment.load._asdict(),
        "condition": segment.condition,
        "trial": segment.name,
        "left_out": segment.exclusion_reason,
    }
    for field in schema:
        if field.name in columns:
            yield columns[field.name]
        else:
            yield pa.repeat(pa.scalar(constants.get(field.name), field.type), len(t_s))
