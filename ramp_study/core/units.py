"""Parsing and formatting of durations."""

import re

from ramp_study.core.errors import InputError

NS_PER_S = 1_000_000_000
_SECONDS_PER_UNIT = {"us": 1e-6, "µs": 1e-6, "μs": 1e-6, "ms": 1e-3, "s": 1.0, "min": 60.0, "h": 3600.0}
_DURATION = re.compile(rf"\s*(\d+\.?\d*|\.\d+)\s*({'|'.join(_SECONDS_PER_UNIT)})\s*")


def parse_duration_s(text: str) -> float:
    match = _DURATION.fullmatch(text.lower())
    if not match:
        raise InputError(f"{text!r} is not a duration; write it like 200ms, 1.5s, 2min or 1h")
    return round(float(match[1]) * _SECONDS_PER_UNIT[match[2]], 9)


def parse_duration_within(name: str, value: str | float, min_s: float, max_s: float) -> float:
    """Return the parameter `name`, given as seconds or as text such as "200ms", in seconds."""
    try:
        seconds = parse_duration_s(value) if isinstance(value, str) else float(value)
    except InputError as error:
        raise InputError(f"{name}: {error}") from None
    if not min_s <= seconds <= max_s:
        raise InputError(f"{name} {value} is outside {format_duration(min_s)} to {max_s / 60:g} min")
    return seconds


def format_duration(seconds: float) -> str:
    """Return `seconds` with three significant digits, in s, ms or µs."""
    rounded = float(f"{seconds:.3g}")
    if rounded == 0 or abs(rounded) >= 1:
        return f"{rounded:g} s"
    return f"{rounded * 1e3:g} ms" if abs(rounded) >= 1e-3 else f"{rounded * 1e6:g} µs"


def to_ns(seconds: float) -> int:
    return round(seconds * NS_PER_S)
