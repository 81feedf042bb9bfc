"""Real processes, real signals and the real pynvml, on the stub library."""

import json
import os
import shutil
import signal
from contextlib import contextmanager
from pathlib import Path

import psutil
import pytest

from ramp_study.core.conditions import SETTINGS_MATRIX
from tests.stub.driver import UUID, Stub, wait_until

SESSION = ("-m", "tests.backends.settings.session", UUID)
RESTORE = "from ramp_study.backends.hardware import restore_interrupted_runs; print(restore_interrupted_runs())"
INITIAL_SETTINGS = {"persistence": 1, "app_memory_mhz": 1593, "app_sm_mhz": 1200, "locked_mhz": 0}


@pytest.fixture
def stub(tmp_path):
    """An administrator has set this GPU's clocks, and no lock vanishes by itself."""
    stub = Stub(tmp_path, lock_outlives_clients=1, **INITIAL_SETTINGS)
    yield stub
    stub.set(setters_paused=0)
    wait_until(lambda: not stub.list_live_processes())


@contextmanager
def start_session(stub, name="persistence-off+locked-clocks"):
    with stub.start(*SESSION, name) as run:
        assert run.stdout.readline() == "in force\n", run.stderr.read()
        assert stub.read_settings() != INITIAL_SETTINGS
        yield run


def get_watchdog(run):
    (watchdog,) = psutil.Process(run.pid).children()
    return watchdog


def kill_run_and_watchdog(stub):
    with start_session(stub) as run:
        get_watchdog(run).kill()
        run.kill()
        run.communicate()
    assert stub.read_settings() != INITIAL_SETTINGS


def test_session_applies_each_condition_of_the_matrix_and_restores(stub):
    pins = {"app-clocks": {"app_sm_mhz": 1980}, "locked-clocks": {"locked_mhz": 1980}}
    with stub.start(*SESSION, *(condition.name for condition in SETTINGS_MATRIX)) as run:
        for condition in SETTINGS_MATRIX:
            assert run.stdout.readline() == "in force\n", run.stderr.read()
            pin = pins[condition.pin.kind] if condition.pin else {}
            assert stub.read_settings() == INITIAL_SETTINGS | {"persistence": condition.persistence} | pin
            print(file=run.stdin, flush=True)
        assert run.wait() == 0
    assert (stub.read_settings(), stub.list_journals(), stub.list_live_processes()) == (INITIAL_SETTINGS, [], [])


def test_session_restores_factory_clocks_by_a_reset(tmp_path):
    stub = Stub(tmp_path)
    assert stub.run(*SESSION, "app-clocks=1410").returncode == 0
    assert stub.read_setter_calls() == ["SetApplicationsClocks 2619 1410", "ResetApplicationsClocks"]


@pytest.mark.parametrize("profile", ["h100-590", "geforce"])
def test_session_suggests_a_lock_without_application_clocks(tmp_path, profile):
    stub = Stub(tmp_path, profile)
    result = stub.run(*SESSION, "locked-clocks=1410", "app-clocks")
    assert result.stderr.startswith("unsupported: ")
    assert "use locked-clocks" in result.stderr
    assert stub.read_setter_calls() == ["SetGpuLockedClocks 1410 1410", "ResetGpuLockedClocks"]


@pytest.mark.parametrize(
    ("profile", "name", "verdict", "calls"),
    [
        ("no-permission", "locked-clocks", "not permitted", ["SetGpuLockedClocks 1980 1980"]),
        ("ignored", "persistence-off", "without effect", ["SetPersistenceMode 0"]),
        ("ignored", "app-clocks=1410", "without effect", ["SetApplicationsClocks 2619 1410"]),
        ("mig", "persistence-off", "unsupported", []),
        ("lost", "persistence-off", "failed", []),
    ],
)
def test_session_reports_a_refused_change_in_one_line(tmp_path, profile, name, verdict, calls):
    stub = Stub(tmp_path, profile)
    (line,) = stub.run(*SESSION, name).stderr.splitlines()
    assert (line.partition(":")[0], stub.read_setter_calls(), stub.list_journals()) == (verdict, calls, [])


@pytest.mark.parametrize(("value", "calls"), [("1", 0), ("false", 0), ("0", 1), ("", 1)])
def test_read_only_variable_forbids_a_direct_write(stub, value, calls):
    code = (
        "from ramp_study.backends.cuda.settings import NvmlSettings, UnlockClocks\n"
        f"NvmlSettings('{UUID}').write(UnlockClocks())"
    )
    result = stub.run("-c", code, RAMP_STUDY_READ_ONLY=value)
    assert (len(stub.read_setter_calls()), "RAMP_STUDY_READ_ONLY" in result.stderr) == (calls, not calls)


@pytest.mark.parametrize("name", ["SIGINT", "SIGTERM", "SIGHUP"])
def test_session_restores_on_a_signal_and_defers_a_second(stub, name):
    with start_session(stub) as run:
        calls = stub.read_setter_calls()
        stub.set(setters_paused=1)
        os.killpg(run.pid, signal.Signals[name])
        wait_until(lambda: stub.read_setter_calls() != calls)
        os.killpg(run.pid, signal.Signals[name])
        stub.set(setters_paused=0)
        run.wait()
        assert (stub.read_settings(), stub.list_journals(), stub.list_live_processes()) == (INITIAL_SETTINGS, [], [])
        assert "ramp-study: " not in run.stderr.read()  # the watchdog had nothing to do


