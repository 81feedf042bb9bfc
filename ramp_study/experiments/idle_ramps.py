"""The idle and busy clock levels, and the ramps between them: up from a settled idle clock, and down after load."""

from collections.abc import Iterator, Sequence
from functools import partial

from ramp_study.analysis.edges import RampObservation, make_flat_edge, measure_edge, remove_glitches
from ramp_study.analysis.periods import GovernorPeriod
from ramp_study.analysis.trace import are_distinct_levels, get_tolerance_mhz
from ramp_study.core.conditions import parse_condition
from ramp_study.core.metric import Metric
from ramp_study.core.plan import Plan
from ramp_study.core.schedule import AwaitPhase, Idle, Schedule, Step, Work
from ramp_study.core.trial import Trial
from ramp_study.core.units import NS_PER_S, format_duration, to_ns
from ramp_study.core.workloads import LIGHT_WORKLOAD, Workload, get_workload_spec
from ramp_study.experiments.base import (
    IDLE_RAMP_CASES,
    LIGHT_RAMP_CASE,
    SETTLED_TAIL_S,
    Case,
    ConditionData,
    Experiment,
    Ramp,
    Random,
    Stage,
    cache_until_next_trial,
    find_ramp_period,
    format_case_name,
    make_clock_metric,
    make_power_metric,
    observe_nvml_clock,
)
from ramp_study.experiments.calibration import CALIBRATION_CASE, get_power_window_s, make_calibration_schedule
from ramp_study.experiments.traces import (
    get_nvml_mean,
    get_nvml_trace,
    get_nvml_value,
    get_step_clock,
    get_true_clock,
    guess_refresh_s,
)

_MAX_FLAT_TRIALS = 2  # where the clock never falls there is no cold state to repeat
_FLAT_LOAD_S = 0.3
# While the governor period is unknown: the increment of a load, and the longest random delay before it.
_UNALIGNED_LOAD_S, _MAX_UNALIGNED_DELAY_S = 0.5, 1.0
PROBE_DISTURBANCE_NOTE = "idle probes kept this GPU's clock up, so only NVML observed the fall"


def _list_cases(plan: Plan) -> Iterator[Case]:
    calibration_s = 2 + min(plan.idle.observation_s, 4)
    yield Case(CALIBRATION_CASE, _generate_calibration_schedules, Stage.CALIBRATION, fixed_s=calibration_s)
    for workload, count in plan.idle.ramps.items():
        if count:
            name, generate = format_case_name(IDLE_RAMP_CASES, workload), partial(_generate_schedules, workload, count)
            yield Case(name, generate, Stage.FROM_IDLE, fixed_s=1, cool_down_count=count)


def _generate_calibration_schedules(condition_data: ConditionData, rng: Random) -> Iterator[Schedule]:
    yield make_calibration_schedule(condition_data.manifest, parse_condition(condition_data.condition))


def _generate_schedules(
    workload: Workload, count: int, condition_data: ConditionData, rng: Random
) -> Iterator[Schedule]:
    calibration = condition_data.calibration
    make_load = partial(Work, role="rise", workload=workload, until=calibration.make_busy_rule())
    if not calibration.falls:
        flat_schedule = Schedule((calibration.make_cool_down(), make_load(duration_s=_FLAT_LOAD_S)))
        yield from [flat_schedule] * min(count, _MAX_FLAT_TRIALS)
        return
    # The first trial starts at a random time and shows the governor period. The others are spread over its phase.
    for stratum in (0, *(1 + rng.permutation(count - 1))):
        wait: list[Step] = [Idle(duration_s=rng.uniform(0, _MAX_UNALIGNED_DELAY_S))]
        duration_s = extend_s = _UNALIGNED_LOAD_S
        segment_index = condition_data.manifest.segment_count - 1
        trials = condition_data.list_trials(format_case_name(IDLE_RAMP_CASES, workload))
        first_trial = next((trial for trial in trials if trial.info.trial_id.segment_index == segment_index), None)
        if first_trial and (period := find_ramp_period(condition_data, segment_index)):
            begin_s, end_s = (t_ns / NS_PER_S for t_ns in first_trial.get_span_ns(first_trial.find_step("rise")))
            phase = period.get_phase(begin_s) + (stratum / count)
            # The cool-down ends on an NVML update. If that period is the longer one, spread the starts over it too.
            max_delay_s = max(guess_refresh_s(condition_data.list_trials(CALIBRATION_CASE)) - period.period_s, 0)
            wait = [
                Idle(duration_s=rng.uniform(0, max_delay_s)),
                AwaitPhase(anchor_ns=to_ns(period.anchor_s + phase * period.period_s), period_s=period.period_s),
            ]
            # Extending by whole periods keeps the ends of the loads as evenly spread as their starts.
            duration_s, extend_s = (end_s - begin_s) % period.period_s + period.period_s, period.period_s
        load = make_load(duration_s=duration_s, extend_s=extend_s)
        yield Schedule((calibration.make_cool_down(), *wait, load, make_fall_step(condition_data)))


