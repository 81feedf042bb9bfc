"""The accuracy of NVML and of the cycle samples, and their overhead on the workload."""

from collections.abc import Iterator, Sequence
from functools import partial

import numpy as np

from ramp_study.analysis.edges import find_first_crossing
from ramp_study.analysis.statistics import clip_at_zero, estimate_mean
from ramp_study.analysis.trace import CLOCK_READING_ERROR_MHZ, are_distinct_levels
from ramp_study.core.metric import Estimate, Metric, make_metric
from ramp_study.core.plan import Plan, TrafficPattern
from ramp_study.core.schedule import Schedule, Traffic, Work
from ramp_study.core.trial import Trial
from ramp_study.core.units import NS_PER_S, to_ns
from ramp_study.core.workloads import LIGHT_WORKLOAD, get_workload_spec
from ramp_study.experiments.base import Case, ConditionData, Experiment, Random, format_case_name, format_pattern_id
from ramp_study.experiments.checks import iterate_plateau_errors_mhz
from ramp_study.experiments.throttle import CYCLE_CASES
from ramp_study.experiments.traces import (
    find_busy_intervals,
    get_nvml_mean,
    get_nvml_trace,
    get_step_clock,
    get_true_clock,
    guess_refresh_s,
)

_NVML_CASE, _SAMPLE_OVERHEAD_CASE, _POLLING_OVERHEAD_CASE = "sensor-nvml", "sensor-stamp-cost", "sensor-polling-cost"
_PLATEAU_S = 0.05
_ERROR_WINDOW_S = 0.5
_OVERHEAD_BLOCK_S = 0.03
_OVERHEAD_ROUNDS = 4
_MIN_SAVED_SAMPLES_PER_LAUNCH = 0.3
_POLLING_S = 0.1
_SHORT_KERNEL_S = 20e-6
# NVML averages utilisation over up to a second, and may report it as much later.
_UTILISATION_LEAD_S = 2.0
_UTILISATION_MEAN_S, _MIN_UTILISATION_PERIODS = 0.1, 4


def _format_utilisation_case(pattern: TrafficPattern) -> str:
    return f"sensor-utilisation-{format_pattern_id(pattern)}"


def _list_cases(plan: Plan) -> Iterator[Case]:
    repeats, workload = plan.sensor.repeats, plan.sensor.workload
    if not repeats:
        return
    # Heavy load moves the clock under any condition, which shows NVML's update period, lag and error.
    prerequisites = (format_case_name(CYCLE_CASES, workload),) if plan.throttle.cycles.get(workload) else ()
    generate = partial(_generate_nvml_schedules, not prerequisites)
    yield Case(_NVML_CASE, generate, prerequisites=prerequisites, fixed_s=0.4 * repeats)
    if get_workload_spec(workload).timestamping == "between-launches":
        yield Case(_SAMPLE_OVERHEAD_CASE, _generate_sample_overhead_schedules, fixed_s=0.7 * repeats)
    yield Case(_POLLING_OVERHEAD_CASE, _generate_polling_schedules, fixed_s=0.7 * repeats)
    for pattern in plan.sensor.traffic:
        generate = partial(_generate_utilisation_schedules, pattern)
        yield Case(_format_utilisation_case(pattern), generate, fixed_s=_UTILISATION_LEAD_S + _get_averaging_s(pattern))


def _get_averaging_s(pattern: TrafficPattern) -> float:
    period_s = pattern.busy_s + pattern.gap_s
    return period_s * max(round(_UTILISATION_MEAN_S / period_s), _MIN_UTILISATION_PERIODS)


def _generate_nvml_schedules(needs_heavy_load: bool, condition_data: ConditionData, rng: Random) -> Iterator[Schedule]:
    sensor, wait_s = condition_data.plan.sensor, 2.5 * guess_refresh_s(condition_data.list_trials())
    loads = [Work(role="plateau", workload=LIGHT_WORKLOAD, duration_s=_PLATEAU_S, full_detail=True)]
    if needs_heavy_load:
        loads.append(Work(role="heavy", workload=sensor.workload, duration_s=_ERROR_WINDOW_S + wait_s))
        loads.append(Work(role="recover", workload=LIGHT_WORKLOAD, duration_s=0.2 + wait_s))
    for _ in range(sensor.repeats):
        yield Schedule((condition_data.calibration.make_warm_up(rng, wait_s), *loads))


