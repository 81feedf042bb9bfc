"""The log formats: which column has which role, and how a log that is no table becomes one."""

import csv
import itertools
import re
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import lru_cache
from typing import NamedTuple

from ramp_study.core.errors import InputError
from ramp_study.results.log_formats.cells import QUANTITIES, REASON_BITS, TIME_UNITS_S

SMI_COMMAND = (
    "nvidia-smi --query-gpu=timestamp,index,name,driver_version,clocks.sm,clocks.mem,clocks.max.sm,utilization.gpu,"
    "power.draw,power.limit,temperature.gpu,clocks_throttle_reasons.active --format=csv -lms 20 -f clocks.csv"
)
SMI_CSV, GENERIC_CSV, DMON, DCGM = "nvidia-smi CSV", "CSV", "nvidia-smi dmon", "dcgmi dmon"
GPU_Z, HWINFO, MANGOHUD, AFTERBURNER = "GPU-Z", "HWiNFO", "MangoHud", "MSI Afterburner"
WHITESPACE = " "

# A column name is split into these words, whatever its case and separators. One unknown word leaves it unused.
# A full stop stands for an accented letter, which a legacy code page may have corrupted.
_SPELLINGS = {
    "clock": "clocks clock clk frequency freq takt frequenz horloge fr.quence reloj frecuencia rel.gio frequ.ncia "
    "frequenza zegar taktowanie частота 频率 頻率 时钟 時脈 クロック 클럭 클록",
    "gpu": "gpu device dev видеокарты гп",
    "core": "graphics gfx gr core kern n.cleo c.ur noyau rdzenia ядра 核心 コア 코어",
    "memory": "memory mem vram speicher m.moire memoria mem.ria pami.ci памяти 显存 内存 記憶體 メモリ 메모리",
    "load": "utilization utilisation util usage load busy auslastung last nutzung charge carga uso carico "
    "obci..enie загрузка нагрузка использование 使用率 利用率 负载 負載 負荷 사용량 사용률 부하",
    "power": "power pwr leistung puissance potencia pot.ncia potenza consumo moc мощность потребление "
    "энергопотребление 功率 功耗 電力 전력",
    "temperature": "temperature temp temperatur temperatura temp.rature температура 温度 溫度 온도",
    "thermal": "thermal thermisch",
    "limit": "limit grenze begrenzung 限制",
    "performance": "performance leistungs 性能",
    "reason": "reasons reason events event throttled throttling throttle mask",
    "time": "time zeit uhrzeit heure hora время 时间 時間 시간",
    "date": "date datum fecha дата 日期 날짜",
    "elapsed": "elapsed relative rel offset monotonic mono uptime",
    "index": "index idx id",
    "applications": "applications application app",
    "max": "maximum max",
    "": "current curr cur actual measured nvml nvidia nv smi system dcgm fi api draw consumption speed rate "
    "wall utc iso local host sample in de del della du do da la",
}
# For each role, the word sets that name it, best first. "?" marks an optional word; "gpu" is always optional.
_ALIASES = {
    "sm_mhz": ("sm clock average?", "core clock average?", "clock average?"),
    "memory_mhz": ("memory clock",),
    "max_sm_mhz": ("max sm clock", "max core? clock"),
    "utilisation_pct": ("core load", "load average?", "sm load", "d3d load", "core engine active"),
    "power_w": ("power instant", "board power", "power load?", "total? power average?", "chip power", "asic power"),
    "power_limit_w": ("enforced power limit", "power management? limit", "power cap"),
    "temperature_c": ("temperature core?",),
    "reasons": ("clock? reason active?",),
    "perfcap_reason": ("perfcap reason",),
    "power_violation_pct": ("pviol",),
    "thermal_violation_pct": ("tviol",),
    "sw_power_cap": ("clock? reason? sw? power cap", "performance limit power"),
    "sw_thermal_slowdown": ("clock? reason? sw? thermal slowdown", "reason? sw thermal", "performance limit thermal"),
    "hw_thermal_slowdown": ("clock? reason? hw thermal slowdown?",),
    "hw_slowdown": ("clock? reason? hw slowdown",),
    "hw_power_brake_slowdown": ("clock? reason? hw? power brake slowdown?",),
    "applications_clocks_setting": ("reason? applications clock setting",),
    "sync_boost": ("clock? reason? sync boost",),
    "board_limit": ("clock? reason? board limit",),
    "reliability": ("clock? reason? reliability", "performance limit reliability voltage"),
    "gpu": ("index", "pci? bus index?", "uuid", "serial", "gpu"),
    "name": ("product? name",),
    "driver": ("driver version?", "kmd version"),
    "date": ("date",),
    "time": ("time stamp? date?", "unix? epoch? time? stamp?", "unix? epoch? ts", "elapsed? t", "elapsed time?"),
}
_UNIT_SPELLINGS = {
    **{unit: unit for unit in ("mhz", "ghz", "khz", "hz", "w", "mw", "c", "%", "ratio", *TIME_UNITS_S)},
    **dict.fromkeys(("watts", "watt", "вт"), "w"),
    **dict.fromkeys(("pct", "percent", "perc"), "%"),
    **dict.fromkeys(("sec", "secs", "second", "seconds"), "s"),
    **dict.fromkeys(("msec", "millis", "milliseconds"), "ms"),
    **{"мгц": "mhz", "celsius": "c", "degc": "c", "yes/no": "flag"},
}
# A unit implies its quantity: sm_mhz is a clock.
_UNIT_TOKENS = {"mhz": "clock", "ghz": "clock", "w": "power", "mw": "power", "c": "temperature", "%": "load"}