def make_fall_step(condition_data: ConditionData) -> Idle:
    """Return an idle step that lasts until the clock has fallen, with idle probes unless they keep it up."""
    until = condition_data.calibration.make_idle_rule()
    return Idle(role="fall", until=until, idle_probe=not do_probes_hold_clock(condition_data))


@cache_until_next_trial
def do_probes_hold_clock(condition_data: ConditionData) -> bool:
    """Return whether the clock stayed up clearly longer with idle probes than in the calibration trial."""
    calibration = condition_data.calibration
    near_idle_mhz = calibration.idle_mhz + 0.1 * (calibration.busy_mhz - calibration.idle_mhz)
    near_busy_mhz = calibration.busy_mhz - 2 * get_tolerance_mhz(calibration.busy_mhz)
    max_hold_s = 1.25 * calibration.hold_s + 1.5
    for trial in condition_data.list_trials(group="idle"):
        for step in filter(partial(has_idle_probes, trial), trial.find_steps("fall")):
            event = trial.info.events[step]
            if event.outcome != "reached" and (event.level_mhz or 0) > near_idle_mhz:
                return True
            if calibration.sm_falls and event.end_ns - event.begin_ns > to_ns(max_hold_s):
                trace = get_step_clock(trial, step)
                if trace.t_s[trace.mhz > near_busy_mhz].max(initial=0) > max_hold_s:
                    return True
    return False


def has_idle_probes(trial: Trial, step: int) -> bool:
    idle = trial.info.schedule.steps[step]
    return isinstance(idle, Idle) and idle.idle_probe


def describe_flat_clock(condition_data: ConditionData) -> str:
    return f"the clock was still up after {format_duration(condition_data.calibration.settle_s)} of idle"


def _analyse(condition_data: ConditionData) -> Iterator[Metric | Ramp]:
    yield from _analyse_levels(condition_data)
    period = find_ramp_period(condition_data)
    # The first workload gives the headline metrics.
    for workload in sorted(condition_data.plan.idle.ramps, key=lambda workload: workload != LIGHT_WORKLOAD):
        if trials := condition_data.list_trials(format_case_name(IDLE_RAMP_CASES, workload)):
            yield from _analyse_rises(condition_data, workload, trials, period)
            yield from _analyse_falls(condition_data, workload, trials, period)


def _analyse_levels(condition_data: ConditionData) -> Iterator[Metric]:
    calibration, manifest = condition_data.calibration, condition_data.manifest
    first_trial = condition_data.list_trials(CALIBRATION_CASE)[0]
    ramp_loads = [(trial, trial.find_step("rise")) for trial in condition_data.list_trials(LIGHT_RAMP_CASE)]
    loads = [(first_trial, first_trial.find_step("load")), *ramp_loads]
    # The GPU is known to be idle at the end of the calibration's observation, and just before each cold ramp.
    idle_step = first_trial.find_step("rest" if calibration.falls else "watch")
    idle_times = [(first_trial, first_trial.info.events[idle_step].end_ns)]
    if calibration.falls:
        idle_times += [(trial, trial.get_span_ns(step)[0]) for trial, step in ramp_loads]

    busy_mhz = [trial.info.events[step].level_mhz for trial, step in loads]
    yield from make_clock_metric("clock.busy", busy_mhz, workload=LIGHT_WORKLOAD, sensor="device")
    yield from make_clock_metric("clock.idle", [get_nvml_value(trial, "sm_mhz", t_ns) for trial, t_ns in idle_times])
    yield from make_clock_metric("clock.busy", [calibration.busy_memory_mhz], workload=LIGHT_WORKLOAD, domain="memory")
    yield from make_clock_metric("clock.idle", [calibration.idle_memory_mhz], domain="memory")
    idle_times = idle_times if manifest.sensors.power_is_instant else idle_times[:1]
    yield from make_power_metric("power.idle", [get_nvml_value(trial, "power_mw", t_ns) for trial, t_ns in idle_times])

    held_mw, delay_s = [], get_power_window_s(manifest) + (0 if calibration.falls else condition_data.refresh_s)
    for trial, step in loads if calibration.falls else loads[:1]:
        load_end_ns = trial.get_span_ns(step)[1]
        begin_ns, end_ns = load_end_ns + to_ns(delay_s), load_end_ns + to_ns(0.75 * calibration.hold_s)
        held_mw.append(get_nvml_mean(trial, "power_mw", begin_ns, end_ns))
    yield from make_power_metric("power.held", held_mw)


