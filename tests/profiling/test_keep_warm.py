from contextlib import contextmanager

import numpy as np
import pytest

from ramp_study.backends.cuda.in_process import BackgroundLoop
from ramp_study.profiling.keep_warm import keep_gpu_warm
from tests.profiling.simulated_caller import SimulatedCaller


def list_clocks_since_mhz(gpu, begin_ns):
    return [
        report.sm_mhz for t_ns, report in zip(gpu.chip.refreshes_ns, gpu.chip.reports, strict=True) if t_ns > begin_ns
    ]


@pytest.mark.parametrize("seed", range(8))
def test_keep_warm_holds_the_clock_at_far_less_than_the_steady_duty(seed):
    gpu = SimulatedCaller(no_boost=True, seed=seed)
    if seed % 2:
        gpu.run_kernel(0.5)
        gpu.synchronize()
    with keep_gpu_warm(gpu, 60) as handle:
        begin_ns = gpu.get_time_ns()
        gpu.sleep(20)
        assert min(list_clocks_since_mhz(gpu, begin_ns)) == 1980
        assert handle.status.duty < 0.22  # evenly spread load needs 40%


def test_keep_warm_launches_nothing_if_the_clock_stays_up():
    gpu = SimulatedCaller()
    gpu.sleep(0.2)
    with keep_gpu_warm(gpu, 60):
        for _ in range(5):
            gpu.run_kernel(0.3, "gemm")
            gpu.synchronize()
            gpu.sleep(2)
    assert gpu.total_pulse_s == 0


def test_keep_warm_stops_after_the_timeout_and_resumes_with_a_request():
    gpu = SimulatedCaller(no_boost=True)
    with keep_gpu_warm(gpu, 4) as handle:
        gpu.sleep(9)
        assert (handle.status.has_expired, gpu.read_nvml().sm_mhz) == (True, 345)
        with handle.request():
            pulse_s = gpu.total_pulse_s
            gpu.sleep(0.5)
            assert gpu.total_pulse_s == pulse_s
        gpu.sleep(3.5)
        assert (gpu.read_nvml().sm_mhz, handle.status.drops) == (1980, 0)


def test_keep_warm_timeout_restarts_on_work_outside_request():
    gpu = SimulatedCaller(no_boost=True)
    with keep_gpu_warm(gpu, 4) as handle:
        begin_ns = gpu.get_time_ns()
        for _ in range(12):
            gpu.run_kernel(0.01)
            gpu.synchronize()
            gpu.sleep(1.3)
        assert not handle.status.has_expired
    assert min(list_clocks_since_mhz(gpu, begin_ns)) == 1980


def test_keep_warm_adds_no_load_to_a_busy_gpu():
    gpu = SimulatedCaller(no_boost=True)
    with keep_gpu_warm(gpu, 60):
        pulse_s = []
        for _ in range(200):
            gpu.run_kernel(0.03)
            gpu.synchronize()
            gpu.sleep(0.011)
            pulse_s.append(gpu.total_pulse_s)
    assert np.ptp(pulse_s[50:]) == 0


def test_keep_warm_learns_a_long_hold_time_during_the_block():
    gpu = SimulatedCaller("geforce")
    with keep_gpu_warm(gpu, 200) as handle:
        gpu.sleep(45)
        begin_ns = gpu.get_time_ns()
        gpu.sleep(80)
        assert min(list_clocks_since_mhz(gpu, begin_ns)) > 1900
        assert handle.status.duty < 0.1


@pytest.fixture
def failing_gpu():
    """A simulated GPU with a real background thread, whose first step raises."""
    gpu = SimulatedCaller()

    def raise_gpu_lost():
        raise OSError("GPU is lost")

    @contextmanager
    def run_in_background(step):
        gpu.read_nvml = raise_gpu_lost
        with BackgroundLoop(step, initialize=lambda: None) as loop:
            loop._thread.join()
            yield loop.raise_pending_error

    gpu.run_in_background = run_in_background
    return gpu


def test_background_exception_is_raised_at_the_end_of_the_block(failing_gpu):
    with pytest.raises(OSError, match="GPU is lost"), keep_gpu_warm(failing_gpu, 60):
        pass


@pytest.mark.parametrize("use_handle", [lambda handle: handle.status, lambda handle: handle.request().__enter__()])
def test_background_exception_is_raised_once_by_status_or_request(failing_gpu, use_handle):
    with keep_gpu_warm(failing_gpu, 60) as handle:
        with pytest.raises(OSError, match="GPU is lost"):
            use_handle(handle)
        with handle.request():
            assert failing_gpu.are_pulses_cancelled


def test_background_exception_does_not_replace_the_blocks_own(failing_gpu):
    with pytest.raises(KeyError, match=r"had also failed.*GPU is lost"), keep_gpu_warm(failing_gpu, 60):
        raise KeyError