class LogFormat(NamedTuple):
    name: str
    header_pattern: str  # searched in the lower-case column names, joined by commas
    missing_clock_hint: str
    renames: dict[str, str] = {}  # noqa: RUF012 (read only). Names that only this format gives a meaning.


_DCGM_FIELDS = {
    "smclk 100": "sm clock",
    "smclhz 1603": "sm clock [hz]",
    "mmclk 101": "memory clock",
    "smmax 113": "max sm clock",
    "dvcctr 112": "reasons",
    "tmptr 150": "temperature",
    "power 155": "power",
    "powinst 157": "power instant",
    "pmlmt 160": "power limit",
    "eplmt 164": "enforced power limit",
    "gputl 203": "load",
    "gputr 1613": "load [ratio]",
    "gract 1001": "core engine active [ratio]",
}
_FORMATS = (
    LogFormat(
        DCGM,
        "^entity,",
        "it has no SMCLK column or field 100 (SACLK is the application clock, a setting); "
        "log with: dcgmi dmon -e 100,101,203,155,112 -d 100",
        {name: meaning for names, meaning in _DCGM_FIELDS.items() for name in names.split()},
    ),
    LogFormat(
        DMON,
        r"(^|,)(pclk(,|$)|gpu,(pwr|sm),)",
        "it has no pclk column (sm is utilisation); log with: nvidia-smi dmon -s puc -o DT",
        {"pclk": "sm clock", "mclk": "memory clock", "sm": "load", "gtemp": "temperature"},
    ),
    LogFormat(
        "Weights & Biases",
        r"system[./]gpu\.\d",
        "it has no system.gpu.N.smClock column; export all system metrics of the run",
        {"_runtime": "elapsed [s]"},
    ),
    LogFormat(
        SMI_CSV,
        r"(^|,)(clocks|power|utilization|temperature|memory)\.[a-z]",
        f"it has neither clocks.sm nor clocks.gr (clocks.max.sm and its like are settings); log with: {SMI_COMMAND}",
    ),
    LogFormat(
        MANGOHUD, "^(?=.*frametime)(?=.*gpu_load)", "it has no gpu_core_clock column", {"elapsed": "elapsed [ns]"}
    ),
    LogFormat("FrameView", "msbetweenpresents", "it has no GPU0Clk(MHz) column", {"gpu": "gpu name"}),
    LogFormat(
        HWINFO,
        r"^(?=(.*,)?date(,|$))(?=(.*,)?time(,|$)).*\]",
        "this HWiNFO log has no GPU Clock [MHz] column, or names it in an unknown language",
    ),
    LogFormat(GPU_Z, r"^(?=(.*,)?date(,|$)).*\]", "it has no GPU Clock [MHz] column; enable that sensor"),
    LogFormat(GENERIC_CSV, "", "no column name is a known name of the GPU clock"),
)


def _expand_alias(alias: str) -> Iterator[frozenset[str]]:
    choices = [(word[:-1], "") if word.endswith("?") else (word,) for word in alias.split()]
    return (word_set for tokens in itertools.product(*choices) if (word_set := frozenset(tokens) - {""}))


_ROLES_BY_TOKENS: dict[frozenset[str], list[tuple[str, int]]] = defaultdict(list)
for _role, _aliases in _ALIASES.items():
    for _rank, _alias in enumerate(_aliases):
        for _tokens in _expand_alias(_alias):
            _ROLES_BY_TOKENS[_tokens].append((_role, _rank))
