"""Synthetic GPUs whose true ramp times are known. Nothing here comes from the product's model."""

import math
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

SWITCH_S = 0.0005  # what a jump of the clock takes
_KNOTS = np.linspace(0, 1, 1501) ** 2  # closest together where a curve bends most


def get_tolerance_mhz(level_mhz):
    return max(8.0, 0.012 * level_mhz)


class ProgressCurve(NamedTuple):
    """Progress from 0 to 1 over time, straight between the knots."""

    t_s: np.ndarray
    progress: np.ndarray
    jumps_s: tuple = ()

    def find_crossing_s(self, fraction):
        after = int(np.argmax(self.progress >= fraction))
        return float(np.interp(fraction, self.progress[after - 1 : after + 1], self.t_s[after - 1 : after + 1]))

    def find_settling_s(self, fraction):
        return float(self.t_s[np.flatnonzero(np.abs(self.progress - 1) > fraction)[-1] + 1])

    def shift(self, by_s):
        return ProgressCurve(self.t_s + by_s, self.progress, tuple(jump_s + by_s for jump_s in self.jumps_s))


def make_stairs(jumps_s, levels):
    t_s = np.add.outer(jumps_s, [0, SWITCH_S]).ravel()
    return ProgressCurve(t_s, np.repeat([0, *levels], 2)[1:-1], tuple(jumps_s))


def _make_smooth_form(function, length):
    """Return a function that scales the curve so that it reaches 90% at a given time."""
    unit = ProgressCurve(length * _KNOTS, np.append(function(length * _KNOTS[:-1]), 1))
    unit_t90 = unit.find_crossing_s(0.9)
    return lambda rise_s: ProgressCurve(unit.t_s * rise_s / unit_t90, unit.progress)


def _draw_form(shape, rng):
    """Return a function from a rise time to a curve that starts at 0."""
    if shape in ("flat", "step", "periodic"):
        return lambda rise_s: make_stairs([0.0], [1.0])
    if shape == "staircase":
        heights = rng.uniform(1, 1.5, rng.integers(3, 7))
        return lambda rise_s: make_stairs(np.linspace(0, rise_s, len(heights)), heights.cumsum() / heights.sum())
    if shape == "linear":
        return _make_smooth_form(lambda x: x, 1)
    if shape == "sigmoid":
        power = rng.uniform(2, 4)
        return _make_smooth_form(lambda x: 1 - np.exp(-(x**power)), 4)
    if shape == "overshoot":
        damping = rng.uniform(0.45, 0.7)  # peaks 5 to 20% too far
        return _make_smooth_form(lambda x: 1 - np.exp(-damping * x) * _compute_ringing(x, damping), 25)
    if shape == "two time constants":
        slow_fraction, ratio = rng.uniform(0.2, 0.5), rng.uniform(3, 8)
        return _make_smooth_form(
            lambda x: 1 - slow_fraction * np.exp(-x) - (1 - slow_fraction) * np.exp(-ratio * x), 10
        )
    return _make_smooth_form(lambda x: 1 - np.exp(-x), 10)


def _compute_ringing(x, damping):
    frequency = math.sqrt(1 - damping**2)
    return np.cos(frequency * x) + damping / frequency * np.sin(frequency * x)


EXPONENTIALS = ("exponential", "dips", "two modes", "unfinished")
SHAPES = (
    "flat",
    "step",
    "staircase",
    "periodic",
    "linear",
    "sigmoid",
    "overshoot",
    "two time constants",
    *EXPONENTIALS,
)


class Truth(NamedTuple):
    """Means over all the trials that the GPU could ever give."""

    delay: float
    t90: float
    tau: float | None


@dataclass(frozen=True)
class SyntheticGpu:
    shape: str
    form: object
    from_levels_mhz: tuple  # each trial starts from one of them
    to_mhz: float
    wait_s: float
    rise_s: float
    spread: float  # of the wait and the rise between trials, as a standard deviation of their logarithms
    period_s: float  # the ramp also waits for a timer of this period; 0 for none
    late_fraction: float  # of the trials, in a second mode
    late_s: float

    @classmethod
    def draw(cls, shape, rise_s, rng):
        top_mhz = float(rng.choice([1410, 1695, 1980, 2520]))
        lows_mhz = [(210.0,), (345.0,), (345.0, 420.0), (210.0, 405.0, 600.0), (top_mhz - 600,)][rng.integers(5)]
        if shape == "overshoot":
            lows_mhz = (600.0,)  # leaves room below
        if shape == "flat":
            from_levels_mhz, to_mhz = (level_mhz := float(rng.choice([*lows_mhz, top_mhz])),), level_mhz
        elif shape == "periodic" or rng.random() < 0.5:
            from_levels_mhz, to_mhz = lows_mhz, top_mhz
        else:
            from_levels_mhz, to_mhz = (top_mhz,), lows_mhz[0]
        has_timer = shape == "periodic" or rng.random() < 0.5
        return cls(
            shape,
            _draw_form(shape, rng),
            from_levels_mhz,
            to_mhz,
            wait_s=0.0 if shape == "periodic" else rise_s * rng.uniform(0.05, 2),
            rise_s=rise_s,
            spread=float(rng.choice([0.01, 0.05, 0.15])),
            period_s=rise_s * rng.uniform(0.3, 1.5) * has_timer,
            late_fraction=rng.uniform(0.3, 0.5) * (shape == "two modes"),
            late_s=rise_s * rng.uniform(1, 3),
        )

    def draw_trial(self, phase, rng):
        """Return the level that one trial starts from, and its curve."""
        from_mhz = self.from_levels_mhz[rng.integers(len(self.from_levels_mhz))]
        if self.shape == "periodic":
            return from_mhz, self._make_periodic_curve(from_mhz, phase)
        wait, rise = rng.lognormal(-(self.spread**2) / 2, self.spread, 2)  # both have a mean of 1
        start_s = self.wait_s * wait + self.period_s * (1 - phase) + self.late_s * (rng.random() < self.late_fraction)
        return from_mhz, self.form(self.rise_s * rise).shift(start_s)

    def _make_periodic_curve(self, from_mhz, phase):
        """Return a governor's rise: full after a mostly busy first period, partial after a half-busy one."""
        busy = 1 - phase
        first_s = busy * self.period_s
        if busy > 0.76:
            return make_stairs([first_s], [1.0])
        part = min(from_mhz * max(busy / 0.4 - 1, 0) / (self.to_mhz - from_mhz), 0.6)
        return make_stairs([first_s, first_s + self.period_s], [part, 1.0])

    def compute_truth(self):
        if self.shape == "periodic":
            phases = (np.arange(100) + 0.5) / 100
            curves = [(mhz, self._make_periodic_curve(mhz, phase)) for mhz in self.from_levels_mhz for phase in phases]
        else:
            start_s = self.wait_s + self.period_s / 2 + self.late_s * self.late_fraction
            curves = [(mhz, self.form(self.rise_s).shift(start_s)) for mhz in self.from_levels_mhz]
        delays_s = [
            curve.find_crossing_s(max(0.02, get_tolerance_mhz(mhz) / abs(self.to_mhz - mhz))) for mhz, curve in curves
        ]
        t90s_s = [curve.find_crossing_s(0.9) for _, curve in curves]
        tau_s = self.rise_s / math.log(10) if self.shape in EXPONENTIALS else None
        return Truth(float(np.mean(delays_s)), float(np.mean(t90s_s)), tau_s)
