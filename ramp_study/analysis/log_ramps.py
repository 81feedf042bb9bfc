"""The ramps of a log: transitions between clock levels, attributed to loads, grouped by their levels and timed."""

import math
from bisect import bisect_right
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from statistics import median_low
from typing import Literal, NamedTuple

import numpy as np

from ramp_study.analysis.activity import IDLE_RANGE_FRACTION, Activity, Load, Mask, Rows, sum_ranges
from ramp_study.analysis.edges import Edge, RampEstimate, RampObservation, estimate_ramp, is_still_moving, measure_edge
from ramp_study.analysis.fits import describe_transition
from ramp_study.analysis.segmentation import MIN_SETTLED_S, Segmentation, compute_sustained_clock_mhz
from ramp_study.analysis.statistics import Interval
from ramp_study.analysis.trace import Floats, Trace, get_tolerance_mhz

RampKind = Literal["ramp_up", "ramp_down", "throttle", "recovery", "rise", "fall"]
RAMP_KINDS: tuple[RampKind, ...] = ("ramp_up", "ramp_down", "throttle", "recovery", "rise", "fall")

_TRANSIT_READINGS = 2.5  # a level that is shorter, between two steps in one direction, is part of the transition
_MAX_PAUSE_S = 2.0  # between two stages of one ramp
_MAX_RAMP_DOWN_PAUSE_S = 30.0  # an idle GPU steps through its P-states many seconds apart
_MAX_RESPONSE_S = 0.5  # a rise that begins later than this after a load has another cause
_MAX_LIGHT_LOAD_DELAY_S = 10.0
_MIN_THROTTLED_LOAD_S = 1.0  # after a shorter load, a rise is the governor's late response to it
_MIN_THROTTLED_FRACTION, _MIN_SUSTAINED_S = 0.25, 1.0  # of one load
_MIN_THROTTLED_TIME_FRACTION = 0.05  # of all heavy loads

_GROUP_AMPLITUDE_FRACTION, _GROUP_CLOCK_FRACTION = 0.25, 0.1  # the smaller is how far a group's levels may differ
_MIN_KIND_FRACTION, _MIN_LOG_FRACTION = 0.25, 0.1  # of the largest amplitude of the kind, and of the log
_SIMILAR_AMPLITUDE_FRACTION, _MIN_COUNT_FRACTION = 0.75, 0.1  # against the main group of the kind
_MAX_GROUPS_PER_KIND, _MAX_GROUP_SEARCHES, _MAX_SEED_CANDIDATES = 3, 12, 100
# Quantisation, and the beat between the poll and update periods, bias every ramp alike, so repeats do not reduce them.
_MIN_FIT_ERROR, _CLOCK_STEP_MHZ = 0.02, 15.0
# More would not narrow an interval that the sensor's error then dominates. A curve costs a fit, and a step does not.
MAX_TIMED_STEPS, _MAX_TIMED_CURVES, _MAX_TIMED_SECONDARY = 100, 40, 10


@dataclass(slots=True)
class Ramp:
    kind: RampKind
    from_level: int  # indices into the segmentation's levels
    to_level: int
    load: Load | None = None
    trigger: Interval | None = None  # the start or end of `load`, if the ramp follows it directly

    def attribute_to(self, kind: RampKind, load: Load | None = None, trigger: Interval | None = None) -> "Ramp":
        return Ramp(kind, self.from_level, self.to_level, load, trigger)


class RampGroup(NamedTuple):
    """Ramps of one kind between similar levels."""

    kind: RampKind
    ramps: list[Ramp]
    from_mhz: float  # medians
    to_mhz: float

    @property
    def amplitude_mhz(self) -> float:
        return abs(self.to_mhz - self.from_mhz)


