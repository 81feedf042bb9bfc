"""Computes a run's `GpuResult` from its raw traces."""

import math
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from itertools import product
from pathlib import Path
from statistics import median

import msgspec
import numpy as np

from ramp_study.analysis.edges import estimate_transition
from ramp_study.analysis.periods import MAX_REFRESH_S, GovernorPeriod
from ramp_study.analysis.trace import are_distinct_levels
from ramp_study.core.conditions import (
    BOOST_VARIABLE,
    DEFAULT,
    NO_BOOST,
    get_no_boost_unsupported_reason,
    parse_condition,
)
from ramp_study.core.gpu_info import THROTTLE_REASONS
from ramp_study.core.manifest import Manifest, Run
from ramp_study.core.metric import Metric
from ramp_study.core.text import format_count
from ramp_study.core.trial import Trial, TrialId
from ramp_study.core.units import NS_PER_S, format_duration, to_ns
from ramp_study.experiments.base import ConditionData, Ramp, find_ramp_period
from ramp_study.experiments.calibration import CALIBRATION_CASE
from ramp_study.experiments.governor import build_checked_model
from ramp_study.experiments.idle_map import Cell, resolve_gap_s
from ramp_study.experiments.registry import list_experiment_notes, list_experiments
from ramp_study.experiments.traces import estimate_refresh, get_nvml_readings, get_nvml_trace
from ramp_study.results.result import (
    Advice,
    ConditionResult,
    Environment,
    GpuResult,
    RampResult,
    SampleSummary,
    Settings,
    Throttling,
)
from ramp_study.results.traces import RunTraces

_SAME_TIME_FRACTION = 0.1


def analyse_run(run: Run, path: Path) -> GpuResult:
    """Return the results of `run`, which is stored at `path`."""
    manifest, gpu_info, refresh = run.manifest, run.manifest.gpu_info, estimate_refresh(run.trials)
    all_data = [
        ConditionData(run, name, refresh) for name in manifest.conditions if not manifest.get_skipped_condition(name)
    ]
    measured = {data.condition: data for data in all_data if data.list_trials(CALIBRATION_CASE)}
    metrics: list[Metric] = []
    ramps: list[RampResult] = []
    for condition_data in measured.values():
        for item in _run_analyses(condition_data):
            if isinstance(item, RampResult):
                ramps.append(item)
                metrics += item.metrics
            else:
                metrics.append(item)
    result = GpuResult(
        path=path,
        source=manifest.source,
        index=gpu_info.index,
        name=gpu_info.name,
        driver=gpu_info.driver,
        label=manifest.label,
        fingerprint=gpu_info.fingerprint,
        started=manifest.started,
        partial=bool(manifest.missing_cases),
        refresh_s=refresh.value or MAX_REFRESH_S,
        temperature_c=_get_median_temperature_c(run.trials),
        samples=_summarise_samples(run.trials),
        environment=Environment(
            gpu_info=gpu_info,
            system=manifest.system_text,
            python_version=manifest.system.get("python"),
            variables=manifest.variables,
            tool_version=manifest.tool_version,
            plan=manifest.plan,
            seed=manifest.seed,
            sensors=manifest.sensors,
        ),
        notes=list(_iterate_notes(run)),
        metrics=metrics,
        ramps=ramps,
        run_traces=RunTraces(path, run, _map_cell_gaps_s(measured.values())),
    )
    conditions = {name: _summarise_condition(result, manifest, measured, name) for name in manifest.conditions}
    return replace(result, conditions=conditions, settings=_infer_settings(result))


def _run_analyses(condition_data: ConditionData) -> Iterator[Metric | RampResult]:
    for experiment in list_experiments(condition_data.plan):
        for item in experiment.analyse(condition_data):
            if not isinstance(item, Ramp):
                yield msgspec.structs.replace(item, condition=condition_data.condition)
            elif item.observations:
                yield _summarise_ramp(item, condition_data)


