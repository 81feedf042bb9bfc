"""Splits a call's extra latency among its causes, from trials that each remove one of them."""

import math
from collections.abc import Sequence
from typing import Literal, NamedTuple

import msgspec
import numpy as np
from scipy.special import stdtrit

from ramp_study.analysis.statistics import compute_welch_degrees_of_freedom

Cause = Literal["start-up", "sm clock", "memory clock", "cache", "host", "unexplained"]
Verdict = Literal["yes", "partly", "no", "cannot tell"]
CAUSES: tuple[Cause, ...] = ("start-up", "sm clock", "memory clock", "cache", "host", "unexplained")
NEGLIGIBLE_FRACTION = 0.05  # of the warm latency, or of the extra latency
# Of the warm clock. The probe follows the call, and heavy work lowers it, so its threshold is lower.
_LOW_NVML_FRACTION, _LOW_PROBE_FRACTION = 0.9, 0.8
_MIN_YES_FRACTION, _MAX_NO_FRACTION = 0.8, 0.2  # of the extra latency


class Call(NamedTuple):
    total_s: float  # until the GPU has finished
    launch_s: float  # until the function returned
    sm_mhz: float  # from NVML, just before the call
    memory_mhz: float
    probe_mhz: float  # the true clock, just after it


class CallPair(NamedTuple):
    """A call back to back, and the same call after a gap."""

    warm: Call
    cold: Call

    @property
    def extra_s(self) -> float:
        return self.cold.total_s - self.warm.total_s

    @property
    def host_s(self) -> float:
        """The extra time before the function returned, up to `extra_s`."""
        return min(max(self.cold.launch_s - self.warm.launch_s, 0), max(self.extra_s, 0))

    @property
    def sm_fraction(self) -> float:
        """The cold call's SM clock over the warm call's; 1 unless it is clearly lower."""
        nvml, probe = self.cold.sm_mhz / self.warm.sm_mhz, self.cold.probe_mhz / self.warm.probe_mhz
        return min(nvml if nvml < _LOW_NVML_FRACTION else 1, probe if probe < _LOW_PROBE_FRACTION else 1)

    @property
    def memory_fraction(self) -> float:
        """As `sm_fraction`, for the memory clock."""
        fraction = self.cold.memory_mhz / self.warm.memory_mhz if self.warm.memory_mhz else 1
        return fraction if 0 < fraction < _LOW_NVML_FRACTION else 1


class DurationEstimate(msgspec.Struct, frozen=True):
    """A duration, with its 95% CI unless there was only one trial."""

    value_s: float
    low_s: float | None = None
    high_s: float | None = None

    @property
    def ci_half_width_s(self) -> float:
        return 0.0 if self.low_s is None or self.high_s is None else (self.high_s - self.low_s) / 2

    def scale(self, factor: float) -> "DurationEstimate":
        low_s, high_s = (None if bound_s is None else factor * bound_s for bound_s in (self.low_s, self.high_s))
        return DurationEstimate(factor * self.value_s, low_s, high_s)


_ZERO = DurationEstimate(0.0, 0.0, 0.0)


class Attribution(NamedTuple):
    extra: DurationEstimate
    parts: dict[Cause, DurationEstimate]
    clocks: Verdict


def estimate_difference(first_s: Sequence[float], second_s: Sequence[float] = ()) -> DurationEstimate:
    """Return the mean of `first_s`, less that of the independent `second_s` if given, with Welch's interval."""
    groups = [np.asarray(group) for group in (first_s, second_s) if len(group)]
    value_s = float(groups[0].mean() - sum(group.mean() for group in groups[1:]))
    if min(map(len, groups)) < 2:
        return DurationEstimate(value_s)
    variances = [group.var(ddof=1) / len(group) for group in groups]
    degrees_of_freedom = compute_welch_degrees_of_freedom(variances, [len(group) - 1 for group in groups])
    ci_half_width_s = float(stdtrit(degrees_of_freedom, 0.975) * math.sqrt(sum(variances)))
    return DurationEstimate(value_s, value_s - ci_half_width_s, value_s + ci_half_width_s)


def list_extra_times_s(pairs: Sequence[CallPair]) -> list[float]:
    return [pair.extra_s for pair in pairs]


def has_low_clock(pairs: Sequence[CallPair]) -> bool:
    return any(min(pair.sm_fraction, pair.memory_fraction) < 1 for pair in pairs)


