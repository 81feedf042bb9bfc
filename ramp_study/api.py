"""A run from its options to its report: `run_experiments`, and the steps that it shares with `ramp-study run`."""

import logging
import os
import time
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

from rich.console import Console
from rich.text import Text

from ramp_study.backends.session import GpuSession
from ramp_study.backends.settings.changes import SettingRefusedError
from ramp_study.core import errors
from ramp_study.core.conditions import Condition
from ramp_study.core.errors import GpuError, InputError, RampStudyError, describe_error
from ramp_study.experiments.checks import find_problems
from ramp_study.report.output import ReportFile
from ramp_study.results.result import GpuResult
from ramp_study.results.run_analysis import analyse_run
from ramp_study.runner.condition_controller import list_condition_changes
from ramp_study.runner.options import RunOptions, RunSchedule, ScheduledCase, make_run_schedule
from ramp_study.runner.runner import ProgressListener, Runner, open_session, start_runner
from ramp_study.storage.run_directory import RunDirectory

_REPEAT_PROGRESS_S = 30.0

_logger = logging.getLogger(__name__)


class RunInterrupted(KeyboardInterrupt):
    """Ctrl-C or a terminating signal during a run. The message says how to resume it."""


class RunOutcome(NamedTuple):
    result: GpuResult
    report_path: Path
    failed_checks: list[str]
    refusal: str | None  # why conditions that were requested by name were not measured

    def write_report(self) -> None:
        ReportFile("run", self.report_path).write(self.result)

    def raise_if_refused(self) -> None:
        if self.refusal:
            raise GpuError(self.refusal)


class ProgressTracker:
    """Formats a run's progress as a count of its cases and the time left."""

    def __init__(self, case_keys: Iterable[str], finished_keys: Iterable[str] = ()) -> None:
        self._keys = set(case_keys)
        self._finished_count = len(self._keys & set(finished_keys))
        self._started_keys: set[str] = set()
        self._start_s = self._logged_s = time.monotonic()

    def format_line(self, key: str, left_s: float | None) -> str:
        """Return the line for the case `key`. `left_s` is None on the simulator, whose time is extrapolated."""
        self._started_keys.add(key)
        number, done_count = self._finished_count + len(self._started_keys), len(self._started_keys) - 1
        line = f"[{number}/{len(self._keys)}] {key}" + (" (simulated)" if left_s is None else "")
        if left_s is None and done_count:
            left_s = (time.monotonic() - self._start_s) / done_count * (len(self._keys) - number + 1)
        if left_s is None:
            return line
        minutes, seconds = divmod(5 * round(left_s / 5) or 5, 60)
        return f"{line}: about {minutes}:{seconds:02} left"

    def format_log_line(self, key: str, left_s: float | None) -> str | None:
        """Return a line for a stream that cannot update one: as a case begins, and now and then during a long one."""
        if key in self._started_keys and time.monotonic() < self._logged_s + _REPEAT_PROGRESS_S:
            return None
        self._logged_s = time.monotonic()
        return self.format_line(key, left_s)


def run_experiments(
    plan: str | os.PathLike[str] | None = None,
    *,
    conditions: str | Iterable[str] = (),
    gaps: str | float | Iterable[str | float] = (),
    durations: str | float | Iterable[str | float] = (),
    workloads: str | Iterable[str] = (),
    device: int | str | None = None,
    simulate: str | os.PathLike[str] | None = None,
    seed: int | None = None,
    output_directory: str | os.PathLike[str] | None = None,
    label: str | None = None,
    resume: bool = False,
    allow_state_changes: bool = False,
    progress: bool = True,
) -> list[GpuResult]:
    """Measure a GPU as `ramp-study run` does, store the run with its report, and return what `load_results` would.

    A failed check of the traces is logged as a warning and added to the result's `notes`.

    Args:
        plan: "quick" (the default), "standard", or a TOML file.
        conditions: Such as "no-boost". By default "default" and "no-boost".
        gaps: The idle gaps of the gap × duration grid, in seconds or as text such as "200ms". By default the plan's.
        durations: Its load durations, likewise.
        workloads: Its workloads: built-in names, "MODULE:FUNCTION" or "FILE.py:FUNCTION".
        device: A CUDA index, a UUID, a MIG id or a bus id. By default GPU 0.
        simulate: Measure a simulated GPU: "h100", "geforce", a TOML profile, or a stored run.
        seed: Decides the order and the phases of the trials.
        output_directory: It must be new or empty. By default a new one under results/.
        label: A name for the run.
        resume: Finish the partial run in `output_directory`.
        allow_state_changes: Let conditions change persistence mode and clock pins, which are restored afterwards.
        progress: Show the progress on stderr.

    Raises:
        InputError: If an argument is invalid.
        GpuError: If the GPU cannot be measured, or one of `conditions` cannot be set. Finished trials are kept.
        StorageError: If the run cannot be stored.
    """
    workloads = _to_tuple(workloads)
    if not all(isinstance(workload, str) for workload in workloads):
        raise InputError("a workload runs in another process, so name it as text: MODULE:FUNCTION or FILE.py:FUNCTION")
    options = RunOptions(
        plan=None if plan is None else os.fspath(plan),
        conditions=_to_tuple(conditions),
        gaps=_to_tuple(gaps),
        durations=_to_tuple(durations),
        workloads=workloads,
        device=None if device is None else str(device),
        simulate=None if simulate is None else os.fspath(simulate),
        seed=seed,
        output_directory=None if output_directory is None else Path(output_directory),
        label=label,
        resume=resume,
        allow_changes=allow_state_changes,
    )
    outcome = measure_run(options, progress)
    warnings = [f"Check failed: {check}." for check in outcome.failed_checks]
    for warning in warnings:
        _logger.warning("%s", warning)
    outcome.write_report()
    outcome.raise_if_refused()
    return [replace(outcome.result, notes=[*warnings, *outcome.result.notes])]


