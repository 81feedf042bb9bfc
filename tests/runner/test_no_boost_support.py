"""The no-boost condition on drivers that predate CUDA_DISABLE_PERF_BOOST."""

import json

import pytest

from ramp_study.core.conditions import get_no_boost_unsupported_reason
from tests.runner.simulation import Simulation, interrupt_after, run_cli
from tests.runner.stub_runs import ALLOW, get_error_line
from tests.stub.driver import Stub

OLD_DRIVER = 'driver = "580.95.05"'
REASON = "no-boost needs driver 580.105.08"


@pytest.mark.parametrize(
    "driver", ["470.256.02", "570.86", "570", "580.95.05", "580.105.07", "576.02", "580.97", "581.57"]
)
def test_older_linux_and_windows_drivers_are_unsupported(driver):
    assert f"driver {driver} ignores" in get_no_boost_unsupported_reason(driver)


@pytest.mark.parametrize(
    "driver",
    ["580.105.08", "580.178.04", "595.80", "1000.1", "581.80", "582.08", "591.86", "580", "simulated", "", "5.x"],
)
def test_newer_and_unparsable_driver_versions_are_supported(driver):
    assert get_no_boost_unsupported_reason(driver) is None


def test_default_run_skips_no_boost_with_the_reason(tmp_path):
    simulation = Simulation(tmp_path, top=OLD_DRIVER)
    result = simulation.measure()
    assert (result.returncode, result.stderr.count(REASON), REASON in result.stdout) == (0, 1, True)
    assert (simulation.get_condition_statuses()["no-boost"]["state"], simulation.show_json()["partial"]) == (
        "unsupported",
        False,
    )
    assert {trial.info.trial_id.condition for trial in simulation.read_run().trials} == {"default"}


@pytest.mark.parametrize("condition", ["no-boost", "no-boost+locked-clocks"])
def test_named_no_boost_exits_2_before_measuring(tmp_path, condition):
    simulation = Simulation(tmp_path, top=OLD_DRIVER)
    assert f"{condition} is unsupported: {REASON}" in get_error_line(
        simulation.measure(ALLOW, "--condition", condition)
    )
    assert not simulation.output_directory.exists()


def test_stored_no_boost_trials_of_an_old_driver_give_no_metrics(tmp_path):
    simulation = Simulation(tmp_path)
    simulation.measure()
    path = simulation.output_directory / "manifest.json"
    manifest = json.loads(path.read_text())
    manifest["card"]["driver"] = "580.95.05"
    path.write_text(json.dumps(manifest))
    status = simulation.get_condition_statuses()["no-boost"]
    assert (status["state"], REASON in status["reason"]) == ("unsupported", True)
    assert {condition for condition, _ in simulation.get_headline_metrics()} == {"default"}
    result = run_cli(
        "predict", simulation.output_directory, "--busy", "4ms", "--gap", "200ms", "--condition", "no-boost"
    )
    assert "did not measure no-boost; it has default" in get_error_line(result)


def test_resume_finishes_a_run_that_had_measured_no_boost_on_an_old_driver(tmp_path, monkeypatch):
    simulation = Simulation(tmp_path, '[idle]\nwatch = "3s"\nramps = { spin = 2 }\n', top=OLD_DRIVER)
    with monkeypatch.context() as patch, interrupt_after(5):
        patch.setattr("ramp_study.core.conditions.NO_BOOST_MIN_DRIVER", "1")
        assert simulation.measure().returncode == 2
    assert "no-boost" in {trial.info.trial_id.condition for trial in simulation.read_run().trials}
    assert (simulation.resume().returncode, simulation.show_json()["partial"]) == (0, False)


def test_explain_refuses_no_boost(tmp_path):
    stub = Stub(tmp_path, driver="570.172.08")
    assert REASON in get_error_line(stub.run("-m", "ramp_study", "explain", "math:sin", "--condition", "no-boost"))
