"""The clock of a load by idle gap and duration: as one burst (the grid), and as sustained traffic."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from itertools import count, product, starmap
from typing import Any

import numpy as np

from ramp_study.analysis.edges import Edge, estimate_ramp, measure_fall_from_peak, measure_rise_to, remove_glitches
from ramp_study.analysis.statistics import as_upper_bound, clip_at_zero, estimate_clock, estimate_mean, estimate_time
from ramp_study.analysis.trace import Trace, are_distinct_levels, get_min_amplitude_mhz, get_tolerance_mhz
from ramp_study.core.metric import Estimate, Metric, make_metric
from ramp_study.core.plan import PAST_HOLD, Gap, Plan, TrafficPattern
from ramp_study.core.schedule import Idle, Schedule, Step, Traffic, Work
from ramp_study.core.trial import Trial
from ramp_study.core.units import NS_PER_S, format_duration
from ramp_study.core.workloads import LIGHT_WORKLOAD, Workload, get_workload_spec
from ramp_study.experiments.base import (
    SETTLED_TAIL_S,
    Case,
    ConditionData,
    Experiment,
    Random,
    Stage,
    format_case_name,
    format_duration_id,
    format_pattern_id,
    format_trial_subset,
)
from ramp_study.experiments.calibration import PHASE_JITTER_S
from ramp_study.experiments.idle_ramps import (
    PROBE_DISTURBANCE_NOTE,
    describe_flat_clock,
    do_probes_hold_clock,
    has_idle_probes,
    make_fall_step,
)
from ramp_study.experiments.traces import (
    can_resolve_duration,
    find_busy_intervals,
    get_nvml_trace,
    get_step_clock,
    get_true_clock,
)

_BURST_CASES, TRAFFIC_CASES = "idle-burst", "idle-traffic"
_MIN_TRAFFIC_PERIODS = 6
# PAST_HOLD is rounded up to this series, so that runs of one GPU, whose calibrations differ a little, agree on it.
_ROUND_GAP_DIGITS, _PAST_HOLD_FACTOR = (1, 1.5, 2.5, 4, 6), 1.15
_FLAT_PAST_HOLD_S = 2.5  # where the clock never fell: the value of an H100 under no-boost
_MIN_REUSED_GAP_S = 10 * PHASE_JITTER_S
_REFERENCE_LOAD_S = 1.0  # long enough for the power cap to settle
_FINAL_CLOCK_S = 0.001


@dataclass(frozen=True)
class Cell:
    """One workload, gap and duration of the grid."""

    workload: Workload
    gap: Gap
    busy_s: float

    @property
    def case_name(self) -> str:
        return f"{_format_gap_case(self.workload, self.gap)}-busy{format_duration_id(self.busy_s)}"


def _format_gap_case(workload: Workload, gap: Gap) -> str:
    return format_case_name(_BURST_CASES, workload, gap if gap == PAST_HOLD else f"gap{format_duration_id(gap)}")


def _format_traffic_case(workload: Workload, pattern: TrafficPattern) -> str:
    return format_case_name(TRAFFIC_CASES, workload, format_pattern_id(pattern))


def resolve_gap_s(condition_data: ConditionData, gap: Gap) -> float:
    """Return `gap` in seconds. PAST_HOLD is the first round value beyond the hold time that the plan lacks."""
    if gap != PAST_HOLD:
        return gap
    calibration = condition_data.calibration
    min_gap_s = _FLAT_PAST_HOLD_S
    if calibration.sm_falls:  # the hold time varies with the governor's phase, and was calibrated at only one
        min_gap_s = max(_PAST_HOLD_FACTOR * calibration.hold_s, calibration.hold_s + PHASE_JITTER_S)
    round_gaps_s = (round(digits * 10.0**exponent, 9) for exponent in count(-1) for digits in _ROUND_GAP_DIGITS)
    return next(gap_s for gap_s in round_gaps_s if gap_s >= min_gap_s and gap_s not in condition_data.plan.idle.gaps_s)


def _list_cases(plan: Plan) -> Iterator[Case]:
    idle, repeats = plan.idle, plan.idle.get_cell_repeats()
    for cell in starmap(Cell, product(idle.workloads, idle.gaps_s, idle.durations_s)) if repeats else ():
        gap_s = _FLAT_PAST_HOLD_S if cell.gap == PAST_HOLD else cell.gap
        generate, fixed_s = partial(generate_cell_schedules, cell, repeats), repeats * (gap_s + cell.busy_s)
        # The other cases of this stage also end with a fall, which can begin a cell's gap.
        yield Case(cell.case_name, generate, Stage.FROM_IDLE, fixed_s=fixed_s, cool_down_count=0.75 * repeats)
    for workload, pattern in product(idle.get_traffic_workloads(), idle.traffic) if idle.repeats else ():
        fixed_s = idle.repeats * max(idle.sustain_s or 1, _MIN_TRAFFIC_PERIODS * (pattern.busy_s + pattern.gap_s))
        generate = partial(_generate_traffic_schedules, workload, pattern)
        yield Case(_format_traffic_case(workload, pattern), generate, fixed_s=fixed_s, cool_down_count=idle.repeats)


def list_shared_burst_cases(plan: Plan) -> Iterator[Case]:
    """Yield the grid's cases as release 0.2 stored them: one burst a gap, whose windows stand for the durations."""
    for workload in plan.idle.workloads:
        for gap_s in plan.idle.fixed_gaps_s:
            generate = partial(_generate_shared_burst_schedules, workload, gap_s)
            yield Case(_format_gap_case(workload, gap_s), generate, fixed_s=plan.idle.repeats * (0.7 + gap_s))