def find_ramps(segmentation: Segmentation, activity: Activity | None, loads: Sequence[Load]) -> list[Ramp]:
    """Return every transition with its cause, in order of time. Consecutive stages with one cause are one ramp."""
    classifier = _RampClassifier(segmentation, activity, loads)
    ramps: list[Ramp] = []
    for from_level, to_level in _iterate_transitions(segmentation):
        previous = ramps[-1] if ramps and classifier.is_same_section(ramps[-1].to_level, from_level) else None
        ramp = classifier.classify_transition(from_level, to_level, previous)
        if previous and classifier.is_next_stage(previous, ramp):
            is_explained_now = previous.kind == "fall" and ramp.kind == "ramp_down"
            cause = ramp if is_explained_now else previous
            ramps[-1] = Ramp(cause.kind, previous.from_level, to_level, cause.load, cause.trigger)
        else:
            ramps.append(ramp)
    levels_mhz = segmentation.levels_mhz.tolist()
    return [
        ramp
        for ramp in ramps
        if abs(levels_mhz[ramp.to_level] - levels_mhz[ramp.from_level]) > segmentation.min_amplitude_mhz
        and not _is_alternation(segmentation, ramp)
    ]


def _iterate_transitions(segmentation: Segmentation) -> Iterator[tuple[int, int]]:
    """Yield the levels before and after each chain of steps in one direction."""
    directions = np.sign(np.diff(segmentation.levels_mhz))
    directions[np.isin(segmentation.first_rows[1:-1], segmentation.timeline.section_rows)] = 0
    is_transit = segmentation.durations_s[1:-1] < max(MIN_SETTLED_S, _TRANSIT_READINGS * segmentation.resolution_s)
    is_chained = is_transit & (directions[1:] == directions[:-1])
    first_steps = np.flatnonzero((directions != 0) & ~np.append(False, is_chained)[: len(directions)])
    last_steps = np.flatnonzero((directions != 0) & ~np.append(is_chained, False)[: len(directions)])
    return zip(first_steps.tolist(), (last_steps + 1).tolist(), strict=True)


def _is_alternation(segmentation: Segmentation, ramp: Ramp) -> bool:
    """Return True for a transition whose count would be wrong, because most like it last only one reading."""
    if not (alternation := segmentation.alternation):
        return False
    low_mhz, high_mhz = sorted(segmentation.levels_mhz[[ramp.from_level, ramp.to_level]])
    margin_mhz = _GROUP_AMPLITUDE_FRACTION * (alternation.high_mhz - alternation.low_mhz)
    is_in_range = alternation.low_mhz - margin_mhz <= low_mhz and high_mhz <= alternation.high_mhz + margin_mhz
    return is_in_range and (not ramp.trigger or bool(alternation.is_active[segmentation.first_rows[ramp.to_level] - 1]))