def _generate_sample_overhead_schedules(condition_data: ConditionData, rng: Random) -> Iterator[Schedule]:
    sensor = condition_data.plan.sensor
    dense = Work(role="dense", workload=sensor.workload, duration_s=_OVERHEAD_BLOCK_S)
    sparse = Work(role="sparse", workload=sensor.workload, duration_s=_OVERHEAD_BLOCK_S, sparse_samples=True)
    lead_in, blocks = Work(workload=sensor.workload, duration_s=0.15), (dense, sparse, sparse, dense) * _OVERHEAD_ROUNDS
    for _ in range(sensor.repeats):
        yield Schedule((condition_data.calibration.make_warm_up(rng), lead_in, *blocks))


def _generate_polling_schedules(condition_data: ConditionData, rng: Random) -> Iterator[Schedule]:
    """Yield short launches back to back, with and without polling. They use the driver most, so they slow most."""
    launches = Traffic(role="launches", workload=LIGHT_WORKLOAD, busy_s=_SHORT_KERNEL_S, gap_s=0, duration_s=_POLLING_S)
    for _ in range(2 * condition_data.plan.sensor.repeats):
        for poll in rng.permutation([True, False]):
            yield Schedule((condition_data.calibration.make_warm_up(rng), launches), poll=bool(poll))


def _generate_utilisation_schedules(
    pattern: TrafficPattern, condition_data: ConditionData, rng: Random
) -> Iterator[Schedule]:
    duration_s = _UTILISATION_LEAD_S + _get_averaging_s(pattern)
    traffic = Traffic(
        role="traffic", workload=LIGHT_WORKLOAD, busy_s=pattern.busy_s, gap_s=pattern.gap_s, duration_s=duration_s
    )
    yield Schedule((condition_data.calibration.make_warm_up(rng), traffic))


def _analyse(condition_data: ConditionData) -> Iterator[Metric]:
    plan, refresh_s = condition_data.plan, condition_data.refresh_s
    # A user experiment's roles have meanings of their own.
    trials = [
        trial
        for trial in condition_data.list_trials()
        if trial.info.trial_id.case.partition("-")[0] not in plan.user_sections
    ]
    yield make_metric("nvml.refresh", "s", condition_data.refresh, sensor="nvml")
    if lags_s := _list_lags_s(trials, "rise", refresh_s) or _list_lags_s(trials, "recover", refresh_s):
        note = "a phase between two driver timers: it drifts, and another run will differ"
        yield make_metric("nvml.lag", "s", clip_at_zero(estimate_mean(lags_s, 0.001)), sensor="nvml", note=note)
    if load_errors := [errors for trial in trials for errors in _iterate_load_errors_mhz(condition_data, trial)]:
        for name, values in zip(("nvml.error", "nvml.worst_error"), zip(*load_errors, strict=True), strict=True):
            estimate = clip_at_zero(estimate_mean(values))
            yield make_metric(name, "MHz", estimate, sensor="nvml", workload=plan.sensor.workload)
    if errors_mhz := [error for trial in trials for error in iterate_plateau_errors_mhz(trial, refresh_s)]:
        estimate = estimate_mean(errors_mhz, CLOCK_READING_ERROR_MHZ)
        yield make_metric("nvml.plateau_error", "MHz", estimate, sensor="nvml", workload=LIGHT_WORKLOAD)
    yield from _analyse_utilisation(condition_data)
    yield from _analyse_sample_overhead(condition_data)
    yield from _analyse_polling_overhead(condition_data)

    plateaus = [
        get_true_clock(trial, trial.find_step("plateau")).mhz for trial in condition_data.list_trials(_NVML_CASE)
    ]
    if plateaus:
        noise = clip_at_zero(estimate_mean([100 * mhz.std() / mhz.mean() for mhz in plateaus]))
        yield make_metric("probe.noise", "%", noise, workload=LIGHT_WORKLOAD)
    if alignments_ns := [error_ns for trial in trials if (error_ns := trial.info.alignment_error_ns)]:
        bound = Estimate(status="upper_bound", value=max(alignments_ns) / NS_PER_S, n=len(alignments_ns))
        yield make_metric("probe.alignment", "s", bound)


def _list_lags_s(trials: Sequence[Trial], role: str, refresh_s: float) -> list[float]:
    """Return how much later than the true clock NVML passes the middle of each rise in the steps `role`."""
    lags_s = []
    for trial in trials:
        for step in trial.find_steps(role):
            true = get_step_clock(trial, step)
            nvml = get_nvml_trace(trial, "sm_mhz", refresh_s, trial.get_span_ns(step)[0], trial.info.events[-1].end_ns)
            middle_mhz = (true.mhz[0] + true.mhz[-1]) / 2
            true_crossing, nvml_crossing = find_first_crossing(true, middle_mhz), find_first_crossing(nvml, middle_mhz)
            if true_crossing and nvml_crossing and are_distinct_levels(true.mhz[0], true.mhz[-1]):
                lags_s.append(nvml_crossing.high - true_crossing.middle)
    return lags_s


