"""The fall of the clock under heavy load, and its recovery afterwards."""

import math
from collections.abc import Iterator
from functools import partial

import numpy as np

from ramp_study.analysis.edges import Edge, RampObservation, estimate_ramp, measure_edge
from ramp_study.analysis.statistics import as_upper_bound, estimate_clock
from ramp_study.analysis.trace import Trace, are_distinct_levels
from ramp_study.core.metric import Metric, make_metric
from ramp_study.core.plan import Plan
from ramp_study.core.schedule import Idle, Schedule, Step, Work
from ramp_study.core.trial import Trial
from ramp_study.core.units import format_duration
from ramp_study.core.workloads import HEAVY_WORKLOAD, LIGHT_WORKLOAD, Workload
from ramp_study.experiments.base import (
    SETTLED_TAIL_S,
    Case,
    ConditionData,
    Experiment,
    Ramp,
    Random,
    format_case_name,
    observe_nvml_clock,
)
from ramp_study.experiments.traces import can_resolve_duration, get_step_clock, get_true_clock

CYCLE_CASES, _GAPS_CASE = "throttle-cycle", "throttle-gaps"
_RESET_S = 0.4  # of light load, after which the previous trial no longer affects the power controller
_CONTROLLER_PERIOD_S = 0.1  # starts are spread over this, or they would lock onto the power controller's timer
_RECOVERY_S = 0.3
_RELOAD_S = 0.3  # lowers the clock to its sustained level again between two gaps
_FIRST_CLOCK_S = 0.002
_BURST_S = 0.015  # a benchmark of about ten launches


def _list_cases(plan: Plan) -> Iterator[Case]:
    throttle = plan.throttle
    for workload, count in throttle.cycles.items():
        if count:
            generate = partial(_generate_cycle_schedules, workload, count)
            fixed_s = count * (_RESET_S + throttle.load_s + _RECOVERY_S)
            yield Case(format_case_name(CYCLE_CASES, workload), generate, fixed_s=fixed_s)
    if throttle.gaps_s and throttle.repeats:
        fixed_s = throttle.repeats * (_RESET_S + sum(gap_s + _RELOAD_S for gap_s in throttle.gaps_s))
        yield Case(_GAPS_CASE, _generate_gap_schedules, fixed_s=fixed_s)


def _generate_cycle_schedules(
    workload: Workload, count: int, condition_data: ConditionData, rng: Random
) -> Iterator[Schedule]:
    calibration = condition_data.calibration
    heavy = Work(role="heavy", workload=workload, duration_s=condition_data.plan.throttle.load_s)
    # Light load shows the recovery in full detail, and draws too little power to slow it.
    light = Work(role="recover", workload=LIGHT_WORKLOAD, duration_s=_RECOVERY_S, until=calibration.make_busy_rule())
    for _ in range(count):
        yield Schedule((calibration.make_warm_up(rng, _RESET_S + rng.uniform(0, _CONTROLLER_PERIOD_S)), heavy, light))


def _generate_gap_schedules(condition_data: ConditionData, rng: Random) -> Iterator[Schedule]:
    throttle = condition_data.plan.throttle
    reload = Work(workload=throttle.workload, duration_s=_RELOAD_S)
    for _ in range(throttle.repeats):
        steps: list[Step] = [condition_data.calibration.make_warm_up(rng)]
        for gap_s in rng.permutation(throttle.gaps_s):
            steps += [reload, Idle(role="gap", duration_s=float(gap_s))]
        yield Schedule((*steps, Work(workload=throttle.workload, duration_s=2 * _BURST_S)))


def _analyse(condition_data: ConditionData) -> Iterator[Metric | Ramp]:
    # The first workload gives the headline metrics.
    for workload in sorted(condition_data.plan.throttle.cycles, key=lambda workload: workload != HEAVY_WORKLOAD):
        if trials := condition_data.list_trials(format_case_name(CYCLE_CASES, workload)):
            yield from _analyse_cycles(condition_data, workload, trials)
    traces_by_gap: dict[float, list[Trace]] = {}
    for trial in condition_data.list_trials(_GAPS_CASE):
        for step in trial.find_steps("gap"):
            gap = trial.info.schedule.steps[step]
            assert isinstance(gap, Idle)
            traces_by_gap.setdefault(gap.duration_s, []).append(get_step_clock(trial, step + 1))
    for gap_s, traces in sorted(traces_by_gap.items()):
        if all(can_resolve_duration(trace, _BURST_S) for trace in traces):
            estimate = estimate_clock([trace.mean_mhz(0, _BURST_S) for trace in traces])
            workload = condition_data.plan.throttle.workload
            yield make_metric("recovery.clock", "MHz", estimate, workload=workload, gap_s=gap_s, busy_s=_BURST_S)