class _RampClassifier:
    """Attributes a transition to the load before it, under it, or about to show in the log."""

    def __init__(self, segmentation: Segmentation, activity: Activity | None, loads: Sequence[Load]) -> None:
        timeline, first_rows, levels_mhz = segmentation.timeline, segmentation.first_rows, segmentation.levels_mhz
        self._loads, self._load_rows = loads, [load.first_row for load in loads]
        self._resolution_s = segmentation.resolution_s
        self._max_pause_s = max(_MAX_PAUSE_S, _TRANSIT_READINGS * self._resolution_s)
        self._first_rows: list[int] = first_rows.tolist()
        self._starts_s: list[float] = timeline.boundaries_s[first_rows].tolist()
        self._levels_mhz: list[float] = levels_mhz.tolist()
        self._sections: list[int] = timeline.get_sections(first_rows[:-1]).tolist()
        self._is_lowest: list[bool] = (
            levels_mhz <= levels_mhz.min() + IDLE_RANGE_FRACTION * np.ptp(levels_mhz)
        ).tolist()
        # Whether the load is heavy at each level's start and end, over longer than the evidence lags.
        is_heavy = activity.is_heavy if activity else np.zeros(len(timeline.t_s), dtype=bool)
        window_rows = max(timeline.count_rows(2 * activity.end_lag.high) if activity else 0, 3)
        row_counts = np.diff(first_rows).clip(max=window_rows)
        heavy_counts = sum_ranges(is_heavy, first_rows[:-1], first_rows[:-1] + row_counts)
        self._starts_heavy: list[bool] = (2 * heavy_counts > row_counts).tolist()
        self._ends_heavy: list[bool] = (
            2 * sum_ranges(is_heavy, first_rows[1:] - row_counts, first_rows[1:]) > row_counts
        ).tolist()
        self._has_heavy_rows: list[bool] = (sum_ranges(is_heavy, first_rows[:-1], first_rows[1:]) > 0).tolist()

    def is_same_section(self, first_level: int, second_level: int) -> bool:
        return self._sections[first_level] == self._sections[second_level]

    def classify_transition(self, from_level: int, to_level: int, previous: Ramp | None) -> Ramp:
        index = bisect_right(self._load_rows, self._first_rows[from_level + 1])
        section, start_s = self._sections[from_level], self._starts_s[from_level + 1]
        last_load = self._loads[index - 1] if index and self._loads[index - 1].section == section else None
        next_load = self._loads[index] if index < len(self._loads) and self._loads[index].section == section else None
        # A clock that moved at the very start of the possible range more likely responded to a new context.
        if next_load and self._starts_s[to_level] <= (3 * next_load.start.low + next_load.start.high) / 4:
            next_load = None
        ramp = Ramp("rise", from_level, to_level)
        if self._levels_mhz[to_level] > self._levels_mhz[from_level]:
            return self._classify_rise(ramp, start_s, last_load, next_load, previous)
        return self._classify_fall(ramp.attribute_to("fall"), start_s, last_load, next_load, previous)

    def _classify_rise(
        self, ramp: Ramp, start_s: float, load: Load | None, next_load: Load | None, previous: Ramp | None
    ) -> Ramp:
        is_from_idle = self._is_lowest[ramp.from_level]
        if load and start_s <= load.end.high + _MAX_RESPONSE_S + self._resolution_s:
            is_at_end = load.has_end and self._starts_s[ramp.to_level] >= load.end.low
            has_responded = previous is not None and previous.load is load
            was_throttled = previous is not None and previous.kind == "throttle"
            was_throttled &= has_responded or (
                self._starts_heavy[ramp.from_level] and self._ends_heavy[ramp.from_level]
            )
            is_long_and_heavy = load.is_heavy and load.min_duration_s >= _MIN_THROTTLED_LOAD_S
            is_first_response = load.has_start and not has_responded
            if was_throttled or (is_at_end and is_long_and_heavy and not is_first_response):
                return ramp.attribute_to("recovery", load=load, trigger=load.end if is_at_end else None)
            is_prompt = start_s - load.start.high <= max(_MAX_LIGHT_LOAD_DELAY_S, 2 * self._resolution_s)
            if is_first_response and (is_prompt or (load.is_heavy and is_from_idle)):
                return ramp.attribute_to("ramp_up", load=load, trigger=load.start)
        if next_load:
            return ramp.attribute_to("ramp_up", load=next_load, trigger=next_load.start)
        if self._starts_heavy[ramp.to_level] and not self._ends_heavy[ramp.from_level]:
            return ramp.attribute_to("ramp_up", load=load)  # a light load became heavy
        return ramp

    def _classify_fall(
        self, ramp: Ramp, start_s: float, load: Load | None, next_load: Load | None, previous: Ramp | None
    ) -> Ramp:
        is_to_idle, level_end_s = self._is_lowest[ramp.to_level], self._starts_s[ramp.to_level + 1]
        is_under_load = load is not None and start_s <= load.end.low
        if load and self._starts_heavy[ramp.to_level] and start_s <= load.end.high:
            is_first = not (previous and previous.load is load and previous.kind in ("throttle", "recovery"))
            if (
                is_under_load
                or not is_to_idle
                or (next_load is None and level_end_s <= load.end.high + self._max_pause_s)
            ):
                trigger = load.start if is_first and load.has_start else None
                return ramp.attribute_to("throttle", load=load, trigger=trigger)
        # A fall that a whole heavy load then keeps is the power cap acting before the utilisation shows.
        if next_load and next_load.is_heavy and level_end_s >= max(next_load.end.low, next_load.start.high + 1e-9):
            is_kept_after = level_end_s > next_load.end.high + self._max_pause_s
            if not (is_to_idle and is_kept_after):
                return ramp.attribute_to("throttle", load=next_load, trigger=next_load.start)
        if next_load and next_load.is_heavy and not is_to_idle and self._starts_heavy[ramp.to_level]:
            return ramp.attribute_to("throttle", load=next_load, trigger=next_load.start)
        if is_under_load:
            # A heavy load gave way to a background that stays above the threshold at the lower clock.
            is_ramp_down = is_to_idle and self._has_heavy_rows[ramp.from_level]
            return ramp.attribute_to("ramp_down", load=load) if is_ramp_down else ramp
        if load and load.has_end:
            is_answered = previous is not None and self._first_rows[previous.from_level + 1] >= load.end_row
            if not is_answered or (previous and previous.load is load and previous.kind != "ramp_down"):
                return ramp.attribute_to("ramp_down", load=load, trigger=load.end)
        return ramp

    def is_next_stage(self, previous: Ramp, ramp: Ramp) -> bool:
        """Return True if `ramp` continues `previous` in the same direction for the same cause."""
        is_rise = self._levels_mhz[ramp.to_level] > self._levels_mhz[ramp.from_level]
        if is_rise != (self._levels_mhz[previous.to_level] > self._levels_mhz[previous.from_level]):
            return False
        pause_s = self._starts_s[ramp.from_level + 1] - self._starts_s[previous.to_level]
        # An exponential's last steps are far apart, in proportion to the time that it has taken so far.
        elapsed_s = self._starts_s[previous.to_level] - self._starts_s[previous.from_level + 1]
        if previous.kind == "throttle":
            if ramp.kind != "throttle" or not ramp.load or ramp.load is not previous.load:
                return False
            next_level = ramp.to_level + 1
            returns_under_load = self._starts_s[next_level] < ramp.load.end.low
            return not (returns_under_load and self._levels_mhz[next_level] > self._levels_mhz[ramp.to_level])
        if previous.kind == "ramp_down" and ramp.kind == "fall":
            return pause_s <= max(_MAX_RAMP_DOWN_PAUSE_S, self._max_pause_s)
        if ramp.load is None:
            return pause_s <= max(self._max_pause_s, elapsed_s)
        if ramp.kind == previous.kind == "recovery" and ramp.trigger and not previous.trigger:
            return False  # the end of a dip, and then the end of the load
        is_same_cause = ramp.load is previous.load or ramp.kind == "ramp_down"
        return is_same_cause and ramp.kind != "throttle" and pause_s <= self._max_pause_s


