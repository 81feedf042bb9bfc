"""The report on a run: the answer, the time constants, the grid, and then the evidence."""

import math
from collections import defaultdict
from collections.abc import Iterator, Sequence
from functools import partial
from statistics import median

from ramp_study.analysis.trace import are_distinct_levels
from ramp_study.core.conditions import DEFAULT, parse_condition
from ramp_study.core.metric import Domain, Metric
from ramp_study.core.text import format_count, list_distinct
from ramp_study.core.trial import Trial, TrialId
from ramp_study.core.units import NS_PER_S, format_duration
from ramp_study.core.workloads import LIGHT_WORKLOAD
from ramp_study.experiments.traces import get_nvml_readings
from ramp_study.report import plots
from ramp_study.report.document import (
    Block,
    BulletList,
    Cell,
    Details,
    Document,
    DocumentFormat,
    Paragraph,
    Section,
    Table,
)
from ramp_study.report.formatting import (
    describe_value,
    format_conditions,
    format_quantity,
    format_range,
    format_value,
    make_condition_tables,
    make_metrics_table,
    make_observations_table,
    make_time_constant_table,
)
from ramp_study.results.result import Advice, ConditionResult, GpuResult, RampResult, is_cell
from ramp_study.results.traces import attribute_low_clock_s

_Grid = dict[tuple[float, float], dict[str, Metric]]  # by gap and duration, and then by name

_GRID_COLUMNS = {
    "burst.start_clock": "Start clock",
    "burst.clock": "Mean clock",
    "burst.final_clock": "Final clock",
    "burst.lost_time": "Time lost",
    "ramp_up.t90": "Ramp-up t90",
    "ramp_up.tau": "tau",
    "ramp_down.hold": "Hold time",
}
# Metrics with these prefixes have sections of their own. All others, a user's included, are levels.
_SECTION_PREFIXES = ("ramp_up", "ramp_down", "burst", "traffic", "throttle", "recovery", "governor", "nvml", "probe")
_REDUNDANT_WHEN_FLAT = ("context_up", "recovery")  # the flat row of the opposite ramp says the same
_PLOTS_PER_ROW, _MAX_ROWS_ABOVE_PLOTS = 3, 14
_MIN_CAUSE_S = 0.005
_METHOD = (
    "The true SM clock is the slope of an SM's cycle counter against the GPU's timer, sampled inside the load kernels "
    "and between library calls. NVML shows a cached value, so a time that only NVML saw is known to one update period, "
    "and its CI allows for that. The delay or hold time runs from the start or end of load to the clock's first "
    "movement, and t90 to 90% of the change; tau is the time constant of a delayed exponential. < marks a time shorter "
    "than the sensor resolves, and > one that was not over when the trial ended. The 95% CI is of the mean over trials."
)


def build_document(result: GpuResult, document_format: DocumentFormat) -> Document:
    is_html = document_format == "html"
    title = f"GPU clock ramps: {result.name}, driver {result.driver}"
    if result.label and document_format != "markdown":
        title += f" ({result.label})"
    skipped = [_describe_state(condition) for condition in result.conditions.values() if not condition.is_measured]
    blocks: list[Block] = [
        BulletList([*result.notes, *skipped], "warning"),
        BulletList(list(_iterate_answer(result))),
        Section("Time constants", list(_build_time_constants(result, is_html))),
        Section("Gap × duration grid", list(_build_grid(result, is_html))),
        Section("Throttling", list(_build_throttling(result, is_html))),
        Section("Levels and start-up", list(_build_levels(result))),
        Section("Advice", [BulletList(list(_iterate_advice(result)), "advice")]),
        Section("Governor and NVML", list(_build_governor_and_nvml(result))),
    ]
    if is_html:
        blocks.append(Section("Trials", [_build_trials(result, condition) for condition in result.measured_conditions]))
        blocks.append(Section("Method", [Paragraph(_METHOD), *_build_setup(result)]))
    elif document_format == "markdown":
        environment, date = result.environment, (result.started or "")[:10]
        blocks.append(Paragraph(f"ramp-study {environment.tool_version}, seed {environment.seed}, {date}"))
    return Document(title, blocks, result.source == "simulated")


