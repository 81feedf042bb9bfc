"""Runs the real command line in subprocesses, on the stub NVML library."""

from contextlib import contextmanager

from ramp_study.results.run_analysis import analyse_run
from ramp_study.storage.run_directory import RunDirectory
from tests.stub.driver import CudaStub, wait_until

ALLOW = "--allow-state-changes"
ADMIN_CLOCKS = {"app_memory_mhz": 1593, "app_sm_mhz": 1200}


class RunStub(CudaStub):
    def __init__(self, directory, profile="h100", **values):
        super().__init__(directory, profile, **values)
        self.initial_settings, self.output_directory, self._plan_path = (
            self.read_settings(),
            directory / "run",
            directory / "plan.toml",
        )
        self.set_context_cycles(0)

    def set_context_cycles(self, cycles):
        """Write the plan. With 0 `cycles`, each condition is one trial, after the checks of its pin."""
        self._plan_path.write_text(f'[idle]\nwatch = "1s"\n[context]\ncycles = {cycles}\n')

    def run_cli(self, *arguments, **variables):
        return self.run("-m", "ramp_study", *arguments, **variables)

    def measure(self, *options, **variables):
        return self.run_cli(*self._make_run_arguments(options), **variables)

    def start_paused(self, trial, *options):
        """Start a run that pauses in `trial`, counted from 1, until `resume_trial`."""
        return self._start_paused(trial, "ramp_study", *self._make_run_arguments(options))

    def start_paused_pytest(self, trial, *options):
        suite = ("--pyargs", "ramp_study.suite", "-p", "no:cacheprovider", "--run-hardware")
        return self._start_paused(
            trial, "pytest", *suite, f"--ramp-plan={self._plan_path}", f"--ramp-out={self.output_directory}", *options
        )

    @contextmanager
    def _start_paused(self, trial, module, *arguments):
        self.set(paused_trial=trial)
        with self.start("-m", module, *arguments) as run:
            wait_until(lambda: len(self.read_started_trials()) == trial or run.poll() is not None)
            assert run.poll() is None, run.stderr.read()
            yield run

    def resume_trial(self):
        self.set(paused_trial=0)

    def read_run(self):
        return RunDirectory(self.output_directory).read()

    def analyse(self):
        return analyse_run(self.read_run(), self.output_directory)

    def assert_restored(self):
        assert (self.read_settings(), self.list_journals(), self.list_live_processes()) == (
            self.initial_settings,
            [],
            [],
        )

    def _make_run_arguments(self, options):
        return "run", "--plan", self._plan_path, "--out", self.output_directory, "--seed", 1, *options


def wait_for_exit(run):
    """Return the exit code and stderr of a started run, once it and its watchdog have exited."""
    stderr = run.communicate(timeout=120)[1]
    assert "Traceback" not in stderr
    return run.returncode, stderr


def get_error_line(result):
    """Return the last line of stderr of a command that exited 2 without a traceback."""
    assert (result.returncode, "Traceback" in result.stderr) == (2, False), result.stderr
    return result.stderr.splitlines()[-1]
