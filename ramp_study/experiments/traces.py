"""A trial's readings as traces, and NVML's update period in them."""

from collections.abc import Sequence

import msgspec
import numpy as np

from ramp_study.analysis.governor import Bursts
from ramp_study.analysis.periods import MAX_REFRESH_S, EventTimes, find_common_period_s
from ramp_study.analysis.statistics import estimate_mean
from ramp_study.analysis.trace import Floats, Trace
from ramp_study.core.metric import Estimate
from ramp_study.core.trial import MISSING, CycleSamples, Trial
from ramp_study.core.units import NS_PER_S

UNKNOWN_REFRESH = Estimate(status="upper_bound", value=MAX_REFRESH_S)
_MAX_LAUNCH_GAP_NS = 15_000  # between two launches of one burst
_PERIOD_TOLERANCE = 0.05


def _select_cycle_samples(trial: Trial, step: int | None) -> CycleSamples:
    return trial.cycle_samples if step is None else trial.cycle_samples.select(trial.cycle_samples.step == step)


def get_true_clock(trial: Trial, step: int | None = None, origin_ns: int = 0) -> Trace:
    """Return the SM clock between successive cycle samples, in one step or in all, with time 0 at `origin_ns`."""
    samples = _select_cycle_samples(trial, step)
    t_s, intervals_ns = (samples.t_ns - origin_ns) / NS_PER_S, np.diff(samples.t_ns)
    is_comparable = (samples.chain[1:] == samples.chain[:-1]) & (intervals_ns > 0)
    mhz = 1e3 * np.diff(samples.cycles)[is_comparable] / intervals_ns[is_comparable]
    return Trace(t_s[:-1][is_comparable], t_s[1:][is_comparable], mhz)


def get_step_clock(trial: Trial, step: int) -> Trace:
    """Return the true SM clock in the step at index `step`, with time 0 at the step's start."""
    return get_true_clock(trial, step, trial.get_span_ns(step)[0])


def can_resolve_duration(trace: Trace, duration_s: float) -> bool:
    """Return False if the first launch in `trace` took over twice `duration_s`. A call cannot be cut short."""
    return bool(trace.t_s[0] <= 2 * duration_s)


def get_nvml_readings(trial: Trial, field: str, origin_ns: int = 0) -> tuple[Floats, Floats]:
    """Return the times in seconds since `origin_ns`, and the values, of the successful reads of `field`."""
    values = trial.samples.fields[field]
    is_known = values != MISSING
    return (trial.samples.t_ns[is_known] - origin_ns) / NS_PER_S, values[is_known].astype(float)


def get_nvml_trace(trial: Trial, field: str, refresh_s: float, begin_ns: int, end_ns: int) -> Trace:
    """Return `field` from `begin_ns`, which becomes time 0, to `end_ns`. The trace is empty if it was never read."""
    t_s, values = get_nvml_readings(trial, field, begin_ns)
    full_trace = Trace.from_polls(t_s, values, refresh_s)
    if not len(full_trace):
        return full_trace
    end_s = (end_ns - begin_ns) / NS_PER_S
    # Only changes are stored, so the value at each end is filled in.
    times_s = np.concatenate([[0], t_s[(t_s > 0) & (t_s < end_s)], [end_s]])
    return Trace.from_polls(times_s, full_trace.at(times_s), refresh_s)


def get_nvml_value(trial: Trial, field: str, t_ns: int) -> float | None:
    trace = get_nvml_trace(trial, field, 1.0, t_ns, t_ns)
    return float(trace.mhz[0]) if len(trace) else None


def get_nvml_mean(trial: Trial, field: str, begin_ns: int, end_ns: int) -> float | None:
    trace = get_nvml_trace(trial, field, 1.0, begin_ns, end_ns)
    return float(trace.resample(0, trace.t_s[-1]).mean()) if len(trace) and end_ns > begin_ns else None


def find_nvml_changes(trial: Trial, field: str) -> EventTimes:
    t_s, values = get_nvml_readings(trial, field)
    after = np.flatnonzero(np.diff(values)) + 1
    return EventTimes((t_s[after] + t_s[after - 1]) / 2, (t_s[after] - t_s[after - 1]) / 2)


def find_busy_intervals(trial: Trial, step: int | None = None) -> Bursts:
    """Return when the trial's kernels kept the GPU busy, in one step or in all."""
    samples = _select_cycle_samples(trial, step)
    is_last = np.append((np.diff(samples.chain) != 0) & (np.diff(samples.t_ns) > _MAX_LAUNCH_GAP_NS), True)
    return Bursts(samples.t_ns[np.roll(is_last, 1)] / NS_PER_S, samples.t_ns[is_last] / NS_PER_S)


def estimate_refresh(trials: Sequence[Trial]) -> Estimate:
    """Estimate NVML's update period from power, which changes at nearly every update.

    Return an upper bound unless the SM clock shows the same period: a clock that seldom changes shows a multiple.
    """
    clock, power = ([find_nvml_changes(trial, field) for trial in trials] for field in ("sm_mhz", "power_mw"))
    clock_s, power_s = find_common_period_s(clock), find_common_period_s(power)
    if clock_s is None:
        return UNKNOWN_REFRESH
    if power_s is None or abs(clock_s / power_s - 1) > _PERIOD_TOLERANCE:
        return Estimate(status="upper_bound", value=min(clock_s, MAX_REFRESH_S), n=len(trials))
    trial_periods_s = (find_common_period_s([changes], 5) for changes in power)
    agreeing_s = [
        period_s for period_s in trial_periods_s if period_s and abs(period_s / power_s - 1) <= _PERIOD_TOLERANCE
    ]
    return msgspec.structs.replace(estimate_mean(agreeing_s or [power_s]), modes=())


def guess_refresh_s(trials: Sequence[Trial]) -> float:
    """Return NVML's update period from power alone, which suffices to plan a wait before any clock has moved."""
    return find_common_period_s([find_nvml_changes(trial, "power_mw") for trial in trials]) or MAX_REFRESH_S