def build_json(result: GpuResult) -> dict[str, object]:
    gpu = {
        "index": result.index,
        "name": result.name,
        "driver": result.driver,
        "samples": result.samples.sample_count,
        "min_mhz": result.samples.min_mhz,
        "max_mhz": result.samples.max_mhz,
        "duration_s": result.samples.duration_s,
        "settings": result.settings,
        "conditions": [
            {key: getattr(condition, key) for key in ("name", "state", "equals", "reason", "advice")}
            for condition in result.conditions.values()
        ],
        "metrics": result.metrics,
        "advice": {
            condition.name: [_describe_advice(result, condition.name, advice) for advice in condition.advice]
            for condition in result.measured_conditions
        },
    }
    fields = {key: getattr(result, key) for key in ("source", "label", "partial", "notes")}
    return {**fields, "gpus": [gpu]}


def _describe_state(condition: ConditionResult) -> str:
    state = f"the same as {condition.equals}" if condition.state == "in force" else condition.state
    verb = "has" if condition.state == "no effect" else "is"
    return f"{condition.name} {verb} {state}" + (f": {condition.reason}." if condition.reason else ".")


def _find_moving_ramp(result: GpuResult, name: str, condition: str, domain: Domain) -> RampResult | None:
    ramp = result.find_ramp(name, condition, domain)
    return ramp if ramp and ramp.shape != "flat" else None


def _describe_part(ramp: RampResult, part: str) -> str:
    metric = ramp.find_metric(part)
    return describe_value(metric) if metric else "an unknown time"


def _iterate_answer(result: GpuResult) -> Iterator[str]:
    """Yield how fast the clock rises, how long it holds, why it falls under load, and whether to change a setting."""
    if not (conditions := result.measured_conditions):
        return
    first = conditions[0]
    ramping = next((other for other in conditions if other.calibration and other.calibration.falls), None)
    yield _describe_idle_ramp(result, first)
    if ramping and ramping is not first:
        yield _describe_idle_ramp(result, ramping)
    if throttle := next((ramp for ramp in result.ramps if ramp.throttling and ramp.domain == "sm"), None):
        yield _describe_throttle(result, throttle)
    if ramping is first:
        max_gaps = [format_duration(advice.duration_s) for advice in first.advice if advice.kind == "stay_warm"]
        remedy = f"keep idle gaps under {max_gaps[0]}, " if max_gaps else ""
        yield f"To avoid the idle ramp, {remedy}use keep_warm, or have an administrator lock the clock."
    elif first.name == DEFAULT.name and first.calibration:
        high_w, low_w = (result.find_value("power.idle", other.name) for other in (first, ramping or first))
        text = f"No setting needs changing for idle gaps of up to {format_duration(first.calibration.settle_s)}."
        if ramping and high_w and low_w and high_w > low_w:
            text += f" Holding the clock costs {high_w - low_w:.0f} W at idle, which {ramping.name} saves."
        yield text


def _describe_idle_ramp(result: GpuResult, condition: ConditionResult) -> str:
    assert condition.calibration
    name, calibration = condition.name, condition.calibration
    idle_mhz = result.find_value("clock.idle", name) or calibration.idle_mhz
    scope = "As found" if name == DEFAULT.name else f"Under {name}"
    if not calibration.falls:
        text = f"the SM clock stays at {idle_mhz:.0f} MHz through {format_duration(calibration.settle_s)} of idle"
        return f"{scope}, there is no idle ramp: with a context open, {text}."
    domain: Domain
    if are_distinct_levels(calibration.busy_mhz, calibration.idle_mhz):
        domain, clock_name = "sm", "the SM clock"
        low_mhz, high_mhz = idle_mhz, result.find_value("clock.busy", name) or calibration.busy_mhz
    else:
        domain, clock_name = "memory", f"the SM clock stays at {idle_mhz:.0f} MHz, and the memory clock"
        low_mhz, high_mhz = calibration.idle_memory_mhz or 0, calibration.busy_memory_mhz or 0
    text = f"idles at {low_mhz:.0f} MHz and runs at {high_mhz:.0f} MHz under load"
    if rise := _find_moving_ramp(result, "ramp_up", name, domain):
        load = f"{rise.workload} load" if rise.workload != LIGHT_WORKLOAD else "load"
        text = f"needs {_describe_part(rise, 't90')} of {load} to rise from {low_mhz:.0f} to {rise.to_mhz:.0f} MHz"
        if (tau := rise.find_metric("tau")) and tau.status == "measured":
            text += f" (tau {describe_value(tau)})"
        elif rise.find_metric("transition"):
            text += f" (a step of {_describe_part(rise, 'transition')})"
    if fall := _find_moving_ramp(result, "ramp_down", name, domain):
        text += f", and holds for {_describe_part(fall, 'hold')} after load"
    return f"{scope}, {clock_name} {text}."