def group_ramps(segmentation: Segmentation, ramps: Sequence[Ramp]) -> list[RampGroup]:
    """Group `ramps` by kind and levels, largest first, without the groups that are minor beside the others.

    The first group of each kind is its main one: the most numerous of those with nearly the largest amplitude.
    """
    groups = [group for kind in RAMP_KINDS for group in _cluster_ramps(segmentation, kind, ramps)]
    largest_mhz = max((group.amplitude_mhz for group in groups), default=0.0)
    ranked: list[list[RampGroup]] = []
    for kind in RAMP_KINDS:
        candidates = sorted((group for group in groups if group.kind == kind), key=lambda group: -group.amplitude_mhz)
        if kind not in ("throttle", "recovery"):  # these cost time even when they are small
            candidates = [group for group in candidates if _is_major(group, largest_mhz)]
        if candidates:
            amplitude_mhz = candidates[0].amplitude_mhz
            similar = [
                group for group in candidates if group.amplitude_mhz >= _SIMILAR_AMPLITUDE_FRACTION * amplitude_mhz
            ]
            main = max(similar, key=lambda group: (any(ramp.trigger for ramp in group.ramps), len(group.ramps)))
            others = [group for group in candidates if group is not main]
            others = [group for group in others if group.amplitude_mhz >= _MIN_KIND_FRACTION * amplitude_mhz]
            others = [group for group in others if len(group.ramps) >= _MIN_COUNT_FRACTION * len(main.ramps)]
            others.sort(key=lambda group: -group.amplitude_mhz * len(group.ramps))
            ranked.append([main, *others[: _MAX_GROUPS_PER_KIND - 1]])
    ranked.sort(key=lambda kind_groups: -round(kind_groups[0].amplitude_mhz / segmentation.min_amplitude_mhz / 4))
    return [group for kind_groups in ranked for group in kind_groups]


