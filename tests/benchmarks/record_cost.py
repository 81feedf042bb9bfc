"""How much `ramp-study record` slows a PyTorch job on this machine's first GPU. Takes about 100 s of GPU time.

One job runs throughout. One recorder runs beside it, and is stopped and continued by signal, so that
slices with and without polling alternate closely and the GPU's slow drift cancels.
"""

import math
import random
import signal
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from ramp_study.analysis.statistics import estimate_mean

_RECORD = [sys.executable, "-m", "ramp_study", "record"]
_WARM_UP_S, _MEASURE_S, _SLICE_S, _WRAPPED_S = 2.0, 28.0, 0.1, 2.0
# The small batch waits for its launches, and the large one for the GPU.
_BATCHES = {"small": 64, "large": 256}


def make_step(sequences):
    """Return a training step of a small transformer encoder, which waits for the GPU to read its loss."""
    import torch

    layer = torch.nn.TransformerEncoderLayer(512, 8, 2048, batch_first=True)
    model = torch.nn.TransformerEncoder(layer, 4, enable_nested_tensor=False).to("cuda", torch.bfloat16)
    optimiser = torch.optim.SGD(model.parameters(), lr=1e-6)
    batch = torch.randn(sequences, 256, 512, device="cuda", dtype=torch.bfloat16)

    def step():
        optimiser.zero_grad()
        loss = model(batch).square().mean()
        loss.backward()
        optimiser.step()
        return loss.item()

    return step


def measure_step_s(step, duration_s):
    begin_s, count = time.perf_counter(), 0
    while time.perf_counter() - begin_s < duration_s:
        step()
        count += 1
    return (time.perf_counter() - begin_s) / count


def measure_log_slowdowns(step, recorder):
    """Return the log ratio of the step's time with and without polling, for each pair of slices in random order.

    A mean of plain ratios would take noise for a slowdown.
    """
    rng, log_ratios = random.Random(0), []
    for _ in range(round(_MEASURE_S / _SLICE_S / 2)):
        step_s = {}
        for number in rng.sample([signal.SIGSTOP, signal.SIGCONT], 2):
            recorder.send_signal(number)
            step_s[number] = measure_step_s(step, _SLICE_S)
        log_ratios.append(math.log(step_s[signal.SIGCONT] / step_s[signal.SIGSTOP]))
    return log_ratios


def measure(step, directory):
    recorder = subprocess.Popen([*_RECORD, "--out", directory], stdout=subprocess.DEVNULL)
    try:
        while not (directory / "recording.json").exists():
            if recorder.poll() is not None:
                sys.exit("the recorder did not start")
            time.sleep(0.05)
        step()
        measure_step_s(step, _WARM_UP_S)
        log_ratios = measure_log_slowdowns(step, recorder)
        if recorder.poll() is not None:
            sys.exit("the recorder ended early, so the comparison is invalid")
    finally:
        recorder.send_signal(signal.SIGCONT)
        recorder.terminate()
        recorder.wait()
    mean = estimate_mean(log_ratios)
    value, low, high, median = map(math.expm1, (mean.value, mean.low, mean.high, statistics.median(log_ratios)))
    print(
        f"{directory.name}: record slows a {1e3 * measure_step_s(step, _SLICE_S):.2f} ms step by {value:+.2%} "
        f"(95%: {low:+.2%} to {high:+.2%}; median {median:+.2%}; {len(log_ratios)} pairs of slices)",
        flush=True,
    )


def main():
    if sys.argv[1:] == ["--job"]:
        step = make_step(_BATCHES["small"])
        step()
        print(f"job: {1e3 * measure_step_s(step, _WRAPPED_S):.2f} ms a step")
        return
    with tempfile.TemporaryDirectory() as scratch:
        directory = Path(sys.argv[1] if sys.argv[1:] else scratch)  # give one to keep the recordings
        # First, while this process has no context that would hold the clock up.
        job = [sys.executable, "-m", __spec__.name, "--job"]
        wrapped = subprocess.run([*_RECORD, "--out", directory / "wrapped", "--", *job], check=False)
        print(f"`record -- python job` exited with {wrapped.returncode}", flush=True)
        for name, sequences in _BATCHES.items():
            measure(make_step(sequences), directory / name)


if __name__ == "__main__":
    main()
