"""Whole runs on the stub's other GPU models and machine configurations."""

import psutil
import pytest

from tests.runner.stub_runs import ALLOW, get_error_line, wait_for_exit
from tests.stub.driver import wait_until


def test_t4_default_application_clocks_are_set_and_then_reset(make_stub):
    stub = make_stub("t4", min_memory_mhz=2500)  # a deeper idle is observed for much longer
    result = stub.measure(ALLOW, "--condition", "app-clocks=585")
    assert (result.returncode, "could not verify" in result.stderr) == (0, False), result.stderr
    assert stub.read_setter_calls() == ["SetApplicationsClocks 5001 585", "ResetApplicationsClocks"]
    gpu_result = stub.analyse()
    assert (gpu_result.find_value("clock.busy", "app-clocks=585"), gpu_result.conditions["app-clocks=585"].equals) == (
        585,
        None,
    )
    assert stub.has_auto_boost()
    stub.assert_restored()


def test_t4_ignored_reset_of_the_default_pair_exits_2(make_stub):
    stub = make_stub("t4", resets_ignored=1)
    line = get_error_line(stub.measure(ALLOW, "--condition", "app-clocks=585"))
    assert ("585 MHz under load, against 1590 MHz" in line, len(stub.list_journals())) == (True, 1), line


def test_t4_pinned_at_the_default_pair_by_an_administrator_is_not_reset(make_stub):
    stub = make_stub("t4", auto_boost=0)
    assert "as if someone has pinned it" in get_error_line(stub.measure(ALLOW, "--condition", "app-clocks=900"))
    assert stub.read_setter_calls() == []


def test_gb10_is_locked_and_measured_without_a_memory_clock(make_stub):
    stub = make_stub("gb10")
    result = stub.measure(ALLOW, "--condition", "locked-clocks=2100")
    assert (result.returncode, "None" in result.stdout) == (0, False), result.stderr
    assert stub.read_setter_calls() == ["SetGpuLockedClocks 2100 2100", "ResetGpuLockedClocks"]
    gpu_result = stub.analyse()
    assert gpu_result.find_value("clock.idle", "locked-clocks=2100") == 2100
    assert gpu_result.find_metric("clock.busy", "locked-clocks=2100", domain="memory") is None
    stub.assert_restored()


@pytest.mark.parametrize(
    ("values", "reason"),
    [({"idle_sm_mhz": 300, "boost_sm_mhz": 2200}, "someone has locked"), ({"setters_ignored": 1}, "without effect")],
    ids=["capped by an administrator", "lock ignored"],
)
def test_gb10_lock_is_refused_when_it_would_be_wrong(make_stub, values, reason):
    stub = make_stub("gb10", **values)
    assert reason in get_error_line(stub.measure(ALLOW, "--condition", "locked-clocks"))
    stub.assert_restored()


def test_enforced_power_limit_neither_blocks_persistence_off_nor_counts_as_the_administrators(make_stub):
    stub = make_stub(out_of_band_limit_mw=450_000)
    stub.set_context_cycles(1)
    result = stub.measure(ALLOW, "--condition", "persistence-off")
    assert result.returncode == 0, result.stderr
    gpu_result = stub.analyse()
    gpu_info = gpu_result.load_run().manifest.gpu_info
    assert (gpu_info.power_limit_w, gpu_info.enforced_power_limit_w) == (700, 450)
    # The stub has no device file, so other clients of the driver cannot be ruled out.
    assert "unverified" in gpu_result.find_metric("process.start", "persistence-off").note
    assert any("may be those of a loaded driver" in note for note in gpu_result.notes)


def test_confidential_computing_gpu_without_persistence_always_has_a_driver_client(make_stub):
    stub = make_stub(confidential_computing=1, persistence=0)
    stub.set_context_cycles(1)
    with stub.start_paused(1, "--condition", "default") as run:
        workers = [stub.find_process("sampler"), stub.find_process("worker")]
        coordinator = psutil.Process(run.pid)
        coordinator.suspend()
        for worker in workers:
            worker.kill()
        wait_until(lambda: stub.list_live_processes() == [coordinator])
        assert stub.has_clients()
        coordinator.resume()
        stub.resume_trial()
        assert wait_for_exit(run)[0] == 0
    gpu_result = stub.analyse()
    assert not any(trial.info.schedule.releases_driver for trial in gpu_result.load_run().trials)
    assert gpu_result.find_metric("process.start", "default").note is None
    assert any("confidential-computing mode" in note for note in gpu_result.notes)


def test_doctor_reports_numa_memory_and_an_old_driver_as_unsupported(make_stub):
    result = make_stub(numa_node=2, driver="570.172.08").run_cli("doctor")
    assert (result.returncode, "-pm 0" in result.stdout) == (0, False)
    assert "persistence-off: unsupported: " in result.stdout
    assert "no-boost: unsupported: no-boost needs driver 580.105.08" in result.stdout