def _describe_throttle(result: GpuResult, ramp: RampResult) -> str:
    assert ramp.throttling
    level_mhz = result.find_value("throttle.sustained_clock", ramp.condition, workload=ramp.workload) or ramp.to_mhz
    scope = "" if ramp.condition == DEFAULT.name else f"Under {ramp.condition}, "
    cause = " and ".join(ramp.throttling.reasons) or "none reported"
    t90 = ramp.find_metric("t90")
    time = "and it is still falling" if t90 and t90.status == "lower_bound" else f"in {_describe_part(ramp, 't90')}"
    load = f"{scope}heavy" if scope else "Heavy"
    return (
        f"{load} load ({ramp.workload}) lowers the SM clock to {level_mhz:.0f} MHz {time} (throttle reason: {cause})."
    )


def _build_time_constants(result: GpuResult, is_html: bool) -> Iterator[Block]:
    headline_ramps = [
        ramp
        for ramp in filter(result.is_headline_ramp, result.ramps)
        if ramp.shape != "flat" or (ramp.domain == "sm" and ramp.name not in _REDUNDANT_WHEN_FLAT)
    ]
    other_ramps = [ramp for ramp in result.ramps if ramp.shape != "flat" and not result.is_headline_ramp(ramp)]
    headline_plots, other_plots = plots.make_ramp_plots(result) if is_html else ([], [])
    caption = "± is the 95% CI of the mean; < and > are bounds. A step has a 10–90% transition time and no tau."
    table = make_time_constant_table(headline_ramps, caption=caption)
    # A long table would push the first row of plots off the first screen.
    leading_count = _PLOTS_PER_ROW if len(table.rows) > _MAX_ROWS_ABOVE_PLOTS else 0
    yield from headline_plots[:leading_count]
    yield table
    yield BulletList([_describe_state(condition) for condition in result.measured_conditions if condition.reason])
    yield from headline_plots[leading_count:]
    yield make_time_constant_table(other_ramps, "Other workloads")
    yield Details("Plots of the other workloads", other_plots)


def _build_grid(result: GpuResult, is_html: bool) -> Iterator[Block]:
    """Yield a heat map and table rows for each condition and workload, or one sentence where all cells are alike."""
    grids: dict[tuple[str, str | None], _Grid] = defaultdict(lambda: defaultdict(dict))
    for metric in result.metrics:
        is_unfitted_tau = metric.name.endswith(".tau") and metric.status != "measured"
        if metric.name in _GRID_COLUMNS and metric.domain == "sm" and is_cell(metric) and not is_unfitted_tau:
            grids[metric.condition, metric.workload][metric.gap_s or 0, metric.busy_s or 0][metric.name] = metric
    rows, flat_conditions = [], defaultdict(list)
    for (condition, workload), grid in grids.items():
        has_only_mean = all(len(cell) == 1 for cell in grid.values())  # as release 0.2 measured it
        if flat_mhz := _find_flat_clock_mhz(grid):
            gaps = format_range(min(grid)[0], max(grid)[0], "s")
            flat_conditions[f"{workload} load gets {flat_mhz:.0f} MHz in every cell (gaps of {gaps})"].append(condition)
        elif not has_only_mean:
            for times_s, cell in sorted(grid.items()):
                values = [format_value(cell[name], cell[name].unit) if name in cell else "" for name in _GRID_COLUMNS]
                rows.append([f"{condition}, {workload} load", *map(format_duration, times_s), *values])
        if (is_html and len(grids) <= 2) if flat_mhz else (is_html or has_only_mean):
            yield _make_heat_map(result, condition, workload, grid)
    trials = format_count(
        min((metric.n for metric in result.metrics if metric.name == "burst.clock"), default=0), "trial"
    )
    caption = f"{trials} a cell: raise the clock fully, idle for the gap, load for the duration."
    yield Table(["Condition", "Gap", "Duration", *_GRID_COLUMNS.values()], rows, caption=caption, layout="grouped")
    yield BulletList([f"Under {format_conditions(names)}, {text}." for text, names in flat_conditions.items()])
    traffic = [metric for metric in result.metrics if metric.name == "traffic.clock"]
    yield from make_condition_tables(result, traffic)