_TOKENS = {word: word for tokens in _ROLES_BY_TOKENS for word in tokens} | {"avg": "average", "mean": "average"}
_TOKENS |= {spelling: word for word, spellings in _SPELLINGS.items() for spelling in spellings.split()}
_ALL_SPELLINGS = sorted([*_TOKENS, *filter(str.isalpha, _UNIT_SPELLINGS)], key=len, reverse=True)
# Most spellings of one or two ASCII letters count only as whole words.
_SHORT_SPELLINGS = [word for word in _ALL_SPELLINGS if len(word) <= 2 and word.isascii() and word not in ("sm", "in")]
_LONG_SPELLINGS = [re.escape(word) for word in _ALL_SPELLINGS if word not in _SHORT_SPELLINGS]
_TOKEN_PATTERN = re.compile(rf"[ %]*({'|'.join(_LONG_SPELLINGS)}|\b(?:{'|'.join(_SHORT_SPELLINGS)})\b)")
_GPU_NUMBER = re.compile(r"gpu[ ._#]?(\d{1,2})(?![\da-z])|gpu(\d{1,2})")
_DATA_CELL = re.compile(r"""(?:^|[,;\t])[\s"']*(?:-?[\d.]+ ?(?:MHz|W|%)?[\s"']*(?:[,;\t]|$)|\d+[/:-]\d)|--query""")


class Column(NamedTuple):
    position: int
    name: str
    role: str
    unit: str  # empty if the name gives none
    rank: tuple[int, bool]  # the lowest wins among the columns of one role
    gpu_number: int | None  # in a log where each GPU has its own columns

    def describe(self) -> str:
        return f"{self.name} (column {self.position + 1})"


def _tokenise_name(text: str) -> list[str] | None:
    """Split `text` into known spellings, longest first. Return None if any part is unknown."""
    spellings, position = [], 0
    while match := _TOKEN_PATTERN.match(text, position):
        spellings.append(match[1])
        position = match.end()
    return spellings if position == len(text) else None


def _identify_column(position: int, name: str, meaning: str) -> Column | None:
    """Return the role of a column, from `meaning`: its lower-case name or what that was renamed to."""
    number = _GPU_NUMBER.search(meaning)
    meaning = re.sub(r"(gpu\.\d+)\.gpu$", r"\1.load", meaning)  # Weights & Biases' name for utilisation
    text = re.sub(r"(?<![a-z])[°\ufffd]|[_\[\]().:/-]", " ", _GPU_NUMBER.sub("gpu ", meaning).replace("yes/no", ""))
    if (spellings := _tokenise_name(re.sub("[à-ž\ufffd]", ".", text).rstrip(" %"))) is None:
        return None
    units = [_UNIT_SPELLINGS[spelling] for spelling in spellings if spelling in _UNIT_SPELLINGS]
    unit = "flag" if "yes/no" in meaning else "%" if "%" in text else units[-1] if units else ""
    tokens = {_TOKENS.get(spelling, "") for spelling in spellings} | {_UNIT_TOKENS.get(unit, "")}
    other_tokens = tokens - {"", "gpu"} or ({"time"} if unit in TIME_UNITS_S else tokens - {""})
    for role, rank in _ROLES_BY_TOKENS.get(frozenset(other_tokens), ()):
        accepted = QUANTITIES[role].units if role in QUANTITIES else TIME_UNITS_S if role == "time" else ("flag",)
        if not unit or unit in accepted:
            unit = unit or ("epoch" if tokens & {"epoch", "unix"} else "")
            gpu_number = int(number[1] or number[2]) if number else None
            return Column(position, name, role, unit, (rank, "gpu" not in tokens), gpu_number)
    return None


@dataclass(frozen=True)
class Header:
    log_format: LogFormat
    separator: str
    names: tuple[str, ...]
    gpus: dict[int, dict[str, Column]]  # by GPU number and role; empty if no column is a measured clock
    time_candidates: tuple[tuple[Column, ...], ...]  # each is a time column, or a date and a time column
    error: str | None  # why `gpus` is empty
    known_column_count: int


def split_line(line: str, separator: str) -> list[str]:
    if separator == WHITESPACE:
        return line.split()
    try:
        return [cell.strip() for cell in next(csv.reader([line], delimiter=separator, skipinitialspace=True), [])]
    except csv.Error:
        return [line]