def _summarise_ramp(ramp: Ramp, condition_data: ConditionData) -> RampResult:
    metrics = [msgspec.structs.replace(metric, condition=condition_data.condition) for metric in ramp.iterate_metrics()]
    if metrics[0].shape == "step" and (transition := estimate_transition(ramp.observations)):
        fields = msgspec.structs.asdict(transition)
        metrics.append(msgspec.structs.replace(metrics[0], name=f"{ramp.name}.transition", note=None, **fields))
    edges = [observation.edge for observation in ramp.observations]
    moving_edges = [edge for edge in edges if edge.shape != "flat"]
    return RampResult(
        name=ramp.name,
        condition=condition_data.condition,
        workload=ramp.workload,
        domain=ramp.domain,
        sensor=ramp.sensor,
        gap_s=metrics[0].gap_s,
        busy_s=metrics[0].busy_s,
        shape=metrics[0].shape or "flat",
        from_mhz=median(edge.from_mhz for edge in moving_edges or edges),
        to_mhz=median(edge.to_mhz for edge in moving_edges or edges),
        count=len(edges),
        observations=ramp.observations,
        phases=ramp.phases,
        metrics=metrics,
        throttling=_summarise_throttling(ramp, condition_data) if ramp.name == "throttle" and moving_edges else None,
    )


def _summarise_throttling(ramp: Ramp, condition_data: ConditionData) -> Throttling:
    trials: dict[TrialId | None, Trial] = {trial.info.trial_id: trial for trial in condition_data.list_trials()}
    readings: dict[str, list[float]] = {"reasons": [], "power_mw": [], "temperature_c": []}
    for trace, _, trial_id, origin_ns in ramp.observations:
        load_s = float(trace.t_s[-1])
        for field, values in readings.items():
            if len(nvml := get_nvml_trace(trials[trial_id], field, 1.0, origin_ns, origin_ns + to_ns(load_s))):
                values.extend(nvml.resample(0, load_s).tolist())
    counts = Counter(
        name for mask in readings["reasons"] for name, bits in THROTTLE_REASONS.items() if int(mask) & bits
    )
    gpu_info = condition_data.manifest.gpu_info
    return Throttling(
        reasons=[name for name, _ in counts.most_common()],
        max_power_w=max(readings["power_mw"]) / 1000 if readings["power_mw"] else None,
        power_limit_w=gpu_info.enforced_power_limit_w or gpu_info.power_limit_w,
        max_temperature_c=max(readings["temperature_c"], default=None),
    )


def _map_cell_gaps_s(all_data: Iterable[ConditionData]) -> dict[tuple[str, str], float]:
    """Return the gap of each grid cell, by condition and case."""
    return {
        (data.condition, Cell(workload, gap, busy_s).case_name): resolve_gap_s(data, gap)
        for data in all_data
        for workload, gap, busy_s in product(
            data.plan.idle.workloads, data.plan.idle.gaps_s, data.plan.idle.durations_s
        )
    }


def _get_median_temperature_c(trials: Sequence[Trial]) -> float | None:
    """Return the median over the start of each trial."""
    starts_c = [value_c for trial in trials for value_c in get_nvml_readings(trial, "temperature_c")[1][:1].tolist()]
    return median(starts_c) if starts_c else None


def _summarise_samples(trials: Sequence[Trial]) -> SampleSummary:
    clocks_mhz = np.concatenate([[], *(get_nvml_readings(trial, "sm_mhz")[1] for trial in trials)])
    min_mhz, max_mhz = (int(clocks_mhz.min()), int(clocks_mhz.max())) if len(clocks_mhz) else (None, None)
    return SampleSummary(len(clocks_mhz), min_mhz, max_mhz, sum(trial.duration_ns for trial in trials) / NS_PER_S)


def _iterate_notes(run: Run) -> Iterator[str]:
    """Yield what a reader must know before trusting the metrics."""
    manifest, gpu_info = run.manifest, run.manifest.gpu_info
    if missing := manifest.missing_cases:
        yield f"Partial run: {len(manifest.cases) - len(missing)} of {len(manifest.cases)} cases finished; resume it."
    yield from manifest.sensors.notes
    yield from list_experiment_notes(run)
    counts = Counter(bool(trial.info.interference) for trial in run.trials if trial.exclusion_reason)
    for has_interference, count in counts.items():
        cause = "another process used the GPU" if has_interference else "the starting clock was not the required one"
        yield f"The metrics exclude {format_count(count, 'trial')}, because {cause}."
    if (value := manifest.variables.get(BOOST_VARIABLE)) and not get_no_boost_unsupported_reason(gpu_info.driver):
        yield f"{BOOST_VARIABLE}={value} was inherited, so it applies under default too."
    if gpu_info.display_clients:
        yield f"{format_count(gpu_info.display_clients, 'graphics client')}, such as a desktop, shared the GPU."
    if gpu_info.mig:
        yield "The GPU is in MIG mode: its other instances move the same clocks."


