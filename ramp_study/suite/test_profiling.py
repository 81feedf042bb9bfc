"""`measure`, `explain`, `keep_warm` and the fixtures on the real GPU, after the run has released it.

The reference is a kernel that takes a fixed number of cycles, so its time gives the true clock on any GPU. Each test
runs it in a subprocess, and changes no setting.
"""

import os
import subprocess
import sys
import time
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple
from xml.etree import ElementTree

import numpy as np
import pytest

import ramp_study
from ramp_study.backends.device_selection import SelectedGpu, start_worker_on_gpu
from ramp_study.backends.settings.journal import lock_gpu
from ramp_study.backends.worker_process import WorkerProcess
from ramp_study.core.conditions import BOOST_VARIABLE

KERNEL_SOURCE = """
extern "C" __global__ void wait_cycles(long long cycles) {
    const long long begin = clock64();
    for (int poll = 0; poll < (1 << 24) && clock64() - begin < cycles; ++poll) {}
}
"""
_KERNEL_CYCLES = 4_000_000  # 2 ms at 2 GHz
_GAP_S, _INJECTED_DELAY_S = 0.06, 0.01
_IDLE_S = 2.3  # longer than the hold time of an H100 without its boost
_TIMEOUT_S = 300  # a GeForce holds its clock for long, and each test waits for that

_FIXTURE_TESTS = """
import pytest
from ramp_study.suite.test_profiling import ReferenceKernel

@pytest.fixture
def gpu_clock_device():
    return {ordinal}

@pytest.fixture(scope="module")
def kernel():
    return ReferenceKernel({ordinal})

def test_warm(kernel, gpu_warm_clock, gpu_clock_trace, record_property):
    record_property("reference_mhz", kernel.measure_mhz())
    kernel.run_for(0.2)
    record_property("trace_s", gpu_clock_trace.t_s[-1])

def test_cold(kernel, gpu_cold_clock, record_property):
    record_property("reference_mhz", kernel.measure_mhz())
"""


class ReferenceKernel:
    """One thread on a stream of its own, through cupy alone."""

    def __init__(self, ordinal: int) -> None:
        import cupy

        self._cuda = cupy.cuda
        self._cuda.runtime.setDevice(ordinal)
        self._kernel = cupy.RawKernel(KERNEL_SOURCE, "wait_cycles")
        self.stream = self._cuda.Stream(non_blocking=True)
        self.measure_mhz()  # compiles it

    def launch(self) -> None:
        with self.stream:
            self._kernel((1,), (1,), (np.int64(_KERNEL_CYCLES),))

    def run_for(self, duration_s: float) -> None:
        end_s = time.perf_counter() + duration_s
        while time.perf_counter() < end_s:
            self.measure_mhz()

    def measure_mhz(self) -> float:
        """Return the SM clock from the time of one launch between CUDA events."""
        begin, end = self._cuda.Event(), self._cuda.Event()
        self.launch()  # hides the latency of the timed launch
        begin.record(self.stream)
        self.launch()
        end.record(self.stream)
        end.synchronize()
        return float(_KERNEL_CYCLES / (1e3 * self._cuda.get_elapsed_time(begin, end)))


class KeepWarmResult(NamedTuple):
    after_idle_mhz: float
    under_load_mhz: float
    duty: float


class ProfilingWorker:
    """The service of the process that calls the functions under test."""

    def run_measure(self, ordinal: int, flush_l2: bool) -> "tuple[ramp_study.Measurement, float]":
        """Return the measurement, and the reference clock just after it."""
        kernel = ReferenceKernel(ordinal)
        measurement = ramp_study.measure(kernel.launch, flush_l2=flush_l2, stream=kernel.stream, device=ordinal)
        return measurement, kernel.measure_mhz()

    def run_explain(self, ordinal: int) -> "ramp_study.Explanation":
        kernel, last_call_s = ReferenceKernel(ordinal), 0.0

        def launch_with_delay_after_gap() -> None:
            nonlocal last_call_s
            if (begin_s := time.perf_counter()) - last_call_s > 0.75 * _GAP_S:
                while time.perf_counter() < begin_s + _INJECTED_DELAY_S:
                    pass
            kernel.launch()
            last_call_s = time.perf_counter()

        return ramp_study.explain(launch_with_delay_after_gap, _GAP_S, repeats=2, device=ordinal)

    def run_keep_warm(self, ordinal: int) -> KeepWarmResult:
        kernel = ReferenceKernel(ordinal)
        with ramp_study.keep_warm("1min", device=ordinal) as handle:
            time.sleep(_IDLE_S)
            duty = handle.status.duty
            with handle.request():
                after_idle_mhz = kernel.measure_mhz()
                kernel.run_for(0.5)
                return KeepWarmResult(after_idle_mhz, kernel.measure_mhz(), duty)


