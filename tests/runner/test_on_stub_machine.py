"""Runs on the stub with other GPUs, other processes, and an NVML that lacks fields."""

import shlex
import sys

import pytest

from tests.runner.stub_runs import ADMIN_CLOCKS, ALLOW, get_error_line, wait_for_exit
from tests.stub.driver import BUS_ID, HOST_NAME, MIG_UUIDS, NEIGHBOUR_BUS_ID, UUID, wait_until

DEFAULT = ("--condition", "default")
TWO_GPUS = {"cuda_bus_ids": f"{NEIGHBOUR_BUS_ID} {BUS_ID}"}  # NVML's first GPU is CUDA's second


@pytest.mark.parametrize(
    ("symptom", "evidence"),
    [("compute_processes", "NVML listed 3 other"), ("preempted_ms", "descheduled")],
    ids=["listed", "in another container"],
)
def test_run_excludes_and_repeats_a_trial_that_another_process_disturbed(make_stub, symptom, evidence):
    stub = make_stub()
    with stub.start_paused(1, "--condition", "no-boost") as run:
        stub.set(**{symptom: 3}, paused_trial=2)
        wait_until(lambda: "was excluded" in run.stderr.readline() or run.poll() is not None)
        stub.set(**{symptom: 0})
        stub.resume_trial()
        assert wait_for_exit(run)[0] == 0
    gpu_result = stub.analyse()
    *disturbed, valid = gpu_result.load_run().trials
    assert all(evidence in trial.info.interference for trial in disturbed)
    assert (valid.exclusion_reason, valid.info.trial_id) == (None, disturbed[0].info.trial_id)
    assert gpu_result.find_value("clock.idle", "no-boost") == 345  # a listed process holds it at 1980
    assert any("another process used the GPU" in note for note in gpu_result.notes)


def test_run_stores_neither_uuid_nor_host_name_and_notes_missing_nvml_fields(make_stub):
    stub = make_stub("mig", old_names=1, temperature_delay_ms=3, **TWO_GPUS)
    result = stub.measure(*DEFAULT, "--device", UUID, CUDA_VISIBLE_DEVICES=f"GPU-0dd0,{UUID}")
    assert result.returncode == 0, result.stderr
    written = b"".join(path.read_bytes() for path in stub.output_directory.rglob("*") if path.is_file()).lower()
    assert (stub.output_directory / "report.html").exists()
    for secret in (HOST_NAME, UUID[4:17], UUID[-12:], str(stub.output_directory.parent)):
        assert secret.lower().encode() not in written

    gpu_result = stub.analyse()
    intervals_s, notes = gpu_result.load_run().manifest.sensors.poll_intervals_s, " ".join(gpu_result.notes)
    assert (gpu_result.load_run().manifest.gpu_info.index, gpu_result.find_value("clock.busy", "default")) == (1, 1980)
    assert ("reasons" in intervals_s, "utilisation_pct" in intervals_s) == (True, False)
    assert intervals_s["temperature_c"] >= 0.03
    for fact in (
        "does not report utilisation_pct",
        "Reading temperature_c takes",
        "does not list the worker",
        "MIG mode",
    ):
        assert fact in notes


@pytest.mark.parametrize("selector", ["1", "3b:00.0"])
def test_device_option_accepts_a_cuda_index_or_a_bus_id(make_stub, selector):
    # Only the right GPU has settings to read, so only it can be refused for this reason.
    result = make_stub(**TWO_GPUS).measure("--device", selector, "--condition", "app-clocks=1411")
    assert "the nearest is app-clocks=1410" in get_error_line(result)


def test_device_option_error_lists_the_visible_gpus(make_stub):
    stub = make_stub(**TWO_GPUS)
    assert f"0 ({NEIGHBOUR_BUS_ID}), 1 ({BUS_ID})" in get_error_line(stub.measure("--device", "2"))
    stub.assert_restored()


def test_resume_needs_the_same_gpu_driver_and_permission(make_stub):
    stub = make_stub()
    stub.set_context_cycles(1)
    with stub.start_paused(4, ALLOW, "--condition", "app-clocks=1410") as run:
        run.terminate()
        wait_for_exit(run)
    metrics = stub.analyse().metrics
    stub.set(driver="595.45.04")
    assert "its driver was 580.178.04, and is now 595.45.04" in get_error_line(stub.measure("--resume", ALLOW))
    stub.set(driver="580.178.04", uuid=UUID.replace("5eed", "beef"))
    assert "its GPU was" in get_error_line(stub.measure("--resume", ALLOW))
    stub.set(uuid=UUID, setter_error=4)
    assert "run as root" in get_error_line(stub.measure("--resume", ALLOW))
    gpu_result = stub.analyse()
    assert metrics
    assert (gpu_result.metrics, gpu_result.load_run().manifest.missing_cases) == (
        metrics,
        ["app-clocks=1410/context-cycle"],
    )
    stub.assert_restored()


def test_doctor_prints_admin_commands_and_changes_nothing(make_stub):
    stub = make_stub("no-permission", compute_processes=1, power_limit_mw=500_000, **ADMIN_CLOCKS)
    result = stub.run_cli("doctor")
    assert (result.returncode, stub.read_setter_calls()) == (0, []), result.stderr
    for option in ("-pm 0", "-pm 1", "-ac 1593,1980", "-ac 1593,1200", "-lgc 1980,1980", "-rgc"):
        assert f"nvidia-smi -i {BUS_ID} {option}" in result.stdout
    for fact in ("persistence-on: already in force", "1 other process(es)", "-pl 500", "This machine is ready"):
        assert fact in result.stdout
    stub.assert_restored()


def test_doctor_prints_a_sudo_command_that_needs_neither_path_nor_cuda_visible_devices(make_stub):
    stub = make_stub("no-permission", **TWO_GPUS)
    (line,) = (line for line in stub.run_cli("doctor", "--device", "1").stdout.splitlines() if "sudo" in line)
    sudo, interpreter, *arguments = shlex.split(line.partition(":  ")[2])
    assert (sudo, interpreter) == ("sudo", sys.executable)
    result = stub.run(*arguments, "--condition", "app-clocks=1411", PATH="/usr/bin:/bin")
    assert "the nearest is app-clocks=1410" in get_error_line(result)


def test_run_with_several_visible_gpus_refuses_changes_without_device(make_stub):
    stub = make_stub(cuda_bus_ids=f"{BUS_ID} {NEIGHBOUR_BUS_ID}")
    line = get_error_line(stub.measure(ALLOW))
    assert "needs --device" in line
    assert f"0 ({BUS_ID}), 1 ({NEIGHBOUR_BUS_ID})" in line
    assert (stub.read_setter_calls(), stub.read_started_trials(), stub.output_directory.exists()) == ([], [], False)
    assert stub.measure(*DEFAULT).returncode == 0


def test_run_with_mig_id_gives_every_worker_that_instance(make_stub):
    stub = make_stub("mig", **TWO_GPUS)
    with stub.start_paused(1, "--condition", "no-boost", "--device", MIG_UUIDS[1][:8]) as run:
        assert stub.find_process("worker").environ()["CUDA_VISIBLE_DEVICES"] == MIG_UUIDS[1]
        stub.resume_trial()
        assert wait_for_exit(run)[0] == 0
    assert stub.read_run().manifest.gpu_info.index == 1


def test_doctor_names_what_replaces_application_clocks_and_warns_of_pins_without_persistence(make_stub):
    advice = make_stub("h100-590", persistence=0).run_cli("doctor").stdout
    assert (" -ac " in advice, "use locked-clocks" in advice, "persistence turned on" in advice) == (False, True, True)
