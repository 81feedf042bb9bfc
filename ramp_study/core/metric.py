"""Metrics: their values as `show --json` gives them, and the registry of their specs."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any, Literal, NamedTuple, get_args

import msgspec

from ramp_study.core.errors import InputError

Domain = Literal["sm", "memory"]
Sensor = Literal["device", "nvml"]

Direction = Literal["higher", "lower", "either"]
Tail = Literal["lower", "upper"]
TAIL_MARGIN_FRACTION = 0.2
_TIME_VARIATION, _CLOCK_VARIATION, _POWER_VARIATION = 0.25, 0.005, 0.03

RAMP_TITLES = {
    "ramp_up": "Ramp-up from idle",
    "ramp_down": "Ramp-down after load",
    "context_up": "Rise with a new context",
    "context": "Fall after the context ends",
    "throttle": "Fall under heavy load",
    "recovery": "Recovery after heavy load",
    "rise": "Other rise",
    "fall": "Other fall",
}
_PART_TITLES = {"delay": "delay", "hold": "hold time", "t90": "t90", "tau": "time constant"}
TAIL_SUFFIXES: dict[Tail, str] = {"lower": ".lower_tail", "upper": ".upper_tail"}
_TAIL_TITLES = {"lower": "shortest quarter", "upper": "longest quarter"}

Status = Literal["measured", "upper_bound", "lower_bound", "absent"]


class Estimate(msgspec.Struct, frozen=True, kw_only=True):
    """A mean over `n` trials with its 95% confidence interval from `low` to `high`, or a bound."""

    status: Status
    value: float | None = None
    low: float | None = None
    high: float | None = None
    n: int = 0
    # The interval's half-width is hypot(t(degrees_of_freedom) * standard error, sensor_error).
    degrees_of_freedom: float | None = msgspec.field(name="freedom", default=None)
    sensor_error: float = 0.0  # the part that repeats cannot shrink
    # The spread between trials, which the interval on the mean does not show.
    minimum: float | None = None
    maximum: float | None = None
    values: tuple[float, ...] = ()
    design: Literal["random", "stratified"] | None = None
    modes: tuple[float, ...] = ()  # the means of two groups, where the trials are bimodal

    @property
    def freedom(self) -> float | None:
        """`degrees_of_freedom`, under its JSON key."""
        return self.degrees_of_freedom


Shape = Literal["flat", "step", "staircase", "linear", "exponential"]


class Metric(Estimate, frozen=True, kw_only=True):
    """An estimate with its name and labels."""

    name: str
    condition: str = ""
    workload: str | None = None
    unit: str
    domain: Domain = "sm"
    sensor: Sensor | None = "device"  # None: timed by the host
    shape: Shape | None = None
    gap_s: float | None = None
    busy_s: float | None = None
    note: str | None = None

    @property
    def spec(self) -> "MetricSpec":
        """The spec of `name`. A ramp time of one grid cell has too few trials to be compared or to gate."""
        spec = get_metric_spec(self.name)
        if self.gap_s is not None and self.name.startswith(("ramp_up.", "ramp_down.")):
            return replace(spec, worse=None, is_compared=False, is_required=False, tails=())
        return spec


def make_metric(name: str, unit: str, estimate: Estimate, **labels: Any) -> Metric:
    """Return `estimate` as the metric `name`. `labels` are other fields of Metric, such as `workload`."""
    return Metric(name=name, unit=unit, **msgspec.structs.asdict(estimate), **labels)


class Margin(NamedTuple):
    """The largest worsening that passes the gate: `fraction` of the base's value, and at least `floor`."""

    fraction: float
    floor: float = 0.0  # in the metric's unit

    def get_size(self, base_value: float) -> float:
        return max(self.fraction * abs(base_value), self.floor)


@dataclass(frozen=True)
class MetricSpec:
    """What reports, exports and the regression gate know about a metric.

    Attributes:
        name: The stable id, such as "ramp_up.t90".
        unit: "s", "MHz", "W", "%", or any other text.
        title: The name that reports show.
        worse: The direction in which a change fails the gate. None keeps the metric out of the gate.
        margin: The default margin.
        variation: The standard deviation of one reading, as a fraction of it. It stands in for the standard
            error where a run has only one reading. With None, one reading is inconclusive.
        is_compared: False for a property of a sensor, the load or the fitted model, not of the GPU.
        is_required: The gate cannot pass without this metric, even between a log and a run.
        is_optional: A run may lack it by chance, so the gate compares it only where both sides have it.
        tails: The outer quarters of the trials that are compared besides their mean.
    """

    name: str
    unit: str
    title: str
    worse: Direction | None = None
    margin: Margin = Margin(0.1)  # noqa: RUF009 (immutable)
    variation: float | None = None
    is_compared: bool = True
    is_required: bool = False
    is_optional: bool = False
    tails: tuple[Tail, ...] = ()

    def __post_init__(self) -> None:
        if self.worse not in (None, *get_args(Direction)):
            raise InputError(f"{self.name}: worse must be 'higher', 'lower', 'either' or None, not {self.worse!r}")
        if not isinstance(self.margin, Margin):
            raise InputError(f"{self.name}: margin must be a Margin, such as Margin(0.1), not {self.margin!r}")


