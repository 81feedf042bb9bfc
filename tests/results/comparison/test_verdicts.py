from dataclasses import replace

import numpy as np
import pytest

from ramp_study.core.errors import InputError
from ramp_study.core.metric import Estimate
from ramp_study.report.comparison import format_interval
from ramp_study.results.comparison.aggregation import Margins
from ramp_study.results.comparison.gate import compare_sides
from tests.results.comparison.factories import (
    compare_results,
    find_change,
    make_conditions,
    make_environment,
    make_flat_fall,
    make_flat_result,
    make_nvml_metric,
    make_result,
    make_side,
    make_trial_metric,
    spread_around,
)


@pytest.mark.parametrize(
    ("fields", "name", "verdict", "exit_code"),
    [
        ({}, "ramp_up.t90", "equivalent", 0),
        ({"rise_s": 0.265}, "ramp_up.t90", "equivalent", 0),
        ({"rise_s": 0.3}, "ramp_up.t90", "regressed", 1),
        ({"rise_s": 0.2}, "ramp_up.t90", "improved", 0),
        ({"hold_s": 2.2}, "ramp_down.hold", "changed", 1),
        ({"hold_s": 1.4}, "ramp_down.hold", "changed", 1),
    ],
)
def test_verdict_follows_direction_and_margin(fields, name, verdict, exit_code):
    result = compare_results(make_result(), make_result(**fields))
    assert (find_change(result, name).verdict, result.exit_code) == (verdict, exit_code)


def test_verdict_is_inconclusive_for_equal_but_noisy_sides():
    noisy = make_trial_metric("ramp_up.t90", spread_around(0.25, 0.5, 5))
    result = compare_results(make_result(noisy), make_result(noisy))
    assert (result.verdict, result.exit_code) == ("inconclusive", 3)
    assert find_change(result).more_needed > 5


@pytest.mark.parametrize(
    ("name", "unit", "base", "new", "exit_code"),
    [
        ("ramp_up.t90", "s", 0.25, 0.25, 3),
        ("ramp_up.t90", "s", 0.25, 0.4, 3),
        ("power.idle", "W", 132.7, 139.6, 0),
        ("power.idle", "W", 120, 142, 3),
        ("power.idle", "W", 120, 180, 1),
        ("clock.busy", "MHz", 1995, 1980, 0),
        ("clock.busy", "MHz", 1980, 1860, 1),
    ],
)
def test_single_reading_is_judged_by_documented_variation(name, unit, base, new, exit_code):
    assert (
        compare_results(
            make_result(make_trial_metric(name, [base], unit)), make_result(make_trial_metric(name, [new], unit))
        ).exit_code
        == exit_code
    )


def test_undecided_metric_keeps_gate_open_only_with_a_worse_direction():
    def compare_noisy(name):
        return compare_results(*(make_result(make_trial_metric(name, spread_around(1.5, 0.9, 4))) for _ in range(2)))

    gated, descriptive = compare_noisy("recovery.t90"), compare_noisy("throttle.t90")
    assert (find_change(gated, "recovery.t90").gate, gated.exit_code) == ("open", 3)
    assert find_change(gated, "recovery.t90").more_needed
    assert (find_change(descriptive, "throttle.t90").gate, descriptive.exit_code) == (None, 0)


def test_undecided_improvement_passes_and_its_interval_stays_above_minus_100_percent():
    base, new = (
        make_result(make_trial_metric("process.start", values)) for values in ([0.7, 1.0, 1.3], [0.1, 0.3, 0.8])
    )
    result = compare_results(base, new)
    start = find_change(result, "process.start")
    assert (start.verdict, start.low, result.exit_code) == ("no worse", None, 0)
    assert format_interval(start).endswith("or less")


def test_percentage_margin_keeps_its_floor():
    base, new = (make_result(make_trial_metric("context.destroy", spread_around(time_s))) for time_s in (0.058, 0.068))
    assert compare_results(base, new, "context.destroy=1%").exit_code == 0
    assert compare_results(base, new, "context.destroy=1ms").exit_code == 1


def test_gate_fails_on_a_slow_tail_with_an_unchanged_mean():
    wide = make_trial_metric("ramp_up.t90", spread_around(0.25, 0.6, 64))
    result = compare_results(make_result(), make_result(wide))
    assert find_change(result).verdict == "equivalent"
    assert [item.name for item in result.regressions] == ["ramp_up.t90.upper_tail"]


