"""Runs on the simulator, made once for all the tests that only read them."""

import functools
import json
import subprocess
import sys
import tempfile
import tomllib
from importlib.resources import files
from pathlib import Path

from ramp_study.results.loader import load_run_result
from ramp_study.runner.options import RunOptions, make_run_schedule
from ramp_study.runner.runner import ProgressListener, open_session, start_runner

_TEMPORARY_DIRECTORY = tempfile.TemporaryDirectory()


def simulate(output_directory, profile, seed, plan="standard", label=None, **other_options):
    options = RunOptions(
        simulate=str(profile),
        plan=plan and str(plan),
        seed=seed,
        output_directory=output_directory,
        label=label,
        **other_options,
    )
    run_schedule = make_run_schedule(options)
    with open_session(run_schedule) as gpu:
        runner = start_runner(run_schedule, run_schedule.cases, gpu, ProgressListener(lambda *_: None, print))
        for scheduled in run_schedule.cases:
            runner.measure(scheduled)
    return output_directory


@functools.cache
def get_simulated_run(profile="h100", plan="quick", label=None):
    return simulate(Path(tempfile.mkdtemp(dir=_TEMPORARY_DIRECTORY.name)), profile, 1, plan, label)


@functools.cache
def load_simulated_result(*arguments):
    return load_run_result(get_simulated_run(*arguments))


def run_command(*arguments, **options):
    command_line = [sys.executable, "-m", "ramp_study", *map(str, arguments)]
    return subprocess.run(command_line, capture_output=True, text=True, encoding="utf-8", check=False, **options)


def write_profile(path, base="h100", **sections):
    """Write the built-in profile `base` with the keys in `sections` replaced, and return `path`."""
    profile = tomllib.loads(files("ramp_study.backends.simulator").joinpath(f"profiles/{base}.toml").read_text())
    lines = [f"{key} = {json.dumps(value)}" for key, value in profile.items() if not isinstance(value, dict)]
    for name in {key for key, value in profile.items() if isinstance(value, dict)} | sections.keys():
        values = profile.get(name, {}) | sections.get(name, {})
        lines += [f"{name}.{key} = {json.dumps(value)}" for key, value in values.items()]
    path.write_text("\n".join(lines))
    return path


def measure_plan(directory, plan, profile="h100", **options):
    """Simulate the plan with the TOML text `plan` into `directory`/run, and return its result."""
    (directory / "plan.toml").write_text(plan)
    return load_run_result(simulate(directory / "run", profile, 1, directory / "plan.toml", **options))
