"""Opens a GPU and a run directory, measures cases one by one, and stores each trial as it ends."""

import os
import platform
import re
from collections import UserDict
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from dataclasses import replace
from datetime import UTC, datetime
from pathlib import Path
from typing import NamedTuple

import msgspec

from ramp_study import __version__
from ramp_study.backends.hardware import open_hardware_session
from ramp_study.backends.session import GpuSession
from ramp_study.backends.settings.changes import SettingRefusedError
from ramp_study.backends.settings.watchdog import interrupt_on_termination
from ramp_study.core.conditions import BOOST_VARIABLE, DEFAULT, Condition
from ramp_study.core.errors import GpuError, InputError, WorkerError
from ramp_study.core.gpu_info import RELEASE_HAZARD_DESCRIPTIONS
from ramp_study.core.manifest import Manifest, Run, SensorInfo, SkippedCondition
from ramp_study.core.plan import Plan
from ramp_study.core.schedule import Schedule, Work
from ramp_study.core.trial import Trial, TrialId
from ramp_study.core.units import NS_PER_S
from ramp_study.core.workloads import Workload
from ramp_study.experiments.base import ConditionData
from ramp_study.experiments.calibration import CALIBRATION_CASE
from ramp_study.runner.condition_controller import ConditionController, list_condition_changes
from ramp_study.runner.options import RunSchedule, ScheduledCase, make_rng
from ramp_study.storage.directory import make_default_path
from ramp_study.storage.run_directory import RunDirectory

_RETRY_DELAYS_S = (1.0, 3.0, 10.0, 30.0)  # for another process to finish
_MAX_WORKER_ATTEMPTS = 3
_MAX_START_ATTEMPTS = 2
_DEFAULT_COOL_DOWN_S = 3.2
_FUNCTION_CHECK_S = 0.001

_VARIABLES = (
    BOOST_VARIABLE,
    "CUDA_VISIBLE_DEVICES",
    "CUDA_DEVICE_ORDER",
    "CUDA_MODULE_LOADING",
    "CUDA_LAUNCH_BLOCKING",
    "CUDA_AUTO_BOOST",
    "CUDA_MPS_ACTIVE_THREAD_PERCENTAGE",
    "CUPY_COMPILE_WITH_PTX",
    "NVML_MPS_DEVICE_ENUMERATION",
    "RAMP_STUDY_READ_ONLY",
)
_UUID = re.compile(r"(GPU|MIG)-[^,\s]+", re.IGNORECASE)

# The fields of GpuInfo that must be unchanged for a run to resume, with their titles.
_RESUME_FIELDS = {
    "name": "GPU",
    "fingerprint": "GPU",
    "driver": "driver",
    "vbios": "VBIOS",
    "persistence": "persistence mode",
    "app_sm_mhz": "application clock",
    "power_limit_w": "power limit",
}


class ProgressListener(NamedTuple):
    # Gets the current case, and the seconds left in the run or None on the simulator.
    report_progress: Callable[[ScheduledCase, float | None], None]
    warn: Callable[[str], None]


