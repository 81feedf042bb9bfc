"""Profiles: the parameters of a simulated GPU."""

from importlib.resources import as_file, files
from pathlib import Path
from typing import Annotated, Literal

import msgspec

from ramp_study.analysis.governor import Governor, NonNegative, Positive, Throttle
from ramp_study.core.errors import InputError, RampStudyError
from ramp_study.core.plan import convert_table, read_toml

BUILT_IN_PROFILES = ("h100", "geforce")
Period = Annotated[float, msgspec.Meta(ge=0.01, le=10)]


class _Section(msgspec.Struct, frozen=True, kw_only=True, forbid_unknown_fields=True):
    pass


class Context(_Section, frozen=True, kw_only=True):
    boosts: bool = False  # an open context holds the ceiling, unless the boost is disabled
    timer_s: Period = 1.0  # the boost ends on this timer's second tick after the context
    create_s: Positive = 0.14
    process_start_s: Positive = 0.7
    cold_driver_s: Positive = 1.5  # extra start-up when nothing kept the driver loaded


class Nvml(_Section, frozen=True, kw_only=True):
    refresh_s: Annotated[float, msgspec.Meta(ge=0.01, le=1)] = 0.1  # the driver's limit is 1 s
    utilisation_window_s: Period = 0.2


class Power(_Section, frozen=True, kw_only=True):
    floor_w: Positive = 70
    ceiling_w: Positive = 120  # idle at the ceiling
    limit_w: Positive = 700


class Settings(_Section, frozen=True, kw_only=True):
    persistence: bool = True
    app_clocks: bool = True  # the driver has them
    setters: Literal["work", "not permitted", "ignored"] = "work"
    locked_mhz: Positive | None = None  # someone else's lock


class Profile(_Section, frozen=True, kw_only=True):
    name: str = "card"
    driver: str = "simulated"
    governor: Governor
    throttle: Throttle | None = None
    memory_mhz: Annotated[tuple[Positive, ...], msgspec.Meta(min_length=1)] = (2619,)
    timer_tick_ns: Annotated[int, msgspec.Meta(ge=1, le=10_000)] = 32
    context: Context = Context()
    nvml: Nvml = Nvml()
    power: Power = Power()
    settings: Settings = Settings()
    # The start and end of each interval in which another process uses the GPU.
    interference_intervals_s: tuple[tuple[NonNegative, NonNegative], ...] = msgspec.field(
        name="intrusions_s", default=()
    )


def load_profile(name: str) -> Profile:
    """Return the built-in profile `name`, or the one in that TOML file."""
    if name in BUILT_IN_PROFILES:
        with as_file(files(__package__) / "profiles" / f"{name}.toml") as path:
            return load_profile(str(path))
    table = read_toml(Path(name), f"simulator profile (or use {' or '.join(BUILT_IN_PROFILES)})")
    try:
        profile = convert_table(table, Profile)
    except RampStudyError as error:
        raise InputError(f"{name}: {error}") from None
    if profile.governor.floor_mhz > profile.governor.ceiling_mhz:
        raise InputError(f"{name}: governor.floor_mhz is above governor.ceiling_mhz")
    return profile
