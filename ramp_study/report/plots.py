"""Plots of ramps and trials, as inline SVG in the page's colours. matplotlib is imported only to render one."""

import io
import re
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from itertools import cycle
from typing import TYPE_CHECKING, Any

import numpy as np

from ramp_study.analysis.edges import RampObservation
from ramp_study.analysis.periods import MAX_REFRESH_S
from ramp_study.analysis.trace import Floats, Trace
from ramp_study.core.text import format_count
from ramp_study.core.trial import Trial
from ramp_study.core.units import NS_PER_S, to_ns
from ramp_study.experiments.governor import HeldOutCheck
from ramp_study.experiments.traces import get_nvml_readings, get_nvml_trace, get_true_clock
from ramp_study.report.document import Image, LegendEntry, Plot
from ramp_study.report.formatting import format_ramp_title, format_value
from ramp_study.results.result import GpuResult, RampResult
from ramp_study.results.traces import find_corners

if TYPE_CHECKING:
    from matplotlib.axes import Axes

# Okabe and Ito's palette, which colour-blind readers can tell apart.
BLUE, VERMILION, GREEN, GREY = "#0072b2", "#d55e00", "#009e73", "#888888"
INK = "#010101"  # stands for the page's text colour
CLOCK_LABELS = {"sm": "SM clock (MHz)", "memory": "memory clock (MHz)"}

_PAPER = "#fefefe"  # stands for the page's background
_CSS_COLOURS = {INK: "var(--ink)", _PAPER: "var(--paper)", BLUE: "var(--blue)"}
_CONDITION_COLOURS = (BLUE, VERMILION, GREEN, "#cc79a7", "#e69f00", "#56b4e9", "#8c564b", "#9a9a00")
_EXPERIMENT_COLOURS = (GREY, GREEN, "#e69f00", "#cc79a7", "#56b4e9", "#f0e442")
# In the order of the plots: each ramp's trigger, the name of the shaded time, and whether that follows the trigger.
_TRIGGERS = {
    "ramp_up": ("load began", "load", True),
    "ramp_down": ("load ended", "load", False),
    "throttle": ("load began", "heavy load", True),
    "recovery": ("heavy load ended", "heavy load", False),
    "context_up": ("context creation began", "context", True),
    "context": ("the context ended", "context", False),
}
_LEGEND_SYMBOLS = {"-": "solid", "--": "dashed", "-.": "dashed", ":": "dotted", "None": "marker"}
_STYLE = {
    "svg.fonttype": "none",
    "font.size": 9,
    "text.parse_math": False,
    "axes.formatter.useoffset": False,
    "axes.spines.top": False,
    "axes.spines.right": False,
    **dict.fromkeys(("text.color", "axes.edgecolor", "axes.labelcolor", "xtick.color", "ytick.color"), INK),
}
# Inches: the width, the height, and the margins on the left, bottom, right and top. On a phone, the page doubles the
# font size of a wide plot, which its margins allow for.
_NARROW_LAYOUT, _WIDE_LAYOUT = (4.0, 2.2, 0.48, 0.42, 0.15, 0.22), (9.6, 3.2, 0.9, 0.75, 0.3, 0.45)
_MAX_POINTS = 1500


def make_plot(
    title: str,
    caption: str,
    x_label: str,
    y_label: str,
    draw: "Callable[[Axes], object]",
    is_wide: bool = False,
    height_in: float | None = None,
) -> Plot:
    """Return a plot that calls `draw` when it is rendered. Each distinct label of an artist is a legend entry."""
    return Plot(title, caption, partial(_render_image, x_label, y_label, draw, is_wide, height_in), is_wide)


