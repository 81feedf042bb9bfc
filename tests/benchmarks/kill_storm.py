"""Kills real `ramp-study run` processes on the stub at random moments, and counts the failures.

python -m tests.benchmarks.kill_storm [--kills 200] [--seed 0]
"""

import argparse
import random
import sys
import tempfile
import time
from collections import Counter
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

import psutil

from ramp_study.storage.run_directory import RunDirectory
from tests.stub.driver import CudaStub

# An administrator's clocks, so that a reset to the factory's counts as a failure.
INITIAL_SETTINGS = {"persistence": 1, "app_memory_mhz": 1593, "app_sm_mhz": 1200, "locked_mhz": 0}
FAILURE_NAMES = ("settings left changed", "journals left", "finished trials lost", "processes left", "failed resumes")
_PLAN = '[idle]\nwatch = "1s"\n[context]\ncycles = 1\n'
_CONDITIONS = ("persistence-off+locked-clocks=1410", "app-clocks=900")
_SETTER_WINDOW_S = 0.004
_EXIT_TIMEOUT_S = 60
_RESUME_EVERY = 5


class Kill(NamedTuple):
    setter_call_count: int  # the kill follows this many setter calls,
    delay_s: float  # and then this delay
    kills_children: bool  # the watchdog, worker and sampler die too, and `restore` is run
    resume: bool = False
    seed: int = 0  # of the run, which orders its conditions


class KillTarget:
    """One GPU, and one run on it."""

    def __init__(self, directory, seed):
        self._stub = CudaStub(directory, lock_outlives_clients=1, **INITIAL_SETTINGS)
        self._output_directory, plan = Path(directory, "run"), Path(directory, "plan.toml")
        plan.write_text(_PLAN)
        self._command = [
            "-m",
            "ramp_study",
            "run",
            "--allow-state-changes",
            "--plan",
            plan,
            "--out",
            self._output_directory,
        ]
        self._command += ["--seed", seed, *(f"--condition={name}" for name in _CONDITIONS)]

    def run_without_kill(self):
        """Return the run's duration and its number of setter calls."""
        begin_s = time.monotonic()
        result = self._stub.run(*self._command)
        assert result.returncode == 0, result.stderr
        return time.monotonic() - begin_s, len(self._stub.read_setter_calls())

    def run_and_kill(self, kill):
        """Return counts of the state at the kill and of the failures, or None if the run had already ended."""
        stub = self._stub
        with stub.start(*self._command) as run:
            while len(stub.read_setter_calls()) < kill.setter_call_count and run.poll() is None:
                time.sleep(0.0005)
            time.sleep(kill.delay_s)
            if run.poll() is not None:
                return None
            coordinator = psutil.Process(run.pid)
            coordinator.suspend()  # so that its children and the settings do not change before the kill
            children = coordinator.children(recursive=True)
            counts = Counter({"kills": 1, "with the GPU changed": int(stub.read_settings() != INITIAL_SETTINGS)})
            _kill([coordinator, *children] if kill.kills_children else [coordinator])
            run.wait()
            survivors = _wait_for_exit(children)
            _kill(survivors)
        if kill.kills_children:
            stub.run("-m", "ramp_study", "restore")
        counts["of the watchdog too"] = int(kill.kills_children)
        counts["processes left"] = len(survivors)
        counts["settings left changed"] = sum(
            value != INITIAL_SETTINGS[name] for name, value in stub.read_settings().items()
        )
        counts["journals left"] = len(stub.list_journals())
        # The stub counts trials by itself. Each but the last one begun was finished.
        counts["finished trials"] = max(len(stub.read_started_trials()) - 1, 0)
        has_manifest = (self._output_directory / "manifest.json").exists()
        stored_count = len(RunDirectory(self._output_directory).read().trials) if has_manifest else 0
        counts["finished trials lost"] = max(counts["finished trials"] - stored_count, 0)
        if kill.resume and has_manifest:
            counts.update({"resumes": 1, "failed resumes": int(not self._resume())})
        return counts

    def _resume(self):
        result = self._stub.run(*self._command, "--resume")
        if result.returncode:
            print(result.stderr, file=sys.stderr)
        is_complete = not RunDirectory(self._output_directory).read_manifest().missing_cases
        return result.returncode == 0 and is_complete and self._stub.read_settings() == INITIAL_SETTINGS


def _kill(processes):
    for process in processes:
        with suppress(psutil.NoSuchProcess):
            process.kill()


def _wait_for_exit(processes):
    deadline_s = time.monotonic() + _EXIT_TIMEOUT_S
    while (alive := list(filter(_is_alive, processes))) and time.monotonic() < deadline_s:
        time.sleep(0.01)
    return alive


def _is_alive(process):
    with suppress(psutil.NoSuchProcess):
        return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
    return False


def draw_kill_near_setter(rng, max_call_count, kills_children):
    """Return a kill just after a setter call. A change takes milliseconds, so uniform times would seldom hit one."""
    return Kill(
        rng.randint(1, max_call_count), rng.uniform(0, _SETTER_WINDOW_S), kills_children, seed=rng.randrange(100)
    )


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--kills", type=int, default=200)
    parser.add_argument("--seed", type=int, default=0)
    options = parser.parse_args()
    rng, total = random.Random(options.seed), Counter()
    with tempfile.TemporaryDirectory() as directory:
        run_s, setter_call_count = KillTarget(directory, 0).run_without_kill()
    while total["kills"] < options.kills:
        kill = draw_kill_near_setter(rng, setter_call_count, kills_children=rng.random() < 1 / 3)
        if total["kills"] % 2:
            kill = kill._replace(setter_call_count=0, delay_s=rng.uniform(0, run_s))
        kill = kill._replace(resume=total["kills"] % _RESUME_EVERY == 0)
        with tempfile.TemporaryDirectory() as directory:
            if counts := KillTarget(directory, kill.seed).run_and_kill(kill):
                total.update(counts)
                print(total["kills"], kill, *(name for name in FAILURE_NAMES if counts[name]), file=sys.stderr)
    for name in ("kills", "of the watchdog too", "with the GPU changed", "finished trials", "resumes", *FAILURE_NAMES):
        print(f"{name:<24}{total[name]:>5}")
    return int(any(total[name] for name in FAILURE_NAMES))


if __name__ == "__main__":
    sys.exit(main())
