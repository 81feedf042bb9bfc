"""The report on a comparison: the verdict, its reasons, and each metric's change."""

from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Sequence
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np

from ramp_study.analysis.edges import RampObservation
from ramp_study.core.text import escape_unprintable, format_count, join_values
from ramp_study.report.document import (
    Block,
    BulletList,
    Cell,
    Details,
    Document,
    DocumentFormat,
    Paragraph,
    Plot,
    Section,
    Table,
    Verdict,
)
from ramp_study.report.formatting import (
    format_metric_title,
    format_qualifiers,
    format_quantity,
    format_ramp_title,
    format_value,
)
from ramp_study.report.plots import BLUE, CLOCK_LABELS, GREY, VERMILION, choose_time_unit, draw_traces, make_plot
from ramp_study.results.comparison.aggregation import Reading
from ramp_study.results.comparison.evaluation import MetricComparison
from ramp_study.results.comparison.gate import DetailedComparison
from ramp_study.results.comparison.result import Change, Comparison, Side, Value

if TYPE_CHECKING:
    from matplotlib.axes import Axes

_VERDICTS = {
    "regressed": "Regressed: the gate fails.",
    "inconclusive": "Inconclusive: the gate can neither pass nor fail.",
    "improved": "Improved: the gate passes.",
    "changed": "No regression: the gate passes, with changes outside it.",
    "equivalent": "No regression: the gate passes.",
}
_TEST_RULES = (
    "Each CI is 95%, widened for the number of tests. A change counts if its CI excludes zero and it exceeds the "
    "margin. A metric passes if a one-sided 95% bound shows it no worse than its margin."
)
_GATE_RULES = (
    "A change for the worse fails the gate, and so does a hold time or ramp-down that moved either way. Each GPU that "
    "both sides hold is also tested by itself. NVML's lag is a drifting phase between two timers: it is never "
    "compared, and a time that only NVML saw allows for it in full."
)
_MAX_REASONS, _MAX_MARKDOWN_ROWS, _MAX_PLOTTED_CHANGES, _MAX_PLOTTED_TRIALS = 6, 16, 14, 16
_ROW_INCHES, _FRAME_INCHES = 0.36, 0.7
_MAX_PLOTTED_PCT = 150.0


def build_document(detailed: DetailedComparison, document_format: DocumentFormat, shows_all: bool = False) -> Document:
    """Return the report. `shows_all` gives every metric a row. In Markdown it has no label or path."""
    comparison, is_anonymous = detailed.result, document_format == "markdown"
    load_errors = [] if is_anonymous else [*comparison.base.load_errors, *comparison.new.load_errors]
    sides = (("Base", comparison.base), ("New", comparison.new))
    reasons = list_reasons(comparison, is_anonymous=is_anonymous)
    differences = [[difference.name, difference.base, difference.new] for difference in comparison.differences]
    blocks: list[Block] = [
        BulletList([f"{name}: {_describe_side(side, is_anonymous)}" for name, side in sides]),
        BulletList([*comparison.notes, *load_errors], "warning"),
        Verdict(describe_verdict(comparison, is_anonymous), reasons, is_good=not comparison.exit_code),
        Section("Metrics", list(_build_metrics(comparison, document_format, shows_all))),
    ]
    if document_format == "html":
        blocks.append(Section("Ramps on both sides", _make_overlay_plots(detailed)))
        blocks.append(Section("Changes and their CIs", list(_make_change_plots(detailed))))
    caption = "Any of these may be the cause of a change."
    blocks.append(Section("Differences besides the driver", [Table(["", "Base", "New"], differences, caption=caption)]))
    if document_format == "html":
        unit = "The run is the statistical unit, so the CIs include the variation between GPUs and days."
        if comparison.base.runs == comparison.new.runs == 1:
            unit = "With one run a side the trial is the unit, so the CIs exclude the variation between GPUs and days."
        blocks.append(Section("Method", [Paragraph(_TEST_RULES), Paragraph(_GATE_RULES), Paragraph(unit)]))
    else:
        blocks.append(Paragraph(_TEST_RULES))
    return Document("GPU clock ramps compared", blocks, comparison.source == "simulated")


def build_json(detailed: DetailedComparison) -> Comparison:
    return detailed.result


