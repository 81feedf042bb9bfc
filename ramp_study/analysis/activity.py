"""When a log was sampled, how often its sensor updates, and when its GPU was under load."""

import itertools
import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Literal, NamedTuple

import numpy as np
from numpy.typing import NDArray

from ramp_study.analysis.periods import MAX_REFRESH_S, MIN_REFRESH_S
from ramp_study.analysis.statistics import Interval, estimate_mean
from ramp_study.analysis.trace import Floats
from ramp_study.core.metric import Estimate

Rows = NDArray[np.intp]
Mask = NDArray[np.bool_]

_MIN_PAUSE_S, _MIN_PAUSE_ROWS = 5.0, 10
_MIN_LIFETIME_COUNT = 8
_TIMER_JITTER, _TIMER_DRIFT = 0.05, 0.001  # as fractions of one period, and of the elapsed time
_MIN_EDGE_COUNT = 6

POWER_AVERAGING_S = 1.1  # NVML's power is a mean over a second on most GPUs
_BUSY_PCT = 15.0  # beside real load, context creation or a desktop shows as a few per cent
_MAX_BACKGROUND_PCT = 30.0
_HEAVY_PCT = 70.0  # under a lighter load, a low clock may be the governor's choice
# Idle power varies by a third on some GPUs, so a load must exceed the first ratio. It lasts while above the second.
_LOAD_POWER_RATIO, _LOAD_END_POWER_RATIO, _LOAD_POWER_MARGIN_W = 1.4, 1.2, 5.0
_MAX_IDLE_POWER_W = 200.0
_HIGH_CLOCK_FRACTION, _ACTIVE_CLOCK_FRACTION = 0.8, 0.75  # of the peak clock; of that high clock
_HEAVY_POWER_FRACTION = 0.75
IDLE_RANGE_FRACTION, _RAISED_RANGE_FRACTION = 0.1, 0.8  # of the clock's range in the log, from its lowest value
_REGULATED_POWER_TOLERANCE, _MIN_REGULATED_ROWS, _MIN_REGULATED_CLOCKS = 0.002, 20, 4


@dataclass(frozen=True)
class Timeline:
    """Non-decreasing times from 0. A pause or a wall-clock change is removed, and starts a new section."""

    t_s: Floats
    section_rows: Rows  # the first row of each section
    interval_s: float  # the median
    duration_s: float  # of all sections, by their timestamps

    @classmethod
    def from_timestamps(cls, timestamps_s: Floats) -> "Timeline":
        gaps_s = np.diff(timestamps_s).round(6)
        interval_s = float(np.median(gaps_s[gaps_s > 0])) if (gaps_s > 0).any() else 1.0
        is_break = (gaps_s < 0) | (gaps_s > max(_MIN_PAUSE_S, _MIN_PAUSE_ROWS * interval_s))
        duration_s = round(float(gaps_s[~is_break].sum()), 6)
        gaps_s[is_break] = interval_s
        section_rows = np.append(0, np.flatnonzero(is_break) + 1)
        if gaps_s.any() and not gaps_s.all():
            gaps_s = _spread_repeated_timestamps(np.append(gaps_s, interval_s), section_rows)[:-1]
            interval_s = float(np.median(gaps_s))
        return cls(np.append(0.0, np.cumsum(gaps_s)), section_rows, interval_s, duration_s)

    @cached_property
    def boundaries_s(self) -> Floats:
        """The start of each row's interval, and the end of the last."""
        return np.append(self.t_s, self.t_s[-1] + self.interval_s)

    def iterate_sections(self) -> Iterator[slice]:
        return itertools.starmap(slice, itertools.pairwise([*self.section_rows.tolist(), len(self.t_s)]))

    def get_sections(self, rows: Rows) -> Rows:
        return np.searchsorted(self.section_rows, rows, side="right") - 1

    def find_rows(self, times_s: Floats) -> Rows:
        """Return the last row at or before each time, or row 0."""
        return np.maximum(np.searchsorted(self.t_s, times_s, side="right") - 1, 0)

    def count_rows(self, duration_s: float) -> int:
        return round(duration_s / self.interval_s)

    def find_runs(self, mask: Mask) -> tuple[Rows, Rows]:
        """Return the first row and the exclusive end row of each run of True within a section."""
        boundaries = np.union1d(np.flatnonzero(np.diff(mask)) + 1, self.section_rows)
        is_true = mask[boundaries]
        return boundaries[is_true], np.append(boundaries[1:], len(mask))[is_true]