def _is_major(group: RampGroup, largest_amplitude_mhz: float) -> bool:
    """Return True if `group` is large, or is a small response to so many loads that it adds up to the largest."""
    triggered_count = sum(ramp.trigger is not None for ramp in group.ramps)
    return group.amplitude_mhz * max(1 / _MIN_LOG_FRACTION, 2 * triggered_count) >= largest_amplitude_mhz


def _cluster_ramps(segmentation: Segmentation, kind: RampKind, all_ramps: Sequence[Ramp]) -> Iterator[RampGroup]:
    """Repeatedly take the ramp with the most total amplitude near its levels, together with those neighbours."""
    ramps = [ramp for ramp in all_ramps if ramp.kind == kind]
    from_mhz = segmentation.levels_mhz[[ramp.from_level for ramp in ramps]]
    to_mhz = segmentation.levels_mhz[[ramp.to_level for ramp in ramps]]
    amplitudes_mhz = np.abs(to_mhz - from_mhz)
    radii_mhz = (_GROUP_AMPLITUDE_FRACTION * amplitudes_mhz).clip(
        segmentation.min_amplitude_mhz, max(_GROUP_CLOCK_FRACTION * segmentation.levels_mhz.max(), 1)
    )
    remaining = np.argsort(-amplitudes_mhz, kind="stable")
    for _ in range(_MAX_GROUP_SEARCHES):
        if not len(remaining):
            return
        seeds = remaining[:: math.ceil(len(remaining) / _MAX_SEED_CANDIDATES), None]
        distances_mhz = np.maximum(abs(from_mhz[seeds] - from_mhz[remaining]), abs(to_mhz[seeds] - to_mhz[remaining]))
        is_near = distances_mhz <= radii_mhz[seeds]
        is_member = is_near[(is_near @ amplitudes_mhz[remaining] ** 2).argmax()]
        members, remaining = np.sort(remaining[is_member]), remaining[~is_member]
        levels_mhz = (median_low(values[members].tolist()) for values in (from_mhz, to_mhz))
        yield RampGroup(kind, [ramps[index] for index in members], *levels_mhz)


class RampTiming(NamedTuple):
    observations: list[RampObservation]  # time 0 is the middle of the trigger's range
    estimate: RampEstimate
    has_trigger: bool  # otherwise times count from the first movement


def time_group(segmentation: Segmentation, group: RampGroup, refresh_s: float, is_main: bool) -> RampTiming | None:
    """Time a seeded random sample of the group's ramps: those with a trigger, if any have one."""
    triggered = [ramp for ramp in group.ramps if ramp.trigger]
    ramps, observations, curve_count = triggered or group.ramps, {}, 0
    sample_size = MAX_TIMED_STEPS if is_main else _MAX_TIMED_SECONDARY
    for index in np.random.default_rng(0).permutation(len(ramps))[:sample_size].tolist():
        observation = _time_ramp(segmentation, ramps[index], refresh_s)
        if observation.edge.shape != "flat":
            observations[index] = observation
        if observation.edge.shape not in ("flat", "step"):
            curve_count += 1
        if curve_count == _MAX_TIMED_CURVES:
            break
    if not observations:
        return None
    ordered = [observations[index] for index in sorted(observations)]
    edges = [observation.edge for observation in ordered]
    estimate = estimate_ramp(edges)
    # A ramp that the next load interrupted still shows when the clock began to move.
    if len(edges) / 2 <= len(complete := [edge for edge in edges if math.isfinite(edge.t90.high)]) < len(edges):
        estimate = estimate_ramp(complete)._replace(delay=estimate.delay)
    return RampTiming(ordered, estimate, bool(triggered))


