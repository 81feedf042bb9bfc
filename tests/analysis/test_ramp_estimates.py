import numpy as np
import pytest

from ramp_study.analysis.edges import estimate_ramp, measure_edge
from tests.analysis.ideal_traces import IDLE_MHZ, make_exponential, make_step, poll_nvml, sample_cycles


def measure_edges(clocks, sensor=sample_cycles, end_s=2):
    return [measure_edge(sensor(clock, end_s), IDLE_MHZ, 0.02) for clock in clocks]


def test_estimate_ramp_is_absent_for_flat_trials():
    shape, *estimates = estimate_ramp(measure_edges([make_step(9)] * 3))
    assert shape == "flat"
    assert {(estimate.status, estimate.value, estimate.n) for estimate in estimates} == {("absent", None, 3)}


def test_estimate_ramp_gives_lower_bounds_if_one_trial_is_flat():
    estimate = estimate_ramp(measure_edges([make_step(0.5), make_step(0.6), make_step(9)]))
    assert (estimate.shape, estimate.delay.status, estimate.t90.status) == ("step", "lower_bound", "lower_bound")


def test_estimate_ramp_gives_steps_a_time_and_a_bound_on_tau():
    estimate = estimate_ramp(measure_edges(map(make_step, (0.2, 0.25, 0.3))))
    assert estimate.t90.value == pytest.approx(0.25)
    assert (estimate.tau.status, estimate.tau.value) == ("upper_bound", pytest.approx(0.002))


def test_estimate_ramp_averages_the_tau_of_exponentials():
    estimate = estimate_ramp(measure_edges(make_exponential(0.1, tau_s) for tau_s in (0.09, 0.1, 0.11)))
    assert (estimate.shape, estimate.tau.status) == ("exponential", "measured")
    assert estimate.tau.value == pytest.approx(0.1, rel=0.01)


def test_estimate_ramp_bounds_a_tau_below_the_refresh_period():
    estimate = estimate_ramp(measure_edges([make_exponential(0.25, 0.04)] * 4, poll_nvml))
    assert estimate.tau.status == "upper_bound"
    assert estimate.tau.value >= 0.04


def test_estimate_ramp_includes_trials_too_fast_to_fit_in_tau():
    estimate = estimate_ramp(
        measure_edges([make_exponential(0.25, tau_s) for tau_s in (0.2, 0.2, 0.2, 0.04)], poll_nvml, 3)
    )
    assert (estimate.tau.status, estimate.tau.n) == ("measured", 4)
    assert estimate.tau.value == pytest.approx(0.16, abs=0.01)


def test_estimate_ramp_measures_the_delay_despite_an_unfinished_trial():
    estimate = estimate_ramp(measure_edges(make_exponential(0.3, tau_s) for tau_s in (0.1, 0.1, 0.1, 2)))
    assert [part.status for part in estimate[1:]] == ["measured", "lower_bound", "lower_bound"]


@pytest.mark.parametrize("offset", [0.01, 0.3, 0.6, 0.99])
def test_estimate_ramp_is_within_five_percent_with_sixteen_even_phases(offset):
    # As on an H100: the clock rises at the end of the first 200 ms period that was over 76% busy.
    phases = (np.arange(16) + offset) / 16
    edges = measure_edges((make_step(0.2 * (1 - phase + (phase > 0.24))) for phase in phases), end_s=0.5)
    t90 = estimate_ramp(edges, phases).t90
    assert 0.95 * t90.value < t90.low < 0.252 < t90.high < 1.05 * t90.value