def _iterate_load_errors_mhz(condition_data: ConditionData, trial: Trial) -> Iterator[tuple[float, float]]:
    """Yield NVML's mean and maximum error at the start of each heavy load with the sensor plan's workload."""
    for step in trial.find_steps("heavy"):
        nvml = get_nvml_trace(trial, "sm_mhz", condition_data.refresh_s, *trial.get_span_ns(step))
        work = trial.info.schedule.steps[step]
        if isinstance(work, Work) and work.workload == condition_data.plan.sensor.workload and len(nvml):
            t_s = np.linspace(0, min(_ERROR_WINDOW_S, nvml.t_s[-1]), 1000)
            errors_mhz = np.abs(nvml.at(t_s) - get_step_clock(trial, step).at(t_s))
            yield float(errors_mhz.mean()), float(errors_mhz.max())


def _analyse_utilisation(condition_data: ConditionData) -> Iterator[Metric]:
    for pattern in condition_data.plan.sensor.traffic:
        make = partial(make_metric, workload=LIGHT_WORKLOAD, gap_s=pattern.gap_s, busy_s=pattern.busy_s)
        for trial in condition_data.list_trials(_format_utilisation_case(pattern)):
            step = trial.find_step("traffic")
            (begin_s, end_s), event = find_busy_intervals(trial, step), trial.info.events[step]
            duty = (end_s - begin_s).sum() * NS_PER_S / (event.end_ns - event.begin_ns)
            yield make("probe.duty", "%", estimate_mean([100 * duty]))
            begin_ns = event.end_ns - to_ns(_get_averaging_s(pattern))
            if (nvml_pct := get_nvml_mean(trial, "utilisation_pct", begin_ns, event.end_ns)) is not None:
                yield make("nvml.utilisation", "%", estimate_mean([nvml_pct]), sensor="nvml")


def _analyse_sample_overhead(condition_data: ConditionData) -> Iterator[Metric]:
    """Yield the cost of one cycle sample, counted in cycles so that throttling does not affect it."""
    overheads_pct = []
    for trial in condition_data.list_trials(_SAMPLE_OVERHEAD_CASE):
        # One row a round: the mean cycles and cycle samples per launch of its two blocks.
        dense, sparse = (
            np.array([_count_per_launch(trial, step) for step in trial.find_steps(role)]).reshape(-1, 2, 2).mean(axis=1)
            for role in ("dense", "sparse")
        )
        saved_samples = dense[:, 1] - sparse[:, 1]
        is_usable = saved_samples > _MIN_SAVED_SAMPLES_PER_LAUNCH
        overheads_pct += (100 * (dense[:, 0] / sparse[:, 0] - 1)[is_usable] / saved_samples[is_usable]).tolist()
    if overheads_pct:
        workload = condition_data.plan.sensor.workload
        yield make_metric("probe.stamp_cost", "%", estimate_mean(overheads_pct), workload=workload)


def _count_per_launch(trial: Trial, step: int) -> tuple[float, float]:
    """Return the cycles and the cycle samples per launch in `step`."""
    cycles, launches = trial.cycle_samples.cycles[trial.cycle_samples.step == step], trial.info.events[step].launches
    return float(cycles[-1] - cycles[0]) / launches, (len(cycles) - 1) / launches


def _analyse_polling_overhead(condition_data: ConditionData) -> Iterator[Metric]:
    launch_periods_ns: dict[tuple[int, bool], float] = {}  # by pair of trials, and whether NVML was polled
    for trial in condition_data.list_trials(_POLLING_OVERHEAD_CASE):
        step = trial.find_step("launches")
        period_ns = np.diff(trial.get_span_ns(step))[0] / trial.info.events[step].launches
        launch_periods_ns[trial.info.trial_id.number // 2, trial.info.schedule.poll] = period_ns
    overheads_pct = [
        100 * (polled_ns / unpolled_ns - 1)
        for (pair_index, is_polled), polled_ns in launch_periods_ns.items()
        if is_polled and (unpolled_ns := launch_periods_ns.get((pair_index, False)))
    ]
    if overheads_pct:
        yield make_metric(
            "nvml.polling_cost", "%", estimate_mean(overheads_pct), sensor="nvml", workload=LIGHT_WORKLOAD
        )


EXPERIMENT = Experiment("sensor", _list_cases, _analyse)
