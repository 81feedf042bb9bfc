"""Plans: how much of each experiment a run measures."""

import re
import tomllib
from collections.abc import Callable, Mapping
from contextlib import suppress
from importlib.resources import files
from pathlib import Path
from typing import Annotated, Any, Final, Literal

import msgspec

from ramp_study.core.errors import InputError
from ramp_study.core.units import parse_duration_within
from ramp_study.core.workloads import HEAVY_WORKLOAD, LIGHT_WORKLOAD, Workload, get_workload_spec

MAX_COUNT, MAX_LIST_LENGTH = 1000, 100
Count = Annotated[int, msgspec.Meta(ge=0, le=MAX_COUNT)]
Seconds = float
Gap = Seconds | Literal["past-hold"]
PAST_HOLD: Final = "past-hold"  # a gap that each condition derives from its calibrated hold time
SectionTypeFinder = Callable[[str], type[msgspec.Struct] | None]

BUILT_IN_PLANS = ("quick", "standard")
_MIN_DURATION_S, _MAX_GAP_S, _MAX_LOAD_S = 20e-6, 3600.0, 120.0
_MAX_FILE_BYTES = 1 << 20
_MAX_NESTING_DEPTH = 32
# Searched before parsing, because tomllib takes quadratic time and memory for a dotted key.
_DEEP_KEY = re.compile(rf"""(?:\.[ \t]*+(?:[\w-]++|"[^"\n]*+"|'[^'\n]*+')[ \t]*+){{{_MAX_NESTING_DEPTH}}}""")

# A file has `gaps = ["200ms"]` where the struct has `gaps_s = (0.2,)`.
_MAX_DURATIONS_S = {
    **dict.fromkeys(("gap", "gaps", "watch"), _MAX_GAP_S),
    **dict.fromkeys(("busy", "durations", "sustain", "load"), _MAX_LOAD_S),
}
_WORKLOAD_PATH = re.compile(r".*\.workloads?|idle\.(ramps|traffic_workloads)|throttle\.cycles")


class _Section(msgspec.Struct, frozen=True, kw_only=True, forbid_unknown_fields=True):
    pass


class TrafficPattern(_Section, frozen=True, kw_only=True):
    busy_s: Seconds = msgspec.field(name="busy_s")
    gap_s: Seconds = msgspec.field(name="gap_s")


class IdlePlan(_Section, frozen=True, kw_only=True):
    ramps: dict[Workload, Count] = msgspec.field(name="ramps", default_factory=dict)
    observation_s: Seconds = msgspec.field(name="watch_s", default=20.0)
    workloads: tuple[Workload, ...] = msgspec.field(name="workloads", default=(LIGHT_WORKLOAD,))
    gaps_s: tuple[Gap, ...] = msgspec.field(name="gaps_s", default=())
    durations_s: tuple[Seconds, ...] = msgspec.field(name="durations_s", default=(0.001, 0.01, 0.1, 0.3))
    traffic: tuple[TrafficPattern, ...] = msgspec.field(name="traffic", default=())
    traffic_workloads: tuple[Workload, ...] | None = msgspec.field(name="traffic_workloads", default=None)
    sustain_s: Seconds | None = msgspec.field(name="sustain_s", default=None)
    repeats: Count = msgspec.field(name="repeats", default=3)
    cell_repeats: Count | None = msgspec.field(name="cell_repeats", default=None)

    @property
    def fixed_gaps_s(self) -> list[float]:
        return [gap for gap in self.gaps_s if gap != PAST_HOLD]

    def get_cell_repeats(self) -> int:
        return self.repeats if self.cell_repeats is None else self.cell_repeats

    def get_traffic_workloads(self) -> tuple[Workload, ...]:
        return self.workloads if self.traffic_workloads is None else self.traffic_workloads


class ContextPlan(_Section, frozen=True, kw_only=True):
    cycles: Count = msgspec.field(name="cycles", default=0)


class ThrottlePlan(_Section, frozen=True, kw_only=True):
    cycles: dict[Workload, Count] = msgspec.field(name="cycles", default_factory=dict)
    load_s: Seconds = msgspec.field(name="load_s", default=1.5)
    gaps_s: tuple[Seconds, ...] = msgspec.field(name="gaps_s", default=())
    workload: Workload = msgspec.field(name="workload", default=HEAVY_WORKLOAD)  # around `gaps_s`
    repeats: Count = msgspec.field(name="repeats", default=3)


class SensorPlan(_Section, frozen=True, kw_only=True):
    repeats: Count = msgspec.field(name="repeats", default=0)
    traffic: tuple[TrafficPattern, ...] = msgspec.field(name="traffic", default=())
    # For NVML's error under load, and for the overhead of cycle samples.
    workload: Workload = msgspec.field(name="workload", default=HEAVY_WORKLOAD)


