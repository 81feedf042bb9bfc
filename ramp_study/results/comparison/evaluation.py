"""The verdict on one metric, over all runs and for each GPU."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import chain
from typing import NamedTuple

import msgspec

from ramp_study.analysis import statistics
from ramp_study.analysis.statistics import ChangeDirection, Difference
from ramp_study.analysis.trace import are_distinct_levels
from ramp_study.core.units import format_duration
from ramp_study.results.comparison.aggregation import Margins, MetricKey, Reading, group_by_gpu, summarise_readings
from ramp_study.results.comparison.result import Change, Event, GateState, GpuName, MetricVerdict
from ramp_study.results.comparison.sides import SAME_REFRESH_TOLERANCE
from ramp_study.results.result import is_cell
from ramp_study.results.traces import TraceSegment

_MIN_GPUS_TO_PAIR = 4  # pairing halves the degrees of freedom, which fewer cannot spare
# Trials. A fine staircase fits a curve in one trial and not in the next.
_MIN_TRIALS_FOR_STEP_SHAPE, _MIN_TRIALS_FOR_CURVE_SHAPE = 3, 8
_SAME_RUN_FRACTION = 0.1


@dataclass(frozen=True)
class MetricComparison:
    """One metric's readings on both sides, under one condition and one set of GPU settings."""

    key: MetricKey
    condition: str
    base: Sequence[Reading]
    new: Sequence[Reading]
    settings: str | None = None
    gpu: GpuName | None = None  # set where only this GPU's new readings are compared

    @property
    def first(self) -> Reading:
        return (self.base or self.new)[0]

    @property
    def is_gated(self) -> bool:
        return self.first.spec.worse is not None

    @property
    def is_required(self) -> bool:
        return self.first.is_required

    @property
    def is_informative(self) -> bool:
        """False where another metric of the ramp says the same, or the new side need not have this one."""
        if self.is_required:
            return True
        base, new = summarise_readings(self.base), summarise_readings(self.new)
        statuses = {side.status for side in (base, new) if side}
        if statuses == {"absent"} or (self.key.name.endswith(".tau") and "measured" not in statuses):
            return False
        if not new:
            # A log holds whichever ramps its workload caused.
            is_expected = self.first.result.source != "log" or self.key.name == "clock.busy"
            return self.is_gated and is_expected and self.first.is_headline and not self.first.spec.is_optional
        return "absent" not in statuses or self.key.name.endswith((".t90", ".hold"))

    @cached_property
    def gpu_readings(self) -> tuple[dict[str, list[Reading]], dict[str, list[Reading]]]:
        return group_by_gpu(self.base), group_by_gpu(self.new)

    @property
    def test_count(self) -> int:
        """The number of tests that `evaluate_metric` makes."""
        gpu_count = len(self.gpu_readings[1])
        return 1 + gpu_count if self.is_gated and gpu_count > 1 else 1


class _Outcome(NamedTuple):
    """The fields of a Change that the test decides."""

    verdict: MetricVerdict = "inconclusive"
    event: Event | None = None
    change: float | None = None
    low: float | None = None
    high: float | None = None
    margin: float | None = None
    more_needed: int | None = None
    margin_needed: float | None = None
    note: str | None = None


def evaluate_metric(
    comparison: MetricComparison, margins: Margins, test_count: int
) -> list[tuple[MetricComparison, Change]]:
    """Return the verdict over all runs, then that of each GPU that does not pass by itself."""
    base_gpus, new_gpus = comparison.gpu_readings
    all_matched = bool(new_gpus) and new_gpus.keys() <= base_gpus.keys()
    if all_matched:
        base = [reading for gpu_id in new_gpus for reading in base_gpus[gpu_id]]
        has_other_gpus = len(new_gpus) == 1 and (len(base_gpus) > 1 or comparison.settings)
        comparison = replace(comparison, base=base, gpu=_name_gpu(comparison.new) if has_other_gpus else None)
    overall = _evaluate_readings(comparison, margins, test_count)
    if comparison.test_count == 1:
        return [(comparison, overall)]
    by_gpu = list(_evaluate_gpus(comparison, margins, test_count))
    if all_matched and not by_gpu and overall.gate == "open":
        note = "each GPU is within the margin of its own base"
        overall = msgspec.structs.replace(
            overall, verdict="no worse", gate="passed", more_needed=None, margin_needed=None, note=note
        )
    return [(comparison, overall), *by_gpu]


def _name_gpu(readings: Sequence[Reading]) -> GpuName:
    result = readings[0].result
    return GpuName(label=result.label, index=result.index, path=str(result.path))


def _evaluate_gpus(
    comparison: MetricComparison, margins: Margins, test_count: int
) -> Iterator[tuple[MetricComparison, Change]]:
    base_gpus, new_gpus = comparison.gpu_readings
    for gpu_id, readings in new_gpus.items():
        single = replace(comparison, base=base_gpus.get(gpu_id, comparison.base), new=readings, gpu=_name_gpu(readings))
        change = _evaluate_readings(single, margins, test_count)
        # A GPU with no base of its own cannot show equivalence to other GPUs, but it can be clearly worse.
        if change.gate == "failed" or (change.gate == "open" and gpu_id in base_gpus):
            yield single, change


