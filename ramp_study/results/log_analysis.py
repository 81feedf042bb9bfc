"""The metrics of one GPU's log, and its verdict: whether low clocks cost the workload time, and why."""

from bisect import bisect_left
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any, Literal

import msgspec
import numpy as np

from ramp_study.analysis.activity import (
    POWER_AVERAGING_S,
    Activity,
    Load,
    Mask,
    delay_rows,
    detect_activity,
    estimate_log_refresh,
    find_loads,
    find_regulated_power_w,
    list_held_times_s,
    mask_ranges,
    select_workload_rows,
)
from ramp_study.analysis.edges import RampEstimate
from ramp_study.analysis.log_ramps import (
    MAX_TIMED_STEPS,
    Ramp,
    RampGroup,
    find_ramps,
    group_ramps,
    measure_throttled_loads,
    time_group,
)
from ramp_study.analysis.periods import MAX_REFRESH_S
from ramp_study.analysis.segmentation import (
    MIN_SETTLED_S,
    Segmentation,
    compute_weighted_medians,
    segment_clock,
)
from ramp_study.analysis.statistics import estimate_clock, estimate_mean
from ramp_study.analysis.trace import Floats, are_distinct_levels
from ramp_study.core.errors import InputError
from ramp_study.core.metric import Domain, Estimate, Metric, Shape, make_metric
from ramp_study.core.units import format_duration
from ramp_study.results.log_formats.cells import REASON_BITS
from ramp_study.results.log_formats.reader import LogContents, Readings
from ramp_study.results.result import ConditionResult, GpuResult, RampResult, SampleSummary, Settings
from ramp_study.results.traces import Phase, Series, TraceSegment

Cause = Literal[
    "thermal", "power_brake", "hw_slowdown", "power_cap", "board_limit", "clock_setting", "reliability",
    "ramp_up", "stuck", "light_load", "unknown",
]  # fmt: skip

CAUSE_TITLES: dict[Cause, str] = {
    "thermal": "thermal slowdown",
    "power_brake": "the HW power brake",
    "hw_slowdown": "HW slowdown",
    "power_cap": "the power cap",
    "board_limit": "the board limit",
    "clock_setting": "a clock setting",
    "reliability": "the reliability voltage limit",
    "ramp_up": "ramp-up from idle",
    "stuck": "a stuck clock",
    "light_load": "a load too light to raise the clock",
    "unknown": "a cause that the log does not show",
}
_CAUSE_BITS: dict[Cause, int] = {
    "thermal": REASON_BITS["sw_thermal_slowdown"] | REASON_BITS["hw_thermal_slowdown"],
    "power_brake": REASON_BITS["hw_power_brake_slowdown"],
    "hw_slowdown": REASON_BITS["hw_slowdown"],
    "power_cap": REASON_BITS["sw_power_cap"],
    "board_limit": REASON_BITS["board_limit"],
    "clock_setting": sum(REASON_BITS[name] for name in REASON_BITS if name.endswith(("_setting", "sync_boost"))),
    "reliability": REASON_BITS["reliability"],
}
_NORMAL_AT_FULL_CLOCK = _CAUSE_BITS["clock_setting"] | _CAUSE_BITS["reliability"]
_FIRST_PARTS = {"ramp_up": "delay", "ramp_down": "hold", "throttle": "delay", "recovery": "delay"}

_SHORTEST_NVML_REFRESH_S = 0.1
_MAX_BOOST_DROOP = 0.1  # a healthy GeForce boosts up to this much higher without load than with it
_SAME_LEVEL_TOLERANCE, _SAME_LOAD_TOLERANCE = 0.012, 0.05
_STUCK_FRACTION, _STUCK_MHZ = 0.35, 450.0  # of the maximum clock, which a T4 by default uses 37% of; or without one
_MIN_STUCK_S, _MIN_HEAVY_ROWS = 5.0, 3
_MAX_IDLE_WEIGHT_READINGS = 30
_AT_POWER_LIMIT_FRACTION, _FLAT_POWER_FRACTION = 0.95, 0.9  # of the limit; of the log's peak power
_SLOWDOWN_TEMPERATURE_C = 83.0  # the lowest default temperature target
MIN_LOSS_FRACTION = 0.02  # less is within the clock's jitter