def _render_image(
    x_label: str, y_label: str, draw: "Callable[[Axes], object]", is_wide: bool, height_in: float | None
) -> Image:
    import matplotlib as mpl
    from matplotlib.figure import Figure

    width, default_height, left, bottom, right, top = _WIDE_LAYOUT if is_wide else _NARROW_LAYOUT
    height, output = height_in or default_height, io.StringIO()
    with mpl.rc_context(_STYLE):  # type: ignore[arg-type]
        figure = Figure(figsize=(width, height))
        axes = figure.add_axes((left / width, bottom / height, 1 - (left + right) / width, 1 - (bottom + top) / height))
        axes.locator_params(nbins=5)
        if is_wide:
            axes.tick_params("x", pad=10)
        # Fixed positions spare matplotlib from measuring every tick label twice more.
        figure.text(0.5, 0.04 / height, x_label, ha="center", va="bottom")
        figure.text(0, 1 - 0.58 * top / height, y_label)
        for axis in (axes.xaxis, axes.yaxis):
            axis.set_label_coords(0, 0)
        axes.set_title("", y=1)
        draw(axes)
        metadata = dict.fromkeys(("Date", "Creator", "Format", "Type"))
        figure.savefig(output, format="svg", transparent=True, metadata=metadata)
        legend = {entry.label: entry for other in figure.axes for entry in _iterate_legend_entries(other)}
    return Image(_minify_svg(output.getvalue()), list(legend.values()))


def _iterate_legend_entries(axes: "Axes") -> Iterator[LegendEntry]:
    from matplotlib.colors import to_hex
    from matplotlib.lines import Line2D

    artist: Any
    for artist, label in zip(*axes.get_legend_handles_labels(), strict=True):
        is_line = isinstance(artist, Line2D)
        colour = to_hex(artist.get_color() if is_line else np.ravel(artist.get_facecolor())[:3].tolist())
        symbol = _LEGEND_SYMBOLS[artist.get_linestyle()] if is_line else "area"
        yield LegendEntry(label, _CSS_COLOURS.get(colour, colour), symbol)


def _minify_svg(svg: str) -> str:
    svg = svg[svg.index("<svg") :]
    for colour, variable in _CSS_COLOURS.items():
        svg = svg.replace(colour, variable)
    svg = re.sub(r'<style.*?</style>| id="\w+_\d+"|font-family: [^;"]*;? ?', "", svg, flags=re.DOTALL)
    return re.sub(r"(\.\d\d)\d+(?=[ \"])", r"\1", re.sub(r"\s*\n\s*", " ", svg))


def choose_time_unit(end_s: float) -> tuple[float, str]:
    """Return the factor from seconds to the unit that suits an axis up to `end_s`, and that unit."""
    return (1e3, "ms") if end_s < 1 else (1.0, "s")


