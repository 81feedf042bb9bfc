"""The report on a directory of runs: outlying GPUs, driver updates, and each metric by driver."""

import textwrap
from collections import defaultdict
from collections.abc import Iterator
from functools import partial
from typing import TYPE_CHECKING

import numpy as np

from ramp_study.analysis.statistics import MIN_GPUS_FOR_OUTLIER
from ramp_study.core.text import escape_unprintable, format_count, list_distinct
from ramp_study.report.comparison import describe_verdict, list_reasons
from ramp_study.report.document import (
    Block,
    BulletList,
    Details,
    Document,
    DocumentFormat,
    Paragraph,
    Plot,
    Section,
    Table,
    Verdict,
)
from ramp_study.report.formatting import format_metric_title, format_value
from ramp_study.report.plots import BLUE, GREY, VERMILION, choose_time_unit, make_plot
from ramp_study.results.comparison.result import Comparison
from ramp_study.results.fleet import Cell, Column, Fleet, Model, Row

if TYPE_CHECKING:
    from matplotlib.axes import Axes

_MAX_METRICS_PER_OUTLIER, _MAX_PLOTS, _MAX_TICK_LABELS = 3, 12, 4
_SUMMARY_METRICS = ("context.hold", "process.start", "throttle.sustained_clock", "power.idle")
_METHOD = (
    "A GPU is compared only with GPUs of its own model, driver and settings. It stands out if it is further from their "
    "median than the metric's default margin, and than the spread of the GPUs and of its own trials explains, allowing "
    "for the number of GPUs and metrics; or if it has a ramp that most lack, or lacks one that most have. Each driver "
    "is compared with the previous one as by ramp-study compare, with the run as the statistical unit."
)


def build_document(fleet: Fleet, document_format: DocumentFormat) -> Document:
    """Return the report. In Markdown it has no path, and only the labels of the GPUs that stand out."""
    load_errors = [] if document_format == "markdown" else fleet.load_errors
    blocks: list[Block] = [BulletList(list(_iterate_warnings(fleet)), "warning"), BulletList(load_errors)]
    blocks += [_build_model_section(model, document_format) for model in fleet.models]
    if document_format == "html":
        rows = [
            [text or "" for text in (run.path, run.label, run.name, run.driver, run.started, " ".join(run.notes))]
            for run in fleet.runs
        ]
        table = Table(["Directory", "Label", "GPU", "Driver", "Started", "Notes"], rows)
        blocks.append(Section("Runs", [Details(format_count(len(rows), "run"), [table])]))
        blocks.append(Section("Method", [Paragraph(_METHOD)]))
    return Document("GPU clock ramps across a fleet", blocks, fleet.source == "simulated")


def build_json(fleet: Fleet) -> Fleet:
    return fleet


def _iterate_warnings(fleet: Fleet) -> Iterator[str]:
    """Yield warnings that hold no path."""
    if fleet.source == "mixed" and (simulated_count := sum(run.source == "simulated" for run in fleet.runs)):
        yield f"SIMULATED: {simulated_count} of the {len(fleet.runs)} runs."
    if fleet.load_errors:
        yield f"{format_count(len(fleet.load_errors), 'run')} cannot be read."
    if partial_count := sum(run.partial for run in fleet.runs):
        yield f"Only the finished cases count in {format_count(partial_count, 'unfinished run')}."


def _build_model_section(model: Model, document_format: DocumentFormat) -> Section:
    is_anonymous = document_format == "markdown"
    summary_rows = list(filter(_is_in_summary, model.metrics))
    blocks: list[Block] = [
        _build_outlier_verdict(model, is_anonymous),
        *(_build_update_verdict(update, is_anonymous) for update in model.updates),
        _make_table(model, summary_rows, has_ranges=False),
    ]
    if document_format == "html":
        plotted = [row for row in summary_rows if any(gpu.value.value is not None for gpu in row.gpu_values)]
        blocks += map(_make_row_plot, sorted(plotted, key=lambda row: not row.required)[:_MAX_PLOTS])
        blocks.append(Details("All metrics, with the range of the GPUs", [_make_table(model, model.metrics, True)]))
    runs = format_count(sum(model.drivers.values()), "simulated run" if model.source == "simulated" else "run")
    return Section(f"{model.name}: {runs} of {format_count(model.gpu_count, 'GPU')}", blocks)


def _describe_column(column: Column | Cell) -> str:
    return f"{column.driver}, {column.settings}" if column.settings else column.driver


