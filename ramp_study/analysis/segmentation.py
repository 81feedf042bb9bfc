"""Segments a clock into constant levels against its own noise, and finds the clock that a load sustains."""

from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import numpy as np

from ramp_study.analysis.activity import Mask, Rows, Timeline, mask_ranges, sum_ranges
from ramp_study.analysis.trace import Floats, Trace, get_min_amplitude_mhz, get_tolerance_mhz

MIN_SETTLED_S = 0.3  # longer than a governor period
_MIN_SUSTAINED_READINGS = 3
_MAX_JITTER_FRACTION = 0.25  # of the level: a larger change is never jitter
_SHORT_LEVEL_READINGS, _SHORT_LEVEL_FACTOR = 2, 3.0  # such a level must differ by this many minimum amplitudes
_NOISE_BLOCK_READINGS = 12
_NOISE_BANDS_PER_OCTAVE = 2
_MEDIAN_DIFFERENCE_PER_SIGMA = 0.954  # of two independent normal readings
_MAX_FLICKER_READINGS, _FLICKER_WINDOW_READINGS, _MIN_FLICKER_SPIKES = 3, 30, 2
_MIN_PAIRED_SPIKE_RATE = 0.005
_ALTERNATION_WINDOW_READINGS, _MIN_ALTERNATION_RATE = 20, 0.22  # each side; large changes per reading


class Alternation(NamedTuple):
    """A clock that switches between two values about as fast as the log samples it."""

    low_mhz: float
    high_mhz: float
    is_active: Mask  # by row
    fraction: float  # of the rows


@dataclass(frozen=True, kw_only=True)
class Segmentation:
    """Level i covers the rows from `first_rows[i]` to `first_rows[i + 1]`, and never spans two sections."""

    timeline: Timeline
    resolution_s: float  # the duration of one independent reading
    reading_rows: Rows  # the first row of each sensor update
    first_rows: Rows  # ends with the row count
    levels_mhz: Floats  # time-weighted medians, so each is a value that the clock had
    filtered_mhz: Floats  # by row, without spikes and flicker
    min_amplitude_mhz: float
    alternation: Alternation | None

    @cached_property
    def durations_s(self) -> Floats:
        return np.diff(self.timeline.boundaries_s[self.first_rows])

    @cached_property
    def row_levels_mhz(self) -> Floats:
        return self.expand_to_rows(self.levels_mhz)

    @cached_property
    def is_sustained(self) -> Mask:
        """By level. In a log with no level that long, the longest ones count."""
        min_duration_s = max(MIN_SETTLED_S, (_MIN_SUSTAINED_READINGS - 0.5) * self.resolution_s)
        return self.durations_s >= min(min_duration_s, 0.75 * self.durations_s.max())

    def expand_to_rows[T: np.generic](self, level_values: np.typing.NDArray[T]) -> np.typing.NDArray[T]:
        return np.repeat(level_values, np.diff(self.first_rows))

    def sum_by_level(self, row_values: Floats) -> Floats:
        return np.add.reduceat(row_values, self.first_rows[:-1])


def segment_clock(timeline: Timeline, mhz: Floats, resolution_s: float, is_busy: Mask | None) -> Segmentation:
    """Segment `mhz`. `is_busy` only keeps a short excursion that coincides with a change of load from being a spike."""
    reading_rows = _find_reading_rows(timeline, mhz, resolution_s)
    boundary_rows = np.append(reading_rows, len(mhz))
    raw_mhz = mhz[reading_rows]
    is_reading_busy = np.zeros(len(raw_mhz), dtype=bool) if is_busy is None else is_busy[reading_rows]
    is_section_start = np.zeros(len(raw_mhz), dtype=bool)
    is_section_start[np.searchsorted(reading_rows, timeline.section_rows)] = True

    filtered_mhz = _filter_spikes(raw_mhz, is_reading_busy)
    min_amplitude_mhz = get_min_amplitude_mhz(float(filtered_mhz.max()))
    spikes_mhz = np.where(_is_large_change(raw_mhz, filtered_mhz, min_amplitude_mhz), raw_mhz - filtered_mhz, 0)
    if np.count_nonzero(spikes_mhz) >= _MIN_FLICKER_SPIKES:
        # Where spikes occur, the first and last readings may be spikes too, unless the load changes there.
        for end, inner in ((0, 2), (-1, -3)):
            # A log usually starts just before its workload, so one row at the idle clock is real.
            is_idle_clock = raw_mhz[end] < min(raw_mhz[inner] / 2, raw_mhz.min() + min_amplitude_mhz)
            if is_reading_busy[end] == is_reading_busy[inner] and not is_idle_clock:
                filtered_mhz[end] = np.median(raw_mhz[:3] if end == 0 else raw_mhz[-3:])
    noise_mhz = _estimate_noise_mhz(raw_mhz)
    starts = _merge_readings(filtered_mhz, noise_mhz, min_amplitude_mhz, is_section_start)
    if spikes_mhz.any() and _remove_flicker(filtered_mhz, starts, spikes_mhz, is_reading_busy):
        starts = _merge_readings(filtered_mhz, noise_mhz, min_amplitude_mhz, is_section_start)

    row_counts = np.diff(boundary_rows)
    return Segmentation(
        timeline=timeline,
        resolution_s=resolution_s,
        reading_rows=reading_rows,
        first_rows=np.append(reading_rows[starts], len(mhz)),
        levels_mhz=compute_weighted_medians(filtered_mhz, np.diff(timeline.boundaries_s[boundary_rows]), starts),
        filtered_mhz=np.repeat(filtered_mhz, row_counts),
        min_amplitude_mhz=min_amplitude_mhz,
        alternation=_find_alternation(raw_mhz, spikes_mhz, min_amplitude_mhz, row_counts),
    )


