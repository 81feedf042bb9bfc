"""Reads a log file or a recording as the readings of each GPU."""

import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from datetime import datetime, timedelta
from pathlib import Path

import numpy as np

from ramp_study.analysis.activity import Mask, Timeline
from ramp_study.analysis.trace import Floats
from ramp_study.core.errors import InputError, StorageError
from ramp_study.core.gpu_info import compute_fingerprint
from ramp_study.core.trial import MISSING
from ramp_study.core.units import NS_PER_S
from ramp_study.results.log_formats.cells import resolve_date_order, unwrap_times
from ramp_study.results.log_formats.formats import (
    GENERIC_CSV,
    GPU_Z,
    HWINFO,
    SMI_COMMAND,
    SMI_CSV,
    Column,
    Header,
    split_line,
)
from ramp_study.results.log_formats.table import Columns, Table, select_rows
from ramp_study.results.result import Environment
from ramp_study.storage.recording_directory import RecordingDirectory

RECORDING = "recording"  # the format name of what `record` stores

_MAX_INTERLEAVED_GPUS = 16
_MAX_GPUS = 256
_INTERLEAVING_SAMPLE_ROWS = 50_000
_MAX_INVALID_FRACTION = 0.25  # of the rows; more means a wrong header, not a damaged file
_MAX_FILLED_FRACTION = 0.1
_UNITLESS_INTERVAL_RANGE_S = (1e-3, 15.0)  # outside it, an elapsed time with no unit is probably not in seconds
_DATED_RANGE_S = (1e8, 1e11)  # Unix times outside it have no real date
_SERIES_ROLES = ("sm_mhz", "memory_mhz", "utilisation_pct", "power_w", "temperature_c", "reasons")
_ROLE_TITLES = {
    "time": "time",
    "sm_mhz": "clock",
    "memory_mhz": "memory clock",
    "utilisation_pct": "utilisation",
    "power_w": "power",
    "temperature_c": "temperature",
}


@dataclass(frozen=True, kw_only=True)
class Readings:
    """The rows of one GPU. A field is None if the source does not have it."""

    index: int
    name: str | None = None
    driver: str | None = None
    fingerprint: str | None = None
    started: str | None = None
    max_sm_mhz: float | None = None
    timeline: Timeline
    has_times: bool = True  # otherwise `timeline` counts rows
    values: Columns  # sm_mhz and any others of _SERIES_ROLES; NaN where a read failed
    power_limit_w: Floats | float | None = None
    power_is_instant: bool = False
    has_nvml_memory_scale: bool = True
    column_names: dict[str, str] = field(default_factory=dict)  # by the title of their role
    environment: Environment = field(default_factory=Environment)
    notes: tuple[str, ...] = ()

    def get_filled(self, role: str) -> Floats | None:
        """Return a column with each failed read replaced by the previous value, or None if too many failed."""
        if (values := self.values.get(role)) is None or not (is_missing := np.isnan(values)).any():
            return values
        if is_missing.mean() > _MAX_FILLED_FRACTION:
            return None
        rows = np.where(is_missing, is_missing.argmin(), np.arange(len(values)))
        return values[np.maximum.accumulate(rows)]


@dataclass(frozen=True, kw_only=True)
class LogContents:
    format: str
    gpus: list[Readings]
    label: str | None = None
    notes: list[str] = field(default_factory=list)