def _spread_repeated_timestamps(gaps_s: Floats, section_rows: Rows) -> Floats:
    """Divide the time to the next timestamp evenly among the rows that share a coarse one."""
    last_rows = np.flatnonzero(gaps_s)
    row_counts = np.diff(last_rows, prepend=-1)
    intervals_s = gaps_s[last_rows] / row_counts
    # A section covers only part of its first timestamp's time, and of its last's.
    first_groups = np.searchsorted(last_rows, section_rows)
    partial_groups = np.append(first_groups, first_groups - 1)
    intervals_s[partial_groups] = np.minimum(intervals_s[partial_groups], np.median(np.repeat(intervals_s, row_counts)))
    return np.repeat(intervals_s, row_counts)


def sum_ranges(values: Floats | Mask, first_rows: Rows, end_rows: Rows) -> Floats:
    """Return the sum of `values` over each range of rows."""
    totals: Floats = np.append(0.0, np.cumsum(values))
    return totals[end_rows] - totals[first_rows]


def mask_ranges(row_count: int, first_rows: Rows, end_rows: Rows) -> Mask:
    """Return True for the rows within any of the ranges."""
    changes = np.bincount(first_rows, minlength=row_count + 1) - np.bincount(end_rows, minlength=row_count + 1)
    return np.cumsum(changes[:-1]) > 0


class _Lifetimes(NamedTuple):
    """How long each value of a column lasted, for the values whose start and end were both logged."""

    values: Floats
    observed_s: Floats  # from the first row of the value to the first row of the next
    min_s: Floats  # the limits that the adjacent polls allow
    max_s: Floats

    @property
    def refresh_bound_s(self) -> float:
        """No value is replaced sooner than the sensor's update period. A percentile tolerates late timestamps."""
        if not len(self.values):
            return MAX_REFRESH_S
        return min(float(np.quantile(self.max_s, 0.01, method="lower")), MAX_REFRESH_S)


def _measure_lifetimes(timeline: Timeline, values: Floats) -> _Lifetimes:
    change_rows = np.flatnonzero(np.diff(values)) + 1
    first_rows, end_rows, t_s = change_rows[:-1], change_rows[1:], timeline.t_s
    is_same_section = timeline.get_sections(first_rows - 1) == timeline.get_sections(end_rows)
    first_rows, end_rows = first_rows[is_same_section], end_rows[is_same_section]
    return _Lifetimes(
        values=values[first_rows],
        observed_s=t_s[end_rows] - t_s[first_rows],
        min_s=t_s[end_rows - 1] - t_s[first_rows],
        max_s=t_s[end_rows] - t_s[first_rows - 1],
    )


def _estimate_update_period_s(lifetimes_s: Floats, interval_s: float) -> float | None:
    """Return the update period of a column that changes at most updates, if the polls are frequent enough."""
    if len(lifetimes_s) < _MIN_LIFETIME_COUNT:
        return None
    # Polling rounds each lifetime up or down to whole intervals, and the mean undoes that.
    short_s = np.quantile(lifetimes_s, 0.2)
    single_periods_s = lifetimes_s[lifetimes_s < max(short_s + 1.5 * interval_s, 1.2 * short_s)]
    period_s = float(single_periods_s.mean())
    is_resolved = period_s > 1.8 * interval_s and np.mean(single_periods_s < 0.9 * period_s - 1.2 * interval_s) < 0.1
    is_typical = len(single_periods_s) >= len(lifetimes_s) / 2
    return period_s if is_resolved and is_typical and period_s < 1.05 * MAX_REFRESH_S else None


def estimate_log_refresh(timeline: Timeline, mhz: Floats, power_w: Floats | None) -> Estimate:
    """Estimate the sensor's update period from `power_w`, which changes at nearly every update.

    Return an upper bound if under 75% of the changes in `mhz` coincide with those of `power_w`.
    """
    clock = _measure_lifetimes(timeline, mhz)
    bound_s = min(clock.refresh_bound_s, _find_longest_common_period_s(clock))
    change_rows = np.flatnonzero(np.diff(mhz))
    if power_w is not None and len(change_rows):
        period_s = _estimate_update_period_s(_measure_lifetimes(timeline, power_w).observed_s, timeline.interval_s)
        if period_s and MIN_REFRESH_S <= period_s <= 1.05 * clock.refresh_bound_s:
            # An update may fall between the two reads of one row.
            coincides = power_w[np.maximum(change_rows - 1, 0)] != power_w[np.minimum(change_rows + 2, len(mhz) - 1)]
            multiples = np.unique(np.rint(clock.observed_s / period_s))
            is_slower = bound_s > 1.9 * period_s and len(multiples) >= _MIN_LIFETIME_COUNT / 2 and multiples[0] > 1
            if coincides.mean() >= 0.75 and not is_slower:
                return estimate_mean([period_s])  # adjacent lifetimes share a poll, so they are not independent
            bound_s = max(bound_s, period_s)
    bound_s = max(bound_s, min(timeline.interval_s, MAX_REFRESH_S))
    return Estimate(status="upper_bound", value=bound_s, n=len(clock.values))


