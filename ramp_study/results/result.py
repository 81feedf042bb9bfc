"""`GpuResult`: all that one run or log shows about one GPU."""

import math
import zlib
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal, NamedTuple

import msgspec

from ramp_study.analysis.edges import RampObservation
from ramp_study.core.conditions import BOOST_VARIABLE, DEFAULT, SkipReason, parse_condition
from ramp_study.core.errors import InputError
from ramp_study.core.gpu_info import GpuInfo, drop_unknown_facts, list_gpu_facts
from ramp_study.core.manifest import Run, SensorInfo
from ramp_study.core.metric import Domain, Metric, Sensor, Shape
from ramp_study.core.plan import Plan
from ramp_study.core.text import list_distinct
from ramp_study.experiments.calibration import Calibration
from ramp_study.experiments.governor import GovernorModel
from ramp_study.results.traces import RunTraces, TraceSegment

if TYPE_CHECKING:
    import pyarrow as pa

    from ramp_study.results.log_analysis import LogDetails

Source = Literal["hardware", "simulated", "log"]
ConditionState = Literal["in force", "no effect", "not measured"] | SkipReason


class Settings(msgspec.Struct, frozen=True, kw_only=True):
    """A GPU's settings as found, before any condition. Results that differ in them are never pooled."""

    persistence: bool | None = None
    app_clock_mhz: int | None = None
    is_clock_locked: bool | None = None  # inferred, because a lock cannot be read back
    locked_clock_mhz: int | None = None
    power_limit_w: float | None = None
    mig: bool | None = None
    boost_disabled: bool | None = None

    @classmethod
    def from_environment(cls, environment: "Environment") -> "Settings":
        if not (gpu_info := environment.gpu_info):
            return cls()
        return cls(
            persistence=gpu_info.persistence,
            app_clock_mhz=gpu_info.app_sm_mhz,
            power_limit_w=gpu_info.power_limit_w,
            mig=gpu_info.mig,
            boost_disabled=environment.variables.get(BOOST_VARIABLE) == "1",
        )

    def describe(self) -> dict[str, str | None]:
        """Return each setting as text by its title, or None where it is unknown."""
        on_or_off = {True: "on", False: "off", None: None}
        lock = {True: f"fixed at {self.locked_clock_mhz} MHz", False: "not fixed", None: None}
        return {
            "persistence": on_or_off[self.persistence],
            "application clock": f"{self.app_clock_mhz} MHz" if self.app_clock_mhz else None,
            "clock": lock[self.is_clock_locked],
            "power limit": f"{self.power_limit_w:g} W" if self.power_limit_w else None,
            "MIG": on_or_off[self.mig],
            BOOST_VARIABLE: {True: "set", False: "unset", None: None}[self.boost_disabled],
        }


@dataclass(frozen=True, kw_only=True)
class Environment:
    """What can move a metric, besides the GPU model and the driver. None is what the source does not record."""

    gpu_info: GpuInfo | None = None
    system: str | None = None
    python_version: str | None = None
    variables: Mapping[str, str] = field(default_factory=dict)
    tool_version: str | None = None
    plan: Plan | None = None
    seed: int | None = None
    sensors: SensorInfo | None = None
    clock_column: str | None = None  # of a log

    def describe(self) -> dict[str, str]:
        """Return what comparisons list where it differs, as text by its title."""
        facts: list[tuple[str, object]] = []
        if gpu_info := self.gpu_info:
            # A recording opens no context, so it has no CUDA runtime.
            cuda_driver = gpu_info.cuda_driver if gpu_info.cuda_runtime else None
            facts += list_gpu_facts(msgspec.structs.replace(gpu_info, name=None, driver=None, cuda_driver=cuda_driver))
            facts += [("MIG", "on" if gpu_info.mig else "off"), ("Graphics clients", gpu_info.display_clients)]
        facts += [("System", self.system), ("Python", self.python_version)]
        if self.plan:
            # Two files of one name can hold different plans.
            digest = zlib.crc32(msgspec.json.encode(msgspec.structs.replace(self.plan, name="")))
            facts.append(("Plan", f"{self.plan.name} ({digest:08x})"))
        facts += [("ramp-study", self.tool_version), ("Clock column", self.clock_column)]
        # On a cluster, CUDA_VISIBLE_DEVICES differs from job to job and changes nothing.
        facts += [(name, value) for name, value in self.variables.items() if name != "CUDA_VISIBLE_DEVICES"]
        return dict(drop_unknown_facts(facts))