def attribute_gap(
    baseline: Sequence[CallPair], raised: Sequence[CallPair], flushed: Sequence[CallPair], flush_cost_s: float
) -> Attribution:
    """Return the causes of the extra latency in `baseline`.

    Args:
        baseline: Calls after the gap.
        raised: The same with the clock up; empty if no clock was low.
        flushed: As `raised`, with both calls on a flushed cache; empty if the cache cannot matter.
        flush_cost_s: What a flush adds to a warm call, which bounds the cache's part if `flushed` is empty.
    """
    extra, parts = estimate_difference(list_extra_times_s(baseline)), dict.fromkeys(CAUSES, _ZERO)
    clock, is_clock_controlled = _ZERO, not has_low_clock(raised or baseline)
    if raised:
        clock = estimate_difference(list_extra_times_s(baseline), list_extra_times_s(raised))
        parts["sm clock"], parts["memory clock"] = _split_between_clocks(clock, baseline)
    if flushed:
        parts["cache"] = estimate_difference(list_extra_times_s(raised or baseline), list_extra_times_s(flushed))
    else:
        parts["cache"] = DurationEstimate(0.0, 0.0, max(flush_cost_s, 0.0))
    controlled = flushed or raised or baseline
    # While the clock is low, time inside the function may have been spent waiting for the GPU.
    host_times_s = [pair.host_s if is_clock_controlled else 0.0 for pair in controlled]
    parts["host"] = estimate_difference(host_times_s)
    parts["unexplained"] = estimate_difference(
        [pair.extra_s - host_s for pair, host_s in zip(controlled, host_times_s, strict=True)]
    )
    if not is_clock_controlled:
        return Attribution(extra, parts, "cannot tell")
    warm_s = float(np.mean([pair.warm.total_s for pair in baseline]))
    return Attribution(extra, parts, _evaluate_clocks(clock, extra, warm_s))


def attribute_first_call(
    first_calls_s: Sequence[float], warm_s: float, idle: Attribution, unobserved_clock_s: float
) -> Attribution:
    """Return the causes of a first call's extra latency: those of a call after `idle`, and start-up for the rest.

    `unobserved_clock_s` is the maximum cost of a low clock if no gap was long enough to show one, and otherwise 0.
    """
    extra = estimate_difference([first_s - warm_s for first_s in first_calls_s])
    idle_fraction = min(max(extra.value_s, 0) / idle.extra.value_s, 1) if idle.extra.value_s > 0 else 0
    parts = {cause: part.scale(idle_fraction) for cause, part in idle.parts.items()}
    start_up_s = extra.value_s - idle_fraction * idle.extra.value_s
    if extra.low_s is None:
        parts["start-up"] = DurationEstimate(start_up_s)
    else:
        half_width_s = math.hypot(extra.ci_half_width_s, idle.extra.ci_half_width_s)
        parts["start-up"] = DurationEstimate(
            start_up_s, start_up_s - half_width_s - unobserved_clock_s, start_up_s + half_width_s
        )
    if idle.clocks == "cannot tell":
        return Attribution(extra, parts, "cannot tell")
    clock_s = parts["sm clock"].value_s + parts["memory clock"].value_s
    half_width_s = max(parts["sm clock"].ci_half_width_s, parts["memory clock"].ci_half_width_s)
    clock = DurationEstimate(clock_s, clock_s - half_width_s, clock_s + half_width_s + unobserved_clock_s)
    return Attribution(extra, parts, _evaluate_clocks(clock, extra, warm_s))


def _split_between_clocks(
    clock: DurationEstimate, pairs: Sequence[CallPair]
) -> tuple[DurationEstimate, DurationEstimate]:
    """Return the SM and memory clocks' parts of `clock`.

    Clocks that fell together cannot be separated. Each costs at most what it would if it limited all the work.
    """
    max_sm_s = float(np.mean([pair.warm.total_s * (1 / pair.sm_fraction - 1) for pair in pairs]))
    max_memory_s = float(np.mean([pair.warm.total_s * (1 / pair.memory_fraction - 1) for pair in pairs]))
    if not max_memory_s or not max_sm_s:
        return (_ZERO, clock) if max_memory_s else (clock, _ZERO)
    low_s, high_s = clock.value_s - clock.ci_half_width_s, clock.value_s + clock.ci_half_width_s

    def estimate_part(max_own_s: float, max_other_s: float) -> DurationEstimate:
        value_s = clock.value_s * max_own_s / (max_own_s + max_other_s)
        return DurationEstimate(
            value_s, min(max(low_s - max_other_s, 0), value_s), max(min(high_s, max_own_s), value_s)
        )

    return estimate_part(max_sm_s, max_memory_s), estimate_part(max_memory_s, max_sm_s)


def _evaluate_clocks(clock: DurationEstimate, extra: DurationEstimate, warm_s: float) -> Verdict:
    low_s, high_s = (clock.value_s if bound_s is None else bound_s for bound_s in (clock.low_s, clock.high_s))
    if high_s <= max(_MAX_NO_FRACTION * extra.value_s, NEGLIGIBLE_FRACTION * warm_s):
        return "no"
    if low_s <= 0:
        return "cannot tell"
    return "yes" if clock.value_s >= _MIN_YES_FRACTION * extra.value_s else "partly"