def _build_outlier_verdict(model: Model, is_anonymous: bool) -> Verdict:
    descriptions: dict[tuple[str, str, str | None], list[str]] = defaultdict(list)
    for row in sorted(model.metrics, key=lambda row: not row.required):
        for cell in row.cells:
            for gpu in cell.gpus:
                if gpu.stands_out:
                    own, typical = (format_value(value, row.unit, is_prose=True) for value in (gpu.value, cell.typical))
                    description = f"{format_metric_title(row)}, under {row.condition}, is {own} against {typical}."
                    descriptions[_describe_column(cell), gpu.path, gpu.label].append(description)
    reasons = []
    for (column, path, label), sentences in descriptions.items():
        name, shown = label or ("An unlabelled GPU" if is_anonymous else path), sentences[:_MAX_METRICS_PER_OUTLIER]
        if remaining_count := len(sentences) - len(shown):
            shown.append(f"It also differs in {format_count(remaining_count, 'more metric')}.")
        reasons.append(" ".join([f"{name} stands out under driver {column}.", *shown]))
    if reasons:
        return Verdict("GPUs that stand out:", reasons, is_good=False)
    if any(len(cell.gpus) >= MIN_GPUS_FOR_OUTLIER for row in model.metrics for cell in row.cells):
        return Verdict("No GPU stands out.", [], is_good=True)
    text = f"It takes {MIN_GPUS_FOR_OUTLIER} GPUs with the same driver and settings to tell which stands out."
    return Verdict(text, [], is_good=True)


def _build_update_verdict(update: Comparison, is_anonymous: bool) -> Verdict:
    base, new = (", ".join(side.drivers) or "unknown" for side in (update.base, update.new))
    reasons = list_reasons(update, "ramp-study compare lists them", is_anonymous)
    if update.differences:
        reasons.append(f"Also differs: {', '.join(difference.name for difference in update.differences)}.")
    return Verdict(f"Driver {base} → {new}. {describe_verdict(update, is_anonymous)}", reasons, not update.exit_code)


def _is_in_summary(row: Row) -> bool:
    has_outlier = any(gpu.stands_out for gpu in row.gpu_values)
    return row.required or has_outlier or (row.name in _SUMMARY_METRICS and row.domain == "sm")


def _make_table(model: Model, rows: list[Row], has_ranges: bool) -> Table:
    columns = [_describe_column(column) for column in model.columns]
    table_rows = []
    for row in rows:
        texts = {_describe_column(cell): _format_cell(cell, row.unit, has_ranges) for cell in row.cells}
        table_rows.append([row.condition, format_metric_title(row), *(texts.get(column, "") for column in columns)])
    header = [f"{_describe_column(column)} ({format_count(column.runs, 'run')})" for column in model.columns]
    caption = "Each value is the median GPU's under that driver."
    return Table(["Condition", "Metric", *header], table_rows, caption=caption, layout="grouped")


def _format_cell(cell: Cell, unit: str, has_range: bool) -> str:
    text = format_value(cell.typical, unit)
    values = sorted((gpu.value for gpu in cell.gpus), key=lambda value: value.value or 0)
    low, high = format_value(values[0], unit), format_value(values[-1], unit)
    return f"{text} ({low} to {high})" if has_range and low != high else text


def _make_row_plot(row: Row) -> Plot:
    remarks = [f"Under {row.condition}"]
    if names := list_distinct(gpu.label or gpu.path for gpu in row.gpu_values if gpu.stands_out):
        remarks.append(f"standing out: {', '.join(names)}")
    if flat_count := sum(gpu.value.value is None for gpu in row.gpu_values):
        remarks.append(f"not drawn: {format_count(flat_count, 'GPU')} with no such ramp")
    if bound_count := sum(gpu.value.status in ("upper_bound", "lower_bound") for gpu in row.gpu_values):
        remarks.append(f"only a bound for {format_count(bound_count, 'GPU')}")
    max_value = max(gpu.value.value or 0 for gpu in row.gpu_values)
    scale, unit = choose_time_unit(max_value) if row.unit == "s" else (1.0, row.unit)
    draw = partial(_draw_row, row, scale, max_value)
    return make_plot(format_metric_title(row), "; ".join(remarks) + ".", "", unit, draw)


def _draw_row(row: Row, scale: float, max_value: float, axes: "Axes") -> None:
    """Draw a dot for each GPU, in a column for each driver."""
    for stands_out, marker, colour, label in ((False, "o", BLUE, "a GPU"), (True, "D", VERMILION, "stands out")):
        points = [
            (x + 0.5 * ((index + 0.5) / len(cell.gpus) - 0.5), scale * gpu.value.value)
            for x, cell in enumerate(row.cells)
            for index, gpu in enumerate(cell.gpus)
            if gpu.value.value is not None and gpu.stands_out == stands_out
        ]
        if points:
            axes.plot(*np.array(points).T, marker, color=colour, markersize=4.5, zorder=3, label=label)
    for x, cell in enumerate(row.cells):
        if cell.typical.value is not None:
            axes.plot([x - 0.35, x + 0.35], [scale * cell.typical.value] * 2, color=GREY, label="median")
    stride = -(-len(row.cells) // _MAX_TICK_LABELS)
    names = [textwrap.fill(escape_unprintable(_describe_column(cell)), 16, max_lines=2) for cell in row.cells]
    axes.set_xticks(range(0, len(names), stride), names[::stride])
    axes.set(xlim=(-0.5, len(names) - 0.5), ylim=(0, 1.15 * scale * max_value or 1))