def describe_verdict(comparison: Comparison, is_anonymous: bool = False) -> str:
    """Return the verdict, with the largest regression if there is one."""
    if not (regressions := comparison.regressions):
        return _VERDICTS[comparison.verdict]
    largest = regressions[0]
    size, scope = _format_change(largest) or format_interval(largest), _describe_scope(largest, is_anonymous)
    return f"{_VERDICTS[comparison.verdict]} Largest: {format_metric_title(largest)}, {size}, under {scope}."


def list_reasons(comparison: Comparison, remainder: str = "see the table", is_anonymous: bool = False) -> list[str]:
    """Return the reasons for the verdict, the most important first. `remainder` says where further ones are."""
    notable = list(filter(_is_notable, comparison.metrics))
    undecided = sorted((change for change in notable if change.gate == "open"), key=lambda change: not change.required)
    shown = (comparison.regressions or undecided or notable)[:_MAX_REASONS]
    lines = [*comparison.obstacles, *(describe_change(change, is_anonymous) + "." for change in shown)]
    if not comparison.exit_code:
        lines.insert(0, "Every metric with a worse direction is within its margin, or better.")
        lines += [
            f"Under {_describe_scope(change, is_anonymous)} there is {change.note}."
            for change in comparison.metrics
            if change.required and change.name == "ramp_down.hold" and change.margin is None and change.note
        ]
    needs_trials = any(change.more_needed and change.repeat_unit == "trials" for change in shown if change in undecided)
    if needs_trials and "log" not in (comparison.base.source, comparison.new.source):
        lines.append("Trials come from the plan: standard has more than quick, and a plan file sets any number.")
    if remaining_count := len(notable) - len(shown):
        lines.append(f"{format_count(remaining_count, 'more metric')} changed or undecided; {remainder}.")
    return [*lines, *(f"Not compared: {text}" for text in comparison.not_compared)]


def describe_change(change: Change, is_anonymous: bool = False) -> str:
    base, new = (format_side_value(value, change.unit, is_prose=True) for value in (change.base, change.new))
    interval = format_interval(change)
    details = ", ".join(filter(None, (_format_change(change), interval and f"CI {interval}")))
    text = f"{format_metric_title(change)}, under {_describe_scope(change, is_anonymous)}: {base} → {new}"
    text += f" ({details})" if details else ""
    return "; ".join([f"{text}: {_format_verdict(change)}", *_list_remarks(change)])


def format_side_value(value: Value | None, unit: str, is_prose: bool = False) -> str:
    return format_value(value, unit, is_prose) if value else "not measured"


def format_interval(change: Change) -> str:
    low, high = (None if end is None else _format_signed(end, change) for end in (change.low, change.high))
    if low and high:
        return f"{low} to {high}"
    return f"{low} or more" if low else f"{high} or less" if high else ""


def _format_change(change: Change) -> str:
    if change.event in ("appeared", "vanished"):
        return change.event
    return "" if change.change is None else _format_signed(change.change, change)


def _format_signed(amount: float, change: Change) -> str:
    """Return `amount` as a percentage of the base's value, or in its unit where the base is a bound."""
    if change.base and change.base.status == "measured" and change.base.value:
        percent = 100 * amount / abs(change.base.value)
        text = f"{percent:+.{0 if abs(percent) >= 9.95 else 1}f}%"
        return "0%" if text[1:] == "0.0%" else text.replace("-", "−")
    return ("−" if amount < 0 else "+") + format_quantity(abs(amount), change.unit)


def _format_verdict(change: Change) -> str:
    return change.verdict + (", fails the gate" if change.gate == "failed" and change.verdict != "regressed" else "")


def _list_remarks(change: Change) -> list[str]:
    remarks = [change.note] if change.note else []
    if change.event == "reshaped" and change.base and change.new:
        remarks.insert(0, f"the shape changed from {change.base.shape} to {change.new.shape}")
    if change.more_needed:
        repeats = format_count(change.more_needed, f"more {change.repeat_unit.removesuffix('s')}")
        is_open_ended = change.high is None
        remarks.append(
            f"a CI takes at least {repeats} a side" if is_open_ended else f"about {repeats} a side would decide"
        )
    if change.margin_needed:
        remarks.append(f"it would pass a margin over {format_quantity(change.margin_needed, change.unit)}")
    return remarks


def _describe_scope(change: Change, is_anonymous: bool = False) -> str:
    """Return the condition, with the settings and the GPU where the change is about those alone."""
    text = f"{change.condition} with {change.settings}" if change.settings else change.condition
    if not (gpu := change.gpu):
        return text
    if is_anonymous:
        return f"{text} on GPU {gpu.index}"
    return f"{text} on {gpu.label or Path(gpu.path).name} (GPU {gpu.index})"


