"""The two sides of a comparison: their environments, and which results are compared with which."""

from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from statistics import fmean
from typing import NamedTuple

from ramp_study.core.conditions import parse_condition
from ramp_study.core.errors import InputError
from ramp_study.core.text import join_values, list_distinct
from ramp_study.core.units import format_duration
from ramp_study.results.comparison.aggregation import get_gpu_id, list_conditions
from ramp_study.results.comparison.result import EnvironmentDifference, Side
from ramp_study.results.loader import read_results
from ramp_study.results.result import GpuResult

SAME_REFRESH_TOLERANCE = 0.05
_SAME_TEMPERATURE_C = 3.0


class _RefreshPeriod(NamedTuple):
    period_s: float
    is_upper_bound: bool

    def __str__(self) -> str:
        return ("at most " if self.is_upper_bound else "") + format_duration(self.period_s)

    def is_shorter_than(self, other: "_RefreshPeriod") -> bool:
        return not other.is_upper_bound and other.period_s > (1 + SAME_REFRESH_TOLERANCE) * self.period_s


def group_by_settings(results: Sequence[GpuResult]) -> dict[str, list[GpuResult]]:
    """Group the results that may be pooled. Each key names the settings in which the groups differ."""
    all_settings = [
        {"source": "log" if result.source == "log" else "run", "GPU": result.name, **result.settings.describe()}
        for result in results
    ]
    titles: list[list[str]] = [[] for _ in results]
    for name in list_distinct(name for settings in all_settings for name in settings):
        values = [settings.get(name) for settings in all_settings]
        if len(counts := Counter(filter(None, values))) > 1:
            # A setting that a driver does not report counts as the most common one.
            for title, value in zip(titles, values, strict=True):
                title.append(f"{name} {value or counts.most_common(1)[0][0]}")
    groups = defaultdict(list)
    for title, result in zip(titles, results, strict=True):
        groups[", ".join(title)].append(result)
    return groups


def find_differences(base: Sequence[GpuResult], new: Sequence[GpuResult]) -> Iterator[EnvironmentDifference]:
    """Yield what differs between the sides besides the driver."""
    environments = [[_describe_environment(result) for result in side] for side in (base, new)]
    for title in list_distinct(title for side in environments for environment in side for title in environment):
        base_values, new_values = (
            sorted({entry.get(title, "not recorded") for entry in side}) for side in environments
        )
        if base_values != new_values:
            yield EnvironmentDifference(title, join_values(base_values), join_values(new_values))
    if all(result.fingerprint and result.source != "simulated" for result in (*base, *new)):
        base_gpus, new_gpus = ({get_gpu_id(result) for result in side} for side in (base, new))
        if base_gpus != new_gpus:
            new_text = f"{len(new_gpus - base_gpus)} other, {len(base_gpus & new_gpus)} of the same"
            yield EnvironmentDifference("Physical GPUs", str(len(base_gpus)), new_text)
    base_c, new_c = (_average_known(result.temperature_c for result in side) for side in (base, new))
    if base_c and new_c and abs(new_c - base_c) > _SAME_TEMPERATURE_C:
        yield EnvironmentDifference("Temperature", f"{base_c:.0f} °C", f"{new_c:.0f} °C")
    base_refresh, new_refresh = _get_refresh_period(base), _get_refresh_period(new)
    if not (base_refresh and new_refresh):
        return
    if base_refresh.is_shorter_than(new_refresh) or new_refresh.is_shorter_than(base_refresh):
        yield EnvironmentDifference("NVML refresh", str(base_refresh), str(new_refresh))


def _describe_environment(result: GpuResult) -> dict[str, str]:
    states = sorted((name, condition.state) for name, condition in result.conditions.items())
    return {
        "Source": result.source,
        "GPU": result.name or "not recorded",
        **result.environment.describe(),
        "Conditions": ", ".join(name if state == "in force" else f"{name} ({state})" for name, state in states),
    }


def _average_known(values: Iterable[float | None]) -> float | None:
    known = [value for value in values if value is not None]
    return fmean(known) if known else None


def _get_refresh_period(results: Sequence[GpuResult]) -> _RefreshPeriod | None:
    """Return the mean of the measured periods or, where there is none, of the bounds."""
    metrics = [metric for result in results for metric in result.metrics if metric.name == "nvml.refresh"]
    if measured_s := _average_known(metric.value for metric in metrics if metric.status == "measured"):
        return _RefreshPeriod(measured_s, False)
    bound_s = _average_known(result.refresh_s for result in results)
    return _RefreshPeriod(bound_s, True) if bound_s else None