def _find_flat_clock_mhz(grid: _Grid) -> float | None:
    """Return the clock of every cell, or None if it differs between cells or falls after one."""
    metrics = [metric for cell in grid.values() for metric in cell.values()]
    clocks_mhz = [metric.value or 0 for metric in metrics if metric.unit == "MHz"]
    has_fall = any(metric.name == "ramp_down.hold" and metric.status != "absent" for metric in metrics)
    return None if has_fall or are_distinct_levels(min(clocks_mhz), max(clocks_mhz)) else median(clocks_mhz)


def _make_heat_map(result: GpuResult, condition: str, workload: str | None, grid: _Grid) -> Table:
    gaps_s, durations_s = (sorted({times_s[axis] for times_s in grid}) for axis in (0, 1))
    busy_mhz = result.find_value("clock.busy", condition) or 1

    def make_cell(metrics: dict[str, Metric]) -> Cell:
        if not (clock := metrics.get("burst.clock")):
            return Cell("")
        lost_time = metrics.get("burst.lost_time")
        detail = f"{describe_value(lost_time)} lost" if lost_time and lost_time.value else ""
        return Cell(f"{clock.value:.0f}", detail, shade=max(0, 1 - (clock.value or 0) / busy_mhz))

    rows = [
        [
            Cell(format_duration(gap_s), is_strong=True),
            *(make_cell(grid.get((gap_s, busy_s), {})) for busy_s in durations_s),
        ]
        for gap_s in gaps_s
    ]
    title = f"Mean clock in MHz: {condition}, {workload} load"
    return Table(["Gap \\ duration", *map(format_duration, durations_s)], rows, title, layout="matrix")


def _build_throttling(result: GpuResult, is_html: bool) -> Iterator[Block]:
    """Yield each workload under the first condition in which it throttles. The table has the other conditions."""
    ramps = [ramp for ramp in result.ramps if ramp.name == "throttle" and ramp.domain == "sm"]
    sentences: list[str] = []
    throttle_plots: list[Block] = []
    for workload in list_distinct(ramp.workload for ramp in ramps):
        own_ramps = [ramp for ramp in ramps if ramp.workload == workload]
        if ramp := next((ramp for ramp in own_ramps if ramp.throttling), None):
            sentences += _iterate_throttle_details(result, ramp)
            throttle_plots += plots.make_throttle_plots(result, ramp) if is_html else []
        else:
            load_s = own_ramps[0].observations[0].trace.t_s[-1]
            sentences.append(f"{workload} does not throttle within {format_duration(load_s)}.")
    yield BulletList(sentences)
    yield from throttle_plots


def _iterate_throttle_details(result: GpuResult, ramp: RampResult) -> Iterator[str]:
    assert ramp.throttling
    find = partial(result.find_metric, condition=ramp.condition, workload=ramp.workload)
    burst, sustained, lowest = (find(f"throttle.{level}_clock") for level in ("burst", "sustained", "lowest"))
    if burst and sustained:
        text = f"{ramp.workload} starts at {describe_value(burst)} and sustains {describe_value(sustained)}"
        if sustained.status == "upper_bound":
            text += ", still falling as the load ends"
        elif lowest and are_distinct_levels(sustained.value or 0, lowest.value or 0):
            text += f", with dips to {describe_value(lowest)}"
        yield text + ("." if ramp.condition == DEFAULT.name else f", under {ramp.condition}.")
    reasons, power_w, limit_w, temperature_c = ramp.throttling
    facts = [f"NVML reports {' and '.join(reasons) or 'no throttle reason'}"]
    if power_w:
        facts.append(f"power peaks at {power_w:.0f} W" + (f" against a limit of {limit_w:.0f} W" if limit_w else ""))
    if temperature_c:
        facts.append(f"the temperature reaches {temperature_c:.0f} °C")
    yield "; ".join(facts) + "."


