"""Cycle samples and stratified trials, against pollers and repeats at random gaps."""

import itertools
from functools import partial

import numpy as np
from scipy.stats import t as student

from ramp_study.analysis.edges import measure_edge
from ramp_study.analysis.periods import EventTimes, find_common_period_s
from ramp_study.analysis.statistics import estimate_mean
from ramp_study.core.conditions import NO_BOOST
from ramp_study.core.schedule import Idle, Schedule, Work
from ramp_study.core.units import format_duration
from ramp_study.experiments.base import SETTLED_TAIL_S, Case, ConditionData
from ramp_study.experiments.traces import estimate_refresh, get_true_clock
from ramp_study.results.run_analysis import analyse_run
from ramp_study.runner.options import RunOptions, ScheduledCase, make_run_schedule
from ramp_study.runner.runner import ProgressListener, open_session, start_runner
from ramp_study.storage.run_directory import RunDirectory
from tests.benchmarks.gpu import pollers

_PLAN = '[idle]\nramps = { spin = 16 }\nwatch = "4s"\n'
_RANDOM_TRIALS, _HEAVY_TRIALS, _ROUNDS = 10, 3, 8
_PRECISION = 0.05
_HEAVY_WINDOW_S = 0.5
_RAMP_STUDY, _NO_MONITOR = "ramp_study", "none"
_MONITORS = (_NO_MONITOR, _RAMP_STUDY, pollers.SMI, pollers.LOOP)


def _generate_random_gap_schedules(condition_data, rng):
    """Favours the pollers: each gap is the time that the clock takes to fall, plus up to a second."""
    calibration = condition_data.calibration
    load = Work(role="rise", workload="spin", duration_s=0.5, until=calibration.make_busy_rule())
    for _ in range(_RANDOM_TRIALS):
        yield Schedule(
            (calibration.make_cool_down(), Idle(duration_s=rng.uniform(0, 1)), load, calibration.make_cool_down())
        )


def _generate_heavy_schedules(condition_data, rng):
    heavy, light = Work(role="heavy", workload="gemm", duration_s=0.8), Work(workload="spin", duration_s=0.2)
    for _ in range(_HEAVY_TRIALS):
        yield Schedule((condition_data.calibration.make_warm_up(rng), heavy, light))


def _list_monitor_order():
    return [name for index in range(_ROUNDS) for name in (_MONITORS[::-1] if index % 2 else _MONITORS)]


def _generate_overhead_schedules(enable_only, condition_data, rng):
    lead_in = Work(workload="gemm", duration_s=0.1)
    for name in _list_monitor_order():
        enable_only(name)
        timed = Work(role="timed", workload="gemm", duration_s=0.1, sparse_samples=name != _RAMP_STUDY)
        yield Schedule((lead_in, timed), poll=name == _RAMP_STUDY)


def measure(directory):
    (directory / "plan.toml").write_text(_PLAN)
    run_schedule = make_run_schedule(
        RunOptions(plan=str(directory / "plan.toml"), conditions=("no-boost",), output_directory=directory / "run")
    )
    with open_session(run_schedule) as gpu, pollers.start_pollers(directory, gpu) as enable_only:
        runner = start_runner(run_schedule, run_schedule.cases, gpu, ProgressListener(lambda *_: None, print))
        cases = {
            "random": _generate_random_gap_schedules,
            "heavy": _generate_heavy_schedules,
            "disturbance": partial(_generate_overhead_schedules, enable_only),
        }
        for item in (*run_schedule.cases, *(ScheduledCase(NO_BOOST, Case(*case)) for case in cases.items())):
            runner.measure(item)


def _measure_rise(condition_data, trial):
    """Return the start of the load and its edge."""
    step = trial.find_step("rise")
    begin_ns = trial.get_span_ns(step)[0]
    trace = get_true_clock(trial, step, begin_ns)
    return begin_ns / 1e9, measure_edge(trace, condition_data.calibration.idle_mhz, SETTLED_TAIL_S, True)


def _sum_durations_s(trials):
    return sum(trial.duration_ns for trial in trials) / 1e9


def _compute_edge_errors_s(rises, t_s, mhz):
    return np.array(
        [
            t_s[(t_s > begin_s) & (mhz >= 0.1 * edge.from_mhz + 0.9 * edge.to_mhz)][0] - begin_s - edge.t90.middle
            for begin_s, edge in rises
        ]
    )