def detect_separator(line: str) -> str:
    return max((WHITESPACE, *",;\t|"), key=lambda separator: 0 if separator == WHITESPACE else line.count(separator))


def parse_header(line: str, renames: tuple[tuple[str, str], ...] = ()) -> Header | None:
    """Return None if `line` is a data row. `renames` has pairs of a field and the column name that holds it."""
    if _DATA_CELL.search(line) and not re.match(r'(?i)[\s"#]*entity', line):
        return None
    return _parse_header_line(line, renames)


@lru_cache(maxsize=256)
def _parse_header_line(line: str, renames: tuple[tuple[str, str], ...]) -> Header | None:
    separator = detect_separator(line)
    # A spreadsheet gives the comment sign a cell of its own, or keeps it in the first.
    line = re.sub(r'^\s*(?:"?#"?\s*[,;\t]|("?)#)', lambda match: match[1] or "", line)
    if separator == WHITESPACE and re.fullmatch(r"\s*\S+( [\[(]\S+[\])])?\s*", line):
        separator = ";"  # a single column, whose cells may contain spaces
    names = [" ".join(name.split()) for name in split_line(line, separator)]
    while names and not names[-1]:
        names.pop()
    if not names or (separator == WHITESPACE and names[0].lower() != "entity" and any(map(str.isdigit, names))):
        return None
    if sum(name.lower() in _UNIT_SPELLINGS for name in names) > max(len(names) / 3, 1):
        return None  # the line of units below a header
    return _build_header(names, separator, renames)


def build_given_header(fields: Sequence[str], separator: str) -> Header:
    """Return the header that --columns gives in full."""
    header = _build_header(list(fields), separator, ())
    if not header.gpus:
        raise InputError("--columns names no clock; give the fields of --query-gpu, such as timestamp,clocks.sm")
    return header


def _build_header(names: list[str], separator: str, renames: tuple[tuple[str, str], ...]) -> Header:
    joined_names = ",".join(names).lower()
    log_format = next(candidate for candidate in _FORMATS if re.search(candidate.header_pattern, joined_names))
    if log_format.name == DCGM:
        names.insert(1, "id")  # a row begins with two cells, such as "GPU 0"
    given_fields = {name.lower(): field.lower() for field, name in renames}
    columns, given_roles = [], set()
    for position, name in enumerate(names):
        field = given_fields.get(name.lower()) or given_fields.get(str(position + 1))
        if column := _identify_column(position, name, field or log_format.renames.get(name.lower(), name.lower())):
            if field:
                given_roles.add(column.role)
            # HWiNFO logs the CPU's and the memory's clocks, loads and powers too.
            is_other_device = log_format.name == HWINFO and column.rank[1] and column.role in QUANTITIES
            if field or not is_other_device:
                columns.append(column._replace(rank=(-1, False)) if field else column)
    columns = [column for column in columns if column.role not in given_roles or column.rank[0] < 0]
    columns.sort(key=lambda column: column.rank)

    dates, times = ([column for column in columns if column.role == role] for role in ("date", "time"))
    time_candidates = (*itertools.product(dates[:1], times[:1]), *((column,) for column in times[:4] + dates[:1]))
    gpus, error = _assign_columns([column for column in columns if column.role not in ("date", "time")], log_format)
    if not gpus and not error:
        error = f"no measured clock: {log_format.missing_clock_hint}"
        if log_format.name in (GENERIC_CSV, HWINFO):
            known_names = {column.name for column in columns}
            unknown_names = [name for name in names if name not in known_names] or names
            candidates = [name for name in unknown_names if re.search(r"(?i)cl(oc)?k|freq|hz", name)] or unknown_names
            candidates.sort(key=lambda name: "gpu" not in name.lower())
            error += f"; if it is one of {', '.join(map(repr, candidates[:8]))}, give --columns clocks.sm=NAME"
    return Header(log_format, separator, tuple(names), gpus, time_candidates, error, len(columns))