def _select_corners(t_s: Floats, mhz: Floats) -> tuple[Floats, Floats]:
    """Return only the points at which a step plot visibly turns."""
    is_corner = find_corners(mhz)
    stride = max(1, int(is_corner.sum()) // _MAX_POINTS)
    return t_s[is_corner][::stride], mhz[is_corner][::stride]


def _get_step_points(trace: Trace, before_mhz: float) -> tuple[Floats, Floats]:
    """Return the points of a step plot that begins at `before_mhz`, so that a jump at the trigger shows."""
    t_s, mhz = _select_corners(trace.t_s if trace.refresh_s else trace.since_s, trace.mhz)
    end_s = trace.t_s[-1]
    return np.concatenate([[min(-end_s, t_s[0])], t_s, [end_s]]), np.concatenate([[before_mhz], mhz, mhz[-1:]])


def draw_traces(axes: "Axes", traces: list[tuple[Trace, float]], scale: float, **style: Any) -> None:
    """Draw each trace from its level before the trigger, all as one line. `scale` multiplies the seconds."""
    t_s, mhz = _join_lines([_get_step_points(trace, before_mhz) for trace, before_mhz in traces if len(trace)])
    axes.step(scale * t_s, mhz, where="post", **style)


def _join_lines(lines: Sequence[tuple[Floats, Floats]]) -> tuple[Floats, Floats]:
    """Return the lines as one, broken by NaN, which matplotlib draws much faster than many."""
    x, y = (np.concatenate([[], *(np.append(line[axis], np.nan) for line in lines)]) for axis in (0, 1))
    return x, y


def make_ramp_plots(result: GpuResult) -> tuple[list[Plot], list[Plot]]:
    """Return the plots of the headline ramps, and those of other workloads. Each overlays the conditions."""
    groups: dict[tuple[str, str, str | None], list[RampResult]] = defaultdict(list)
    for ramp in result.ramps:
        groups[ramp.name, ramp.domain, ramp.workload].append(ramp)
    order = [*_TRIGGERS, *(ramp.name for ramp in result.ramps)]
    headline_plots: list[Plot] = []
    other_plots: list[Plot] = []
    for ramps in sorted(groups.values(), key=lambda ramps: (ramps[0].domain != "sm", order.index(ramps[0].name))):
        if moving := [ramp for ramp in ramps if ramp.shape != "flat"]:
            (headline_plots if result.is_headline_ramp(moving[0]) else other_plots).append(
                _make_ramp_plot(result, ramps, moving)
            )
    return headline_plots, other_plots


def _make_ramp_plot(result: GpuResult, ramps: list[RampResult], moving: list[RampResult]) -> Plot:
    marked, colours = moving[0], dict(zip(result.conditions, cycle(_CONDITION_COLOURS)))
    trigger, shade_label, is_shaded_after = _TRIGGERS.get(marked.name, ("the trigger", None, False))
    observations = [observation for ramp in moving for observation in ramp.observations]
    recorded_s = max(float(observation.trace.t_s[-1]) for observation in observations)
    slowest_s = max(observation.edge.t90.high for observation in observations if observation.edge.shape != "flat")
    end_s = min(recorded_s, 1.5 * slowest_s) or recorded_s
    start_s, (scale, unit) = -0.12 * end_s, choose_time_unit(end_s)

    def draw(axes: "Axes") -> None:
        if shade_label:
            span_s = (0, end_s) if is_shaded_after else (start_s, 0)
            axes.axvspan(*(scale * t_s for t_s in span_s), color=GREY, alpha=0.15, linewidth=0, label=shade_label)
        for ramp in ramps:
            typical, colour = _select_typical(ramp), colours[ramp.condition]
            if ramp is marked:
                traces = [(trace, edge.from_mhz) for trace, edge, *_ in ramp.observations]
                draw_traces(axes, traces, scale, color=colour, alpha=0.35, linewidth=0.7)
            # The other conditions are wider, so that they show where they coincide with the marked one.
            width, zorder = (1.8, 4) if ramp is marked else (3, 3)
            style = {"color": colour, "linewidth": width, "label": ramp.condition, "zorder": zorder}
            draw_traces(axes, [(typical.trace, typical.edge.from_mhz)], scale, **style)
        _draw_nvml_and_fit(axes, result, marked, scale)
        _mark_times(axes, marked, scale, end_s)
        axes.set_xlim(scale * start_s, scale * end_s)

    caption = f"{marked.from_mhz:.0f} to {marked.to_mhz:.0f} MHz under {marked.condition}"
    caption += f", {format_count(marked.count, 'trial')}" + (
        ", seen by NVML with its lag." if marked.sensor == "nvml" else "."
    )
    x_label = f"time since {trigger} ({unit})"
    return make_plot(format_ramp_title(marked), caption, x_label, CLOCK_LABELS[marked.domain], draw)


def _select_typical(ramp: RampResult) -> RampObservation:
    """Return the observation whose t90 is nearest to the mean, so that it agrees with the marks."""
    t90 = ramp.find_metric("t90")
    mean_s = t90.value if t90 and t90.value else 0
    return min(ramp.observations, key=lambda other: (other.edge.shape == "flat", abs(other.edge.t90.low - mean_s)))


def _find_trial(result: GpuResult, observation: RampObservation) -> Trial | None:
    trials = (trial for trial in result.load_run().trials if not trial.exclusion_reason)
    return next((trial for trial in trials if trial.info.trial_id == observation.trial_id), None)


def _draw_nvml_and_fit(axes: "Axes", result: GpuResult, ramp: RampResult, scale: float) -> None:
    typical, refresh_s = _select_typical(ramp), result.refresh_s or MAX_REFRESH_S
    if ramp.sensor == "device" and (trial := _find_trial(result, typical)):
        end_ns = min(typical.origin_ns + to_ns(typical.trace.t_s[-1] + refresh_s), trial.info.events[-1].end_ns)
        if len(nvml := get_nvml_trace(trial, "sm_mhz", refresh_s, typical.origin_ns, end_ns)):
            draw_traces(axes, [(nvml, nvml.mhz[0])], scale, color=GREY, linestyle="--", linewidth=1.3, label="NVML")
    if typical.edge.fit:
        t_s = np.linspace(0, typical.trace.t_s[-1], 200)
        axes.plot(scale * t_s, typical.edge.evaluate_fit_mhz(t_s), ":", color=INK, linewidth=1.4, label="fit", zorder=5)


def _mark_times(axes: "Axes", ramp: RampResult, scale: float, end_s: float) -> None:
    for part, name in (("delay", "delay"), ("hold", "hold time"), ("t90", "t90")):
        metric = ramp.find_metric(part)
        if not (metric and metric.value and metric.status != "lower_bound" and metric.value < end_s):
            continue
        is_on_left = metric.value > (0.8 if part == "t90" else 0.35) * end_s
        # A rise leaves the upper left and the lower right free, and a fall the other two corners.
        inset = 0.16 if part == "t90" else 0.3
        height = 1 - inset if is_on_left == (ramp.to_mhz > ramp.from_mhz) else inset
        axes.axvline(scale * metric.value, color=INK, linewidth=0.7, zorder=6)
        axes.annotate(
            f"{name} {format_value(metric, metric.unit)}",
            (scale * metric.value, height),
            (-4 if is_on_left else 4, 0),
            xycoords=("data", "axes fraction"),
            textcoords="offset points",
            ha="right" if is_on_left else "left",
            va="center",
            bbox={"facecolor": _PAPER, "alpha": 0.85, "linewidth": 0, "pad": 1},
            zorder=7,
        )


def make_throttle_plots(result: GpuResult, ramp: RampResult) -> Iterator[Plot]:
    """Yield the clock, the power and the temperature over the whole load, in every trial of `ramp`."""
    load_s = max(float(observation.trace.t_s[-1]) for observation in ramp.observations)
    limit_w, refresh_s = ramp.throttling.power_limit_w if ramp.throttling else None, result.refresh_s or MAX_REFRESH_S
    trials = [(trial, item.origin_ns) for item in ramp.observations if (trial := _find_trial(result, item))]

    def read_field(field: str, factor: float = 1.0) -> list[tuple[Floats, Floats]]:
        traces = [get_nvml_trace(trial, field, refresh_s, t_ns, t_ns + to_ns(load_s)) for trial, t_ns in trials]
        return [(trace.t_s, factor * trace.mhz) for trace in traces if len(trace)]

    def draw(lines: list[tuple[Floats, Floats]], limit: float | None, axes: "Axes") -> None:
        axes.axvspan(0, load_s, color=GREY, alpha=0.15, linewidth=0, label=f"{ramp.workload} load")
        axes.step(*_join_lines(lines), where="post", color=BLUE, alpha=0.8, linewidth=1, label="trials")
        if limit:
            axes.axhline(limit, color=VERMILION, linestyle="--", linewidth=1.3, label=f"power limit, {limit:.0f} W")
        axes.set_xlim(-0.05 * load_s, load_s)

    clocks = [_get_step_points(trace, edge.from_mhz) for trace, edge, *_ in ramp.observations]
    for title, unit, lines, limit in (
        ("SM clock", "MHz", clocks, None),
        ("Power", "W", read_field("power_mw", 1e-3), limit_w),
        ("Temperature", "°C", read_field("temperature_c"), None),
    ):
        if lines:
            title = f"{title} under {ramp.workload} load"
            yield make_plot(title, "", "time since load began (s)", unit, partial(draw, lines, limit))


def make_residuals_plot(ramp: RampResult) -> Plot:
    def draw(axes: "Axes") -> None:
        axes.axhline(0, color=INK, linestyle=":", linewidth=1)
        for trace, edge, *_ in ramp.observations:
            if edge.fit:
                t_s = np.linspace(0, trace.t_s[-1], 150)
                axes.plot(t_s, trace.at(t_s) - edge.evaluate_fit_mhz(t_s), color=BLUE, alpha=0.5, linewidth=0.9)

    caption = "Each trial's clock minus its fitted exponential."
    return make_plot(f"{format_ramp_title(ramp)}: residuals", caption, "time (s)", "residual (MHz)", draw)


def make_timeline_plot(trials: Sequence[Trial]) -> Plot:
    """Return the trials end to end, each experiment's time shaded and named."""

    def draw(axes: "Axes") -> None:
        true_lines, nvml_lines, elapsed_ns = [], [], 0
        spans_s: dict[str, list[tuple[float, float]]] = defaultdict(list)
        for trial in trials:
            origin_ns = trial.info.events[0].begin_ns - elapsed_ns
            experiment = trial.info.trial_id.case.partition("-")[0]
            spans_s[experiment].append((elapsed_ns / NS_PER_S, trial.duration_ns / NS_PER_S))
            elapsed_ns += trial.duration_ns
            nvml_lines.append(_select_corners(*get_nvml_readings(trial, "sm_mhz", origin_ns)))
            for step in np.unique(trial.cycle_samples.step).tolist():
                if len(trace := get_true_clock(trial, step, origin_ns)):
                    t_s = np.linspace(trace.since_s[0], trace.t_s[-1], 300)
                    true_lines.append(_select_corners(t_s, trace.at(t_s)))
        axes.step(*_join_lines(true_lines), where="post", color=BLUE, linewidth=1.6, label="true clock", zorder=3)
        axes.step(*_join_lines(nvml_lines), where="post", color=VERMILION, linewidth=0.9, label="NVML")
        for (experiment, spans), colour in zip(spans_s.items(), cycle(_EXPERIMENT_COLOURS)):
            style: dict[str, Any] = {
                "facecolor": colour,
                "alpha": 0.2,
                "linewidth": 0,
                "transform": axes.get_xaxis_transform(),
            }
            axes.broken_barh(spans, (0, 1), label=f"{experiment} trials", **style)
        axes.set(xlim=(0, elapsed_ns / NS_PER_S), ylim=(0, None))

    caption = "The true clock is known only while one of the run's kernels is running."
    return make_plot("True clock against NVML", caption, "time in these trials (s)", CLOCK_LABELS["sm"], draw, True)


def make_model_plot(condition: str, checks: Sequence[HeldOutCheck]) -> Plot:
    def draw(axes: "Axes") -> None:
        measured_mhz, predicted_mhz = np.array([(check.measured_mhz, check.predicted_mhz) for check in checks]).T
        ends_mhz = [0, 1.05 * max(measured_mhz.max(), predicted_mhz.max())]
        axes.plot(ends_mhz, ends_mhz, ":", color=INK, linewidth=1, label="exact")
        axes.plot(measured_mhz, predicted_mhz, "o", color=BLUE, alpha=0.7, label="held-out load")

    caption = "The model is given only the load times and the governor's phase."
    return make_plot(f"Governor model under {condition}", caption, "measured mean clock (MHz)", "predicted (MHz)", draw)