def _evaluate_readings(comparison: MetricComparison, margins: Margins, test_count: int) -> Change:
    outcome = _test_presence(comparison, margins, test_count)
    gate: GateState | None = None
    if comparison.is_gated:
        is_worse = outcome.verdict in ("regressed", "changed")
        gate = "failed" if is_worse else "open" if outcome.verdict == "inconclusive" else "passed"
    return Change(
        **comparison.key._asdict(),
        **outcome._asdict(),
        condition=comparison.condition,
        settings=comparison.settings,
        gpu=comparison.gpu,
        unit=comparison.first.metric.unit,
        base=summarise_readings(comparison.base),
        new=summarise_readings(comparison.new),
        repeat_unit="runs" if max(len(comparison.base), len(comparison.new)) > 1 else "trials",
        required=comparison.is_required,
        gate=gate,
    )


def _classify_change(comparison: MetricComparison, direction: ChangeDirection) -> MetricVerdict:
    worse = comparison.first.spec.worse
    if worse in (None, "either"):
        return "changed"
    return "regressed" if direction == worse else "improved"


def _test_presence(comparison: MetricComparison, margins: Margins, test_count: int) -> _Outcome:
    """Test whether the sides differ in having the ramp at all, and then in its value."""
    if not comparison.new:
        return _Outcome(note="the new side did not measure it; measure both sides with one plan")
    base_present, new_present = ([reading.is_present for reading in side] for side in (comparison.base, comparison.new))
    base_fraction, new_fraction = (sum(side) / len(side) for side in (base_present, new_present))
    is_mixed = bool({base_fraction, new_fraction} - {0, 1})
    counts = f"{sum(base_present)} of {len(base_present)} base and {sum(new_present)} of {len(new_present)} new runs"
    note = f"{counts} have this ramp" if is_mixed else None
    fractions_differ = abs(new_fraction - base_fraction) > _SAME_RUN_FRACTION
    if fractions_differ:
        if reason := _explain_missed_ramp(comparison):
            return _Outcome(note=reason)
        if not is_mixed or statistics.do_proportions_differ(base_present, new_present, test_count):
            if new_fraction > base_fraction:
                return _Outcome(_classify_change(comparison, "higher"), "appeared", note=note)
            if comparison.key.name.startswith("ramp_up.") and _has_lower_busy_clock(comparison):
                return _Outcome("regressed", "vanished", note="the clock no longer rises to the base side's level")
            return _Outcome(_classify_change(comparison, "lower"), "vanished", note=note)
    if min(base_fraction, new_fraction) >= 0.5:
        outcome = _test_values(comparison, margins, test_count)
    else:
        observed_s = min(_get_observed_idle_s(reading) for reading in (*comparison.base, *comparison.new))
        is_known = comparison.key.name.startswith("ramp_") and 0 < observed_s < math.inf
        limit = f", in up to {format_duration(observed_s)} of idle" if is_known else ""
        outcome = _Outcome("equivalent", note=f"no such ramp on either side{limit}")
    if fractions_differ and outcome.verdict in ("equivalent", "no worse"):
        return _Outcome(note=f"{note}; more runs would decide")
    return outcome._replace(note=note or outcome.note)


def _has_lower_busy_clock(comparison: MetricComparison) -> bool:
    base_mhz, new_mhz = (
        min(reading.result.find_value("clock.busy", reading.metric.condition) or math.inf for reading in side)
        for side in (comparison.base, comparison.new)
    )
    return math.isfinite(base_mhz) and new_mhz < base_mhz and are_distinct_levels(base_mhz, new_mhz)


def _explain_missed_ramp(comparison: MetricComparison) -> str | None:
    """Return why the side without the ramp may only have missed it."""
    readings = [*comparison.base, *comparison.new]
    if len({reading.result.source == "log" for reading in readings}) > 1:
        return "a log cannot tell an idle ramp from a context's; compare two runs, or two logs"
    present = [reading for reading in readings if reading.is_present]
    absent = [reading for reading in readings if not reading.is_present]
    refreshes_s = [reading.result.refresh_s or 0 for reading in absent if reading.metric.sensor == "nvml"]
    max_time_s = max(reading.metric.value or 0 for reading in present)
    if refreshes_s and not _have_same_sensor(readings) and max_time_s < min(refreshes_s):
        return f"too fast for the other side's sensor, which updates every {format_duration(min(refreshes_s))}"
    if comparison.key.name.startswith("ramp_"):
        # A clock that was not observed until it fell shows neither ramp.
        hold_s = min(map(_get_hold_s, present))
        if (observed_s := max(map(_get_observed_idle_s, absent))) < hold_s:
            return (
                f"one side idled for at most {format_duration(observed_s)}; "
                f"it must idle for longer than the other's hold time of {format_duration(hold_s)}"
            )
    return None