class GovernorPlan(_Section, frozen=True, kw_only=True):
    bisections: Annotated[int, msgspec.Meta(ge=0, le=8)] = msgspec.field(name="bisections", default=0)
    patterns: Count = msgspec.field(name="patterns", default=0)


class Plan(_Section, frozen=True, kw_only=True):
    name: str = msgspec.field(name="name", default="")
    # The experiments that a no-boost condition repeats if the run also has that condition without no-boost.
    no_boost: Literal["idle", "all"] = msgspec.field(name="no_boost", default="idle")
    idle: IdlePlan = msgspec.field(name="idle", default=IdlePlan())
    context: ContextPlan = msgspec.field(name="context", default=ContextPlan())
    throttle: ThrottlePlan = msgspec.field(name="throttle", default=ThrottlePlan())
    sensor: SensorPlan = msgspec.field(name="sensor", default=SensorPlan())
    governor: GovernorPlan = msgspec.field(name="governor", default=GovernorPlan())
    # By user experiment, as JSON values, so that a stored run opens without that experiment.
    user_sections: dict[str, dict[str, Any]] = msgspec.field(name="user_sections", default_factory=dict)

    def __post_init__(self) -> None:
        if self.governor != GovernorPlan() and not self.idle.ramps.get(LIGHT_WORKLOAD):
            raise ValueError("the governor is fitted to cold ramps, so it needs idle.ramps = { spin = 8 } or more")
        try:
            self.list_workloads()
        except InputError as error:
            raise ValueError(str(error)) from None

    def get_section[Section: msgspec.Struct](self, name: str, section_type: type[Section]) -> Section:
        """Return the section of the user experiment `name`."""
        return msgspec.convert(self.user_sections[name], section_type)

    def list_workloads(self) -> list[Workload]:
        """Return each workload that this plan names. Raise InputError for an invalid name."""
        workloads: dict[Workload, Workload] = {}
        _map_workloads(
            msgspec.to_builtins(self), "", lambda name: workloads.setdefault(name, get_workload_spec(name).name)
        )
        return list(workloads)

    def map_workloads(self, function: Callable[[Workload], Workload]) -> "Plan":
        """Return this plan with each workload that it names replaced by `function` of it."""
        return convert_table(_map_workloads(msgspec.to_builtins(self), "", function), Plan)

    def get_stand_in(self, function: Workload) -> Workload:
        """Return the built-in workload that the simulator runs instead of a user's function."""
        is_heavy = function in self.throttle.cycles or function == self.throttle.workload
        return HEAVY_WORKLOAD if is_heavy else LIGHT_WORKLOAD


BUILT_IN_KEYS = frozenset(Plan.__struct_encode_fields__)


def _map_workloads(value: Any, path: str, function: Callable[[Workload], Workload]) -> Any:
    is_workload = bool(_WORKLOAD_PATH.fullmatch(path))
    if isinstance(value, dict):
        if is_workload:
            return {_map_workloads(key, path, function): item for key, item in value.items()}
        return {key: _map_workloads(item, f"{path}.{key}".lstrip("."), function) for key, item in value.items()}
    if isinstance(value, list | tuple):
        items = [_map_workloads(item, path, function) for item in value]
        return _remove_duplicates(items) if is_workload else items
    try:
        return function(value) if is_workload and isinstance(value, str) else value
    except InputError as error:
        raise InputError(f"{error} (at {path.removeprefix('user_sections.')})") from None


def _remove_duplicates[Item](items: list[Item]) -> list[Item]:
    return [item for index, item in enumerate(items) if item not in items[:index]]


def load_plan(name: str, find_section_type: SectionTypeFinder = lambda _: None) -> Plan:
    """Return a built-in plan, or the one in the TOML file `name`.

    `find_section_type` returns the type of a user experiment's section, or None if there is no such experiment.
    """
    if name in BUILT_IN_PLANS:
        table = tomllib.loads(files(__package__).joinpath(f"plans/{name}.toml").read_text())
    else:
        table = read_toml(Path(name), f"plan (or use {' or '.join(BUILT_IN_PLANS)})")
    try:
        user_sections = {
            key: _parse_user_section(key, table.pop(key), find_section_type(key))
            for key in list(table)
            if key not in BUILT_IN_KEYS - {"user_sections"}
        }
        values = _parse_durations(table, "", _MAX_DURATIONS_S)
        plan = convert_table({"name": Path(name).stem, **values, "user_sections": user_sections}, Plan)
    except InputError as error:
        raise InputError(f"{name}: {error}") from None
    # A plan that sets only idle.watch requests the calibration trial, which gives the idle and busy clocks.
    if not _has_experiment(plan) and "watch" not in table.get("idle", {}):
        raise InputError(f"{name}: the plan is empty; give it an experiment, such as idle.ramps = {{ spin = 8 }}")
    return plan


