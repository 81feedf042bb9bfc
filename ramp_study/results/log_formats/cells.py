"""Parses the cells of a log as numbers, clock event reasons and timestamps."""

import math
import re
from collections.abc import Callable
from datetime import date
from functools import lru_cache
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from ramp_study.analysis.trace import Floats

MISSING_VALUE, INVALID_VALUE = math.nan, math.inf
DAY_S = 86_400
TIME_UNITS_S = {"s": 1.0, "ms": 1e-3, "us": 1e-6, "ns": 1e-9, "min": 60.0}
# NVML's clock event reason bits, by the name of nvidia-smi's flag column.
REASON_BITS = {
    "applications_clocks_setting": 0x2,
    "sw_power_cap": 0x4,
    "hw_slowdown": 0x8,
    "sync_boost": 0x10,
    "sw_thermal_slowdown": 0x20,
    "hw_thermal_slowdown": 0x40,
    "hw_power_brake_slowdown": 0x80,
    "display_clock_setting": 0x100,
    "board_limit": 0x200,
    "reliability": 0x400,
}
_REASON_NAME_PATTERNS = {
    "applications_clocks_setting": "app",
    "sw_power_cap": "power.?(cap|limit)|pwr",
    "hw_slowdown": "hw.?slowdown",
    "sync_boost": "sync",
    "sw_thermal_slowdown": "therm|thrm",
    "hw_power_brake_slowdown": "brake",
    "board_limit": "board",
    "reliability": "reliab|vrel|vop",
}
# GPU-Z's PerfCap Reason: Pwr, Thrm, VRel and VOp. Its bit 16 means idle.
_PERFCAP_BITS = {1: "sw_power_cap", 2: "sw_thermal_slowdown", 4: "reliability", 8: "reliability"}

_MISSING_CELL = re.compile(r"|-+|n/?a|nan|null|none|#n/a|\[.*\]")
_NUMBER = re.compile(r"(\d{1,3}(?:[ ',.]\d{3})+(?=[.,]\d|\s*mhz)|\d+)(?:[.,](\d*))?(e[+-]?\d\d?)?\s*(\D*)", re.ASCII)
_THOUSANDS = re.compile(r"[1-9]\d?[ ',.]\d{3}", re.ASCII)
_GROUPED_INTEGER = re.compile(r"[1-9]\d{0,2}([ ',.])\d{3}(\1\d{3})*", re.ASCII)
_TRUE_CELL = re.compile(r"active|yes|true|1([.,]0*)?|ja|oui|s[ií]?|sim|tak|да|是|はい|예")
_FALSE_CELL = re.compile(r"not active|no|false|0([.,]0*)?|nein|non|n.o|nie|нет|否|いいえ|아니[오요]")

_HOUR_S = 3600
_EPOCH_ORDINAL = date(1970, 1, 1).toordinal()
_UNKNOWN_YEAR = 1972  # a leap year, and earlier than any real log
_MONTHS = ["jan", "feb", "mar", "apr", "may", "jun", "jul", "aug", "sep", "oct", "nov", "dec"]
_DATE_AND_HOUR = re.compile(r"(?:(.+?),?[ t-])?(\d\d?)", re.ASCII)
_YEAR_FIRST = re.compile(r"(\d{4})([-/.]?)(\d\d?)\2(\d\d?)", re.ASCII)
_YEAR_LAST = re.compile(r"(\d\d?)([-/.])(\d\d?)\2(\d{4}|\d\d)", re.ASCII)
_SECONDS = re.compile(
    r"([0-6]?\d(?:[.,:]\d*)?) ?([ap]m)? ?(?:z|[a-z]{3,4})? ?(?:([+-])(\d\d):?(\d\d)?)?(?: ?\d{4})?", re.ASCII
)
_COMPACT_TIMESTAMP = re.compile(r"(20\d\d-?\d\d-?\d\d)[ t-]?([0-2]\d)-?([0-5]\d)-?([0-5]\d(?:\.\d+)?)z?", re.ASCII)
_EXCEL_MINUTES = re.compile(r"([0-5]\d):([0-5]\d)[.,](\d+)", re.ASCII)

