"""The result of a comparison, as `compare --json` gives it."""

import math
from typing import Literal

import msgspec

from ramp_study.core.metric import Domain, Sensor, Shape, Status
from ramp_study.results.result import Source

Verdict = Literal["regressed", "improved", "changed", "equivalent", "inconclusive"]
MetricVerdict = Verdict | Literal["no worse"]  # within the margin in the worse direction, and undecided in the other
Event = Literal["appeared", "vanished", "reshaped"]
GateState = Literal["passed", "failed", "open"]  # "open": undecided, so the gate cannot pass
EXIT_CODES = {"regressed": 1, "inconclusive": 3}


class Value(msgspec.Struct, frozen=True, kw_only=True):
    """One side's value: its run's, or the mean over its runs."""

    status: Status
    value: float | None = None
    n: int  # trials, over all runs
    runs: int
    shape: Shape | None = None
    sensor: Sensor | None = None


class GpuName(msgspec.Struct, frozen=True, kw_only=True):
    label: str | None
    index: int
    path: str  # of its first run on the new side


class Change(msgspec.Struct, frozen=True, kw_only=True):
    name: str
    condition: str
    workload: str | None
    domain: Domain
    gap_s: float | None
    busy_s: float | None
    settings: str | None = None  # where a side holds runs with different settings
    gpu: GpuName | None = None  # None: over all runs
    unit: str
    base: Value | None  # None: not measured
    new: Value | None
    verdict: MetricVerdict
    event: Event | None = None
    # New minus base, and its interval after correction. None where a side is a bound, or an end is open.
    change: float | None = None
    low: float | None = None
    high: float | None = None
    margin: float | None = None
    more_needed: int | None = None  # a side, to decide it
    repeat_unit: Literal["trials", "runs"] = "trials"
    margin_needed: float | None = None  # where repeats cannot decide: the smallest margin that would pass
    required: bool = False  # one of the three headline ramp metrics
    gate: GateState | None = None  # None: the metric has no worse direction
    note: str | None = None

    @property
    def severity(self) -> tuple[float, bool]:
        """A sort key: the change in multiples of its margin. A ramp that appeared or vanished comes first."""
        if self.event in ("appeared", "vanished"):
            return math.inf, self.required
        size = max(self.low or 0, -(self.high or 0)) if self.change is None else abs(self.change)
        return size / (self.margin or 1e-12), self.required


class Side(msgspec.Struct, frozen=True, kw_only=True):
    path: str
    source: Source
    runs: int
    gpu_names: list[str] = msgspec.field(name="cards")
    drivers: list[str]
    labels: list[str]
    condition: str | None  # where one was chosen
    load_errors: list[str] = msgspec.field(name="left_out")  # one for each run that could not be read


class EnvironmentDifference(msgspec.Struct, frozen=True):
    name: str
    base: str
    new: str


class Comparison(msgspec.Struct, frozen=True, kw_only=True):
    verdict: Verdict
    source: Source
    base: Side
    new: Side
    obstacles: list[str]  # besides undecided metrics, what keeps the gate from passing
    not_compared: list[str]  # what only one side measured, or neither could
    notes: list[str]
    differences: list[EnvironmentDifference]  # besides the driver
    metrics: list[Change]

    @property
    def exit_code(self) -> int:
        return EXIT_CODES.get(self.verdict, 0)

    @property
    def regressions(self) -> list[Change]:
        """The metrics that fail the gate, the largest first."""
        failed = [change for change in self.metrics if change.gate == "failed"]
        return sorted(failed, key=lambda change: change.severity, reverse=True)
