"""What must hold of a case's trials for its metrics to be valid."""

from collections.abc import Iterator

import numpy as np

from ramp_study.analysis.trace import CLOCK_READING_ERROR_MHZ, get_tolerance_mhz
from ramp_study.core.conditions import BOOST_VARIABLE, parse_condition
from ramp_study.core.schedule import Idle, Traffic, Work
from ramp_study.core.trial import Trial
from ramp_study.core.units import to_ns
from ramp_study.core.workloads import get_workload_spec
from ramp_study.experiments.base import ConditionData, cache_until_next_trial
from ramp_study.experiments.traces import get_nvml_readings, get_nvml_value, get_true_clock, guess_refresh_s

_MIN_PLATEAU_REFRESHES = 1.5  # NVML is certain to report a level that lasts this many update periods
_MAX_ALIGNMENT_ERROR_NS = 1_000_000
_MIN_CLOCK_FACTOR, _MAX_CLOCK_FACTOR = 0.5, 1.1  # of the lowest and of the highest supported clock


def iterate_plateau_errors_mhz(trial: Trial, refresh_s: float) -> Iterator[float]:
    """Yield NVML minus the true clock, for each step of light load or idle probes that holds a level long enough."""
    plateau_s = _MIN_PLATEAU_REFRESHES * refresh_s
    for index, step in enumerate(trial.info.schedule.steps):
        is_light_load = isinstance(step, Work) and get_workload_spec(step.workload).power_fraction == 0
        if not (is_light_load or isinstance(step, Idle)) or not len(trace := get_true_clock(trial, index)):
            continue
        # A load ends on its plateau; an idle step begins on one.
        begin_s = trace.t_s[-1] - plateau_s if is_light_load else trace.since_s[0]
        end_s = begin_s + plateau_s
        if begin_s < trace.since_s[0] or end_s > trace.t_s[-1] + 1e-9:
            continue
        low_mhz, level_mhz, high_mhz = np.percentile(trace.resample(begin_s, end_s), [0, 50, 100])
        nvml_mhz = get_nvml_value(trial, "sm_mhz", to_ns(end_s))
        if nvml_mhz is not None and high_mhz - low_mhz < get_tolerance_mhz(level_mhz) / 2:
            yield nvml_mhz - float(level_mhz)


def find_problems(condition_data: ConditionData, case: str) -> list[str]:
    """Return a message for each check that the trials of `case` fail."""
    valid_trials = condition_data.list_trials(case)
    valid_numbers = {trial.info.trial_id.number for trial in valid_trials}
    exclusion_reasons = {
        trial_id.number: trial.exclusion_reason
        for trial in condition_data.run.trials
        if (trial_id := trial.info.trial_id).condition == condition_data.condition
        and trial_id.case == case
        and trial_id.number not in valid_numbers
    }
    problems = [f"trial {number + 1} has no valid attempt: {reason}" for number, reason in exclusion_reasons.items()]
    for trial in valid_trials:
        for problem in (*_find_trace_problems(condition_data, trial), *_find_condition_problems(condition_data, trial)):
            problems.append(f"trial {trial.info.trial_id.number + 1}: {problem}")

    refresh_s = _guess_condition_refresh_s(condition_data)
    errors_mhz = [abs(error) for trial in valid_trials for error in iterate_plateau_errors_mhz(trial, refresh_s)]
    if errors_mhz and np.median(errors_mhz) > condition_data.manifest.gpu_info.step_mhz + CLOCK_READING_ERROR_MHZ:
        problems.append(f"on light-load plateaus NVML and the true clock differ by {np.median(errors_mhz):.0f} MHz")
    return problems


@cache_until_next_trial
def _guess_condition_refresh_s(condition_data: ConditionData) -> float:
    return guess_refresh_s(condition_data.list_trials())


def _find_trace_problems(condition_data: ConditionData, trial: Trial) -> Iterator[str]:
    gpu_info, info = condition_data.manifest.gpu_info, trial.info
    if (np.diff(trial.cycle_samples.t_ns) <= 0).any() or (np.diff(trial.samples.t_ns) < 0).any():
        yield "the timestamps of a trace are out of order"
    if info.schedule.poll and not len(get_nvml_readings(trial, "sm_mhz")[0]):
        yield "NVML reported no SM clock"
    if (info.alignment_error_ns or 0) > _MAX_ALIGNMENT_ERROR_NS:
        yield f"host and device time align only within {info.alignment_error_ns} ns"
    min_mhz = _MIN_CLOCK_FACTOR * (gpu_info.min_sm_mhz or 1)
    max_mhz = _MAX_CLOCK_FACTOR * (gpu_info.max_sm_mhz or np.inf)
    for index, step in enumerate(info.schedule.steps):
        if isinstance(step, Work | Traffic):
            trace = get_true_clock(trial, index)
            if not len(trace):
                yield f"the {step.workload} load has no cycle samples"
            elif not min_mhz <= trace.mean_mhz() <= max_mhz:
                yield f"the true clock reads {trace.mean_mhz():.0f} MHz, outside this GPU's supported clocks"


def _find_condition_problems(condition_data: ConditionData, trial: Trial) -> Iterator[str]:
    condition = parse_condition(condition_data.condition)
    if condition.no_boost and not trial.info.boost_disabled:
        yield f"the worker did not have {BOOST_VARIABLE}=1"
    pin_mhz = condition.pin.sm_mhz if condition.pin else None
    if not pin_mhz or trial.info.schedule.releases_driver or not len(trace := get_true_clock(trial)):
        return
    if trace.mean_mhz() > pin_mhz + get_tolerance_mhz(pin_mhz):
        yield f"the clock ran at {trace.mean_mhz():.0f} MHz, above its pin at {pin_mhz} MHz"
