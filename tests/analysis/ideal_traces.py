"""Noiseless clocks, and traces of them."""

import numpy as np

from ramp_study.analysis.trace import Trace

IDLE_MHZ, BUSY_MHZ = 345.0, 1980.0


def make_rise(progress):
    return lambda t_s: IDLE_MHZ + (BUSY_MHZ - IDLE_MHZ) * progress(t_s)


def make_step(at_s):
    return make_rise(lambda t_s: t_s >= at_s)


def make_staircase(*jumps_s):
    return make_rise(lambda t_s: np.searchsorted(jumps_s, t_s) / len(jumps_s))


def make_linear(delay_s, duration_s):
    return make_rise(lambda t_s: np.clip((t_s - delay_s) / duration_s, 0, 1))


def make_exponential(delay_s, tau_s):
    return make_rise(lambda t_s: 1 - np.exp(-np.maximum(t_s - delay_s, 0) / tau_s))


def sample_cycles(clock, end_s, period_s=0.001):
    since_s = np.arange(0, end_s, period_s)
    return Trace(since_s, since_s + period_s, clock(since_s + period_s / 2))


def poll_nvml(clock, end_s, refresh_s=0.1, first_refresh_s=0.0):
    """Return a sample-and-hold trace that is polled every millisecond."""
    t_s = np.arange(0, end_s, 0.001)
    return Trace.from_polls(t_s, clock(t_s - (t_s - first_refresh_s) % refresh_s), refresh_s)