class CauseLoss(msgspec.Struct, frozen=True, kw_only=True):
    cause: Cause
    is_inferred: bool  # from power or temperature, with no reason reported
    lost_pct: float  # of the busy time
    clock_mhz: float  # the median while it applied


class ClockVerdict(msgspec.Struct, frozen=True, kw_only=True):
    """What low clocks cost, if the work's speed is proportional to the reported clock. docs/logs.md has each field."""

    status: Literal["stuck", "slowed", "capped", "unresolved", "unaffected", "unknown"]
    full_clock_mhz: float | None = None
    max_lost_pct: float | None = None
    max_lost_s: float | None = None
    causes: Sequence[CauseLoss] = ()  # the largest loss first
    capped_by: Cause | None = None  # what limited even the full clock, so that the loss may be larger


def _make_log_metric(name: str, unit: str, estimate: Estimate, **labels: Any) -> Metric:
    return make_metric(name, unit, estimate, condition="default", sensor="nvml", **labels)


def _make_ramp_metrics(kind: str, domain: Domain, estimate: RampEstimate, note: str | None) -> list[Metric]:
    parts = {_FIRST_PARTS.get(kind): estimate.delay, "t90": estimate.t90, "tau": estimate.tau}
    labels = {"domain": domain, "shape": estimate.shape, "note": note}
    return [_make_log_metric(f"{kind}.{part}", "s", value, **labels) for part, value in parts.items() if part]