def _build_levels(result: GpuResult) -> Iterator[Block]:
    ramp_metric_ids = {id(metric) for ramp in result.ramps for metric in ramp.metrics}
    metrics = [
        metric
        for metric in result.metrics
        if id(metric) not in ramp_metric_ids and metric.name.partition(".")[0] not in _SECTION_PREFIXES
        if metric.domain == "sm" or _find_moving_ramp(result, "ramp_down", metric.condition, "memory")
    ]
    yield from make_condition_tables(result, metrics)
    start_conditions = defaultdict(list)
    for metric in metrics:
        if metric.name == "process.start" and metric.note:
            start_conditions[metric.note].append(metric.condition)
    yield BulletList(
        [f"Under {', '.join(names)}, start-up was timed {note}." for note, names in start_conditions.items()]
    )


def _iterate_advice(result: GpuResult) -> Iterator[str]:
    """Yield the advice on idle ramps for each distinct condition, and that on heavy load once."""
    shown_kinds = set()
    for condition in result.measured_conditions:
        for advice in condition.advice:
            if advice.kind not in shown_kinds or (advice.kind in ("warm_up", "stay_warm") and not condition.reason):
                shown_kinds.add(advice.kind)
                text = _describe_advice(result, condition.name, advice)
                yield text if condition.name == DEFAULT.name else f"{condition.name}: {text}"


def _describe_advice(result: GpuResult, condition: str, advice: Advice) -> str:
    duration, find = format_duration(advice.duration_s), partial(result.find_metric, condition=condition)
    match advice.kind:
        case "warm_up" if advice.is_lower_bound:
            return f"Warm up for {duration} or more: the trials do not bound the slowest rise."
        case "warm_up":
            return f"Warm up for {duration} to get 90% of the rise at any phase of the governor period."
        case "stay_warm":
            text = f"Stay warm with gaps under {duration} between long bursts"
            if advice.min_duty_pct is not None:
                text += f", or a duty cycle over {advice.min_duty_pct}%"
            if (held := find("power.held")) and (idle := find("power.idle")):
                text += f"; idle power is then {describe_value(held)} instead of {describe_value(idle)}"
            return text + "."
        case "burst_limit":
            burst = find("throttle.burst_clock")
            start = f"{burst.workload} runs at {describe_value(burst)}" if burst else "Heavy load keeps its first clock"
            return f"{start} for about {duration} before it throttles; keep a burst measurement shorter."
        case "cool_down":
            return f"Cool down for {duration} between heavy bursts."


def _build_governor_and_nvml(result: GpuResult) -> Iterator[Block]:
    sentences, model_plots = [], []
    for condition in result.measured_conditions:
        if period := result.find_metric("governor.tick", condition.name):
            sentences.append(f"Governor period under {condition.name}: {describe_value(period)}.")
        if error := result.find_metric("governor.error", condition.name):
            text = f"Governor model error on {format_count(error.n, 'held-out load pattern')}: "
            text += f"median {describe_value(error)}, maximum {format_quantity(error.maximum or 0, '%')}"
            sentences.append(text + (f"; {error.note}." if error.note else "."))
        if condition.model and condition.model.checks:
            model_plots.append(plots.make_model_plot(condition.name, condition.model.checks))
    if (refresh := _find_in_any_condition(result, "nvml.refresh")) and refresh.value:
        text = f"NVML's update period is {describe_value(refresh)}"
        if error := _find_in_any_condition(result, "nvml.worst_error"):
            text += f", and its clock is off by up to {describe_value(error)} as heavy load begins"
        sentences.append(text + ".")
    yield BulletList(sentences)
    yield from model_plots


