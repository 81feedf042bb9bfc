import math

import numpy as np
import pytest
from scipy import stats

from ramp_study.analysis.statistics import Interval, estimate_clock, estimate_mean, estimate_time

EVEN_PHASES = (np.arange(16) + 0.3) / 16


def get_half_width(estimate):
    return (estimate.high - estimate.low) / 2


def test_estimate_mean_gives_a_t_interval_for_random_trials():
    values = [3.0, 5.0, 4.0, 9.0, 6.0]
    estimate = estimate_mean(values)
    assert (estimate.low, estimate.high) == pytest.approx(stats.ttest_1samp(values, 0).confidence_interval())
    assert (estimate.value, estimate.n, estimate.degrees_of_freedom, estimate.design) == (5.4, 5, 4, "random")


def test_estimate_mean_reports_the_spread_apart_from_the_interval():
    estimate = estimate_mean(np.linspace(1, 2, 101))
    assert (estimate.minimum, estimate.maximum) == (1, 2)
    assert 1.4 < estimate.low < estimate.high < 1.6


def test_estimate_mean_gives_no_interval_for_one_trial_and_absent_for_none():
    estimate = estimate_mean([2.0])
    assert (estimate.value, estimate.low, estimate.high, estimate.degrees_of_freedom) == (2, None, None, None)
    assert estimate_mean([]).status == "absent"


def test_estimate_clock_has_an_interval_for_equal_readings():
    estimate = estimate_clock([1980] * 10)
    assert estimate.low < 1980 < estimate.high


def test_estimate_time_keeps_the_sensor_error_despite_repeats():
    few, many = (estimate_time([Interval(0.2, 0.3)] * count) for count in (3, 300))
    assert get_half_width(many) == pytest.approx(get_half_width(few))
    assert many.low <= 0.2 < 0.3 <= many.high


def test_estimate_mean_allows_the_standard_error_to_be_recovered():
    values = [3.0, 5.0, 4.0, 9.0, 6.0]
    estimate = estimate_mean(values, sensor_error=2)
    random_part = math.sqrt(get_half_width(estimate) ** 2 - estimate.sensor_error**2)
    assert random_part / stats.t.ppf(0.975, estimate.degrees_of_freedom) == pytest.approx(stats.sem(values))


def test_estimate_mean_narrows_the_interval_for_even_phases():
    order = np.random.default_rng(0).permutation(16)
    waits_s = 0.2 * (1 - EVEN_PHASES[order])
    estimate = estimate_mean(waits_s, phases=EVEN_PHASES[order])
    assert estimate.design == "stratified"
    assert estimate.low < 0.1 < estimate.high
    assert get_half_width(estimate) < get_half_width(estimate_mean(waits_s)) / 3


def test_estimate_mean_covers_noise_that_phase_does_not_explain():
    noise = np.random.default_rng(0).normal(size=(500, 16))
    estimates = [estimate_mean(values, phases=EVEN_PHASES) for values in noise]
    assert np.mean([estimate.low < 0 < estimate.high for estimate in estimates]) >= 0.93


@pytest.mark.parametrize("phases", [EVEN_PHASES / 2, np.arange(4) / 4], ids=["bunched", "too few"])
def test_estimate_mean_treats_uneven_phases_as_random(phases):
    assert estimate_mean(phases, phases=phases).design == "random"


def test_estimate_mean_reports_modes_only_for_bimodal_trials():
    assert estimate_mean([1.0, 1.02, 0.98, 1.0, 1.0, 3.0, 3.02, 2.98]).modes == pytest.approx((1, 3))
    assert estimate_mean(np.linspace(1, 3, 8)).modes == ()


def test_estimate_time_gives_an_upper_bound_below_the_resolution():
    estimate = estimate_time([Interval(-0.08, 0.02), Interval(-0.03, 0.07)])
    assert (estimate.status, estimate.value) == ("upper_bound", 0.07)


def test_estimate_time_gives_a_lower_bound_for_one_unfinished_trial():
    estimate = estimate_time([*(Interval(t_s, t_s) for t_s in (1.0, 1.2, 1.4, 1.6, 1.8)), Interval(2, math.inf)])
    assert estimate.status == "lower_bound"
    assert 1.0 < estimate.value < 1.2


def test_estimate_time_bounds_few_unfinished_trials_by_the_fastest():
    assert estimate_time([Interval(1, math.inf), Interval(2, math.inf)]).value == 1


def test_estimate_time_clips_the_interval_at_zero():
    assert estimate_time([Interval(0.01, 0.01), Interval(0.5, 0.5)]).low == 0