def _find_reading_rows(timeline: Timeline, mhz: Floats, resolution_s: float) -> Rows:
    """Return one row per sensor update, so that a value that many polls repeat counts once."""
    if resolution_s < 1.2 * timeline.interval_s:
        return np.arange(len(mhz))
    run_rows = np.union1d(np.flatnonzero(np.diff(mhz)) + 1, timeline.section_rows)
    row_counts = np.diff(run_rows, append=len(mhz))
    durations_s = np.diff(timeline.boundaries_s[np.append(run_rows, len(mhz))])
    counts = np.rint(durations_s / resolution_s).astype(np.intp).clip(1, row_counts)
    runs = np.repeat(np.arange(len(counts)), counts)
    offsets = np.arange(len(runs)) - (np.cumsum(counts) - counts)[runs]
    reading_rows: Rows = run_rows[runs] + offsets * row_counts[runs] // counts[runs]
    return reading_rows


def _is_large_change(first_mhz: Floats, second_mhz: Floats, min_amplitude_mhz: float) -> Mask:
    threshold_mhz = np.maximum(_MAX_JITTER_FRACTION * np.maximum(first_mhz, second_mhz), min_amplitude_mhz)
    return np.abs(first_mhz - second_mhz) > threshold_mhz


def _count_in_window(mask: Mask, before: int, after: int) -> Floats:
    indices = np.arange(len(mask))
    return sum_ranges(mask, (indices - before).clip(0), (indices + after + 1).clip(max=len(mask)))


def _filter_spikes(mhz: Floats, is_busy: Mask) -> Floats:
    """Apply a median of three, which leaves edges in place. Keep a one-reading peak that a short load explains."""
    filtered_mhz = mhz.copy()
    filtered_mhz[1:-1] = mhz[1:-1].clip(np.minimum(mhz[:-2], mhz[2:]), np.maximum(mhz[:-2], mhz[2:]))
    peaks = np.flatnonzero(filtered_mhz < (1 - _MAX_JITTER_FRACTION) * mhz)
    padded = np.pad(is_busy, 2)
    is_answer = (padded[peaks + 1] | padded[peaks + 2]) & ~padded[peaks] & ~padded[peaks + 4]
    filtered_mhz[peaks[is_answer]] = mhz[peaks[is_answer]]
    return filtered_mhz


