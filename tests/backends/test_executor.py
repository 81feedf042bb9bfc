import numpy as np
import pytest

from ramp_study.backends.simulator.profile import load_profile
from ramp_study.backends.simulator.session import SimulatedSession
from ramp_study.core.errors import InputError
from ramp_study.core.schedule import Idle, Schedule, SettleRule, Traffic, Work
from ramp_study.experiments.traces import find_busy_intervals, get_true_clock


def run(*steps):
    return SimulatedSession(load_profile("h100"), 3).run(Schedule(steps), no_boost=True)


def test_cycle_samples_are_dense_only_around_an_edge():
    trace = get_true_clock(run(Work(workload="spin", duration_s=1)))
    lengths_s = trace.t_s - trace.since_s
    assert lengths_s[np.argmax(trace.mhz > 1900)] == pytest.approx(10e-6, rel=0.01)
    assert np.median(lengths_s) == pytest.approx(1e-3, rel=0.02)
    assert len(trace) < 1200


def test_idle_probes_observe_the_fall_without_holding_the_clock_up():
    until = SettleRule(sm_mhz=345, no_change_timeout_s=5, timeout_s=10)
    trial = run(Work(workload="spin", duration_s=1), Idle(until=until, idle_probe=True))
    begin_s, end_s = find_busy_intervals(trial, 1)
    assert trial.info.events[1].outcome == "reached"
    assert (end_s - begin_s).sum() / np.ptp(begin_s) < 0.005


def test_traffic_keeps_its_period_and_duty():
    begin_s, end_s = find_busy_intervals(run(Traffic(workload="fma", busy_s=0.003, gap_s=0.007, duration_s=0.5)))
    assert len(begin_s) == 50
    assert np.diff(begin_s) == pytest.approx(0.01, rel=0.01)
    assert end_s - begin_s == pytest.approx(0.003, rel=0.01)


def test_trial_is_excluded_if_it_missed_its_starting_clock():
    unreachable = SettleRule(sm_mhz=2500, no_change_timeout_s=1, timeout_s=3, verify=True)
    assert "had to start at 2500 MHz" in run(Work(workload="spin", duration_s=0.1, until=unreachable)).exclusion_reason


@pytest.mark.parametrize("stand_in", ["spin", "gemm"])
def test_stand_in_runs_for_a_user_function_and_the_trial_keeps_its_name(stand_in):
    session = SimulatedSession(load_profile("h100"), 3, stand_ins={"model:infer": stand_in})
    trial = session.run(Schedule((Work(workload="model:infer", duration_s=0.3),)), no_boost=True)
    assert trial.info.schedule.steps[0].workload == "model:infer"
    assert list(trial.cycle_samples.cycles) == list(run(Work(workload=stand_in, duration_s=0.3)).cycle_samples.cycles)


def test_simulator_rejects_a_user_function_without_a_stand_in():
    with pytest.raises(InputError, match="cannot run model:infer"):
        run(Work(workload="model:infer", duration_s=0.3))