class Advice(msgspec.Struct, frozen=True, kw_only=True):
    """A duration that holds for the worst trial, not only for the mean.

    Attributes:
        kind: "warm_up": load for this long from idle to get 90% of the rise. "stay_warm": keep idle gaps shorter.
            "burst_limit": heavy load keeps its first clock for this long. "cool_down": it takes this long to recover.
        duration_s: That time.
        is_lower_bound: The trials cannot rule out that a warm-up takes longer.
        min_duty_pct: For "stay_warm", the duty cycle that holds the clock too, where the run has a governor model.
    """

    kind: Literal["warm_up", "stay_warm", "burst_limit", "cool_down"]
    duration_s: float
    is_lower_bound: bool = False
    min_duty_pct: int | None = None


@dataclass(frozen=True)
class ConditionResult:
    """Whether a condition was in force, and what was fitted under it."""

    name: str
    state: ConditionState = "in force"
    equals: str | None = None  # the condition that it is the same as on this GPU
    reason: str | None = None
    calibration: Calibration | None = None
    model: GovernorModel | None = None
    advice: Sequence[Advice] = ()

    @property
    def is_measured(self) -> bool:
        return self.state in ("in force", "no effect")


class Throttling(NamedTuple):
    """What NVML reported during the loads that lowered the clock."""

    reasons: list[str]  # keys of THROTTLE_REASONS, the longest-lasting first
    max_power_w: float | None
    power_limit_w: float | None  # the enforced one
    max_temperature_c: float | None


@dataclass(frozen=True, kw_only=True)
class RampResult:
    """One kind of ramp under one condition and workload, in one grid cell or in none."""

    name: str  # such as "ramp_up", with which the names of its metrics begin
    condition: str = DEFAULT.name
    workload: str | None = None
    domain: Domain = "sm"
    sensor: Sensor = "device"
    gap_s: float | None = None
    busy_s: float | None = None
    shape: Shape
    from_mhz: float  # medians
    to_mhz: float
    count: int  # a long log has more occurrences than observations
    observations: Sequence[RampObservation]
    phases: Sequence[float] | None = None  # of each trigger in the governor period, 0 to 1
    metrics: Sequence[Metric] = ()
    throttling: Throttling | None = None

    def find_metric(self, part: str) -> Metric | None:
        """Return the metric whose name ends in `part`, such as "t90"."""
        return next((metric for metric in self.metrics if metric.name == f"{self.name}.{part}"), None)


class SampleSummary(NamedTuple):
    """NVML's readings of the SM clock."""

    sample_count: int = 0
    min_mhz: float | None = None
    max_mhz: float | None = None
    duration_s: float | None = None


def is_cell(item: Any) -> bool:
    """Return True if a metric, ramp or change is of one gap and duration, and so is no headline."""
    return item.gap_s is not None or item.busy_s is not None