def read_recording(path: Path) -> LogContents:
    manifest, columns = RecordingDirectory(path).read()
    has_clock, gpu_info = columns["sm_mhz"] > 0, manifest.gpu_info
    if not has_clock.any():
        raise StorageError(f"{path} holds no samples yet; wait a few seconds, or record again")
    t_s = columns.pop("t_ns")[has_clock] / NS_PER_S
    values = {name: np.where(column == MISSING, np.nan, column)[has_clock] for name, column in columns.items()}
    values["power_w"] = values.pop("power_mw") / 1000
    readings = Readings(
        index=gpu_info.index,
        name=gpu_info.name,
        driver=gpu_info.driver,
        fingerprint=gpu_info.fingerprint,
        started=manifest.started,
        max_sm_mhz=gpu_info.max_sm_mhz,
        timeline=Timeline.from_timestamps(t_s),
        values={name: column for name, column in values.items() if np.isfinite(column).any()},
        power_limit_w=gpu_info.enforced_power_limit_w or gpu_info.power_limit_w,
        power_is_instant=manifest.power_is_instant,
        environment=Environment(gpu_info=gpu_info, variables=manifest.variables),
    )
    notes = (
        [] if manifest.finished else ["The recording was killed or is still going, so its last seconds are missing."]
    )
    return LogContents(format=RECORDING, gpus=[readings], label=manifest.label, notes=notes + manifest.notes)


def read_log(path: Path, columns: str | None, interval_s: float | None) -> LogContents:
    """Read a log file. `columns` is the value of --columns; `interval_s` is used if it has no valid timestamps."""
    try:
        table = Table(path, columns)
        header = _validate_header(table)
        notes = list(_describe_parse_errors(table))
        _validate_times(table, interval_s, notes)
        gpus = [gpu for number in list(table.blocks) for gpu in _build_readings(table, number, interval_s, notes)]
        if not gpus:
            raise InputError("no row has a valid clock, time and GPU together; check the header or --columns")
    except InputError as error:
        raise InputError(f"{path}: {error}") from None
    if header.log_format.name == HWINFO and len(gpus) > 1 and not table.device_names:
        notes.append("The log does not name its GPUs. The first is often the processor's integrated one.")
    format_name = table.converted_format or header.log_format.name
    return LogContents(format=format_name, gpus=sorted(gpus, key=lambda gpu: gpu.index), notes=notes)


def _validate_header(table: Table) -> Header:
    header, line_errors, clock_errors = table.header, table.errors["line"], table.errors["sm_mhz"]
    if header:
        used_names = {name.lower() for name in header.names} | {str(n + 1) for n in range(len(header.names))}
        if unknown_names := [name for _, name in table.renames if name.lower() not in used_names]:
            raise InputError(f"--columns names {unknown_names[0]!r}, which is not in its header")
    if not header or not header.gpus:
        raise table.describe_missing_header()
    if line_errors.count > table.clock_count:
        cell_count = len(split_line(line_errors.first_text, header.separator))
        if cell_count != len(header.names):
            raise InputError(
                f"line {line_errors.first_line_number} has {cell_count} cell(s), and does not fit the "
                f"{len(header.names)} columns named; check the header or --columns, and the separator"
            )
        raise InputError(f"most of its rows, from line {line_errors.first_line_number} on, have no header with a clock")
    if clock_errors.count > _MAX_INVALID_FRACTION * table.clock_count:
        raise InputError(
            f"line {clock_errors.first_line_number}: {clock_errors.first_text[:40]!r} is not a clock in MHz; "
            "check the header or --columns"
        )
    if not table.clock_count:
        raise InputError(f"no measured clock: no row below the header has one; log with: {SMI_COMMAND}")
    return header


def _validate_times(table: Table, interval_s: float | None, notes: list[str]) -> None:
    """Raise if the time column is unusable, or drop it if `interval_s` can replace it."""
    errors, message = table.errors["time"], None
    blocks = [block for blocks in table.blocks.values() for block in blocks if "t_s" in block]
    if errors.count > _MAX_INVALID_FRACTION * table.clock_count:
        message = (
            f"line {errors.first_line_number}: {errors.first_text[:40]!r} is not a time with hours, minutes and "
            "seconds (a spreadsheet may have cut it); use the original file, or give the time between rows with "
            "--interval"
        )
    elif table.is_time_elapsed and not (column := table.time_columns[-1]).unit:
        steps = np.concatenate([np.diff(block["t_s"]) for block in blocks])
        step = float(np.median(steps[steps > 0])) if (steps > 0).any() else 1.0
        if interval_s or not _UNITLESS_INTERVAL_RANGE_S[0] <= step <= _UNITLESS_INTERVAL_RANGE_S[1]:
            message = (
                f"{column.name!r} advances by {step:g} a row and has no unit; give one with "
                f"--columns time_ms={column.name} (or time_s, time_us, time_ns), or give --interval"
            )
        else:
            notes.append(f"{column.name!r} has no unit, and is read as seconds.")
    if message and not interval_s:
        raise InputError(message)
    if message:
        table.time_columns = ()
        for block in blocks:
            del block["t_s"]
            block.pop("month_first_s", None)


