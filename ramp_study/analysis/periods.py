"""Finds the period and the phase of a timer from the times of its events."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from scipy.special import stdtrit

from ramp_study.analysis.edges import remove_glitches
from ramp_study.analysis.trace import Floats, Trace

# The NVML update periods that the driver permits, with a margin for the error of an estimate.
MIN_REFRESH_S, MAX_REFRESH_S = 0.09, 1.0

_JITTER_S = 0.003  # of a driver timer
_CHANGE_FRACTION = 0.011  # more than the jitter of a boosted clock
_CHANGE_MHZ = 8.0
_MIN_AGREEING_FRACTION = 0.8
_MAX_UNCERTAINTY = 1 / 6  # of a period: a less certain time gives no evidence


class EventTimes(NamedTuple):
    t_s: Floats
    error_s: Floats


class GovernorPeriod(NamedTuple):
    period_s: float
    error_s: float  # 95%
    anchor_s: float  # the time of its latest observed event
    event_count: int

    def get_phase(self, t_s: float) -> float:
        return (t_s - self.anchor_s) / self.period_s % 1


def find_clock_changes(trace: Trace) -> EventTimes:
    """Return when the true clock changed its level; a switch with several parts counts once."""
    trace = remove_glitches(trace)
    after = np.flatnonzero(np.abs(np.diff(trace.mhz)) > np.maximum(_CHANGE_MHZ, _CHANGE_FRACTION * trace.mhz[1:])) + 1
    low_s, high_s = trace.since_s[after - 1], trace.t_s[after]
    first = low_s - np.append(-np.inf, high_s[:-1]) > _JITTER_S
    return EventTimes((low_s + high_s)[first] / 2, (high_s - low_s)[first] / 2)


def find_common_period_s(groups: Sequence[EventTimes], min_count: int = 2) -> float | None:
    """Return the longest period of which nearly all the intervals within each group are multiples."""
    gaps_s = np.concatenate([np.diff(group.t_s) for group in groups] or [np.empty(0)])
    uncertainty_s = np.concatenate([group.error_s[1:] + group.error_s[:-1] for group in groups] or [np.empty(0)])
    is_usable = (gaps_s > 4 * _JITTER_S) & (uncertainty_s < _MAX_UNCERTAINTY * gaps_s)
    gaps_s, uncertainty_s = gaps_s[is_usable], uncertainty_s[is_usable] + _JITTER_S
    if len(gaps_s) < min_count:
        return None
    shortest_s = np.quantile(gaps_s, 0.1, method="lower")
    typical_s = np.median(gaps_s[gaps_s < 1.2 * shortest_s])
    for period_s in typical_s / np.arange(1, 7):
        counts = np.maximum(np.rint(gaps_s / period_s), 1)
        # A long gap magnifies the error of the candidate period, so only short ones vote.
        votes = (uncertainty_s <= _MAX_UNCERTAINTY * period_s) & (counts <= 12)
        agree = votes & (
            np.abs(gaps_s - counts * period_s) <= np.minimum(uncertainty_s * counts, _MAX_UNCERTAINTY * period_s)
        )
        if agree.sum() >= max(min_count, _MIN_AGREEING_FRACTION * votes.sum()):
            return float(gaps_s[agree].sum() / counts[agree].sum())
    return None


def find_governor_period(groups: Sequence[EventTimes]) -> GovernorPeriod | None:
    """Return a timer that runs through all `groups`, or None if their events only follow each group's start."""
    period_s = find_common_period_s(groups)
    if period_s is None:
        return None
    t_s, error_s = (np.concatenate(column) for column in zip(*groups, strict=True))
    is_precise = error_s + _JITTER_S <= _MAX_UNCERTAINTY * period_s
    t_s, uncertainty_s = t_s[is_precise], error_s[is_precise] + _JITTER_S
    # Count the periods from each event to the next, and refine the period as the count grows.
    counts, last = np.zeros(len(t_s)), 0
    for index in range(1, len(t_s)):
        counts[index] = counts[last] + round((t_s[index] - t_s[last]) / period_s)
        if abs(t_s[index] - t_s[last] - (counts[index] - counts[last]) * period_s) <= _MAX_UNCERTAINTY * period_s:
            last = index
            if counts[index] >= 8:
                period_s = (t_s[index] - t_s[0]) / counts[index]
    on_time = np.abs(t_s - t_s[0] - counts * period_s) <= _MAX_UNCERTAINTY * period_s
    if on_time.sum() < 3 or np.ptp(counts[on_time]) == 0:
        return None
    period_s, origin_s = np.polyfit(counts[on_time], t_s[on_time], 1, w=1 / (uncertainty_s[on_time] - _JITTER_S + 1e-3))
    residuals_s = t_s - origin_s - counts * period_s
    if np.mean(np.abs(residuals_s) <= uncertainty_s) < _MIN_AGREEING_FRACTION:
        return None
    degrees_of_freedom = int(on_time.sum()) - 2
    standard_error_s = (
        np.sqrt((residuals_s[on_time] ** 2).sum() / degrees_of_freedom / on_time.sum()) / counts[on_time].std()
    )
    anchor_s = origin_s + counts[on_time][-1] * period_s
    return GovernorPeriod(
        float(period_s),
        float(stdtrit(degrees_of_freedom, 0.975) * standard_error_s),
        float(anchor_s),
        degrees_of_freedom + 2,
    )
