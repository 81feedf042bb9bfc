import numpy as np
import pytest

from ramp_study import RampStudyError
from ramp_study.analysis.trace import find_steady_index
from ramp_study.profiling.clock_control import ClockController, get_time_s
from ramp_study.profiling.measure import measure_on_gpu
from tests.profiling.simulated_caller import SimulatedCaller


@pytest.mark.parametrize("no_boost", [False, True])
def test_measure_gives_heavy_work_a_slower_sustained_time(no_boost):
    gpu = SimulatedCaller(no_boost=no_boost)
    measurement = measure_on_gpu(gpu, lambda: gpu.run_kernel(0.0012, "gemm"), None)
    assert measurement.burst.sm_mhz == pytest.approx(1545, rel=0.01)
    assert measurement.burst.time_s == pytest.approx(0.0012 * 1980 / 1545, rel=0.01)
    assert measurement.sustained.sm_mhz == pytest.approx(1365, rel=0.01)
    assert measurement.sustained.time_s == pytest.approx(0.0012 * 1980 / 1365, rel=0.01)
    assert 0.05 < measurement.warm_up_s < 0.5


def test_warm_up_does_not_wait_for_an_earlier_overshoot(monkeypatch):
    gpu = SimulatedCaller()
    clock, collect = ClockController(gpu), gpu.collect
    clock.warm_up()
    with monkeypatch.context() as patch:
        patch.setattr(gpu, "collect", lambda: (batch := collect())._replace(cycles=batch.cycles * 2025 // 1980))
        clock.warm_up()
    assert clock.full_mhz == pytest.approx(2025, abs=3)
    begin_s = get_time_s(gpu)
    clock.warm_up()
    assert get_time_s(gpu) - begin_s < 0.1


def test_warm_up_recovers_the_full_clock_after_a_temporary_cap():
    gpu = SimulatedCaller()
    clock = ClockController(gpu)
    for cap_mhz in (1400, None):
        gpu.chip.locked_mhz = cap_mhz
        clock.warm_up()
    assert clock.full_mhz == pytest.approx(1980, abs=3)


@pytest.mark.parametrize(("profile", "no_boost"), [("h100", False), ("h100", True), ("geforce", False)])
@pytest.mark.parametrize("host_s", [0.004, 0.009])
def test_measure_sustains_light_work_at_its_settled_clock(profile, no_boost, host_s):
    gpu = SimulatedCaller(profile, no_boost)

    def request():
        gpu.run_kernel(0.001)
        gpu.synchronize()
        gpu.run_on_host(host_s)

    def measure_mean_s(call_count):
        begin_ns = gpu.get_time_ns()
        for _ in range(call_count):
            request()
        return (gpu.get_time_ns() - begin_ns) / 1e9 / call_count

    measurement = measure_on_gpu(gpu, request, None)
    measure_mean_s(3000)
    assert measurement.sustained.time_s == pytest.approx(measure_mean_s(1000), rel=0.02)
    assert (measurement.warm_up_s == 0) == (measurement.sustained.sm_mhz > 0.99 * measurement.burst.sm_mhz)


def test_measure_starts_the_burst_of_a_long_call_before_throttling():
    gpu = SimulatedCaller()
    measurement = measure_on_gpu(gpu, lambda: gpu.run_kernel(0.025, "gemm"), None)
    assert measurement.burst.time_s == pytest.approx(0.025 * 1980 / 1545, rel=0.01)


def test_measure_waits_for_a_gradual_ramp():
    gpu = SimulatedCaller("geforce")
    measurement = measure_on_gpu(gpu, lambda: gpu.run_kernel(0.002), None)
    assert measurement.burst.time_s == pytest.approx(0.002, rel=0.015)
    assert "1950 MHz" in str(measurement)


def test_measure_gives_intervals_for_a_call_longer_than_every_window():
    gpu = SimulatedCaller()
    measurement = measure_on_gpu(gpu, lambda: gpu.run_kernel(1.5), None)
    assert measurement.sustained.calls == 4
    assert measurement.sustained.low_s <= measurement.sustained.time_s == pytest.approx(1.5, rel=0.001)


@pytest.mark.parametrize(("stream", "expected_s"), [(None, 0.001), (0, 0.0015)])
def test_measure_flushes_the_cache_only_on_request(stream, expected_s):
    gpu = SimulatedCaller()
    measurement = measure_on_gpu(gpu, lambda: gpu.run_kernel(0.001, cold_cache_s=0.0005), stream)
    assert measurement.sustained.time_s == pytest.approx(expected_s, rel=0.01)


def test_measure_interval_with_flush_includes_the_event_resolution():
    gpu = SimulatedCaller()
    measurement = measure_on_gpu(gpu, lambda: gpu.run_kernel(16e-6), 0)
    for timing in (measurement.burst, measurement.sustained):
        assert timing.high_s - timing.low_s == pytest.approx(1e-6, rel=0.1)


def test_measure_with_flush_rejects_the_wrong_stream():
    gpu = SimulatedCaller()
    with pytest.raises(RampStudyError, match="own stream"):
        measure_on_gpu(gpu, lambda: gpu.run_kernel(20e-6), 7)


def test_find_steady_index_waits_for_a_slow_fall_but_not_for_recurring_dips():
    t_s = np.arange(1, 200) * 0.05
    falling_mhz = 1400 + 300 * np.exp(-t_s)
    assert falling_mhz[find_steady_index(t_s, falling_mhz)] < 1415
    assert find_steady_index(t_s, np.where(t_s % 1 > 0.85, 1050, 1370)) == 0
    assert find_steady_index(t_s, 1900 - 50 * t_s) is None
