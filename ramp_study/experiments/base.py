"""What an experiment is, and the data that it works on. `__all__` is the API of docs/extending.md."""

import re
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from enum import IntEnum
from functools import cached_property, wraps
from typing import Any, cast

import msgspec
import numpy as np

from ramp_study.analysis.edges import RampObservation, estimate_ramp, measure_edge
from ramp_study.analysis.periods import MAX_REFRESH_S, GovernorPeriod, find_clock_changes, find_governor_period
from ramp_study.analysis.statistics import estimate_clock, estimate_mean
from ramp_study.analysis.trace import get_tolerance_mhz
from ramp_study.core.manifest import Manifest, Run
from ramp_study.core.metric import Domain, Estimate, Margin, Metric, MetricSpec, Sensor, declare_ramp, make_metric
from ramp_study.core.plan import Plan, TrafficPattern
from ramp_study.core.schedule import Idle, Schedule, Traffic, Work
from ramp_study.core.trial import Trial
from ramp_study.core.units import format_duration
from ramp_study.core.workloads import LIGHT_WORKLOAD, Workload
from ramp_study.experiments.calibration import CALIBRATION_CASE, Calibration
from ramp_study.experiments.traces import (
    UNKNOWN_REFRESH,
    get_nvml_trace,
    get_nvml_value,
    get_step_clock,
    get_true_clock,
)

__all__ = [
    "Case",
    "ConditionData",
    "Experiment",
    "Idle",
    "Margin",
    "Metric",
    "MetricSpec",
    "Plan",
    "Ramp",
    "Schedule",
    "Traffic",
    "Work",
    "declare_ramp",
    "estimate_clock",
    "estimate_mean",
    "get_step_clock",
    "make_metric",
    "observe_true_clock",
]

# A wait ends soon after the clock arrives, so only its last readings show the final level.
SETTLED_TAIL_S = 0.02
IDLE_RAMP_CASES = "idle-ramp"
LIGHT_RAMP_CASE = f"{IDLE_RAMP_CASES}-{LIGHT_WORKLOAD}"

Random = np.random.Generator


@dataclass(frozen=True)
class ConditionData:
    """One condition of a run. It is a live view: during a run it has each trial as soon as that is stored."""

    run: Run
    condition: str
    refresh: Estimate = UNKNOWN_REFRESH  # NVML's update period, from the trials of every condition
    # By function and arguments: the run's trial count when it was called, and its result.
    _cache: dict[object, tuple[int, object]] = field(default_factory=dict, init=False, repr=False, compare=False)

    @cached_property
    def calibration(self) -> Calibration:
        """The clock levels and waits from this condition's calibration trial, which precedes every other case."""
        return Calibration.from_trial(self.list_trials(CALIBRATION_CASE)[0])

    @property
    def refresh_s(self) -> float:
        return self.refresh.value or MAX_REFRESH_S

    @property
    def manifest(self) -> Manifest:
        return self.run.manifest

    @property
    def plan(self) -> Plan:
        return self.run.manifest.plan

    def list_trials(self, case: str | None = None, *, group: str | None = None) -> list[Trial]:
        """Return the valid trials: of `case`, of the cases whose names start with `group` and a hyphen, or all."""
        if self.manifest.get_unsupported_reason(self.condition):
            return []
        return [
            trial
            for trial in self.run.trials
            if (trial_id := trial.info.trial_id).condition == self.condition
            and (case is None or trial_id.case == case)
            and (group is None or trial_id.case.startswith(f"{group}-"))
            and not trial.exclusion_reason
        ]


def cache_until_next_trial[Function: Callable[..., Any]](function: Function) -> Function:
    """Cache `function(condition_data, *arguments)` in `condition_data` until its run gains a trial."""

    @wraps(function)
    def call_cached(condition_data: ConditionData, *arguments: object) -> object:
        key, trial_count = (function, arguments), len(condition_data.run.trials)
        if key not in condition_data._cache or condition_data._cache[key][0] != trial_count:
            condition_data._cache[key] = trial_count, function(condition_data, *arguments)
        return condition_data._cache[key][1]

    return cast(Function, call_cached)