_memoize = lru_cache(maxsize=1 << 17)


class Quantity(NamedTuple):
    units: dict[str, float]  # the factor from each accepted unit to the quantity's own
    maximum: float  # a larger value is invalid


_CLOCK = Quantity({"mhz": 1, "ghz": 1e3, "khz": 1e-3, "hz": 1e-6}, 30_000)
_POWER = Quantity({"w": 1, "mw": 1e-3}, 10_000)
_PERCENTAGE = Quantity({"%": 1, "ratio": 100}, 100)
QUANTITIES = {
    "sm_mhz": _CLOCK,
    "memory_mhz": _CLOCK,
    "max_sm_mhz": _CLOCK,
    "utilisation_pct": _PERCENTAGE,
    "power_w": _POWER,
    "power_limit_w": _POWER,
    "temperature_c": Quantity({"c": 1}, 250),
    "power_violation_pct": _PERCENTAGE,
    "thermal_violation_pct": _PERCENTAGE,
}


def normalise_cell(cell: str) -> str:
    """Return `cell` in lower case with single spaces. U+FFFD is usually a degree sign or a no-break space."""
    return " ".join(re.sub("[\ufffd°_]", " ", cell).lower().split()).strip('"')


def _parse_number(text: str) -> tuple[float, str]:
    """Return the value and its unit suffix."""
    if (grouped := _GROUPED_INTEGER.fullmatch(text)) and (grouped[2] or grouped[1] in " '"):
        return float(text.replace(grouped[1], "")), ""
    if not (match := _NUMBER.fullmatch(text)):
        return INVALID_VALUE, ""
    return float(f"{re.sub('[^0-9]', '', match[1])}.{match[2] or 0}{match[3] or ''}"), match[4]


@_memoize
def parse_quantity(role: str, column_unit: str, cell: str) -> float:
    """Return `cell` in the unit of `role`. A unit in the cell takes precedence over `column_unit`."""
    if _MISSING_CELL.fullmatch(text := normalise_cell(cell)):
        return MISSING_VALUE
    quantity = QUANTITIES[role]
    if quantity is _CLOCK and column_unit in ("", "mhz") and _THOUSANDS.fullmatch(text):
        text += " mhz"  # no clock is under 100 MHz with three decimals, so 1.980 and 1,980 are both 1980
    elif column_unit in ("mw", "khz") and (grouped := _GROUPED_INTEGER.fullmatch(text)):
        text = text.replace(grouped[1], "")  # these units have no decimals
    value, unit = _parse_number(text)
    if unit and unit not in quantity.units:
        return INVALID_VALUE
    if not (unit := unit or column_unit):
        # Home-made loggers store what the API returns: milliwatts from NVML, hertz from sysfs.
        unit = "mw" if quantity is _POWER and value > 2000 else "hz" if quantity is _CLOCK and value >= 1e7 else ""
    value *= quantity.units.get(unit, 1)
    if value == 0 and quantity is _CLOCK:
        return MISSING_VALUE  # a suspended laptop GPU reads 0
    return value if value <= quantity.maximum else INVALID_VALUE


@_memoize
def parse_reason_mask(cell: str) -> float:
    """Parse NVML's reason mask, given in hexadecimal, in decimal or as the names of its bits."""
    text = normalise_cell(cell)
    if match := re.fullmatch(r"(0x[0-9a-f]{1,16})|([0-9]{1,10})(?:[.,]0*)?", text):
        return (int(match[1], 16) if match[1] else int(match[2])) & 0xFFFFFFFF
    if mask := sum(REASON_BITS[name] for name, pattern in _REASON_NAME_PATTERNS.items() if re.search(pattern, text)):
        return mask
    return 0 if re.search("none|idle|not active", text) else MISSING_VALUE


def parse_perfcap_reason(cell: str) -> float:
    """Convert GPU-Z's PerfCap Reason to NVML's reason mask."""
    if not re.fullmatch("[0-9]{1,4}", text := normalise_cell(cell)):
        return parse_reason_mask(cell)
    return sum({REASON_BITS[name] for bit, name in _PERFCAP_BITS.items() if int(text) & bit})