def _estimate_noise_mhz(mhz: Floats) -> Floats:
    """Return each reading's standard deviation: the larger of that near it in time, and that at similar clocks.

    Both are medians of differences, so steps do not inflate them. A lag of 2 includes some correlated drift.
    """
    if len(mhz) < _NOISE_BLOCK_READINGS:
        return np.zeros(len(mhz))
    differences_mhz = np.pad(np.abs(mhz[2:] - mhz[:-2]), 1, mode="edge")
    steps_mhz = np.pad(np.diff(mhz), 2)
    is_rising, is_falling = (np.convolve(sign * steps_mhz > 0, np.ones(4, dtype=bool), "valid") for sign in (1, -1))
    differences_mhz[~(is_rising & is_falling)] = 0  # five monotonic readings are a ramp
    blocks_mhz = np.pad(differences_mhz, (0, -len(mhz) % _NOISE_BLOCK_READINGS), mode="reflect")
    medians_mhz = np.sort(blocks_mhz.reshape(-1, _NOISE_BLOCK_READINGS))[:, _NOISE_BLOCK_READINGS // 2 - 1]
    padded_mhz = np.pad(medians_mhz, 1, mode="edge")
    local_mhz = np.max([padded_mhz[:-2], medians_mhz, padded_mhz[2:]], axis=0)
    noise_mhz: Floats = np.repeat(local_mhz, _NOISE_BLOCK_READINGS)[: len(mhz)]
    bands = (_NOISE_BANDS_PER_OCTAVE * np.log2(mhz.max() / mhz)).astype(np.intp)
    for band in np.flatnonzero(np.bincount(bands) >= _NOISE_BLOCK_READINGS):
        in_band = bands == band
        noise_mhz[in_band] = noise_mhz[in_band].clip(np.median(differences_mhz[in_band]))
    return noise_mhz / _MEDIAN_DIFFERENCE_PER_SIGMA


def _merge_readings(mhz: Floats, noise_mhz: Floats, min_amplitude_mhz: float, is_section_start: Mask) -> Rows:
    """Return the first reading of each level, by bottom-up change-point detection with Ward's cost.

    Each pass merges every pair of adjacent segments that are indistinguishable and are each other's best match, so
    the total cost is linear in the reading count. Exact methods, such as PELT in ruptures, are quadratic in the length
    of a level, and take seconds for one of 30,000 readings.
    """
    starts = np.flatnonzero(is_section_start | (np.diff(mhz, prepend=0) != 0))
    totals_mhz = np.append(0.0, np.cumsum(mhz))
    while len(starts) > 1:
        boundaries, inner = np.append(starts, len(mhz)), starts[1:]
        counts = np.diff(boundaries)
        means_mhz = np.diff(totals_mhz[boundaries]) / counts
        steps_mhz, shorter_counts = np.abs(np.diff(means_mhz)), np.minimum(counts[:-1], counts[1:])
        # Two long segments must differ by 2 standard deviations, and a segment of 2 readings by 6.
        jitter_mhz = noise_mhz[inner] * (2 + np.sqrt(32 / shorter_counts))
        jitter_mhz = np.minimum(jitter_mhz, _MAX_JITTER_FRACTION * np.maximum(means_mhz[:-1], means_mhz[1:]))
        floor_mhz = min_amplitude_mhz * np.where(shorter_counts <= _SHORT_LEVEL_READINGS, _SHORT_LEVEL_FACTOR, 1)
        can_merge = (steps_mhz <= np.maximum(jitter_mhz, floor_mhz)) & ~is_section_start[inner]
        if not can_merge.any():
            break
        costs = steps_mhz**2 * counts[:-1] * counts[1:] / (counts[:-1] + counts[1:])
        costs += 1e-6 * (np.arange(len(costs)) % 2)  # breaks ties, which would otherwise merge one pair per pass
        costs = np.pad(np.where(can_merge, costs, np.inf), 1, constant_values=np.inf)
        is_merged = (costs[1:-1] < costs[:-2]) & (costs[1:-1] <= costs[2:])
        starts = np.append(0, inner[~is_merged])
    return starts


def _remove_flicker(mhz: Floats, starts: Rows, spikes_mhz: Floats, is_busy: Mask) -> bool:
    """Flatten short excursions among spikes of the same direction, in place. Return True if there were any."""
    first, end = starts[1:-1], starts[2:]
    before_mhz, excursions_mhz = mhz[first - 1], mhz[first] - mhz[first - 1]
    does_return = np.abs(mhz[end] - before_mhz) < np.abs(excursions_mhz) / 2
    window = (first - _FLICKER_WINDOW_READINGS).clip(0), (end + _FLICKER_WINDOW_READINGS).clip(max=len(mhz))
    spike_counts = np.where(
        excursions_mhz > 0, sum_ranges(spikes_mhz > 0, *window), sum_ranges(spikes_mhz < 0, *window)
    )
    has_load_change = sum_ranges(np.diff(is_busy, append=is_busy[-1]), (first - 3).clip(0), end) > 0
    is_flicker = (end - first <= _MAX_FLICKER_READINGS) & (spike_counts >= _MIN_FLICKER_SPIKES)
    if np.count_nonzero(spikes_mhz) >= max(_MIN_FLICKER_SPIKES, _MIN_PAIRED_SPIKE_RATE * len(mhz)):
        is_flicker |= end - first <= 2  # two spikes in a row
    is_flicker &= does_return & ~has_load_change & (first - starts[:-2] > 1)
    # Where excursions adjoin, the level between two of them is no excursion.
    for index in np.flatnonzero(is_flicker).tolist():
        if index == 0 or not is_flicker[index - 1]:
            mhz[first[index] : end[index]] = before_mhz[index]
        else:
            is_flicker[index] = False
    return bool(is_flicker.any())


def _find_alternation(
    mhz: Floats, spikes_mhz: Floats, min_amplitude_mhz: float, row_counts: Rows
) -> Alternation | None:
    if np.count_nonzero(spikes_mhz) < _MIN_FLICKER_SPIKES:
        return None
    window = _ALTERNATION_WINDOW_READINGS
    is_switch = np.append(False, _is_large_change(mhz[:-1], mhz[1:], min_amplitude_mhz))
    is_dense = _count_in_window(is_switch, window, window) >= _MIN_ALTERNATION_RATE * (2 * window + 1)
    is_dense &= _count_in_window(spikes_mhz != 0, window, window) > _MIN_FLICKER_SPIKES
    if len(switches := np.flatnonzero(is_switch & is_dense)) < window / 2:
        return None
    is_near = np.diff(switches) <= window
    is_active = np.repeat(mask_ranges(len(mhz), switches[:-1][is_near], switches[1:][is_near] + 1), row_counts)
    pairs_mhz = np.sort([mhz[switches - 1], mhz[switches]], axis=0)
    low_mhz = float(np.quantile(pairs_mhz[0], 0.25, method="lower"))
    high_mhz = float(np.quantile(pairs_mhz[1], 0.75, method="higher"))
    return Alternation(low_mhz, high_mhz, is_active, float(is_active.mean()))


def compute_weighted_medians(values: Floats, weights: Floats, starts: Rows) -> Floats:
    """Return the weighted median of each group of consecutive values. `starts` begins with 0."""
    runs = np.union1d(np.flatnonzero(np.diff(values)) + 1, starts)
    run_values: Floats = values[runs]
    run_weights = np.add.reduceat(weights, runs)
    groups = np.searchsorted(starts, runs, side="right") - 1
    order = np.argsort(groups * (run_values.max() + 1) + run_values)
    totals = np.append(0.0, np.cumsum(run_weights[order]))
    boundaries = np.append(np.searchsorted(runs, starts), len(runs))
    middles = np.searchsorted(totals, (totals[boundaries[:-1]] + totals[boundaries[1:]]) / 2) - 1
    indices: Rows = order[middles.clip(boundaries[:-1], boundaries[1:] - 1)]
    return run_values[indices]


def compute_sustained_clock_mhz(trace: Trace, start_s: float, end_s: float) -> float:
    """Return the time-weighted mean clock of the settled part of one load, dips included.

    The load's second half is always settled. The settled part starts earlier, at the first reading that is within
    the second half's interquartile range and that no higher clock than the second half's follows.

    Args:
        trace: A clock that covers the load. Either kind of sensor.
        start_s: The start of the load, on the trace's time axis.
        end_s: Its end, later than `start_s`.
    """
    # A sample-and-hold reading lasts until the next one; an averaging one covers the time since its own start.
    starts_s = trace.t_s if trace.refresh_s else trace.since_s
    ends_s = np.append(trace.t_s[1:], np.inf) if trace.refresh_s else trace.t_s
    middle_s = (start_s + end_s) / 2
    late_weights_s = ends_s.clip(middle_s, end_s) - starts_s.clip(middle_s, end_s)
    if not (is_late := late_weights_s > 0).any():
        return float(trace.at(np.array([end_s]))[0])
    late_mhz = trace.mhz[is_late]
    low_mhz, high_mhz = np.quantile(late_mhz, [0.25, 0.75], weights=late_weights_s[is_late], method="inverted_cdf")
    tolerance_mhz = get_tolerance_mhz(high_mhz)
    is_early = (ends_s > start_s) & (starts_s < middle_s)
    burst_end_s = ends_s[is_early & (trace.mhz > late_mhz.max() + tolerance_mhz)].max(initial=-np.inf)
    is_typical = (trace.mhz >= low_mhz - tolerance_mhz) & (trace.mhz <= high_mhz + tolerance_mhz)
    settled_s = max(start_s, starts_s[is_early & is_typical & (ends_s > burst_end_s)].min(initial=middle_s))
    return float(np.average(trace.mhz, weights=ends_s.clip(settled_s, end_s) - starts_s.clip(settled_s, end_s)))