@dataclass(frozen=True, kw_only=True)
class Ramp:
    """The observations of one ramp. Its metrics are `name` with `.delay` or `.hold`, `.t90` and `.tau`."""

    name: str
    first_movement: str = "delay"  # or "hold"
    workload: str | None = None
    domain: Domain = "sm"
    sensor: Sensor = "device"
    observations: Sequence[RampObservation]
    phases: Sequence[float] | None = None  # of each trigger in the governor period
    note: str | None = None

    def iterate_metrics(self) -> Iterator[Metric]:
        if not self.observations:
            return
        shape, *estimates = estimate_ramp([observation.edge for observation in self.observations], self.phases)
        labels = {"workload": self.workload, "domain": self.domain, "sensor": self.sensor, "shape": shape}
        note = self.note or self._describe_flat_observations()
        for part, estimate in zip((self.first_movement, "t90", "tau"), estimates, strict=True):
            yield make_metric(f"{self.name}.{part}", "s", estimate, **labels, note=note)

    def _describe_flat_observations(self) -> str | None:
        flat_s = [
            float(observation.trace.t_s[-1]) for observation in self.observations if observation.edge.shape == "flat"
        ]
        if not flat_s:
            return None
        return (
            f"no change within {format_duration(max(flat_s))}{format_trial_subset(len(flat_s), len(self.observations))}"
        )


class Stage(IntEnum):
    """The order of a condition's cases, which are shuffled within a stage. It saves waits for the same state."""

    CALIBRATION = 0
    FROM_IDLE = 1
    ANY = 2
    WITHOUT_CONTEXT = 3


@dataclass(frozen=True)
class Case:
    """A series of trials, which is one pytest test under each condition.

    Attributes:
        name: The experiment's name, optionally followed by a hyphen and more.
        generate_schedules: Yields one schedule a trial. Each is requested after the previous trial is stored.
        prerequisites: The cases whose trials it reads, besides the calibration.
        fixed_s: Its duration on any GPU, for the estimate of the time left.
        cool_down_count: How often it waits for the clock to fall, for the same estimate.
    """

    name: str
    generate_schedules: Callable[[ConditionData, Random], Iterable[Schedule]]
    stage: Stage = Stage.ANY
    prerequisites: tuple[str, ...] = ()
    fixed_s: float = 0.0
    cool_down_count: float = 0.0


class _EmptySection(msgspec.Struct):
    pass


@dataclass(frozen=True)
class Experiment:
    """What to run on the GPU, and the metrics that its trials give.

    Attributes:
        name: The name of its plan section.
        list_cases: Returns its cases for a plan.
        analyse: Returns the metrics and ramps of one condition. Any case may lack trials.
        section_type: The type of a user experiment's plan section.
        metric_specs: The specs of a user experiment's metrics.
        repeats_under_no_boost: Whether a run that has a condition with and without no-boost measures it under both.
    """

    name: str
    list_cases: Callable[[Plan], Iterable[Case]]
    analyse: Callable[[ConditionData], Iterable[Metric | Ramp]]
    section_type: type[msgspec.Struct] = _EmptySection
    metric_specs: Sequence[MetricSpec] = ()
    repeats_under_no_boost: bool = False


def observe_true_clock(trial: Trial, step: int, from_mhz: float | None = None) -> RampObservation:
    """Return the ramp of the true clock in the step at index `step`, from `from_mhz` or else its first reading."""
    trace, outcome = get_step_clock(trial, step), trial.info.events[step].outcome
    has_settled = None if outcome is None else outcome != "timeout"
    edge = measure_edge(trace, from_mhz or float(trace.mhz[0]), SETTLED_TAIL_S, has_settled)
    return RampObservation(trace, edge, trial.info.trial_id, trial.get_span_ns(step)[0])


