"""The shape of a transition, and the delayed exponential that fits it best."""

import math
from typing import NamedTuple

import numpy as np

from ramp_study.analysis.statistics import Interval
from ramp_study.analysis.trace import Floats, Trace, get_tolerance_mhz
from ramp_study.core.metric import Shape

# At a fine enough resolution every clock switch has several steps. One faster than this counts as a single step.
FINEST_S = 0.002
_POINTS_PER_RISE = 100
_EPSILON = 1e-6  # of the grid spacing
_STEP_FRACTION = 0.8  # of the amplitude, at once
_STAIR_FRACTION = 0.08  # a jump of this much, then a pause, is a stair; less is the clock's quantisation
_MIN_LEVELS = 3  # intermediate ones, to distinguish one curve from another
_MAX_RESIDUAL = 0.08  # the mean distance from the curve, of the amplitude
_MAX_EARLY_PROGRESS = 0.2  # of the amplitude: more than this at the first movement means a fit to what followed a jump
_OUTLIER_SCALE = 0.05  # of the amplitude: a reading this far off the curve counts half
_REWEIGHTINGS = 3
_LOG_TAUS = np.linspace(math.log(0.05), math.log(5), 60)  # in units of the rise


class Fit(NamedTuple):
    delay_s: float
    tau_s: float
    residual: float
    asymptote: float = 1.0  # as a fraction of the observed amplitude

    def evaluate(self, t_s: Floats) -> Floats:
        return -self.asymptote * np.expm1(-np.maximum(t_s - self.delay_s, 0) / self.tau_s)


def describe_transition(
    trace: Trace, from_mhz: float, to_mhz: float, delay: Interval, t90: Interval
) -> tuple[Shape, Fit | None]:
    """Return the shape of the ramp, and its exponential fit if the sensor resolves it and it fits well."""
    rise_s = t90.high - delay.high
    if trace.refresh_s:
        spacing_s = trace.refresh_s * max(round(rise_s / _POINTS_PER_RISE / trace.refresh_s), 1)
    else:
        spacing_s = max(FINEST_S, rise_s / _POINTS_PER_RISE, delay.high - delay.low)
    # One reading per grid point, from the first movement to where an exponential is 99% done.
    # The points lie just short of the readings' boundaries, so that rounding does not choose between two.
    grid_s = delay.high + spacing_s * (np.arange(int(2 * rise_s / spacing_s + _EPSILON) + 3) - _EPSILON)
    grid_s = grid_s[grid_s <= trace.t_s[-1]]
    t_s, mhz = _sample_readings(trace, grid_s)
    progress = (mhz - from_mhz) / (to_mhz - from_mhz)
    jumps = np.diff(progress, prepend=0)
    is_intermediate = (grid_s < t90.high) & (progress > 0.02) & (progress < 0.9)
    if jumps.max() >= _STEP_FRACTION or is_intermediate.sum() < _MIN_LEVELS:
        return "step", None
    if len(np.unique(np.round(progress[is_intermediate] / 0.02))) < _MIN_LEVELS:
        return "staircase", None

    fit = _fit_exponential(t_s, progress, rise_s, 2 * get_tolerance_mhz(to_mhz) / abs(to_mhz - from_mhz))
    pause_follows = np.append(np.abs(jumps[1:]) < jumps[:-1] / 4, True)
    shape: Shape = "exponential"
    if jumps[(jumps > _STAIR_FRACTION) & pause_follows].sum() >= 0.5:
        shape = "staircase"
    elif fit is None or _compute_mean_error(_fit_line(t_s, progress, is_intermediate) - progress) < _compute_mean_error(
        fit.evaluate(t_s) - progress
    ):
        shape = "linear"
    if fit is None or fit.residual > _MAX_RESIDUAL or fit.evaluate(np.array(delay.low)) > _MAX_EARLY_PROGRESS:
        return shape, None
    return shape, fit


def _sample_readings(trace: Trace, grid_s: Floats) -> tuple[Floats, Floats]:
    """Return the time and the value of the reading that represents each grid point."""
    if trace.refresh_s:
        # A held value is read in mid-hold, where a refresh that came a little late does not matter.
        return grid_s, trace.at(grid_s + trace.refresh_s / 2)
    middles_s = (trace.since_s + trace.t_s) / 2
    nearest = np.searchsorted((middles_s[:-1] + middles_s[1:]) / 2, grid_s)
    return middles_s[nearest], trace.mhz[nearest]


def _fit_line(t_s: Floats, progress: Floats, is_intermediate: np.typing.NDArray[np.bool_]) -> Floats:
    centred_s = t_s - t_s[is_intermediate].mean()
    slope = np.average(progress * centred_s, weights=is_intermediate) / np.average(
        centred_s**2, weights=is_intermediate
    )
    line: Floats = np.clip(progress[is_intermediate].mean() + slope * centred_s, 0, 1)
    return line


def _compute_mean_error(residuals: Floats) -> float:
    return float(np.abs(residuals).mean())


def _fit_exponential(t_s: Floats, progress: Floats, rise_s: float, tolerance: float) -> Fit | None:
    """Fit `asymptote - height * exp(-t / tau)`. That is linear for a given tau, so a grid of taus is solved at once.

    A trial ends before an exponential has converged, so `asymptote` may differ from 1 by `tolerance`.
    """
    elapsed = (t_s - t_s[0]) / rise_s
    decays = np.exp(np.outer(-np.exp(-_LOG_TAUS), elapsed))
    # A dip under load must not bias the fit.
    drawdowns = np.maximum.accumulate(progress.clip(max=1)) - progress
    residuals = np.maximum(drawdowns, progress - 1)
    for _ in range(_REWEIGHTINGS):
        weights = 1 / (1 + (residuals / _OUTLIER_SCALE) ** 2) ** 2
        weights /= weights.sum()
        tau = math.exp(_find_minimum(_LOG_TAUS, _solve(decays, progress, weights, tolerance)[2]))
        decay = np.exp(-elapsed / tau)
        asymptote, height, _error = (
            float(values[0]) for values in _solve(decay[np.newaxis], progress, weights, tolerance)
        )
        residuals = asymptote - height * decay - progress
    if height <= 0 or asymptote <= 0:
        return None
    delay_s = float(t_s[0]) + tau * rise_s * math.log(height / asymptote)
    return Fit(delay_s, tau * rise_s, _compute_mean_error(residuals), asymptote)


def _solve(decays: Floats, progress: Floats, weights: Floats, tolerance: float) -> tuple[Floats, Floats, Floats]:
    """Return, for each row of `decays`, the weighted least-squares asymptote, height and squared error."""
    mean, mean_decay = weights @ progress, decays @ weights
    square, product = decays**2 @ weights, decays @ (weights * progress)
    free_asymptote = (mean * square - mean_decay * product) / np.maximum(square - mean_decay**2, 1e-12)
    asymptote = free_asymptote.clip(1 - tolerance, 1 + tolerance)
    height = (asymptote * mean_decay - product) / square
    return asymptote, height, asymptote**2 - 2 * asymptote * mean + weights @ progress**2 - height**2 * square


def _find_minimum(grid: Floats, errors: Floats) -> float:
    """Return the vertex of the parabola through the lowest point of a uniform grid and its two neighbours."""
    best = int(errors.argmin())
    if best in (0, len(grid) - 1):
        return float(grid[best])
    before, at, after = errors[best - 1 : best + 2]
    return float(grid[best] + (grid[1] - grid[0]) * (before - after) / (2 * (before - at + after - at)))