def _find_in_any_condition(result: GpuResult, name: str) -> Metric | None:
    return next((metric for metric in result.metrics if metric.name == name), None)


def _build_trials(result: GpuResult, condition: ConditionResult) -> Section:
    numbered = [
        (number, trial)
        for number, trial in enumerate(result.load_run().trials, 1)
        if trial.info.trial_id.condition == condition.name
    ]
    valid = [(number, trial) for number, trial in numbered if not trial.exclusion_reason]
    numbers: dict[TrialId | None, int] = {trial.info.trial_id: number for number, trial in valid}
    ramp_blocks: list[Block] = []
    for ramp in result.ramps:
        if ramp.condition == condition.name and ramp.shape != "flat":
            ramp_blocks.append(make_observations_table(ramp, numbers))
            if (tau := ramp.find_metric("tau")) and tau.status == "measured":
                ramp_blocks.append(plots.make_residuals_plot(ramp))
    metrics = [metric for metric in result.metrics if metric.condition == condition.name]
    # One row is enough to say that there is no ramp.
    metrics = [metric for metric in metrics if metric.shape != "flat" or metric.name.endswith(".t90")]
    blocks: list[Block] = [
        plots.make_timeline_plot([trial for _, trial in valid]),
        Details("All metrics", [make_metrics_table(metrics)]),
        Details("Each ramp, trial by trial", ramp_blocks),
        Details("Every trial, with the causes of a low clock", [_make_trials_table(result, condition, numbered)]),
    ]
    return Section(condition.name, blocks)


def _make_trials_table(result: GpuResult, condition: ConditionResult, trials: Sequence[tuple[int, Trial]]) -> Table:
    assert condition.calibration
    gpu_info, busy_mhz = result.load_run().manifest.gpu_info, condition.calibration.busy_mhz
    # A GPU that an administrator has pinned is measured as found.
    is_pinned = bool(parse_condition(condition.name).pin) or (gpu_info.app_sm_mhz or math.inf) < (
        gpu_info.max_sm_mhz or 0
    )
    rows = []
    for number, trial in trials:
        causes_s = attribute_low_clock_s(trial, busy_mhz, gpu_info.max_sm_mhz or busy_mhz, is_pinned)
        temperatures_c = get_nvml_readings(trial, "temperature_c")[1]
        rows.append(
            [
                f"{number}: {trial.info.trial_id.case}",
                format_duration(trial.duration_ns / NS_PER_S),
                f"{temperatures_c.max():.0f} °C" if len(temperatures_c) else "",
                "; ".join(f"{cause} {format_duration(s)}" for cause, s in causes_s.items() if s >= _MIN_CAUSE_S),
                trial.exclusion_reason or "",
            ]
        )
    return Table(["Trial", "Duration", "Maximum temperature", "Low clock, by cause", "Excluded because"], rows)


def _build_setup(result: GpuResult) -> Iterator[Table]:
    environment, sensors = result.environment, result.environment.sensors
    assert sensors
    noise, alignment, overhead, lag = (
        describe_value(metric) if (metric := _find_in_any_condition(result, name)) else "not measured"
        for name in ("probe.noise", "probe.alignment", "probe.stamp_cost", "nvml.lag")
    )
    interval, timer_period = (
        format_duration(t / NS_PER_S) for t in (sensors.sample_interval_ns, sensors.timer_tick_ns)
    )
    rows = [
        ["True clock, in a kernel", interval, f"Noise: {noise}. Timer: {timer_period}. Alignment: {alignment}."],
        ["True clock, around library calls", "one launch", f"Overhead on each GEMM: {overhead}."],
        ["True clock, while idle", "one probe", "Probes take 0.4% of the time, and less in long waits."],
        ["NVML", format_duration(result.refresh_s or 0), f"Lag in this run: {lag}; it drifts."],
    ]
    yield Table(["Sensor", "Resolution", "Limits"], rows)
    facts = {"Started": result.started, "Seed": environment.seed, **environment.describe(), **environment.variables}
    yield Table(["", ""], [[title, str(value)] for title, value in facts.items()], "Environment")
