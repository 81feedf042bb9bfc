"""Whole runs on the stub: what each kind of GPU does with each condition."""

import pytest

from ramp_study.core.conditions import SETTINGS_MATRIX, parse_condition
from tests.runner.stub_runs import ADMIN_CLOCKS, ALLOW, get_error_line


def get_condition_states(stub):
    return {status.name: status.state for status in stub.analyse().conditions.values()}


def test_run_applies_each_condition_of_the_matrix_and_restores_the_settings(make_stub):
    stub = make_stub(lock_outlives_clients=1, **ADMIN_CLOCKS)
    result = stub.measure(ALLOW)
    assert result.returncode == 0, result.stderr
    stub.assert_restored()
    assert get_condition_states(stub) == dict.fromkeys(
        ["default", "no-boost", *(condition.name for condition in SETTINGS_MATRIX)], "in force"
    )
    for trial, settings in zip(stub.read_run().trials, stub.read_started_trials(), strict=True):
        condition = parse_condition(trial.info.trial_id.condition)
        pin = condition.pin and condition.pin.kind
        assert trial.info.boost_disabled == condition.no_boost
        assert settings == {
            "persistence": condition.persistence is not False,
            "app_sm_mhz": 1980 if pin == "app-clocks" else 1200,
            "locked_mhz": 1980 if pin == "locked-clocks" else 0,
        }


def test_cold_start_trial_releases_the_driver_and_reapplies_the_pin(make_stub):
    stub = make_stub()
    stub.set_context_cycles(1)
    result = stub.measure(ALLOW, "--condition", "persistence-off+app-clocks=1410")
    assert result.returncode == 0, result.stderr
    stub.assert_restored()
    # The stub drops a pin only when no client at all is left, and only a dropped pin is set again.
    assert stub.read_setter_calls().count("SetApplicationsClocks 2619 1410") == 2
    assert sum(trial.info.schedule.releases_driver for trial in stub.read_run().trials) == 1


def test_run_on_a_geforce_with_a_desktop_explains_the_missing_cold_start(make_stub):
    stub = make_stub("geforce", min_memory_mhz=5001)  # a deeper idle is observed for much longer
    stub.set_context_cycles(1)
    result = stub.measure(ALLOW, "--condition", "locked-clocks=1410")
    assert result.returncode == 0, result.stderr
    stub.assert_restored()
    gpu_result = stub.analyse()
    assert gpu_result.find_value("clock.idle", "locked-clocks=1410") == 1410
    assert not any(trial.info.interference for trial in gpu_result.load_run().trials)
    for fact in ("1 graphics client", "no start from a cold driver", "no instant power"):
        assert any(fact in note for note in gpu_result.notes)


def test_read_only_run_measures_only_conditions_already_in_force(make_stub):
    stub = make_stub("h100-590")
    result = stub.measure(ALLOW, RAMP_STUDY_READ_ONLY="1")
    assert (result.returncode, stub.read_setter_calls()) == (0, []), result.stderr
    assert stub.read_run().manifest.aliases == {"persistence-on": "default"}
    assert get_condition_states(stub) == {
        **dict.fromkeys(["default", "no-boost", "persistence-on"], "in force"),
        **dict.fromkeys(["persistence-on+app-clocks", "persistence-off+app-clocks"], "unsupported"),
        **dict.fromkeys(["persistence-on+locked-clocks", "persistence-off+locked-clocks"], "not permitted"),
        "persistence-off": "not permitted",
    }


@pytest.mark.parametrize(
    ("stub_options", "options", "variables", "expected_text"),
    [
        ({}, ["locked-clocks"], {}, ["not permitted", ALLOW]),
        ({}, ["persistence-off", ALLOW], {"RAMP_STUDY_READ_ONLY": "1"}, ["not permitted", "RAMP_STUDY_READ_ONLY"]),
        ({"profile": "h100-590"}, ["app-clocks", ALLOW], {}, ["unsupported", "deprecated", "use locked-clocks"]),
        ({"profile": "mig"}, ["locked-clocks", ALLOW], {}, ["unsupported", "MIG"]),
        ({"power_limit_mw": 500_000}, ["persistence-off", ALLOW], {}, ["power limit of 500 W"]),
        ({"profile": "lost"}, ["persistence-off", ALLOW], {}, ["fallen off the bus"]),
    ],
    ids=["no flag", "read-only", "driver 590", "MIG", "power limit", "lost"],
)
def test_run_exits_before_measuring_if_a_named_condition_is_unavailable(
    make_stub, stub_options, options, variables, expected_text
):
    stub = make_stub(**stub_options)
    result = stub.measure("--condition", "default", "--condition", *options, **variables)
    assert all(text in get_error_line(result) for text in expected_text), result.stderr
    assert (result.stdout, len(result.stderr.splitlines())) == ("", 1)
    assert (stub.read_setter_calls(), stub.read_started_trials(), stub.output_directory.exists()) == ([], [], False)
    stub.assert_restored()


@pytest.mark.parametrize(
    ("stub_options", "condition", "expected_text", "calls"),
    [
        ({"profile": "no-permission"}, "app-clocks=1410", "not permitted", ["SetApplicationsClocks 2619 1410"]),
        (
            {"profile": "ignored"},
            "locked-clocks",
            "without effect",
            ["SetGpuLockedClocks 1980 1980", "ResetGpuLockedClocks"],
        ),
        ({"locked_mhz": 1410}, "locked-clocks=900", "someone has locked", []),
    ],
    ids=["no permission", "accepted but ignored", "someone else's lock"],
)
def test_run_tries_a_setter_before_it_stores_any_metric(make_stub, stub_options, condition, expected_text, calls):
    stub = make_stub(**stub_options)
    assert expected_text in get_error_line(stub.measure(ALLOW, "--condition", "default", "--condition", condition))
    assert (stub.read_setter_calls(), stub.analyse().metrics) == (calls, [])
    stub.assert_restored()
