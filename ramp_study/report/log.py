"""The report on a log or a recording: each GPU's verdict, what its samples show, and what they cannot."""

from collections.abc import Iterator, Sequence
from functools import partial
from typing import TYPE_CHECKING, Any

import numpy as np

from ramp_study import __version__
from ramp_study.analysis.trace import Floats
from ramp_study.core.metric import Metric, get_metric_spec
from ramp_study.core.text import format_count
from ramp_study.core.units import format_duration
from ramp_study.report.document import (
    Block,
    BulletList,
    Command,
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
    describe_value,
    format_estimate,
    format_qualifiers,
    format_quantity,
    get_ramp_title,
    make_metrics_table,
)
from ramp_study.report.plots import BLUE, CLOCK_LABELS, GREEN, GREY, INK, VERMILION, draw_traces, make_plot
from ramp_study.results.log_analysis import CAUSE_TITLES, CauseLoss, LogDetails
from ramp_study.results.log_formats.formats import SMI_COMMAND
from ramp_study.results.log_formats.reader import RECORDING
from ramp_study.results.result import GpuResult, RampResult

if TYPE_CHECKING:
    from matplotlib.axes import Axes

_TIMELINE_COLUMNS = 900  # about the pixels across a wide plot
_MAX_PLOTTED_OBSERVATIONS, _MAX_RAMP_MARKERS = 25, 150
_SLOW_POLL_S = 0.11
_MIN_LISTED_LOSS_PCT = 0.5
_METHOD = (
    "A log has the clock that the driver reports, which is cached and can read 10% high under heavy load. It shows "
    "load later still, as utilisation over a window or as power. Each time allows for the sensor's update period, that "
    "window and the time between rows. “At most” means faster than the log resolves; “at least” means not finished "
    "when the next load came or the log ended. ± gives the 95% CI of the mean. The time lost assumes that speed is "
    "proportional to the SM clock; memory-bound work loses less."
)
_KEEP_WARM = "Keep the clock up with `nvidia-smi -lgc` or `ramp_study.keep_warm()`."
_REMEDIES = {
    "thermal": "Improve the cooling, or lower the power limit.",
    "power_brake": "Check the power supply and its cables.",
    "hw_slowdown": "Check the cooling and the power supply.",
    "power_cap": "Raise the limit with `nvidia-smi -pl`, if the board allows it.",
    "board_limit": "Check the board's and the chassis's power and thermal settings.",
    "clock_setting": "Reset it with `nvidia-smi -rgc` or `-rac`.",
    "reliability": "That is normal at the top of the boost range.",
    "ramp_up": _KEEP_WARM,
    "stuck": "Look for a clock lock (`nvidia-smi -rgc`), a power-saving mode or a power supply fault.",
    "light_load": f"That is normal, and matters only for latency. {_KEEP_WARM}",
    "unknown": "Log the power, temperature and clock event reasons.",
}
_SHAPES = {"step": "as a step", "staircase": "in stages", "linear": "linearly", "exponential": "exponentially"}
_PART_PHRASES = {"delay": "begins after", "hold": "holds for", "t90": "90% done after", "tau": "time constant"}
_LEVEL_TITLES = {"clock.busy": "Clock under load", "clock.idle": "Idle clock", "power.idle": "Power at the idle clock"}
_RAMP_MARKERS = {
    "ramp_up": ("^", GREEN),
    "ramp_down": ("v", GREEN),
    "throttle": ("v", BLUE),
    "recovery": ("^", BLUE),
    "rise": ("^", GREY),
    "fall": ("v", GREY),
}


def build_document(results: Sequence[GpuResult], document_format: DocumentFormat) -> Document:
    """Return the report on the GPUs of one log."""
    first, log = results[0], _get_log(results[0])
    title = f"{first.path.name or first.path} ({log.format})" + (f": {first.label}" if first.label else "")
    blocks: list[Block] = [BulletList(log.file_notes, "warning")]
    blocks += [_build_gpu_section(gpu, document_format) for gpu in results]
    if command := next(filter(None, map(_get_logging_command, results)), None):
        blocks += [Paragraph("This command logs all that is needed:"), Command(command)]
    if document_format == "html":
        blocks.append(Section("Method", [Paragraph(_METHOD), Paragraph(f"ramp-study {__version__}", "note")]))
    return Document(f"GPU clock ramps: {title}", blocks)


