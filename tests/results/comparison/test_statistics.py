import numpy as np
import pytest
from scipy import stats

from ramp_study.analysis.statistics import (
    compute_difference,
    count_repeats_to_decide,
    estimate_mean,
    estimate_tail,
    evaluate_difference,
    find_outliers,
    make_sample,
)
from ramp_study.core.metric import Estimate


def summarise_values(values):
    return make_sample(estimate_mean(values))


def test_evaluate_difference_gives_welchs_interval_for_one_test():
    rng = np.random.default_rng(0)
    base, new = rng.normal(10, 1, 7), rng.normal(12, 3, 12)
    result = evaluate_difference(
        compute_difference([summarise_values(base)], [summarise_values(new)]), margin=1, test_count=1
    )
    assert (result.low, result.high) == pytest.approx(stats.ttest_ind(new, base, equal_var=False).confidence_interval())


def test_evaluate_difference_controls_false_alarms_over_many_tests():
    rng = np.random.default_rng(1)

    def has_false_alarm():
        changes = (
            compute_difference([summarise_values(rng.normal(size=8))], [summarise_values(rng.normal(size=8))])
            for _ in range(10)
        )
        return any(evaluate_difference(difference, 0, 10).direction for difference in changes)

    assert np.mean([has_false_alarm() for _ in range(300)]) <= 0.07


def test_evaluate_difference_rarely_passes_a_change_as_large_as_the_margin():
    rng = np.random.default_rng(2)
    changes = (
        compute_difference([summarise_values(rng.normal(0, 0.3, 16))], [summarise_values(rng.normal(1, 0.3, 16))])
        for _ in range(1000)
    )
    assert np.mean([evaluate_difference(difference, 1, 10).max_increase <= 1 for difference in changes]) <= 0.07


def test_count_repeats_to_decide_is_sufficient_and_half_of_it_is_not():
    def make_difference(count):
        values = np.linspace(-1, 1, count)
        values /= values.std(ddof=1)
        return compute_difference([summarise_values(values)], [summarise_values(values + 0.1)])

    more = count_repeats_to_decide(make_difference(6), 0.5, 5)
    assert evaluate_difference(make_difference(6 + more), 0.5, 5).max_increase <= 0.5
    assert evaluate_difference(make_difference(6 + more // 2), 0.5, 5).max_increase > 0.5


def test_count_repeats_to_decide_is_none_within_the_sensor_error():
    base, new = (make_sample(estimate_mean([value] * 5, sensor_error=0.05)) for value in (1.0, 1.09))
    assert count_repeats_to_decide(compute_difference([base], [new]), 0.1, 1) is None


def test_make_sample_keeps_the_standard_error_of_a_clipped_interval():
    whole = estimate_mean([0.1, 0.3])
    cut = Estimate(status="measured", value=whole.value, low=0, high=whole.high, n=2, degrees_of_freedom=1)
    assert make_sample(cut).standard_error == pytest.approx(0.1)


def test_estimate_tail_is_the_mean_of_an_outer_quarter():
    estimate = estimate_mean(np.linspace(0, 1, 400))
    assert [estimate_tail(estimate, upper).value for upper in (False, True)] == pytest.approx([0.125, 0.875], abs=0.002)


def test_find_outliers_allows_for_the_spread_of_the_fleet():
    def make_fleet(*means):
        return [summarise_values(mean + np.linspace(-0.01, 0.01, 16)) for mean in means]

    assert find_outliers(make_fleet(0.7, 0.85, 1, 1.15, 1.3), 0.1, 5) == []
    assert find_outliers(make_fleet(0.99, 1, 1.3, 1, 1.01), 0.1, 5) == [2]
    assert find_outliers(make_fleet(1, 2), 0.1, 5) == []
