"""Reads a log file into numeric columns, one chunk at a time, so that its whole text is never in memory."""

import itertools
import re
import stat
import string
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import charset_normalizer
import numpy as np
import pyarrow as pa
from numpy.typing import NDArray
from pyarrow import csv

from ramp_study.analysis.trace import Floats
from ramp_study.core.errors import InputError
from ramp_study.results.log_formats.cells import (
    INVALID_VALUE,
    QUANTITIES,
    REASON_BITS,
    normalise_cell,
    parse_column,
    parse_flag,
    parse_perfcap_reason,
    parse_quantity,
    parse_reason_mask,
    parse_timestamps,
)
from ramp_study.results.log_formats.formats import (
    DCGM,
    DMON,
    GENERIC_CSV,
    WHITESPACE,
    Column,
    Header,
    build_given_header,
    detect_separator,
    find_converter,
    parse_header,
    split_line,
)

Columns = dict[str, Floats]
_Cells = dict[int, pa.Array]  # by column position

# Text in a legacy code page is read as UTF-8 too. That loses only non-ASCII letters, which no parser depends on.
_ENCODINGS = ["utf_8", "utf_16", "utf_16_le", "utf_16_be"]
_SAMPLE_SIZE = 1 << 16
_CHUNK_SIZE = 1 << 22
_MAX_LINE_LENGTH = 1 << 20
_MAX_HEADER_CHANGES = 100
MAX_LINES_WITHOUT_HEADER = 100_000
_TIME_SAMPLE_ROWS = 2000

_DIGIT = re.compile(r"\d")
_ROW_START = re.compile(r"[ \t\"\[]*(?:GPU +)?\d")
_SUMMARY_ROW = re.compile(r'(?i)\n"?(total|sum|average|mean)"?[,;\t].*\s*\Z')  # as a spreadsheet's last line
_HWINFO_DEVICE = re.compile(r"[id]?GPU \[#\d+\]: ([^:]+)")
_LABEL_ROLES = ("gpu", "name", "driver")
_VIOLATION_FLAGS = {"power_violation_pct": "sw_power_cap", "thermal_violation_pct": "sw_thermal_slowdown"}


def _iterate_chunks(path: Path) -> Iterator[str]:
    """Yield whole lines, each ended by a line feed except perhaps the file's last."""
    try:
        if not stat.S_ISREG(path.stat().st_mode):
            raise InputError("it is not a regular file; save the log to one first")
        with path.open("rb") as file:
            match = charset_normalizer.from_bytes(file.read(_SAMPLE_SIZE), threshold=1, cp_isolation=_ENCODINGS).best()
        with path.open(encoding=match.encoding if match else "utf_8", errors="replace") as file:
            while text := file.read(_CHUNK_SIZE):
                if len(rest := file.readline(_MAX_LINE_LENGTH)) == _MAX_LINE_LENGTH:
                    raise InputError("it has a line of over a million characters, so it is no clock log")
                text = (text + rest).replace("\ufeff", "")  # concatenated files each have a byte-order mark
                summary = _SUMMARY_ROW.search(text, max(len(text) - _SAMPLE_SIZE, 0))
                yield text[: summary.start() + 1] if summary else text
    except OSError as error:
        raise InputError(f"cannot read it: {error.strerror}") from None
    except UnicodeError as error:
        raise InputError(f"it is not text ({error}); save it as UTF-8") from None


@dataclass
class ParseErrors:
    """The invalid lines, or the invalid cells of one role."""

    count: int = 0
    first_line_number: int = 0
    first_text: str = ""

    def add(self, count: int, line_number: int, text: str) -> None:
        if not self.count:
            self.first_line_number, self.first_text = line_number, text.strip()
        self.count += count