def build_json(results: Sequence[GpuResult]) -> dict[str, object]:
    log, gpus = _get_log(results[0]), [_build_gpu_json(gpu) for gpu in results]
    return {"source": "log", "format": log.format, "label": results[0].label, "notes": log.file_notes, "gpus": gpus}


def _build_gpu_json(gpu: GpuResult) -> dict[str, object]:
    log, samples = _get_log(gpu), gpu.samples
    has_interval = log.readings.has_times and samples.sample_count > 1
    return {
        "index": gpu.index,
        "name": gpu.name,
        "driver": gpu.driver,
        "verdict": log.verdict,
        "samples": samples.sample_count,
        "min_mhz": _to_json_number(samples.min_mhz),
        "max_mhz": _to_json_number(samples.max_mhz),
        "duration_s": samples.duration_s,
        "interval_s": round(log.readings.timeline.interval_s, 6) if has_interval else None,
        "load_from": log.activity and log.activity.evidence,
        "ramps": [
            {
                "name": ramp.name,
                "domain": ramp.domain,
                "count": ramp.count,
                "shape": ramp.shape,
                "from_mhz": _to_json_number(ramp.from_mhz),
                "to_mhz": _to_json_number(ramp.to_mhz),
            }
            for ramp in gpu.ramps
        ],
        "metrics": gpu.metrics,
        "notes": [*log.readings.notes, *_describe_limits(gpu), *_describe_logging_gaps(log)],
        "logging_command": _get_logging_command(gpu),
    }


def _to_json_number(mhz: float | None) -> float | None:
    return int(mhz) if mhz is not None and mhz.is_integer() else mhz


def _get_log(gpu: GpuResult) -> LogDetails:
    assert gpu.log
    return gpu.log


def _get_logging_command(gpu: GpuResult) -> str | None:
    """Return the command that logs enough, if this log does not and nvidia-smi can."""
    log = _get_log(gpu)
    is_incomplete = any(_describe_logging_gaps(log)) or any(loss.cause == "unknown" for loss in log.verdict.causes[:1])
    return SMI_COMMAND if is_incomplete and log.format not in (RECORDING, "tegrastats") else None


def _build_gpu_section(gpu: GpuResult, document_format: DocumentFormat) -> Section:
    log = _get_log(gpu)
    blocks: list[Block] = [
        Verdict(_describe_verdict(gpu), list(_describe_causes(log)), is_good=log.verdict.status == "unaffected"),
        Paragraph(_describe_samples(gpu)),
        BulletList(log.readings.notes, "warning"),
        BulletList([*_describe_ramps(gpu), *_describe_levels(gpu), *_describe_sensor(gpu)]),
        BulletList([*_describe_limits(gpu), *_describe_logging_gaps(log)], "limit"),
    ]
    if document_format == "html":
        blocks += [*_make_timeline_plots(gpu), *(_make_ramp_plot(gpu, ramp) for ramp in gpu.ramps if ramp.metrics)]
        environment = Table(["", ""], list(gpu.environment.describe().items()))
        blocks.append(Details("All metrics", [make_metrics_table(gpu.metrics, _LEVEL_TITLES), environment]))
    title = ", ".join(filter(None, [f"GPU {gpu.index}", gpu.name, gpu.driver and f"driver {gpu.driver}"]))
    return Section(title, blocks)


