"""A directory of runs: each metric across drivers, and the GPUs that stand out."""

import itertools
import re
from collections import defaultdict
from collections.abc import Iterator, Sequence
from pathlib import Path
from statistics import median

import msgspec

from ramp_study.analysis.statistics import MIN_GPUS_FOR_OUTLIER, find_outliers, pool_runs
from ramp_study.core.metric import TAIL_SUFFIXES, Domain
from ramp_study.results.comparison.aggregation import (
    MetricKey,
    Reading,
    collect_readings,
    get_gpu_id,
    group_by_gpu,
    list_conditions,
    summarise_readings,
)
from ramp_study.results.comparison.gate import compare_sides
from ramp_study.results.comparison.result import Comparison, Value
from ramp_study.results.comparison.sides import ResultSet, group_by_settings
from ramp_study.results.result import GpuResult, Source

_UNKNOWN = "unknown"
_CLEAR_MAJORITY = 2 / 3


class GpuValue(msgspec.Struct, frozen=True, kw_only=True):
    label: str | None
    path: str  # of its first run, relative to the directory
    value: Value
    stands_out: bool


class Cell(msgspec.Struct, frozen=True, kw_only=True):
    """One metric in one column."""

    driver: str
    settings: str | None
    typical: Value  # the median GPU's
    gpus: list[GpuValue] = msgspec.field(name="cards")


class Column(msgspec.Struct, frozen=True):
    """Runs that may be pooled: one driver, and one set of settings."""

    driver: str
    settings: str | None  # what sets it apart from the model's other runs
    runs: int


class Row(msgspec.Struct, frozen=True, kw_only=True):
    name: str
    condition: str
    workload: str | None
    domain: Domain
    unit: str
    required: bool
    cells: list[Cell]

    @property
    def gpu_values(self) -> list[GpuValue]:
        return [gpu for cell in self.cells for gpu in cell.gpus]


class Model(msgspec.Struct, frozen=True, kw_only=True):
    """The runs of one GPU model, which is never compared with another."""

    name: str
    source: Source
    drivers: dict[str, int]  # the run count of each, in version order
    columns: list[Column]
    gpu_count: int = msgspec.field(name="cards")
    metrics: list[Row]
    updates: list[Comparison]  # of each driver against the previous one


class Member(msgspec.Struct, frozen=True, kw_only=True):
    path: str
    label: str | None
    name: str | None
    driver: str | None
    started: str | None
    source: Source
    partial: bool
    notes: list[str]


class Fleet(msgspec.Struct, frozen=True, kw_only=True):
    source: str  # "mixed" if the runs' sources differ
    models: list[Model]
    runs: list[Member]
    load_errors: list[str] = msgspec.field(name="left_out")


def summarise_fleet(result_set: ResultSet) -> Fleet:
    by_model = defaultdict(list)
    for result in result_set.results:
        by_model[result.name or _UNKNOWN, result.source].append(result)
    sources = {source for _, source in by_model}
    return Fleet(
        source=sources.pop() if len(sources) == 1 else "mixed",
        models=[_summarise_model(result_set.path, name, results) for (name, _), results in sorted(by_model.items())],
        runs=[_summarise_member(result_set.path, result) for result in result_set.results],
        load_errors=result_set.load_errors,
    )


def _parse_version(driver: str) -> list[tuple[bool, int, str]]:
    """Return a numeric sort key, so that 580.65 comes before 580.178."""
    parts = re.findall(r"([0-9]{1,18})|([^0-9.]+)", driver)
    return [(not digits, int(digits or 0), text) for digits, text in parts]


def _summarise_member(directory: Path, result: GpuResult) -> Member:
    conditions = result.conditions.values()
    states = [f"{condition.name}: {condition.state}." for condition in conditions if condition.state != "in force"]
    return Member(
        path=_format_path(directory, result),
        label=result.label,
        name=result.name,
        driver=result.driver,
        started=result.started,
        source=result.source,
        partial=result.partial,
        notes=[*result.notes, *states],
    )


def _format_path(directory: Path, result: GpuResult) -> str:
    return str(result.path.relative_to(directory)) + (f", GPU {result.index}" if result.source == "log" else "")