class Table:
    """The parsed rows of a log file.

    Attributes:
        header: The last header that has a clock, or else the best one without.
        blocks: By GPU number, the columns of each parsed chunk. Labels are indices into `labels`. The time is
            `t_s`, with `month_first_s` beside it where the order of day and month is ambiguous.
        errors: By role, or under "line" for rows that do not fit the header.
    """

    def __init__(self, path: Path, columns_option: str | None) -> None:
        self.header: Header | None = None
        self.converted_format: str | None = None
        self.blocks: dict[int, list[Columns]] = defaultdict(list)
        self.labels: dict[str, int] = {}
        self.device_names: dict[int, str] = {}
        self.errors: dict[str, ParseErrors] = defaultdict(ParseErrors)
        self.time_columns: tuple[Column, ...] = ()
        self.is_time_elapsed = False
        self.clock_count = 0
        self.is_last_line_truncated = False

        chunks = _iterate_chunks(path)
        first_chunk = next(chunks, "")
        self.sample = first_chunk[:_SAMPLE_SIZE]
        chunks = itertools.chain([first_chunk], chunks)
        if conversion := find_converter(self.sample):
            self.converted_format, convert = conversion
            chunks = convert(chunks)

        fields = [field.strip() for field in columns_option.split(",")] if columns_option else []
        self.renames = tuple((field, name) for field, _, name in (item.partition("=") for item in fields) if name)
        self._given_header = None
        if fields and not self.renames:
            self._given_header = build_given_header(fields, self._detect_row_separator())
        self._current_header = self._given_header
        self._header_change_count = 0
        self._time_columns_by_names: dict[tuple[str, ...], tuple[Column, ...]] = {}
        line_number = 1
        for chunk in chunks:
            while chunk:
                has_clock = self._current_header and self._current_header.gpus
                chunk, line_count = (self._read_rows if has_clock else self._skip_to_header)(chunk, line_number)
                line_number += line_count
        self.header = self.header or self._given_header

    def _detect_row_separator(self) -> str:
        rows = [line for line in self.sample.split("\n", 20)[:20] if _ROW_START.match(line)] or [self.sample[:1000]]
        # A decimal comma can outnumber the real separator.
        separator = next((mark for mark in ";\t" if mark in rows[0]), detect_separator(rows[0]))
        return ";" if separator == WHITESPACE and re.fullmatch(r"\s*\d+ MHz\s*", rows[0]) else separator

    def _find_new_header(self, lines: list[str], index: int) -> Header | None:
        """Return the header on `lines[index]`, unless that is a title or a comment, or --columns overrides it."""
        if not (header := parse_header(lines[index], self.renames)) or header == self._current_header:
            return None
        if self._given_header and (not header.gpus or len(header.names) == len(self._given_header.names)):
            return None
        if header.log_format.name != GENERIC_CSV and header.known_column_count:
            return header
        if self.header and self.header.gpus and header.known_column_count < 2:
            return None
        row = next((line for line in lines[index + 1 : index + 5] if _DIGIT.search(line)), None)
        if row is None:
            return header if header.gpus and header.known_column_count > 1 else None
        cells = split_line(row, header.separator)
        has_same_width = len(cells) >= len(header.names) and not any(cells[len(header.names) :])
        return header if has_same_width and not parse_header(row) else None

    def _switch_header(self, header: Header) -> None:
        self._header_change_count += 1
        if self._header_change_count > _MAX_HEADER_CHANGES and self.clock_count:
            raise InputError("its columns change every few lines; give each recording a file of its own")
        self._current_header = header
        if header.gpus or not self.header or (not self.header.gpus and len(header.names) > len(self.header.names)):
            self.header = header

    def _skip_to_header(self, text: str, line_number: int) -> tuple[str, int]:
        """Return the text after the next header that has a clock, and the number of lines before that text."""
        offset, lines = 0, text.split("\n")
        for index, line in enumerate(lines):
            offset += len(line) + 1
            if header := self._find_new_header(lines, index):
                self._switch_header(header)
                if (
                    header.gpus
                    and header.log_format.name in (DMON, DCGM)
                    and line_number == 1
                    and self.errors["line"].count
                ):
                    # These tools repeat their header, so rows above the first one have the same columns.
                    first_index = self.errors.pop("line").first_line_number - 1
                    return "\n".join(lines[first_index:]), first_index
                if header.gpus:
                    return text[offset:], index + 1
            elif _ROW_START.match(line) and not self._is_preamble(index):
                self.errors["line"].add(1, line_number + index, line)
            if line_number + index > MAX_LINES_WITHOUT_HEADER and not self.clock_count:
                raise self.describe_missing_header()
        return "", len(lines) - 1

    def _is_preamble(self, index: int) -> bool:
        """Return True for the first row of a table without a clock, such as MangoHud's system information."""
        return self._current_header is not None and index < 2

    def describe_missing_header(self) -> InputError:
        """Return the error for a file in which no header has a clock."""
        if self.header:
            return InputError(self.header.error)
        if not self.sample.strip():
            return InputError("it is empty")
        if re.match(r'\s*(\[\s*)?\{\s*"', self.sample):
            return InputError("it is JSON; save its time and GPU clock fields as CSV")
        if "| NVIDIA-SMI" in self.sample:
            return InputError("it is nvidia-smi's default table, which has no clock; log with --query-gpu")
        if self.errors["line"].count and "\0" not in self.sample:
            return InputError(
                f"it has no header above its first row, on line {self.errors['line'].first_line_number}; if it was "
                "logged with noheader, name its fields with --columns, such as --columns timestamp,clocks.sm"
            )
        return InputError("it holds no table of GPU clocks in a known format")

    def _read_rows(self, text: str, line_number: int) -> tuple[str, int]:
        """Parse rows up to the next different header. Return the text after it, and the number of lines before."""
        header = self._current_header
        assert header
        columns = [
            *itertools.chain(*header.time_candidates),
            *(c for gpu in header.gpus.values() for c in gpu.values()),
        ]
        positions = sorted({column.position for column in columns} | ({0} if header.log_format.name == DCGM else set()))
        complete_text = text if text.endswith("\n") else _complete_last_line(header, text, positions)
        cells, line_indices, skipped_indices = _split_rows(header, complete_text, positions)

        is_row = np.ones(len(line_indices), dtype=bool)
        if header.log_format.name == DCGM and len(line_indices):
            is_row = parse_column(cells[0], lambda cell: normalise_cell(cell) == "gpu") > 0
        clocks_mhz = {number: _parse_role(roles["sm_mhz"], cells) for number, roles in header.gpus.items()}
        is_suspect = ~is_row | np.any([clock_mhz == INVALID_VALUE for clock_mhz in clocks_mhz.values()], axis=0)

        remainder, line_count = "", len(line_indices) + len(skipped_indices)
        # Only lines that failed to parse can be headers, so a clean chunk needs no search for them.
        if suspect_indices := sorted([*skipped_indices, *line_indices[is_suspect].tolist()]):
            lines, skipped = complete_text.split("\n"), set(skipped_indices)
            is_caption = np.zeros(line_count, dtype=bool)
            for index in suspect_indices:
                if new_header := self._find_new_header(lines, index):
                    self._switch_header(new_header)
                    remainder, line_count = "".join(text.split("\n", index + 1)[index + 1 :]), index + 1
                    is_caption[index:] = True
                    break
                is_caption[index] = self._read_caption(header, lines[index])
                if index in skipped and not is_caption[index]:
                    self.errors["line"].add(1, line_number + index, lines[index])
            is_row &= ~is_caption[line_indices]
        if not remainder and len(complete_text) < len(text) and _DIGIT.search(text[len(complete_text) :]):
            self.is_last_line_truncated = True
        if is_row.any():
            self._add_blocks(header, cells, clocks_mhz, is_row, line_number + line_indices)
        return remainder, line_count

    def _read_caption(self, header: Header, line: str) -> bool:
        """Return True for a repeated header, a line of units, or HWiNFO's footer, whose device names are stored."""
        if _HWINFO_DEVICE.search(line):
            cells = dict(enumerate(split_line(line, header.separator)))
            for number, roles in header.gpus.items():
                if match := _HWINFO_DEVICE.match(cells.get(roles["sm_mhz"].position, "")):
                    self.device_names[number] = match[1]
            return True
        if not _DIGIT.search(line):
            return True
        repeated_header = parse_header(line, self.renames)
        return repeated_header is not None and len(repeated_header.names) == len(header.names) > 1

    def _add_blocks(
        self,
        header: Header,
        cells: _Cells,
        clocks_mhz: dict[int, Floats],
        is_row: NDArray[np.bool_],
        line_numbers: NDArray[np.intp],
    ) -> None:
        """A row whose clock is [N/A] is kept, because without timestamps it still stands for one interval."""

        def record_errors(role: str, is_invalid: NDArray[np.bool_], columns: tuple[Column, ...]) -> None:
            if is_invalid.any():
                row = int(is_invalid.argmax())
                text = " ".join(cells[column.position][row].as_py() for column in columns)
                self.errors[role].add(int(is_invalid.sum()), int(line_numbers[row]), text)

        times = self._parse_times(header, cells, is_row)
        for number, roles in header.gpus.items():
            is_kept = is_row
            if np.isnan(clocks_mhz[number]).any():  # an empty line is no row
                is_kept = is_row & (parse_column(cells[roles["sm_mhz"].position], lambda cell: bool(cell.strip())) > 0)
            block = dict(times)
            for role, column in roles.items():
                if role in _LABEL_ROLES:
                    block[role] = parse_column(cells[column.position], self._get_label_index).astype(np.float32)
                    continue
                block[role] = clocks_mhz[number] if role == "sm_mhz" else _parse_role(column, cells)
                is_invalid = block[role] == INVALID_VALUE
                record_errors(role, is_invalid & is_kept, (column,))
                block[role][is_invalid] = np.nan
            has_clock = is_kept & np.isfinite(block["sm_mhz"])
            self.clock_count += int(has_clock.sum())
            if times:
                record_errors("time", has_clock & np.isnan(np.array([*times.values()])).all(axis=0), self.time_columns)
            _merge_reasons(block)
            self.blocks[number].append(select_rows(block, is_kept))

    def _get_label_index(self, cell: str) -> int:
        return self.labels.setdefault(" ".join(cell.split()), len(self.labels))

    def _parse_times(self, header: Header, cells: _Cells, is_row: NDArray[np.bool_]) -> Columns:
        if not header.time_candidates:
            return {}
        if header.names not in self._time_columns_by_names:
            self._time_columns_by_names[header.names] = _choose_time_columns(header, cells, is_row)
        self.time_columns = self._time_columns_by_names[header.names]
        columns = [cells[column.position] for column in self.time_columns]
        day_first_s, month_first_s, is_elapsed = parse_timestamps(columns, self.time_columns[-1].unit)
        self.is_time_elapsed |= is_elapsed and bool(np.isfinite(day_first_s).any())
        if np.array_equal(day_first_s, month_first_s, equal_nan=True):
            return {"t_s": day_first_s.copy()}
        return {"t_s": day_first_s, "month_first_s": month_first_s}


