"""A ramp's delay, t90 and time constant, in one trial and over many."""

import math
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np

from ramp_study.analysis.fits import FINEST_S, Fit, describe_transition
from ramp_study.analysis.statistics import Interval, estimate_time
from ramp_study.analysis.trace import Floats, Trace, are_distinct_levels, get_tolerance_mhz
from ramp_study.core.metric import Estimate, Shape
from ramp_study.core.trial import TrialId

_FIRST_MOVEMENT_FRACTION = 0.02  # of the amplitude
_MIN_TREND_FRACTION = 0.03  # of the amplitude, in each quarter of a load that was too short
_CLOCK_STEP_MHZ = 15.0
_FINAL_FRACTION = 0.99  # of the amplitude: a level that every trace reaches
# Quantised clocks bend the curve in the same way in every trial, so repeats cannot average that out.
_RELATIVE_FIT_ERROR = 0.01

_MIN_FITTED_FRACTION = 0.75  # of the trials, for a measured tau
_SETTLING_FRACTION = 0.3  # of the time to arrive, for which a gradual rise is still creeping


@dataclass(frozen=True)
class Edge:
    """One ramp's times since its trigger. A flat edge may move after the trace ends, so its intervals are open."""

    from_mhz: float
    to_mhz: float
    shape: Shape
    delay: Interval
    t90: Interval
    tau: Interval
    fit: Fit | None = None  # only where the sensor resolves it

    def evaluate_fit_mhz(self, t_s: Floats) -> Floats:
        assert self.fit
        return self.from_mhz + (self.to_mhz - self.from_mhz) * self.fit.evaluate(t_s)


class RampObservation(NamedTuple):
    """One occurrence of a ramp, in a trial or in a log. Time 0 of `trace` and `edge` is its trigger."""

    trace: Trace
    edge: Edge
    trial_id: TrialId | None = None  # None in a log
    origin_ns: int = 0  # the trigger on that trial's time axis


def make_flat_edge(level_mhz: float, until_s: float) -> Edge:
    later = Interval(until_s, math.inf)
    return Edge(level_mhz, level_mhz, "flat", later, later, Interval(0, math.inf))


def measure_edge(trace: Trace, from_mhz: float, tail_s: float, finished: bool | None = None) -> Edge:
    """Measure the ramp from `from_mhz` to the median of the trace's last `tail_s`.

    `finished` is whether the clock was observed to settle, or None to infer that from the trace.
    """
    trace = remove_glitches(trace, from_mhz)
    end_s = float(trace.t_s[-1])
    if finished is False:  # the latest reading that cannot be a glitch is the nearest to the level
        to_mhz = float(trace.mhz[-1 if trace.refresh_s or len(trace) < 3 else -2])
    else:
        to_mhz = float(np.median(trace.resample(max(end_s - tail_s, 0), end_s)))
    if not are_distinct_levels(from_mhz, to_mhz):
        unmoved = np.flatnonzero(np.abs(trace.mhz - from_mhz) < get_tolerance_mhz(from_mhz))
        return replace(
            make_flat_edge(from_mhz, float(trace.since_s[unmoved[-1]]) if len(unmoved) else 0.0), to_mhz=to_mhz
        )

    amplitude_mhz = to_mhz - from_mhz
    progress = (trace.mhz - from_mhz) / amplitude_mhz
    t90_index = _find_first_at(progress, 0.9)
    threshold = max(_FIRST_MOVEMENT_FRACTION, get_tolerance_mhz(from_mhz) / abs(amplitude_mhz))
    delay, crossing = (
        _get_crossing_interval(trace, _find_after_last_below(progress[:t90_index], threshold)),
        _get_crossing_interval(trace, t90_index),
    )
    shape, fit = describe_transition(trace, from_mhz, to_mhz, delay, crossing)
    t90 = _find_t90_interval(trace, progress, delay.high, to_mhz, abs(amplitude_mhz))

    resolution_s = max(delay.high - delay.low, trace.refresh_s, FINEST_S)
    if finished is None:
        is_read_twice = end_s - crossing.high >= 0.9 * (trace.refresh_s or resolution_s)
        finished = is_read_twice and not is_still_moving(trace, amplitude_mhz, delay.high)
    if not finished:
        # An exponential takes ln 10 time constants to cover 90%.
        tau_bound = Interval(max(t90.low - delay.high, 0) / math.log(10), math.inf)
        return Edge(from_mhz, to_mhz, shape, delay, Interval(t90.low, math.inf), tau_bound)
    if fit and fit.tau_s >= resolution_s:
        error_s = fit.tau_s * max(_RELATIVE_FIT_ERROR, _CLOCK_STEP_MHZ / abs(amplitude_mhz))
        return Edge(from_mhz, to_mhz, shape, delay, t90, Interval(fit.tau_s - error_s, fit.tau_s + error_s), fit)
    max_tau_s = (t90.high - max(delay.low, 0)) / math.log(10 * (1 - min(threshold, 0.5)))
    return Edge(from_mhz, to_mhz, shape, delay, t90, Interval(0, max(max_tau_s, resolution_s)))