def _describe_verdict(gpu: GpuResult) -> str:
    log = _get_log(gpu)
    verdict, max_sm_mhz = log.verdict, log.readings.max_sm_mhz
    bound = f"at most {format_quantity(verdict.max_lost_pct or 0, '%')} of the busy time"
    if verdict.max_lost_s and gpu.samples.sample_count > 1:
        bound += f" ({_format_long_duration(verdict.max_lost_s)})"
    match verdict.status:
        case "stuck":
            maximum = f", of a maximum of {max_sm_mhz:.0f} MHz" if max_sm_mhz else ""
            return f"The clock was stuck at {verdict.causes[0].clock_mhz:.0f} MHz under heavy load{maximum}."
        case "slowed":
            return "Low clocks cost this workload time" + ("." if verdict.capped_by else f": {bound}.")
        case "capped":
            return "The clock was limited throughout, so the log cannot tell how much time that cost."
        case "unresolved":
            return f"No slowdown shows, but ramp-ups faster than this log resolves could cost {bound}."
        case "unaffected":
            return f"Low clocks did not slow this workload: they cost {bound}."
    if verdict.causes:
        return (
            f"The clock stayed at {verdict.causes[0].clock_mhz:.0f} MHz, and the log does not show how high it can go."
        )
    cause = "the GPU was never clearly busy" if log.activity else "the log does not show when the GPU was busy"
    return f"Whether low clocks cost time is unknown: {cause}."


def _describe_causes(log: LogDetails) -> Iterator[str]:
    verdict = log.verdict
    if verdict.status in ("stuck", "slowed", "unknown"):
        for index, loss in enumerate(verdict.causes[:3]):
            if index == 0 or loss.lost_pct >= max(_MIN_LISTED_LOSS_PCT, verdict.causes[0].lost_pct / 10):
                yield _describe_loss(loss, verdict.full_clock_mhz)
    if verdict.capped_by:
        name, remedy = CAUSE_TITLES[verdict.capped_by], _REMEDIES[verdict.capped_by]
        maximum = f" (the GPU's maximum is {log.readings.max_sm_mhz:.0f} MHz)" if log.readings.max_sm_mhz else ""
        yield f"Even {verdict.full_clock_mhz:.0f} MHz, the highest sustained{maximum}, was limited by {name}. {remedy}"


def _describe_loss(loss: CauseLoss, full_clock_mhz: float | None) -> str:
    name, remedy = CAUSE_TITLES[loss.cause], _REMEDIES[loss.cause]
    if loss.is_inferred:
        name = f"probably {name}, by the {'temperature' if loss.cause == 'thermal' else 'power draw'}"
    if not full_clock_mhz:
        return f"Cause: {name}. {remedy}"
    clocks = f"{loss.clock_mhz:.0f} of {full_clock_mhz:.0f} MHz"
    return f"{format_quantity(loss.lost_pct, '%')} at about {clocks}: {name}. {remedy}"


def _format_long_duration(duration_s: float) -> str:
    if duration_s < 600:
        return format_duration(duration_s)
    return f"{duration_s / 60:.0f} min" if duration_s < 7200 else f"{duration_s / 3600:.1f} h"


def _describe_samples(gpu: GpuResult) -> str:
    readings, samples = _get_log(gpu).readings, gpu.samples
    timeline, text = readings.timeline, format_count(samples.sample_count, "sample")
    if readings.has_times and samples.sample_count > 1:
        text += f" over {_format_long_duration(timeline.duration_s)}, one every {format_duration(timeline.interval_s)}"
    if len(timeline.section_rows) > 1:
        text += f", in {len(timeline.section_rows)} sections (pauses and wall-clock changes are removed)"
    if samples.min_mhz == samples.max_mhz:
        return f"{text}. The reported clock was {samples.min_mhz:.0f} MHz throughout."
    return f"{text}. The reported clock was between {samples.min_mhz:.0f} and {samples.max_mhz:.0f} MHz."


def _format_ramp_title(gpu: GpuResult, ramp: RampResult) -> str:
    is_only_kind = ramp.name in ("rise", "fall") and not _get_log(gpu).activity
    return (ramp.name.capitalize() if is_only_kind else get_ramp_title(ramp.name)) + format_qualifiers(ramp)