def select_rows(columns: Columns, is_selected: NDArray[np.bool_]) -> Columns:
    return columns if is_selected.all() else {role: values[is_selected] for role, values in columns.items()}


def _choose_time_columns(header: Header, cells: _Cells, is_row: NDArray[np.bool_]) -> tuple[Column, ...]:
    """Return the candidate that advances in the most rows, preferring the first where they are alike."""

    def score_candidate(candidate: tuple[Column, ...]) -> tuple[bool, int]:
        sample = [cells[column.position][:_TIME_SAMPLE_ROWS] for column in candidate]
        day_first_s, month_first_s, _ = parse_timestamps(sample, candidate[-1].unit)
        steps_s = np.diff(np.fmin(day_first_s, month_first_s)[is_row[:_TIME_SAMPLE_ROWS]])
        forward_count, backward_count = int((steps_s > 0).sum()), int((steps_s < 0).sum())
        return forward_count > 10 * backward_count, round(4 * forward_count / max(len(steps_s), 1))

    return max(header.time_candidates, key=score_candidate) if header.time_candidates[1:] else header.time_candidates[0]


def _parse_role(column: Column, cells: _Cells) -> Floats:
    if column.role in QUANTITIES:
        return parse_column(cells[column.position], partial(parse_quantity, column.role, column.unit))
    parsers: dict[str, Callable[[str], float]] = {"reasons": parse_reason_mask, "perfcap_reason": parse_perfcap_reason}
    return parse_column(cells[column.position], parsers.get(column.role, parse_flag))