def generate_cell_schedules(
    cell: Cell, repeats: int, condition_data: ConditionData, rng: Random, reuses_falls: bool = True
) -> Iterator[Schedule]:
    """Yield the trials of `cell`: raise the clock fully, idle for the gap, load, and observe the fall.

    With `reuses_falls`, a previous trial that has just fallen from the full clock serves as the start of the gap.
    """
    calibration, gap_s = condition_data.calibration, resolve_gap_s(condition_data, cell.gap)
    probe_s = 2 * condition_data.manifest.sensors.sample_interval_ns / NS_PER_S
    # The load's own first reading would be the mean over its first launch, and throttled.
    start_probe = Work(role="start", workload=LIGHT_WORKLOAD, duration_s=probe_s)
    burst = Work(role="burst", workload=cell.workload, duration_s=cell.busy_s)
    for _ in range(repeats):
        steps: list[Step] = []
        if get_workload_spec(cell.workload).may_throttle:
            reference = Work(role="reference", workload=cell.workload, duration_s=_REFERENCE_LOAD_S)
            steps += [calibration.make_warm_up(rng), reference]
        idle_s = _get_reusable_idle_s(condition_data, cell.workload) if reuses_falls else math.inf
        if gap_s >= max(idle_s, _MIN_REUSED_GAP_S):
            # The clock has settled, so the jitter changes only the phase at which the load starts.
            left_s = gap_s - idle_s + rng.uniform(0, PHASE_JITTER_S)
            steps.append(Idle(role="cold", duration_s=left_s, until=calibration.make_idle_rule(verify=True)))
        else:
            steps += [calibration.make_warm_up(rng), Idle(duration_s=gap_s)]
        steps += [start_probe, burst]
        if calibration.sm_falls:
            steps.append(make_fall_step(condition_data))
        yield Schedule(tuple(steps))


