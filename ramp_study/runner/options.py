"""The options of a run, and the schedule of cases that they resolve to."""

import importlib.machinery
import importlib.util
import secrets
import symtable
import sys
import zlib
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import NamedTuple

import msgspec
import numpy as np

from ramp_study import __version__
from ramp_study.core.conditions import DEFAULT, NO_BOOST, SETTINGS_MATRIX, Condition, parse_condition
from ramp_study.core.errors import InputError
from ramp_study.core.plan import (
    BUILT_IN_PLANS,
    MAX_LIST_LENGTH,
    Plan,
    load_plan,
    parse_gap,
    parse_load_duration_s,
)
from ramp_study.core.workloads import Workload, get_workload_spec
from ramp_study.experiments.base import Case, format_workload_id
from ramp_study.experiments.calibration import CALIBRATION_CASE
from ramp_study.experiments.idle_map import list_shared_burst_cases
from ramp_study.experiments.registry import find_section_type, list_experiments, list_missing_experiments
from ramp_study.storage.run_directory import RunDirectory

_DEFAULT_PLAN = "quick"
_MAX_SEED = 2**53  # exact in any JSON reader


@dataclass(frozen=True, kw_only=True)
class RunOptions:
    """The options of `ramp-study run`, which are also pytest's."""

    plan: str | None = None
    conditions: tuple[str, ...] = ()
    # Each of these three replaces one axis of the plan's grid. Durations are text such as "200ms", or seconds.
    gaps: tuple[str | float, ...] = ()
    durations: tuple[str | float, ...] = ()
    workloads: tuple[str, ...] = ()
    device: str | None = None
    simulate: str | None = None
    seed: int | None = None
    output_directory: Path | None = None
    label: str | None = None
    resume: bool = False
    allow_changes: bool = False


class UserFunctions:
    """The location of each function that is a workload. A run stores a file's name only, never its directory."""

    def __init__(self) -> None:
        self.targets: dict[Workload, str] = {}  # by stored name: MODULE:FUNCTION, or FILE.py:FUNCTION with a full path

    def add(self, workload: Workload, directory: Path) -> Workload:
        """Return the name to store for `workload`, whose FILE.py is relative to `directory`. Raise if it is missing."""
        if not get_workload_spec(workload).is_user_function:
            return workload
        location, _, function_name = workload.rpartition(":")
        name = target = workload
        if location.endswith(".py"):
            path: Path | None = (directory / Path(location).expanduser()).resolve()
            name, target = f"{Path(location).name}:{function_name}", f"{path}:{function_name}"
        else:
            path = _find_module_source(location)
        if path:
            _check_defines(path, function_name.partition(".")[0])
        for other_name, other_target in self.targets.items():
            if format_workload_id(other_name) == format_workload_id(name) and other_target != target:
                raise InputError(f"{other_target} and {target} would have the same name in the run; rename one")
        self.targets[name] = target
        return name


def _find_module_source(module_name: str) -> Path | None:
    """Return the source file of a module, or None if it has none. Raise if its top-level package is not installed.

    Nothing is imported: the module may create a CUDA context, which only the worker may have.
    """
    name, *submodule_names = module_name.split(".")
    spec = importlib.machinery.PathFinder.find_spec(name, [str(Path.cwd()), *sys.path])
    if not spec and name in sys.modules:  # the worker decides whether it can import that too
        return None
    if not (spec := spec or (importlib.util.find_spec(name) if name else None)):
        raise InputError(f"cannot import {module_name}: there is no such module in the working directory or installed")
    for submodule_name in submodule_names:
        # Under its bare name, because a namespace package would otherwise look up its parent in sys.modules.
        search_paths = list(spec.submodule_search_locations or ())
        if not (spec := importlib.machinery.PathFinder.find_spec(submodule_name, search_paths)):
            if not search_paths:  # a module can create submodules when it is imported, as `os` does
                return None
            raise InputError(f"cannot import {module_name}: its package has no module {submodule_name}")
    return Path(spec.origin) if spec.origin and spec.origin.endswith(".py") else None