def _infer_settings(result: GpuResult) -> Settings:
    """Return the settings as found. A lock shows as a clock that stays up without the context's boost."""
    settings = Settings.from_environment(result.environment)
    for condition, idle_metric in ((DEFAULT.name, "clock.no_context"), (NO_BOOST.name, "clock.idle")):
        busy_mhz, idle_mhz = result.find_value("clock.busy", condition), result.find_value(idle_metric, condition)
        if busy_mhz and idle_mhz:
            is_locked = not are_distinct_levels(busy_mhz, idle_mhz)
            locked_mhz = round(idle_mhz) if is_locked else None
            return msgspec.structs.replace(settings, is_clock_locked=is_locked, locked_clock_mhz=locked_mhz)
    return settings


def _summarise_condition(
    result: GpuResult, manifest: Manifest, measured: dict[str, ConditionData], name: str
) -> ConditionResult:
    if refusal := manifest.get_skipped_condition(name):
        return ConditionResult(name, refusal.skip_reason, reason=refusal.reason)
    if name not in measured:
        return ConditionResult(name, "not measured")
    condition, calibration, equals = parse_condition(name), measured[name].calibration, manifest.aliases.get(name)
    summary = ConditionResult(
        name,
        equals=equals,
        reason="the GPU already had these settings" if equals else None,
        calibration=calibration,
        model=build_checked_model(measured[name]),
        advice=list(_derive_advice(result, name, find_ramp_period(measured[name]))),
    )
    if not condition.no_boost:
        return summary
    reference = msgspec.structs.replace(condition, no_boost=False).name
    if manifest.variables.get(BOOST_VARIABLE) == "1":
        reason = f"{BOOST_VARIABLE}=1 was inherited by every condition"
        return replace(summary, state="no effect", equals=reference, reason=reason)
    if reference not in measured or not _have_same_idle_ramps(result, name, reference):
        return summary
    if calibration.falls:
        reason = f"the clock idles and ramps as it does under {reference}"
    else:
        reason = f"the clock stays up as it does under {reference}, for {format_duration(calibration.settle_s)} of idle"
    return replace(summary, state="no effect", reason=reason)


def _have_same_idle_ramps(result: GpuResult, condition: str, reference: str) -> bool:
    for name in ("clock.idle", "clock.busy"):
        level_mhz, reference_mhz = result.find_value(name, condition), result.find_value(name, reference)
        if not (level_mhz and reference_mhz) or are_distinct_levels(level_mhz, reference_mhz):
            return False
    for name in ("ramp_up.t90", "ramp_down.hold"):
        first, second = result.find_metric(name, condition), result.find_metric(name, reference)
        if first and second and first.value and second.value:
            half_widths_s = (first.high or first.value) - first.value + (second.high or second.value) - second.value
            if abs(first.value - second.value) > half_widths_s + _SAME_TIME_FRACTION * max(first.value, second.value):
                return False
    return True


def _derive_advice(result: GpuResult, condition: str, period: GovernorPeriod | None) -> Iterator[Advice]:
    """Yield advice from the worst trial, because it must hold every time."""

    def find_present(name: str) -> Metric | None:
        metric = result.find_metric(name, condition)
        return metric if metric and metric.status != "absent" else None

    if rise := find_present("ramp_up.t90"):
        if rise.status == "lower_bound":
            yield Advice(kind="warm_up", duration_s=rise.value or 0, is_lower_bound=True)
        else:
            duration_s = (rise.maximum or rise.value or 0) + _estimate_unsampled_s(rise, period)
            yield Advice(kind="warm_up", duration_s=duration_s, is_lower_bound=period is None)
    if (hold := find_present("ramp_down.hold")) and hold.status != "upper_bound":
        duration_s = max((hold.minimum or hold.value or 0) - _estimate_unsampled_s(hold, period), 0)
        duty = find_present("governor.hold_busy")
        min_duty_pct = math.ceil(duty.high) if duty and duty.high else None
        yield Advice(kind="stay_warm", duration_s=duration_s, min_duty_pct=min_duty_pct)
    if (onset := find_present("throttle.onset")) and onset.minimum:
        yield Advice(kind="burst_limit", duration_s=onset.minimum)
    if (recovery := find_present("recovery.t90")) and recovery.maximum:
        yield Advice(kind="cool_down", duration_s=recovery.maximum)


def _estimate_unsampled_s(metric: Metric, period: GovernorPeriod | None) -> float:
    """Return how far beyond the worst trial the worst phase can lie: the spacing of the trials, if that is even."""
    spread_s = (metric.maximum or 0) - (metric.minimum or 0)
    if not period:
        return spread_s / max(metric.n - 1, 1)
    return period.period_s / metric.n if metric.design == "stratified" else max(period.period_s - spread_s, 0)
