"""The model of a GPU's clock governor: its dynamics, its predictions, and its fit to trials."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Annotated, NamedTuple

import msgspec
import numpy as np

from ramp_study.analysis.periods import GovernorPeriod
from ramp_study.analysis.statistics import Interval
from ramp_study.analysis.trace import Floats, Trace, are_distinct_levels, get_tolerance_mhz

Positive = Annotated[float, msgspec.Meta(gt=0, le=1e6)]
NonNegative = Annotated[float, msgspec.Meta(ge=0, le=1e6)]
Fraction = Annotated[float, msgspec.Meta(gt=0, le=1)]

PHASES = (np.arange(16) + 0.5) / 16
_LONG_RUN_PERIODS = 8
_SETTLING_PERIODS = 1500  # a duty just under the threshold loses well under 1% a period

_FRACTIONS = np.arange(1, 401) / 400
_EDGE_MARGIN_S = 0.004  # a switch of clocks takes a few milliseconds
_PHASE_ERROR_S = 0.001  # so a busy fraction is known only this well


class Governor(msgspec.Struct, frozen=True, kw_only=True, forbid_unknown_fields=True):
    """Once a period, the clock is set from the fraction of that period for which the GPU was busy."""

    floor_mhz: Positive
    ceiling_mhz: Positive
    step_mhz: Positive = 15
    period_s: Annotated[float, msgspec.Meta(ge=0.001, le=10)] = msgspec.field(name="tick_s")
    raise_busy: Fraction  # above this, the clock is multiplied by busy / raise_busy
    full_busy: Fraction  # above this, it moves towards the ceiling
    rise_fraction: Fraction = 1.0  # of the remaining distance, each period
    hold_busy: Fraction  # below this, the period counts as low
    # Low periods in a row before the drop.
    hold_period_count: Annotated[int, msgspec.Meta(ge=1)] = msgspec.field(name="hold_ticks")
    drop_fraction: Fraction  # of the clock that an idle GPU loses at the drop
    decay_fraction: Fraction  # and on each low period after it


class GovernorState:
    def __init__(self, governor: Governor, mhz: float) -> None:
        self.governor = governor
        self.target_mhz = mhz  # before quantising
        self.low_period_count = 0
        self._low_busy_sum = 0.0

    @property
    def mhz(self) -> float:
        model = self.governor
        steps = round((self.target_mhz - model.floor_mhz) / model.step_mhz)
        return min(model.floor_mhz + steps * model.step_mhz, model.ceiling_mhz)

    def advance(self, busy: float) -> None:
        """Advance by one period with the busy fraction `busy`."""
        model, mhz = self.governor, self.target_mhz
        if busy >= model.full_busy:
            mhz += model.rise_fraction * (model.ceiling_mhz - mhz)
        elif busy > model.raise_busy:
            mhz += model.rise_fraction * (min(mhz * busy / model.raise_busy, model.ceiling_mhz) - mhz)
        if busy >= model.hold_busy:
            self.low_period_count, self._low_busy_sum = 0, 0.0
        else:
            self.low_period_count += 1
            self._low_busy_sum += busy
            # Light load reduces the fall, in proportion to how near it comes to holding the clock.
            if self.low_period_count == model.hold_period_count:
                mhz *= 1 - model.drop_fraction * (1 - self._low_busy_sum / self.low_period_count / model.hold_busy)
            elif self.low_period_count > model.hold_period_count:
                mhz *= 1 - model.decay_fraction * (1 - busy / model.hold_busy)
        self.target_mhz = max(mhz, model.floor_mhz)


class Throttle(msgspec.Struct, frozen=True, kw_only=True, forbid_unknown_fields=True):
    """Heavy load: an immediate drop, then a power cap that engages and releases as delayed exponentials."""

    burst_mhz: Positive
    sustained_mhz: Positive
    delay_s: NonNegative
    tau_s: Positive
    released_mhz: Positive  # the clock at the moment when sustained heavy load ends
    recovery_delay_s: NonNegative
    recovery_tau_s: Positive

    def compute_depth(self, depth: float, heavy: bool, from_s: float, to_s: float) -> float:
        """Return how far the cap has engaged at `to_s`, 0 to 1. Times count from the last change of load."""
        delay_s, tau_s = (self.delay_s, self.tau_s) if heavy else (self.recovery_delay_s, self.recovery_tau_s)
        moving_s = max(0.0, to_s - max(from_s, delay_s))
        target_depth = 1.0 if heavy else 0.0
        return target_depth + (depth - target_depth) * math.exp(-moving_s / tau_s)

    def compute_cap_mhz(self, depth: float, heavy: bool, ceiling_mhz: float) -> float:
        uncapped_mhz, capped_mhz = (self.burst_mhz, self.sustained_mhz) if heavy else (ceiling_mhz, self.released_mhz)
        return uncapped_mhz + depth * (capped_mhz - uncapped_mhz)


class Bursts(NamedTuple):
    """The intervals in which the GPU was busy, in order."""

    begin_s: Floats
    end_s: Floats


def compute_busy_fractions(bursts: Bursts, edges_s: Floats) -> Floats:
    totals_s = np.append(0, np.cumsum(bursts.end_s - bursts.begin_s))
    knots_s, busy_s = np.column_stack(bursts).ravel(), np.column_stack([totals_s[:-1], totals_s[1:]]).ravel()
    fractions: Floats = np.diff(np.interp(edges_s, knots_s, busy_s)) / np.diff(edges_s)
    return fractions


def replay_governor(governor: Governor, busy: Floats) -> Floats:
    """Return the clock during each period, from a warm start."""
    state, clocks = GovernorState(governor, governor.ceiling_mhz), []
    for fraction in busy.tolist():
        clocks.append(state.mhz)
        state.advance(fraction)
    return np.array(clocks)


def predict_mean_clocks_mhz(governor: Governor, warm_s: float, anchor_s: float, loads: list[Bursts]) -> Floats:
    """Return the mean clock over each load's busy time. The loads follow a warm-up that ends at `warm_s`."""
    begin_s = warm_s - (warm_s - anchor_s) % governor.period_s
    edges_s = np.arange(begin_s, loads[-1].end_s[-1] + governor.period_s, governor.period_s)
    warm_up = compute_busy_fractions(Bursts(np.array([begin_s]), np.array([warm_s])), edges_s)
    busy_fractions = np.array([compute_busy_fractions(load, edges_s) for load in loads])
    means: Floats = (
        busy_fractions @ replay_governor(governor, warm_up + busy_fractions.sum(axis=0)) / busy_fractions.sum(axis=1)
    )
    return means