def _check_defines(path: Path, name: str) -> None:
    """Raise unless the Python file `path` compiles and may define the global `name`."""
    try:
        source = importlib.util.decode_source(path.read_bytes())
        names = set(symtable.symtable(source, path.name, "exec").get_identifiers())
    except OSError as error:
        raise InputError(f"cannot read {path}: {error.strerror}") from None
    except (SyntaxError, ValueError) as error:
        raise InputError(f"cannot import {path}: {error}") from None
    if name not in names and not any(text in source for text in ("import *", "__getattr__", "globals()")):
        raise InputError(f"{path} has no function {name}")


class ScheduledCase(NamedTuple):
    condition: Condition
    case: Case

    @property
    def key(self) -> str:
        return f"{self.condition.name}/{self.case.name}"


@dataclass(frozen=True)
class RunSchedule:
    options: RunOptions
    plan: Plan
    seed: int
    cases: list[ScheduledCase]  # in the order of the run
    finished_keys: frozenset[str] = frozenset()  # the keys of the cases that were measured before the run was resumed
    functions: UserFunctions = field(default_factory=UserFunctions)

    def list_prerequisites(self, scheduled: ScheduledCase) -> list[ScheduledCase]:
        names = {CALIBRATION_CASE, *scheduled.case.prerequisites} - {scheduled.case.name}
        return [other for other in self.cases if other.case.name in names and other.condition == scheduled.condition]


def make_rng(seed: int, purpose: str) -> np.random.Generator:
    """Return a separate stream for each `purpose`, so that selecting or resuming cases changes no other's draws."""
    return np.random.default_rng([seed, zlib.crc32(purpose.encode())])


def make_run_schedule(options: RunOptions) -> RunSchedule:
    """Validate `options`, and return the cases to measure. This does not open the GPU."""
    if options.seed is not None and not 0 <= options.seed < _MAX_SEED:
        raise InputError(f"seed {options.seed} is outside 0 to 2^53")
    if options.label is not None and not options.label.isprintable():
        raise InputError(f"label {options.label!r} must be printable text on one line")
    if options.simulate and options.device not in (None, "0"):
        raise InputError(f"the simulator has only device 0, not {options.device!r}")
    conditions = list(dict.fromkeys(map(parse_condition, options.conditions)))
    if options.resume:
        return _make_resumed_schedule(options, conditions)
    if options.output_directory:
        RunDirectory(options.output_directory).check_unused()
    functions = UserFunctions()
    plan = _apply_grid_options(_load_plan(options.plan or _DEFAULT_PLAN, functions), options, functions)
    seed = secrets.randbelow(2**31) if options.seed is None else options.seed
    conditions = conditions or [DEFAULT, NO_BOOST, *(SETTINGS_MATRIX if options.allow_changes else ())]
    return RunSchedule(options, plan, seed, schedule_cases(plan, conditions, seed), functions=functions)


def _load_plan(name: str, functions: UserFunctions) -> Plan:
    plan = load_plan(name, find_section_type)
    try:
        return plan.map_workloads(partial(functions.add, directory=Path(name).parent))
    except InputError as error:
        raise InputError(f"{name}: {error}") from None


