"""Synthetic views of a clock, as each of the three kinds of sensor would give them."""

import numpy as np

from ramp_study.analysis.trace import Trace

_STEP_MHZ = 15
_BOOSTED_MHZ = 1350
_NOISE_MHZ = 1.7  # over 10 us
_GLITCH_PROBABILITY = 0.001
_POLL_S = 0.001
PROBE_PERIOD_S = 0.005
CYCLE_SAMPLE_PERIOD_S = 0.001


def add_quantisation_and_jitter(clock, end_s, rng):
    """Return `clock` in whole steps. A boosted one spends a fifth of its time a step too high or too low."""
    changes_s = np.sort(rng.uniform(0, end_s, int(end_s / 0.05) + 1))
    jitter_mhz = rng.choice([-_STEP_MHZ, 0, _STEP_MHZ], len(changes_s) + 1, p=[0.1, 0.8, 0.1])

    def get_hardware_mhz(t_s):
        mhz = _STEP_MHZ * np.round(clock(t_s) / _STEP_MHZ)
        return mhz + (mhz > _BOOSTED_MHZ) * jitter_mhz[np.searchsorted(changes_s, t_s)]

    return get_hardware_mhz


def sample_cycles(clock, end_s, jumps_s, rng):
    """Return means over 1 ms, and over 10 us around each jump."""
    detail_s = np.add.outer(jumps_s, np.arange(-1e-4, 6e-4, 1e-5)).ravel()
    t_s = np.union1d(np.arange(2e-5, end_s, CYCLE_SAMPLE_PERIOD_S), detail_s[(detail_s > 0) & (detail_s < end_s)])
    return _sample_means(clock, t_s[:-1], t_s[1:], rng)


def sample_probes(clock, end_s, rng):
    since_s = np.arange(0, end_s, PROBE_PERIOD_S)
    since_s += rng.uniform(0, 3e-4, len(since_s))
    return _sample_means(clock, since_s, since_s + 2e-5, rng)


def _sample_means(clock, since_s, t_s, rng):
    length_s = t_s - since_s
    mhz = (clock(since_s + length_s / 4) + clock(t_s - length_s / 4)) / 2
    mhz += rng.normal(0, _NOISE_MHZ, len(mhz)) * np.clip(1e-5 / length_s, 0.2, 1)
    mhz[rng.random(len(mhz)) < _GLITCH_PROBABILITY] *= 0.7
    return Trace(since_s, t_s, mhz)


def poll_nvml(clock, end_s, refresh_s, refresh_anchor_s):
    """Return the trace as a fast poller stores it: both ends, and the readings on each side of a refresh."""
    refreshes_s = np.arange(refresh_anchor_s % refresh_s - refresh_s, end_s, refresh_s)
    t_s = np.add.outer(refreshes_s, [-_POLL_S / 2, _POLL_S / 2]).ravel()
    t_s = np.concatenate([[0], t_s[(t_s > 0) & (t_s < end_s)], [end_s]])
    return Trace.from_polls(t_s, clock(refreshes_s)[np.searchsorted(refreshes_s, t_s, side="right") - 1], refresh_s)
