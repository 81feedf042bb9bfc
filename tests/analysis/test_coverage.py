"""A seeded subset of the study behind docs/accuracy.md."""

import numpy as np
import pytest
from scipy import stats

from tests.analysis import coverage_study

RAMPS = [shape for shape in coverage_study.SHAPES if shape != "flat"]


@pytest.fixture(scope="module")
def results():
    return [coverage_study.run_case(case) for case in coverage_study.list_cases(seed=0, per_cell=24)]


def is_consistent_with_93_percent(outcomes):
    """So few cases cannot prove the rate, but they can refute it."""
    return stats.binom.cdf(sum(outcomes), len(outcomes), 0.93) > 0.05


def test_intervals_cover_the_truth_for_each_shape(results):
    covered = {
        shape: coverage_study.check_intervals([result for result in results if result.case.shape == shape])
        for shape in RAMPS
    }
    assert [
        shape for shape, outcomes in covered.items() if not (outcomes and is_consistent_with_93_percent(outcomes))
    ] == []


def test_intervals_cover_the_truth_for_each_design_and_each_time(results):
    for design in coverage_study.DESIGNS:
        assert (
            np.mean(coverage_study.check_intervals([result for result in results if result.case.design == design]))
            >= 0.93
        ), design
    for part in ("delay", "t90", "tau"):
        assert np.mean(coverage_study.check_intervals(results, [part])) >= 0.93, part


def test_intervals_are_not_needlessly_wide(results):
    assert (
        np.mean(coverage_study.check_intervals([result for result in results if result.case.design.phases == "random"]))
        <= 0.98
    )
    even = [result for result in results if result.case.design == coverage_study.Design("even", 16)]
    assert np.median(coverage_study.list_t90_half_widths(even)) <= 0.05


def test_bounds_hold(results):
    assert np.mean(coverage_study.check_bounds(results)) >= 0.99


def test_tau_of_three_refreshes_is_recovered(results):
    assert np.median(coverage_study.list_tau_errors(results)) <= 0.05


def test_flat_clocks_give_no_ramp_and_steps_no_time_constant(results):
    assert np.mean(coverage_study.check_false_ramps(results)) <= 0.01
    assert np.mean(coverage_study.check_false_taus(results)) <= 0.01


def test_well_sampled_shapes_are_classified(results):
    assert np.mean(coverage_study.check_shapes(results)) >= 0.95
