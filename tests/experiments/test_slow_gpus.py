"""GPUs that are slower than a plan expects give bounds and caveats, never a wrong metric."""

import pytest

import ramp_study
from tests.simulated_runs import get_simulated_run, load_simulated_result, write_profile


@pytest.fixture
def write_inputs(tmp_path):
    """A function that writes a plan and an H100 profile with changes, and returns the profile's and the plan's path."""

    def write(plan, **sections):
        (tmp_path / "plan.toml").write_text(plan)
        return write_profile(tmp_path / "gpu.toml", **sections), tmp_path / "plan.toml"

    return write


def test_calibration_finds_a_hold_time_far_beyond_the_observation_time(write_inputs):
    inputs = write_inputs('[idle]\nramps = { spin = 8 }\nwatch = "3s"', governor={"hold_ticks": 45})
    assert load_simulated_result(*inputs).find_value("ramp_down.hold", "no-boost") == pytest.approx(9, rel=0.02)
    assert ramp_study.compare(get_simulated_run(), get_simulated_run(*inputs)).exit_code == 1


def test_calibration_waits_for_a_fall_that_nvml_reports_late(write_inputs):
    inputs = write_inputs(
        '[idle]\nwatch = "3s"', governor={"hold_ticks": 14}, nvml={"refresh_s": 1}, context={"boosts": False}
    )
    assert load_simulated_result(*inputs).find_value("clock.idle", "default") == 345


def test_context_reads_the_idle_clock_after_a_slow_fall(write_inputs):
    inputs = write_inputs(
        '[idle]\nwatch = "3s"\n[context]\ncycles = 2', governor={"hold_ticks": 25}, context={"boosts": False}
    )
    assert load_simulated_result(*inputs).find_metric("clock.no_context", "default").maximum == 345


def test_throttle_gives_a_bound_while_still_falling(write_inputs):
    inputs = write_inputs("[throttle]\ncycles = { gemm = 2 }", throttle={"tau_s": 2, "sustained_mhz": 1100})
    assert load_simulated_result(*inputs).find_metric("throttle.sustained_clock", "default").status == "upper_bound"
    assert "still falling" in load_simulated_result(*inputs).get_metric("throttle.sustained_clock").note


def test_idle_ramp_does_not_attribute_a_slow_staircase_to_idle_probes(write_inputs):
    inputs = write_inputs(
        "[idle]\nramps = { spin = 6 }", governor={"tick_s": 1, "hold_ticks": 2}, context={"boosts": False}
    )
    hold = load_simulated_result(*inputs).find_metric("ramp_down.hold", "default")
    assert (hold.sensor, hold.n) == ("device", 6)


def test_idle_ramp_of_another_workload_gives_a_safe_warm_up(write_inputs):
    result = load_simulated_result(*write_inputs('[idle]\nramps = { gemm = 4 }\nwatch = "3s"'))
    assert result.conditions["no-boost"].advice[0].duration_s >= 0.352
    assert result.find_metric("ramp_up.t90", "default").status == "absent"


def test_sensor_averages_utilisation_over_whole_periods(write_inputs):
    result = load_simulated_result(
        *write_inputs('[sensor]\nrepeats = 1\ntraffic = [{ busy = "100ms", gap = "400ms" }]')
    )
    assert result.get_metric("nvml.utilisation", gap_s=0.4).value == pytest.approx(20, abs=3)


def test_idle_ramp_finds_the_governor_period_despite_heavy_load(write_inputs):
    inputs = write_inputs('[idle]\nramps = { gemm = 6, spin = 8 }\nwatch = "3s"', context={"boosts": False})
    for condition in ("default", "no-boost"):
        assert load_simulated_result(*inputs).find_metric("ramp_up.t90", condition).design == "stratified"