def _is_complete(segmentation: Segmentation, ramp: Ramp) -> bool:
    """Return True if the log shows the clock at rest both before and after `ramp`."""
    durations_s, levels_mhz = segmentation.durations_s, segmentation.levels_mhz
    transition_s = float(durations_s[ramp.from_level + 1 : ramp.to_level].sum())
    min_rest_s = max(MIN_SETTLED_S, transition_s / 3)
    is_to_lowest = levels_mhz[ramp.to_level] <= levels_mhz.min() + segmentation.min_amplitude_mhz
    if ramp.kind in ("ramp_down", "fall") and not is_to_lowest:
        min_rest_s = max(min_rest_s, _MAX_PAUSE_S, _TRANSIT_READINGS * segmentation.resolution_s)
    is_section_start = segmentation.first_rows[ramp.from_level] in segmentation.timeline.section_rows
    is_in_progress = is_section_start and not ramp.trigger and durations_s[ramp.from_level] < MIN_SETTLED_S
    return bool(durations_s[ramp.to_level] >= min_rest_s and not is_in_progress)


def _refit_time_constant(edge: Edge, trace: Trace, reading_rows: Rows, interval_s: float) -> Edge:
    """Fit each reading at the time of its own row, because a log's update period is only estimated or bounded."""
    t_s = trace.t_s[reading_rows]
    first_step = Interval(edge.delay.high - float(np.median(np.diff(t_s))), edge.delay.high)
    shape, fit = describe_transition(
        Trace(t_s, t_s, trace.mhz[reading_rows]), edge.from_mhz, edge.to_mhz, first_step, edge.t90
    )
    if not fit or fit.tau_s < max(trace.refresh_s, 2 * interval_s):
        return edge
    error_s = fit.tau_s * max(_MIN_FIT_ERROR, _CLOCK_STEP_MHZ / abs(edge.to_mhz - edge.from_mhz))
    return replace(edge, shape=shape, tau=Interval(fit.tau_s - error_s, fit.tau_s + error_s), fit=fit)


def _time_ramp(segmentation: Segmentation, ramp: Ramp, refresh_s: float) -> RampObservation:
    timeline, first_rows = segmentation.timeline, segmentation.first_rows
    leave_row, arrive_row = int(first_rows[ramp.from_level + 1]), int(first_rows[ramp.to_level])
    # The levels include the first and last few per cent of a curve, so the trace extends well into both.
    margin_s = 3 * (timeline.t_s[arrive_row] - timeline.t_s[leave_row]) + 6 * segmentation.resolution_s
    first_row = max(leave_row - 1 - timeline.count_rows(margin_s / 3), int(first_rows[ramp.from_level]))
    end_row = min(arrive_row + 1 + timeline.count_rows(margin_s), int(first_rows[ramp.to_level + 1]))
    mhz = segmentation.filtered_mhz[first_row:end_row].copy()
    for level, rows in (
        (ramp.from_level, slice(leave_row - first_row)),
        (ramp.to_level, slice(arrive_row - first_row, None)),
    ):
        level_mhz = segmentation.levels_mhz[level]
        steps_mhz = np.diff(mhz[rows])
        if min(steps_mhz.clip(0).sum(), -steps_mhz.clip(max=0).sum()) > 2 * get_tolerance_mhz(level_mhz):
            mhz[rows] = level_mhz  # jitter would be taken for the start or the end of the ramp

    origin_s = float(timeline.t_s[first_row]) - refresh_s
    t_s = timeline.t_s[first_row:end_row] - origin_s
    trace = Trace(t_s - refresh_s, t_s, mhz, max(refresh_s, timeline.interval_s))
    tail_s = float(t_s[-1] - t_s[arrive_row - first_row]) / 3
    from_mhz, to_mhz = segmentation.levels_mhz[[ramp.from_level, ramp.to_level]].tolist()
    is_complete = _is_complete(segmentation, ramp)
    if is_complete and arrive_row > leave_row:
        is_complete = not is_still_moving(trace, to_mhz - from_mhz, float(t_s[leave_row - first_row]))
    edge = measure_edge(trace, from_mhz, tail_s, is_complete)
    if is_complete and edge.shape not in ("flat", "step"):
        readings = slice(*np.searchsorted(segmentation.reading_rows, (first_row, end_row)))
        edge = _refit_time_constant(edge, trace, segmentation.reading_rows[readings] - first_row, timeline.interval_s)
    trigger = Interval(ramp.trigger.low - origin_s, ramp.trigger.high - origin_s) if ramp.trigger else edge.delay
    # A clock that moved before the load can have started had another cause, and must not give a tight bound.
    delay, t90 = (
        Interval(span.low - trigger.high, max(span.high - trigger.low, trace.refresh_s))
        for span in (edge.delay, edge.t90)
    )
    shift_s = trigger.middle if math.isfinite(trigger.high) else 0.0
    fit = edge.fit and edge.fit._replace(delay_s=edge.fit.delay_s - shift_s)
    centred_trace = replace(trace, since_s=trace.since_s - shift_s, t_s=t_s - shift_s)
    return RampObservation(centred_trace, replace(edge, delay=delay, t90=t90, fit=fit))