def test_gate_does_not_pass_with_a_few_slow_trials():
    result = compare_results(
        make_result(), make_result(make_trial_metric("ramp_up.t90", [*spread_around(0.22, count=13), 0.5, 0.55, 0.6]))
    )
    assert result.exit_code != 0


@pytest.mark.parametrize(
    ("margins", "verdict"),
    [
        ("30%", "equivalent"),
        ({"ramp_up.t90": "80ms"}, "equivalent"),
        ({"ramp_down.*": "30%"}, "regressed"),
        (["30%", "ramp_up.t90=5%"], "regressed"),
    ],
)
def test_margins_are_set_by_metric(margins, verdict):
    assert compare_results(make_result(), make_result(rise_s=0.3), margins).verdict == verdict


@pytest.mark.parametrize("margin", ["10", "-5%", "nan%", "inf%", "", "ramp_up.t90=", "ramp.up=5%", "ramp_up.t90=5MHz"])
def test_margins_refuse_an_invalid_override(margin):
    with pytest.raises(InputError, match="margin"):
        compare_results(make_result(), make_result(), margin)


@pytest.mark.parametrize(("refresh_s", "lag_s"), [(0.1, 0.1), (0.1, 0.07), (0.5, 0.49), (1.0, 0.9)])
def test_verdict_ignores_nvml_update_period_and_lag(refresh_s, lag_s):
    def make_nvml_result(refresh_s, lag_s):
        lag = make_trial_metric("nvml.lag", spread_around(lag_s), sensor="nvml")
        refresh = make_trial_metric("nvml.refresh", [refresh_s], sensor="nvml")
        return make_result(
            make_nvml_metric("ramp_up.t90", spread_around(0.25), refresh_s, lag_s), lag, refresh, refresh_s=refresh_s
        )

    result = compare_results(make_nvml_result(0.1, 0.001), make_nvml_result(refresh_s, lag_s), "ramp_up.t90=1%")
    assert {item.verdict for item in result.metrics} <= {"equivalent", "inconclusive"}
    assert (find_change(result).margin, result.exit_code) == (0.005, 3)
    assert "nvml.lag" not in {item.name for item in result.metrics}
    assert ("NVML refresh" in {item.name for item in result.differences}) == (refresh_s != 0.1)


def test_event_is_set_for_a_ramp_that_appears_or_vanishes():
    appeared, vanished = (
        compare_results(make_flat_result(), make_result()),
        compare_results(make_result(), make_flat_result()),
    )
    assert (find_change(appeared).event, find_change(appeared).verdict) == ("appeared", "regressed")
    assert (find_change(vanished).event, find_change(vanished).verdict) == ("vanished", "improved")
    assert [item.name for item in vanished.regressions] == ["ramp_down.hold"]
    assert compare_results(make_flat_result(), make_flat_result()).verdict == "equivalent"


def test_verdict_is_inconclusive_if_one_side_idled_too_briefly():
    assert compare_results(make_flat_result(ramps=[make_flat_fall(4)]), make_result(hold_s=6)).verdict == "inconclusive"
    assert compare_results(make_flat_result(ramps=[make_flat_fall(8)]), make_result(hold_s=6)).verdict == "regressed"


def test_clocks_that_never_fell_are_equivalent_up_to_the_shorter_observation():
    result = compare_results(make_flat_result(ramps=[make_flat_fall(8)]), make_flat_result(ramps=[make_flat_fall(3)]))
    assert result.exit_code == 0
    assert "up to 3 s of idle" in find_change(result, "ramp_down.hold").note


def test_event_is_reshaped_only_between_like_sensors():
    def make_shaped_result(shape, refresh_s):
        return make_result(
            make_trial_metric("ramp_up.t90", spread_around(2), shape=shape, sensor="nvml"), refresh_s=refresh_s
        )

    result = compare_results(make_shaped_result("exponential", 0.1), make_shaped_result("step", 0.1))
    assert (find_change(result).event, result.verdict) == ("reshaped", "changed")
    assert (
        find_change(compare_results(make_shaped_result("exponential", 0.1), make_shaped_result("step", 1))).event
        is None
    )


@pytest.mark.parametrize(
    ("status", "bound_s", "verdict"),
    [("lower_bound", 1, "regressed"), ("lower_bound", 0.2, "inconclusive"), ("upper_bound", 0.01, "improved")],
)
def test_verdict_uses_a_bound_only_for_what_it_excludes(status, bound_s, verdict):
    change = find_change(
        compare_results(
            make_result(), make_result(make_trial_metric("ramp_up.t90", Estimate(status=status, value=bound_s, n=16)))
        )
    )
    assert (change.verdict, change.change) == (verdict, None)


