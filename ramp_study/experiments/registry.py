"""The built-in experiments, and those of users: from an entry point, or registered by a conftest.py."""

import re
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import replace
from functools import partial
from importlib.metadata import entry_points

import msgspec

from ramp_study.core.errors import InputError
from ramp_study.core.manifest import Run
from ramp_study.core.metric import Metric, register_metric_specs
from ramp_study.core.plan import BUILT_IN_KEYS, Plan
from ramp_study.core.schedule import Schedule, Step
from ramp_study.core.workloads import get_workload_spec
from ramp_study.experiments import context, governor, idle_map, idle_ramps, sensor, throttle
from ramp_study.experiments.base import Case, ConditionData, Experiment, Ramp, Random

ENTRY_POINT_GROUP = "ramp_study.experiments"
_BUILT_IN_EXPERIMENTS = tuple(
    module.EXPERIMENT for module in (idle_ramps, idle_map, context, throttle, governor, sensor)
)
_RESERVED_NAMES = BUILT_IN_KEYS | {"lock", "pin", "workload", "workloads"}  # lock-check and pin-check are cases
_EXPERIMENT_NAME = re.compile(r"[a-z][a-z0-9_]*")

_user_experiments: dict[str, Experiment] = {}
_installed_names: set[str] = set()  # those of `_user_experiments` that came from an entry point


def list_experiments(plan: Plan) -> list[Experiment]:
    """Return the built-in experiments, then the available ones among the user experiments that `plan` has."""
    return [*_BUILT_IN_EXPERIMENTS, *filter(None, map(find_user_experiment, plan.user_sections))]


def list_missing_experiments(plan: Plan) -> list[str]:
    """Return the names of the user experiments in `plan` that are neither installed nor registered."""
    return [name for name in plan.user_sections if not find_user_experiment(name)]


def list_experiment_notes(run: Run) -> list[str]:
    """Return a note for each experiment that `run` cannot show, and for each function that was simulated."""
    plan = run.manifest.plan
    notes = [
        f"The metrics of the experiment {name} are not shown: no installed package or conftest.py provides it."
        for name in list_missing_experiments(plan)
    ]
    if run.manifest.source == "simulated":
        workloads = dict.fromkeys(workload for trial in run.trials for workload in trial.info.schedule.workloads)
        notes += [
            f"The simulator did not call {workload}: the built-in {plan.get_stand_in(workload)} workload stood in."
            for workload in workloads
            if get_workload_spec(workload).is_user_function
        ]
    return notes


def find_section_type(name: str) -> type[msgspec.Struct] | None:
    experiment = find_user_experiment(name)
    return experiment.section_type if experiment else None


def find_user_experiment(name: str) -> Experiment | None:
    """Return the user experiment `name`, or None. An entry point is imported only when its name is requested."""
    if name in _user_experiments:
        return _user_experiments[name]
    candidates = entry_points(group=ENTRY_POINT_GROUP, name=name)
    if len(targets := sorted({candidate.value for candidate in candidates})) > 1:
        raise InputError(f"the experiment {name} is installed as both {' and '.join(targets)}; uninstall one")
    for entry_point in candidates:
        origin = f"entry point {entry_point.value}"
        with attribute_errors(f"the experiment {name} ({origin})"):
            experiment = entry_point.load()
            if isinstance(experiment, Experiment) and experiment.name != name:
                raise InputError(f"its name is {experiment.name!r}, and must be that of its entry point")
        register_experiment(experiment, origin)
        _installed_names.add(name)
        return _user_experiments[name]
    return None