def _get_reusable_idle_s(condition_data: ConditionData, workload: Workload) -> float:
    """Return the length of the fall from the full to the idle clock that ended the run's last trial, or infinity.

    That trial must have run `workload`, because preparing a new workload launches it.
    """
    trial = condition_data.run.trials[-1]
    trial_id, steps, event = trial.info.trial_id, trial.info.schedule.steps, trial.info.events[-1]
    is_reusable = (
        (trial_id.condition, trial_id.segment_index)
        == (condition_data.condition, condition_data.manifest.segment_count - 1)
        and trial_id.case.startswith("idle-")
        and not trial.exclusion_reason
        and (steps[-1].role, event.outcome) == ("fall", "reached")
        and isinstance(steps[-2], Work)
        and steps[-2].workload == workload
        and not get_workload_spec(workload).may_throttle
        and not are_distinct_levels(get_true_clock(trial, len(steps) - 2).mhz[-1], condition_data.calibration.busy_mhz)
    )
    return (event.end_ns - event.begin_ns) / NS_PER_S if is_reusable else math.inf


def _generate_shared_burst_schedules(
    workload: Workload, gap_s: float, condition_data: ConditionData, rng: Random
) -> Iterator[Schedule]:
    burst = Work(role="burst", workload=workload, duration_s=max(condition_data.plan.idle.durations_s))
    for _ in range(condition_data.plan.idle.repeats):
        yield Schedule((condition_data.calibration.make_warm_up(rng), Idle(duration_s=gap_s), burst))


def _generate_traffic_schedules(
    workload: Workload, pattern: TrafficPattern, condition_data: ConditionData, rng: Random
) -> Iterator[Schedule]:
    calibration = condition_data.calibration
    sustain_s = condition_data.plan.idle.sustain_s or (calibration.settle_s + 0.5 if calibration.falls else 1.0)
    duration_s = max(sustain_s, (_MIN_TRAFFIC_PERIODS - 0.5) * (pattern.busy_s + pattern.gap_s))
    traffic = Traffic(
        role="traffic", workload=workload, busy_s=pattern.busy_s, gap_s=pattern.gap_s, duration_s=duration_s
    )
    for _ in range(condition_data.plan.idle.repeats):
        yield Schedule((calibration.make_warm_up(rng), traffic))


def list_longest_bursts(condition_data: ConditionData, workload: Workload) -> list[Trial]:
    """Return the grid's trials of `workload` that have the plan's longest duration."""
    max_busy_s = max(condition_data.plan.idle.durations_s, default=0)
    return [
        trial
        for trial in condition_data.list_trials(group=format_case_name(_BURST_CASES, workload))
        if isinstance(burst := trial.info.schedule.steps[trial.find_step("burst")], Work)
        and burst.duration_s == max_busy_s
    ]


def _analyse(condition_data: ConditionData) -> Iterator[Metric]:
    idle = condition_data.plan.idle
    gaps = sorted(idle.gaps_s, key=partial(resolve_gap_s, condition_data))
    for workload in dict.fromkeys((*idle.workloads, *idle.get_traffic_workloads())):
        for gap in gaps:
            shared_bursts = condition_data.list_trials(_format_gap_case(workload, gap))
            for cell in (Cell(workload, gap, busy_s) for busy_s in sorted(idle.durations_s)):
                yield from analyse_cell(
                    condition_data, cell, shared_bursts or condition_data.list_trials(cell.case_name)
                )
        for pattern in idle.traffic:
            yield from _analyse_traffic(condition_data, workload, pattern)


