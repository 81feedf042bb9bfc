"""The start-up time of a process and its CUDA context, and the clock ramps that the context causes."""

from collections.abc import Iterator
from functools import partial

import msgspec

from ramp_study.analysis.statistics import clip_at_zero, estimate_mean
from ramp_study.core.conditions import parse_condition
from ramp_study.core.metric import Metric, make_metric
from ramp_study.core.plan import Plan
from ramp_study.core.schedule import CloseContext, Idle, InitDriver, OpenContext, Schedule, StartProcess, Step, Work
from ramp_study.core.trial import Trial
from ramp_study.core.units import NS_PER_S
from ramp_study.core.workloads import LIGHT_WORKLOAD
from ramp_study.experiments.base import (
    Case,
    ConditionData,
    Experiment,
    Ramp,
    Random,
    Stage,
    make_clock_metric,
    make_power_metric,
    observe_nvml_clock,
)
from ramp_study.experiments.calibration import get_power_window_s, make_settling_idle
from ramp_study.experiments.traces import get_nvml_value, guess_refresh_s

_CASE = "context-cycle"
_BOOST_TIMER_S = 1.0  # context lifetimes are spread over this, or their ends would lock onto the driver's timer
_DRIVER_RELEASE_S = 3.0
_FIRST_KERNEL_S = 20e-6


def _list_cases(plan: Plan) -> Iterator[Case]:
    if plan.context.cycles:
        yield Case(_CASE, _generate_schedules, Stage.WITHOUT_CONTEXT, fixed_s=3 + 3.6 * plan.context.cycles)


def _generate_schedules(condition_data: ConditionData, rng: Random) -> Iterator[Schedule]:
    manifest, cycle_count = condition_data.manifest, condition_data.plan.context.cycles
    first_fall = make_settling_idle(manifest, parse_condition(condition_data.condition), has_context=False)
    yield Schedule((CloseContext(), first_fall, Idle(role="rest", duration_s=get_power_window_s(manifest))))
    if not (idle_trials := [trial for trial in condition_data.list_trials(_CASE) if trial.find_steps("rest")]):
        return
    assert first_fall.until
    idle_mhz = get_nvml_value(idle_trials[0], "sm_mhz", idle_trials[0].info.events[-1].end_ns)
    idle_rule = msgspec.structs.replace(first_fall.until, sm_mhz=idle_mhz)
    verified_idle = Idle(until=msgspec.structs.replace(idle_rule, verify=True))
    min_lifetime_s, offset = 1.5 * guess_refresh_s(condition_data.list_trials()), rng.uniform()
    for stratum in rng.permutation(cycle_count):
        lifetime = Idle(duration_s=min_lifetime_s + _BOOST_TIMER_S * (stratum + offset) / cycle_count)
        teardown = (CloseContext(role="destroy"), Idle(role="fall", until=idle_rule))
        yield Schedule((CloseContext(), verified_idle, *_make_startup_steps(0), lifetime, *teardown))
    if _should_release_driver(condition_data):
        # The sampler would keep the driver loaded, so these trials do not poll NVML.
        cold_start = Schedule((CloseContext(), *_make_startup_steps(_DRIVER_RELEASE_S), CloseContext()), poll=False)
        yield from [cold_start] * cycle_count


def _make_startup_steps(release_driver_s: float) -> tuple[Step, ...]:
    return (
        StartProcess(role="process", release_driver_s=release_driver_s),
        InitDriver(role="driver"),
        OpenContext(role="create"),
        Work(role="first", workload=LIGHT_WORKLOAD, duration_s=_FIRST_KERNEL_S),
        # The first launch also loads the module, so it is too slow to align the device and host timers.
        Work(workload=LIGHT_WORKLOAD, duration_s=_FIRST_KERNEL_S),
    )


def _should_release_driver(condition_data: ConditionData) -> bool:
    """Return whether persistence is off, no desktop keeps the driver loaded, and releasing it is safe."""
    gpu_info, requested = condition_data.manifest.gpu_info, parse_condition(condition_data.condition).persistence
    is_off = (gpu_info.persistence if requested is None else requested) is False
    return is_off and not gpu_info.display_clients and not gpu_info.release_hazard


def _describe_driver_release(condition_data: ConditionData) -> str:
    if condition_data.manifest.sensors.can_verify_cold_driver or condition_data.manifest.source == "simulated":
        return "after every client had released the driver"
    return "after this run released the driver; unverified whether another client kept it loaded"


def _make_duration_metric(
    name: str, trials: list[Trial], first_role: str, last_role: str, note: str | None = None
) -> Iterator[Metric]:
    """Yield the host time from the start of the step `first_role` to the end of the step `last_role`."""
    durations_s = []
    for trial in trials:
        first, last = (trial.info.events[trial.find_step(role)] for role in (first_role, last_role))
        durations_s.append((last.end_ns - first.begin_ns) / NS_PER_S)
    if durations_s:
        yield make_metric(name, "s", clip_at_zero(estimate_mean(durations_s)), sensor=None, note=note)


def _analyse(condition_data: ConditionData) -> Iterator[Metric | Ramp]:
    trials = condition_data.list_trials(_CASE)
    cycles = [trial for trial in trials if trial.find_steps("fall")]
    starts, note = cycles, None
    if _should_release_driver(condition_data):
        starts = [trial for trial in trials if trial.info.schedule.releases_driver]
        note = _describe_driver_release(condition_data)
    yield from _make_duration_metric("process.start", starts, "process", "first", note)
    yield from _make_duration_metric("driver.init", starts, "driver", "driver", note)
    yield from _make_duration_metric("context.create", starts, "create", "create", note)
    yield from _make_duration_metric("context.destroy", cycles, "destroy", "destroy")

    for domain in ("sm", "memory"):
        observe = partial(observe_nvml_clock, domain=domain, refresh_s=condition_data.refresh_s)
        rises, falls = [], []
        for trial in cycles:
            create, destroy, fall = (trial.info.events[trial.find_step(role)] for role in ("create", "destroy", "fall"))
            rises += observe(trial, span_ns=(create.begin_ns, destroy.begin_ns), has_settled=True)
            falls += observe(trial, span_ns=(destroy.end_ns, fall.end_ns), has_settled=fall.outcome != "timeout")
        yield Ramp(name="context_up", domain=domain, sensor="nvml", observations=rises)
        yield Ramp(name="context", first_movement="hold", domain=domain, sensor="nvml", observations=falls)

    # The first trial ends at the idle clock, and each cycle is verified to start there.
    idle_times = [(trial, trial.info.events[-1].end_ns) for trial in trials if trial.find_steps("rest")]
    if condition_data.manifest.sensors.power_is_instant:
        idle_times += [(trial, trial.info.events[trial.find_step("process")].end_ns) for trial in cycles]
    clocks_mhz, powers_mw = (
        [get_nvml_value(trial, field, t_ns) for trial, t_ns in idle_times] for field in ("sm_mhz", "power_mw")
    )
    yield from make_clock_metric("clock.no_context", clocks_mhz)
    yield from make_power_metric("power.no_context", powers_mw)


EXPERIMENT = Experiment("context", _list_cases, _analyse)