def _format_heavy_error(condition_data, t_s, mhz):
    errors_mhz = []
    for trial in condition_data.list_trials("heavy"):
        trace = get_true_clock(trial, trial.find_step("heavy"))
        at_s = trace.since_s[0] + np.linspace(0, _HEAVY_WINDOW_S, 1000)
        errors_mhz.append(np.abs(mhz[np.searchsorted(t_s, at_s) - 1] - trace.at(at_s)))
    return f"{np.mean(errors_mhz):.0f} MHz (worst {np.max(errors_mhz):.0f})"


def _estimate_update_period_s(condition_data, t_s, mhz):
    """Uses heavy load, where the clock changes more often than once a governor period."""
    changes_s, groups = t_s[np.flatnonzero(np.diff(mhz)) + 1], []
    for trial in condition_data.list_trials("heavy"):
        begin_s, end_s = trial.info.events[0].begin_ns / 1e9, trial.info.events[-1].end_ns / 1e9
        within_s = changes_s[(changes_s > begin_s) & (changes_s < end_s)]
        groups.append(EventTimes(within_s, np.full(len(within_s), 0.005)))
    return find_common_period_s(groups) or np.nan


def _format_slowdowns(condition_data):
    """Compares cycles per launch, which throttling does not affect."""
    cycles = {name: [] for name in _MONITORS}
    for name, trial in zip(_list_monitor_order(), condition_data.list_trials("disturbance"), strict=True):
        step = trial.find_step("timed")
        cycles[name].append(
            np.ptp(trial.cycle_samples.cycles[trial.cycle_samples.step == step]) / trial.info.events[step].launches
        )
    estimates = {name: estimate_mean(100 * (np.divide(cycles[name], cycles[_NO_MONITOR]) - 1)) for name in _MONITORS}
    return {name: f"{mean.value:+.2f}% ± {mean.high - mean.value:.2f}" for name, mean in estimates.items()}


def build_table(directory):
    result = analyse_run(RunDirectory(directory / "run").read(), directory / "run")
    condition_data, t90 = (
        ConditionData(result.load_run(), "no-boost", estimate_refresh(result.load_run().trials)),
        result.find_metric("ramp_up.t90", "no-boost"),
    )
    stratified, random = condition_data.list_trials(group="idle-ramp"), condition_data.list_trials("random")
    rises = [_measure_rise(condition_data, trial) for trial in stratified + random]
    bounds_s = np.array(
        [
            (edge.t90.high - edge.t90.low) / 2 + trial.info.alignment_error_ns / 1e9
            for (_, edge), trial in zip(rises, stratified + random, strict=True)
        ]
    )
    t90s_s = np.array([edge.t90.middle for _, edge in rises])
    spread = t90s_s.std(ddof=1) / t90s_s.mean()
    required_count = next(
        n for n in itertools.count(2) if student.ppf(0.975, n - 1) * spread / np.sqrt(n) <= _PRECISION
    )
    stratified_s, random_s = (
        _sum_durations_s(condition_data.list_trials(group="idle")),
        required_count * _sum_durations_s(random) / len(random),
    )
    slowdowns, precision = _format_slowdowns(condition_data), (t90.high - t90.value) / t90.value

    columns = {
        "": (
            "Time resolution",
            f"Error of an edge's time, {len(rises)} rises",
            "Clock error, first 0.5 s of GEMM",
            "Slows a GEMM by",
            "GPU time for mean `ramp_up.t90` to ±5%",
        ),
        _RAMP_STUDY: (
            format_duration(condition_data.manifest.sensors.sample_interval_ns / 1e9),
            f"within {format_duration(bounds_s.mean())} (worst {format_duration(bounds_s.max())})",
            "the reference",
            slowdowns[_RAMP_STUDY],
            f"{stratified_s:.0f} s ({t90.n} trials, ±{precision:.1%})",
        ),
    }
    for name in (pollers.SMI, pollers.LOOP):
        t_s, mhz = pollers.load_readings(directory, name)
        late_s = _compute_edge_errors_s(rises, t_s, mhz)
        columns[name] = (
            format_duration(_estimate_update_period_s(condition_data, t_s, mhz)),
            f"{format_duration(np.abs(late_s).mean())} (worst {format_duration(np.abs(late_s).max())})",
            _format_heavy_error(condition_data, t_s, mhz),
            slowdowns[name],
            f"{random_s:.0f} s ({required_count} random gaps), and biased by {late_s.mean() / t90s_s.mean():+.0%}",
        )
    return [list(columns), *zip(*columns.values(), strict=True)]