def _describe_parse_errors(table: Table) -> Iterator[str]:
    for role in ("line", *_ROLE_TITLES):
        if (errors := table.errors[role]).count:
            description = (
                "line(s) that do not fit the header" if role == "line" else f"invalid {_ROLE_TITLES[role]} value(s)"
            )
            yield (
                f"Skipped {errors.count} {description}; the first, on line {errors.first_line_number}, "
                f"is {errors.first_text[:40]!r}."
            )
    if table.is_last_line_truncated:
        yield "Skipped the last line, which has no line end and may be truncated."


def _concatenate_blocks(blocks: list[Columns]) -> Columns:
    """Concatenate each role's column, removing it from `blocks` to limit the peak memory."""
    if any("month_first_s" in block for block in blocks):
        for block in (block for block in blocks if "t_s" in block):
            block.setdefault("month_first_s", block["t_s"])
    row_counts = [len(block["sm_mhz"]) for block in blocks]
    return {
        role: np.concatenate(
            [
                block.pop(role) if role in block else np.full(row_count, np.nan)
                for block, row_count in zip(blocks, row_counts, strict=True)
            ]
        )
        for role in {role for block in blocks for role in block}
    }


def _build_readings(table: Table, gpu_number: int, interval_s: float | None, notes: list[str]) -> Iterator[Readings]:
    """Yield the GPUs in one set of columns: one, or several whose rows are interleaved."""
    header, columns, labels = table.header, _concatenate_blocks(table.blocks[gpu_number]), list(table.labels)
    assert header
    if "month_first_s" in columns:
        columns["t_s"] = resolve_date_order(columns["t_s"], columns.pop("month_first_s"))
    if "t_s" in columns:
        columns = select_rows(columns, np.isfinite(columns["t_s"]))
    if not len(columns["sm_mhz"]):
        return
    roles = header.gpus.get(gpu_number) or next(iter(header.gpus.values()))
    if len(header.gpus) > 1:
        columns.pop("gpu", None)
    may_interleave = header.log_format.name in (SMI_CSV, GENERIC_CSV) and not table.converted_format
    for index, identity, is_selected in _split_by_gpu(columns, labels, may_interleave, notes):
        gpu_columns = select_rows(columns, is_selected)
        if "t_s" not in gpu_columns:
            gpu_columns = {**gpu_columns, "row": np.arange(len(gpu_columns["sm_mhz"]), dtype=np.float64)}
        gpu_columns = select_rows(gpu_columns, np.isfinite(gpu_columns["sm_mhz"]))
        if not len(gpu_columns["sm_mhz"]):
            notes.append(f"GPU {index + gpu_number} has no clock reading.")
            continue
        values = {role: column for role, column in gpu_columns.items() if np.isfinite(column).any()}
        _rescale_utilisation_ratio(values, roles)
        drivers, names = (_list_labels(values, role, labels) for role in ("driver", "name"))
        gpu_notes = [
            f"The log mixes {', '.join(mix[:4])}; its metrics pool them." for mix in (names, drivers) if mix[1:]
        ]
        if interval_s and "t_s" in values:
            gpu_notes.append("The log has timestamps, so --interval is not used.")
        has_nvml_memory_scale = header.log_format.name not in (GPU_Z, HWINFO)
        column_names = {
            title: roles[role].name for role, title in _ROLE_TITLES.items() if role in roles.keys() & values
        }
        if "t_s" in values:
            column_names = {"time": " and ".join(column.name for column in table.time_columns), **column_names}
        yield Readings(
            index=index + gpu_number,
            name=table.device_names.get(gpu_number) or " / ".join(names[:4]) or None,
            driver=" / ".join(drivers[:4]) or None,
            fingerprint=compute_fingerprint(identity.encode()) if identity.startswith("GPU-") else None,
            started=_format_start(values["t_s"][0]) if "t_s" in values and not table.is_time_elapsed else None,
            max_sm_mhz=float(np.nanmax(values["max_sm_mhz"])) if "max_sm_mhz" in values else None,
            timeline=_build_timeline(values, interval_s, table.is_time_elapsed),
            has_times="t_s" in values or bool(interval_s),
            values={role: values[role] for role in _SERIES_ROLES if role in values},
            power_limit_w=values.get("power_limit_w"),
            power_is_instant="power_w" in roles and bool(re.search("(?i)inst|^157$", roles["power_w"].name)),
            has_nvml_memory_scale=has_nvml_memory_scale,
            column_names=column_names,
            environment=Environment(clock_column=roles["sm_mhz"].describe().lower()),
            notes=tuple(gpu_notes),
        )