def register_experiment(experiment: object, origin: str) -> Callable[[], None]:
    """Add a user experiment and its metric specs. Return a function that removes them. Errors name `origin`."""
    if not isinstance(experiment, Experiment):
        raise InputError(f"{origin} gives a {type(experiment).__name__}, not a ramp_study.experiments.base.Experiment")
    name, cleanup = experiment.name, ExitStack()
    description = f"the experiment {name} ({origin})"
    with attribute_errors(description):
        if not _EXPERIMENT_NAME.fullmatch(name):
            raise InputError("its name must be lower-case letters, digits and underscores")
        if name in _RESERVED_NAMES or name in _user_experiments:
            raise InputError("its name is already in use")
        if not (isinstance(experiment.section_type, type) and issubclass(experiment.section_type, msgspec.Struct)):
            raise InputError("its section_type must be a subclass of msgspec.Struct")
        msgspec.json.schema(experiment.section_type)  # raises for a field type that a manifest cannot store
        experiment = replace(experiment, metric_specs=tuple(experiment.metric_specs))
        cleanup.callback(register_metric_specs(experiment.metric_specs))
    _user_experiments[name] = replace(
        experiment,
        list_cases=partial(_list_checked_cases, experiment, description),
        analyse=partial(_analyse_checked, experiment, description),
    )
    cleanup.callback(_user_experiments.pop, name)
    return cleanup.close


def can_analyse_in_workers() -> bool:
    """Return whether new processes find the same user experiments as this one, which a conftest.py's prevents.

    Imports every installed experiment, because this process needs the specs of the metrics that workers return.
    """
    for name in entry_points(group=ENTRY_POINT_GROUP).names:
        with suppress(InputError):  # reported by the worker whose run needs it
            find_user_experiment(name)
    return _user_experiments.keys() <= _installed_names


@contextmanager
def attribute_errors(description: str) -> Iterator[None]:
    """Turn an exception in a user's code into an InputError that starts with `description` of that code."""
    try:
        yield
    except (Exception, SystemExit) as error:
        cause = str(error) if isinstance(error, InputError) else f"{type(error).__name__}: {error}"
        raise InputError(f"{description} failed: {cause}") from error


def _list_checked_cases(experiment: Experiment, description: str, plan: Plan) -> list[Case]:
    with attribute_errors(description):
        cases = list(experiment.list_cases(plan))
        names: set[str] = set()
        for case in cases:
            if not re.fullmatch(rf"{experiment.name}(-[\w.:+-]+)?", case.name, re.ASCII):
                raise InputError(
                    f"the case name {case.name!r} must be {experiment.name}, optionally followed by a hyphen and "
                    "letters, digits or any of _.:+-"
                )
            if case.name in names:
                raise InputError(f"it has two cases named {case.name}")
            if unknown_names := set(case.prerequisites) - names:
                raise InputError(f"{min(unknown_names)}, a prerequisite of {case.name}, is not among its earlier cases")
            names.add(case.name)
    return [replace(case, generate_schedules=partial(_generate_checked_schedules, description, case)) for case in cases]


def _generate_checked_schedules(
    description: str, case: Case, condition_data: ConditionData, rng: Random
) -> Iterator[Schedule]:
    with attribute_errors(description):
        for schedule in case.generate_schedules(condition_data, rng):
            if not (isinstance(schedule, Schedule) and schedule.steps):
                raise InputError(f"{case.name} yielded {schedule!r}, not a Schedule with at least one step")
            # A Struct does not check its fields, and a trial that cannot be decoded would make the run unreadable.
            steps = msgspec.json.decode(msgspec.json.encode(schedule.steps, enc_hook=float), type=tuple[Step, ...])
            for workload in schedule.workloads:
                get_workload_spec(workload)
            yield Schedule(steps, bool(schedule.poll))


def _analyse_checked(experiment: Experiment, description: str, condition_data: ConditionData) -> list[Metric | Ramp]:
    """Return the results of `experiment` under a condition, or none if that has no trial of it."""
    if not (condition_data.list_trials(experiment.name) or condition_data.list_trials(group=experiment.name)):
        return []
    units = {spec.name: spec.unit for spec in experiment.metric_specs}
    with attribute_errors(description):
        results = list(experiment.analyse(condition_data))
        for result in results:
            if not isinstance(result, Metric | Ramp):
                raise InputError(f"analyse yielded a {type(result).__name__}, not a Metric or a Ramp")
            for metric in result.iterate_metrics() if isinstance(result, Ramp) else [result]:
                # With a misspelt name or another unit, a metric would escape its margin.
                if units.get(metric.name) != metric.unit:
                    raise InputError(f"its metric_specs do not declare {metric.name} in {metric.unit!r}")
    return results