def _get_hold_s(reading: Reading) -> float:
    return reading.result.find_value("ramp_down.hold", reading.metric.condition, domain=reading.metric.domain) or 0


def _get_observed_idle_s(reading: Reading) -> float:
    """Return the longest idle time after a load."""
    result = reading.result
    if result.source == "log":
        segments = result.iterate_segments() if result.refresh_s else ()  # there are none without timestamps
        return max((idle_s for segment in segments for idle_s in _list_idle_times_s(segment)), default=0)
    key = ("ramp_down", reading.metric.condition)
    falls = [ramp for ramp in result.ramps if (ramp.name, ramp.condition) == key and not is_cell(ramp)]
    return max((float(trace.t_s[-1]) for fall in falls for trace, *_ in fall.observations), default=math.inf)


def _list_idle_times_s(segment: TraceSegment) -> list[float]:
    end_s = max((float(series.t_s[-1]) for series in segment.series if len(series.t_s)), default=0)
    next_starts_s = [*(load.begin_s for load in segment.phases[1:]), end_s]
    return [start_s - load.end_s for load, start_s in zip(segment.phases, next_starts_s, strict=False)]


def _have_same_sensor(readings: Sequence[Reading]) -> bool:
    refreshes_s = [(reading.result.refresh_s or 0) if reading.metric.sensor == "nvml" else 0 for reading in readings]
    return max(refreshes_s) <= (1 + SAME_REFRESH_TOLERANCE) * min(refreshes_s)


def _test_values(comparison: MetricComparison, margins: Margins, test_count: int) -> _Outcome:
    base, new = ([reading for reading in side if reading.is_present] for side in (comparison.base, comparison.new))
    difference, worse = _compute_difference(base, new), comparison.first.spec.worse
    base_value = statistics.pool_runs([reading.sample for reading in base]).point
    default_margin = max(reading.default_margin for reading in (*base, *new))
    margin = margins.get_margin(base[0].metric, default_margin).get_size(base_value)
    test = statistics.evaluate_difference(difference, margin, test_count)
    is_bound = difference.low != difference.high
    outcome = _Outcome(
        event="reshaped" if comparison.key.name.endswith(".t90") and _is_reshaped(base, new) else None,
        change=None if is_bound else difference.low,
        # No compared quantity can fall to zero or below, so an interval that reaches that far is one-sided.
        low=test.low if math.isfinite(test.low) and (test.low > -base_value or base_value <= 0) else None,
        high=test.high if math.isfinite(test.high) else None,
        margin=margin,
    )
    if test.direction:
        return outcome._replace(verdict=_classify_change(comparison, test.direction))
    if test.get_max_worsening("either") <= margin:
        return outcome._replace(verdict="equivalent")
    if (max_worsening := test.get_max_worsening(worse)) <= margin:
        return outcome._replace(verdict="no worse")
    if not is_bound and (more_needed := statistics.count_repeats_to_decide(difference, margin, test_count, worse)):
        return outcome._replace(more_needed=more_needed)
    if (
        any(reading.metric.status == "lower_bound" or not reading.metric.shape for reading in (*base, *new))
        and is_bound
    ):
        note = "known only as a bound, because the clock had not settled; a longer load or idle time would decide"
    elif is_bound or sum(difference.sensor_errors) > margin / 2:
        note = "the sensor is too coarse for this margin; a faster log or a run would decide"
    else:
        note = "the change is too near the margin for repeats to decide"
    return outcome._replace(note=note, margin_needed=max_worsening if math.isfinite(max_worsening) else None)


def _compute_difference(base: Sequence[Reading], new: Sequence[Reading]) -> Difference:
    base_gpus, new_gpus = (
        {gpu_id: [reading.sample for reading in readings] for gpu_id, readings in group_by_gpu(side).items()}
        for side in (base, new)
    )
    if base_gpus.keys() == new_gpus.keys() and len(base_gpus) >= _MIN_GPUS_TO_PAIR:
        return statistics.compute_paired_difference([(base_gpus[gpu_id], new_gpus[gpu_id]) for gpu_id in base_gpus])
    return statistics.compute_difference(*(list(chain.from_iterable(gpus.values())) for gpus in (base_gpus, new_gpus)))


def _is_reshaped(base: Sequence[Reading], new: Sequence[Reading]) -> bool:
    """A slower sensor shows any curve as a step, so shapes are compared only between like sensors."""
    base_shapes, new_shapes = ({reading.metric.shape for reading in side} for side in (base, new))
    min_trials = _MIN_TRIALS_FOR_STEP_SHAPE if "step" in base_shapes | new_shapes else _MIN_TRIALS_FOR_CURVE_SHAPE
    has_enough_trials = all(reading.metric.n >= min_trials for reading in (*base, *new))
    return has_enough_trials and base_shapes.isdisjoint(new_shapes) and _have_same_sensor([*base, *new])