def _to_tuple(values: object) -> tuple[Any, ...]:
    return tuple(values) if isinstance(values, Iterable) and not isinstance(values, str) else (values,)


def measure_run(options: RunOptions, shows_progress: bool = True) -> RunOutcome:
    """Measure, store and analyse a run."""
    run_schedule = make_run_schedule(options)
    if options.resume and options.output_directory:
        ReportFile(
            "run", RunDirectory(options.output_directory).report_path
        )  # raises now if the report may not be replaced
    with _open_listener(run_schedule, shows_progress) as listener, open_session(run_schedule) as gpu:
        items = _check_conditions(run_schedule, gpu)
        runner = start_runner(run_schedule, items, gpu, listener)
        with _add_resume_hint(runner):
            _measure_cases(runner, items, listener)

    result = analyse_run(runner.run, runner.directory.path)
    failed_checks = [
        f"{item.condition.name} {item.case.name}: {problem}"
        for item in items
        if result.conditions[item.condition.name].is_measured
        for problem in find_problems(runner.get_condition_data(item.condition), item.case.name)
    ]
    skipped = runner.run.manifest.skipped_conditions if options.conditions else {}
    refusal = "; ".join(f"{name} was not measured: {condition.reason}" for name, condition in skipped.items())
    return RunOutcome(result, runner.directory.report_path, failed_checks, refusal or None)


def _check_conditions(run_schedule: RunSchedule, gpu: GpuSession) -> list[ScheduledCase]:
    """Return the cases in the order to measure them. Raise if a condition requested by name cannot be set."""
    options = run_schedule.options
    if not options.conditions and (options.allow_changes or not options.resume):
        return run_schedule.cases
    needs_setter = set()
    unfinished = (item for item in run_schedule.cases if item.key not in run_schedule.finished_keys)
    for condition in dict.fromkeys(item.condition for item in unfinished):
        try:
            if list_condition_changes(gpu, condition):
                needs_setter.add(condition)
        except SettingRefusedError as error:
            if options.conditions or error.skip_reason != "unsupported":
                raise GpuError(_describe_refusal(condition, error)) from error
    # Only calling a setter shows whether it is permitted, so the conditions that need one go first.
    return sorted(run_schedule.cases, key=lambda item: item.condition not in needs_setter)


def _describe_refusal(condition: Condition, error: SettingRefusedError) -> str:
    return f"{condition.name} is {error.skip_reason}: {error}"


def _measure_cases(runner: Runner, items: list[ScheduledCase], listener: ProgressListener) -> None:
    manifest = runner.run.manifest
    for item in items:
        if item.condition.name not in manifest.skipped_conditions:
            try:
                runner.measure(item)
            except SettingRefusedError as error:
                message = _describe_refusal(item.condition, error)
                if runner.run_schedule.options.conditions and not manifest.finished_cases:
                    raise SettingRefusedError(message, error.skip_reason) from error
                listener.warn(message)


@contextmanager
def _add_resume_hint(runner: Runner) -> Iterator[None]:
    """Raise a failure again as its public type, with how to resume the run."""
    try:
        yield
    except SettingRefusedError:
        raise
    except (Exception, KeyboardInterrupt) as error:
        trials = "1 trial is" if len(runner.run.trials) == 1 else f"{len(runner.run.trials)} trials are"
        hint = f"{trials} kept: add --resume --out {runner.directory.path} to finish"
        if isinstance(error, KeyboardInterrupt):
            raise RunInterrupted(f"{str(error) or 'interrupted'}; {hint}") from error
        public_types = (base for base in type(error).__mro__ if base.__module__ == errors.__name__)
        raise next(public_types, RampStudyError)(f"{describe_error(error)}; {hint}") from error


@contextmanager
def _open_listener(run_schedule: RunSchedule, shows_progress: bool) -> Iterator[ProgressListener]:
    """Yield a listener that updates one line on a terminal, and elsewhere prints a line for each case."""
    if not shows_progress:
        yield ProgressListener(lambda item, left_s: None, lambda message: _logger.warning("%s", message))
        return
    console = Console(stderr=True, soft_wrap=True)
    tracker = ProgressTracker((item.key for item in run_schedule.cases), run_schedule.finished_keys)
    with console.status("Starting") as status:

        def show_progress(item: ScheduledCase, left_s: float | None) -> None:
            if console.is_terminal or console.is_jupyter:
                status.update(Text(tracker.format_line(item.key, left_s)))
            elif line := tracker.format_log_line(item.key, left_s):
                console.print(Text(line))

        yield ProgressListener(show_progress, lambda message: console.print(Text(f"ramp-study: {message}")))