def _assign_columns(columns: list[Column], log_format: LogFormat) -> tuple[dict[int, dict[str, Column]], str | None]:
    """Return each GPU's best column for each role, or an error if the clock is ambiguous. `columns` is by rank."""
    if not (clocks := [column for column in columns if column.role == "sm_mhz"]):
        return {}, None
    best_clocks = [column for column in clocks if column.rank == clocks[0].rank]
    if log_format.name == HWINFO and len(best_clocks) > 1:
        columns = [_assign_hwinfo_column(column, best_clocks) for column in columns]
    numbers = {column.gpu_number for column in columns if column.role == "sm_mhz"}
    first_number = min((number for number in numbers if number is not None), default=0)
    gpus: dict[int, dict[str, Column]] = {number or 0: {} for number in sorted(numbers, key=lambda n: n or 0)}
    for column in columns:
        roles = gpus.get(first_number if column.gpu_number is None else column.gpu_number, {})
        best = roles.setdefault(column.role, column)
        if column.role == "sm_mhz" and best.rank == column.rank and best.name != column.name and len(best_clocks) > 1:
            if log_format.name == SMI_CSV:
                continue  # two aliases of one field
            return {}, (
                f"both {best.describe()} and {column.describe()} may be the GPU clock; "
                "choose one with --columns clocks.sm=NAME"
            )
    return gpus, None


def _assign_hwinfo_column(column: Column, clocks: list[Column]) -> Column:
    """HWiNFO repeats the same names for each GPU: temperature and power before its clock, the rest after it."""
    preceding_clock_count = sum(clock.position < column.position for clock in clocks)
    is_before_clock = column.role in ("temperature_c", "power_w", "sm_mhz")
    number = preceding_clock_count if is_before_clock else preceding_clock_count - 1
    return column._replace(gpu_number=min(number, len(clocks) - 1) if column.role == "sm_mhz" else number)


Converter = Callable[[Iterable[str]], Iterator[str]]  # from and to chunks of whole lines

_TIME_PREFIX = (
    r"\[?(\d{9,}(?:\.\d+)?|(?:[A-Za-z]{3} +){0,2}(?:[\d/.-]{1,10}[ T_])?\d\d?:\d\d:\d\d(?:[.,]\d+)?"
    r"(?:Z|[+-]\d\d:?\d\d)?)\]?:? +"
)
_PREFIXED_LINE = re.compile(rf"(?m)^{_TIME_PREFIX}(.*)")
_AFTERBURNER_HEADER = re.compile(r'(?m)^[ "]*0?2[ "]*([,;\t])[^,;\t]*\1(.*)\n((?:(?:[ "]*0?3\b.*|[^\d\n]*)\n)*)')
_AFTERBURNER_FLAGS = {"power limit": "sw power cap", "temp limit": "sw thermal", "voltage limit": "reliability"}
_TEGRASTATS_FIELDS = {
    "GR3D_FREQ clock [MHz]": r"GR3D(?:_FREQ)? (?:\d+%)?@\[?(\d+)",
    "load [%]": r"GR3D(?:_FREQ)? (\d+)%",
    "memory clock [MHz]": r"EMC(?:_FREQ)? (?:\d+%)?@(\d+)",
    "temperature [C]": r"(?i:gpu)@([\d.]+)C",
    "power [mW]": r"(?:GPU|GPU_SOC|GPU_CV) (\d+)(?:mW)?/",
}
# The fields of `nvidia-smi -q`, as a pattern of "section/key", and the same fields of --query-gpu.
_SMI_QUERY_FIELDS = {
    "/timestamp": "timestamp",
    "/driver version": "driver_version",
    "/gpu": "pci.bus_id",
    "/product name": "name",
    "clocks/sm": "clocks.sm",
    "clocks/memory": "clocks.mem",
    "max clocks/sm": "clocks.max.sm",
    "utilization/gpu": "utilization.gpu",
    "temperature/gpu current temp": "temperature.gpu",
    "(gpu )?power readings/(average )?power draw": "power.draw",
    "(gpu )?power readings/(current )?power limit": "power.limit",
    **{rf"clocks \w+ reasons/{name.replace('_', ' ')}": f"clocks_event_reasons.{name}" for name in REASON_BITS},
}


def _convert_afterburner(chunks: Iterable[str]) -> Iterator[str]:
    """Each line begins with a record type: 02 has the names, 03 a column's unit, and 80 a row."""

    def format_header(match: re.Match[str]) -> str:
        separator, unit_lines = match[1], match[3].splitlines()
        names, units = (
            split_line(match[2], separator),
            [split_line(line, separator)[3:4] for line in unit_lines if "3" in line],
        )
        for index, name in enumerate(names):
            prefix, flag = re.fullmatch(r"(gpu\d* )?(.*)", name.lower()).groups("")  # type: ignore[union-attr]
            if flag in _AFTERBURNER_FLAGS:
                names[index] = prefix + _AFTERBURNER_FLAGS[flag]
            elif index < len(units) and any(units[index]):
                names[index] += f" [{units[index][0]}]"
        return separator.join(["timestamp", *names]) + "\n" * (1 + len(unit_lines))

    for chunk in chunks:
        yield re.sub(
            r'(?m)^[ "]*(?:80[ "]*[,;\t]|0?[013][ "]*[,;\t].*)', "", _AFTERBURNER_HEADER.sub(format_header, chunk)
        )