def _merge_reasons(block: Columns) -> None:
    """Replace every reason column of `block` by one NVML reason mask, which is NaN where all of them are."""
    masks = [block.pop(role) for role in ("reasons", "perfcap_reason") if role in block]
    masks += [bit * block.pop(role) for role, bit in REASON_BITS.items() if role in block]
    masks += [REASON_BITS[flag] * np.sign(block.pop(role)) for role, flag in _VIOLATION_FLAGS.items() if role in block]
    if len(masks) > 1:
        stacked = np.array(masks)
        merged = np.bitwise_or.reduce(np.nan_to_num(stacked).astype(np.int64))
        block["reasons"] = np.where(np.isnan(stacked).all(axis=0), np.nan, merged)
    elif masks:
        block["reasons"] = masks[0]


def _complete_last_line(header: Header, text: str, used_positions: list[int]) -> str:
    """End the last line with a line feed, or drop it if it may be truncated: 198 may be the start of 1980."""
    rest, line_feed, line = text.rpartition("\n")
    previous_cells = split_line(rest.rstrip().rpartition("\n")[2], header.separator) or [""]
    last_cells = split_line(line, header.separator)
    if len(last_cells) >= len(header.names):
        suffixes = [_DIGIT.sub("0", cells[-1].lstrip(string.digits)) for cells in (previous_cells, last_cells)]
        # A trailing space, the same value, or the same decimals and unit show that the number is complete.
        if (
            len(last_cells) - 1 not in used_positions
            or line.endswith(" ")
            or last_cells[-1] == previous_cells[-1]
            or suffixes[0] == suffixes[1] != ""
        ):
            return text + "\n"
    return rest + line_feed