def _analyse_rises(
    condition_data: ConditionData, workload: Workload, trials: list[Trial], period: GovernorPeriod | None
) -> Iterator[Ramp]:
    calibration = condition_data.calibration
    sm, memory = [], []
    for trial in trials:
        step = trial.find_step("rise")
        begin_ns, end_ns = trial.get_span_ns(step)
        trace = get_step_clock(trial, step)
        from_mhz = get_nvml_value(trial, "sm_mhz", begin_ns) or calibration.idle_mhz
        if trial.info.events[step].outcome == "timeout":
            edge = measure_edge(trace, from_mhz, float(trace.t_s[-1]) / 2)
        else:
            edge = measure_edge(trace, from_mhz, SETTLED_TAIL_S, True)
        # A fall under heavy load belongs to the throttle experiment.
        if edge.to_mhz < from_mhz:
            edge = make_flat_edge(from_mhz, float(trace.t_s[-1]))
        sm.append(RampObservation(trace, edge, trial.info.trial_id, begin_ns))
        memory += observe_nvml_clock(trial, "memory", condition_data.refresh_s, (begin_ns, end_ns), True)
    note = None if calibration.falls else describe_flat_clock(condition_data)
    yield Ramp(name="ramp_up", workload=workload, note=note, observations=sm, phases=_list_phases(sm, period))
    yield Ramp(name="ramp_up", workload=workload, note=note, observations=memory, domain="memory", sensor="nvml")


def _analyse_falls(
    condition_data: ConditionData, workload: Workload, trials: list[Trial], period: GovernorPeriod | None
) -> Iterator[Ramp]:
    falls = [(trial, step) for trial in trials for step in trial.find_steps("fall")]
    if probes_hold_clock := do_probes_hold_clock(condition_data):
        falls = [(trial, step) for trial, step in falls if not has_idle_probes(trial, step)]
    uses_probes = bool(falls) and not probes_hold_clock
    if not falls and workload == LIGHT_WORKLOAD:
        falls = [(trial, trial.find_step("watch")) for trial in condition_data.list_trials(CALIBRATION_CASE)]

    sm, memory = [], []
    for trial, step in falls:
        load_end_ns, event = trial.get_span_ns(step - 1)[1], trial.info.events[step]
        span_ns, has_settled = (load_end_ns, event.end_ns), event.outcome != "timeout"
        from_mhz = _get_fall_start_mhz(condition_data, workload, trial, step)
        if uses_probes and from_mhz:
            trace = get_true_clock(trial, step, load_end_ns)
            edge = measure_edge(trace, from_mhz, SETTLED_TAIL_S, has_settled)
            sm.append(RampObservation(trace, edge, trial.info.trial_id, load_end_ns))
        else:
            sm += observe_nvml_clock(trial, "sm", condition_data.refresh_s, span_ns, has_settled, from_mhz)
        memory += observe_nvml_clock(trial, "memory", condition_data.refresh_s, span_ns, has_settled)
    make_ramp = partial(Ramp, name="ramp_down", first_movement="hold", workload=workload)
    yield make_ramp(
        observations=sm,
        sensor="device" if uses_probes else "nvml",
        phases=_list_phases(sm, period),
        note=PROBE_DISTURBANCE_NOTE if probes_hold_clock else None,
    )
    yield make_ramp(observations=memory, domain="memory", sensor="nvml")


def _get_fall_start_mhz(condition_data: ConditionData, workload: Workload, trial: Trial, step: int) -> float | None:
    """Return the level from which the clock falls in `step`. A throttled clock first recovers to the busy level."""
    spec, busy_mhz = get_workload_spec(workload), condition_data.calibration.busy_mhz
    load_mhz = trial.info.events[step - 1].level_mhz
    if not spec.may_throttle:
        return load_mhz
    if spec.is_user_function:
        # A function that leaves the GPU idle between its kernels may never have raised the clock that far.
        nvml_mhz = get_nvml_trace(trial, "sm_mhz", condition_data.refresh_s, *trial.get_span_ns(step)).mhz
        peak_mhz = max(nvml_mhz.max(initial=0), remove_glitches(get_true_clock(trial, step)).mhz.max(initial=0))
        if are_distinct_levels(peak_mhz, busy_mhz):
            return load_mhz
    return busy_mhz


def _list_phases(observations: Sequence[RampObservation], period: GovernorPeriod | None) -> list[float] | None:
    """Return the phase of each trigger in the governor period, or None unless all share one time axis."""
    segment_indices = {observation.trial_id.segment_index for observation in observations if observation.trial_id}
    if not period or len(segment_indices) != 1:
        return None
    return [period.get_phase(observation.origin_ns / NS_PER_S) for observation in observations]


EXPERIMENT = Experiment("idle", _list_cases, _analyse, repeats_under_no_boost=True)
