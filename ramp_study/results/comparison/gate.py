"""`compare`: the regression gate over two sides."""

import os
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

from ramp_study.core.errors import InputError
from ramp_study.core.text import format_count, join_values, list_distinct
from ramp_study.experiments.registry import list_missing_experiments
from ramp_study.results.comparison.aggregation import (
    Margins,
    MetricKey,
    collect_readings,
    get_gpu_id,
    list_conditions,
)
from ramp_study.results.comparison.evaluation import MetricComparison, evaluate_metric
from ramp_study.results.comparison.result import Change, Comparison, Verdict
from ramp_study.results.comparison.sides import (
    ResultSet,
    Stratum,
    check_comparable,
    find_differences,
    select_measured,
    stratify,
)


class DetailedComparison(NamedTuple):
    """The result with its inputs, for a report to plot."""

    result: Comparison
    inputs: list[MetricComparison]  # one for each of its metrics
    # By condition and key, what both sides measured and needs no row: neither has the ramp, or its t90 says the same.
    uninformative: frozenset[tuple[str, MetricKey]]


def compare(
    base: str | os.PathLike[str],
    new: str | os.PathLike[str],
    margins: Mapping[str, str] | Iterable[str] | str = (),
    *,
    base_condition: str | None = None,
    new_condition: str | None = None,
    columns: str | None = None,
    interval: str | None = None,
) -> Comparison:
    """Test whether any metric is worse on the new side than on the base side.

    Args:
        base: A run, a recording, a clock log, or a directory of runs.
        new: The same, for the other side.
        margins: Overrides of the default margins, such as {"ramp_up.t90": "5%"}, or "15%" for all metrics.
        base_condition: Compare only this condition of the base side.
        new_condition: The same for the new side. A condition given for one side only applies to both.
        columns: The fields of a log's columns, in place of its header.
        interval: The time between the rows of a log with no timestamps.
    """
    parsed_margins = Margins(margins)
    sides = load_sides(Path(base), Path(new), base_condition, new_condition, columns, interval)
    return compare_sides(*sides, parsed_margins).result


def load_sides(
    base_path: Path, new_path: Path, base_condition: str | None, new_condition: str | None, *log_options: str | None
) -> tuple[ResultSet, ResultSet]:
    base = ResultSet.load(base_path, *log_options)
    new = base if new_path == base_path else ResultSet.load(new_path, *log_options)
    return base.select_condition(base_condition or new_condition), new.select_condition(new_condition or base_condition)


def compare_sides(base: ResultSet, new: ResultSet, margins: Margins | None = None) -> DetailedComparison:
    margins = margins or Margins()
    check_comparable(base, new.is_simulated)
    margins.check_patterns(metric for side in (base, new) for result in side.results for metric in result.metrics)
    base, new = base.exclude(new), new.exclude(base)
    condition_pairs, strata = _pair_conditions(base, new), stratify(base.results, new.results)
    candidates = [
        comparison for stratum in strata for pair in condition_pairs for comparison in _pair_metrics(stratum, *pair)
    ]
    comparisons = [comparison for comparison in candidates if comparison.base and comparison.is_informative]
    # The gate's error rate is shared among its own tests only, so that descriptive metrics cost it no power.
    gated_test_count = sum(comparison.test_count for comparison in comparisons if comparison.is_gated)
    evaluated = [
        entry
        for comparison in comparisons
        for entry in evaluate_metric(comparison, margins, gated_test_count if comparison.is_gated else len(comparisons))
    ]
    changes = [change for _, change in evaluated]
    obstacles = list(_find_obstacles(base, new, strata, changes))
    result = Comparison(
        verdict=_decide_verdict(changes, obstacles),
        source=new.results[0].source,
        base=base.describe(),
        new=new.describe(),
        obstacles=obstacles,
        not_compared=[*_list_uncompared_conditions(base, new), *_list_uncompared_results(strata, candidates)],
        notes=list(_list_notes(base, new)),
        differences=list(find_differences(base.results, new.results)),
        metrics=changes,
    )
    uninformative = [other for other in candidates if other.base and other.new and not other.is_informative]
    inputs = [comparison for comparison, _ in evaluated]
    return DetailedComparison(result, inputs, frozenset((other.condition, other.key) for other in uninformative))


def _pair_conditions(base: ResultSet, new: ResultSet) -> list[tuple[str, str]]:
    if base.condition and new.condition:
        return [(base.condition, new.condition)]
    if pairs := [(name, name) for name in base.measured_conditions if name in new.measured_conditions]:
        return pairs
    base_names, new_names = (", ".join(side.measured_conditions) or "none" for side in (base, new))
    raise InputError(
        f"the sides share no condition ({base_names} against {new_names}); name one of each with --base-condition "
        "and --new-condition"
    )


