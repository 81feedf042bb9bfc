"""Fits the governor's model, and tests it on held-out loads."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import partial
from itertools import batched

import numpy as np

from ramp_study.analysis.governor import (
    PHASES,
    Governor,
    GovernorFit,
    fit_governor,
    predict_mean_clocks_mhz,
    tabulate_periods,
)
from ramp_study.analysis.periods import GovernorPeriod
from ramp_study.analysis.statistics import Interval
from ramp_study.analysis.trace import are_distinct_levels
from ramp_study.core.metric import Estimate, Metric, make_metric
from ramp_study.core.plan import Plan, TrafficPattern
from ramp_study.core.schedule import AwaitPhase, Schedule, Traffic, Work
from ramp_study.core.trial import Trial
from ramp_study.core.units import NS_PER_S, to_ns
from ramp_study.core.workloads import LIGHT_WORKLOAD
from ramp_study.experiments.base import (
    LIGHT_RAMP_CASE,
    Case,
    ConditionData,
    Experiment,
    Random,
    cache_until_next_trial,
    find_trial_period,
    format_case_name,
)
from ramp_study.experiments.idle_map import TRAFFIC_CASES, list_longest_bursts
from ramp_study.experiments.traces import find_busy_intervals, get_true_clock

_BISECTION_CASES, _PATTERNS_CASE = "governor-bisect", "governor-patterns"
_MAX_MEDIAN_ERROR, _GROSS_ERROR, _MAX_GROSS_ERROR_FRACTION = 0.05, 0.2, 0.25

_BURSTS_PER_PERIOD = 10  # an integer, so that every governor period is equally busy at any phase
_READOUT_S = 0.015  # of load after the governor has acted, to read the new clock
_PATTERNS_PER_TRIAL = 4
_PATTERN_HOLD_TIMES = 1.7  # a pattern lasts this many hold times, so that the clock can leave the ceiling
_MIN_PATTERN_S = 3.0
_PATTERN_PERIOD_RANGE_S = (0.005, 1.0)
_MIDDLE_DUTY_RANGE, _OTHER_DUTY_RANGES = (0.1, 0.6), ((0.01, 0.1), (0.6, 0.95))
_MIDDLE_DUTY_FRACTION = 0.7  # of the patterns


@dataclass(frozen=True)
class HeldOutCheck:
    """The measured and the predicted mean clock of one load that the fit did not use."""

    is_pattern: bool
    duty: float
    measured_mhz: float
    predicted_mhz: float  # with the governor's phase, which the training trials give
    phase_averaged_mhz: float  # the prediction averaged over all phases; NaN where no metric uses it

    @property
    def error(self) -> float:
        return abs(self.predicted_mhz / self.measured_mhz - 1)


@dataclass(frozen=True)
class GovernorModel:
    """A fit with its checks on held-out loads."""

    fit: GovernorFit
    trial_count: int  # of the fit
    checks: list[HeldOutCheck]

    @property
    def informative_checks(self) -> list[HeldOutCheck]:
        """The checks in which the clock left the ceiling or was predicted to. Any model passes the others."""
        ceiling_mhz = self.fit.governor.ceiling_mhz
        return [
            check
            for check in self.checks
            if are_distinct_levels(min(check.measured_mhz, check.predicted_mhz), ceiling_mhz)
        ]

    @property
    def rejection_reason(self) -> str | None:
        """Why the model may not be used for predictions, or None if it may."""
        errors = np.array([check.error for check in self.informative_checks])
        if not len(errors):
            return "no held-out load moved the clock, so the model is unchecked"
        if np.median(errors) > _MAX_MEDIAN_ERROR or (errors > _GROSS_ERROR).mean() > _MAX_GROSS_ERROR_FRACTION:
            return "the model does not describe this GPU"
        return None


def _list_training_trials(condition_data: ConditionData) -> list[Trial]:
    trials = condition_data.list_trials(LIGHT_RAMP_CASE) + condition_data.list_trials(group=_BISECTION_CASES)
    return sorted(trials, key=lambda trial: (trial.info.trial_id.segment_index, trial.info.events[0].begin_ns))


@cache_until_next_trial
def _find_segment_periods(condition_data: ConditionData) -> dict[int, GovernorPeriod]:
    """Return the governor period in each segment whose training trials show it, by segment index."""
    trials = _list_training_trials(condition_data)
    return {
        segment_index: period
        for segment_index in range(condition_data.manifest.segment_count)
        if (period := find_trial_period(trials, segment_index))
    }


def find_training_period(condition_data: ConditionData) -> GovernorPeriod | None:
    """Return the governor period of the segment that has the most clock changes."""
    return max(_find_segment_periods(condition_data).values(), key=lambda period: period.event_count, default=None)


@cache_until_next_trial
def fit_condition_governor(condition_data: ConditionData) -> GovernorFit | None:
    if not (best_period := find_training_period(condition_data)):
        return None
    periods = _find_segment_periods(condition_data)
    tables = [
        tabulate_periods(get_true_clock(trial), find_busy_intervals(trial), periods[trial.info.trial_id.segment_index])
        for trial in _list_training_trials(condition_data)
        if trial.info.trial_id.segment_index in periods
    ]
    calibration, step_mhz = condition_data.calibration, condition_data.manifest.gpu_info.step_mhz
    ceiling_mhz = calibration.idle_mhz + step_mhz * round((calibration.busy_mhz - calibration.idle_mhz) / step_mhz)
    return fit_governor(tables, best_period.period_s, calibration.idle_mhz, ceiling_mhz, step_mhz)


@cache_until_next_trial
def build_checked_model(condition_data: ConditionData) -> GovernorModel | None:
    """Return the fitted model with its held-out checks, or None if the trials show no governor."""
    if not (fit := fit_condition_governor(condition_data)):
        return None
    held_out_trials = [
        *list_longest_bursts(condition_data, LIGHT_WORKLOAD),
        *condition_data.list_trials(group=format_case_name(TRAFFIC_CASES, LIGHT_WORKLOAD)),
        *condition_data.list_trials(_PATTERNS_CASE),
    ]
    checks = [check for trial in held_out_trials for check in _check_trial(condition_data, fit.governor, trial)]
    return GovernorModel(fit, len(_list_training_trials(condition_data)), checks)


def _check_trial(condition_data: ConditionData, governor: Governor, trial: Trial) -> Iterator[HeldOutCheck]:
    """Yield a check for each load. The model gets the times of the loads, and no clock after the warm-up."""
    period = _find_segment_periods(condition_data).get(trial.info.trial_id.segment_index)
    steps = trial.find_steps("burst") + trial.find_steps("traffic")
    loads, warm_s = [find_busy_intervals(trial, step) for step in steps], trial.get_span_ns(0)[1] / NS_PER_S
    if not trial.find_steps("warm"):  # the previous trial's load was the warm-up, and the clock has settled since
        warm_s = trial.get_span_ns(0)[0] / NS_PER_S - condition_data.calibration.settle_s
    is_pattern = trial.info.trial_id.case == _PATTERNS_CASE
    phase_averaged = np.full(len(steps), np.nan)
    if is_pattern or not period:
        anchors_s = warm_s + PHASES * governor.period_s
        by_phase = [predict_mean_clocks_mhz(governor, warm_s, anchor_s, loads) for anchor_s in anchors_s]
        phase_averaged = np.mean(by_phase, axis=0)
    predicted = predict_mean_clocks_mhz(governor, warm_s, period.anchor_s, loads) if period else phase_averaged
    for step, predicted_mhz, averaged_mhz in zip(steps, predicted, phase_averaged, strict=True):
        load = trial.info.schedule.steps[step]
        if period or not isinstance(load, Work):  # a single burst cannot be predicted without the phase
            duty = load.busy_s / (load.busy_s + load.gap_s) if isinstance(load, Traffic) else 1.0
            yield HeldOutCheck(is_pattern, duty, get_true_clock(trial, step).mean_mhz(), predicted_mhz, averaged_mhz)


def _list_cases(plan: Plan) -> Iterator[Case]:
    make_case = partial(Case, prerequisites=(LIGHT_RAMP_CASE,))
    if plan.governor.bisections:
        for threshold in ("raise_busy", "full_busy", "hold_busy"):
            name = f"{_BISECTION_CASES}-{threshold.removesuffix('_busy')}"
            yield make_case(name, partial(_generate_bisection_schedules, threshold), cool_down_count=2)
    if plan.governor.patterns:
        yield make_case(_PATTERNS_CASE, _generate_pattern_schedules, cool_down_count=1.1 * plan.governor.patterns)


def _generate_bisection_schedules(threshold: str, condition_data: ConditionData, rng: Random) -> Iterator[Schedule]:
    """Yield trials that each halve the range of `threshold` that fits the trials so far."""
    calibration, bisections = condition_data.calibration, condition_data.plan.governor.bisections
    for _ in range(bisections):
        period = _find_segment_periods(condition_data).get(condition_data.manifest.segment_count - 1)
        if not period or not (fit := fit_condition_governor(condition_data)):
            return
        interval = fit.thresholds[threshold]
        if interval.high - interval.low <= 2**-bisections + fit.irreducible_widths[threshold]:
            return
        if threshold == "hold_busy":
            cycle_s = period.period_s / _BURSTS_PER_PERIOD
            busy_s, duration_s = (
                fit.governor.hold_busy * cycle_s,
                (fit.governor.hold_period_count + 3) * period.period_s,
            )
            traffic = Traffic(workload=LIGHT_WORKLOAD, busy_s=busy_s, gap_s=cycle_s - busy_s, duration_s=duration_s)
            yield Schedule((calibration.make_warm_up(rng), traffic))
        else:
            busy_s = interval.middle * period.period_s
            wait = AwaitPhase(anchor_ns=to_ns(period.anchor_s - busy_s), period_s=period.period_s)
            load = Work(workload=LIGHT_WORKLOAD, duration_s=busy_s + _READOUT_S)
            yield Schedule((calibration.make_cool_down(), wait, load))


def _draw_patterns(count: int, rng: Random) -> list[TrafficPattern]:
    """Return `count` patterns that depend only on the seed, so that the fit cannot influence its own test."""
    patterns = []
    for index in range(count):
        is_middle = index < _MIDDLE_DUTY_FRACTION * count
        duty = rng.uniform(*(_MIDDLE_DUTY_RANGE if is_middle else _OTHER_DUTY_RANGES[index % 2]))
        period_s = float(np.exp(rng.uniform(*np.log(_PATTERN_PERIOD_RANGE_S))))
        patterns.append(TrafficPattern(busy_s=round(duty * period_s, 6), gap_s=round((1 - duty) * period_s, 6)))
    # Low and high duty cycles alternate, or most patterns would begin and end at the ceiling.
    patterns.sort(key=lambda pattern: pattern.busy_s / pattern.gap_s)
    low, high = patterns[: (count + 1) // 2], patterns[(count + 1) // 2 :]
    patterns[::2], patterns[1::2] = ([half[index] for index in rng.permutation(len(half))] for half in (low, high))
    return patterns


def _generate_pattern_schedules(condition_data: ConditionData, rng: Random) -> Iterator[Schedule]:
    """Yield several patterns a trial, so that most start at a clock that the model has to predict too."""
    patterns, calibration = _draw_patterns(condition_data.plan.governor.patterns, rng), condition_data.calibration
    duration_s = max(_MIN_PATTERN_S, _PATTERN_HOLD_TIMES * calibration.hold_s)
    make_traffic = partial(Traffic, role="traffic", workload=LIGHT_WORKLOAD, duration_s=duration_s)
    for batch in batched(patterns if calibration.falls else (), _PATTERNS_PER_TRIAL):
        steps = [make_traffic(busy_s=pattern.busy_s, gap_s=pattern.gap_s) for pattern in batch]
        yield Schedule((calibration.make_warm_up(rng), *steps))


def _analyse(condition_data: ConditionData) -> Iterator[Metric]:
    if period := find_training_period(condition_data):
        interval = Interval(period.period_s - period.error_s, period.period_s + period.error_s)
        yield make_metric("governor.tick", "s", _make_range_estimate(interval, period.event_count))
    if not (model := build_checked_model(condition_data)):
        return
    if not model.rejection_reason:
        governor = model.fit.governor
        for name, interval in model.fit.thresholds.items():
            estimate = _make_range_estimate(Interval(100 * interval.low, 100 * interval.high), model.trial_count)
            yield make_metric(f"governor.{name}", "%", estimate, note="low to high: every value that fits the trials")
        for name, unit, value in (
            ("hold_ticks", "ticks", governor.hold_period_count),
            ("rise", "%", 100 * governor.rise_fraction),
            ("drop", "%", 100 * governor.drop_fraction),
            ("decay", "%", 100 * governor.decay_fraction),
        ):
            yield make_metric(f"governor.{name}", unit, Estimate(status="measured", value=value, n=model.trial_count))

    patterns = [check for check in model.checks if check.is_pattern]
    middle_duty = [check for check in patterns if _MIDDLE_DUTY_RANGE[0] <= check.duty <= _MIDDLE_DUTY_RANGE[1]]
    phase_averaged = [replace(check, predicted_mhz=check.phase_averaged_mhz) for check in patterns]
    yield from _make_error_metric("governor.error", model.informative_checks or model.checks, model.rejection_reason)
    yield from _make_error_metric("governor.pattern_error", patterns)
    yield from _make_error_metric("governor.mid_duty_error", middle_duty)
    yield from _make_error_metric("governor.phase_blind_error", phase_averaged)


def _make_range_estimate(interval: Interval, count: int) -> Estimate:
    return Estimate(status="measured", value=interval.middle, low=interval.low, high=interval.high, n=count)


def _make_error_metric(name: str, checks: list[HeldOutCheck], note: str | None = None) -> Iterator[Metric]:
    """Yield the errors of `checks` in per cent. The metric's `value` is their median, not their mean."""
    if errors := [100 * check.error for check in checks]:
        estimate = Estimate(
            status="measured",
            value=float(np.median(errors)),
            n=len(errors),
            minimum=min(errors),
            maximum=max(errors),
            values=tuple(errors),
        )
        yield make_metric(name, "%", estimate, workload=LIGHT_WORKLOAD, note=note)


EXPERIMENT = Experiment("governor", _list_cases, _analyse, repeats_under_no_boost=True)
