"""A clock over time, with its sensor's time resolution."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np
from numpy.typing import NDArray

Floats = NDArray[np.float64]
CLOCK_READING_ERROR_MHZ = 2.0  # how far the SMs of one GPU differ at light load

_LOOKAHEAD_S = 1.0  # a power controller's dips recur about this often
_STEADY_TOLERANCE = 0.005


def get_tolerance_mhz(level_mhz: float) -> float:
    """Return how far readings of one level can differ: a boosted clock jitters by a 15 MHz step."""
    return max(8.0, 0.012 * level_mhz)


def get_min_amplitude_mhz(upper_mhz: float) -> float:
    """Return the smallest distance below `upper_mhz` that counts as a ramp."""
    return 2.5 * get_tolerance_mhz(upper_mhz)


def are_distinct_levels(from_mhz: float, to_mhz: float) -> bool:
    """Return whether two levels differ by more than the minimum amplitude of a ramp."""
    return abs(to_mhz - from_mhz) > get_min_amplitude_mhz(max(from_mhz, to_mhz))


@dataclass(frozen=True)
class Trace:
    """Observation i says: the clock was `mhz[i]` at some time from `since_s[i]` to `t_s[i]`."""

    since_s: Floats
    t_s: Floats
    mhz: Floats
    refresh_s: float = 0.0  # of a sample-and-hold sensor; 0 for one that averages over each interval

    @classmethod
    def from_polls(cls, t_s: Floats, mhz: Floats, refresh_s: float) -> "Trace":
        return cls(t_s - refresh_s, t_s, mhz, refresh_s)

    def __len__(self) -> int:
        return len(self.t_s)

    def between(self, begin_s: float, end_s: float) -> "Trace":
        keep = (self.t_s >= begin_s) & (self.t_s <= end_s)
        return replace(self, since_s=self.since_s[keep], t_s=self.t_s[keep], mhz=self.mhz[keep])

    def at(self, t_s: Floats) -> Floats:
        """Return the reading that applies at each of the times `t_s`."""
        from_s = self.t_s if self.refresh_s else self.since_s
        return self.mhz[np.maximum(np.searchsorted(from_s, t_s, side="right") - 1, 0)]

    def resample(self, begin_s: float, end_s: float, count: int = 201) -> Floats:
        """Return `count` readings at uniform times, so that the dense samples around edges do not bias a statistic."""
        return self.at(np.linspace(begin_s, end_s, count))

    def mean_mhz(self, begin_s: float = -np.inf, end_s: float = np.inf) -> float:
        """Return the time-weighted mean of an averaging sensor's readings from `begin_s` to `end_s`."""
        weights = np.clip(self.t_s, begin_s, end_s) - np.clip(self.since_s, begin_s, end_s)
        return float(np.average(self.mhz, weights=weights))


def find_steady_index(
    ends_s: Sequence[float] | Floats, mhz: Sequence[float] | Floats, hold_s: float = 0.0
) -> int | None:
    """Return the first block whose clock is within the range of those over a second later and after `hold_s`."""
    ends, clocks = np.asarray(ends_s), np.asarray(mhz)
    for index, later_index in enumerate(np.searchsorted(ends, np.maximum(ends + _LOOKAHEAD_S, hold_s))):
        later_mhz = clocks[later_index:]
        if (
            len(later_mhz)
            and (1 - _STEADY_TOLERANCE) * later_mhz.min() <= clocks[index] <= (1 + _STEADY_TOLERANCE) * later_mhz.max()
        ):
            return index
    return None