def _describe_ramp(gpu: GpuResult, ramp: RampResult) -> str:
    count = "once" if ramp.count == 1 else f"{ramp.count} times"
    times = [
        _describe_time(phrase, metric, _get_log(gpu).sensor_refresh_s)
        for part, phrase in _PART_PHRASES.items()
        if (metric := ramp.find_metric(part)) and (part != "tau" or metric.status == "measured")
    ]
    return "; ".join([f"{count}, from {ramp.from_mhz:.0f} to {ramp.to_mhz:.0f} MHz, {_SHAPES[ramp.shape]}", *times])


def _describe_time(phrase: str, metric: Metric, refresh_s: float) -> str:
    if metric.status == "lower_bound" and (metric.value or 0) < refresh_s:
        return "not logged from start to end"
    text = f"{phrase} {format_estimate(metric, is_prose=True)}"
    if metric.status == "measured" and metric.low is None:  # one ramp has no CI, but its sensor error is known
        text += f" (± {format_duration(metric.sensor_error)})"
    return text


def _describe_ramps(gpu: GpuResult) -> Iterator[str]:
    log = _get_log(gpu)
    if alternation := log.segmentation.alternation:
        yield (
            f"For {alternation.fraction:.0%} of the log the clock alternates between about {alternation.low_mhz:.0f} "
            f"and {alternation.high_mhz:.0f} MHz, too fast to count or time."
        )
    elif not gpu.ramps:
        yield "No ramp seen."
    for ramp in gpu.ramps:
        if ramp.domain == "sm" or ramp.metrics:
            yield f"{_format_ramp_title(gpu, ramp)}: {_describe_ramp(gpu, ramp)}."
    if minor_count := len(log.ramps) - sum(len(group.ramps) for group in log.groups):
        yield f"Not listed: {format_count(minor_count, 'minor transition')}."
    for name in ("ramp_up.t90", "ramp_down.hold", "throttle.t90"):
        kind = name.partition(".")[0]
        if (metric := gpu.find_metric(name)) and not gpu.find_ramp(kind):
            yield f"No {get_ramp_title(kind).lower()}: {metric.note}."


def _describe_levels(gpu: GpuResult) -> Iterator[str]:
    levels = [
        f"{(_LEVEL_TITLES.get(name) or get_metric_spec(name).title).lower()} {describe_value(metric)}"
        for name in ("clock.busy", "throttle.sustained_clock", "clock.idle", "power.idle", "power.held")
        if (metric := gpu.find_metric(name))
    ]
    if levels:
        yield f"Levels: {'; '.join(levels)}."
    if busy := gpu.find_metric("load.busy"):
        text = f"The GPU was busy {describe_value(busy)} of the time"
        if below := gpu.find_metric("load.below_full"):
            text += f", and {describe_value(below)} of the busy time ran below the full clock ({below.note})"
        yield text + "."
    if (throttled := gpu.find_metric("load.throttled")) and throttled.value and throttled.note:
        has_reasons = "reasons" in _get_log(gpu).readings.values
        evidence = f"the driver reported {throttled.note}" if has_reasons else "the power was at its limit"
        yield f"For {describe_value(throttled)} of the busy time {evidence}."


def _describe_sensor(gpu: GpuResult) -> Iterator[str]:
    log = _get_log(gpu)
    if (refresh := gpu.find_metric("nvml.refresh")) and refresh.status == "measured":
        yield f"The sensor updates every {describe_value(refresh)}, and nothing faster can be resolved."
    elif refresh and gpu.ramps:
        yield f"The sensor's update period is unknown; times allow for up to {format_duration(log.sensor_refresh_s)}."
    if log.readings.column_names and not log.format.startswith(("nvidia-smi", "tegrastats")):
        columns = ", ".join(f"{name} ({title})" for title, name in log.readings.column_names.items())
        yield f"Columns used: {columns}.".replace("\ufffd", "")


