"""Shifting and scaling time moves the answers accordingly."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from ramp_study.analysis.edges import measure_edge
from ramp_study.analysis.statistics import Interval, estimate_time
from ramp_study.analysis.trace import Trace
from tests.analysis.ideal_traces import (
    IDLE_MHZ,
    make_exponential,
    make_linear,
    make_staircase,
    make_step,
    poll_nvml,
    sample_cycles,
)

TAIL_S = 0.02
fast_settings = settings(derandomize=True, database=None, deadline=None, max_examples=60)
# From 1 up, since the shortest time that counts as more than a step is fixed.
factors = st.floats(1, 100)
shifts_s = st.floats(0, 100)


@st.composite
def traces(draw):
    delay_s, rise_s = draw(st.floats(0.2, 1)), draw(st.floats(0.02, 1))
    stairs = make_staircase(*(delay_s + rise_s * np.arange(4) / 3))
    clock = draw(
        st.sampled_from([make_step(delay_s), stairs, make_linear(delay_s, rise_s), make_exponential(delay_s, rise_s)])
    )
    end_s = delay_s + 8 * rise_s + 0.3
    return sample_cycles(clock, end_s, 0.002) if draw(st.booleans()) else poll_nvml(clock, end_s, 0.0973)


def assert_moved(edge, moved, factor=1.0, shift_s=0.0):
    assert moved.shape == edge.shape
    for before, after in ((edge.delay, moved.delay), (edge.t90, moved.t90)):
        assert after == pytest.approx(tuple(factor * t_s + shift_s for t_s in before))
    assert moved.tau == pytest.approx(tuple(factor * t_s for t_s in edge.tau), rel=1e-4)


@fast_settings
@given(traces(), shifts_s)
def test_measure_edge_is_shift_equivariant(trace, shift_s):
    later = Trace(trace.since_s + shift_s, trace.t_s + shift_s, trace.mhz, trace.refresh_s)
    assert_moved(measure_edge(trace, IDLE_MHZ, TAIL_S), measure_edge(later, IDLE_MHZ, TAIL_S), shift_s=shift_s)


@fast_settings
@given(traces(), factors)
def test_measure_edge_is_scale_equivariant(trace, factor):
    slower = Trace(trace.since_s * factor, trace.t_s * factor, trace.mhz, trace.refresh_s * factor)
    assert_moved(measure_edge(trace, IDLE_MHZ, TAIL_S), measure_edge(slower, IDLE_MHZ, TAIL_S * factor), factor)


@fast_settings
@given(st.lists(st.integers(1000, 1100), min_size=2, max_size=16), st.booleans(), factors, shifts_s)
def test_estimate_time_is_affine_equivariant(times_ms, even, factor, shift_s):
    phases = np.arange(len(times_ms)) / len(times_ms) if even else None
    intervals = [Interval(t_ms / 1000, t_ms / 1000 + 0.1) for t_ms in times_ms]
    estimate = estimate_time(intervals, phases)
    moved = estimate_time(
        [Interval(factor * low + shift_s, factor * high + shift_s) for low, high in intervals], phases
    )
    expected = [factor * t_s + shift_s for t_s in (estimate.low, estimate.value, estimate.high)]
    assert [moved.low, moved.value, moved.high] == pytest.approx(expected)
