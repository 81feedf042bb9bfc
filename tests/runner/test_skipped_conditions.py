"""Each way in which a condition can be unavailable, with the command and with pytest, on the simulator."""

import os
import subprocess
import sys

import pytest

from tests.runner.simulation import Simulation
from tests.runner.stub_runs import ALLOW, get_error_line


def run_pytest(simulation, *options):
    command = [sys.executable, "-m", "pytest", "--pyargs", "ramp_study.suite", "-rs", "-p", "no:cacheprovider"]
    command += [
        f"--simulate={simulation.profile}",
        f"--ramp-plan={simulation.plan}",
        f"--ramp-out={simulation.output_directory}",
    ]
    variables = {name: value for name, value in os.environ.items() if not name.startswith("PYTEST_")}
    return subprocess.run(
        [*command, "--ramp-seed=1", "-k", "test_case", *options],
        cwd=simulation.output_directory.parent,
        env=variables,
        capture_output=True,
        text=True,
    )


@pytest.mark.parametrize(
    ("settings", "condition", "skip_reason", "expected_text"),
    [
        ("app_clocks = false", "app-clocks", "unsupported", "use locked-clocks"),
        ("", "locked-clocks=1400", "unsupported", "the nearest is locked-clocks=1395"),
        ('setters = "not permitted"', "persistence-off", "not permitted", "administrator"),
        ('setters = "ignored"', "persistence-off", "without effect", "reads back otherwise"),
        ('setters = "ignored"', "app-clocks=1410", "without effect", "reads back otherwise"),
        ('setters = "ignored"', "locked-clocks=1410", "without effect", "1980 MHz under load"),
        ('setters = "ignored"', "locked-clocks", "without effect", "345 MHz at rest"),
        ("locked_mhz = 1200", "app-clocks=1410", "without effect", "1200 MHz under load"),
        ("locked_mhz = 1200", "persistence-off", "not permitted", "someone has locked"),
        ("locked_mhz = 1980", "locked-clocks", "not permitted", "someone has locked"),
        ("locked_mhz = 345", "locked-clocks", "not permitted", "someone has locked"),
    ],
)
def test_run_exits_2_without_metrics_for_an_unavailable_condition(
    tmp_path, settings, condition, skip_reason, expected_text
):
    simulation = Simulation(tmp_path, settings=settings)
    line = get_error_line(simulation.measure(ALLOW, "--condition", "default", "--condition", condition))
    assert line.startswith(f"ramp-study: {condition} is {skip_reason}: ")
    assert expected_text in line
    assert not simulation.output_directory.exists() or not simulation.get_headline_metrics()


def test_run_needs_no_permission_for_a_condition_already_in_force(tmp_path):
    simulation = Simulation(tmp_path, settings='persistence = false\nsetters = "not permitted"')
    assert simulation.measure("--condition", "persistence-off+app-clocks").returncode == 0
    assert simulation.get_condition_statuses()["persistence-off+app-clocks"]["equals"] == "default"


def test_matrix_continues_past_skipped_conditions(tmp_path):
    simulation = Simulation(tmp_path, settings='setters = "ignored"')
    assert simulation.measure(ALLOW).returncode == 0
    states = {name: status["state"] for name, status in simulation.get_condition_statuses().items()}
    in_force = {"default", "no-boost", "persistence-on", "persistence-on+app-clocks"}
    assert states == dict.fromkeys(states, "without effect") | dict.fromkeys(in_force, "in force")
    assert ({condition for condition, _ in simulation.get_headline_metrics()}, simulation.show_json()["partial"]) == (
        in_force,
        False,
    )


def test_pytest_skips_each_unavailable_condition_with_its_reason(tmp_path):
    simulation = Simulation(tmp_path, settings='app_clocks = false\nsetters = "ignored"')
    result = run_pytest(simulation, ALLOW)
    assert (result.returncode, "3 passed, 5 skipped" in result.stdout) == (0, True), result.stdout
    assert "persistence-on+app-clocks is unsupported: " in result.stdout
    assert "persistence-on+locked-clocks is without effect: " in result.stdout


def test_pytest_changes_nothing_without_the_flag(tmp_path):
    result = run_pytest(Simulation(tmp_path), "--ramp-condition=persistence-off")
    assert (result.returncode, "1 skipped" in result.stdout) == (0, True), result.stdout
    assert f"persistence-off is not permitted: may not turn persistence mode off without {ALLOW}" in result.stdout


def test_pytest_refuses_xdist_workers(tmp_path):
    pytest.importorskip("xdist")
    simulation = Simulation(tmp_path)
    result = run_pytest(simulation, "-n", "2")
    assert (result.returncode, "-n 0" in result.stderr) == (pytest.ExitCode.USAGE_ERROR, True)
    assert not simulation.output_directory.exists()