@dataclass(frozen=True)
class ResultSet:
    """The results under one path."""

    path: Path
    results: Sequence[GpuResult]
    load_errors: list[str] = field(default_factory=list)
    condition: str | None = None  # set where only this one is compared

    @classmethod
    def load(cls, path: Path, columns: str | None = None, interval: str | None = None) -> "ResultSet":
        return cls(path, *read_results(path, columns, interval))

    @property
    def is_simulated(self) -> bool:
        """Raises if only some of the results are."""
        simulated = [result for result in self.results if result.source == "simulated"]
        if 0 < len(simulated) < len(self.results):
            raise InputError(f"{self.path} holds both real and simulated runs; move {simulated[0].path} out")
        return bool(simulated)

    @property
    def measured_conditions(self) -> list[str]:
        return [name for name in list_conditions(self.results) if select_measured(self.results, name)]

    def get_skip_reason(self, condition: str) -> str | None:
        """Return why a condition that was requested has no metrics."""
        for result in self.results:
            if (skipped := result.conditions.get(condition)) and not skipped.is_measured:
                return f"{skipped.state}: {skipped.reason}" if skipped.reason else skipped.state
        return None

    def select_condition(self, condition: str | None) -> "ResultSet":
        if condition is None:
            return self
        name = parse_condition(condition).name
        if name not in self.measured_conditions:
            reason = f" ({reason})" if (reason := self.get_skip_reason(name)) else ""
            raise InputError(
                f"{self.path} did not measure {name}{reason}; it has {', '.join(self.measured_conditions)}"
            )
        return replace(self, condition=name)

    def exclude(self, other: "ResultSet") -> "ResultSet":
        """A directory that holds the other side's runs, and more, stands for the rest."""
        other_paths = {result.path.resolve() for result in other.results}
        remaining = [result for result in self.results if result.path.resolve() not in other_paths]
        contains_other = other_paths <= {result.path.resolve() for result in self.results}
        return replace(self, results=remaining) if remaining and contains_other else self

    def describe(self) -> Side:
        return Side(
            path=str(self.path),
            source=self.results[0].source,
            runs=len(self.results),
            gpu_names=list_distinct(result.name for result in self.results),
            drivers=list_distinct(result.driver for result in self.results),
            labels=list_distinct(result.label for result in self.results),
            condition=self.condition,
            load_errors=self.load_errors,
        )


class Stratum(NamedTuple):
    """Results that may be pooled on each side. One side is empty where the other has no counterpart."""

    settings: str | None  # what sets it apart from the other strata; None for the only one
    base: list[GpuResult]
    new: list[GpuResult]


def select_measured(results: Sequence[GpuResult], condition: str) -> list[GpuResult]:
    return [result for result in results if condition in result.conditions and result.conditions[condition].is_measured]


def check_comparable(base: ResultSet, new_is_simulated: bool) -> None:
    if base.is_simulated != new_is_simulated:
        kinds = ("simulated", "real") if base.is_simulated else ("real", "simulated")
        raise InputError(f"{base.path} is {kinds[0]} and the new side is {kinds[1]}; compare like with like")


def stratify(base: Sequence[GpuResult], new: Sequence[GpuResult]) -> list[Stratum]:
    """Pair the results by their settings, so that no mean spans different settings.

    A GPU whose own settings changed is compared with its own base, and so is a side that has one set of settings
    with another such side: the change of settings is then what the comparison shows.
    """
    titles = {id(result): title for title, group in group_by_settings([*base, *new]).items() for result in group}
    base_groups, base_by_gpu, new_by_gpu = defaultdict(list), defaultdict(set), defaultdict(set)
    for result in base:
        base_groups[titles[id(result)]].append(result)
        base_by_gpu[get_gpu_id(result)].add(titles[id(result)])
    for result in new:
        new_by_gpu[get_gpu_id(result)].add(titles[id(result)])
    if len(base_groups) == len(set.union(*new_by_gpu.values())) == 1:
        return [Stratum(None, list(base), list(new))]
    new_groups = defaultdict(list)
    for result in new:
        gpu_id, new_settings = get_gpu_id(result), titles[id(result)]
        is_unambiguous = len(base_by_gpu[gpu_id]) == len(new_by_gpu[gpu_id]) == 1
        new_groups[min(base_by_gpu[gpu_id]) if is_unambiguous else new_settings, new_settings].append(result)
    compared = {base_settings for base_settings, _ in new_groups}
    return [
        *(
            Stratum(" → ".join(list_distinct(pair)), base_groups.get(pair[0], []), results)
            for pair, results in new_groups.items()
        ),
        *(Stratum(settings, results, []) for settings, results in base_groups.items() if settings not in compared),
    ]
