"""The whole persistence × pinning matrix on the simulator recovers the effects in its profile."""

from dataclasses import replace

import pytest

from ramp_study.backends.simulator.session import SimulatedSession
from ramp_study.core.conditions import SETTINGS_MATRIX
from ramp_study.core.schedule import Schedule, Work
from ramp_study.experiments.traces import get_true_clock
from ramp_study.runner.options import RunOptions, make_run_schedule
from ramp_study.runner.runner import ProgressListener, open_session, start_runner
from tests.runner.simulation import Simulation
from tests.runner.stub_runs import ALLOW

PLAN = '[idle]\nwatch = "3s"\nramps = { spin = 2 }\n[context]\ncycles = 3\n'
WARM_START_S, COLD_DRIVER_S = 0.89, 2.5
FLOOR_MHZ, CEILING_MHZ, FLOOR_W, CEILING_W = 345, 1980, 72, 120
each_condition = pytest.mark.parametrize("condition", SETTINGS_MATRIX, ids=lambda condition: condition.name)


@pytest.fixture(scope="module")
def matrix(tmp_path_factory):
    simulation = Simulation(tmp_path_factory.mktemp("matrix"), PLAN, context=f"cold_driver_s = {COLD_DRIVER_S}")
    result = simulation.measure(ALLOW)
    assert result.returncode == 0, result.stderr
    return simulation, result.stdout


@pytest.fixture(scope="module")
def metrics(matrix):
    return matrix[0].get_headline_metrics()


@each_condition
def test_process_start_includes_the_cold_driver_time_only_without_persistence(metrics, condition):
    expected_s = WARM_START_S if condition.persistence else WARM_START_S + COLD_DRIVER_S
    assert metrics[condition.name, "process.start"]["value"] == pytest.approx(expected_s, rel=0.1)


@each_condition
def test_lock_alone_holds_the_clock_and_power_without_a_context(metrics, condition):
    is_locked = condition.pin and condition.pin.kind == "locked-clocks"
    mhz, watts = (CEILING_MHZ, CEILING_W) if is_locked else (FLOOR_MHZ, FLOOR_W)
    assert metrics[condition.name, "clock.no_context"]["value"] == mhz
    assert metrics[condition.name, "power.no_context"]["value"] == pytest.approx(watts, abs=1)


def test_condition_that_the_gpu_already_has_equals_default(matrix):
    simulation, summary = matrix
    condition_statuses = simulation.get_condition_statuses()
    assert {status["state"] for status in condition_statuses.values()} == {"in force"}
    aliases = {name: status["equals"] for name, status in condition_statuses.items() if status["equals"]}
    assert aliases == {"persistence-on": "default", "persistence-on+app-clocks": "default"}
    assert "the same as default" in summary


def test_summary_and_report_list_every_condition(matrix):
    simulation, summary = matrix
    for text in (summary, (simulation.output_directory / "report.html").read_text(encoding="utf-8")):
        for expected_text in (
            "Ramp-up",
            "Process start",
            "Idle power",
            *(condition.name for condition in SETTINGS_MATRIX),
        ):
            assert expected_text in text


def test_lock_removes_the_idle_ramp_and_application_clocks_only_cap_it(tmp_path):
    simulation = Simulation(tmp_path, '[idle]\nwatch = "3s"\nramps = { spin = 2 }\n')
    capped, locked = "no-boost+app-clocks=1410", "no-boost+locked-clocks=1200"
    assert simulation.measure(ALLOW, "--condition", capped, "--condition", locked).returncode == 0
    metrics = simulation.get_headline_metrics()
    for name, idle_mhz, busy_mhz, ramp in ((capped, FLOOR_MHZ, 1410, "measured"), (locked, 1200, 1200, "absent")):
        assert metrics[name, "clock.idle"]["value"] == idle_mhz
        assert metrics[name, "clock.busy"]["value"] == pytest.approx(busy_mhz, abs=3)
        assert metrics[name, "ramp_up.t90"]["status"] == ramp


@pytest.mark.parametrize("pin", ["app-clocks=1410", "locked-clocks=1410"])
def test_pin_is_reapplied_after_a_cold_start(tmp_path, pin):
    plan, condition = str(Simulation(tmp_path, PLAN).plan), f"persistence-off+{pin}"
    options = RunOptions(
        plan=plan, conditions=(condition,), simulate="h100", output_directory=tmp_path / "run", allow_changes=True
    )
    run_schedule = make_run_schedule(replace(options, seed=1))
    with open_session(run_schedule) as gpu:
        runner = start_runner(run_schedule, run_schedule.cases, gpu, ProgressListener(print, print))
        for scheduled in run_schedule.cases:
            runner.measure(scheduled)
        assert runner.run.trials[-1].info.schedule.releases_driver
        load = gpu.run(Schedule((Work(workload="spin", duration_s=1),)), no_boost=False)
        assert get_true_clock(load).mean_mhz() == pytest.approx(1410, abs=3)


def test_shared_driver_skips_only_the_cold_starts(tmp_path, monkeypatch):
    monkeypatch.setattr(SimulatedSession, "_release_driver", lambda gpu, duration_ns: 1)
    simulation = Simulation(tmp_path, PLAN, settings="persistence = false")
    result = simulation.measure("--condition", "default")
    assert (result.returncode, "kept the driver loaded" in result.stderr.splitlines()[-1]) == (1, True)
    metrics = simulation.get_headline_metrics()
    assert (("default", "process.start") in metrics, ("default", "context.hold") in metrics) == (False, True)
    assert not simulation.show_json()["partial"]
