"""The real command line, in this process, on a simulated GPU."""

import io
import json
import sys
from contextlib import contextmanager, redirect_stderr, redirect_stdout
from importlib.resources import files
from subprocess import CompletedProcess

import pytest

from ramp_study.cli.app import main
from ramp_study.storage.run_directory import RunDirectory

CALIBRATION_ONLY_PLAN = '[idle]\nwatch = "3s"\n'


def run_cli(*arguments):
    stdout, stderr = (io.TextIOWrapper(io.BytesIO(), "utf-8", write_through=True) for _ in range(2))
    with pytest.MonkeyPatch.context() as patch, redirect_stdout(stdout), redirect_stderr(stderr):
        patch.setattr(sys, "argv", ["ramp-study", *map(str, arguments)])
        with pytest.raises(SystemExit) as exit_info:
            main()
    return CompletedProcess(
        arguments, exit_info.value.code, *(stream.buffer.getvalue().decode() for stream in (stdout, stderr))
    )


def read_files(directory):
    return {path: path.read_bytes() for path in directory.rglob("*") if path.is_file()}


@contextmanager
def interrupt_after(trials):
    """Raise KeyboardInterrupt instead of storing the trial after the first `trials`."""
    add_trial = RunDirectory.add_trial

    def add_or_stop(directory, run, trial):
        if len(run.trials) == trials:
            raise KeyboardInterrupt
        add_trial(directory, run, trial)

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(RunDirectory, "add_trial", add_or_stop)
        yield


class Simulation:
    def __init__(self, directory, plan=CALIBRATION_ONLY_PLAN, top="", settings="", context=""):
        """Write `plan`, and the H100 profile with TOML lines added at its `top` and to two of its tables."""
        self.output_directory, self.plan, self.profile = (
            directory / name for name in ("run", "plan.toml", "profile.toml")
        )
        self.plan.write_text(plan)
        h100 = files("ramp_study.backends.simulator").joinpath("profiles/h100.toml").read_text()
        h100 = h100.replace("[context]\n", f"[context]\n{context}\n")
        self.profile.write_text(f"{top}\n{h100}\n[settings]\n{settings}\n")

    def measure(self, *options):
        return run_cli(
            "run",
            "--simulate",
            self.profile,
            "--plan",
            self.plan,
            "--out",
            self.output_directory,
            "--seed",
            1,
            *options,
        )

    def resume(self, *options):
        return run_cli("run", "--simulate", self.profile, "--out", self.output_directory, "--resume", *options)

    def read_run(self):
        return RunDirectory(self.output_directory).read()

    def show_json(self):
        return json.loads(run_cli("show", self.output_directory, "--json").stdout)

    def get_condition_statuses(self):
        return {status["name"]: status for status in self.show_json()["gpus"][0]["conditions"]}

    def get_headline_metrics(self):
        """Return the SM clock's headline metrics, by condition and name."""
        metrics = [metric for metric in self.show_json()["gpus"][0]["metrics"] if metric["domain"] == "sm"]
        return {(metric["condition"], metric["name"]): metric for metric in reversed(metrics)}
