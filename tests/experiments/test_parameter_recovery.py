"""The experiments recover the parameters of the simulator's profiles."""

import numpy as np
import pytest

from ramp_study.experiments.base import ConditionData
from ramp_study.experiments.checks import find_problems
from tests.simulated_runs import get_simulated_run, load_simulated_result


def contains(metric, truth):
    return metric.status == "measured" and metric.low <= truth <= metric.high


def test_default_condition_has_no_idle_ramp_and_passes_its_checks():
    result = load_simulated_result()
    assert {result.find_metric(name, "default").status for name in ("ramp_up.t90", "ramp_down.hold")} == {"absent"}
    for key in result.load_run().manifest.cases:
        condition, case = key.split("/")
        assert find_problems(ConditionData(result.load_run(), condition), case) == []


def test_quick_plan_recovers_all_four_ramps():
    get_metric = load_simulated_result().get_metric
    assert contains(get_metric("ramp_up.t90", "no-boost"), 0.252)
    assert 1.7 < get_metric("ramp_down.hold", "no-boost").value < 1.9
    assert 1 < get_metric("context.hold", "default").value < 2.2
    assert get_metric("throttle.sustained_clock", "default").value == pytest.approx(1370, abs=15)
    assert 0.05 < get_metric("recovery.t90", "default").value < 0.15


def test_step_has_a_bound_and_no_time_constant():
    tau = load_simulated_result().find_metric("ramp_up.tau", "no-boost")
    assert (tau.shape, tau.status, tau.low) == ("step", "upper_bound", None)


def test_sensor_experiment_recovers_the_sensor_parameters():
    get_metric = load_simulated_result().get_metric
    assert get_metric("nvml.refresh", "default").value == pytest.approx(0.1, rel=0.01)
    assert 0 <= get_metric("nvml.lag", "default").value <= 0.102
    assert get_metric("probe.stamp_cost", "default").value == pytest.approx(0.4, abs=0.05)
    assert get_metric("probe.alignment", "default").value < 1e-3


def test_standard_plan_fits_the_governor_and_stratifies():
    result = load_simulated_result("h100", "standard")
    assert result.find_value("governor.tick", "no-boost") == pytest.approx(0.2, rel=0.001)
    for name, expected_pct in (("raise_busy", 40), ("full_busy", 76), ("hold_busy", 40)):
        threshold = result.find_metric(f"governor.{name}", "no-boost")
        assert contains(threshold, expected_pct)
        assert threshold.high - threshold.low < 6
    assert result.find_value("governor.hold_ticks", "no-boost") == 9
    errors = result.find_metric("governor.pattern_error", "no-boost")
    assert (errors.n, errors.value < 2) == (20, True)
    t90 = result.find_metric("ramp_up.t90", "no-boost")
    assert (t90.design, t90.high / t90.value < 1.05) == ("stratified", True)


def test_advice_holds_for_the_worst_phase():
    warm_up, stay_warm = load_simulated_result("h100", "standard").conditions["no-boost"].advice
    assert 0.352 <= warm_up.duration_s < 0.38
    assert 1.6 < round(stay_warm.duration_s, 2) <= 1.72


def test_geforce_profile_has_time_constants_a_long_hold_and_memory_steps():
    result = load_simulated_result("geforce")
    tau = result.find_metric("ramp_up.tau", "default")
    assert (tau.shape, tau.value) == ("exponential", pytest.approx(-0.025 / np.log(1 - 0.08), rel=0.05))
    assert result.find_value("ramp_down.hold", "default") == pytest.approx(18, rel=0.02)
    assert result.find_metric("ramp_up.t90", "default", domain="memory").sensor == "nvml"
    assert result.find_value("nvml.refresh", "default") == pytest.approx(0.5, rel=0.01)
    assert [condition.state for condition in result.conditions.values()] == ["in force", "no effect"]


def test_user_plan_measures_only_its_own_cells(tmp_path):
    plan = tmp_path / "mine.toml"
    plan.write_text('[idle]\ngaps = ["1s", "1min"]\ndurations = ["5ms"]\nrepeats = 2\n')
    cells = load_simulated_result("h100", plan).select_metrics("burst.clock", "no-boost")
    assert {(cell.gap_s, cell.busy_s): round(cell.value / 15) * 15 for cell in cells} == {
        (1, 0.005): 1980,
        (60, 0.005): 345,
    }
    assert not load_simulated_result("h100", plan).select_metrics("throttle.t90", "default")


def test_profile_from_run_reproduces_the_runs_metrics():
    original, refitted = (
        load_simulated_result("h100", "standard"),
        load_simulated_result(get_simulated_run("h100", "standard")),
    )
    assert refitted.source == "simulated"
    for condition, name in (("no-boost", "ramp_up.t90"), ("no-boost", "ramp_down.hold"), ("default", "recovery.t90")):
        assert refitted.find_value(name, condition) == pytest.approx(original.find_value(name, condition), rel=0.12)