def test_watchdog_restores_after_a_scheduler_ends_the_job(stub):
    with start_session(stub) as run:
        watchdog = get_watchdog(run)
        assert watchdog.pid in stub.list_started_pids()
        for name in ("SIGTERM", "SIGUSR1", "SIGUSR2", "SIGQUIT", "SIGXCPU", "SIGALRM", "SIGTSTP", "SIGRTMIN"):
            watchdog.send_signal(signal.Signals[name])
        os.killpg(run.pid, signal.SIGKILL)
        assert "unlock the SM clock" in run.communicate()[1]
    assert (stub.read_settings(), stub.list_journals()) == (INITIAL_SETTINGS, [])


def test_watchdog_restores_after_sigkill_when_the_journal_was_deleted(stub):
    with start_session(stub) as run:
        shutil.rmtree(stub.state_directory)
        run.kill()
        assert "unlock the SM clock" in run.communicate()[1]
    assert (stub.read_settings(), stub.list_journals()) == (INITIAL_SETTINGS, [])


def test_restore_undoes_a_journal_written_by_version_0_2(tmp_path):
    stub = Stub(tmp_path, app_sm_mhz=1410, locked_mhz=900)
    default_clocks = {"memory_mhz": 2619, "sm_mhz": 1980}
    journal = {
        "boot_id": Path("/proc/sys/kernel/random/boot_id").read_text().strip(),
        "found": {
            "persistence": True,
            "app_clocks": default_clocks,
            "supported_mhz": {"2619": [345, 900, 1410, 1980]},
            "mig": False,
            "default_app_clocks": default_clocks,
        },
        "changes": [
            {"type": "SetAppClocks", "clocks": {"memory_mhz": 2619, "sm_mhz": 1410}},
            {"type": "LockClocks", "sm_mhz": 900},
        ],
    }
    directory = stub.state_directory / f"ramp-study-journals-{os.geteuid()}"
    directory.mkdir(mode=0o700, parents=True)
    (directory / f"{UUID}.json").write_text(json.dumps(journal))
    stub.check_output(RESTORE)
    assert (stub.read_setter_calls(), stub.list_journals()) == (["ResetGpuLockedClocks", "ResetApplicationsClocks"], [])


@pytest.mark.parametrize(
    ("values", "name", "reason"),
    [
        ({"confidential_computing": 1}, "persistence-off", "confidential-computing mode"),
        ({"numa_node": 2}, "persistence-off+locked-clocks", "memory is a NUMA node"),
        ({"numa_node": 2, "persistence": 0}, "persistence-on", "memory is a NUMA node"),
        ({"confidential_computing_error": 999}, "persistence-off", "failed to report"),
    ],
)
def test_persistence_change_is_unsupported_where_releasing_the_driver_is_unsafe(tmp_path, values, name, reason):
    stub = Stub(tmp_path, **values)
    stderr = stub.run(*SESSION, name).stderr
    assert (stderr.startswith("unsupported: "), reason in stderr, stub.read_setter_calls()) == (True, True, [])


def test_persistence_off_is_allowed_when_the_driver_lacks_the_hazard_queries(tmp_path):
    stub = Stub(tmp_path, confidential_computing_error=13, numa_node=-1)
    assert stub.run(*SESSION, "persistence-off").returncode == 0
    assert stub.read_setter_calls() == ["SetPersistenceMode 0", "SetPersistenceMode 1"]


def test_session_waits_for_the_watchdog_of_a_killed_run(stub):
    with start_session(stub) as killed:
        stub.set(setters_paused=1)
        killed.kill()
        killed.wait()
        with stub.start(*SESSION, "default") as new:
            wait_until(lambda: any(".guardian." in file.path for file in psutil.Process(new.pid).open_files()))
            stub.set(setters_paused=0)
            assert new.stdout.readline() == "in force\n"  # and no line about a recovery of its own
            assert (stub.read_settings(), stub.read_setter_calls().count("ResetGpuLockedClocks")) == (
                INITIAL_SETTINGS,
                1,
            )


def test_session_excludes_other_runs_and_restore(stub):
    with start_session(stub):
        calls = stub.read_setter_calls()
        assert "another ramp-study run" in stub.run(*SESSION, "default").stderr
        assert "skipped: another ramp-study run" in stub.check_output(RESTORE)
        assert stub.read_setter_calls() == calls


def test_session_restores_at_start_if_the_watchdog_died_too(stub):
    kill_run_and_watchdog(stub)
    assert "undid an interrupted run's change" in stub.run(*SESSION).stdout
    assert (stub.read_settings(), stub.list_journals()) == (INITIAL_SETTINGS, [])


def test_restore_undoes_a_journal_unless_read_only(stub):
    kill_run_and_watchdog(stub)
    calls = stub.read_setter_calls()
    read_only_result = stub.run("-c", RESTORE, RAMP_STUDY_READ_ONLY="1")
    assert (read_only_result.returncode, stub.read_setter_calls()) == (1, calls)
    assert "turn persistence mode on" in stub.check_output(RESTORE)
    assert (stub.read_settings(), stub.list_journals()) == (INITIAL_SETTINGS, [])


def test_restore_discards_a_journal_from_before_a_reboot(stub):
    kill_run_and_watchdog(stub)
    calls = stub.read_setter_calls()
    (journal,) = stub.list_journals()
    journal.write_text(json.dumps(json.loads(journal.read_text()) | {"boot_id": "an earlier boot"}))
    assert "reboot" in stub.check_output(RESTORE)
    assert (stub.read_setter_calls(), stub.list_journals()) == (calls, [])


def test_session_keeps_the_journal_of_a_lost_gpu_for_restore(stub):
    with start_session(stub) as run:
        stub.set(lost=1)
        (line,) = run.communicate()[1].splitlines()
    assert "fallen off the bus" in line
    assert (len(stub.list_journals()), stub.list_live_processes()) == (1, [])
    stub.set(lost=0)
    stub.check_output(RESTORE)
    assert (stub.read_settings(), stub.list_journals()) == (INITIAL_SETTINGS, [])
