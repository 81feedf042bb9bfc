"""Metrics and ramps as text and tables: titles from the registry, and values to two or three significant digits."""

import math
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from itertools import batched
from typing import Protocol

from ramp_study.analysis.statistics import Interval
from ramp_study.core.metric import RAMP_TITLES, Domain, Metric, Status, get_metric_spec
from ramp_study.core.trial import TrialId
from ramp_study.core.units import format_duration
from ramp_study.core.workloads import LIGHT_WORKLOAD
from ramp_study.report.document import Cell, Table
from ramp_study.results.result import GpuResult, RampResult

_RAMP_PARTS = {"delay": "Delay", "hold": "Hold time", "t90": "t90", "tau": "tau", "transition": "Transition"}
_BOUND_PHRASES = {"upper_bound": "at most ", "lower_bound": "at least "}
_BOUND_SYMBOLS = {"upper_bound": "< ", "lower_bound": "> "}
_CONDITIONS_PER_TABLE, _MAX_NAMED_CONDITIONS = 3, 2
_SYMMETRY_TOLERANCE = 0.02  # of the half-width


class Labelled(Protocol):
    """A metric, a ramp, or a row about one."""

    @property
    def name(self) -> str: ...
    @property
    def workload(self) -> str | None: ...
    @property
    def domain(self) -> Domain: ...


class Valued(Protocol):
    @property
    def status(self) -> Status: ...
    @property
    def value(self) -> float | None: ...


def format_qualifiers(item: Labelled) -> str:
    """Return what sets `item` apart from the SM clock under light load, such as " (memory clock, gemm)"."""
    qualifiers = ["memory clock"] if item.domain == "memory" else []
    if item.workload and item.workload != LIGHT_WORKLOAD:
        qualifiers.append(item.workload)
    for attribute, noun in (("busy_s", "busy"), ("gap_s", "gap")):
        if (duration_s := getattr(item, attribute, None)) is not None:
            qualifiers.append(f"{format_duration(duration_s)} {noun}")
    return f" ({', '.join(qualifiers)})" if qualifiers else ""


def format_metric_title(item: Labelled) -> str:
    return get_metric_spec(item.name).title + format_qualifiers(item)


def get_ramp_title(ramp_name: str) -> str:
    """Return the registered title. A user's ramp has that of its t90, up to the colon, or else its name."""
    if ramp_name in RAMP_TITLES:
        return RAMP_TITLES[ramp_name]
    return get_metric_spec(f"{ramp_name}.t90").title.rpartition(":")[0] or ramp_name


def format_ramp_title(ramp: Labelled) -> str:
    return get_ramp_title(ramp.name) + format_qualifiers(ramp)


def format_quantity(value: float, unit: str) -> str:
    if unit == "s":
        return format_duration(value)
    if unit == "MHz" or abs(value) >= 100:
        number = f"{value:.0f}"
    else:
        number = f"{round(value, 2):.2g}" if unit == "%" and abs(value) < 99.5 else f"{value:.3g}"
    return ("0" if number == "-0" else number) + (unit if unit in ("%", "") else f" {unit}")


def format_value(item: Valued, unit: str, is_prose: bool = False) -> str:
    """Return the value, or "none" if it is absent. A bound begins with < or >, or with words for a sentence."""
    if item.value is None:
        return "none"
    return (_BOUND_PHRASES if is_prose else _BOUND_SYMBOLS).get(item.status, "") + format_quantity(item.value, unit)


def describe_value(metric: Metric) -> str:
    """Return the value for use in a sentence."""
    return format_value(metric, metric.unit, is_prose=True)


def format_range(low: float | None, high: float | None, unit: str) -> str:
    if low is None or high is None:
        return ""
    low_text, high_text = format_quantity(low, unit), format_quantity(high, unit)
    if low_text == high_text:
        return low_text
    suffix = "%" if unit == "%" else " " + high_text.partition(" ")[2]
    return f"{low_text.removesuffix(suffix)} to {high_text}"


def format_estimate(metric: Metric, is_prose: bool = False) -> str:
    """Return the value with its 95% CI, as "254 ± 8 ms" or, where that is asymmetric, "41% (35 to 52%)"."""
    text, value, low, high = format_value(metric, metric.unit, is_prose), metric.value, metric.low, metric.high
    if metric.status != "measured" or value is None or low is None or high is None or not low < high:
        return text
    half_width = high - value
    # A symmetric CI of a positive quantity is stored clipped at zero.
    is_symmetric = abs(value - half_width - low) <= _SYMMETRY_TOLERANCE * half_width or value - half_width < low == 0
    if not (value and is_symmetric and 0 < half_width < math.inf):
        return f"{text} ({format_range(low, high, metric.unit)})"
    unit = text.partition(" ")[2] or metric.unit
    scale = {"ms": 1e3, "µs": 1e6}.get(unit, 1) if metric.unit == "s" else 1
    value, half_width = scale * value, scale * half_width
    # Three significant digits at most, and none beyond the half-width's second.
    decimals = 0 if unit == "MHz" else max(min(2 - _get_exponent(value), 1 - _get_exponent(half_width)), 0)
    number = f"{value:.{decimals}f} ± {max(half_width, 10**-decimals):.{decimals}f}"
    return number + (unit if unit in ("%", "") else f" {unit}")


def _get_exponent(value: float) -> int:
    """Return the decimal exponent of `value`, after rounding to three significant digits."""
    return int(f"{value:.2e}".partition("e")[2])