def measure_throttled_loads(
    segmentation: Segmentation, mhz: Floats, loads: Sequence[Load], ramps: Sequence[Ramp], is_limited: Mask
) -> tuple[Floats, Floats]:
    """Return the sustained clock and its duration for each heavy load whose rows are `is_limited`."""
    t_s, first_rows = segmentation.timeline.t_s, segmentation.first_rows
    # The settled part is sought after a load's ramp-up has ended, or its first throttle has begun.
    arrivals_s: dict[tuple[str, Load | None], float] = {}
    releases_s: dict[Load | None, float] = {}  # it ends with a final recovery to the full clock
    for ramp in ramps:
        if ramp.kind == "recovery" and not is_limited[(first_rows[ramp.to_level] + first_rows[ramp.to_level + 1]) // 2]:
            releases_s[ramp.load] = float(t_s[first_rows[ramp.from_level + 1] - 1])
        elif ramp.kind == "throttle":
            releases_s.pop(ramp.load, None)
        level = ramp.from_level + 1 if ramp.kind == "throttle" else ramp.to_level
        arrivals_s.setdefault((ramp.kind, ramp.load), float(t_s[first_rows[level]]))
    loads = [load for load in loads if load.is_heavy and load.min_duration_s > 0]
    clocks_mhz, durations_s = [], []
    sampled_loads = sorted(loads, key=lambda load: -load.min_duration_s)[:MAX_TIMED_STEPS]
    for load in sampled_loads:
        rows = slice(load.first_row, load.end_row)
        start_s, end_s = arrivals_s.get(("throttle", load), np.inf), min(releases_s.get(load, np.inf), load.end.low)
        if end_s - start_s < _MIN_THROTTLED_FRACTION * load.min_duration_s:
            start_s = max(arrivals_s.get(("ramp_up", load), -np.inf), load.start.high)
            if end_s - start_s < _MIN_SUSTAINED_S or end_s - start_s < _MIN_THROTTLED_FRACTION * load.min_duration_s:
                continue
        is_late = (t_s[rows] >= (start_s + end_s) / 2) & (t_s[rows] <= end_s)
        if is_late.any() and is_limited[rows][is_late].mean() >= _MIN_THROTTLED_FRACTION:
            trace = Trace.from_polls(t_s[rows], mhz[rows], segmentation.resolution_s)
            clocks_mhz.append(compute_sustained_clock_mhz(trace, start_s, end_s))
            durations_s.append(end_s - start_s)
    if sum(durations_s) < _MIN_THROTTLED_TIME_FRACTION * sum(load.min_duration_s for load in sampled_loads):
        return np.empty(0), np.empty(0)
    return np.array(clocks_mhz), np.array(durations_s)