def predict_periodic_mhz(governor: Governor, busy_s: float, gap_s: float, duration_s: float | None) -> Floats:
    """Return, for each of PHASES, the mean clock of periodic traffic that starts at the ceiling.

    The mean is over its first `duration_s`, or over the steady state if that is None.
    """
    settle_s = (governor.hold_period_count + _SETTLING_PERIODS) * governor.period_s
    # Nothing changes any more in a longer gap.
    period_s = busy_s + min(gap_s, settle_s)
    if duration_s is None:
        skip_s = np.ceil(settle_s / period_s) * period_s
        end_s = skip_s + max(np.ceil(settle_s / 3 / period_s), _LONG_RUN_PERIODS) * period_s
    else:
        skip_s, end_s, period_s = 0.0, duration_s, busy_s + gap_s
    means = []
    for phase in PHASES:
        edges_s = np.arange(-phase * governor.period_s, end_s + governor.period_s, governor.period_s)
        busy = [
            np.diff(t_s // period_s * busy_s + np.minimum(t_s % period_s, busy_s)) / governor.period_s
            for t_s in (np.clip(edges_s, from_s, end_s) for from_s in (0, skip_s))
        ]
        busy[0][0] += phase  # the end of the warm-up
        means.append(np.average(replay_governor(governor, busy[0]), weights=busy[1]))
    return np.array(means)


class PeriodTable(NamedTuple):
    """One trial: for each period, its busy fraction and the clock during it (NaN where it was not read)."""

    busy: Floats
    mhz: Floats


@dataclass(frozen=True)
class GovernorFit:
    governor: Governor
    thresholds: dict[str, Interval]  # the values of each busy fraction that fit the trials equally well
    irreducible_widths: dict[str, float]  # the part of each one's width that no further trial could remove


def tabulate_periods(trace: Trace, bursts: Bursts, period: GovernorPeriod) -> PeriodTable:
    """Return the busy fraction and the median clock of each governor period in one trial."""
    begin_s = bursts.begin_s[0] - period.get_phase(bursts.begin_s[0]) * period.period_s
    edges_s = np.arange(begin_s, trace.t_s[-1] + period.period_s, period.period_s)
    inside = (trace.since_s - begin_s) % period.period_s > _EDGE_MARGIN_S
    inside &= (trace.since_s - begin_s) % period.period_s + trace.t_s - trace.since_s < period.period_s - _PHASE_ERROR_S
    index = np.searchsorted(edges_s, trace.since_s[inside], side="right") - 1
    seconds, clocks = (trace.t_s - trace.since_s)[inside], trace.mhz[inside]
    # The median: a switch may come some milliseconds early or late, and a mean would show a false small change.
    totals_s = np.bincount(index, seconds, len(edges_s) - 1)
    order, seen = np.lexsort((clocks, index)), totals_s > 0
    halfway_s = (np.cumsum(totals_s) - totals_s / 2)[seen]
    mhz = np.full(len(totals_s), np.nan)
    mhz[seen] = clocks[order[np.searchsorted(np.cumsum(seconds[order]), halfway_s)]]
    return PeriodTable(compute_busy_fractions(bursts, edges_s), mhz)


def fit_governor(
    trials: Sequence[PeriodTable], period_s: float, floor_mhz: float, ceiling_mhz: float, step_mhz: float
) -> GovernorFit | None:
    """Return the fitted model, or None if `trials` show no rise or no fall."""
    # A busy period without a reading separates the trials, so that none is taken as the history of the next.
    busy = np.concatenate([np.append(trial.busy, 1) for trial in trials])
    mhz = np.concatenate([np.append(trial.mhz, np.nan) for trial in trials])
    trial_indices = np.repeat(np.arange(len(trials)), [len(trial.busy) + 1 for trial in trials])
    rise = _fit_rise(busy[:-1], mhz[:-1], mhz[1:], ceiling_mhz, step_mhz)
    if rise is None:
        return None
    rise_fraction, raise_busy, full_busy = rise
    fall = _fit_fall(busy, mhz, trial_indices, floor_mhz, ceiling_mhz, raise_busy.high)
    if fall is None:
        return None
    hold_busy, hold_period_count, drop_fraction, decay_fraction = fall
    uncertainty = _PHASE_ERROR_S / period_s
    thresholds = {"raise_busy": raise_busy, "full_busy": full_busy, "hold_busy": hold_busy}
    governor = Governor(
        floor_mhz=floor_mhz,
        ceiling_mhz=ceiling_mhz,
        step_mhz=step_mhz,
        period_s=period_s,
        raise_busy=raise_busy.middle,
        full_busy=full_busy.middle,
        rise_fraction=rise_fraction,
        hold_busy=min(hold_busy.middle, raise_busy.middle),
        hold_period_count=hold_period_count,
        drop_fraction=drop_fraction,
        decay_fraction=decay_fraction,
    )
    widened = {
        name: Interval(max(interval.low - uncertainty, _FRACTIONS[0]), min(interval.high + uncertainty, 1.0))
        for name, interval in thresholds.items()
    }
    # Load just short of holding the clock lowers it too little to see.
    undetectable_fraction = min((get_tolerance_mhz(ceiling_mhz) + step_mhz / 2) / ceiling_mhz / drop_fraction, 0.9)
    low, high = widened["hold_busy"]
    widened["hold_busy"] = Interval(
        low, max(high, min(hold_busy.high / (1 - undetectable_fraction), widened["raise_busy"].high))
    )
    irreducible_widths = {
        name: (interval.high - interval.low) - (thresholds[name].high - thresholds[name].low)
        for name, interval in widened.items()
    }
    return GovernorFit(governor, widened, irreducible_widths)


def _fit_rise(
    busy: Floats, mhz: Floats, next_mhz: Floats, ceiling_mhz: float, step_mhz: float
) -> tuple[float, Interval, Interval] | None:
    has_headroom = (mhz < 0.8 * ceiling_mhz) & (next_mhz >= mhz - step_mhz / 2)
    saturated = has_headroom & (busy > 0.98)
    if not saturated.any():
        return None
    rise_fraction = min(1.0, float((next_mhz - mhz)[saturated].sum() / (ceiling_mhz - mhz)[saturated].sum()))
    if rise_fraction <= 0:
        return None
    partial = has_headroom & (busy > 0.02) & (busy <= 0.98)
    busy, mhz, next_mhz = busy[partial], mhz[partial], next_mhz[partial]

    def compute_errors(target_mhz: Floats | float) -> Floats:
        """Return the errors in clock steps beyond quantisation, capped so that one outlier cannot decide."""
        error_mhz = np.abs(mhz + rise_fraction * (target_mhz - mhz) - next_mhz)
        capped: Floats = np.clip(error_mhz / step_mhz - 1.0, 0, 1)
        return capped

    scaled = compute_errors(np.clip(mhz * busy / _FRACTIONS[:, None], mhz, ceiling_mhz))
    is_full = (busy >= _FRACTIONS[:, None]).astype(float)
    cost = scaled @ (1 - is_full).T + is_full @ compute_errors(ceiling_mhz)  # by raise_busy, then full_busy
    cost[_FRACTIONS[:, None] > _FRACTIONS] = np.inf
    best_raise, best_full = np.nonzero(cost <= cost.min() + 0.25)
    return rise_fraction, _to_fraction_interval(best_raise), _to_fraction_interval(best_full)


def _fit_fall(
    busy: Floats,
    mhz: Floats,
    trial_indices: np.typing.NDArray[np.int_],
    floor_mhz: float,
    ceiling_mhz: float,
    max_hold_busy: float,
) -> tuple[Interval, int, float, float] | None:
    seen = np.flatnonzero(~np.isnan(mhz))
    before, after = seen[:-1], seen[1:]
    is_at_ceiling = (trial_indices[before] == trial_indices[after]) & (
        mhz[before] >= ceiling_mhz - get_tolerance_mhz(ceiling_mhz)
    )
    falls = mhz[after] < mhz[before] - get_tolerance_mhz(ceiling_mhz)
    drops, stays = after[is_at_ceiling & falls], after[is_at_ceiling & ~falls]
    if not len(drops) or not are_distinct_levels(floor_mhz, ceiling_mhz):
        return None

    candidates = _FRACTIONS[max_hold_busy >= _FRACTIONS]
    index = np.arange(len(busy))
    # The low periods in a row that came before each period, for each candidate threshold.
    runs = index - np.maximum.accumulate(np.where(busy >= candidates[:, None], index, -1), axis=1)
    runs = np.roll(runs, 1, axis=1)
    holds = np.maximum(np.quantile(runs[:, drops], 0.25, axis=1, method="lower"), 1)[:, None]
    unread_counts = (after - before)[is_at_ceiling & falls] - 1
    is_mispredicted = (runs[:, drops] < holds) | (runs[:, drops] - unread_counts > holds)
    cost = is_mispredicted.sum(axis=1) + (runs[:, stays] == holds).sum(axis=1)
    best = np.flatnonzero(cost == cost.min())
    # A late drop fits a low threshold and a short hold as well as the reverse; take one consistent pair.
    hold_period_count = int(holds[best[-1], 0])
    best = best[holds[best, 0] == hold_period_count]
    hold_busy, run = _to_fraction_interval(best), runs[best[len(best) // 2]]

    idleness = 1 - np.minimum(busy / hold_busy.middle, 1)
    mean_idleness = np.array([idleness[max(drop - hold_period_count, 0) : drop].mean() for drop in drops])
    lost = 1 - mhz[drops] / ceiling_mhz
    drop_fraction = lost @ mean_idleness / max(mean_idleness @ mean_idleness, 1e-9)
    decaying = (
        (trial_indices[before] == trial_indices[after])
        & (run[before] >= hold_period_count)
        & (run[after] > run[before])
    )
    decaying &= mhz[after] > floor_mhz + get_tolerance_mhz(floor_mhz)
    total_idleness = np.append(0, np.cumsum(idleness))
    idle_period_count = (total_idleness[after] - total_idleness[before])[decaying].sum()
    decay_fraction = (
        -np.expm1(np.log(mhz[after] / mhz[before])[decaying].sum() / idle_period_count) if idle_period_count else 1.0
    )
    drop_fraction, decay_fraction = np.clip([drop_fraction, decay_fraction], 1e-6, 1).tolist()
    return hold_busy, hold_period_count, drop_fraction, decay_fraction


def _to_fraction_interval(indices: np.typing.NDArray[np.intp]) -> Interval:
    return Interval(float(_FRACTIONS[indices.min()] - _FRACTIONS[0]), float(_FRACTIONS[indices.max()]))