def _rescale_utilisation_ratio(values: Columns, roles: dict[str, Column]) -> None:
    """Convert a utilisation with no unit to per cent if it has fractions and never exceeds 1."""
    if (utilisation := values.get("utilisation_pct")) is None or "utilisation_pct" not in roles:
        return
    if not roles["utilisation_pct"].unit and np.nanmax(utilisation) <= 1 and np.nanmax(utilisation % 1) > 0:
        values["utilisation_pct"] = 100 * utilisation


def _list_distinct_indices(indices: Floats) -> list[int]:
    return np.flatnonzero(np.bincount(indices[np.isfinite(indices)].astype(int))).tolist()


def _list_labels(columns: Columns, role: str, labels: list[str]) -> list[str]:
    used_labels = (labels[index] for index in _list_distinct_indices(columns.get(role, np.empty(0))))
    return [label[:100] for label in used_labels if label and not label.startswith("[")]


def _split_by_gpu(
    columns: Columns, labels: list[str], may_interleave: bool, notes: list[str]
) -> Iterator[tuple[int, str, Mask]]:
    """Yield each GPU's index, its identifier in the log, and its rows."""
    identifier_count, row_count = len(_list_labels(columns, "gpu", labels)), len(columns["sm_mhz"])
    is_row_counter = identifier_count == row_count > _MAX_INTERLEAVED_GPUS
    if identifier_count and not is_row_counter:
        if identifier_count > _MAX_GPUS:
            raise InputError(f"its GPU column has {identifier_count} different values; check the header or --columns")
        yield from _split_by_identifier(columns["gpu"], labels, notes)
        return
    evidence = [columns[role] for role in ("sm_mhz", "power_w", "temperature_c", "name") if role in columns]
    positions = _find_positions_in_poll(columns["t_s"], evidence) if may_interleave and "t_s" in columns else None
    if positions is not None:
        notes.append("The log has no index column. Its rows come in groups, so each position in a group is one GPU.")
        yield from ((position, "", positions == position) for position in _list_distinct_indices(positions))
    elif may_interleave and (gpu_count := _count_alternating_gpus(evidence)):
        raise InputError(
            f"its rows seem to alternate between {gpu_count} GPUs, and no column tells them apart; add index to "
            "--query-gpu, or log one GPU with -i"
        )
    else:
        yield 0, "", np.ones(row_count, dtype=bool)


