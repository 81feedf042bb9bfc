"""A user's function as a workload, on a fake CUDA whose kernels take real time.

A busy machine can only lengthen an interval, so the tests assert lower bounds on times.
"""

import json

import pytest

from tests.stub.driver import UUID, Stub
from tests.stub.timed_cuda import SM_MHZ

_SOURCE = """
import os, time, traceback
from pathlib import Path
from tests.stub import timed_cuda

with Path(__file__).with_name("imports").open("a") as log:
    print(os.environ.get("CUDA_VISIBLE_DEVICES"), time.perf_counter_ns(), file=log)

def own_stream():
    timed_cuda.launch_kernel(2_000_000, stream=7)

def blocking():
    own_stream()
    timed_cuda.synchronize()

def short():
    timed_cuda.launch_kernel(10_000)

def long():
    timed_cuda.launch_kernel(80_000_000)

def no_kernel():
    time.sleep(0.001)

def raising():
    return {}["weights"]

def faulting():
    timed_cuda.state.has_fault = True

def own_context():
    timed_cuda.state.context = 0xBAD

def crashing():
    os._exit(11)

def hanging_in_trial():
    own_stream()
    if any(frame.name == "_run_step" for frame in traceback.extract_stack()):
        time.sleep(3600)
"""


@pytest.fixture
def run_scenario(tmp_path):
    (tmp_path / "model.py").write_text(_SOURCE)

    def run(scenario, *names, **variables):
        targets = [f"{tmp_path / 'model.py'}:{name}" for name in names]
        stub = Stub(tmp_path)
        result = stub.run(
            "-m", "tests.backends.function_scenario", scenario, *targets, NVML_STUB_WITH_TIMED_CUDA="1", **variables
        )
        assert result.returncode == 0, result.stderr
        return json.loads(result.stdout.replace(f"{tmp_path}/", ""))

    return run


def read_imports(directory):
    return [line.split() for line in (directory / "imports").read_text().splitlines()]


def test_function_timestamps_follow_its_work_on_any_stream_and_at_any_duration(run_scenario, tmp_path):
    own_stream, blocking, short, long = bursts = run_scenario("run_burst", "own_stream", "blocking", "short", "long")
    for burst in bursts:
        assert (burst["mhz"], burst["chain_count"]) == (pytest.approx(SM_MHZ, rel=0.001), 1)
        assert burst["interference"] is None
    for burst in (own_stream, blocking):
        assert len(burst["intervals_ns"]) == burst["call_count"] <= 100
        assert min(burst["intervals_ns"]) > 1_990_000
    assert short["call_count"] > 2 * len(short["intervals_ns"])
    assert sum(short["intervals_ns"]) > 10_000 * short["call_count"]
    assert len(long["intervals_ns"]) == long["call_count"] <= 3
    assert min(long["intervals_ns"]) > 79_000_000
    assert [visible_devices for visible_devices, _ in read_imports(tmp_path)] == [UUID]


def test_function_with_long_calls_settles_on_the_true_clock_and_runs_as_traffic(run_scenario):
    (outcome,) = run_scenario("run_patterns", "long")  # the stub's NVML stays at 345 MHz
    assert (outcome["outcome"], outcome["level_mhz"]) == ("reached", pytest.approx(SM_MHZ, abs=1))
    assert 1 <= outcome["traffic_call_count"] <= 3


def test_function_is_never_imported_during_a_timed_process_start(run_scenario, tmp_path):
    (outcome,) = run_scenario("run_process_start", "own_stream")
    _, (_, second_import_ns) = read_imports(tmp_path)
    assert int(second_import_ns) > outcome["process_started_ns"]


def test_function_failures_name_the_function_and_are_not_retryable(run_scenario):
    expected_messages = {
        "raising": "InputError: model.py:raising raised KeyError at model.py:26: 'weights'",
        "missing": "InputError: model.py has no function missing",
        "no_kernel": "InputError: model.py:no_kernel ran nothing on the GPU",
        "faulting": "GpuError: model.py:faulting failed on the GPU: cuCtxSynchronize failed with CUDA_ERROR_ILLEGAL",
        "own_context": "InputError: model.py:own_context made a CUDA context of its own current",
        "crashing": "InputError: model.py:crashing crashed while being imported and warmed up",
        "hanging_in_trial": "InputError: model.py:hanging_in_trial did not return while running in a trial",
    }
    *messages, later_burst = run_scenario("run_with_short_timeouts", *expected_messages, "own_stream")
    assert later_burst["call_count"] >= 1
    for message, expected in zip(messages, expected_messages.values(), strict=True):
        assert message.startswith(expected)


def test_function_is_accepted_if_nvml_never_reports_utilisation(run_scenario):
    (burst,) = run_scenario("run_burst", "own_stream", NVML_STUB_FROZEN_UTILISATION="1")
    assert burst["call_count"] >= 1
