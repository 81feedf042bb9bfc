"""Times three kernels with each tool, under the condition that this process was started in."""

import json
import os
import random
import sys
import time
from pathlib import Path

import cuda.bench as nvbench
import cupy
import numpy as np
import torch
from cuda.bench.results import BenchmarkResult
from triton.testing import do_bench

import ramp_study
from ramp_study.backends.hardware import open_in_process_gpu
from ramp_study.core.conditions import BOOST_VARIABLE

# Each tool starts on an idle GPU, as in a user's script; without the boost its clock has dropped by then.
_IDLE_S = 2.2 if BOOST_VARIABLE in os.environ else 0.3
_LEAD_IN_S, _SUSTAINED_S, _BURST_S = 1.0, 4.0, 0.015
_left, _right, _product = torch.randn(3, 8192, 8192, dtype=torch.half, device="cuda")
_source, _target = torch.randn(2, 1 << 28, device="cuda")
_small = torch.randn(1 << 22, device="cuda")
_flushed = torch.empty(3 * torch.cuda.get_device_properties(0).L2_cache_size // 4, dtype=torch.int, device="cuda")
# Made once: with new events at each call, a 13 µs kernel read 6% apart by its index in the queue.
_events = [[torch.cuda.Event(enable_timing=True) for _ in range(2)] for _ in range(2000)]
KERNELS = {
    "GEMM": lambda: torch.mm(_left, _right, out=_product),
    "copy": lambda: _target.copy_(_source),
    "small": _small.sin_,
}


def _time_calls_s(kernel, call_count):
    events = _events[:call_count]
    for begin, end in events:
        # A kernel's time depends on its launch index modulo 4; without this, two references differ by 3%.
        if random.getrandbits(1):
            torch.cuda._sleep(1)
        cupy.cuda.runtime.memsetAsync(_flushed.data_ptr(), 0, _flushed.nbytes, 0)
        begin.record()
        kernel()
        end.record()
    torch.cuda.synchronize()
    return [begin.elapsed_time(end) / 1000 for begin, end in events]


def _time_calls_for_s(kernel, duration_s, call_count):
    times_s, end_s = [], time.perf_counter() + duration_s
    while time.perf_counter() < end_s:
        times_s += _time_calls_s(kernel, call_count)
    return times_s


def _measure_reference(kernel):
    """Return burst and sustained times without ramp_study. A burst is 15 ms of calls after light load and one call."""
    burst_call_count = round(len(_time_calls_for_s(kernel, _LEAD_IN_S, 100)) * _BURST_S / _LEAD_IN_S)
    sustained_s, bursts_s = np.mean(_time_calls_for_s(kernel, _SUSTAINED_S, 10 * burst_call_count)), []
    for _ in range(4):
        torch.cuda._sleep(500_000_000)
        torch.cuda.synchronize()
        bursts_s += _time_calls_s(kernel, 1 + burst_call_count)[1:]
    return np.mean(bursts_s), sustained_s


def _measure(kernel):
    measurement = ramp_study.measure(kernel, flush_l2=True)
    print(repr(measurement), flush=True)  # its intervals, and how long the clock took to steady
    return measurement.burst.time_s, measurement.sustained.time_s


def _run_after_idle(tool, *arguments):
    time.sleep(_IDLE_S)
    begin_s = time.perf_counter()
    return [*tool(*arguments), time.perf_counter() - begin_s]


def _run_nvbench(results, path):
    durations_s = {}

    def benchmark(state):
        def launch(launch):
            with torch.cuda.stream(torch.cuda.ExternalStream(launch.get_stream().addressof())):
                KERNELS[name]()

        def run():
            state.exec(launch, batched=False)
            return ()

        name = state.get_string("kernel")
        (durations_s[name],) = _run_after_idle(run)

    nvbench.register(benchmark).add_string_axis("kernel", list(KERNELS))
    nvbench.run_all_benchmarks(["nvbench", "--json", path])
    for state in BenchmarkResult.from_json(path)["benchmark"]:
        name = state.point["kernel"]
        # It discards samples at a low clock, and may be left with none.
        mean = state.summaries.get("nv/cold/time/gpu/mean")
        results[name]["nvbench"] = [mean and mean.value, durations_s[name]]


def main(stem):
    results, output = {}, Path(f"{stem}.json")
    for kernel in KERNELS.values():
        _time_calls_s(kernel, 1)
    _time_calls_s(KERNELS["small"], len(_events))  # PyTorch makes an event at its first use
    # Each tool loads its own code before it is timed.
    do_bench(KERNELS["small"], warmup=1, rep=1)
    open_in_process_gpu(None)
    for name, kernel in KERNELS.items():
        results[name] = {
            "measure": _run_after_idle(_measure, kernel),
            "do_bench": _run_after_idle(lambda kernel: [do_bench(kernel) / 1000], kernel),
            "reference": _measure_reference(kernel),
        }
        output.write_text(json.dumps(results))
    _run_nvbench(results, f"{stem}-nvbench.json")
    output.write_text(json.dumps(results))


if __name__ == "__main__":
    main(sys.argv[1])
