"""However a run on the stub ends, the settings are restored, finished trials are kept and no process remains."""

import os
import random
import signal

import psutil
import pytest

from tests.benchmarks.kill_storm import FAILURE_NAMES, KillTarget, draw_kill_near_setter
from tests.runner.stub_runs import ADMIN_CLOCKS, ALLOW, get_error_line, wait_for_exit
from tests.stub.driver import wait_until

LOCKED = (ALLOW, "--condition", "persistence-off+locked-clocks=1410")
IN_FORCE = {"persistence": 0, "app_sm_mhz": 1200, "locked_mhz": 1410}
CALIBRATION_TRIAL = 3  # the trial after the checks for someone else's lock and of the run's own


@pytest.fixture
def stub(make_stub):
    return make_stub(lock_outlives_clients=1, **ADMIN_CLOCKS)


def assert_partial(stub):
    gpu_result = stub.analyse()
    assert len(gpu_result.load_run().trials) == CALIBRATION_TRIAL - 1
    assert gpu_result.notes[0].startswith("Partial run")


@pytest.mark.parametrize("name", ["SIGINT", "SIGTERM", "SIGHUP"])
def test_run_restores_on_a_signal_and_names_resume(stub, name):
    with stub.start_paused(CALIBRATION_TRIAL, *LOCKED) as run:
        assert stub.read_started_trials()[-1] == IN_FORCE
        os.killpg(run.pid, signal.Signals[name])
        code, stderr = wait_for_exit(run)
    assert code == 2
    assert stderr.endswith(f"interrupted; 2 trials are kept: add --resume --out {stub.output_directory} to finish\n")
    stub.assert_restored()
    assert_partial(stub)


def test_pytest_run_restores_on_sigterm_and_names_resume(stub):
    with stub.start_paused_pytest(CALIBRATION_TRIAL, ALLOW, "--ramp-condition", LOCKED[-1]) as run:
        assert stub.read_started_trials()[-1] == IN_FORCE
        run.terminate()
        stdout, stderr = run.communicate()
    assert (run.returncode, "--ramp-resume" in stdout, stderr) == (pytest.ExitCode.INTERRUPTED, True, "")
    stub.assert_restored()
    assert_partial(stub)


def test_run_excludes_a_second_run_and_its_watchdog_restores_after_sigkill(stub, tmp_path):
    with stub.start_paused(CALIBRATION_TRIAL, *LOCKED) as run:
        calls = stub.read_setter_calls()
        assert "another ramp-study run" in get_error_line(stub.run_cli("run", "--out", tmp_path / "second"))
        assert (stub.read_setter_calls(), (tmp_path / "second").exists()) == (calls, False)
        os.killpg(run.pid, signal.SIGKILL)
        assert "unlock the SM clock" in wait_for_exit(run)[1]
    wait_until(lambda: not stub.list_live_processes())
    stub.assert_restored()
    assert_partial(stub)


def kill_run_and_watchdog(stub, trial, *options):
    with stub.start_paused(trial, *options) as run:
        stub.find_process("settings").kill()
        run.kill()
        wait_for_exit(run)
    wait_until(lambda: not stub.list_live_processes())
    stub.resume_trial()
    assert stub.read_settings() != stub.initial_settings


def test_resume_restores_first_if_the_watchdog_died_too(stub):
    kill_run_and_watchdog(stub, CALIBRATION_TRIAL, *LOCKED)
    result = stub.measure("--resume", ALLOW)
    assert result.returncode == 0, result.stderr
    assert "undid an interrupted run's change" in result.stderr
    stub.assert_restored()
    assert (stub.read_started_trials()[-1], stub.read_run().manifest.missing_cases) == (IN_FORCE, [])


def test_run_without_permission_leaves_a_stale_journal_and_names_restore(stub, tmp_path):
    kill_run_and_watchdog(stub, CALIBRATION_TRIAL, ALLOW, "--condition", "app-clocks=1410")
    stub.set(app_sm_mhz=900)  # an administrator, afterwards
    calls, read_only = stub.read_setter_calls(), {"RAMP_STUDY_READ_ONLY": "1"}
    assert "ramp-study restore" in get_error_line(stub.measure("--resume", ALLOW, **read_only))
    stub.output_directory = tmp_path / "second"
    assert "ramp-study restore" in get_error_line(stub.measure("--condition", "default"))
    assert (len(stub.list_journals()), stub.output_directory.exists()) == (1, False)

    result = stub.run_cli("restore")
    assert (result.returncode, "someone else has changed the application clocks" in result.stdout) == (0, True)
    assert (stub.read_setter_calls(), stub.read_settings()["app_sm_mhz"], stub.list_journals()) == (calls, 900, [])