@pytest.fixture(scope="module")
def gpu(pytestconfig: pytest.Config) -> Iterator[SelectedGpu]:
    from ramp_study.suite.session import SuiteSession  # the subprocesses import this module, and do not need it

    session: SuiteSession | None = pytestconfig.pluginmanager.get_plugin(SuiteSession.NAME)
    if not (session and pytestconfig.option.run_hardware):
        pytest.skip("needs --run-hardware")
    if pytestconfig.option.ramp_baseline:
        pytest.skip("not part of a comparison with --ramp-baseline")
    session.release_gpu()
    worker, selected_gpu, _ = start_worker_on_gpu(pytestconfig.option.ramp_device or None)
    worker.stop()
    with lock_gpu(selected_gpu.uuid):
        yield selected_gpu


def _start_worker(gpu: SelectedGpu, no_boost: bool = False) -> WorkerProcess[ProfilingWorker]:
    return WorkerProcess(ProfilingWorker, {**gpu.worker_variables, BOOST_VARIABLE: "1" if no_boost else None})


@pytest.mark.parametrize("flush_l2", [False, True], ids=["warm-l2", "flushed-l2"])
def test_measure_agrees_with_the_cycle_count(gpu: SelectedGpu, flush_l2: bool) -> None:
    with _start_worker(gpu) as worker:
        measurement, reference_mhz = worker.call(
            ProfilingWorker.run_measure, gpu.worker_ordinal, flush_l2, timeout_s=_TIMEOUT_S
        )
    for timing in (measurement.burst, measurement.sustained):
        assert timing.time_s * timing.sm_mhz * 1e6 == pytest.approx(_KERNEL_CYCLES, rel=0.1), measurement
        assert timing.low_s <= timing.time_s <= timing.high_s
    assert measurement.sustained.sm_mhz == pytest.approx(reference_mhz, rel=0.1), measurement


def test_explain_finds_an_injected_host_delay(gpu: SelectedGpu) -> None:
    with _start_worker(gpu) as worker:
        explanation = worker.call(ProfilingWorker.run_explain, gpu.worker_ordinal, timeout_s=_TIMEOUT_S)
    report = str(explanation)
    (scenario,) = (scenario for scenario in explanation.scenarios if scenario.kind == "single gap")
    assert explanation.warm.value_s * explanation.warm_mhz * 1e6 == pytest.approx(_KERNEL_CYCLES, rel=0.2), report
    assert scenario.cause == "host", report
    assert scenario.parts["host"].value_s == pytest.approx(_INJECTED_DELAY_S, rel=0.3), report
    (remedy,) = (remedy for remedy in explanation.remedies if remedy.name == "warm ahead")
    assert remedy.gain.value_s > 0.5 * _INJECTED_DELAY_S, report


def test_keep_warm_holds_the_clock_up(gpu: SelectedGpu) -> None:
    with _start_worker(gpu, no_boost=True) as worker:
        result = worker.call(ProfilingWorker.run_keep_warm, gpu.worker_ordinal, timeout_s=_TIMEOUT_S)
    assert result.after_idle_mhz > 0.85 * result.under_load_mhz, result
    assert result.duty < 0.75, result


def test_fixtures_set_and_record_the_clock(gpu: SelectedGpu, tmp_path: Path) -> None:
    (tmp_path / "test_user.py").write_text(_FIXTURE_TESTS.format(ordinal=gpu.worker_ordinal))
    (tmp_path / "pytest.ini").write_text("[pytest]\njunit_family = xunit1\n")
    variables = {name: value for name, value in os.environ.items() if not name.startswith("PYTEST_")}
    variables |= {"PYTHONPATH": os.pathsep.join(sys.path), "PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1", BOOST_VARIABLE: "1"}
    process = subprocess.run(
        [sys.executable, "-m", "pytest", "-p", "ramp_study.fixtures", "--junitxml=results.xml"],
        cwd=tmp_path,
        env=variables | gpu.worker_variables,
        capture_output=True,
        text=True,
        timeout=_TIMEOUT_S,
        check=False,
    )
    assert process.returncode == 0, process.stdout + process.stderr
    warm, cold = (
        {item.attrib["name"]: float(item.attrib["value"]) for item in case.iter("property")}
        for case in ElementTree.parse(tmp_path / "results.xml").iter("testcase")
    )
    assert warm, process.stdout
    assert warm["sm_mean_mhz"] == pytest.approx(warm["reference_mhz"], rel=0.1), warm
    assert warm["trace_s"] > 0.2, warm
    if cold:  # otherwise it was skipped, because this GPU's clock stays up
        assert cold["sm_min_mhz"] < min(1.15 * cold["reference_mhz"], warm["reference_mhz"]), (cold, warm)