class Runner:
    """Measures the cases of one run."""

    def __init__(
        self, run_schedule: RunSchedule, gpu: GpuSession, directory: RunDirectory, run: Run, listener: ProgressListener
    ) -> None:
        self.run_schedule, self.directory, self.run = run_schedule, directory, run
        self._gpu, self._listener = gpu, listener
        self._controller = ConditionController(gpu, self._measure_check)
        gpu.settings_manager.warn = listener.warn
        self._case_begin_ns = 0
        self._condition_data: dict[Condition, ConditionData] = {}
        # While a desktop or a monitor keeps the driver loaded, no trial can start from a cold one.
        self._is_driver_shared = bool(gpu.gpu_info.display_clients)
        # A skipped condition has no metrics, so one that an earlier segment measured must not be skipped now.
        self._measured_conditions = {
            trial.info.trial_id.condition for trial in run.trials if trial.info.trial_id.case == CALIBRATION_CASE
        } - run.manifest.skipped_conditions.keys()

    def begin_segment(self) -> None:
        """Start the next segment of a resumed run, in which skipped conditions are tried again."""
        self.run.manifest.segment_count += 1
        self.run.manifest.skipped_conditions.clear()
        self.directory.save_manifest(self.run.manifest)

    def get_condition_data(self, condition: Condition) -> ConditionData:
        return self._condition_data.setdefault(condition, ConditionData(self.run, condition.name))

    def measure(self, scheduled: ScheduledCase) -> None:
        """Measure a case after its prerequisites. Raise SettingRefusedError if its condition is unavailable."""
        manifest, condition = self.run.manifest, scheduled.condition
        if skipped := manifest.get_skipped_condition(condition.name):
            if condition.name not in manifest.skipped_conditions:
                self._save_skipped_condition(condition, skipped)
            raise SettingRefusedError(skipped.reason, skipped.skip_reason)
        if scheduled.key in manifest.finished_cases:
            return
        for prerequisite in self.run_schedule.list_prerequisites(scheduled):
            self.measure(prerequisite)
        try:
            self._case_begin_ns = self._gpu.get_time_ns()
            self._report_progress(scheduled)
            if condition.has_settings and not list_condition_changes(self._gpu, condition):
                manifest.aliases[condition.name] = Condition(no_boost=condition.no_boost).name
            self._controller.enter(condition, manifest)
            self._measure_case(scheduled)
        except SettingRefusedError as error:
            if condition.name in self._measured_conditions:
                raise GpuError(f"cannot continue with {condition.name}: {error}") from None
            self._save_skipped_condition(condition, SkippedCondition(error.skip_reason, str(error)))
            raise
        manifest.finished_cases.append(scheduled.key)
        self.directory.save_manifest(manifest)

    def restore_settings(self) -> None:
        """Undo the current condition's settings now. Closing the GPU session does so too."""
        self._controller.enter(DEFAULT, self.run.manifest)

    def discard_condition(self, condition: Condition) -> None:
        """Forget the trials of `condition`, so that it can be calibrated again. Only for a run that is not stored."""
        manifest = self.run.manifest
        self.run.trials[:] = [trial for trial in self.run.trials if trial.info.trial_id.condition != condition.name]
        manifest.finished_cases = [key for key in manifest.finished_cases if key.partition("/")[0] != condition.name]
        self._condition_data.clear()

    def _save_skipped_condition(self, condition: Condition, skipped: SkippedCondition) -> None:
        self.run.manifest.skipped_conditions[condition.name] = skipped
        self.directory.save_manifest(self.run.manifest)

    def _measure_case(self, scheduled: ScheduledCase) -> None:
        condition, case = scheduled
        condition_data = self.get_condition_data(condition)
        stored_numbers = {trial.info.trial_id.number for trial in condition_data.list_trials(case.name)}
        rng = make_rng(self.run_schedule.seed, scheduled.key)
        for number, schedule in enumerate(case.generate_schedules(condition_data, rng)):
            if number not in stored_numbers and not (schedule.releases_driver and self._is_driver_shared):
                self._measure_trial(condition, case.name, number, schedule)
                self._report_progress(scheduled)

    def _measure_check(self, condition: Condition, case: str, schedule: Schedule) -> Trial:
        return self._measure_trial(condition, case, len(self.get_condition_data(condition).list_trials(case)), schedule)

    def _measure_trial(self, condition: Condition, case: str, number: int, schedule: Schedule) -> Trial:
        """Run `schedule` until an attempt is valid or the retries are used up. Store every attempt; return the last."""
        trial_id = TrialId(condition.name, case, number, self.run.manifest.segment_count - 1)
        retry_delays_s, wrong_start_count = list(_RETRY_DELAYS_S), 0
        while True:
            trial, outside_change = self._run_schedule(schedule, condition)
            interference = outside_change or trial.info.interference
            info = msgspec.structs.replace(trial.info, trial_id=trial_id, schedule=schedule, interference=interference)
            trial = replace(trial, info=info)
            self.directory.add_trial(self.run, trial)
            if outside_change:
                # Setting it again would override an administrator.
                raise GpuError(
                    f"GPU settings were changed from outside during {condition.name} {case}: {outside_change}"
                )
            self._gpu.settings_manager.refresh_journal()
            if schedule.releases_driver:
                self._controller.reapply_pins()
            if not trial.exclusion_reason:
                return trial
            self._listener.warn(f"{condition.name} {case}: a trial was excluded: {trial.exclusion_reason}")
            if not trial.info.interference:
                if (wrong_start_count := wrong_start_count + 1) == _MAX_START_ATTEMPTS:
                    return trial
            elif retry_delays_s:
                self._gpu.sleep(retry_delays_s.pop(0))
            elif schedule.releases_driver:
                self._is_driver_shared = True
                self._listener.warn("another client keeps the driver loaded, so the remaining cold starts are skipped")
                return trial
            else:
                raise GpuError(f"{trial.exclusion_reason} in every attempt; stop it, or choose another device")

    def _run_schedule(
        self, schedule: Schedule, condition: Condition, attempts_left: int = _MAX_WORKER_ATTEMPTS
    ) -> tuple[Trial, str | None]:
        """Return the trial, and a description of any setting that was changed from outside during it."""
        targets = self.run_schedule.functions.targets if self._gpu.source == "hardware" else {}
        try:
            trial = self._gpu.run(schedule.replace_workloads(targets), condition.no_boost)
            return trial, self._controller.find_outside_change(trial)
        except WorkerError as error:
            self._gpu.stop_processes()
            if attempts_left == 1:
                raise
            self._listener.warn(f"{error}; starting another")
        self._controller.reapply_pins()
        return self._run_schedule(schedule, condition, attempts_left - 1)

    def _report_progress(self, current: ScheduledCase) -> None:
        if self._gpu.source == "simulated":
            self._listener.report_progress(current, None)
            return
        later_keys = set(self.run.manifest.missing_cases) - {current.key}
        later_cases = [scheduled for scheduled in self.run_schedule.cases if scheduled.key in later_keys]
        elapsed_s = (self._gpu.get_time_ns() - self._case_begin_ns) / NS_PER_S
        left_s = max(self._estimate_duration_s([current]) - elapsed_s, 0) + self._estimate_duration_s(later_cases)
        self._listener.report_progress(current, left_s)

    def _estimate_duration_s(self, cases: Sequence[ScheduledCase]) -> float:
        cool_downs_s = {condition: self._estimate_cool_down_s(condition) for condition in dict(cases)}
        return sum(case.fixed_s + case.cool_down_count * cool_downs_s[condition] for condition, case in cases)

    def _estimate_cool_down_s(self, condition: Condition) -> float:
        condition_data = self.get_condition_data(condition)
        if not condition_data.list_trials(CALIBRATION_CASE):
            return _DEFAULT_COOL_DOWN_S if condition.no_boost else 0.0
        calibration = condition_data.calibration
        return calibration.settle_s + calibration.rise_s if calibration.falls else 0.0