def test_sigusr1_to_every_process_of_the_job_ends_the_run_with_settings_restored(stub):
    with stub.start_paused(CALIBRATION_TRIAL, *LOCKED) as run:
        for process in stub.list_live_processes():
            process.send_signal(signal.SIGUSR1)
        code, stderr = wait_for_exit(run)
    assert (code, "--resume" in stderr) == (2, True), stderr
    stub.assert_restored()


def test_ignored_unlock_exits_2_and_keeps_the_journal_for_restore(make_stub):
    stub = make_stub(resets_ignored=1)
    line = get_error_line(stub.measure(ALLOW, "--condition", "locked-clocks=1410"))
    assert "ignored the request to unlock the SM clock, which still reads 1410 MHz" in line
    assert len(stub.list_journals()) == 1
    stub.set(resets_ignored=0)
    assert stub.run_cli("restore").returncode == 0
    stub.assert_restored()


def test_application_clocks_changed_during_a_trial_stop_the_run_and_are_left_alone(stub):
    with stub.start_paused(CALIBRATION_TRIAL, ALLOW, "--condition", "app-clocks=1410") as run:
        stub.set(app_sm_mhz=900, paused_trial=0)
        code, stderr = wait_for_exit(run)
    assert (code, "application clock changed from 1410 MHz to 900 MHz" in stderr) == (2, True), stderr
    assert "did not set application clocks to 1200 MHz" in stderr
    assert (stub.analyse().metrics, stub.read_settings()["app_sm_mhz"], stub.list_journals()) == ([], 900, [])


def test_run_on_a_full_disk_loses_only_the_current_trial_and_restores(stub):
    with stub.start_paused(CALIBRATION_TRIAL, *LOCKED) as run:
        # Too little for a trial, the manifest or the journal; enough for the stub's own files.
        psutil.Process(run.pid).rlimit(psutil.RLIMIT_FSIZE, (512, 512))
        stub.resume_trial()
        code, stderr = wait_for_exit(run)
    assert (code, "cannot write" in stderr, "2 trials are kept" in stderr) == (2, True, True), stderr
    stub.assert_restored()
    assert_partial(stub)
    assert not [*stub.output_directory.rglob("*.part"), *stub.state_directory.rglob("*.part")]


def test_run_on_a_lost_gpu_exits_and_keeps_the_journal(stub):
    with stub.start_paused(CALIBRATION_TRIAL, *LOCKED) as run:
        stub.set(lost=1, paused_trial=0)
        code, stderr = wait_for_exit(run)
    assert (code, "fallen off the bus" in stderr, "ramp-study restore" in stderr) == (2, True, True), stderr
    assert (len(stub.list_journals()), stub.list_live_processes()) == (1, [])
    assert_partial(stub)
    stub.set(lost=0)
    assert stub.run_cli("restore").returncode == 0
    stub.assert_restored()


def test_run_replaces_dead_and_hung_workers_under_the_same_pin(make_stub):
    stub = make_stub(**ADMIN_CLOCKS)  # its pins end whenever the worker and sampler do

    def pause_in(trial):
        stub.set(paused_trial=trial)
        wait_until(lambda: len(stub.read_started_trials()) == trial or run.poll() is not None)

    with stub.start_paused(2, *LOCKED) as run:
        stub.find_process("sampler").kill()
        pause_in(4)
        worker = stub.find_process("worker")
        worker.suspend()
        stub.set(paused_trial=5)
        worker.kill()
        pause_in(5)
        stub.find_process("worker").suspend()
        stub.trigger_timeout()
        code, stderr = wait_for_exit(run)
    assert code == 0, stderr
    assert all(text in stderr for text in ("sampler process died", "worker process died", "worker process hung"))
    assert (stub.read_started_trials()[1:], len(stub.read_run().trials)) == ([IN_FORCE] * 5, 3)
    stub.assert_restored()


@pytest.mark.parametrize("kills_children", [False, True])
def test_run_killed_at_a_random_time_loses_nothing(tmp_path, kills_children):
    kill = draw_kill_near_setter(random.Random(), max_call_count=3, kills_children=kills_children)
    counts = KillTarget(tmp_path, kill.seed).run_and_kill(kill)
    assert counts["kills"] == 1
    assert [name for name in FAILURE_NAMES if counts[name]] == [], kill