def _apply_grid_options(plan: Plan, options: RunOptions, functions: UserFunctions) -> Plan:
    """Return `plan` with the grid's axes that `options` gives. An axis that both leave empty is the default plan's."""
    if not (options.gaps or options.durations or options.workloads):
        return plan
    if max(map(len, (options.gaps, options.durations, options.workloads))) > MAX_LIST_LENGTH:
        raise InputError(f"a grid has at most {MAX_LIST_LENGTH} gaps, durations and workloads each")
    gaps = dict.fromkeys(parse_gap("gap", gap) for gap in options.gaps)
    durations_s = dict.fromkeys(parse_load_duration_s("duration", duration) for duration in options.durations)
    workloads = dict.fromkeys(functions.add(workload, Path.cwd()) for workload in options.workloads)
    idle, default = plan.idle, load_plan(_DEFAULT_PLAN).idle
    idle = msgspec.structs.replace(
        idle,
        gaps_s=tuple(gaps) or idle.gaps_s or default.gaps_s,
        durations_s=tuple(durations_s) or idle.durations_s or default.durations_s,
        workloads=tuple(workloads) or idle.workloads or default.workloads,
        # The governor's model is checked on the plan's traffic, so that keeps its workloads.
        traffic_workloads=idle.get_traffic_workloads() if workloads else idle.traffic_workloads,
        cell_repeats=idle.cell_repeats if idle.get_cell_repeats() else 1,
    )
    return msgspec.structs.replace(plan, idle=idle)


def _make_resumed_schedule(options: RunOptions, requested_conditions: list[Condition]) -> RunSchedule:
    if not options.output_directory:
        raise InputError("resuming needs the run's directory, given as the output directory")
    stored, functions = RunDirectory(options.output_directory).read_manifest(), UserFunctions()
    plan, conditions = stored.plan, [parse_condition(name) for name in stored.conditions]
    # The built-in plans change between releases.
    is_same_built_in = options.plan in BUILT_IN_PLANS and options.plan == plan.name
    if options.plan and not (is_same_built_in and stored.tool_version != __version__):
        plan = msgspec.structs.replace(_load_plan(options.plan, functions), name=plan.name)
    for description, requested, stored_value in (
        ("plan", _apply_grid_options(plan, options, functions), stored.plan),
        ("seed", options.seed, stored.seed),
        ("label", options.label, stored.label),
        ("set of conditions", set(requested_conditions) or None, set(conditions)),
    ):
        if requested is not None and requested != stored_value:
            raise InputError(
                f"cannot resume {options.output_directory} with another {description}; leave that option out"
            )
    if missing_names := list_missing_experiments(stored.plan):
        raise InputError(
            f"cannot resume {options.output_directory}: no installed package or conftest.py provides its experiment "
            f"{missing_names[0]}"
        )
    # Only the user's own options may decide what code runs, never a stored run.
    for workload in stored.plan.list_workloads():
        if get_workload_spec(workload).is_user_function and workload not in functions.targets:
            raise InputError(
                f"cannot resume {options.output_directory} without locating its workload {workload}; "
                "give the same plan and grid options as when it started"
            )
    stored_keys = set(stored.cases)
    candidates = schedule_cases(stored.plan, conditions, stored.seed, list(list_shared_burst_cases(stored.plan)))
    cases = [scheduled for scheduled in candidates if scheduled.key in stored_keys]
    return RunSchedule(options, stored.plan, stored.seed, cases, frozenset(stored.finished_cases), functions)


def schedule_cases(
    plan: Plan, conditions: Sequence[Condition], seed: int, extra_cases: Iterable[Case] = ()
) -> list[ScheduledCase]:
    """Return the cases in a random order. A condition's stay together: changing it costs a process or a setting."""
    schedule = []
    for condition in sorted(conditions, key=lambda condition: make_rng(seed, f"order {condition.name}").random()):
        has_reference = condition.no_boost and msgspec.structs.replace(condition, no_boost=False) in conditions
        cases = [
            case
            for experiment in list_experiments(plan)
            if experiment.repeats_under_no_boost or not has_reference or plan.no_boost == "all"
            for case in experiment.list_cases(plan)
        ]
        schedule += sorted(
            (ScheduledCase(condition, case) for case in (*cases, *extra_cases)),
            key=lambda scheduled: (scheduled.case.stage, make_rng(seed, f"order {scheduled.key}").random()),
        )
    return schedule