def measure_rise_to(trace: Trace, from_mhz: float, target_mhz: float, tail_s: float) -> Edge:
    """Measure a rise to a known level in a load that may end first. Then t90 and tau are only lower bounds."""
    trace = remove_glitches(trace, from_mhz)
    has_arrived = trace.mhz >= target_mhz - get_tolerance_mhz(target_mhz)
    if has_arrived.any():
        # Keep about as much as a wait for the clock would have: after that, heavy load may throttle.
        arrival_s = float(trace.t_s[has_arrived.argmax()])
        trace = trace.between(0, (1 + _SETTLING_FRACTION) * arrival_s + tail_s)
        return measure_edge(trace, from_mhz, min(tail_s, float(trace.t_s[-1]) - arrival_s), True)
    amplitude_mhz = target_mhz - from_mhz
    is_near_90 = trace.mhz >= from_mhz + 0.9 * amplitude_mhz - _CLOCK_STEP_MHZ / 2
    t90_s = (
        _get_crossing_interval(trace, int(is_near_90.argmax())).low if is_near_90.any() else float(trace.since_s[-1])
    )
    edge = measure_edge(trace, from_mhz, tail_s, False)
    if edge.to_mhz < from_mhz:
        edge = make_flat_edge(from_mhz, t90_s)
    min_tau_s = max(t90_s - edge.delay.high, 0) / math.log(10)
    return replace(edge, t90=Interval(t90_s, math.inf), tau=Interval(min_tau_s, math.inf))


def measure_fall_from_peak(trace: Trace, load_mhz: float, tail_s: float, has_settled: bool) -> Edge:
    """Measure the fall after a load that ended at `load_mhz`, from the highest level that the clock then had.

    A throttled clock first recovers, and a governor can react to a short load after its end.
    """
    trace = remove_glitches(trace, load_mhz)
    is_after_load = trace.since_s >= 0  # NVML's first readings can predate the load
    peak_mhz = float(trace.mhz.max(initial=load_mhz, where=is_after_load))
    if not are_distinct_levels(load_mhz, peak_mhz):
        return measure_edge(
            replace(trace, mhz=np.where(is_after_load, trace.mhz, load_mhz)), load_mhz, tail_s, has_settled
        )
    is_at_peak = is_after_load & (trace.mhz > peak_mhz - get_tolerance_mhz(peak_mhz))
    from_mhz = float(np.median(trace.mhz[is_at_peak]))
    return measure_edge(trace.between(trace.t_s[is_at_peak.argmax()], math.inf), from_mhz, tail_s, has_settled)


def find_first_crossing(trace: Trace, level_mhz: float) -> Interval | None:
    """Return when the clock first reached `level_mhz`, or None if it started there or never reached it."""
    index = int(np.argmax(trace.mhz >= level_mhz)) if len(trace) else 0
    return _get_crossing_interval(trace, index) if index else None


def remove_glitches(trace: Trace, before_mhz: float | None = None) -> Trace:
    """Return `trace` with a median filter of length 3, which removes single outliers and moves no edge."""
    if trace.refresh_s or len(trace) < 3:
        return trace
    padded = np.concatenate([[before_mhz or trace.mhz[0]], trace.mhz, trace.mhz[-1:]])
    before, after = padded[:-2], padded[2:]
    return replace(trace, mhz=trace.mhz.clip(np.minimum(before, after), np.maximum(before, after)))


def is_still_moving(trace: Trace, amplitude_mhz: float, since_s: float = 0.0) -> bool:
    """Return whether the clock moved in one direction through the last three quarters after `since_s`."""
    quarters = trace.resample(since_s, float(trace.t_s[-1]), 400).reshape(4, -1)[1:]
    # The upper quartile is insensitive to dips under load.
    steps = np.diff(np.sort(quarters)[:, 75]) / amplitude_mhz
    return bool((steps > _MIN_TREND_FRACTION).all())