def _pair_metrics(stratum: Stratum, base_condition: str, new_condition: str) -> Iterator[MetricComparison]:
    if not (stratum.base and stratum.new):
        return
    is_log = {result.source == "log" for result in (*stratum.base, *stratum.new)}
    base, new = (
        collect_readings(select_measured(results, condition), condition, ignore_workload=True in is_log)
        for results, condition in ((stratum.base, base_condition), (stratum.new, new_condition))
    )
    # GPU-Z and HWiNFO report the memory clock on another scale than NVML.
    memory_scales = {not gpu.log or gpu.log.readings.has_nvml_memory_scale for gpu in (*stratum.base, *stratum.new)}
    title = " vs ".join(list_distinct((base_condition, new_condition)))
    for key in {**base, **new}:
        comparison = MetricComparison(key, title, base.get(key, []), new.get(key, []), stratum.settings)
        # All else depends on the workload, or on whether a context was open, which a log does not record.
        if len(is_log) > 1 and not key.name.startswith(("ramp_up.", "ramp_down.")):
            continue
        if key.domain == "memory" and len(memory_scales) > 1:
            continue
        # Two conditions of a plan run different experiments.
        if base_condition == new_condition or (comparison.base and comparison.new):
            yield comparison


def _decide_verdict(changes: Sequence[Change], obstacles: Sequence[str]) -> Verdict:
    gates, verdicts = {change.gate for change in changes}, {change.verdict for change in changes}
    if "failed" in gates:
        return "regressed"
    if "open" in gates or obstacles:
        return "inconclusive"
    if "improved" in verdicts:
        return "improved"
    return "changed" if "changed" in verdicts or any(change.event for change in changes) else "equivalent"


def _find_obstacles(
    base: ResultSet, new: ResultSet, strata: Sequence[Stratum], changes: Sequence[Change]
) -> Iterator[str]:
    """A new driver under which runs break must not pass on the strength of the runs that did not."""
    if new.load_errors:
        yield f"{format_count(len(new.load_errors), 'new run')} cannot be read."
    if partial_count := sum(result.partial for result in new.results):
        yield f"The new side has {format_count(partial_count, 'unfinished run')}; wait, or resume."
    for name in () if new.condition else base.measured_conditions:
        if name not in new.measured_conditions:
            reason = new.get_skip_reason(name) or "it was not requested"
            yield (
                f"{name} was measured on the base side only ({reason}); measure it on the new side, "
                "or compare one condition with --base-condition."
            )
    for stratum in strata:
        if not stratum.base:
            yield f"No base run has {stratum.settings}, unlike {format_count(len(stratum.new), 'new run')}."
    plans = (result.environment.plan for side in (base, new) for result in side.results)
    for name in list_distinct(name for plan in plans if plan for name in list_missing_experiments(plan)):
        yield f"The metrics of the experiment {name} cannot be computed; install its package, or compare in pytest."
    if not any(change.required for change in changes):
        yield "No ramp-up or ramp-down could be compared; measure the idle ramps on both sides."


def _list_uncompared_conditions(base: ResultSet, new: ResultSet) -> Iterator[str]:
    """Yield the conditions that the base side lacks, so that nothing under them can be a regression."""
    for name in () if new.condition else list_conditions([*base.results, *new.results]):
        if name not in base.measured_conditions:
            sides = (
                "the base side did not measure it" if name in new.measured_conditions else "neither side measured it"
            )
            reason = base.get_skip_reason(name) or new.get_skip_reason(name)
            yield f"{name}: {sides}" + (f" ({reason})." if reason else ".")


def _list_uncompared_results(strata: Sequence[Stratum], candidates: Sequence[MetricComparison]) -> Iterator[str]:
    for stratum in strata:
        if not stratum.new:
            yield f"{format_count(len(stratum.base), 'base run')} with {stratum.settings}, which no new run has."
    base_gpus = {get_gpu_id(result) for stratum in strata if stratum.new for result in stratum.base}
    new_gpus = {get_gpu_id(result) for stratum in strata for result in stratum.new}
    if base_gpus & new_gpus and base_gpus - new_gpus:
        yield f"{format_count(len(base_gpus - new_gpus), 'GPU')} of the base side, which the new side lacks."
    if any(len({result.source == "log" for result in (*stratum.base, *stratum.new)}) > 1 for stratum in strata):
        yield "clock levels, power and throttling, which a log and a run define differently."
    unpaired = [
        comparison
        for comparison in candidates
        if comparison.is_gated and comparison.first.is_present and not comparison.first.spec.is_optional
        if not comparison.base or not (comparison.new or comparison.is_informative)
    ]
    names = list_distinct(
        comparison.key.name if comparison.first.is_primary_workload else f"the {comparison.key.workload} workload"
        for comparison in unpaired
    )
    if names:
        yield f"what only one side measured: {join_values(names)}."


def _list_notes(base: ResultSet, new: ResultSet) -> Iterator[str]:
    """No note holds a path or a label."""
    if base.load_errors:
        yield f"{format_count(len(base.load_errors), 'base run')} cannot be read."
    shared = {result.path.resolve() for result in base.results} & {result.path.resolve() for result in new.results}
    if shared and base.condition == new.condition:
        yield f"Both sides hold {format_count(len(shared), 'identical run')}, which understates their difference."
    for side_name, side in (("base", base), ("new", new)):
        if len(drivers := side.describe().drivers) > 1:
            yield f"The {side_name} side mixes drivers: {join_values(drivers)}."
        run_count = len(side.results)
        notes = Counter(
            note.replace(str(result.path), "the source") for result in side.results for note in result.notes
        )
        for note, count in notes.items():
            yield f"{side_name.capitalize()}{f', {count} of {run_count} runs' if run_count > 1 else ''}: {note}"