# docs/compare.md gives the run-to-run variation from which each margin is set.
_RAMP_MARGIN = Margin(0.1, 0.005)
_RAMP_DETAIL_MARGIN = Margin(0.2, 0.01)
_RECOVERY_MARGIN = Margin(0.5, 0.075)
_CLOCK_MARGIN = Margin(0.03, 15)
_POWER_MARGIN = Margin(0.2, 5)
_STARTUP_MARGIN = Margin(0.5, 0.1)
# A time that only NVML can see: most GPUs update it every 0.5 s, and a context's boost ends on a 1 s timer.
NVML_TIME_MARGIN = Margin(0.25, 1.0)
# A ramp under a secondary workload, from fewer than three trials: each depends on the phase of the governor period.
SPOT_CHECK_MARGIN = Margin(0.25, 0.3)


def declare_ramp(
    name: str,
    title: str,
    first_movement: Literal["delay", "hold"] = "delay",
    worse: Direction | None = None,
    margin: Margin = _RAMP_MARGIN,
) -> list[MetricSpec]:
    """Return the specs of the ramp `name`: its `first_movement`, `t90` and `tau`."""
    return [
        MetricSpec(f"{name}.{part}", "s", f"{title}: {_PART_TITLES[part]}", worse, margin, _TIME_VARIATION)
        for part in (first_movement, "t90", "tau")
    ]


def _declare_ramp(
    name: str, first_movement: Literal["delay", "hold"], worse: Direction | None = None, margin: Margin = _RAMP_MARGIN
) -> list[MetricSpec]:
    return declare_ramp(name, RAMP_TITLES[name], first_movement, worse, margin)


def _declare_idle_ramps() -> Iterator[MetricSpec]:
    delay, rise, rise_tau = _declare_ramp("ramp_up", "delay", "higher")
    hold, fall, fall_tau = _declare_ramp("ramp_down", "hold", "either")
    yield replace(rise, is_required=True, tails=("upper",))
    yield replace(hold, is_required=True, tails=("lower", "upper"))
    yield replace(fall, is_required=True)
    yield from (replace(spec, margin=_RAMP_DETAIL_MARGIN) for spec in (delay, rise_tau, fall_tau))


def _declare_clock(name: str, title: str, worse: Direction | None = None, margin: Margin = _CLOCK_MARGIN) -> MetricSpec:
    return MetricSpec(name, "MHz", title, worse, margin, _CLOCK_VARIATION)