def _make_level_metrics(name: str, unit: str, values: Floats, note: str | None = None) -> Iterator[Metric]:
    """Yield the mean of `values`, if there are any."""
    if len(values):
        sample = values[:: -(-len(values) // MAX_TIMED_STEPS)]
        yield _make_log_metric(
            name, unit, estimate_clock(sample) if unit == "MHz" else estimate_mean(sample), note=note
        )


def _make_fraction_metric(name: str, fraction: float, note: str | None) -> Metric:
    """A fraction of this one log has no confidence interval."""
    return _make_log_metric(name, "%", Estimate(status="measured", value=100 * float(fraction), n=1), note=note)


def _compute_median(values: Floats, weights: Floats) -> float:
    return float(compute_weighted_medians(values, weights, np.zeros(1, dtype=np.intp))[0])


def _select_typical(clocks_mhz: Floats, weights: Floats, tolerance: float) -> Floats:
    """Return the clocks near the weighted median, so that loads of different kinds are never averaged."""
    if not (weights > 0).any():
        return np.empty(0)
    median_mhz = _compute_median(clocks_mhz, weights)
    is_typical = (np.abs(clocks_mhz - median_mhz) <= tolerance * median_mhz) & (weights > 0)
    return clocks_mhz[is_typical & (weights >= 0.1 * np.max(weights[is_typical], initial=0))]


class _LoadAnalysis:
    """The levels, fractions and verdict of a log that shows when its GPU was busy."""

    def __init__(self, log: "LogDetails", activity: Activity) -> None:
        self._log, self._activity, self._readings, self._segmentation = log, activity, log.readings, log.segmentation
        timeline = log.readings.timeline
        self._intervals_s = np.diff(timeline.boundaries_s)
        # The load evidence is moved earlier by its known lag, to line up with the clock.
        self._lag_rows = timeline.count_rows(activity.mean_lag_s)
        busy_fraction = np.where(
            select_workload_rows(activity, log.loads, log.segmentation.row_levels_mhz), activity.busy_fraction, 0
        )
        self._busy_s = delay_rows(busy_fraction[::-1], self._lag_rows)[::-1] * self._intervals_s
        if not self._busy_s.any():
            self._busy_s = busy_fraction * self._intervals_s
        self._level_busy_s = self._segmentation.sum_by_level(self._busy_s)

        highest_mhz, max_sm_mhz = self._find_highest_sustained_mhz(), self._readings.max_sm_mhz
        is_flat = highest_mhz <= self._segmentation.levels_mhz.min() + self._segmentation.min_amplitude_mhz
        self._is_never_raised = (
            highest_mhz <= _STUCK_FRACTION * max_sm_mhz if max_sm_mhz else is_flat and highest_mhz <= _STUCK_MHZ
        )
        self.full_mhz = max_sm_mhz if self._is_never_raised else highest_mhz
        is_at_maximum = max_sm_mhz and highest_mhz >= (1 - _MAX_BOOST_DROOP) * max_sm_mhz
        is_tested = activity.is_heavy.sum() >= _MIN_HEAVY_ROWS
        if is_flat and log.loads and not (is_tested or is_at_maximum or self._is_never_raised):
            self.full_mhz = None  # a light load, or a snapshot, does not show how high the clock can go
        full_threshold_mhz = self.full_mhz - self._segmentation.min_amplitude_mhz if self.full_mhz else np.inf
        self._is_level_below = self._segmentation.levels_mhz < full_threshold_mhz
        self._is_below = self._segmentation.expand_to_rows(self._is_level_below)
        self.held_times_s = list_held_times_s(timeline, log.loads, self._is_below) if log.loads else []

    def _find_highest_sustained_mhz(self) -> float:
        levels_mhz, is_sustained = self._segmentation.levels_mhz, self._segmentation.is_sustained
        highest_mhz = float(levels_mhz[is_sustained].max())
        is_loaded = is_sustained & (self._level_busy_s > 0.25 * self._segmentation.durations_s)
        loaded_mhz = float(levels_mhz[is_loaded].max(initial=0))
        is_droop = loaded_mhz >= (1 - _MAX_BOOST_DROOP) * highest_mhz
        is_throttled = self._reasons is not None and np.any(self._reasons[self._busy_s > 0] & ~_NORMAL_AT_FULL_CLOCK)
        return loaded_mhz if is_droop and not is_throttled else highest_mhz

    @cached_property
    def _reasons(self) -> np.typing.NDArray[np.int32] | None:
        """The limiting reason bits of each row. Without a reason column, power at its limit is a power cap."""
        if (reasons := self._readings.get_filled("reasons")) is not None:
            return (reasons.astype(np.int64) & sum(_CAUSE_BITS.values())).astype(np.int32)
        if (power_w := self._readings.get_filled("power_w")) is None:
            return None
        if (limit_w := self._readings.power_limit_w) is None:
            is_heavy = self._activity.is_heavy
            limit_w = find_regulated_power_w(power_w[is_heavy], self._readings.values["sm_mhz"][is_heavy])
        if limit_w is None:
            return None
        is_at_limit = (power_w >= _AT_POWER_LIMIT_FRACTION * limit_w) & (np.asarray(limit_w) > 0)
        return np.where(is_at_limit, _CAUSE_BITS["power_cap"], 0).astype(np.int32)

    @cached_property
    def _limiting_reasons(self) -> np.typing.NDArray[np.int32]:
        if self._reasons is None:
            return np.zeros(len(self._busy_s), dtype=np.int32)
        return np.where(self._is_below, self._reasons, self._reasons & ~_NORMAL_AT_FULL_CLOCK)

    def iterate_metrics(self) -> Iterator[Metric]:
        activity, busy_s = self._activity, self._busy_s
        busy_fraction = np.average(activity.busy_fraction, weights=self._intervals_s)
        yield _make_fraction_metric("load.busy", busy_fraction, f"from {activity.evidence}")
        yield from self._iterate_idle_metrics()
        if not self._log.loads:
            return
        yield from self._iterate_unobserved_ramps()
        if not self._segmentation.alternation or self._segmentation.alternation.fraction < 0.5:
            clocks_mhz = _select_typical(self._segmentation.levels_mhz, self._level_busy_s, _SAME_LEVEL_TOLERANCE)
            yield from _make_level_metrics("clock.busy", "MHz", clocks_mhz, "the level with the most busy time")
        is_limited, mhz = self._is_below | (self._limiting_reasons > 0), self._readings.values["sm_mhz"]
        sustained = measure_throttled_loads(self._segmentation, mhz, self._log.loads, self._log.ramps, is_limited)
        yield from _make_level_metrics(
            "throttle.sustained_clock", "MHz", _select_typical(*sustained, _SAME_LOAD_TOLERANCE)
        )
        if self.full_mhz:
            origin = "the GPU's maximum" if self._is_never_raised else "the highest sustained"
            note = f"{self.full_mhz:.0f} MHz, {origin}"
            yield _make_fraction_metric("load.below_full", np.average(self._is_below, weights=busy_s), note)
        if self._reasons is not None:
            reasons = self._limiting_reasons
            note = " and ".join(
                CAUSE_TITLES[cause] for cause, bits in _CAUSE_BITS.items() if busy_s[reasons & bits > 0].any()
            )
            yield _make_fraction_metric("load.throttled", np.average(reasons > 0, weights=busy_s), note or None)
        if self.verdict.max_lost_pct is not None:
            bound = Estimate(status="upper_bound", value=self.verdict.max_lost_pct, n=1)
            yield _make_log_metric("load.time_lost", "%", bound, note="against the full clock")

    def _iterate_idle_metrics(self) -> Iterator[Metric]:
        segmentation, timeline, loads = self._segmentation, self._readings.timeline, self._log.loads
        levels_mhz, row_count = segmentation.levels_mhz, len(timeline.t_s)

        def weigh_idle_rows(settling_s: float) -> Floats:
            """Return each row's duration, or 0 within `settling_s` after a load or a change of level."""
            level_rows, settling_rows = segmentation.first_rows[1:-1], timeline.count_rows(settling_s)
            first_rows = np.append(timeline.find_rows(np.array([load.start.low for load in loads])) + 1, level_rows)
            end_rows = np.append(np.array([load.end_row for load in loads], dtype=np.intp), level_rows) + settling_rows
            is_unsettled = mask_ranges(row_count, first_rows, end_rows.clip(max=row_count)) | self._activity.is_busy
            return np.where(is_unsettled, 0, self._intervals_s)

        is_sustained = segmentation.is_sustained.copy()
        is_sustained[[0, -1]] |= (
            segmentation.durations_s[[0, -1]] > 1.5 * segmentation.resolution_s
        )  # cut off by the log
        level_idle_s = segmentation.sum_by_level(weigh_idle_rows(MIN_SETTLED_S))
        is_idle = is_sustained & (level_idle_s > 1.5 * segmentation.resolution_s)
        if not is_idle.any():
            return
        # A percentile, so that one short dip is not the idle clock.
        weights = np.minimum(level_idle_s, _MAX_IDLE_WEIGHT_READINGS * segmentation.resolution_s)[is_idle]
        lowest_mhz = np.quantile(levels_mhz[is_idle], 0.05, weights=weights, method="inverted_cdf")
        is_lowest = is_idle & (np.abs(levels_mhz - lowest_mhz) <= segmentation.min_amplitude_mhz / 2)
        if not self._is_level_below[is_lowest].any() and lowest_mhz > 2 * levels_mhz.min():
            is_lowest = np.zeros_like(is_lowest)  # only the held clock lasted, and the idle clock is far lower
        yield from _make_level_metrics("clock.idle", "MHz", levels_mhz[is_lowest], "the lowest sustained while idle")
        if (power_w := self._readings.get_filled("power_w")) is not None:
            weights_s = weigh_idle_rows(POWER_AVERAGING_S)
            idle_s, energy_j = segmentation.sum_by_level(weights_s), segmentation.sum_by_level(weights_s * power_w)
            is_held = is_idle & ~self._is_level_below & ~is_lowest
            for name, is_selected in (("power.idle", is_lowest & (idle_s > 0)), ("power.held", is_held & (idle_s > 0))):
                yield from _make_level_metrics(name, "W", energy_j[is_selected] / idle_s[is_selected])

    def _iterate_unobserved_ramps(self) -> Iterator[Metric]:
        """Yield a bound, or "absent", for each ramp that the log gave a chance to occur and does not have."""
        kinds, loads, has_times = {group.kind for group in self._log.groups}, self._log.loads, self._readings.has_times

        def make_absent(kind: str, count: int, note: str) -> list[Metric]:
            absent = Estimate(status="absent", n=count)
            return _make_ramp_metrics(kind, "sm", RampEstimate("flat", absent, absent, absent), note)

        def make_lower_bound(name: str, times_s: Sequence[float], note: str, shape: Shape | None = None) -> Metric:
            bound = Estimate(status="lower_bound", value=max(times_s), n=len(times_s))
            return _make_log_metric(name, "s", bound, note=note, shape=shape)

        if "ramp_up" not in kinds and not self._segmentation.alternation:
            start_rows = [load.first_row - 1 for load in loads if load.has_start]
            start_mhz = self._segmentation.row_levels_mhz[start_rows]
            durations_s = [load.min_duration_s for load in loads if load.is_heavy and load.min_duration_s > 0]
            if self._is_never_raised and durations_s and has_times:
                note = f"the clock stayed at {np.median(self._segmentation.levels_mhz):.0f} MHz under load"
                yield make_lower_bound("ramp_up.t90", durations_s, note, "flat")
            elif len(warm_mhz := start_mhz[~self._is_below[start_rows]]):
                note = f"{len(warm_mhz)} load(s) began with the clock already at {np.median(warm_mhz):.0f} MHz"
                yield from make_absent("ramp_up", len(warm_mhz), note)
        if "ramp_down" not in kinds and has_times and (held_s := self.held_times_s):
            note = f"the clock did not fall in up to {format_duration(max(held_s))} of idle"
            yield make_lower_bound("ramp_down.hold", held_s, note)
        heavy_count = sum(load.is_heavy and load.min_duration_s > 0 for load in loads)
        is_free = not self._limiting_reasons.any() and np.average(self._is_below, weights=self._busy_s) < 0.1
        if "throttle" not in kinds and heavy_count and is_free:
            yield from make_absent("throttle", heavy_count, f"{heavy_count} heavy load(s) kept the full clock")

    def _attribute_rows(self) -> Iterator[tuple[Cause, bool, Mask]]:
        """Yield each cause, whether it is inferred, and the rows that it could explain, in order of precedence."""
        segmentation, is_heavy, row_count = self._segmentation, self._activity.is_heavy, len(self._busy_s)
        ramp_ups = [
            (ramp.load, ramp) for ramp in self._log.ramps if ramp.kind == "ramp_up" and ramp.load and ramp.trigger
        ]
        first_rows = np.array([max(load.first_row - self._lag_rows, 0) for load, _ in ramp_ups], dtype=np.intp)
        end_rows = segmentation.first_rows[[ramp.to_level for _, ramp in ramp_ups]]
        is_ramping = mask_ranges(row_count, first_rows, np.maximum(first_rows, end_rows))
        for cause, bits in _CAUSE_BITS.items():
            yield cause, "reasons" not in self._readings.values, self._limiting_reasons & bits > 0

        def average_by_level(values: Floats | Mask) -> Floats:
            return segmentation.sum_by_level(values * self._busy_s) / np.maximum(self._level_busy_s, 1e-12)

        is_level_heavy = average_by_level(is_heavy) >= 0.5
        is_low = segmentation.levels_mhz <= max(_STUCK_MHZ, _STUCK_FRACTION * (self._readings.max_sm_mhz or 0))
        is_long = self._level_busy_s >= (0.5 * self._busy_s.sum() if self._is_never_raised else _MIN_STUCK_S)
        if (temperature_c := self._readings.get_filled("temperature_c")) is not None:
            yield (
                "thermal",
                True,
                segmentation.expand_to_rows(is_level_heavy) & (temperature_c >= _SLOWDOWN_TEMPERATURE_C),
            )
        if (power_w := self._readings.get_filled("power_w")) is not None and not self._is_never_raised:
            is_at_peak = average_by_level(power_w) >= _FLAT_POWER_FRACTION * np.quantile(
                power_w[self._busy_s > 0], 0.95
            )
            if self._reasons is None:
                yield "power_cap", True, segmentation.expand_to_rows(is_level_heavy & is_at_peak) & ~is_ramping
        yield "stuck", False, segmentation.expand_to_rows(is_level_heavy & is_low & is_long)
        yield "ramp_up", False, is_ramping
        yield "light_load", False, ~segmentation.expand_to_rows(is_level_heavy)
        yield "unknown", False, np.ones(row_count, dtype=bool)

    @cached_property
    def verdict(self) -> ClockVerdict:
        busy_s, mhz, total_s = self._busy_s, self._readings.values["sm_mhz"], float(self._busy_s.sum())
        if not total_s:
            return ClockVerdict(status="unknown")
        # Without a full clock, the causes are ranked by busy time.
        lost_s = busy_s * (1 - mhz / self.full_mhz).clip(0) if self.full_mhz else busy_s
        is_unexplained = self._is_below & (busy_s > 0)
        causes = []
        for cause, is_inferred, is_candidate in self._attribute_rows() if is_unexplained.any() else ():
            if len(rows := np.flatnonzero(is_unexplained & is_candidate)):
                lost_pct, clock_mhz = (
                    100 * float(lost_s[rows].sum()) / total_s,
                    _compute_median(mhz[rows], busy_s[rows]),
                )
                causes.append(CauseLoss(cause=cause, is_inferred=is_inferred, lost_pct=lost_pct, clock_mhz=clock_mhz))
                is_unexplained[rows] = False
        causes.sort(key=lambda loss: -loss.lost_pct)
        if not self.full_mhz:
            is_explained = self._is_never_raised and causes[0].cause not in ("light_load", "unknown")
            causes = [msgspec.structs.replace(causes[0], lost_pct=0.0)]
            return ClockVerdict(status="stuck" if is_explained else "unknown", causes=causes)

        # A ramp-up may have started at any time since the load's earliest start, unseen between rows.
        levels_mhz, starts_s = (
            self._segmentation.levels_mhz,
            self._readings.timeline.t_s[self._segmentation.first_rows[:-1]],
        )
        max_ramp_loss_s = sum(
            min(max(starts_s[ramp.to_level] - ramp.trigger.low, 0), ramp.load.busy_s)
            * max(1 - levels_mhz[ramp.from_level] / self.full_mhz, 0)
            for ramp in self._log.ramps
            if ramp.kind == "ramp_up" and ramp.trigger and ramp.load
        )
        seen_ramp_loss_s = sum(loss.lost_pct for loss in causes if loss.cause == "ramp_up") * total_s / 100
        unseen_loss_s = max(float(max_ramp_loss_s) - seen_ramp_loss_s, 0)
        max_lost_s = min(float(lost_s.sum()) + unseen_loss_s, total_s * (1 - mhz.min() / self.full_mhz))
        full_busy_s = np.where(self._is_below, 0, busy_s)
        capped_s = {cause: full_busy_s[self._limiting_reasons & bits > 0].sum() for cause, bits in _CAUSE_BITS.items()}
        capped_by = max(capped_s, key=capped_s.__getitem__)
        is_capped = capped_s[capped_by] > max(0.5 * full_busy_s.sum(), 0.1 * total_s)
        status: Any = "unaffected"
        if sum(loss.lost_pct for loss in causes) >= 100 * MIN_LOSS_FRACTION:
            status = "stuck" if causes[0].cause == "stuck" else "slowed"
        elif is_capped or unseen_loss_s >= MIN_LOSS_FRACTION * total_s:
            status = "capped" if is_capped else "unresolved"
        return ClockVerdict(
            status=status,
            full_clock_mhz=self.full_mhz,
            max_lost_pct=None if is_capped else 100 * max(max_lost_s, 0) / total_s,
            max_lost_s=max(max_lost_s, 0) if self._readings.has_times and not is_capped else None,
            causes=causes,
            capped_by=capped_by if is_capped else None,
        )


@dataclass(kw_only=True)
class LogDetails:
    """What only a log's `GpuResult` has. The segmentation and the ramps are those of the SM clock."""

    format: str
    file_notes: Sequence[str]  # those of the result's notes that are about the whole file
    readings: Readings
    sensor_refresh_s: float  # or its upper bound, whatever the time between rows
    activity: Activity | None
    loads: Sequence[Load]
    segmentation: Segmentation
    ramps: Sequence[Ramp]
    groups: Sequence[RampGroup]
    verdict: ClockVerdict = ClockVerdict(status="unknown")  # noqa: RUF009 (immutable)
    held_times_s: Sequence[float] = ()  # the idle gaps in which the clock did not fall

    def iterate_segments(self, path: Path) -> Iterator[TraceSegment]:
        """Return one segment per section. Loads are placed where the log shows them, like the readings."""
        if not self.readings.has_times:
            raise InputError(f"{path} has no timestamps; give the time between its rows with --interval")
        return (self._build_segment(*item) for item in enumerate(self.readings.timeline.iterate_sections()))

    def _build_segment(self, section: int, rows: slice) -> TraceSegment:
        t_s = self.readings.timeline.t_s[rows]
        columns = ((name, values[rows], values[rows] >= 0) for name, values in self.readings.values.items())
        series = [Series(name, t_s[is_valid], values[is_valid]) for name, values, is_valid in columns]
        first, end = (bisect_left(self.loads, index, key=lambda load: load.section) for index in (section, section + 1))
        phases = [Phase("load", load.start.high, max(load.end.high, load.start.high)) for load in self.loads[first:end]]
        return TraceSegment("default", f"recording {section + 1}", series, phases)


def _iterate_ramp_results(
    log: LogDetails, segmentation: Segmentation, groups: Sequence[RampGroup], domain: Domain
) -> Iterator[RampResult]:
    """Yield a result for each group. Only the main group of a kind has metrics."""
    for index, group in enumerate(groups):
        is_main = index == 0 or groups[index - 1].kind != group.kind
        if not (timing := time_group(segmentation, group, log.sensor_refresh_s, is_main)):
            continue
        observed_count, count = len(timing.observations), len(group.ramps)
        notes = [f"timed on {observed_count} of {count}"] if observed_count < count else []
        if not timing.has_trigger:
            notes.append("from the first movement")
        # The times of a ramp that has a cause count from that cause, so they are omitted where it has no time.
        has_metrics = is_main and log.readings.has_times and timing.has_trigger == (group.kind in _FIRST_PARTS)
        yield RampResult(
            name=group.kind,
            domain=domain,
            sensor="nvml",
            shape=timing.estimate.shape,
            from_mhz=group.from_mhz,
            to_mhz=group.to_mhz,
            count=count,
            observations=timing.observations,
            metrics=_make_ramp_metrics(group.kind, domain, timing.estimate, "; ".join(notes) or None)
            if has_metrics
            else (),
        )


def analyse_log(contents: LogContents, path: Path) -> list[GpuResult]:
    """Return a result for each GPU of the log or recording at `path`."""
    return [_analyse_readings(readings, contents, path) for readings in contents.gpus]


def _analyse_readings(readings: Readings, contents: LogContents, path: Path) -> GpuResult:
    timeline, mhz, power_w = readings.timeline, readings.values["sm_mhz"], readings.get_filled("power_w")
    refresh = estimate_log_refresh(timeline, mhz, power_w)
    refresh_s = refresh.value or MAX_REFRESH_S
    shortest_refresh_s = refresh_s if refresh.status == "measured" else min(refresh_s, _SHORTEST_NVML_REFRESH_S)
    resolution_s = max(shortest_refresh_s, timeline.interval_s)
    utilisation_pct = readings.get_filled("utilisation_pct")
    activity = detect_activity(timeline, mhz, utilisation_pct, power_w, refresh_s, readings.power_is_instant)
    loads, is_busy = (find_loads(timeline, activity), activity.is_busy) if activity else ([], None)
    segmentation = segment_clock(timeline, mhz, resolution_s, is_busy)
    ramps = find_ramps(segmentation, activity, loads)
    log = LogDetails(
        format=contents.format,
        file_notes=contents.notes,
        readings=readings,
        sensor_refresh_s=refresh_s,
        activity=activity,
        loads=loads,
        segmentation=segmentation,
        ramps=ramps,
        groups=group_ramps(segmentation, ramps),
    )
    ramp_results = list(_iterate_ramp_results(log, segmentation, log.groups, "sm"))
    memory_mhz = readings.get_filled("memory_mhz")
    if memory_mhz is not None and are_distinct_levels(memory_mhz.min(), memory_mhz.max()):
        memory = segment_clock(timeline, memory_mhz, resolution_s, is_busy)
        ramp_results += _iterate_ramp_results(
            log, memory, group_ramps(memory, find_ramps(memory, activity, loads)), "memory"
        )

    metrics = [metric for ramp in ramp_results for metric in ramp.metrics]
    if activity:
        analysis = _LoadAnalysis(log, activity)
        metrics += analysis.iterate_metrics()
        log.verdict, log.held_times_s = analysis.verdict, analysis.held_times_s
    if readings.has_times:
        metrics.append(_make_log_metric("nvml.refresh", "s", refresh))
    temperatures_c, duration_s = (
        readings.get_filled("temperature_c"),
        timeline.duration_s if readings.has_times else None,
    )
    return GpuResult(
        path=path,
        source="log",
        index=readings.index,
        name=readings.name,
        driver=readings.driver,
        label=contents.label,
        fingerprint=readings.fingerprint,
        started=readings.started,
        refresh_s=max(refresh_s, timeline.interval_s) if readings.has_times else None,
        temperature_c=None if temperatures_c is None else float(np.median(temperatures_c)),
        samples=SampleSummary(len(mhz), float(mhz.min()), float(mhz.max()), duration_s),
        settings=Settings.from_environment(readings.environment),
        environment=readings.environment,
        notes=[*contents.notes, *readings.notes],
        conditions={"default": ConditionResult("default")},
        metrics=metrics,
        ramps=ramp_results,
        log=log,
    )
