"""pytest -p ramp_study.fixtures docs/examples/test_benchmark.py"""

import cupy


def add_and_wait(values):
    values += 1
    cupy.cuda.Device().synchronize()


def test_at_a_steady_clock(benchmark, gpu_warm_clock, gpu_steady_clock):
    benchmark(add_and_wait, cupy.zeros(100_000_000, dtype=cupy.float32))


def test_from_idle(gpu_cold_clock, gpu_clock_trace):
    values = cupy.zeros(100_000_000, dtype=cupy.float32)
    for _ in range(3000):
        add_and_wait(values)
    assert gpu_clock_trace.sm_mhz[0] < gpu_clock_trace.sm_mhz[-1]