def _describe_limits(gpu: GpuResult) -> Iterator[str]:
    log = _get_log(gpu)
    kinds = {ramp.name for ramp in gpu.ramps if ramp.domain == "sm"}
    if log.loads and not gpu.find_metric("ramp_up.t90") and log.readings.has_times:
        yield "No load starts from a settled idle clock. To time a ramp-up, start logging some seconds before the load."
    if log.activity and kinds & {"rise", "fall"}:
        yield (
            "The other transitions follow no clear start or end of load. A high clock does not prove load: "
            "a CUDA context, a display or very light work raises it too."
        )
    if (hold := gpu.find_metric("ramp_down.hold")) and "ramp_down" in kinds:
        yield "The hold counts from the end of load, so it includes any time for which a context stayed open."
        if hold.maximum and (longer_count := sum(held_s > hold.maximum for held_s in log.held_times_s)):
            yield f"The clock also stayed up through {format_count(longer_count, 'longer gap')}, which the hold omits."
    if (rise := gpu.find_metric("ramp_up.t90")) and rise.status == "upper_bound":
        yield "The ramp-up is too fast for this log to resolve. `ramp-study run` times it on the device."
    if not log.readings.has_nvml_memory_scale and "memory_mhz" in log.readings.values:
        yield f"{log.format}'s memory clock is on another scale than NVML's (1/8 for GDDR6X); do not compare them."


def _describe_logging_gaps(log: LogDetails) -> Iterator[str]:
    timeline = log.readings.timeline
    if not log.readings.has_times and len(timeline.t_s) > 1:
        yield "With no timestamps, the log gives levels and shapes only. For times, give its rate with --interval."
    elif timeline.interval_s > _SLOW_POLL_S and len(timeline.t_s) > 1:
        yield f"With a row every {format_duration(timeline.interval_s)}, faster changes can go unseen."
    if not log.activity:
        yield "No utilisation or power shows when the GPU was busy, so delays, holds and throttling are unknown."
    elif log.activity.evidence == "power":
        yield "Load is inferred from power, since no utilisation shows it; light load counts as idle."


def _make_timeline_plots(gpu: GpuResult) -> Iterator[Plot]:
    log = _get_log(gpu)
    x_label = "time (s)" if log.readings.has_times else "row"
    yield make_plot("Reported SM clock", "", x_label, "MHz", partial(draw_clock_timeline, gpu), is_wide=True)
    series = {
        "utilisation_pct": ("Utilisation", "%"),
        "power_w": ("Power", "W"),
        "temperature_c": ("Temperature", "°C"),
    }
    for role, (title, unit) in series.items():
        if (values := log.readings.get_filled(role)) is not None:
            draw = partial(_draw_sensor_timeline, log, role, values)
            yield make_plot(title, "", x_label, unit, draw, is_wide=True, height_in=2.2)


def _draw_series(axes: "Axes", log: LogDetails, values: Floats, **style: Any) -> None:
    """Draw a step plot, or for a long log the extremes of each pixel column, so that short ramps still show."""
    boundaries_s = log.readings.timeline.boundaries_s
    if len(values) > _TIMELINE_COLUMNS:
        rows = np.linspace(0, len(values), _TIMELINE_COLUMNS, endpoint=False).astype(int)
        extremes = np.column_stack([np.minimum.reduceat(values, rows), np.maximum.reduceat(values, rows)])
        axes.plot(np.repeat(boundaries_s[rows], 2), extremes.ravel(), **style)
    else:
        axes.step(boundaries_s, np.append(values, values[-1]), where="post", **style)
    axes.set_xlim(0, boundaries_s[-1])