def read_system_info() -> dict[str, str]:
    return {
        "os": platform.system(),
        "release": platform.release(),
        "machine": platform.machine(),
        "python": platform.python_version(),
    }


def read_variables() -> dict[str, str]:
    """Return the environment variables that can affect a measurement, without UUIDs."""
    return {name: _UUID.sub(r"\1-<uuid>", os.environ[name]) for name in _VARIABLES if name in os.environ}


@contextmanager
def open_session(run_schedule: RunSchedule) -> Iterator[GpuSession]:
    """Yield the real or simulated GPU. A termination signal raises KeyboardInterrupt, so that settings are restored."""
    with interrupt_on_termination(), _open_gpu(run_schedule) as gpu:
        yield gpu


class _StandIns(UserDict[Workload, Workload]):
    """Has a stand-in for every function, because an experiment's code can use one that the plan does not name."""

    def __init__(self, plan: Plan) -> None:
        super().__init__()
        self._plan = plan

    def __contains__(self, function: object) -> bool:
        return True

    def __missing__(self, function: Workload) -> Workload:
        return self._plan.get_stand_in(function)


def _open_gpu(run_schedule: RunSchedule) -> AbstractContextManager[GpuSession]:
    options = run_schedule.options
    if options.simulate is None:
        return open_hardware_session(options.device or None, options.allow_changes)
    from ramp_study.backends.simulator.session import open_simulated_session
    from ramp_study.runner.profile_from_run import load_or_fit_profile

    profile = load_or_fit_profile(options.simulate)
    return open_simulated_session(profile, run_schedule.seed, options.allow_changes, _StandIns(run_schedule.plan))