def _select_driver(results: Sequence[GpuResult], driver: str) -> list[GpuResult]:
    return [result for result in results if (result.driver or _UNKNOWN) == driver]


def _summarise_model(directory: Path, name: str, results: Sequence[GpuResult]) -> Model:
    drivers = sorted({result.driver or _UNKNOWN for result in results}, key=lambda text: (_parse_version(text), text))
    by_driver = {driver: ResultSet(directory, _select_driver(results, driver)) for driver in drivers}
    by_settings = group_by_settings(results)
    columns = {
        Column(driver, settings or None, len(members)): members
        for driver in drivers
        for settings, group in sorted(by_settings.items())
        if (members := _select_driver(group, driver))
    }
    return Model(
        name=name,
        source=results[0].source,
        drivers={driver: len(result_set.results) for driver, result_set in by_driver.items()},
        gpu_count=len({get_gpu_id(result) for result in results}),
        columns=list(columns),
        metrics=list(_iterate_rows(directory, columns)),
        updates=[
            compare_sides(base, new).result
            for base, new in itertools.pairwise(by_driver.values())
            if set(base.measured_conditions) & set(new.measured_conditions)
        ],
    )


def _iterate_rows(directory: Path, columns: dict[Column, list[GpuResult]]) -> Iterator[Row]:
    table: dict[tuple[str, MetricKey], dict[Column, list[Reading]]] = defaultdict(dict)
    for condition in list_conditions([result for results in columns.values() for result in results]):
        for column, results in columns.items():
            for key, readings in collect_readings(results, condition).items():
                table[condition, key][column] = readings
    rows = {row: cells for row, cells in table.items() if _has_row(row[1], list(itertools.chain(*cells.values())))}
    for (condition, key), cells in rows.items():
        first = next(iter(cells.values()))[0]
        yield Row(
            name=key.name,
            condition=condition,
            workload=key.workload,
            domain=key.domain,
            unit=first.metric.unit,
            required=first.is_required,
            cells=[_summarise_cell(directory, column, readings, len(rows)) for column, readings in cells.items()],
        )


def _has_row(key: MetricKey, readings: Sequence[Reading]) -> bool:
    """Return False for secondary workloads, tails and grid cells, which have too few trials to set a GPU apart."""
    first = readings[0]
    if key.name.endswith(tuple(TAIL_SUFFIXES.values())) or not (first.is_headline or key.domain == "memory"):
        return False
    if key.name.endswith((".tau", ".delay")):
        return all(reading.metric.status == "measured" for reading in readings)
    return first.is_required or any(reading.is_present for reading in readings)


def _summarise_cell(directory: Path, column: Column, readings: Sequence[Reading], test_count: int) -> Cell:
    gpus = list(group_by_gpu(readings).values())
    values = [value for gpu_readings in gpus if (value := summarise_readings(gpu_readings))]
    present = [index for index, value in enumerate(values) if value.value is not None]
    absent = [index for index, value in enumerate(values) if value.value is None]
    majority, minority = (present, absent) if len(present) >= len(absent) else (absent, present)
    has_clear_majority = len(gpus) >= MIN_GPUS_FOR_OUTLIER and len(majority) >= _CLEAR_MAJORITY * len(gpus)
    outliers, typical = set(minority if has_clear_majority else ()), values[majority[0]]
    if majority is present:
        samples = [pool_runs([reading.sample for reading in gpus[index] if reading.is_present]) for index in present]
        median_value = median(sample.point for sample in samples)
        nearest = min((values[index] for index in present), key=lambda value: abs((value.value or 0) - median_value))
        typical = msgspec.structs.replace(nearest, value=median_value)
        margin = readings[0].default_margin.get_size(median_value)
        outliers |= {present[index] for index in find_outliers(samples, margin, test_count)}
    gpu_values = [
        GpuValue(label=result.label, path=_format_path(directory, result), value=value, stands_out=index in outliers)
        for index, (result, value) in enumerate(zip((gpu[0].result for gpu in gpus), values, strict=True))
    ]
    return Cell(driver=column.driver, settings=column.settings, typical=typical, gpus=gpu_values)