def _draw_loads(axes: "Axes", log: LogDetails) -> None:
    boundaries_s = log.readings.timeline.boundaries_s
    spans_s: list[list[float]] = []
    for load in log.loads:
        if spans_s and boundaries_s[load.first_row] - spans_s[-1][1] < boundaries_s[-1] / _TIMELINE_COLUMNS:
            spans_s[-1][1] = boundaries_s[load.end_row]
        else:
            spans_s.append([boundaries_s[load.first_row], boundaries_s[load.end_row]])
    if ranges_s := [(start_s, end_s - start_s) for start_s, end_s in spans_s]:
        style = {"color": GREY, "alpha": 0.2, "linewidth": 0, "label": "load"}
        axes.broken_barh(ranges_s, (0, 1), transform=axes.get_xaxis_transform(), **style)  # type: ignore[arg-type]


def draw_clock_timeline(gpu: GpuResult, axes: "Axes") -> None:
    """Draw the reported clock with the loads, levels and ramps that were found in it."""
    log = _get_log(gpu)
    segmentation, mhz = log.segmentation, log.readings.values["sm_mhz"]
    _draw_loads(axes, log)
    _draw_series(axes, log, mhz, color=VERMILION, linewidth=1.2, label="reported clock")
    if len(segmentation.levels_mhz) < _TIMELINE_COLUMNS / 4:
        _draw_series(axes, log, segmentation.row_levels_mhz, color=INK, linewidth=0.6, label="levels")
    if full_clock_mhz := log.verdict.full_clock_mhz:
        axes.axhline(full_clock_mhz, color=GREY, linestyle="--", linewidth=0.8, label="full clock")
    if sustained_mhz := gpu.find_value("throttle.sustained_clock"):
        axes.axhline(sustained_mhz, color=BLUE, linestyle=":", linewidth=1, label="sustained clock")
    for group in log.groups:
        ramps = group.ramps[:: -(-len(group.ramps) // _MAX_RAMP_MARKERS)]
        times_s = log.readings.timeline.t_s[segmentation.first_rows[[ramp.from_level + 1 for ramp in ramps]]]
        middles_mhz = segmentation.levels_mhz[[[ramp.from_level, ramp.to_level] for ramp in ramps]].mean(axis=1)
        marker, colour = _RAMP_MARKERS[group.kind]
        axes.plot(times_s, middles_mhz, marker, color=colour, markersize=6, label=get_ramp_title(group.kind).lower())
    axes.set_ylim(0, 1.05 * max(mhz.max(), full_clock_mhz or 0))


def _draw_sensor_timeline(log: LogDetails, role: str, values: Floats, axes: "Axes") -> None:
    _draw_loads(axes, log)
    _draw_series(axes, log, values, color=BLUE, linewidth=1)
    if role == "power_w" and log.readings.power_limit_w is not None:
        limits_w = np.broadcast_to(log.readings.power_limit_w, values.shape)
        _draw_series(axes, log, limits_w, color=GREY, linestyle="--", linewidth=0.8, label="power limit")
    axes.set_ylim(bottom=0)


def _make_ramp_plot(gpu: GpuResult, ramp: RampResult) -> Plot:
    plotted = ramp.observations[:: -(-len(ramp.observations) // _MAX_PLOTTED_OBSERVATIONS)]
    t90s_s = [edge.t90.high if np.isfinite(edge.t90.high) else trace.t_s[-1] for trace, edge, *_ in plotted]
    end_s = 1.5 * max(*t90s_s, _get_log(gpu).sensor_refresh_s)

    def draw_observations(axes: "Axes") -> None:
        traces = [trace.between(-np.inf, max(end_s, trace.t_s[0])) for trace, *_ in plotted]
        style = {"color": VERMILION, "alpha": max(0.5, 1 / len(plotted)), "linewidth": 1.2}
        draw_traces(axes, [(trace, trace.mhz[0]) for trace in traces], 1.0, **style)
        axes.set_xlim(-0.2 * end_s, end_s)

    triggers = {"ramp_up": "load began", "throttle": "load began", "rise": "it began", "fall": "it began"}
    x_label = f"seconds since {triggers.get(ramp.name, 'load ended')}"
    title, caption = _format_ramp_title(gpu, ramp), _describe_ramp(gpu, ramp)
    return make_plot(title, caption, x_label, CLOCK_LABELS[ramp.domain], draw_observations)
