"""Calls the kernel-launching code on the fakes and the stub NVML library. Its stdout is the transcript."""

import threading

import pytest

from tests.contract.fake_cuda import install_fakes, log_call
from tests.stub.driver import BUS_ID, UUID


def run_worker_scenario():
    from ramp_study.backends.cuda.launcher import CudaLauncher
    from ramp_study.backends.cuda.nvml import WorkerTarget

    print("# A worker opens its context")
    launcher = CudaLauncher(WorkerTarget(0, BUS_ID, UUID, 1980, 0))
    print("->", launcher.measure_timer_tick_ns())
    for workload in ("spin", "fma", "copy", "gemm"):
        print(f"# It prepares {workload}")
        print("->", launcher.prepare(workload), launcher.prepare(workload))
        print(f"# It queues two launches of {workload}, the second with sparse samples")
        launcher.launch(workload, 4_000_000, is_first=True)
        launcher.launch(workload, 3_000_000, is_first=False, sparse_samples=True)
        for _ in range(2):
            timer_ns, cycles, sm_index, launch_count = launcher.collect()
            print("->", len(timer_ns), timer_ns[-1], cycles[-1], sm_index, launch_count)
    print("# It destroys its context once")
    launcher.close_context()
    launcher.close_context()


def run_in_process_scenario():
    from ramp_study import RampStudyError
    from ramp_study.backends.cuda import driver
    from ramp_study.backends.cuda.in_process import InProcessCudaGpu

    print("# A process without a context adopts the primary one")
    ordinal, context = driver.attach_context(None)
    print("# A process with a context keeps it")
    print("->", driver.list_devices_in_use(), driver.attach_context(None) == (ordinal, context))
    print("# A driver error is named")
    with pytest.raises(RampStudyError, match="CUDA_ERROR_INVALID_DEVICE"):
        driver.call("cuDevicePrimaryCtxReset_v2", 7)
    print("# The in-process GPU starts")
    gpu = InProcessCudaGpu(ordinal, context)
    print("# It takes one cycle sample")
    print("->", *gpu.sample_cycles())
    print("# It flushes the L2 cache, and times three calls on stream 9")
    gpu.flush_l2()
    print("->", gpu.time_flushed_calls_s(lambda: log_call("user_function"), 3, 9))
    print("# It launches a keep-warm pulse from a background thread")
    has_launched = threading.Event()

    def launch_pulse():
        gpu.run_pulse(0.002)
        has_launched.set()
        return 3600.0

    with gpu.run_in_background(launch_pulse):
        assert has_launched.wait(60)
    gpu.synchronize()


if __name__ == "__main__":
    install_fakes()
    run_in_process_scenario()
    run_worker_scenario()