def _describe_side(side: Side, is_anonymous: bool) -> str:
    parts = [join_values(side.gpu_names) or "unnamed GPU", f"driver {join_values(side.drivers) or 'unknown'}"]
    if side.condition:
        parts.append(side.condition)
    if side.source == "log":
        parts.append("from a log")
    if side.runs > 1:
        parts.append(f"{side.runs} runs")
    return ", ".join(parts) + (f" ({side.labels[0]})" if len(side.labels) == 1 and not is_anonymous else "")


def _is_notable(change: Change) -> bool:
    return change.verdict in ("regressed", "improved", "changed") or change.gate == "open" or change.event is not None


def _build_metrics(comparison: Comparison, document_format: DocumentFormat, shows_all: bool) -> Iterator[Block]:
    if shows_all:
        yield _make_changes_table(comparison.metrics, document_format, is_detailed=True)
        return
    shown = [change for change in comparison.metrics if change.required or _is_notable(change)]
    counts = Counter(change.verdict for change in comparison.metrics if not (change.required or _is_notable(change)))
    remarks = []
    if document_format == "markdown" and len(shown) > _MAX_MARKDOWN_ROWS:
        remarks.append(f"The HTML report has {format_count(len(shown) - _MAX_MARKDOWN_ROWS, 'more row')}.")
        shown = sorted(shown, key=lambda change: (not change.required, change.gate != "failed"))[:_MAX_MARKDOWN_ROWS]
    if counts:
        within_count, undecided_count = counts["equivalent"] + counts["no worse"], counts["inconclusive"]
        remarks.append(f"Other metrics: {within_count} within margin, {undecided_count} inconclusive and not gated.")
    yield _make_changes_table(shown, document_format, is_detailed=False)
    yield Paragraph(" ".join(remarks))
    if document_format == "html":
        yield Details("All metrics", [_make_changes_table(comparison.metrics, document_format, is_detailed=True)])


def _group_by_scope(changes: Iterable[Change], is_anonymous: bool = False) -> dict[str, list[Change]]:
    groups = defaultdict(list)
    for change in changes:
        groups[_describe_scope(change, is_anonymous)].append(change)
    return groups


def _make_changes_table(changes: Sequence[Change], document_format: DocumentFormat, is_detailed: bool) -> Table:
    rows: list[list[str | Cell]] = []
    for scope, group in _group_by_scope(changes, document_format == "markdown").items():
        for change in group:
            # The terminal shows the name that --margin takes.
            title = (
                change.name + format_qualifiers(change) if document_format == "text" else format_metric_title(change)
            )
            trial_counts = ", ".join(str(value.n if value else 0) for value in (change.base, change.new))
            rows.append(
                [
                    scope,
                    Cell(title, change.name if is_detailed else ""),
                    *(format_side_value(value, change.unit) for value in (change.base, change.new)),
                    _format_change(change),
                    format_interval(change),
                    "" if change.margin is None else format_quantity(change.margin, change.unit),
                    Cell(_format_verdict(change), is_strong=_is_notable(change)),
                    *((change.gate or "", trial_counts) if is_detailed else ("", "")),
                    "; ".join(_list_remarks(change)) if is_detailed or document_format == "html" else "",
                ]
            )
    header = ["Condition", "Metric", "Base", "New", "Change", "95% CI", "Margin", "Verdict", "Gate", "Trials", "Note"]
    return Table(header, rows, layout="grouped")


def _make_overlay_plots(detailed: DetailedComparison) -> list[Plot]:
    pairs = zip(detailed.result.metrics, detailed.inputs, strict=True)
    plots = [
        _make_overlay_plot(change, inputs)
        for change, inputs in sorted(pairs, key=lambda pair: not pair[0].required)
        if change.name.endswith(".t90") and (inputs.first.is_headline or change.domain == "memory")
        if any(reading.is_present for reading in (*inputs.base, *inputs.new))
    ]
    return [plot for plot in plots if plot]


def _select_observations(readings: Sequence[Reading]) -> list[RampObservation]:
    """Return observations from the fastest to the slowest, evenly thinned."""
    ramps = filter(None, (reading.ramp for reading in readings))
    observations = [observation for ramp in ramps for observation in ramp.observations if len(observation.trace)]
    observations.sort(key=lambda observation: observation.edge.t90.low)
    indices = np.linspace(0, len(observations) - 1, min(len(observations), _MAX_PLOTTED_TRIALS))
    return [observations[int(index)] for index in indices]


