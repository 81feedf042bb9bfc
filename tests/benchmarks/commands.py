"""Times every command and Python entry point that needs no GPU, on a simulated run and on ten times as much."""

import os
import shutil
import subprocess
import sys
import tempfile
import time
from pathlib import Path

_PLAN = """
[idle]
ramps = {{ spin = {ramps} }}
watch = "4s"
gaps = ["700ms", "2.2s"]
traffic = [{{ busy = "3ms", gap = "17ms" }}]
repeats = {times}
[context]
cycles = {cycles}
[throttle]
cycles = {{ gemm = {cycles} }}
[sensor]
repeats = {times}
[governor]
patterns = {cycles}
"""
_COMMAND = [sys.executable, "-m", "ramp_study"]
_PYTHON = [sys.executable, "-c"]
_TRAFFIC = ["--busy", "5ms", "--gap", "15ms", "--condition", "no-boost"]
_OPEN = "import pathlib, ramp_study.storage.run_directory as f; f.RunDirectory(pathlib.Path('a')).read()"
_JOBS = {
    "`run --simulate`, with its report": [*_COMMAND, "run", "--simulate", "h100", "--plan", "plan.toml", "--out", "c"],
    "Open a run": [*_PYTHON, _OPEN],
    "`show`": [*_COMMAND, "show", "a"],
    "`report`, HTML": [*_COMMAND, "report", "a"],
    "`report`, Markdown": [*_COMMAND, "report", "a", "-o", "a.md"],
    "`compare`": [*_COMMAND, "compare", "a", "b"],
    "`compare -o`, HTML": [*_COMMAND, "compare", "a", "b", "-o", "ab.html"],
    "`ramp_study.compare`": [*_PYTHON, "import ramp_study; ramp_study.compare('a', 'b')"],
    "`predict`": [*_COMMAND, "predict", "a", *_TRAFFIC],
    "`ramp_study.predict`": [*_PYTHON, "import ramp_study; ramp_study.predict('a', '5ms', '15ms', 'no-boost')"],
    "`export`, CSV": [*_COMMAND, "export", "a", "-o", "a.csv"],
    "`export`, Parquet": [*_COMMAND, "export", "a", "-o", "a.parquet"],
    "`export`, trace events": [*_COMMAND, "export", "a", "-o", "a.json"],
    "`report` on a directory of 10, and of 100": [*_COMMAND, "report", "fleet"],
}
_START_UPS = {
    "`--help`": [*_COMMAND, "--help"],
    "Python, pytest and our plugins, loaded": [*_PYTHON, "import ramp_study.suite.plugin, ramp_study.fixtures"],
    "Python and pytest alone": [*_PYTHON, "import pytest"],
}


def time_command(command, directory):
    """Return the seconds, and the peak memory of the largest process in MB."""
    begin_s = time.perf_counter()
    process = subprocess.Popen(command, cwd=directory, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL)
    _, status, usage = os.wait4(process.pid, 0)
    if os.waitstatus_to_exitcode(status) not in (0, 3):
        sys.exit(f"{command} failed")
    return time.perf_counter() - begin_s, usage.ru_maxrss / 1024


def format_best_time(count, command, directory):
    results = []
    for _ in range(count):
        shutil.rmtree(directory / "c", ignore_errors=True)
        results.append(time_command(command, directory))
    return "{:.2f} s, {:.0f} MB".format(*min(results))


def simulate(directory, plan, seed, out):
    time_command([*_COMMAND, "run", "--simulate", "h100", "--plan", plan, "--seed", str(seed), "--out", out], directory)


def main():
    with tempfile.TemporaryDirectory() as temporary_directory:
        root, directories = Path(temporary_directory), []
        for seed in range(10):
            simulate(root, "quick", seed, f"quick-{seed}")
        for times in (1, 10):
            directories.append(directory := root / str(times))
            directory.mkdir()
            (directory / "plan.toml").write_text(_PLAN.format(times=times, ramps=10 * times, cycles=4 * times))
            for seed, out in enumerate("ab", 100):
                simulate(directory, "plan.toml", seed, out)
            for number in range(10 * times):
                shutil.copytree(root / f"quick-{number % 10}", directory / "fleet" / str(number))
        trials = [len(list(directory.glob("a/trials/*"))) for directory in directories]
        print(f"| | {trials[0]} trials | {trials[1]} trials |\n|---|---|---|")
        for name, command in _START_UPS.items():
            print(f"| {name} | {format_best_time(7, command, root)} | |", flush=True)
        for name, command in _JOBS.items():
            print(
                f"| {name} | {' | '.join(format_best_time(2, command, directory) for directory in directories)} |",
                flush=True,
            )


if __name__ == "__main__":
    main()