def analyse_cell(condition_data: ConditionData, cell: Cell, trials: Sequence[Trial]) -> Iterator[Metric]:
    """Yield the metrics of `cell`; none if one launch of its workload takes much longer than its duration."""
    traces = [get_step_clock(trial, trial.find_step("burst")) for trial in trials]
    if not traces or not all(can_resolve_duration(trace, cell.busy_s) for trace in traces):
        return
    gap_s = resolve_gap_s(condition_data, cell.gap)
    labels: dict[str, Any] = {"workload": cell.workload, "gap_s": gap_s, "busy_s": cell.busy_s}
    means_mhz = [trace.mean_mhz(0, cell.busy_s) for trace in traces]
    yield make_metric("burst.clock", "MHz", estimate_clock(means_mhz), **labels)
    if not trials[0].find_steps("start"):  # a shared burst of release 0.2
        return

    starts_mhz, finals_mhz, lost_times_s = [], [], []
    rises: list[Edge | None] = []
    for trial, full_trace in zip(trials, traces, strict=True):
        start_mhz = get_true_clock(trial, trial.find_step("start")).mean_mhz()
        # The last launch of a function can end well after the cell's duration.
        trace = full_trace.between(0, full_trace.t_s[full_trace.since_s < cell.busy_s][-1])
        target_mhz, end_s = _get_target_mhz(condition_data, trial), float(trace.t_s[-1])
        has_room = start_mhz < target_mhz - get_min_amplitude_mhz(target_mhz)
        starts_mhz.append(start_mhz)
        finals_mhz.append(trace.mean_mhz(end_s - min(_FINAL_CLOCK_S, end_s / 10), end_s))
        lost_times_s.append(_compute_lost_time_s(trace, target_mhz, cell))
        rises.append(measure_rise_to(trace, start_mhz, target_mhz, SETTLED_TAIL_S) if has_room else None)
    yield make_metric("burst.start_clock", "MHz", estimate_clock(starts_mhz), **labels)
    yield make_metric("burst.final_clock", "MHz", estimate_clock(finals_mhz), **labels)
    yield make_metric("burst.lost_time", "s", clip_at_zero(estimate_mean(lost_times_s)), **labels)
    notes = "the load started at the full clock", "the load ended before the clock had risen"
    yield from _make_ramp_metrics(("ramp_up.delay", "ramp_up.t90", "ramp_up.tau"), rises, *notes, **labels)
    yield from _analyse_cell_falls(condition_data, trials, labels)


def _get_target_mhz(condition_data: ConditionData, trial: Trial) -> float:
    """Return the clock at which the trial's workload runs once the ramp is over: the busy or the throttled level."""
    if not trial.find_steps("reference"):
        return condition_data.calibration.busy_mhz
    trace = get_step_clock(trial, trial.find_step("reference"))
    return float(np.median(trace.resample(trace.t_s[-1] / 2, trace.t_s[-1])))


def _compute_lost_time_s(trace: Trace, target_mhz: float, cell: Cell) -> float:
    """Return how much sooner clock-bound work would have done the burst's cycles at `target_mhz`."""
    is_low = trace.mhz < target_mhz - get_tolerance_mhz(target_mhz)
    if get_workload_spec(cell.workload).may_throttle:  # once it has reached the target, a low clock is throttling
        is_low = np.logical_and.accumulate(is_low)
    intervals_s = np.minimum(trace.t_s, cell.busy_s) - trace.since_s
    return float(np.sum(intervals_s * (1 - trace.mhz / target_mhz), where=is_low))


def _analyse_cell_falls(
    condition_data: ConditionData, trials: Sequence[Trial], labels: dict[str, Any]
) -> Iterator[Metric]:
    names, calibration = ("ramp_down.hold", "ramp_down.t90", "ramp_down.tau"), condition_data.calibration
    if not calibration.sm_falls:
        for name in names:
            note = describe_flat_clock(condition_data)
            yield make_metric(name, "s", Estimate(status="absent"), sensor="nvml", shape="flat", note=note, **labels)
        return
    uses_nvml = do_probes_hold_clock(condition_data)
    falls: list[Edge | None] = []
    for trial in trials:
        step = trial.find_step("fall")
        if uses_nvml and has_idle_probes(trial, step):
            continue
        load_end_ns, event = trial.get_span_ns(step - 1)[1], trial.info.events[step]
        if uses_nvml:
            trace = get_nvml_trace(trial, "sm_mhz", condition_data.refresh_s, load_end_ns, event.end_ns)
        else:
            trace = get_true_clock(trial, step, load_end_ns)
        load_mhz = float(remove_glitches(get_true_clock(trial, step - 1)).mhz[-1])
        edge = measure_fall_from_peak(trace, load_mhz, SETTLED_TAIL_S, event.outcome != "timeout")
        falls.append(edge if edge.shape != "flat" or are_distinct_levels(edge.from_mhz, calibration.idle_mhz) else None)
    notes = "the load did not raise the clock", "the clock had not fallen when the observation ended"
    if uses_nvml:
        labels = {**labels, "sensor": "nvml", "note": PROBE_DISTURBANCE_NOTE}
    if falls:
        yield from _make_ramp_metrics(names, falls, *notes, **labels)