def _make_overlay_plot(change: Change, inputs: MetricComparison) -> Plot | None:
    sides = _select_observations(inputs.base), _select_observations(inputs.new)
    if not (all(sides) and (ramp := inputs.first.ramp)):
        return None
    slowest_s = max(reading.metric.maximum or reading.metric.value or 0 for reading in (*inputs.base, *inputs.new))
    recorded_s = max(float(observation.trace.t_s[-1]) for side in sides for observation in side)
    end_s = min(recorded_s, 2 * slowest_s) or recorded_s
    scale, unit = choose_time_unit(end_s)

    def draw(axes: "Axes") -> None:
        for side, name, colour, line in zip(sides, ("base", "new"), (BLUE, VERMILION), ("-", "--"), strict=True):
            traces = [(trace, edge.from_mhz) for trace, edge, *_ in side]
            draw_traces(axes, traces, scale, color=colour, alpha=0.3, linewidth=0.7)
            style = {"color": colour, "linestyle": line, "linewidth": 2, "label": f"{name}, median trial", "zorder": 3}
            draw_traces(axes, [traces[len(traces) // 2]], scale, **style)
        axes.set_xlim(-0.04 * end_s * scale, end_s * scale)

    base, new = (format_side_value(value, change.unit) for value in (change.base, change.new))
    caption = f"t90: {base} → {new}; {change.verdict}."
    if any(value and value.sensor == "nvml" for value in (change.base, change.new)):
        caption += " NVML's traces include its lag."
    title = f"{format_ramp_title(ramp)}, under {_describe_scope(change)}"
    return make_plot(title, caption, f"time ({unit})", CLOCK_LABELS[change.domain], draw)


def _get_percentages(change: Change) -> list[float] | None:
    """Return the change, the ends of its CI and the margin as percentages of the base, where all are known."""
    if not (change.base and (base_value := change.base.value)):
        return None
    amounts = (change.change, -base_value if change.low is None else change.low, change.high, change.margin)
    percentages = [100 * amount / abs(base_value) for amount in amounts if amount is not None]
    return percentages if len(percentages) == len(amounts) else None


def _make_change_plots(detailed: DetailedComparison) -> Iterator[Plot]:
    changes = [
        change
        for change, inputs in zip(detailed.result.metrics, detailed.inputs, strict=True)
        # The few trials of a secondary workload give a CI wider than the plot.
        if _get_percentages(change) and (_is_notable(change) or (change.gate and inputs.first.is_primary_workload))
    ]
    for scope, group in _group_by_scope(changes).items():
        kept = sorted(group, key=lambda change: (not change.required, not _is_notable(change)))[:_MAX_PLOTTED_CHANGES]
        draw = partial(_draw_changes, [change for change in group if change in kept])
        caption, height_in = "A diamond fails the gate.", _FRAME_INCHES + _ROW_INCHES * len(kept)
        yield make_plot(scope, caption, "change from the base (%)", "", draw, height_in=height_in)


def _draw_changes(changes: Sequence[Change], axes: "Axes") -> None:
    rows = [(change, percentages) for change in changes if (percentages := _get_percentages(change))]
    limit = min(max(25.0, *(1.7 * max(abs(size), margin) for _, (size, _, _, margin) in rows)), _MAX_PLOTTED_PCT)
    positions, margins = np.arange(len(rows)), np.array([percentages[3] for _, percentages in rows])
    axes.barh(positions, 2 * margins, 0.4, -margins, color=GREY, alpha=0.3, linewidth=0)[0].set_label("margin")
    axes.vlines(np.zeros(len(rows)), positions - 0.2, positions + 0.2, color=GREY, linewidth=1)
    for y, (change, (size, low, high, _)) in enumerate(rows):
        colour, marker = (VERMILION, "D") if change.gate == "failed" else (BLUE, "o")
        marker = ">" if size > limit else "<" if size < -limit else marker
        axes.plot([low, high], [y, y], color=colour, linewidth=2, label="95% CI")
        axes.plot(np.clip(size, -limit, limit), y, marker, color=colour, markersize=5, clip_on=False)
        axes.text(-1.25 * limit, y - 0.3, escape_unprintable(format_metric_title(change)), fontsize=8)
    axes.set(xlim=(-limit, limit), ylim=(len(rows) - 0.6, -0.7), yticks=[])
    axes.spines["left"].set_visible(False)
