"""Runs on the simulator that meet an administrator, another process or a driver that ignores the unlock."""

import pytest

from ramp_study.backends.settings.changes import AppClocks, LockClocks, SetAppClocks, SetPersistence, UnlockClocks
from ramp_study.backends.settings.manager import SettingsManager
from ramp_study.backends.simulator.chip import SimulatedSettings
from ramp_study.backends.simulator.session import SimulatedSession, _SimulatedSampler
from tests.runner.simulation import Simulation
from tests.runner.stub_runs import ALLOW, get_error_line


@pytest.fixture
def setter_calls(monkeypatch):
    """The change of each setter call, in order."""
    calls, write = [], SimulatedSettings.write

    def record_and_write(settings, change):
        calls.append(change)
        write(settings, change)

    monkeypatch.setattr(SimulatedSettings, "write", record_and_write)
    return calls


def inject_change_after_load(monkeypatch, change):
    """Apply `change` between the load and the idle step of the first idle-scout trial."""
    execute = SimulatedSession._execute

    def execute_with_change(gpu, steps, first_step):
        if [step.role for step in steps] != ["load", "watch", "rest"]:
            return execute(gpu, steps, first_step)
        events, launches = execute(gpu, steps[:1], 0)
        gpu.launcher.settings.write(change)
        later_events, later_launches = execute(gpu, steps[1:], 1)
        return events + later_events, launches + later_launches

    monkeypatch.setattr(SimulatedSession, "_execute", execute_with_change)


@pytest.mark.parametrize(
    ("condition", "change", "description"),
    [
        ("no-boost+locked-clocks", UnlockClocks(), "left its lock at 1980 MHz"),
        ("locked-clocks", LockClocks(1800), "left its lock at 1980 MHz and read 1800 MHz"),
        ("locked-clocks=1410", UnlockClocks(), "left its lock at 1410 MHz and read 1980 MHz"),
        ("app-clocks=1410", SetAppClocks(AppClocks(2619, 900)), "changed from 1410 MHz to 900 MHz"),
        ("persistence-off", SetPersistence(True), "persistence mode changed from off to on"),
        ("default", SetAppClocks(AppClocks(2619, 900)), "changed from 1980 MHz to 900 MHz"),
    ],
)
def test_setting_changed_during_a_trial_excludes_it_and_exits_2(tmp_path, monkeypatch, condition, change, description):
    inject_change_after_load(monkeypatch, change)
    simulation = Simulation(tmp_path)
    line = get_error_line(simulation.measure(ALLOW, "--condition", condition))
    assert f"changed from outside during {condition} idle-scout" in line
    assert description in line
    assert (description in simulation.read_run().trials[-1].exclusion_reason, simulation.get_headline_metrics()) == (
        True,
        {},
    )


def test_power_throttling_under_a_lock_is_not_an_outside_change(tmp_path):
    simulation = Simulation(tmp_path, '[idle]\nwatch = "3s"\n[throttle]\ncycles = { gemm = 2 }\nload = "2s"\n')
    result = simulation.measure(ALLOW, "--condition", "locked-clocks")
    assert result.returncode == 0, result.stderr
    assert simulation.get_headline_metrics()["locked-clocks", "throttle.sustained_clock"]["value"] < 1400


@pytest.mark.parametrize("condition", ["app-clocks=1410", "persistence-on", "locked-clocks"])
def test_no_setter_is_called_while_another_process_uses_the_gpu(tmp_path, setter_calls, condition):
    simulation = Simulation(tmp_path, top="intrusions_s = [[0, 1e6]]", settings="persistence = false")
    assert "another process used the GPU" in get_error_line(simulation.measure(ALLOW, "--condition", condition))
    assert setter_calls == []


def test_later_condition_waits_for_a_process_that_started_since_the_first_check(tmp_path, monkeypatch, setter_calls):
    restore = SettingsManager.restore

    def restore_and_start_process(settings_manager):
        restore(settings_manager)
        if len(setter_calls) == 2:
            monkeypatch.setattr(_SimulatedSampler, "count_processes", lambda sampler, t_ns: 2)

    monkeypatch.setattr(SettingsManager, "restore", restore_and_start_process)
    result = Simulation(tmp_path).measure(ALLOW, "--condition", "app-clocks=1410", "--condition", "app-clocks=900")
    assert "another process used the GPU" in get_error_line(result)
    assert len(setter_calls) == 2  # the first condition's pin and its reset


@pytest.mark.parametrize("lock_mhz", [345, 1410, 1980])
@pytest.mark.parametrize("is_ignored", [False, True])
def test_run_verifies_the_unlock_at_any_lock_level(tmp_path, monkeypatch, lock_mhz, is_ignored):
    write = SimulatedSettings.write

    def write_unless_ignored(settings, change):
        if not (is_ignored and change == UnlockClocks()):
            write(settings, change)

    monkeypatch.setattr(SimulatedSettings, "write", write_unless_ignored)
    result = Simulation(tmp_path).measure(ALLOW, "--condition", f"locked-clocks={lock_mhz}")
    assert (result.returncode, "the driver ignored" in result.stderr) == (2 if is_ignored else 0, is_ignored)
    assert "could not verify" not in result.stderr