def _split_by_identifier(label_indices: Floats, labels: list[str], notes: list[str]) -> Iterator[tuple[int, str, Mask]]:
    used_indices = _list_distinct_indices(label_indices)
    matches = {
        index: re.fullmatch(r"(?i)(?:gpu|cuda)?[ :]?([0-9]{1,4})([.,]0*)?", labels[index]) for index in used_indices
    }
    gpu_indices = {index: int(match[1]) for index, match in matches.items() if match}
    gpu_indices = gpu_indices or {index: order for order, index in enumerate(used_indices)}
    for gpu_index in sorted(set(gpu_indices.values())):
        spellings = [index for index in gpu_indices if gpu_indices[index] == gpu_index]
        yield gpu_index, labels[spellings[0]], np.isin(label_indices, spellings)
    if unassigned_count := int((~np.isin(label_indices, list(gpu_indices))).sum()):
        notes.append(f"Skipped {unassigned_count} row(s) with no valid GPU index.")


def _find_positions_in_poll(t_s: Floats, columns: Sequence[Floats]) -> Floats | None:
    """Return each row's position in its poll of all GPUs, if rows come in equal groups whose members differ."""
    gaps_s = np.diff(t_s)
    if len(gaps_s) < 5:
        return None
    is_poll_start = np.append(True, np.abs(gaps_s) > np.quantile(gaps_s, 0.97, method="lower") / 2)
    start_rows = np.flatnonzero(is_poll_start)
    sizes = np.diff(start_rows, append=len(t_s))
    gpu_count = int(np.median(sizes))
    if not 2 <= gpu_count <= _MAX_INTERLEAVED_GPUS or len(sizes) < 3 or np.mean(sizes[:-1] == gpu_count) < 0.9:
        return None
    # Coarse timestamps group the rows of a single GPU too, but then adjacent rows are the most similar.
    if not any(_has_period(values, gpu_count, 0.9) for values in columns):
        return None
    positions = (np.arange(len(t_s)) - np.repeat(start_rows, sizes)).astype(float)
    return np.where(np.repeat(sizes, sizes) == gpu_count, positions, np.nan)


def _count_alternating_gpus(columns: Sequence[Floats]) -> int | None:
    """Return the GPU count that the values alone suggest, if nearly every row differs from the previous one."""
    for values in columns:
        sample = values[:_INTERLEAVING_SAMPLE_ROWS]
        if len(sample) >= 12 and np.mean(np.diff(sample) != 0) > 0.8:
            counts = range(2, min(_MAX_INTERLEAVED_GPUS, len(sample) // 4) + 1)
            if gpu_count := next((count for count in counts if _has_period(sample, count, 0.2)), None):
                return gpu_count
    return None


def _has_period(values: Floats, period_rows: int, max_ratio: float) -> bool:
    """Return True if rows `period_rows` apart differ less than `max_ratio` times as much as adjacent rows."""
    values = np.nan_to_num(values[:_INTERLEAVING_SAMPLE_ROWS])
    return bool(
        np.abs(values[period_rows:] - values[:-period_rows]).mean() < max_ratio * np.abs(np.diff(values)).mean()
    )


def _format_start(t_s: float) -> str | None:
    if not _DATED_RANGE_S[0] < t_s < _DATED_RANGE_S[1]:
        return None
    return (datetime(1970, 1, 1) + timedelta(seconds=int(t_s))).isoformat()


def _build_timeline(columns: Columns, interval_s: float | None, is_elapsed: bool) -> Timeline:
    if "t_s" not in columns:
        return Timeline.from_timestamps(columns["row"] * (interval_s or 1.0))
    t_s = columns["t_s"] if is_elapsed else unwrap_times(columns["t_s"])
    gaps_s = np.diff(t_s)
    if (gaps_s < 0).sum() > max(2, 0.1 * (gaps_s != 0).sum()):
        raise InputError("its rows are not in order of time; sort them by timestamp, oldest first")
    if len(t_s) > 2 and not gaps_s.any():
        raise InputError("all its rows have one timestamp; remove that column and give --interval")
    return Timeline.from_timestamps(t_s)
