"""The fixtures in a user's own pytest session."""

import json
import sys
from pathlib import Path
from types import SimpleNamespace

import pytest

from ramp_study.backends.cuda import driver
from ramp_study.core.errors import GpuError, GpuUnavailableError

_INJECTING_CONFTEST = f"""
import sys
import pytest

sys.path.insert(0, {str(Path(__file__).parents[2])!r})
from tests.profiling.simulated_caller import SimulatedCaller

@pytest.fixture
def _ramp_gpu():
    return SimulatedCaller()
"""
_USER_TESTS = """
import time
import pytest

def test_warm(gpu_warm_clock, gpu_steady_clock, benchmark):
    benchmark.pedantic(lambda: time.sleep(0.001), rounds=5)

def test_cold(gpu_cold_clock, gpu_clock_trace):
    time.sleep(0.6)
    assert (gpu_clock_trace.sm_mhz[0], gpu_clock_trace.sm_mhz[-1]) == (345, 1980)
    assert gpu_clock_trace.t_s[-1] > 0.6

@pytest.mark.parametrize("gpu_clock_simulate", ["geforce"])
def test_own_profile(gpu_cold_clock, gpu_clock_trace):
    assert gpu_clock_trace.figures()["sm_min_mhz"] < 250
"""
_NO_DEVICE, _UNKNOWN_ERROR = 100, 999


@pytest.fixture
def run_pytest(pytester, monkeypatch):
    monkeypatch.delenv("PYTEST_XDIST_WORKER", raising=False)  # pytest-benchmark would disable itself
    monkeypatch.delenv("CUDA_DISABLE_PERF_BOOST", raising=False)

    def run(source, *options):
        pytester.makepyfile(source)
        return pytester.runpytest_subprocess("-p", "ramp_study.fixtures", "-rsfE", *options)

    return run


def test_fixtures_run_on_the_simulator_and_mark_their_records(run_pytest, pytester, monkeypatch):
    monkeypatch.setenv("CUDA_DISABLE_PERF_BOOST", "1")
    result = run_pytest(_USER_TESTS, "--gpu-simulate=h100", "--benchmark-json=out.json", "--junitxml=out.xml")
    result.assert_outcomes(passed=3)
    result.stdout.fnmatch_lines(["*SIMULATED GPU (h100)*"])
    (benchmark,) = json.loads((pytester.path / "out.json").read_text())["benchmarks"]
    assert benchmark["extra_info"]["sm_mean_mhz"] == pytest.approx(1980, abs=10)
    assert benchmark["extra_info"]["sm_clock_source"] == "SIMULATED"
    assert (pytester.path / "out.xml").read_text().count('name="sm_clock_source" value="SIMULATED"') == 3


def test_steady_clock_fails_on_throttling_and_cold_clock_skips_under_boost(run_pytest, pytester):
    pytester.makeconftest(_INJECTING_CONFTEST)
    result = run_pytest("""
        def test_throttled(_ramp_gpu, gpu_warm_clock, gpu_steady_clock):
            _ramp_gpu.run_kernel(0.02, "gemm")

        def test_boosted(gpu_cold_clock):
            pass
    """)
    result.assert_outcomes(failed=1, skipped=1)
    result.stdout.fnmatch_lines(["SIMULATED: the SM clock moved between 1??? and 19?? MHz*", "*SIMULATED:*stays up*"])


def test_fixtures_skip_without_a_driver_and_fail_on_a_broken_one(run_pytest):
    result = run_pytest(f"""
        import ctypes
        from unittest.mock import Mock
        import pytest
        from ramp_study.backends.cuda import driver

        @pytest.fixture(autouse=True)
        def load_library(request, monkeypatch):
            monkeypatch.setattr(ctypes, "CDLL", request.param)

        @pytest.mark.parametrize("load_library", [Mock(side_effect=OSError)], indirect=True)
        def test_absent(gpu_warm_clock):
            pass

        class BrokenDriver:
            def __getattr__(self, name):
                return lambda *_: 3 if name == "cuCtxGetCurrent" else {_UNKNOWN_ERROR}

        @pytest.mark.parametrize("load_library", [lambda name: BrokenDriver()], indirect=True)
        def test_broken(gpu_warm_clock):
            pass
    """)
    result.assert_outcomes(skipped=1, errors=1)
    result.stdout.fnmatch_lines(["cuInit failed*999*", "SKIPPED*no CUDA driver*--gpu-simulate h100*"])


@pytest.mark.skipif(sys.platform != "linux", reason="reads sysfs")
@pytest.mark.parametrize(
    ("vendor_id", "visible_devices", "expected_type"),
    [("0x8086", None, GpuUnavailableError), ("0x10de", "", GpuUnavailableError), ("0x10de", None, GpuError)],
)
def test_no_device_error_is_a_fault_if_a_gpu_is_on_the_bus(
    tmp_path, monkeypatch, vendor_id, visible_devices, expected_type
):
    (device_directory := tmp_path / "0000:3b:00.0").mkdir()
    (device_directory / "vendor").write_text(vendor_id)
    (device_directory / "class").write_text("0x030200")
    monkeypatch.setattr(driver, "_PCI_DIRECTORY", tmp_path)
    environment = {} if visible_devices is None else {"CUDA_VISIBLE_DEVICES": visible_devices}
    monkeypatch.setattr(driver, "os", SimpleNamespace(environ=environment))
    assert driver.get_error_type(_NO_DEVICE) is expected_type