def _find_longest_common_period_s(lifetimes: _Lifetimes) -> float:
    """Return the longest period of which nearly every lifetime could be a multiple, however coarse the polls."""
    # Equal lifetimes, as under periodic load, count once. A long one constrains the period very little.
    indices = np.unique(lifetimes.observed_s.round(1), return_index=True)[1]
    indices = indices[lifetimes.observed_s[indices] < 30]
    if len(indices) < _MIN_LIFETIME_COUNT / 2:
        return math.inf
    drift_s = _TIMER_DRIFT * lifetimes.observed_s[indices]
    min_s, max_s = lifetimes.min_s[indices] - drift_s, lifetimes.max_s[indices] + drift_s
    periods_s = np.exp(np.arange(math.log(1.02 * MAX_REFRESH_S), math.log(MIN_REFRESH_S), -_TIMER_DRIFT))[:, None]
    jitter_s = _TIMER_JITTER * periods_s
    fits = ((max_s + jitter_s) // periods_s * periods_s >= min_s - jitter_s).mean(axis=1) >= 0.85
    return float(periods_s[fits.argmax(), 0]) if fits.any() else math.inf


@dataclass(frozen=True, kw_only=True)
class Activity:
    """The load in each row, and how late the log shows it."""

    evidence: Literal["utilisation", "power"]
    busy_fraction: Floats
    is_busy: Mask
    is_heavy: Mask
    max_start_lag_s: float
    end_lag: Interval
    mean_lag_s: float = 0.0  # behind the clock's reading, where that is known


def detect_activity(
    timeline: Timeline,
    mhz: Floats,
    utilisation_pct: Floats | None,
    power_w: Floats | None,
    refresh_s: float,
    power_is_instant: bool,
) -> Activity | None:
    """Detect load from utilisation, or from power where utilisation is missing or shows none."""
    activity = None
    if utilisation_pct is not None:
        activity = _detect_from_utilisation(timeline, mhz, utilisation_pct, refresh_s)
    if power_w is not None and (utilisation_pct is None or not utilisation_pct.any()):
        return _detect_from_power(timeline, mhz, power_w, refresh_s, power_is_instant) or activity
    return activity


def _choose_busy_threshold_pct(mhz: Floats, utilisation_pct: Floats) -> float:
    """Return the utilisation that separates load from the background, which is what shows at the lowest clock."""
    low_mhz, high_mhz = np.quantile(mhz, [0.02, 0.999])
    is_raised = mhz > low_mhz + max(0.2 * (high_mhz - low_mhz), 0.05 * high_mhz)
    background_pct = float(np.quantile(utilisation_pct[~is_raised], 0.75))
    peak_pct = float(np.quantile(utilisation_pct[is_raised] if is_raised.any() else utilisation_pct, 0.999))
    above_background_pct = 1.5 * background_pct + 2
    if background_pct <= _MAX_BACKGROUND_PCT and peak_pct >= 1.5 * above_background_pct:
        return max(above_background_pct, _BUSY_PCT * peak_pct / 100)
    return _BUSY_PCT


def _detect_from_utilisation(timeline: Timeline, mhz: Floats, utilisation_pct: Floats, refresh_s: float) -> Activity:
    """Utilisation is the busy fraction of a window, and is shown from that window's end until the next one's."""
    threshold_pct, peak_pct = _choose_busy_threshold_pct(mhz, utilisation_pct), utilisation_pct.max()
    lifetimes = _measure_lifetimes(timeline, utilisation_pct)
    is_partial = (lifetimes.values > 0) & (lifetimes.values < 100)
    measured_window_s = _estimate_update_period_s(lifetimes.observed_s[is_partial], timeline.interval_s) or 0.0
    window_s = measured_window_s or lifetimes.refresh_bound_s
    edges_s = _measure_edge_durations_s(timeline, utilisation_pct <= 2, utilisation_pct >= 0.95 * peak_pct)
    if len(edges_s) and peak_pct >= _HEAVY_PCT:
        if len(edges_s) >= _MIN_EDGE_COUNT and not edges_s.any():
            window_s = measured_window_s = 0.0  # a window would have shown some edge as a partial value
        window_s = min(max(window_s, float(edges_s.min())), MAX_REFRESH_S)
    return Activity(
        evidence="utilisation",
        busy_fraction=utilisation_pct / 100,
        is_busy=utilisation_pct >= threshold_pct,
        is_heavy=utilisation_pct >= _HEAVY_PCT,
        max_start_lag_s=refresh_s + (1 + threshold_pct / max(peak_pct, threshold_pct)) * window_s,
        end_lag=Interval(measured_window_s / 2, refresh_s + 2 * window_s),
        mean_lag_s=measured_window_s / 2,
    )


def _detect_from_power(
    timeline: Timeline, mhz: Floats, power_w: Floats, refresh_s: float, is_instant: bool
) -> Activity | None:
    """A high clock draws power by itself, so load is only what exceeds the idle power at that clock.

    Return None unless the log shows a high clock both with and without load, or more power than any GPU idles at.
    """
    lags_s = (0.0, POWER_AVERAGING_S / 2, POWER_AVERAGING_S + timeline.interval_s)
    recent_mhz = [delay_rows(mhz, timeline.count_rows(lag_s)) for lag_s in lags_s]
    low_mhz, high_mhz = float(mhz.min()), _HIGH_CLOCK_FRACTION * float(np.quantile(mhz, 0.999))
    lowest_recent_mhz = np.min(recent_mhz, axis=0)
    if not (is_active := lowest_recent_mhz >= _ACTIVE_CLOCK_FRACTION * high_mhz).any():
        return None
    # Power grows at most with the cube of the clock, so a reading somewhat below the high clock bounds it too.
    scale = (high_mhz / lowest_recent_mhz[is_active]).clip(1)
    bounds_w = power_w[is_active] * np.where(scale > 1, (scale / _HIGH_CLOCK_FRACTION) ** 3, 1)
    high_idle_w = min(float(np.quantile(bounds_w, 0.005)), _MAX_IDLE_POWER_W)
    low_idle_w = min(float(np.quantile(power_w, 0.005)), high_idle_w)
    idle_w = np.full(len(mhz), high_idle_w)
    if low_mhz < high_mhz:
        # Idle power jumps with the P-state and not in proportion to the clock, so it is highest from mid-range on.
        idle_w = np.interp(np.max(recent_mhz, axis=0), (low_mhz, (low_mhz + high_mhz) / 2), (low_idle_w, high_idle_w))
    first_rows, end_rows = timeline.find_runs(power_w > _LOAD_END_POWER_RATIO * idle_w + _LOAD_POWER_MARGIN_W)
    is_load = sum_ranges(power_w > _LOAD_POWER_RATIO * high_idle_w + _LOAD_POWER_MARGIN_W, first_rows, end_rows) > 0
    if not (is_busy := mask_ranges(len(mhz), first_rows[is_load], end_rows[is_load])).any():
        return None
    median_w, peak_w = np.quantile(power_w[is_busy], [0.5, 0.95])
    edges_s = _measure_edge_durations_s(timeline, power_w <= 1.15 * idle_w, power_w >= 0.85 * median_w)
    is_instant |= len(edges_s) >= _MIN_EDGE_COUNT and bool(np.mean(edges_s == 0) >= 0.5)
    lag_s = refresh_s if is_instant else refresh_s + POWER_AVERAGING_S
    return Activity(
        evidence="power",
        busy_fraction=is_busy.astype(float),
        is_busy=is_busy,
        is_heavy=is_busy & (power_w >= _HEAVY_POWER_FRACTION * peak_w),
        max_start_lag_s=lag_s,
        end_lag=Interval(0, lag_s),
    )


def find_regulated_power_w(power_w: Floats, mhz: Floats) -> float | None:
    """Return the power limit that rows of heavy load reveal: a flat top, under which only the clock moves."""
    if len(power_w) < _MIN_REGULATED_ROWS:
        return None
    low_w, median_w, high_w, peak_w = np.quantile(power_w, [0.4, 0.6, 0.8, 0.95], method="lower")
    is_flat = high_w - low_w <= _REGULATED_POWER_TOLERANCE * median_w and median_w >= 0.97 * peak_w > 0
    is_at_top = np.abs(power_w - median_w) <= _REGULATED_POWER_TOLERANCE * median_w
    # Power that never varies is a coarse sensor's, and proves nothing.
    if is_flat and np.ptp(power_w[is_at_top]) > 0 and len(np.unique(mhz[is_at_top])) >= _MIN_REGULATED_CLOCKS:
        return float(median_w)
    return None


def delay_rows[T: np.generic](values: NDArray[T], row_count: int) -> NDArray[T]:
    """Return, for each row, the value `row_count` rows earlier, or the first value."""
    row_count = min(row_count, len(values))
    return np.append(np.full(row_count, values[0]), values[:-row_count]) if row_count else values


def _measure_edge_durations_s(timeline: Timeline, is_low: Mask, is_high: Mask) -> Floats:
    """Return, for each change between low and high, how long the intermediate rows lasted."""
    rows = np.flatnonzero(is_low != is_high)
    crossings = np.flatnonzero(np.diff(is_high[rows]))
    return timeline.t_s[rows[crossings + 1]] - timeline.t_s[rows[crossings] + 1]


class Load(NamedTuple):
    """One run of busy rows. `start` and `end` bound the true times, given the lag of the evidence."""

    first_row: int
    end_row: int  # exclusive
    section: int
    start: Interval
    end: Interval
    has_start: bool  # False if the section begins under this load
    has_end: bool
    is_heavy: bool  # in most of its rows
    busy_s: float

    @property
    def min_duration_s(self) -> float:
        return self.end.low - self.start.high


def find_loads(timeline: Timeline, activity: Activity) -> list[Load]:
    t_s = timeline.t_s
    first_rows, end_rows = timeline.find_runs(activity.is_busy)
    has_start = ~np.isin(first_rows, timeline.section_rows)
    has_end = ~np.isin(end_rows, timeline.section_rows) & (end_rows < len(t_s))
    earliest_starts_s = t_s[np.maximum(first_rows - 1, 0)] - activity.max_start_lag_s
    last_times_s = t_s[end_rows - 1]
    earliest_ends_s = np.where(
        has_end, np.maximum(last_times_s - activity.end_lag.high, earliest_starts_s), last_times_s
    )
    latest_ends_s = np.where(has_end, timeline.boundaries_s[end_rows] - activity.end_lag.low, last_times_s)
    fields = (
        first_rows.tolist(),
        end_rows.tolist(),
        timeline.get_sections(first_rows).tolist(),
        map(Interval, earliest_starts_s.tolist(), t_s[first_rows].tolist()),
        map(Interval, earliest_ends_s.tolist(), latest_ends_s.tolist()),
        has_start.tolist(),
        has_end.tolist(),
        (2 * sum_ranges(activity.is_heavy, first_rows, end_rows) >= end_rows - first_rows).tolist(),
        sum_ranges(activity.busy_fraction * np.diff(timeline.boundaries_s), first_rows, end_rows).tolist(),
    )
    return list(map(Load, *fields))


def select_workload_rows(activity: Activity, loads: Sequence[Load], mhz: Floats) -> Mask:
    """Return the rows whose utilisation is the workload's, and not a desktop's at the idle clock."""
    if not loads:
        return activity.is_busy
    if not any(load.is_heavy for load in loads):
        is_raised: Mask = mhz > mhz.min() + _RAISED_RANGE_FRACTION * np.ptp(mhz)
        return activity.is_busy | is_raised
    is_foreground = activity.is_heavy | (activity.is_busy & (mhz > mhz.min() + IDLE_RANGE_FRACTION * np.ptp(mhz)))
    first_rows, end_rows = np.array([(load.first_row, load.end_row) for load in loads]).T
    is_workload = sum_ranges(is_foreground, first_rows, end_rows) > 0
    if activity.evidence == "power":
        # The row after a load still shows part of its power, while the clock may already have fallen.
        end_rows = end_rows - (~activity.is_heavy[end_rows - 1] & (end_rows - first_rows > 1))
    return mask_ranges(len(mhz), first_rows[is_workload], end_rows[is_workload])


def list_held_times_s(timeline: Timeline, loads: Sequence[Load], is_below: Mask) -> list[float]:
    """Return the idle gaps throughout which no row `is_below` the full clock."""
    section_ends_s = timeline.t_s[np.append(timeline.section_rows[1:], len(timeline.t_s)) - 1]
    ends_s = np.minimum(
        [*(load.start.low for load in loads[1:]), np.inf], section_ends_s[[load.section for load in loads]]
    )
    starts_s = np.array([load.end.high for load in loads])
    below_counts = np.append(0, np.cumsum(is_below))
    is_held = below_counts[timeline.find_rows(ends_s) + 1] == below_counts[timeline.find_rows(starts_s)]
    return [float(gap_s) for gap_s in (ends_s - starts_s)[is_held & (ends_s > starts_s)]]