def _get_level_window_s(trace: Trace) -> float:
    """Return half of the load's length, or 90% if the second half has a dip, which could be taken for the level."""
    end_s = float(trace.t_s[-1])
    tail_mhz = trace.resample(end_s / 2, end_s)
    low_mhz, last_mhz = float(np.percentile(tail_mhz, 5)), float(np.median(tail_mhz[-10:]))
    has_dip = last_mhz > low_mhz and are_distinct_levels(low_mhz, last_mhz)
    return end_s * (0.9 if has_dip else 0.5)


def _analyse_cycles(condition_data: ConditionData, workload: Workload, trials: list[Trial]) -> Iterator[Metric | Ramp]:
    falls, recoveries, memory = [], [], []
    # The clock jumps as soon as the load changes. These edges start after that jump, and time the power cap.
    cap_onsets: list[Edge] = []
    cap_releases: list[Edge] = []
    for trial in trials:
        heavy, recover = trial.find_step("heavy"), trial.find_step("recover")
        begin_ns, end_ns = trial.get_span_ns(heavy)
        trace = get_step_clock(trial, heavy)
        tail_s = _get_level_window_s(trace)
        warm_mhz = trial.info.events[heavy - 1].level_mhz or condition_data.calibration.busy_mhz
        fall = measure_edge(trace, warm_mhz, tail_s)
        falls.append(RampObservation(trace, fall, trial.info.trial_id, begin_ns))
        cap_onsets.append(measure_edge(trace, float(np.median(trace.resample(0, _BURST_S))), tail_s))
        memory += observe_nvml_clock(trial, "memory", condition_data.refresh_s, (begin_ns, end_ns), True)

        trace = get_true_clock(trial, recover, end_ns)
        has_settled = trial.info.events[recover].outcome != "timeout"
        recovery = measure_edge(trace, fall.to_mhz, SETTLED_TAIL_S, has_settled)
        recoveries.append(RampObservation(trace, recovery, trial.info.trial_id, end_ns))
        first_mhz = trace.mean_mhz(0, trace.since_s[0] + _FIRST_CLOCK_S)
        cap_releases.append(measure_edge(trace, first_mhz, SETTLED_TAIL_S, has_settled))

    yield Ramp(name="throttle", workload=workload, observations=falls)
    yield Ramp(name="throttle", workload=workload, observations=memory, domain="memory", sensor="nvml")
    yield Ramp(name="recovery", workload=workload, observations=recoveries)
    make = partial(make_metric, workload=workload)
    resolves_burst = all(can_resolve_duration(fall.trace, _BURST_S) for fall in falls)
    if resolves_burst:
        yield make("throttle.burst_clock", "MHz", estimate_clock([edge.from_mhz for edge in cap_onsets]))
    is_still_falling = any(fall.edge.shape != "flat" and math.isinf(fall.edge.t90.high) for fall in falls)
    for name, values_mhz in (
        ("throttle.sustained_clock", [fall.edge.to_mhz for fall in falls]),
        ("throttle.lowest_clock", [np.percentile(fall.trace.resample(0, fall.trace.t_s[-1]), 1) for fall in falls]),
    ):
        estimate = estimate_clock(values_mhz)
        note = f"within {format_duration(condition_data.plan.throttle.load_s)} of load"
        if is_still_falling:
            estimate, note = as_upper_bound(estimate), f"still falling {note}"
        yield make(name, "MHz", estimate, note=note)
    yield make("recovery.first_clock", "MHz", estimate_clock([edge.from_mhz for edge in cap_releases]))
    if resolves_burst:
        yield make("throttle.onset", "s", estimate_ramp(cap_onsets).delay)
    yield make("recovery.onset", "s", estimate_ramp(cap_releases).delay)


EXPERIMENT = Experiment("throttle", _list_cases, _analyse)
