"""Collects each metric across several GPU results, with its margin."""

import math
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from fnmatch import fnmatchcase
from typing import NamedTuple

import msgspec

from ramp_study.analysis.statistics import (
    MIN_TRIALS_FOR_TAIL,
    Sample,
    borrow_variance,
    estimate_tail,
    make_sample,
    pool_runs,
)
from ramp_study.core.errors import InputError, RampStudyError
from ramp_study.core.metric import (
    NVML_TIME_MARGIN,
    SPOT_CHECK_MARGIN,
    TAIL_SUFFIXES,
    Domain,
    Margin,
    Metric,
    MetricSpec,
    get_metric_spec,
)
from ramp_study.core.units import parse_duration_s
from ramp_study.results.comparison.result import Value
from ramp_study.results.result import GpuResult, RampResult, is_cell

_MIN_TRIALS_FOR_VARIANCE = 3


class MetricKey(NamedTuple):
    name: str
    workload: str | None
    domain: Domain
    gap_s: float | None
    busy_s: float | None


class Reading(NamedTuple):
    """One metric of one result."""

    result: GpuResult
    metric: Metric
    spec: MetricSpec
    primary: Metric  # the same metric under the plan's first workload

    @property
    def ramp(self) -> RampResult | None:
        """The ramp from whose observations the metric was estimated."""
        return next((ramp for ramp in self.result.ramps if any(self.metric is own for own in ramp.metrics)), None)

    @property
    def is_present(self) -> bool:
        return self.metric.status != "absent"

    @property
    def is_primary_workload(self) -> bool:
        return self.metric.workload == self.primary.workload

    @property
    def is_headline(self) -> bool:
        """Whether this is the SM clock under the first workload, and no grid cell."""
        return self.is_primary_workload and self.metric.domain == "sm" and not is_cell(self.metric)

    @property
    def is_required(self) -> bool:
        return self.spec.is_required and self.is_headline

    @property
    def is_spot_check(self) -> bool:
        """Whether this is a ramp under a secondary workload, with too few trials to show its own variance."""
        is_ramp = self.metric.shape is not None
        return is_ramp and not self.is_primary_workload and self.metric.n < _MIN_TRIALS_FOR_VARIANCE

    @property
    def default_margin(self) -> Margin:
        margins = [self.spec.margin]
        if self.metric.domain == "memory" and self.metric.unit == "s":
            margins.append(NVML_TIME_MARGIN)
        if self.is_spot_check:
            margins.append(SPOT_CHECK_MARGIN)
        return Margin(*map(max, zip(*margins, strict=True)))

    @property
    def sample(self) -> Sample:
        sample = make_sample(self.metric, self.spec.variation)
        if self.is_spot_check and sample.low == sample.high and len(self.primary.values) >= _MIN_TRIALS_FOR_VARIANCE:
            return borrow_variance(sample, self.primary.values)
        return sample


def list_conditions(results: Sequence[GpuResult]) -> list[str]:
    return list(dict.fromkeys(name for result in results for name in result.conditions))


def collect_readings(
    results: Sequence[GpuResult], condition: str, ignore_workload: bool = False
) -> dict[MetricKey, list[Reading]]:
    """Group the comparable metrics by key. `ignore_workload` keeps the first workload only, to match logs."""
    readings = defaultdict(list)
    for result in results:
        by_key: dict[MetricKey, Reading] = {}
        for reading in _iterate_readings(result, condition):
            metric = reading.metric
            workload = None if ignore_workload else metric.workload
            by_key.setdefault(MetricKey(metric.name, workload, metric.domain, metric.gap_s, metric.busy_s), reading)
        for key, reading in by_key.items():
            readings[key].append(reading)
    return readings


def _iterate_readings(result: GpuResult, condition: str) -> Iterator[Reading]:
    primaries: dict[MetricKey, Metric] = {}
    for metric in result.metrics:
        if metric.condition != condition or not (spec := metric.spec).is_compared:
            continue
        if metric.status != "absent" and metric.value is None:
            continue
        key = MetricKey(metric.name, None, metric.domain, metric.gap_s, metric.busy_s)
        reading = Reading(result, metric, spec, primaries.setdefault(key, metric))
        yield reading
        if spec.tails and reading.is_headline and len(metric.values) >= MIN_TRIALS_FOR_TAIL:
            phases = (ramp.phases if (ramp := reading.ramp) else None) or ()
            for tail in spec.tails:
                estimate = estimate_tail(metric, tail == "upper", phases if len(phases) == len(metric.values) else None)
                name = metric.name + TAIL_SUFFIXES[tail]
                tail_metric = msgspec.structs.replace(metric, name=name, **msgspec.structs.asdict(estimate))
                yield Reading(result, tail_metric, get_metric_spec(name), tail_metric)


