import math

import numpy as np
import pytest

from ramp_study.analysis.edges import find_first_crossing, measure_edge
from ramp_study.analysis.trace import Trace
from tests.analysis.ideal_traces import (
    BUSY_MHZ,
    IDLE_MHZ,
    make_exponential,
    make_linear,
    make_rise,
    make_staircase,
    make_step,
    poll_nvml,
    sample_cycles,
)

TAIL_S = 0.02


def contains(interval, t_s):
    return interval.low <= t_s <= interval.high


@pytest.mark.parametrize(
    ("shape", "clock", "t90_s"),
    [
        ("step", make_step(0.2), 0.2),
        ("staircase", make_staircase(0.2, 0.3, 0.4, 0.5), 0.5),
        ("linear", make_linear(0.2, 0.4), 0.56),
        ("exponential", make_exponential(0.2, 0.15), 0.2 + 0.15 * math.log(10)),
    ],
)
@pytest.mark.parametrize("falls", [False, True])
def test_measure_edge_finds_the_shape_and_times(shape, clock, t90_s, falls):
    trace = sample_cycles(lambda t_s: IDLE_MHZ + BUSY_MHZ - clock(t_s) if falls else clock(t_s), 2)
    edge = measure_edge(trace, BUSY_MHZ if falls else IDLE_MHZ, TAIL_S)
    assert edge.shape == shape
    assert edge.delay.middle == pytest.approx(0.2, abs=0.01)
    assert contains(edge.t90, t90_s)
    assert edge.t90.high - edge.t90.low < 0.025


@pytest.mark.parametrize("sensor", [sample_cycles, poll_nvml])
def test_measure_edge_fits_the_time_constant_of_an_exponential(sensor):
    edge = measure_edge(sensor(make_exponential(0.25, 0.3), 4), IDLE_MHZ, TAIL_S)
    assert edge.tau.middle == pytest.approx(0.3, rel=0.01)
    assert edge.fit.delay_s == pytest.approx(0.25, abs=0.005)


def test_measure_edge_is_unbiased_by_a_trace_that_ends_within_tolerance():
    trace = sample_cycles(lambda t_s: BUSY_MHZ - 600 * np.exp(-t_s / 0.3), 1)  # ends 21 MHz short
    edge = measure_edge(trace, BUSY_MHZ - 600, TAIL_S, finished=True)
    assert edge.tau.middle == pytest.approx(0.3, rel=0.01)
    assert contains(edge.t90, 0.3 * math.log(10))


@pytest.mark.parametrize("first_refresh_s", [0.005, 0.045, 0.055, 0.095])
def test_measure_edge_brackets_a_step_between_two_refreshes_without_a_time_constant(first_refresh_s):
    edge = measure_edge(poll_nvml(make_step(0.25), 1, first_refresh_s=first_refresh_s), IDLE_MHZ, TAIL_S)
    assert contains(edge.t90, 0.25)
    assert edge.t90.high - edge.t90.low == pytest.approx(0.101)
    assert (edge.shape, edge.fit, edge.tau.low) == ("step", None, 0)
    assert edge.tau.high >= 0.1


def test_measure_edge_counts_a_fast_multi_step_switch_as_one_step():
    edge = measure_edge(sample_cycles(make_staircase(0.01, 0.0101, 0.0108, 0.011), 0.05, 1e-5), IDLE_MHZ, TAIL_S)
    assert (edge.shape, edge.tau) == ("step", (0, 0.002))
    assert edge.t90.middle == pytest.approx(0.011, abs=2e-5)


def test_measure_edge_does_not_fit_a_jump_with_a_slow_tail():
    clock = make_rise(lambda t_s: (t_s > 0.1) * (1 - 0.35 * np.exp(-(t_s - 0.1) / 0.1)))
    assert measure_edge(sample_cycles(clock, 1), IDLE_MHZ, TAIL_S).fit is None


def test_measure_edge_treats_boost_jitter_as_flat():
    trace = sample_cycles(lambda t_s: np.where(t_s < 0.5, 1995.0, 1965.0), 1)
    edge = measure_edge(trace, 1995, TAIL_S)
    assert (edge.shape, edge.t90.high) == ("flat", math.inf)


def test_measure_edge_bounds_a_flat_edge_before_a_late_movement():
    edge = measure_edge(sample_cycles(make_step(0.995), 1), IDLE_MHZ, TAIL_S)
    assert edge.shape == "flat"
    assert 0.99 < edge.delay.low < 0.995


@pytest.mark.parametrize("index", [0, 100])
def test_measure_edge_ignores_a_single_outlier(index):
    trace = sample_cycles(make_step(0.5), 1)
    trace.mhz[index] = BUSY_MHZ
    assert contains(measure_edge(trace, IDLE_MHZ, TAIL_S).t90, 0.5)


def test_measure_edge_ignores_a_dip_under_load():
    trace = sample_cycles(make_exponential(0.1, 0.1), 2)
    trace.mhz[(trace.t_s > 0.45) & (trace.t_s < 0.52)] *= 0.7
    edge = measure_edge(trace, IDLE_MHZ, tail_s=1)
    assert edge.to_mhz == pytest.approx(BUSY_MHZ, abs=1)
    assert edge.tau.middle == pytest.approx(0.1, rel=0.02)


def test_measure_edge_times_an_overshoot_to_the_settled_level():
    clock = make_rise(lambda t_s: np.interp(t_s, [0.1, 0.22, 0.3], [0, 1.2, 1]))
    assert contains(measure_edge(sample_cycles(clock, 1), IDLE_MHZ, TAIL_S).t90, 0.19)


@pytest.mark.parametrize("finished", [False, None])
@pytest.mark.parametrize("sensor", [sample_cycles, poll_nvml])
@pytest.mark.parametrize("delay_s", [0.1, 5])
def test_measure_edge_gives_lower_bounds_for_a_truncated_ramp(finished, sensor, delay_s):
    edge = measure_edge(sensor(make_exponential(delay_s, 1), delay_s + 1.2), IDLE_MHZ, TAIL_S, finished)
    assert (edge.t90.high, edge.tau.high, edge.fit) == (math.inf, math.inf, None)
    assert delay_s + 0.5 < edge.t90.low < delay_s + math.log(10)
    assert 0.2 < edge.tau.low < 1


@pytest.mark.parametrize(("end_s", "finished"), [(0.35, False), (0.45, True)])
def test_measure_edge_needs_an_nvml_level_to_outlast_one_refresh(end_s, finished):
    edge = measure_edge(poll_nvml(make_step(0.25), end_s), IDLE_MHZ, TAIL_S)
    assert math.isfinite(edge.t90.high) == finished


def test_measure_edge_brackets_a_single_reading_from_the_trigger():
    trace = Trace(np.array([0.0]), np.array([0.01]), np.array([BUSY_MHZ]))
    assert measure_edge(trace, IDLE_MHZ, TAIL_S, finished=True).t90 == (0, 0.01)


def test_find_first_crossing_needs_a_reading_below_the_level():
    assert contains(find_first_crossing(sample_cycles(make_step(0.5), 1), 1000), 0.5)
    assert find_first_crossing(sample_cycles(make_step(0), 1), 1000) is None
    assert find_first_crossing(sample_cycles(make_step(2), 1), 1000) is None