def _convert_tegrastats(chunks: Iterable[str]) -> Iterator[str]:
    patterns: dict[str, re.Pattern[str]] = {}
    for chunk in chunks:
        rows = []
        if not patterns:
            fields = {"timestamp": f"(?m)^{_TIME_PREFIX}", **_TEGRASTATS_FIELDS}
            patterns = {name: re.compile(pattern) for name, pattern in fields.items() if re.search(pattern, chunk)}
            if "GR3D_FREQ clock [MHz]" not in patterns:
                raise InputError("no measured clock: it has no GR3D_FREQ with a frequency; run tegrastats with sudo")
            rows.append(";".join(patterns).replace("GR3D_FREQ", "GPU"))
        for line in chunk.split("\n")[: None if re.search(r"/\d+(mW)?$", chunk[-20:]) else -1]:
            matches = (pattern.search(line) for pattern in patterns.values())
            rows.append(";".join(match[1] if match else "" for match in matches))
        yield "\n".join(rows) + "\n"


@lru_cache(maxsize=1024)
def _find_smi_query_field(section: str, key: str) -> str | None:
    path = f"{section}/{key}".lower()
    return next((field for pattern, field in _SMI_QUERY_FIELDS.items() if re.fullmatch(pattern, path)), None)


def _iterate_smi_query_records(chunks: Iterable[str]) -> Iterator[dict[str, str]]:
    """Yield the fields of each GPU in each report."""
    report: dict[str, str] = {}
    record, section = report, ""
    for line in (line for chunk in chunks for line in chunk.split("\n")):
        key, colon, value = (part.strip() for part in line.partition(" : "))
        indent = len(line) - len(line.lstrip())
        if "NVSMI LOG" in line or re.fullmatch(r"GPU \S+:\S+", key):
            if record is not report:
                yield record
            record = report if "NVSMI LOG" in line else {**report, "pci.bus_id": key[4:]}
        elif key and not colon and indent <= 4:
            section = key
        elif colon and (field := _find_smi_query_field(section if indent > 4 else "", key)):
            record[field] = value.replace(";", " ")
    if record is not report:
        yield record


def _convert_smi_query(chunks: Iterable[str]) -> Iterator[str]:
    fields: list[str] = []
    for records in itertools.batched(_iterate_smi_query_records(chunks), 10_000):
        rows = []
        if not fields:
            if "clocks.sm" not in (fields := list(records[0])):
                raise InputError(f"no measured clock: nvidia-smi -q was run without -d CLOCK; log with: {SMI_COMMAND}")
            rows.append(fields)
        rows += ([record.get(field, "") for field in fields] for record in records)
        yield "".join(";".join(row) + ";\n" for row in rows)


def _make_prefix_converter(header_line: str) -> Converter:
    """Return a converter that moves the timestamp that `ts` put before each line into a last column."""
    separator = detect_separator(header_line)

    def move_prefix(match: re.Match[str]) -> str:
        text = match[2].rstrip()
        if text == header_line:
            return f"{text}{separator}ts"
        timestamp = "_".join(match[1].replace(",", ".").split())
        return f"{text}{separator}{timestamp}" if re.search(r"\d", text) else ""

    return lambda chunks: (_PREFIXED_LINE.sub(move_prefix, chunk) for chunk in chunks)


def find_converter(sample: str) -> tuple[str | None, Converter] | None:
    """Return the format's name and its converter to a table, if the log that begins with `sample` needs one."""
    if "NVSMI LOG" in sample:
        return "nvidia-smi -q", _convert_smi_query
    if re.search(r"RAM \d+/\d+MB .*CPU \[", sample):
        return "tegrastats", _convert_tegrastats
    if re.search(r'(?m)^[ "]*0?2[ "]*[,;\t][ "]*\d+-\d+-\d+ [\d:]+[ "]*[,;\t][ "]*[A-Za-z]', sample):
        return AFTERBURNER, _convert_afterburner
    for match in itertools.islice(_PREFIXED_LINE.finditer(sample), 20):
        if match[2][:1] not in ",;\t" and (header := parse_header(match[2])) and header.known_column_count > 1:
            return None, _make_prefix_converter(match[2].rstrip())
    return None
