import pytest

import ramp_study
from ramp_study.analysis import governor
from ramp_study.backends.simulator.profile import load_profile
from ramp_study.backends.simulator.session import SimulatedSession
from ramp_study.core.schedule import Schedule, Traffic, Work
from ramp_study.experiments.traces import get_true_clock
from tests.simulated_runs import get_simulated_run


def predict(busy, gap, condition="no-boost", **options):
    return ramp_study.predict(get_simulated_run("h100", "standard"), busy, gap, condition, **options)


@pytest.mark.parametrize(("busy_s", "gap_s"), [(0.002, 0.018), (0.005, 0.015), (0.01, 0.01), (0.02, 0.48)])
def test_predict_matches_traffic_that_the_run_did_not_measure(busy_s, gap_s):
    traffic = Traffic(workload="spin", busy_s=busy_s, gap_s=gap_s, duration_s=6)
    trial = SimulatedSession(load_profile("h100"), 7).run(
        Schedule((Work(workload="spin", duration_s=1), traffic)), True
    )
    predicted = predict(busy_s, gap_s, duration="6s")
    assert predicted.mean_mhz == pytest.approx(get_true_clock(trial, 1).mean_mhz(), rel=0.05)
    assert predicted.slowdown == pytest.approx(1980 / predicted.mean_mhz)


def test_predict_gives_the_idle_clock_for_sparse_traffic():
    assert predict("4ms", "200ms").mean_mhz == pytest.approx(345)


def test_predict_covers_a_flat_clock_only_for_the_observed_time():
    flat = predict("4ms", "5s", "default")
    assert (flat.slowdown, flat.duration_s) == (1, 8)
    with pytest.raises(ramp_study.InputError, match="says nothing of 60 s"):
        predict("4ms", "1min", "default")


def test_predict_lists_the_conditions_if_one_was_not_measured():
    with pytest.raises(ramp_study.InputError, match="did not measure locked-clocks; it has default, no-boost"):
        predict("4ms", "1s", "locked-clocks")


def test_predict_refuses_a_gpu_that_the_model_does_not_describe(monkeypatch):
    class DroppingGovernor(governor.GovernorState):
        def advance(self, busy):
            super().advance(busy)
            if 0.05 < busy < 0.7:  # no such rule is in the model
                self.target_mhz = 900

    monkeypatch.setattr("ramp_study.backends.simulator.chip.GovernorState", DroppingGovernor)
    path = get_simulated_run("h100", "standard", "dropping governor")
    with pytest.raises(ramp_study.InputError, match=r"no prediction .* measured grid"):
        ramp_study.predict(path, "10ms", "30ms", "no-boost")