def parse_flag(cell: str) -> float:
    text = normalise_cell(cell)
    return 1.0 if _TRUE_CELL.fullmatch(text) else 0.0 if _FALSE_CELL.fullmatch(text) else MISSING_VALUE


def _to_int32(array: pa.Array) -> NDArray[np.int32]:
    # Array.to_numpy imports pandas if it is installed, which takes longer than parsing a small log.
    return np.asarray(np.from_dlpack(array), dtype=np.int32)


def parse_column(cells: pa.Array, parse_cell: Callable[[str], Any]) -> Floats:
    """Call `parse_cell` once per distinct cell. Return one value per row, or one row of values if it gives a tuple."""
    encoded = cells.dictionary_encode()
    values: Floats = np.array([parse_cell(cell) for cell in encoded.dictionary.to_pylist()], dtype=float)
    return values.take(_to_int32(encoded.indices), axis=0)


def _compute_midnight_s(year: int, month: int, day: int) -> float:
    try:
        return (date(year, month, day).toordinal() - _EPOCH_ORDINAL) * DAY_S
    except ValueError:
        return math.nan


def _parse_date_s(text: str) -> tuple[float, float]:
    """Return the date's Unix time, read with the day first and with the month first."""
    if match := _YEAR_FIRST.fullmatch(text):
        return (_compute_midnight_s(int(match[1]), int(match[3]), int(match[4])),) * 2
    if match := _YEAR_LAST.fullmatch(text):
        first, second, year = int(match[1]), int(match[3]), int(match[4] if len(match[4]) == 4 else f"20{match[4]}")
        day_first_s = _compute_midnight_s(year, second, first)
        return day_first_s, day_first_s if match[2] == "." else _compute_midnight_s(year, first, second)
    month = next((number for number, name in enumerate(_MONTHS, 1) if name in text), None)
    if month and (day := re.search(r"\b[0-9]{1,2}\b", text)):
        full_year = re.search(r"\b[0-9]{4}\b", text)
        return (_compute_midnight_s(int(full_year[0]) if full_year else _UNKNOWN_YEAR, month, int(day[0])),) * 2
    return math.nan, math.nan


@_memoize
def _parse_date_and_hour(cell: str) -> tuple[float, float, float]:
    match = _DATE_AND_HOUR.fullmatch(normalise_cell(cell))
    if not match or int(match[2]) > 23:
        return math.nan, math.nan, math.nan
    return *(_parse_date_s(match[1]) if match[1] else (0.0, 0.0)), int(match[2])


def _parse_minute(cell: str) -> float:
    return int(cell) if re.fullmatch("[0-5]?[0-9]", cell) else math.nan


@_memoize
def _parse_seconds_and_meridiem(cell: str) -> tuple[float, float]:
    """Return the seconds minus the UTC offset, and 0 for AM, 12 for PM or NaN."""
    if not (match := _SECONDS.fullmatch(normalise_cell(cell))):
        return math.nan, math.nan
    offset_s = int(f"{match[3]}1") * (_HOUR_S * int(match[4]) + 60 * int(match[5] or 0)) if match[3] else 0
    return float(re.sub("[,:]", ".", match[1])) - offset_s, {"am": 0, "pm": 12}.get(match[2], math.nan)


def _parse_irregular_time(cell: str) -> float:
    """Parse 20270104_102005, or the 43:16.8 to which Excel truncates a timestamp."""
    text = normalise_cell(cell)
    if match := _EXCEL_MINUTES.fullmatch(text):
        return 60 * int(match[1]) + float(f"{match[2]}.{match[3]}")
    if match := _COMPACT_TIMESTAMP.fullmatch(text):
        return _parse_date_s(match[1])[0] + _HOUR_S * int(match[2]) + 60 * int(match[3]) + float(match[4])
    return math.nan


def _parse_plain_number(cell: str) -> float:
    text = normalise_cell(cell)
    value, suffix = _parse_number(text.removeprefix("-"))
    return math.nan if suffix not in ("", "s") else -value if text.startswith("-") else value