def observe_nvml_clock(
    trial: Trial,
    domain: Domain,
    refresh_s: float,
    span_ns: tuple[int, int],
    has_settled: bool | None,
    from_mhz: float | None = None,
) -> list[RampObservation]:
    """Return the ramp that NVML reported within `span_ns`, or an empty list if it does not report that clock."""
    trace = get_nvml_trace(trial, f"{domain}_mhz", refresh_s, *span_ns)
    from_mhz = from_mhz or get_nvml_value(trial, f"{domain}_mhz", span_ns[0])
    if from_mhz is None or not len(trace):
        return []
    # NVML's first readings may predate `from_mhz`, the level at which the trial is known to start.
    at_start_level = np.flatnonzero(
        (trace.since_s <= 0.1 * refresh_s) & (abs(trace.mhz - from_mhz) < get_tolerance_mhz(from_mhz))
    )
    if len(at_start_level):
        trace.mhz[: at_start_level[0]] = from_mhz
    edge = measure_edge(trace, from_mhz, SETTLED_TAIL_S, has_settled)
    return [RampObservation(trace, edge, trial.info.trial_id, span_ns[0])]


def find_trial_period(trials: Sequence[Trial], segment_index: int | None = None) -> GovernorPeriod | None:
    """Return the governor period in the trials of one time axis: that of `segment_index`, or else the last."""
    if segment_index is None:
        segment_index = max((trial.info.trial_id.segment_index for trial in trials), default=0)
    segment_trials = [trial for trial in trials if trial.info.trial_id.segment_index == segment_index]
    return find_governor_period([find_clock_changes(get_true_clock(trial)) for trial in segment_trials])


@cache_until_next_trial
def find_ramp_period(condition_data: ConditionData, segment_index: int | None = None) -> GovernorPeriod | None:
    """Return the governor period in the idle ramps. Light load is preferred: heavy load also moves the clock."""
    light_period = find_trial_period(condition_data.list_trials(LIGHT_RAMP_CASE), segment_index)
    return light_period or find_trial_period(condition_data.list_trials(group=IDLE_RAMP_CASES), segment_index)


def make_clock_metric(name: str, readings_mhz: Iterable[float | None], **labels: str) -> Iterator[Metric]:
    """Yield the metric `name`, unless every reading is None."""
    if known_mhz := [mhz for mhz in readings_mhz if mhz is not None]:
        yield make_metric(name, "MHz", estimate_clock(known_mhz), **{"sensor": "nvml", **labels})


def make_power_metric(name: str, readings_mw: Iterable[float | None]) -> Iterator[Metric]:
    """Yield the metric `name` in watts, unless every reading is None."""
    if known_w := [mw / 1000 for mw in readings_mw if mw is not None]:
        yield make_metric(name, "W", estimate_mean(known_w), sensor="nvml")


def format_trial_subset(count: int, total_count: int) -> str:
    """Return " in 2 of 3 trials", or nothing if `count` is all of them."""
    return f" in {count} of {total_count} trials" if count < total_count else ""


def format_workload_id(workload: Workload) -> str:
    """Return `workload` in a form that pytest's -k accepts, without the hyphen that separates a case name's parts."""
    return re.sub(r"[^\w.:]", "_", workload, flags=re.ASCII)


def format_case_name(group: str, workload: Workload, *parts: str) -> str:
    return "-".join((group, format_workload_id(workload), *parts))


def format_duration_id(seconds: float) -> str:
    """Return `seconds` in a form that pytest's -k accepts, and that differs between different durations."""
    scale, unit = (1, "s") if seconds >= 1 else (1e3, "ms") if seconds >= 1e-3 else (1e6, "us")
    return f"{seconds * scale:.10g}{unit}"


def format_pattern_id(pattern: TrafficPattern) -> str:
    return f"busy{format_duration_id(pattern.busy_s)}-gap{format_duration_id(pattern.gap_s)}"
