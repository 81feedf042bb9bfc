"""Times `ramp-study show` on a million-row log against a process that only calls pandas.read_csv. Needs pandas."""

import json
import os
import subprocess
import sys
import tempfile
import time
from datetime import timedelta
from pathlib import Path
from typing import NamedTuple

from ramp_study.results.loader import MAX_LOG_BYTES
from tests.results.logs.synthetic import START, GpuModel, format_timestamp

_HEADER = (
    "timestamp, index, name, driver_version, pstate, clocks.current.sm [MHz], clocks.current.memory [MHz], "
    "power.draw [W], utilization.gpu [%], clocks_event_reasons.active\n"
)
_INTERVAL_S, _BATCH_CYCLES, _BATCH_ROWS = 0.02, 110, 50_000
_MODELS = {"steps": GpuModel(), "curves": GpuModel(tau_s=0.4)}
_REPEAT_COUNT = 5


class ProcessCost(NamedTuple):
    wall_s: float
    cpu_s: float
    peak_mb: float
    output: bytes


def write_log(path, model, row_count):
    start = START
    with path.open("w") as file:
        file.write(_HEADER)
        for batch in range(row_count // _BATCH_ROWS):
            polls = model.generate_polls(_BATCH_CYCLES, _INTERVAL_S, start, seed=batch)[:_BATCH_ROWS]
            start = polls[-1].time + timedelta(seconds=_INTERVAL_S)
            file.writelines(
                f"{format_timestamp(poll.time)}, 0, NVIDIA H100 80GB HBM3, 580.178.04, P0, {poll.mhz} MHz, 2619 MHz, "
                f"{poll.power_w:.2f} W, {poll.utilisation_pct} %, 0x0000000000000000\n"
                for poll in polls
            )


def measure_python(*arguments):
    start_s = time.perf_counter()
    with subprocess.Popen([sys.executable, *map(str, arguments)], stdout=subprocess.PIPE) as process:
        output = process.stdout.read()
        _, _, usage = os.wait4(process.pid, 0)
    return ProcessCost(time.perf_counter() - start_s, usage.ru_utime + usage.ru_stime, usage.ru_maxrss / 1e3, output)


def measure_show(path):
    return measure_python("-m", "ramp_study", "show", "--json", path)


def print_cost(title, cost, baseline=None):
    text = f"{title}: {cost.wall_s:.2f} s wall, {cost.cpu_s:.2f} s CPU, {cost.peak_mb:.0f} MB"
    if cost.output:
        text += f", {sum(ramp['count'] for ramp in json.loads(cost.output)['gpus'][0]['ramps'])} ramps"
    if baseline:
        text += f"; {cost.wall_s / baseline.wall_s:.1f} times the wall time, {cost.cpu_s / baseline.cpu_s:.1f} the CPU"
    print(text, flush=True)


def main():
    with tempfile.TemporaryDirectory() as directory:
        # Both sides run from cached bytecode, as installed packages do.
        os.environ.pop("PYTHONDONTWRITEBYTECODE", None)
        os.environ["PYTHONPYCACHEPREFIX"] = directory
        path, best_costs = Path(directory, "log.csv"), {}
        for name, model in _MODELS.items():
            write_log(path, model, 1_000_000)
            pandas_script = f"import pandas; pandas.read_csv({str(path)!r})"
            pairs = [(measure_python("-c", pandas_script), measure_show(path)) for _ in range(_REPEAT_COUNT)]
            pandas_cost, best_costs[name] = map(min, zip(*pairs, strict=True))
            print_cost(f"pandas.read_csv, 1M rows of {name}", pandas_cost)
            print_cost("  show", best_costs[name], pandas_cost)
        write_log(path, _MODELS["steps"], 10_000_000)
        print_cost("show, 10M rows of steps, against 1M", measure_show(path), best_costs["steps"])
        os.truncate(path, MAX_LOG_BYTES + 1)
        print_cost("show, refusing a file over the limit", measure_show(path))


if __name__ == "__main__":
    main()