def start_runner(
    run_schedule: RunSchedule, cases: Sequence[ScheduledCase], gpu: GpuSession, listener: ProgressListener
) -> Runner:
    """Create the run directory for `cases` and their prerequisites, or reopen it to resume."""
    for line in (*gpu.recovery_messages, *gpu.sensors.notes):
        listener.warn(line)
    if gpu.source == "hardware":
        # Only the worker can import and call a function. One that fails must do so before anything is measured.
        for target in run_schedule.functions.targets.values():
            gpu.run(Schedule((Work(workload=target, duration_s=_FUNCTION_CHECK_S),), poll=False), no_boost=False)
    output_directory = run_schedule.options.output_directory
    if run_schedule.options.resume and output_directory:
        directory = RunDirectory(output_directory)
        run = directory.read()
        _check_same_gpu(run.manifest, gpu, output_directory)
        if not _describe_sensors(run_schedule, gpu).can_verify_cold_driver:
            run.manifest.sensors = msgspec.structs.replace(run.manifest.sensors, can_verify_cold_driver=False)
        runner = Runner(run_schedule, gpu, directory, run, listener)
        runner.begin_segment()
        return runner
    started = datetime.now(UTC)
    directory = RunDirectory(output_directory or make_default_path(gpu.gpu_info.name, started))
    run = Run(make_manifest(run_schedule, cases, gpu, started))
    directory.create(run.manifest)
    return Runner(run_schedule, gpu, directory, run, listener)


def make_manifest(
    run_schedule: RunSchedule, cases: Sequence[ScheduledCase], gpu: GpuSession, started: datetime
) -> Manifest:
    keys, pending = set(), list(cases)
    while pending:
        if (scheduled := pending.pop()).key not in keys:
            keys.add(scheduled.key)
            pending += run_schedule.list_prerequisites(scheduled)
    condition_names = {scheduled.condition.name for scheduled in run_schedule.cases}
    return Manifest(
        tool_version=__version__,
        source=gpu.source,
        started=started.isoformat(timespec="seconds"),
        label=run_schedule.options.label,
        seed=run_schedule.seed,
        plan=run_schedule.plan,
        conditions=sorted(condition_names, key=lambda name: (name != "default", name != "no-boost", name)),
        gpu_info=gpu.gpu_info,
        sensors=_describe_sensors(run_schedule, gpu),
        system=read_system_info(),
        variables=read_variables() if gpu.source == "hardware" else {},
        cases=[scheduled.key for scheduled in run_schedule.cases if scheduled.key in keys],
    )


def _describe_sensors(run_schedule: RunSchedule, gpu: GpuSession) -> SensorInfo:
    """Return `gpu.sensors`, with what limits the starts from a cold driver if `run_schedule` has any."""
    modes = {gpu.gpu_info.persistence, *(scheduled.condition.persistence for scheduled in run_schedule.cases)}
    if False not in modes or not run_schedule.plan.context.cycles:
        return gpu.sensors
    if gpu.gpu_info.release_hazard:
        note = f"No start from a cold driver was measured: {RELEASE_HAZARD_DESCRIPTIONS[gpu.gpu_info.release_hazard]}."
    elif gpu.gpu_info.display_clients:
        note = "A graphics client kept the driver loaded, so no start from a cold driver was measured."
    elif reason := gpu.get_cold_driver_unverifiable_reason():
        note = f"Start-up times with persistence off may be those of a loaded driver: {reason}."
    else:
        return msgspec.structs.replace(gpu.sensors, can_verify_cold_driver=True)
    return msgspec.structs.replace(gpu.sensors, notes=(*gpu.sensors.notes, note))


def _check_same_gpu(stored: Manifest, gpu: GpuSession, directory: Path) -> None:
    values: list[tuple[str, object, object]] = [("source", stored.source, gpu.source)]
    for name, title in _RESUME_FIELDS.items():
        values.append((title, getattr(stored.gpu_info, name), getattr(gpu.gpu_info, name)))
    if gpu.source == "hardware":
        values.append((BOOST_VARIABLE, stored.variables.get(BOOST_VARIABLE), read_variables().get(BOOST_VARIABLE)))
    for title, stored_value, current_value in values:
        if stored_value != current_value:
            raise InputError(
                f"cannot resume {directory}: its {title} was {stored_value}, and is now {current_value}; "
                "start a new run"
            )
