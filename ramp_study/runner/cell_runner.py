"""Measures single cells of the gap × duration grid on demand, for the `gpu_ramp_cell` fixture."""

import secrets
from contextlib import ExitStack
from dataclasses import dataclass
from datetime import UTC, datetime
from functools import partial
from pathlib import Path

import msgspec

from ramp_study.backends.settings.changes import SettingRefusedError
from ramp_study.core.conditions import Condition, parse_condition
from ramp_study.core.errors import GpuError, InputError
from ramp_study.core.manifest import Manifest, Run
from ramp_study.core.metric import Metric
from ramp_study.core.plan import MAX_COUNT, PAST_HOLD, IdlePlan, Plan, parse_gap, parse_load_duration_s
from ramp_study.core.text import print_to_stderr
from ramp_study.core.trial import Trial
from ramp_study.core.units import format_duration
from ramp_study.experiments.base import Case, ConditionData
from ramp_study.experiments.calibration import CALIBRATION_CASE
from ramp_study.experiments.checks import find_problems
from ramp_study.experiments.idle_map import Cell, analyse_cell, generate_cell_schedules, resolve_gap_s
from ramp_study.experiments.traces import estimate_refresh
from ramp_study.runner.options import RunOptions, RunSchedule, ScheduledCase, UserFunctions, schedule_cases
from ramp_study.runner.runner import ProgressListener, Runner, make_manifest, open_session
from ramp_study.storage.run_directory import RunDirectory

_MIN_OBSERVATION_S = 3.0  # as in the quick plan
_MAX_REFRESH_TRIALS = 50  # enough to estimate NVML's update period


@dataclass(frozen=True)
class CellResult:
    """The metrics of one cell."""

    source: str  # "hardware" or "simulated"
    condition: str
    workload: str
    gap_s: float
    busy_s: float
    metrics: tuple[Metric, ...]

    def get_metric(self, name: str) -> Metric:
        """Return the metric `name`, such as "ramp_up.t90". Check its `status`: its `value` may be a bound or None."""
        for metric in self.metrics:
            if metric.name == name:
                return metric
        raise InputError(f"the cell has no metric {name!r}; it has {', '.join(metric.name for metric in self.metrics)}")


class _MemoryDirectory(RunDirectory):
    """Keeps trials in the run only."""

    def add_trial(self, run: Run, trial: Trial) -> None:
        run.trials.append(trial)

    def save_manifest(self, manifest: Manifest) -> None:
        pass


class CellRunner:
    """Opens a GPU on first use, and keeps its worker and each condition's calibration until `close`."""

    def __init__(self) -> None:
        self._cleanup = ExitStack()
        self._runner: Runner | None = None

    def close(self) -> None:
        self._runner = None
        self._cleanup.close()

    def measure(
        self, options: RunOptions, gap: str | float, duration: str | float, condition: str, workload: str, repeats: int
    ) -> CellResult:
        """Measure one cell on the GPU of `options`, and restore any setting that `condition` changed."""
        if not (isinstance(repeats, int) and 1 <= repeats <= MAX_COUNT):
            raise InputError(f"repeats {repeats!r} is outside 1 to {MAX_COUNT}")
        parsed_gap, busy_s = parse_gap("gap", gap), parse_load_duration_s("duration", duration)
        parsed_condition = parse_condition(condition)
        UserFunctions().add(workload, Path.cwd())  # fails before the GPU is opened
        observation_s = _MIN_OBSERVATION_S if parsed_gap == PAST_HOLD else max(parsed_gap, _MIN_OBSERVATION_S)
        try:
            runner = self._get_runner(options)
            runner.run_schedule.functions.targets.clear()  # another test's file may have had the same name
            cell = Cell(runner.run_schedule.functions.add(workload, Path.cwd()), parsed_gap, busy_s)
            _calibrate(runner, parsed_condition, observation_s)
            case_name = f"{cell.case_name}-{len(runner.run.trials)}"  # a cell may be measured more than once
            # Any time can pass between two tests, so no gap may begin in an earlier trial.
            generate = partial(generate_cell_schedules, cell, repeats, reuses_falls=False)
            runner.measure(ScheduledCase(parsed_condition, Case(case_name, generate)))
            if parsed_condition.has_settings:
                runner.restore_settings()
        except SettingRefusedError:
            raise  # the GPU is as it was found
        except BaseException:
            self.close()
            raise
        return _analyse(runner.run, parsed_condition, cell, case_name)

    def _get_runner(self, options: RunOptions) -> Runner:
        if self._runner and self._runner.run_schedule.options == options:
            return self._runner
        self.close()
        seed = 0 if options.simulate else secrets.randbelow(2**31)  # a simulated test must be repeatable
        run_schedule = RunSchedule(options, Plan(), seed, [])
        gpu = self._cleanup.enter_context(open_session(run_schedule))
        run = Run(make_manifest(run_schedule, [], gpu, datetime.now(UTC)))
        listener = ProgressListener(lambda *_: None, print_to_stderr)
        self._runner = Runner(run_schedule, gpu, _MemoryDirectory(Path()), run, listener)
        return self._runner


def _calibrate(runner: Runner, condition: Condition, observation_s: float) -> None:
    """Calibrate `condition` if that has not been done, or saw no fall and observed for less than `observation_s`."""
    condition_data = runner.get_condition_data(condition)
    if condition_data.list_trials(CALIBRATION_CASE):
        if condition_data.calibration.falls or condition_data.calibration.settle_s >= observation_s:
            return
        runner.discard_condition(condition)
    runner.run.manifest.plan = Plan(idle=IdlePlan(observation_s=observation_s))
    (calibration_case,) = schedule_cases(runner.run.manifest.plan, [condition], runner.run_schedule.seed)
    runner.measure(calibration_case)


def _analyse(run: Run, condition: Condition, cell: Cell, case_name: str) -> CellResult:
    condition_data = ConditionData(run, condition.name, estimate_refresh(run.trials[-_MAX_REFRESH_TRIALS:]))
    if problems := find_problems(condition_data, case_name):
        raise GpuError(f"the cell's trials are invalid: {'; '.join(problems)}")
    metrics = tuple(
        msgspec.structs.replace(metric, condition=condition.name)
        for metric in analyse_cell(condition_data, cell, condition_data.list_trials(case_name))
    )
    if not metrics:
        raise InputError(
            f"one launch of {cell.workload} takes over twice the duration of {format_duration(cell.busy_s)}; "
            "give a longer one"
        )
    gap_s = resolve_gap_s(condition_data, cell.gap)
    return CellResult(run.manifest.source, condition.name, cell.workload, gap_s, cell.busy_s, metrics)