def test_verdict_allows_for_variation_between_gpus():
    base, new = ([make_result(rise_s=rise_s) for rise_s in side] for side in ((0.2, 0.25, 0.33), (0.24, 0.3, 0.38)))
    assert find_change(compare_results(base[1], new[1])).verdict == "regressed"
    change = find_change(compare_results(base, new))
    assert (change.verdict, change.repeat_unit) == ("inconclusive", "runs")
    assert find_change(compare_results(base, new[2])).verdict == "inconclusive"


@pytest.mark.parametrize(("factor", "verdict"), [(1.0, "equivalent"), (1.2, "regressed")])
def test_verdict_pairs_the_gpus_that_both_sides_have(factor, verdict):
    rises_s = np.linspace(0.18, 0.32, 6)
    base, new = (
        [make_result(rise_s=scale * rise_s, fingerprint=f"gpu{index}") for index, rise_s in enumerate(rises_s)]
        for scale in (1, factor)
    )
    assert find_change(compare_results(base, new[::-1])).verdict == verdict


@pytest.mark.parametrize(("ramping", "exit_code"), [(0, 0), (1, 1), (3, 1), (9, 1)])
def test_gate_fails_on_a_ramp_in_part_of_a_fleet(ramping, exit_code):
    new = [make_result() if index < ramping else make_flat_result() for index in range(12)]
    assert compare_results([make_flat_result() for _ in range(12)], new).exit_code == exit_code


@pytest.mark.parametrize("run_count", [1, 4])
def test_start_up_time_gates_with_any_number_of_runs(run_count):
    base, new = (
        [make_result(make_trial_metric("process.start", spread_around(start_s), sensor=None)) for _ in range(run_count)]
        for start_s in (1, 2)
    )
    result = compare_results(base, new)
    assert (find_change(result, "process.start").verdict, result.exit_code) == ("regressed", 1)


@pytest.mark.parametrize(
    "new",
    [
        make_side(make_result(), load_errors=["damaged"]),
        make_side(make_result(partial=True)),
        make_side(make_result(conditions=make_conditions("not permitted"))),
        make_side(make_result(metrics=make_result().metrics[:1])),
    ],
    ids=["unreadable", "unfinished", "refused", "metric missing"],
)
def test_gate_stays_open_if_the_new_side_is_incomplete(new):
    base = make_side(make_result(conditions=make_conditions("in force")))
    assert compare_sides(base, new, Margins()).result.exit_code == 3


def test_differences_list_only_what_differs():
    base = make_result(environment=make_environment(vbios="96.00"), temperature_c=35, fingerprint="a")
    new = make_result(environment=make_environment(vbios="96.01"), temperature_c=50, fingerprint="b", driver="590.1")
    assert [item.name for item in compare_results(base, new).differences] == ["VBIOS", "Physical GPUs", "Temperature"]


@pytest.mark.parametrize("source", ["hardware", "log"])
def test_compare_refuses_simulated_against_real(source):
    with pytest.raises(InputError, match="simulated"):
        compare_results(make_result(source=source), make_result(source="simulated"))
    with pytest.raises(InputError, match="both real and simulated"):
        compare_results([make_result(source=source), make_result(source="simulated")], make_result())


def test_compare_matches_a_log_with_the_main_workload_of_a_run():
    run = make_result(
        *(
            make_trial_metric("ramp_up.t90", spread_around(rise_s), workload=name)
            for name, rise_s in (("spin", 1), ("fma", 3))
        )
    )
    log = make_result(make_nvml_metric("ramp_up.t90", spread_around(1), 0.1, 0.05), source="log")
    assert find_change(compare_results(run, log, "20%")).verdict == "equivalent"


def test_grid_cell_never_gates_or_stands_in_for_the_headline():
    def make_grid_result(cell_s):
        cell = make_trial_metric("ramp_up.t90", spread_around(cell_s), shape="step", gap_s=2.5, busy_s=0.3)
        result = make_result()
        return replace(result, metrics=[cell, *result.metrics])

    result = compare_results(make_grid_result(0.2), make_grid_result(0.4))
    (change,) = (change for change in result.metrics if change.name == "ramp_up.t90")
    assert (change.gap_s, change.verdict, change.required, result.exit_code) == (None, "equivalent", True, 0)
    assert compare_results(make_grid_result(0.2), make_result()).exit_code == 0