def _cast_to_floats(cells: pa.Array) -> Floats | None:
    """Return None unless every cell is a plain number. It is much faster than a Python call per distinct cell."""
    try:
        return np.asarray(np.from_dlpack(cells.cast(pa.float64())), dtype=float)
    except pa.ArrowInvalid:
        return None


class Timestamps(NamedTuple):
    """Seconds for each row, NaN where invalid. The two arrays differ only for dates such as 01/02/2027."""

    day_first_s: Floats
    month_first_s: Floats
    is_elapsed: bool = False  # counted from an arbitrary origin, so it does not wrap at midnight


def parse_timestamps(columns: list[pa.Array], unit: str) -> Timestamps:
    """Parse a time column, or a date column and a time column. `unit` applies to elapsed times."""
    cells = columns[-1]
    parts = pc.split_pattern(cells, ":", max_splits=2)
    offsets = _to_int32(parts.offsets)
    rows = np.flatnonzero(np.diff(offsets) == 3)
    timestamps_s = np.full((2, len(cells)), np.nan)
    if not len(rows) or len(rows) < len(cells) / 100:
        return _parse_numeric_times(cells, unit) if len(columns) == 1 else Timestamps(*timestamps_s)
    heads, minutes, tails = (parts.values.take(_to_arrow(offsets[rows] + part)) for part in range(3))
    *dates_s, hours = parse_column(heads, _parse_date_and_hour).T
    if (seconds := _cast_to_floats(tails)) is not None:
        seconds = np.where((seconds >= 0) & (seconds < 61), seconds, np.nan)
    else:
        seconds, meridiem = parse_column(tails, _parse_seconds_and_meridiem).T
        hours = np.where(np.isnan(meridiem), hours, hours % 12 + meridiem)
    time_of_day_s = _HOUR_S * hours + 60 * parse_column(minutes, _parse_minute) + seconds
    for interpretation_s, date_s in zip(timestamps_s, dates_s, strict=True):
        interpretation_s[rows] = date_s + time_of_day_s
    if len(columns) > 1:
        timestamps_s += parse_column(columns[0], lambda cell: _parse_date_s(normalise_cell(cell))).T
    return Timestamps(*timestamps_s)


def _parse_numeric_times(cells: pa.Array, unit: str) -> Timestamps:
    if np.isfinite([_parse_irregular_time(cell) for cell in cells[:20].to_pylist()]).any():
        t_s = parse_column(cells, _parse_irregular_time)
        return Timestamps(t_s, t_s)
    if (values := _cast_to_floats(pc.utf8_trim_whitespace(cells))) is None:
        values = parse_column(cells, _parse_plain_number)
    values = np.where(np.abs(values) < 1e19, values, np.nan)
    first_value = values[np.isfinite(values).argmax()]
    # Unix time in any unit has its own order of magnitude.
    for epoch_unit in (unit,) if unit in TIME_UNITS_S else ("s", "ms", "us", "ns"):
        if 1e9 <= first_value * TIME_UNITS_S[epoch_unit] < 4e9:
            t_s = values * TIME_UNITS_S[epoch_unit]
            return Timestamps(t_s, t_s)
    t_s = values * (math.nan if unit == "epoch" else TIME_UNITS_S.get(unit, 1.0))
    return Timestamps(t_s, t_s, is_elapsed=True)


def _to_arrow(indices: NDArray[np.int32]) -> pa.Array:
    return pa.Array.from_buffers(pa.int32(), len(indices), [None, pa.py_buffer(indices)])


def resolve_date_order(day_first_s: Floats, month_first_s: Floats) -> Floats:
    """Return the interpretation with fewer invalid dates, and then with fewer jumps at midnight."""
    return min(
        (day_first_s, month_first_s), key=lambda t_s: (np.isnan(t_s).sum(), (np.abs(np.diff(t_s)) > DAY_S / 2).sum())
    )


def unwrap_times(t_s: Floats) -> Floats:
    """Continue times with no date through each midnight, and times with no hour through each hour."""
    if t_s.max() > 2 * DAY_S:
        return t_s
    period_s = DAY_S if t_s.max() >= _HOUR_S else _HOUR_S
    return t_s + period_s * np.cumsum(np.diff(t_s, prepend=t_s[0]) < -period_s / 2)