def _collapse_spaces(data: bytes) -> bytes:
    codes = np.frombuffer(data, np.uint8)
    is_kept = codes != ord(" ")
    is_kept[1:] |= codes[:-1] > ord(" ")
    return bytes(codes[is_kept]).replace(b" \n", b"\n")


def _count_row_cells(header: Header, text: str) -> int:
    """Return the header's width plus the empty cells with which most rows end."""
    name_count = len(header.names)
    rows = (split_line(line, header.separator) for line in text[:_SAMPLE_SIZE].split("\n", 20)[:20])
    widths = Counter(len(cells) for cells in rows if len(cells) >= name_count and not any(cells[name_count:]))
    return widths.most_common(1)[0][0] if widths else name_count


def _split_rows(header: Header, text: str, positions: list[int]) -> tuple[_Cells, NDArray[np.intp], list[int]]:
    """Return the cells at `positions`, each row's line index, and the indices of lines with the wrong cell count."""
    skipped_indices = []

    def skip_row(row: Any) -> str:
        skipped_indices.append(row.number - 1)
        return "skip"

    names = [str(position) for position in range(_count_row_cells(header, text))]
    data = text.encode() or b"\n"
    if header.separator == WHITESPACE:
        data = _collapse_spaces(data)
    if b'"' in data:  # an unmatched quote would consume the following lines
        data = b"\n".join(row.replace(b'"', b"'") if row.count(b'"') % 2 else row for row in data.split(b"\n"))
    try:
        rows = csv.read_csv(
            pa.py_buffer(data),
            csv.ReadOptions(column_names=names, use_threads=False, block_size=len(data) + 1),
            csv.ParseOptions(delimiter=header.separator, ignore_empty_lines=False, invalid_row_handler=skip_row),
            csv.ConvertOptions(
                include_columns=[names[position] for position in positions],
                column_types=dict.fromkeys(names, pa.string()),
                check_utf8=False,
            ),
        )
    except pa.ArrowInvalid as error:
        raise InputError(f"its rows are no table ({str(error)[:80]!r})") from None
    line_indices = np.delete(np.arange(len(rows) + len(skipped_indices)), skipped_indices)
    return {position: rows[str(position)].combine_chunks() for position in positions}, line_indices, skipped_indices
