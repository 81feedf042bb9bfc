"""The times of a log's ramps, against those of the model that generated it."""

from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest

from ramp_study.results.loader import load_log
from tests.results.logs.synthetic import SMI_FIELDS, GpuModel, format_smi, is_consistent

CLOCK_FIELDS = SMI_FIELDS[:2]


@pytest.fixture
def analyse_model(load_content):
    def analyse_model(model, interval_s=0.02, fields=SMI_FIELDS, cycles=8, seed=0):
        return load_content(format_smi(model.generate_polls(cycles, interval_s, seed=seed), fields))[0]

    return analyse_model


def count_ramps(gpu):
    assert len({ramp.name for ramp in gpu.ramps}) == len(gpu.ramps)
    return {ramp.name: ramp.count for ramp in gpu.ramps}


@pytest.mark.parametrize("interval_s", [0.02, 0.1, 0.3, 1, 2])
@pytest.mark.parametrize(("refresh_s", "window_s"), [(0.1, 0.2), (0.25, 1 / 6), (0.5, 1.0)])
def test_ramp_times_are_consistent_with_the_model_at_any_rate(analyse_model, interval_s, refresh_s, window_s):
    gpu = analyse_model(GpuModel(idle_s=16, load_s=7, hold_s=5, refresh_s=refresh_s, window_s=window_s), interval_s)
    assert count_ramps(gpu) == {"ramp_up": 8, "ramp_down": 8}
    assert is_consistent(gpu.get_metric("ramp_up.t90"), 0.2)
    assert is_consistent(gpu.get_metric("ramp_down.hold"), 5)
    assert gpu.log.sensor_refresh_s > 0.98 * refresh_s


@pytest.mark.parametrize("refresh_s", [0.1, 0.25, 0.5])
def test_fast_log_measures_the_refresh_and_bounds_faster_ramps(analyse_model, refresh_s):
    gpu = analyse_model(GpuModel(refresh_s=refresh_s, delay_s=0.01))
    refresh = gpu.get_metric("nvml.refresh")
    assert (refresh.status, refresh.value) == ("measured", pytest.approx(refresh_s, rel=0.01))
    assert gpu.get_metric("ramp_up.t90").status == gpu.get_metric("ramp_up.tau").status == "upper_bound"
    assert gpu.get_metric("ramp_down.hold").value == pytest.approx(2, abs=refresh_s)


@pytest.mark.parametrize(
    ("tau_s", "refresh_s"), [(0.06, 0.001), (0.08, 0.001), (0.12, 0.001), (0.17, 0.001), (0.3, 0.1), (0.9, 0.1)]
)
def test_tau_is_unbiased_and_its_interval_covers(analyse_model, tau_s, refresh_s):
    model = GpuModel(tau_s=tau_s, refresh_s=refresh_s, idle_s=3, hold_s=1, load_s=max(8 * tau_s, 1.5))
    taus = [analyse_model(model, cycles=6, seed=seed).get_metric("ramp_up.tau") for seed in range(3)]
    assert all(tau.shape == "exponential" and tau.low <= tau_s <= tau.high for tau in taus)
    assert np.mean([tau.value for tau in taus]) == pytest.approx(tau_s, rel=0.01)


def test_interrupted_ramp_is_a_lower_bound(analyse_model):
    assert analyse_model(GpuModel(tau_s=3, load_s=2)).get_metric("ramp_up.t90").status == "lower_bound"


def test_fall_under_load_is_a_throttle_and_not_a_ramp_down(analyse_model):
    gpu = analyse_model(GpuModel(load_s=5, throttled_mhz=1400))
    assert count_ramps(gpu) == dict.fromkeys(("ramp_up", "ramp_down", "throttle", "recovery"), 8)
    assert is_consistent(gpu.get_metric("throttle.delay"), 1)
    assert is_consistent(gpu.get_metric("ramp_down.hold"), 2)
    assert gpu.find_value("throttle.sustained_clock") == pytest.approx(1400)
    assert gpu.find_value("load.below_full") == pytest.approx(100 * 4.2 / 5, abs=3)


def test_sustained_clock_includes_dips(analyse_model):
    gpu = analyse_model(GpuModel(load_s=8, throttled_mhz=1400, dip_s=(4.5, 6)))
    assert gpu.find_value("throttle.sustained_clock") == pytest.approx(1400 - 350 * 1.5 / 7, abs=8)


def test_load_is_inferred_from_power_above_the_idle_power_of_that_clock(analyse_model, load_content):
    fields = (*CLOCK_FIELDS, "power.draw [W]")
    assert is_consistent(analyse_model(GpuModel(), fields=fields).get_metric("ramp_down.hold"), 2)
    polls = [poll._replace(power_w=60 + 0.03 * poll.mhz) for poll in GpuModel().generate_polls()]
    assert count_ramps(load_content(format_smi(polls, fields))[0]) == {"rise": 3, "fall": 3}


def test_load_is_inferred_from_power_where_utilisation_is_always_zero(load_content):
    (gpu,) = load_content(format_smi([poll._replace(utilisation_pct=0) for poll in GpuModel().generate_polls()]))
    assert count_ramps(gpu) == {"ramp_up": 3, "ramp_down": 3}


def test_high_clock_is_no_evidence_of_load(analyse_model, load_content):
    assert count_ramps(analyse_model(GpuModel(), fields=CLOCK_FIELDS)) == {"rise": 8, "fall": 8}
    polls = [poll._replace(utilisation_pct=0) for poll in GpuModel().generate_polls()]
    (gpu,) = load_content(format_smi(polls, SMI_FIELDS[:3]))
    assert (count_ramps(gpu), gpu.find_value("load.busy")) == ({"rise": 3, "fall": 3}, 0)


def test_rise_at_the_start_of_the_log_is_reported(analyse_model):
    (ramp,) = analyse_model(GpuModel(idle_s=0.01, hold_s=100), cycles=1).ramps
    assert (ramp.from_mhz, ramp.to_mhz) == (345, 1980)


def test_clock_that_does_not_fall_gives_a_lower_bound_on_the_hold(analyse_model, load_content):
    model = GpuModel(idle_s=3, delay_s=0, hold_s=100)
    constant_polls = [poll._replace(mhz=1410) for poll in replace(model, hold_s=0).generate_polls()]
    for gpu in (analyse_model(model), *load_content(format_smi(constant_polls))):
        hold = gpu.get_metric("ramp_down.hold")
        assert hold.status == "lower_bound"
        assert 2 < hold.value < 3.7


def test_h100_log_agrees_with_its_cycle_samples():
    """Cycle samples from inside the kernels gave these ramp-ups 182 to 345 ms, and the holds are near 1.85 s."""
    (gpu,) = load_log(Path(__file__).parents[2] / "logs/h100_no_boost.csv")
    assert count_ramps(gpu) == {"ramp_up": 4, "ramp_down": 4}
    assert is_consistent(gpu.get_metric("ramp_up.t90"), 0.345)
    assert gpu.find_value("ramp_down.hold") == pytest.approx(1.85, abs=0.15)
    assert not gpu.find_metric("throttle.sustained_clock")
