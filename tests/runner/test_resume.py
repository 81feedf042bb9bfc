"""Runs that stop early on the simulator, and finishing them."""

from collections import Counter

import pytest

from ramp_study.backends.simulator.session import SimulatedSession
from ramp_study.core.errors import WorkerError
from tests.runner.simulation import Simulation, interrupt_after, read_files, run_cli
from tests.runner.stub_runs import ALLOW, get_error_line

PLAN = '[idle]\nwatch = "3s"\nramps = { spin = 3 }\n'
NO_BOOST = ("--condition", "no-boost")


@pytest.fixture
def partial(tmp_path):
    simulation = Simulation(tmp_path, PLAN)
    with interrupt_after(2):
        assert "2 trials are kept: add --resume" in get_error_line(simulation.measure(*NO_BOOST))
    return simulation


def test_partial_run_opens_and_is_marked_partial(partial):
    assert partial.show_json()["partial"]
    assert partial.get_headline_metrics()["no-boost", "ramp_up.t90"]["n"] == 1
    assert "Partial run" in run_cli("show", partial.output_directory).stdout
    assert run_cli("report", partial.output_directory).returncode == 0
    assert "Partial run" in (partial.output_directory / "report.html").read_text(encoding="utf-8")


def test_resume_adds_the_missing_trials_and_changes_no_other(partial):
    before = read_files(partial.output_directory / "trials")
    assert partial.resume().returncode == 0
    assert before.items() <= read_files(partial.output_directory / "trials").items()
    trial_ids = [trial.info.trial_id for trial in partial.read_run().trials]
    assert [(trial_id.number, trial_id.segment_index) for trial_id in trial_ids] == [(0, 0), (0, 0), (1, 1), (2, 1)]
    assert (partial.show_json()["partial"], partial.get_headline_metrics()["no-boost", "ramp_up.t90"]["n"]) == (
        False,
        3,
    )


def test_resume_after_repeated_interruptions_stores_each_trial_once(tmp_path):
    simulation = Simulation(tmp_path, '[idle]\nwatch = "3s"\n[context]\ncycles = 1\n', settings="app_clocks = false")
    with interrupt_after(0):
        assert simulation.measure(ALLOW).returncode == 2
    for trials in range(3, 100, 3):
        with interrupt_after(trials):
            if (result := simulation.resume(ALLOW)).returncode != 2:
                break
    assert (result.returncode, simulation.show_json()["partial"]) == (0, False), result.stderr
    trial_ids = Counter((trial_id.condition, trial_id.case, trial_id.number) for trial_id in list_trial_ids(simulation))
    assert set(trial_ids.values()) == {1}
    assert sum(case == "context-cycle" for _, case, _ in trial_ids) == 3 * 2 + 2 * 3  # cold starts add status each
    assert Counter(status["state"] for status in simulation.get_condition_statuses().values()) == {
        "in force": 6,
        "unsupported": 2,
    }


def list_trial_ids(simulation):
    return [trial.info.trial_id for trial in simulation.read_run().trials]


def test_resume_needs_the_flag_only_for_remaining_changes(tmp_path):
    simulation = Simulation(tmp_path)
    with interrupt_after(2):
        simulation.measure(ALLOW, "--condition", "default", "--condition", "app-clocks=1410")
    before = read_files(simulation.output_directory)
    assert ALLOW in get_error_line(simulation.resume())
    assert read_files(simulation.output_directory) == before
    with interrupt_after(5):
        simulation.resume(ALLOW, "--condition", "default", "--condition", "app-clocks=1410")
    assert simulation.read_run().manifest.missing_cases == ["default/idle-scout"]
    assert simulation.resume().returncode == 0


@pytest.mark.parametrize(
    ("options", "expected_text"),
    [
        (["--plan", "standard"], "another plan"),
        (["--seed", "2"], "another seed"),
        (["--condition", "default"], "another set of conditions"),
        (["--label", "new"], "another label"),
        (["--simulate", "geforce"], "its GPU was"),
    ],
)
def test_resume_rejects_different_options(partial, options, expected_text):
    before = read_files(partial.output_directory)
    assert expected_text in get_error_line(partial.resume(*options))
    assert read_files(partial.output_directory) == before


def test_resume_needs_a_run(tmp_path):
    assert "does not exist" in get_error_line(Simulation(tmp_path).resume())
    assert "needs the run's directory" in get_error_line(run_cli("run", "--simulate", "h100", "--resume"))


def test_persistent_interference_stops_the_run_without_metrics(tmp_path):
    simulation = Simulation(tmp_path, top="intrusions_s = [[0, 1e6]]")
    assert "another process used the GPU" in get_error_line(simulation.measure(*NO_BOOST))
    assert all(trial.info.interference for trial in simulation.read_run().trials)
    assert (simulation.show_json()["partial"], simulation.get_headline_metrics()) == (True, {})


def test_repeated_worker_failure_stops_the_run(tmp_path, monkeypatch):
    def raise_worker_error(gpu, schedule, no_boost):
        raise WorkerError("the worker process died")

    monkeypatch.setattr(SimulatedSession, "run", raise_worker_error)
    assert "the worker process died; 0 trials are kept" in get_error_line(Simulation(tmp_path).measure())