def _make_ramp_metrics(
    names: Sequence[str], edges: Sequence[Edge | None], absent_note: str, bound_note: str, **labels: Any
) -> Iterator[Metric]:
    """Yield a cell's three ramp times. An edge is None where the clock was already at the ramp's end level."""
    present = [edge for edge in edges if edge]
    if present and all(edge.shape == "flat" for edge in present):  # the ramp exists, but had not begun
        shape, spans = None, [(edge.delay, edge.t90, edge.tau) for edge in present]
        estimates = [estimate_time(intervals) for intervals in zip(*spans, strict=True)]
    else:
        shape, *estimates = estimate_ramp(present)
    absent_count, bound_count = len(edges) - len(present), sum(math.isinf(edge.t90.high) for edge in present)
    notes = [
        text + format_trial_subset(trial_count, len(edges))
        for text, trial_count in ((absent_note, absent_count), (bound_note, bound_count))
        if trial_count
    ]
    note = "; ".join(filter(None, (*notes, labels.pop("note", None)))) or None
    for name, estimate in zip(names, estimates, strict=True):
        estimate = estimate if present else Estimate(status="absent", n=len(edges))
        # The part of a ramp that a short load saw does not give the shape of the whole.
        yield make_metric(name, "s", estimate, shape=None if bound_count else shape, note=note, **labels)


def _analyse_traffic(condition_data: ConditionData, workload: Workload, pattern: TrafficPattern) -> Iterator[Metric]:
    """Yield the clock in the last sixth of the traffic, as an upper bound if it was still falling."""
    sixths_mhz, duration_s = [], 0.0
    for trial in condition_data.list_trials(_format_traffic_case(workload, pattern)):
        step = trial.find_step("traffic")
        trace, (begin_s, end_s) = get_true_clock(trial, step), find_busy_intervals(trial, step)
        if np.median(end_s - begin_s) > 2 * pattern.busy_s + 1e-4 or len(begin_s) < _MIN_TRAFFIC_PERIODS:
            continue
        parts = np.array_split(np.arange(len(begin_s)), _MIN_TRAFFIC_PERIODS)
        sixths_mhz.append([trace.mean_mhz(begin_s[part[0]], end_s[part[-1]]) for part in parts])
        duration_s = end_s[-1] - begin_s[0]
    if not sixths_mhz:
        return
    *_, fourth_mhz, fifth_mhz, last_mhz = np.mean(sixths_mhz, axis=0)
    estimate, note = estimate_clock([sixths[-1] for sixths in sixths_mhz]), None
    if last_mhz < fifth_mhz - get_tolerance_mhz(fifth_mhz) and fifth_mhz <= fourth_mhz + get_tolerance_mhz(fourth_mhz):
        estimate, note = as_upper_bound(estimate), f"still falling after {format_duration(duration_s)}"
    labels = {"workload": workload, "gap_s": pattern.gap_s, "busy_s": pattern.busy_s}
    yield make_metric("traffic.clock", "MHz", estimate, note=note, **labels)


EXPERIMENT = Experiment("idle", _list_cases, _analyse, repeats_under_no_boost=True)
