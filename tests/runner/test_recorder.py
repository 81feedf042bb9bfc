"""`record` against the stub NVML library."""

import json
import os
import signal
import socket
import subprocess
import sys

import pytest

from ramp_study.results.loader import load_log
from tests.stub.driver import BUS_ID, UUID, Stub, wait_until

RECORD = ("-m", "ramp_study", "record")
# The same command with short chunks, so that a test need not wait for several.
RECORD_SHORT_CHUNKS = (
    "-c",
    "from ramp_study.runner import recorder; recorder._CHUNK_S = 0.1; from ramp_study.cli.app import main; main()",
    "record",
)


@pytest.fixture
def stub(tmp_path):
    stub = Stub(tmp_path / "stub")
    stub.environment.pop("CUDA_VISIBLE_DEVICES", None)
    return stub


@pytest.fixture
def output_directory(tmp_path):
    return tmp_path / "out"


def make_python_command(code):
    return "--", sys.executable, "-u", "-c", code


def wait_for_chunks(output_directory, chunk_count):
    count = len(list(output_directory.glob("samples/*.parquet")))
    wait_until(lambda: len(list(output_directory.glob("samples/*.parquet"))) >= count + chunk_count)


def test_record_passes_streams_and_exit_code_and_stores_no_private_data(stub, output_directory):
    code = "import sys; print(input().upper()); print('secret-argument', file=sys.stderr); sys.exit(7)"
    with stub.start(
        *RECORD, "--out", output_directory, "--label", "nightly", "--device", BUS_ID, *make_python_command(code)
    ) as process:
        stdout, stderr = process.communicate("hello\n")
    assert (process.returncode, stdout) == (7, "HELLO\n")
    assert stderr.startswith("secret-argument\n")
    assert "345 MHz throughout" in stderr
    assert "\x1b" not in stderr
    stored = b"".join(path.read_bytes() for path in output_directory.rglob("*") if path.is_file())
    for private in ("secret-argument", UUID, f'"{socket.gethostname()}"', sys.executable):
        assert private.encode() not in stored
    (result,) = load_log(output_directory)
    assert (result.name, result.driver, result.label) == ("NVIDIA H100 80GB HBM3", "580.178.04", "nightly")
    assert (result.settings.persistence, result.settings.power_limit_w) == (True, 700)
    assert not stub.read_setter_calls()


def test_record_without_a_command_runs_until_interrupted(stub, output_directory):
    stub.set(utilisation_percent=100, event_reasons=4)
    with stub.start(*RECORD_SHORT_CHUNKS, "--out", output_directory) as process:
        wait_for_chunks(output_directory, 3)
        stub.set(compute_processes=1, event_reasons=0)
        wait_for_chunks(output_directory, 3)
        process.terminate()
        stdout, _ = process.communicate()
    assert process.returncode == 0
    assert "busy 100% of the time" in stdout
    (gpu,) = load_log(output_directory)
    assert 0 < gpu.find_metric("load.below_full").value < 100
    assert gpu.find_metric("load.throttled").note == "the power cap"


def test_record_forwards_signals_to_the_command(stub, output_directory):
    code = (
        "import signal, time; signal.signal(signal.SIGUSR1, lambda *_: print('checkpoint')); "
        "print('ready'); time.sleep(100)"
    )
    with stub.start(*RECORD, "--out", output_directory, *make_python_command(code)) as process:
        assert process.stdout.readline() == "ready\n"
        process.send_signal(signal.SIGUSR1)
        assert process.stdout.readline() == "checkpoint\n"
        process.terminate()
        process.communicate()
    assert process.returncode == 128 + signal.SIGTERM
    assert not load_log(output_directory)[0].notes


def test_record_keeps_its_chunks_when_killed(stub, output_directory):
    with stub.start(*RECORD_SHORT_CHUNKS, "--out", output_directory) as process:
        wait_for_chunks(output_directory, 2)
        process.kill()
        process.wait()
    (result,) = load_log(output_directory)
    assert "killed" in result.notes[0]
    assert set(result.log.readings.values["sm_mhz"]) == {345}


def test_record_lets_the_command_continue_on_a_lost_gpu(stub, output_directory):
    with stub.start(
        *RECORD_SHORT_CHUNKS, "--out", output_directory, *make_python_command("input(); raise SystemExit(5)")
    ) as process:
        wait_for_chunks(output_directory, 1)
        stub.set(lost=1)
        assert "the command continues" in process.stderr.readline()
        process.communicate("\n")
    assert process.returncode == 5


def test_record_waits_for_a_command_that_outlives_the_recording(stub, output_directory):
    with stub.start(
        *RECORD, "--out", output_directory, "--for", "50ms", *make_python_command("print(input())")
    ) as process:
        manifest = output_directory / "recording.json"
        wait_until(lambda: manifest.exists() and json.loads(manifest.read_text())["finished"])
        assert process.communicate("late\n")[0] == "late\n"


@pytest.mark.parametrize(
    ("arguments", "variables", "cause"),
    [
        (["--", "no-such-program"], {}, "no such program"),
        (["--device", "1", *make_python_command("print('ran')")], {}, "names none"),
        (make_python_command("print('ran')"), {"CUDA_VISIBLE_DEVICES": "3"}, "CUDA_VISIBLE_DEVICES"),
    ],
)
def test_record_with_invalid_arguments_starts_and_stores_nothing(stub, output_directory, arguments, variables, cause):
    result = stub.run(*RECORD, "--out", output_directory, *arguments, **variables)
    assert (result.returncode, result.stdout, output_directory.exists()) == (2, "", False)
    assert cause in result.stderr
    assert result.stderr.count("\n") == 1


@pytest.mark.parametrize("has_command", [True, False])
def test_live_view_does_not_overwrite_the_output_of_a_command(stub, output_directory, has_command):
    controller_fd, terminal_fd = os.openpty()
    arguments = [
        sys.executable,
        *RECORD,
        "--out",
        output_directory,
        *(make_python_command("input()") if has_command else ["--for", "0.1s"]),
    ]
    environment = stub.environment | {"TERM": "xterm"}
    with subprocess.Popen(
        arguments, env=environment, stdin=subprocess.PIPE, stdout=subprocess.PIPE, stderr=terminal_fd
    ) as process:
        os.close(terminal_fd)
        output = b""
        while b"throttled" not in output:
            output += os.read(controller_fd, 1024)
        process.communicate(b"\n")
    os.close(controller_fd)
    assert (b"\x1b]2;" if has_command else b"\r") + b"345 MHz, 0% busy, 74 W, not throttled" in output