def summarise_readings(readings: Sequence[Reading]) -> Value | None:
    """Return the mean over the runs. Where only some have the ramp, the majority decides whether it is absent."""
    if not readings:
        return None
    present = [reading for reading in readings if reading.is_present]
    is_absent = 2 * len(present) < len(readings)
    metrics = [reading.metric for reading in (readings if is_absent else present)]
    shape, sensor = Counter((metric.shape, metric.sensor) for metric in metrics).most_common(1)[0][0]
    value = Value(status="absent", n=sum(metric.n for metric in metrics), runs=len(metrics), shape=shape, sensor=sensor)
    if is_absent:
        return msgspec.structs.replace(value, shape="flat" if shape else None)
    mean = pool_runs([make_sample(metric) for metric in metrics])
    status = "measured" if mean.low == mean.high else "upper_bound" if mean.point == mean.high else "lower_bound"
    return msgspec.structs.replace(value, status=status, value=mean.point)


def group_by_gpu(readings: Sequence[Reading]) -> dict[str, list[Reading]]:
    gpus = defaultdict(list)
    for reading in readings:
        gpus[get_gpu_id(reading.result)].append(reading)
    return gpus


def get_gpu_id(result: GpuResult) -> str:
    """Return what stays the same from one run of a GPU to the next.

    That is the hash of its UUID, or else its label. A log has neither, and identifies a GPU by index.
    """
    if result.fingerprint and result.source != "simulated":
        return result.fingerprint
    if result.label or result.source == "log":
        return f"{result.label or ''} {result.index}"
    return f"{result.path} {result.index}"


class _Override(NamedTuple):
    pattern: str
    size: float
    unit: str | None  # None: `size` is a fraction of the base's value

    def matches(self, name: str, unit: str) -> bool:
        """A metric's margin also applies to its tails."""
        names = {name, *(name.removesuffix(suffix) for suffix in TAIL_SUFFIXES.values())}
        return self.unit in (None, unit) and any(fnmatchcase(candidate, self.pattern) for candidate in names)


class Margins:
    """Overrides by metric name or pattern; the last that matches applies."""

    def __init__(self, overrides: Mapping[str, str] | Iterable[str] | str = ()) -> None:
        if isinstance(overrides, Mapping):
            overrides = [f"{name}={size}" for name, size in overrides.items()]
        self._overrides = [_parse_override(text) for text in ([overrides] if isinstance(overrides, str) else overrides)]

    def check_patterns(self, metrics: Iterable[Metric]) -> None:
        """Raise if an override matches no metric, since a misspelt name would leave the default in force."""
        known = {(metric.name, metric.unit) for metric in metrics if metric.spec.is_compared}
        for override in self._overrides:
            if not any(override.matches(name, unit) for name, unit in known):
                unit = f" in {override.unit}" if override.unit else ""
                raise InputError(
                    f"the margin for {override.pattern!r} matches no compared metric{unit}; "
                    "`compare --all` lists their names"
                )

    def get_margin(self, metric: Metric, default: Margin) -> Margin:
        """A percentage keeps the default's floor. A size with a unit replaces both."""
        for override in reversed(self._overrides):
            if override.matches(metric.name, metric.unit):
                return Margin(0, override.size) if override.unit else Margin(override.size, default.floor)
        return default


def _parse_override(text: str) -> _Override:
    pattern, _, size = (part.strip() for part in str(text).rpartition("="))
    try:
        if suffix := next((suffix for suffix in ("%", "MHz", "W") if size.lower().endswith(suffix.lower())), None):
            number = float(size[: -len(suffix)])
            override = _Override(pattern or "*", *((number / 100, None) if suffix == "%" else (number, suffix)))
        else:
            override = _Override(pattern or "*", parse_duration_s(size), "s")
        if 0 <= override.size < math.inf:
            return override
    except (ValueError, RampStudyError):
        pass
    raise InputError(f"{text!r} is not a margin; write it like 15%, ramp_up.t90=30ms or 'clock.*=45MHz'")