@dataclass(frozen=True, kw_only=True, eq=False, repr=False)
class GpuResult:
    """The results of one GPU in a run, a recording or a log. docs/api.md describes each attribute.

    None is what the source does not record.
    """

    path: Path
    source: Source
    index: int = 0
    name: str | None = None
    driver: str | None = None
    label: str | None = None
    fingerprint: str | None = None
    started: str | None = None
    partial: bool = False
    refresh_s: float | None = None  # the update period of NVML or of the log's sensor, or its upper bound
    temperature_c: float | None = None  # the median
    samples: SampleSummary = field(default_factory=SampleSummary)
    settings: Settings = field(default_factory=Settings)
    environment: Environment = field(default_factory=Environment)
    notes: Sequence[str] = ()
    conditions: Mapping[str, ConditionResult] = field(default_factory=dict)
    metrics: Sequence[Metric] = ()
    ramps: Sequence[RampResult] = ()
    run_traces: RunTraces | None = None
    log: "LogDetails | None" = None

    def __repr__(self) -> str:
        return f"GpuResult(path={str(self.path)!r}, source={self.source!r}, index={self.index}, name={self.name!r})"

    @property
    def measured_conditions(self) -> list[ConditionResult]:
        return [condition for condition in self.conditions.values() if condition.is_measured]

    def get_metric(
        self,
        name: str,
        condition: str | None = None,
        *,
        workload: str | None = None,
        domain: Domain = "sm",
        gap_s: float | None = None,
        busy_s: float | None = None,
    ) -> Metric:
        """Return one metric.

        Args:
            name: Such as "ramp_up.t90".
            condition: By default "default", or else the only condition that has the metric.
            workload: By default the experiment's main workload.
            domain: "sm" or "memory".
            gap_s: With `busy_s`, selects a grid cell. Without both, the result is the headline metric.
            busy_s: Either one is enough where it matches a single cell.

        Raises:
            InputError: If no metric matches, or if several conditions or cells do. The message lists the choices.
        """
        matches = [metric for metric in self.metrics if metric.name == name]
        if not matches:
            names = list_distinct(metric.name for metric in self.metrics)
            related = [other for other in names if other.partition(".")[0] == name.partition(".")[0]]
            raise InputError(f"{self.path} has no metric {name!r}; it has {', '.join(related or names) or 'none'}")
        condition = parse_condition(condition).name if condition else None
        labels = {"condition": condition, "domain": domain, "workload": workload, "gap_s": gap_s, "busy_s": busy_s}
        for key, expected in labels.items():
            if not (remaining := [metric for metric in matches if _has_labels(metric, {key: expected})]):
                choices = ", ".join(list_distinct(repr(getattr(metric, key)) for metric in matches))
                raise InputError(f"{self.path} has no {name} with {key}={expected!r}; it has {choices}")
            matches = remaining
        is_cell_requested = gap_s is not None or busy_s is not None
        if not is_cell_requested:
            matches = [metric for metric in matches if not is_cell(metric)] or matches
        matches = [metric for metric in matches if metric.condition == DEFAULT.name] or matches
        if len(conditions := list_distinct(metric.condition for metric in matches)) > 1:
            raise InputError(f"{name} is ambiguous in {self.path}; give a condition: {', '.join(conditions)}")
        matches = [metric for metric in matches if metric.workload == matches[0].workload]
        if is_cell(matches[0]) and (len(matches) > 1 or not is_cell_requested):
            cells = ", ".join(f"({metric.gap_s}, {metric.busy_s})" for metric in matches)
            raise InputError(f"{name} is ambiguous in {self.path}; give gap_s and busy_s: {cells}")
        return matches[0]

    def get_metrics(self) -> "pa.Table":
        """Return a row for each metric, with the run's date, label and settings: the columns of `export --metrics`."""
        from ramp_study.results.tables import build_metrics_table

        return build_metrics_table([self])

    def get_traces(self) -> "pa.Table":
        """Return a row for each moment at which something was read: the columns of `export`.

        Raises:
            InputError: If this is a log with no timestamps.
        """
        from ramp_study.results.tables import build_traces_table

        return build_traces_table([self])

    def select_metrics(self, name: str, condition: str, domain: Domain = "sm", **labels: Any) -> list[Metric]:
        """Return the metrics with these labels, cells included. Experiments give their main workload first."""
        labels |= {"condition": condition, "domain": domain}
        return [metric for metric in self.metrics if metric.name == name and _has_labels(metric, labels)]

    def find_metric(self, name: str, condition: str = DEFAULT.name, **labels: Any) -> Metric | None:
        """Return the headline metric with these labels, or None if it was not measured."""
        return next((metric for metric in self.select_metrics(name, condition, **labels) if not is_cell(metric)), None)

    def find_value(self, name: str, condition: str = DEFAULT.name, **labels: Any) -> float | None:
        metric = self.find_metric(name, condition, **labels)
        return metric.value if metric else None

    def find_ramp(self, name: str, condition: str = DEFAULT.name, domain: Domain = "sm") -> RampResult | None:
        """Return the headline ramp of this name, or None if it was not measured."""
        key = (name, condition, domain)
        ramps = (ramp for ramp in self.ramps if (ramp.name, ramp.condition, ramp.domain) == key and not is_cell(ramp))
        return next(ramps, None)

    def is_headline_ramp(self, ramp: RampResult) -> bool:
        """Return True if `ramp` is under its experiment's main workload."""
        return ramp is self.find_ramp(ramp.name, ramp.condition, ramp.domain)

    def load_run(self) -> Run:
        """Return the manifest and the trials, which are read at most once."""
        if not self.run_traces:
            raise InputError(f"{self.path} is a log, with no trials; this needs a directory from `ramp-study run`")
        return self.run_traces.run

    def iterate_segments(self) -> Iterator[TraceSegment]:
        """Return the raw traces in time order: a segment for each trial, or for each unbroken part of a log."""
        if self.run_traces:
            return self.run_traces.iterate_segments()
        return self.log.iterate_segments(self.path) if self.log else iter(())


def _has_labels(metric: Metric, labels: Mapping[str, Any]) -> bool:
    """Return True if `metric` has each label that is not None. Durations may differ by a rounding error."""
    for key, expected in labels.items():
        actual = getattr(metric, key)
        is_close = isinstance(actual, float) and isinstance(expected, float) and math.isclose(actual, expected)
        if expected is not None and actual != expected and not is_close:
            return False
    return True