_BUILT_IN_SPECS = (
    *_declare_idle_ramps(),
    *_declare_ramp("context_up", "delay", "higher", NVML_TIME_MARGIN),
    *_declare_ramp("context", "hold", "either", NVML_TIME_MARGIN),
    *_declare_ramp("throttle", "delay", None, _RECOVERY_MARGIN),
    *_declare_ramp("recovery", "delay", "higher", _RECOVERY_MARGIN),
    *_declare_ramp("rise", "delay"),
    *_declare_ramp("fall", "delay"),
    *(
        MetricSpec(f"{ramp}.transition", "s", f"{RAMP_TITLES[ramp]}: transition time", is_compared=False)
        for ramp in ("ramp_up", "ramp_down", "throttle", "recovery")
    ),
    _declare_clock("clock.busy", "Clock under light load", "lower"),
    _declare_clock("clock.idle", "Idle clock with a context open"),
    _declare_clock("clock.no_context", "Idle clock with no context"),
    _declare_clock("throttle.burst_clock", "Clock in the first 15 ms of heavy load", "lower"),
    _declare_clock("throttle.sustained_clock", "Sustained clock under heavy load", "lower"),
    _declare_clock("throttle.lowest_clock", "Lowest clock under heavy load", "lower", Margin(0.2, 15)),
    _declare_clock("recovery.first_clock", "Clock as heavy load ends", "lower", Margin(0.06, 15)),
    MetricSpec("throttle.onset", "s", "Heavy load until the power cap engages", None, _RECOVERY_MARGIN),
    MetricSpec(
        "recovery.onset", "s", "End of heavy load until the cap lifts", "higher", _RECOVERY_MARGIN, _TIME_VARIATION
    ),
    MetricSpec("recovery.clock", "MHz", "Burst clock after a gap in heavy load"),
    MetricSpec("burst.clock", "MHz", "Mean clock of one burst"),
    MetricSpec("burst.start_clock", "MHz", "Clock at the start of one burst", is_compared=False),
    MetricSpec("burst.final_clock", "MHz", "Clock at the end of one burst", is_compared=False),
    MetricSpec("burst.lost_time", "s", "Time that one burst lost to the ramp", None, _RAMP_MARGIN),
    MetricSpec("traffic.clock", "MHz", "Clock under sustained traffic"),
    *(
        MetricSpec(name, "W", title, "higher", _POWER_MARGIN, _POWER_VARIATION)
        for name, title in (
            ("power.idle", "Idle power with a context open"),
            ("power.held", "Idle power at the boost clock"),
            ("power.no_context", "Idle power with no context"),
        )
    ),
    *(
        MetricSpec(name, "s", title, "higher", _STARTUP_MARGIN, 0.15)
        for name, title in (
            ("process.start", "Process start to first finished kernel"),
            ("driver.init", "CUDA initialisation"),
            ("context.create", "Context creation"),
            ("context.destroy", "Context destruction"),
        )
    ),
    MetricSpec("governor.tick", "s", "Governor period"),
    MetricSpec("governor.raise_busy", "%", "Duty cycle that raises the clock"),
    MetricSpec("governor.full_busy", "%", "Duty cycle that raises it to the boost clock"),
    MetricSpec(
        "governor.hold_busy", "%", "Duty cycle that holds the clock", "higher", Margin(0.1, 15), is_optional=True
    ),
    MetricSpec("governor.hold_ticks", "ticks", "Idle governor periods before the drop"),
    MetricSpec("governor.rise", "%", "Remaining rise covered per governor period"),
    MetricSpec("governor.drop", "%", "Clock lost at the drop"),
    MetricSpec("governor.decay", "%", "Clock lost per governor period after the drop"),
    *(
        MetricSpec(name, unit, title, is_compared=False)
        for name, unit, title in (
            ("governor.error", "%", "Median model error on held-out loads that move the clock"),
            ("governor.pattern_error", "%", "Median model error on random traffic patterns"),
            ("governor.mid_duty_error", "%", "Median model error at 10–60% duty cycle"),
            ("governor.phase_blind_error", "%", "Median model error without the governor's phase"),
            ("nvml.refresh", "s", "NVML update period"),
            ("nvml.lag", "s", "NVML lag"),
            ("nvml.error", "MHz", "NVML mean error as heavy load begins"),
            ("nvml.worst_error", "MHz", "NVML maximum error as heavy load begins"),
            ("nvml.plateau_error", "MHz", "NVML minus true clock on plateaus"),
            ("nvml.utilisation", "%", "Utilisation that NVML reports"),
            ("nvml.polling_cost", "%", "Overhead of NVML polling on short launches"),
            ("probe.duty", "%", "True duty cycle"),
            ("probe.noise", "%", "Noise of one cycle sample"),
            ("probe.alignment", "s", "Host to device time alignment"),
            ("probe.stamp_cost", "%", "Overhead of a cycle sample on each GEMM"),
            ("load.busy", "%", "Busy time"),
            ("load.below_full", "%", "Busy time below the full clock"),
            ("load.throttled", "%", "Busy time with a throttle reason"),
            ("load.time_lost", "%", "Busy time lost to low clocks"),
        )
    ),
)
_SPECS = {spec.name: spec for spec in _BUILT_IN_SPECS}


def register_metric_specs(specs: Sequence[MetricSpec]) -> Callable[[], None]:
    """Add a user experiment's specs to the registry. Return a function that removes them."""
    built_in_groups = {spec.name.partition(".")[0] for spec in _BUILT_IN_SPECS}
    new_specs: dict[str, MetricSpec] = {}
    for spec in specs:
        if (group := spec.name.partition(".")[0]) in built_in_groups:
            raise InputError(f"the metric name {spec.name} is reserved, like all that start with `{group}.`")
        if spec.name in _SPECS or spec.name in new_specs:
            raise InputError(f"the metric {spec.name} is declared twice")
        new_specs[spec.name] = spec
    _SPECS.update(new_specs)

    def unregister() -> None:
        for name in new_specs:
            del _SPECS[name]

    return unregister


def get_metric_spec(name: str) -> MetricSpec:
    """Return the spec of a metric or of one of its tails. An undeclared metric never gates."""
    for tail, suffix in TAIL_SUFFIXES.items():
        if name.endswith(suffix):
            spec = get_metric_spec(name.removesuffix(suffix))
            margin = Margin(max(spec.margin.fraction, TAIL_MARGIN_FRACTION), spec.margin.floor)
            title = f"{spec.title}, {_TAIL_TITLES[tail]}"
            return replace(spec, name=name, title=title, margin=margin, is_required=False, is_optional=True, tails=())
    return _SPECS.get(name) or MetricSpec(name, "", name)