def format_spread(metric: Metric) -> str:
    """Return the range of the trials, and the two groups where they fall apart."""
    text = format_range(metric.minimum, metric.maximum, metric.unit) if metric.n > 1 else ""
    if metric.modes:
        text += f"; two groups, near {' and '.join(format_quantity(mode, metric.unit) for mode in metric.modes)}"
    return text


def make_metrics_table(metrics: Iterable[Metric], titles: Mapping[str, str] | None = None) -> Table:
    """Return a row for each metric. `titles` replaces registered titles, by metric name."""
    rows: list[list[str | Cell]] = [
        [
            Cell((titles or {}).get(metric.name) or format_metric_title(metric), metric.name),
            format_value(metric, metric.unit),
            format_range(metric.low, metric.high, metric.unit),
            format_spread(metric),
            str(metric.n),
            metric.sensor or "host",
            metric.note or "",
        ]
        for metric in metrics
    ]
    return Table(["Metric", "Value", "95% CI", "Range", "n", "Sensor", "Note"], rows)


def make_time_constant_table(ramps: Sequence[RampResult], title: str = "", caption: str = "") -> Table:
    """Return a row for each ramp, grouped by condition. More than two conditions are grouped by ramp, to compare."""
    columns = ["Shape", *_RAMP_PARTS.values()]
    if len({ramp.condition for ramp in ramps}) <= 2:
        rows = [[ramp.condition, format_ramp_title(ramp), *_format_ramp_cells(ramp)] for ramp in ramps]
        return Table(["Condition", "Ramp", *columns], rows, title, caption, "grouped")
    rows = []
    for ramp_title in dict.fromkeys(map(format_ramp_title, ramps)):
        group = [ramp for ramp in ramps if format_ramp_title(ramp) == ramp_title]
        flat = [ramp for ramp in group if ramp.shape == "flat"]
        is_merged = len(flat) > _MAX_NAMED_CONDITIONS
        single = [ramp for ramp in group if ramp.shape != "flat" or not is_merged]
        rows += [[ramp_title, ramp.condition, *_format_ramp_cells(ramp)] for ramp in single]
        if is_merged:
            conditions = format_conditions([ramp.condition for ramp in flat])
            rows.append([ramp_title, conditions, *_format_ramp_cells(min(flat, key=_get_observed_s))])
    return Table(["Ramp", "Condition", *columns], rows, title, caption, "grouped")


def format_conditions(names: Sequence[str]) -> str:
    if len(names) <= _MAX_NAMED_CONDITIONS:
        return " and ".join(names)
    return f"{names[0]} and {len(names) - 1} more conditions"


def _get_observed_s(ramp: RampResult) -> float:
    return min(float(observation.trace.t_s[-1]) for observation in ramp.observations)


def _format_ramp_cells(ramp: RampResult) -> list[str]:
    return [ramp.shape, *(_format_ramp_part(ramp, part) for part in _RAMP_PARTS)]


def _format_ramp_part(ramp: RampResult, part: str) -> str:
    if not (metric := ramp.find_metric(part)):
        return ""
    if metric.status == "absent":
        return f"> {format_duration(_get_observed_s(ramp))}" if metric.name == "ramp_down.hold" else ""
    if part == "tau" and metric.status == "upper_bound" and ramp.find_metric("transition"):
        return ""
    is_single = metric.status == "measured" and metric.n == 1
    return format_estimate(metric) + (" (n=1)" if is_single else "")


def make_condition_tables(result: GpuResult, metrics: Sequence[Metric]) -> Iterator[Table]:
    """Yield a row for each metric and a column for each condition, in as many tables as that needs."""
    values: dict[str, dict[str, str]] = defaultdict(dict)
    for metric in metrics:
        # The CI of a clock is mostly the reading error, which would only clutter the table.
        text = format_value(metric, metric.unit) if metric.unit == "MHz" else format_estimate(metric)
        values[format_metric_title(metric)][metric.condition] = text
    for names in batched((condition.name for condition in result.measured_conditions), _CONDITIONS_PER_TABLE):
        rows = [[title, *(texts.get(name, "") for name in names)] for title, texts in values.items()]
        yield Table(["Metric", *names], [row for row in rows if any(row[1:])])


def _format_interval(interval: Interval) -> str:
    if math.isinf(interval.high):
        return f"> {format_duration(interval.low)}"
    return f"< {format_duration(interval.high)}" if interval.low <= 0 else format_range(*interval, "s")


def make_observations_table(ramp: RampResult, trial_numbers: dict[TrialId | None, int]) -> Table:
    rows = [
        [
            f"Trial {trial_numbers.get(trial_id, '')}",
            f"{edge.from_mhz:.0f} to {edge.to_mhz:.0f} MHz",
            edge.shape,
            _format_interval(edge.delay),
            _format_interval(edge.t90),
            "" if edge.shape == "flat" else _format_interval(edge.tau),
            format_quantity(edge.fit.residual * abs(edge.to_mhz - edge.from_mhz), "MHz") if edge.fit else "",
        ]
        for _, edge, trial_id, _ in ramp.observations
    ]
    first_part = "Hold time" if ramp.find_metric("hold") else "Delay"
    return Table(["", "Clock", "Shape", first_part, "t90", "tau", "Fit residual"], rows, format_ramp_title(ramp))