def _find_t90_interval(trace: Trace, progress: Floats, delay_s: float, to_mhz: float, amplitude_mhz: float) -> Interval:
    """Return the earliest and the latest time at which 90% can have been reached, given the levels' uncertainty.

    That has no effect on a step, but a curve is nearly flat there, so an error of a few MHz is a long time.
    """
    half_step, tolerance = _CLOCK_STEP_MHZ / 2 / amplitude_mhz, get_tolerance_mhz(to_mhz) / amplitude_mhz
    # A trial ends once the clock is within tolerance: it may still gain as much as it did in the last quarter.
    last_quarter = np.searchsorted(trace.t_s, (delay_s + 3 * trace.t_s[-1]) / 4, side="right") - 1
    creep = min(max(1 - progress[last_quarter], 0), tolerance)
    highest = min(0.9 + max(0.9 * creep, half_step), _FINAL_FRACTION)
    # A jittering clock may cross the level several times.
    clear_index = _find_first_at(progress, min(highest + tolerance, _FINAL_FRACTION))
    earliest, latest = (
        _find_first_at(progress, 0.9 - half_step),
        _find_after_last_below(progress[:clear_index], highest),
    )
    return Interval(_get_crossing_interval(trace, earliest).low, _get_crossing_interval(trace, latest).high)


def _find_first_at(progress: Floats, level: float) -> int:
    return int(np.argmax(progress >= level))


def _find_after_last_below(progress: Floats, level: float) -> int:
    below = np.flatnonzero(progress < level)
    return int(below[-1]) + 1 if len(below) else 0


def _get_crossing_interval(trace: Trace, index: int) -> Interval:
    """Return the interval of a crossing that the observation at `index` is the first to show."""
    return Interval(float(trace.since_s[index - 1]) if index else 0.0, float(trace.t_s[index]))


def estimate_transition(observations: Sequence[RampObservation]) -> Estimate | None:
    """Return the 10–90% time of a step's main jump, or None if under half the true-clock traces show one.

    A governor can make a small move one period before that jump, which t90 minus the delay would include.
    """
    intervals = list(filter(None, (_measure_transition(trace, edge) for trace, edge, *_ in observations)))
    return estimate_time(intervals) if 2 * len(intervals) >= max(len(observations), 1) else None


def _measure_transition(trace: Trace, edge: Edge) -> Interval | None:
    if trace.refresh_s or edge.shape == "flat" or len(trace) < 3:
        return None
    trace = remove_glitches(trace, edge.from_mhz)
    progress = (trace.mhz - edge.from_mhz) / (edge.to_mhz - edge.from_mhz)
    # The main jump is the largest change between two readings, within the FINEST_S in which the clock moved most.
    ends = np.searchsorted(trace.t_s, trace.t_s + FINEST_S).clip(max=len(trace) - 1)
    window = int((progress[ends] - progress)[:-1].argmax())
    jump = window + int(np.diff(progress[window : ends[window] + 1]).argmax())
    # The levels on either side are those of the readings just outside the longest step.
    first = max(int(np.searchsorted(trace.since_s, trace.since_s[jump] - 2 * FINEST_S, side="right")) - 1, 0)
    last = min(int(np.searchsorted(trace.t_s, trace.t_s[jump + 1] + 2 * FINEST_S)), len(trace) - 1)
    if (height := progress[last] - progress[first]) < 0.5:
        return None
    fractions = (progress[first : last + 1] - progress[first]) / height
    end_index = _find_first_at(fractions, 0.9)
    start, end = (
        _get_crossing_interval(trace, first + index)
        for index in (_find_after_last_below(fractions[:end_index], 0.1), end_index)
    )
    return Interval(max(end.low - start.high, 0), end.high - start.low)


class RampEstimate(NamedTuple):
    shape: Shape
    delay: Estimate
    t90: Estimate
    tau: Estimate


def estimate_ramp(edges: Sequence[Edge], phases: Sequence[float] | None = None) -> RampEstimate:
    """Estimate the mean times of `edges`. `phases` gives each trigger's phase in the governor period."""
    moving = [edge for edge in edges if edge.shape != "flat"]
    if not moving:
        absent = Estimate(status="absent", n=len(edges))
        return RampEstimate("flat", absent, absent, absent)
    shape = Counter(edge.shape for edge in moving).most_common(1)[0][0]
    delay = estimate_time([edge.delay for edge in edges], phases)
    t90 = estimate_time([edge.t90 for edge in edges], phases)
    is_resolved = sum(edge.fit is not None for edge in moving) >= _MIN_FITTED_FRACTION * len(moving)
    if is_resolved or any(math.isinf(edge.tau.high) for edge in moving):
        # Trials too fast to fit are included, or the mean would be of the slow ones only.
        tau = estimate_time([edge.tau for edge in moving])
    elif len(moving) < len(edges):  # nothing bounds a ramp that had not begun
        tau = estimate_time([edge.tau for edge in edges])
    else:
        tau = Estimate(status="upper_bound", value=max(edge.tau.high for edge in moving), n=len(moving))
    return RampEstimate(shape, delay, t90, tau)