def _parse_user_section(name: str, table: object, section_type: type[msgspec.Struct] | None) -> Any:
    """Return `table` as the JSON values of a `section_type`, with its defaults."""
    if section_type is None:
        raise InputError(
            f"unknown section `{name}`; the built-in ones are idle, context, throttle, sensor and governor, "
            "and no installed package or conftest.py has an experiment of that name"
        )
    if not isinstance(table, dict):
        raise InputError(f"`{name}` must be a section: write [{name}]")
    _, schemas = msgspec.json.schema_components([section_type])
    keys = {key for schema in schemas.values() for key in schema.get("properties", ())}
    max_durations_s = {key.removesuffix("_s"): _MAX_GAP_S for key in keys if key.endswith("_s")}
    try:
        values = _parse_durations(table, name, max_durations_s, keeps_duplicates=True)
        if unknown_keys := values.keys() - set(section_type.__struct_encode_fields__):
            raise InputError(f"unknown field `{min(unknown_keys)}`")
        return msgspec.json.decode(msgspec.json.encode(convert_table(values, section_type)))
    except InputError as error:
        raise InputError(f"[{name}]: {error}") from None


def _has_experiment(plan: Plan) -> bool:
    idle, throttle = plan.idle, plan.throttle
    has_grid = idle.get_cell_repeats() and idle.workloads and idle.gaps_s and idle.durations_s
    has_traffic = idle.repeats and idle.get_traffic_workloads() and idle.traffic
    has_throttle_gaps = throttle.repeats and throttle.gaps_s
    counts = (*idle.ramps.values(), *throttle.cycles.values(), plan.context.cycles, plan.sensor.repeats)
    return bool(has_grid or has_traffic or has_throttle_gaps or any(counts) or plan.user_sections)


def parse_gap(name: str, value: str | float) -> Gap:
    """Return the grid's gap `value` in seconds, or PAST_HOLD. Errors call it `name`."""
    return PAST_HOLD if value == PAST_HOLD else parse_duration_within(name, value, _MIN_DURATION_S, _MAX_GAP_S)


def parse_load_duration_s(name: str, value: str | float) -> float:
    """Return the load duration `value` in seconds. Errors call it `name`."""
    return parse_duration_within(name, value, _MIN_DURATION_S, _MAX_LOAD_S)


def _parse_durations(
    value: Any, path: str, max_durations_s: Mapping[str, float], keeps_duplicates: bool = False
) -> Any:
    """Return `value` with each key of `max_durations_s` given the suffix `_s`, and its value in seconds."""
    key = path.rpartition(".")[2]
    if isinstance(value, dict) and not _WORKLOAD_PATH.fullmatch(path):
        if suffixed_keys := [name for name in value if name.endswith("_s")]:
            raise InputError(f"unknown key {suffixed_keys[0]}; durations carry their own unit, as in gap = '2s'")
        return {
            f"{name}_s" if name in max_durations_s else name: _parse_durations(
                item, f"{path}.{name}".lstrip("."), max_durations_s, keeps_duplicates
            )
            for name, item in value.items()
        }
    if isinstance(value, list):
        if len(value) > MAX_LIST_LENGTH:
            raise InputError(f"{key} has {len(value)} entries; the limit is {MAX_LIST_LENGTH}")
        items = [_parse_durations(item, path, max_durations_s, keeps_duplicates) for item in value]
        return items if keeps_duplicates else _remove_duplicates(items)
    if key not in max_durations_s or (path, value) == ("idle.gaps", PAST_HOLD):
        return value
    return parse_duration_within(key, str(value), _MIN_DURATION_S, max_durations_s[key])


def read_toml(path: Path, description: str) -> dict[str, Any]:
    """Return the table in the TOML file `path`. Errors call the file a `description`."""
    try:
        if path.stat().st_size > _MAX_FILE_BYTES:
            raise InputError(f"{path} is over 1 MiB, too large for a {description}")
        text = path.read_text(encoding="utf-8-sig")
        with suppress(RecursionError):
            if not _DEEP_KEY.search(text) and _get_nesting_depth(table := tomllib.loads(text)) <= _MAX_NESTING_DEPTH:
                return table
        raise InputError(f"{path} is nested more than {_MAX_NESTING_DEPTH} levels deep, too deep for a {description}")
    except OSError as error:
        raise InputError(f"cannot read {path} as a {description}: {error.strerror}") from None
    except ValueError as error:
        raise InputError(f"{path} is not UTF-8 TOML: {error}") from None


def _get_nesting_depth(value: object) -> int:
    if isinstance(value, dict):
        value = list(value.values())
    return 1 + max(map(_get_nesting_depth, value), default=0) if isinstance(value, list) else 0


def convert_table[Parsed](table: dict[str, Any], target_type: type[Parsed]) -> Parsed:
    """Return `table` as a `target_type`, or raise InputError with the key that is invalid."""
    try:
        return msgspec.convert(table, target_type)
    except msgspec.ValidationError as error:
        raise InputError(str(error).replace("$.", "")) from None
