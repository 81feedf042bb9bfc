"""Results with chosen metrics, built by the real estimators."""

import itertools
from pathlib import Path

import numpy as np

from ramp_study.analysis.edges import RampObservation, make_flat_edge
from ramp_study.analysis.statistics import Interval, estimate_mean, estimate_time
from ramp_study.analysis.trace import Trace
from ramp_study.core.gpu_info import GpuInfo
from ramp_study.core.metric import Estimate, make_metric
from ramp_study.results.comparison.aggregation import Margins
from ramp_study.results.comparison.gate import compare_sides
from ramp_study.results.comparison.sides import ResultSet
from ramp_study.results.result import ConditionResult, Environment, GpuResult, RampResult

_numbers = itertools.count()


def make_trial_metric(name, values, unit="s", **labels):
    """`values`: each trial's, or a whole Estimate."""
    estimate = values if isinstance(values, Estimate) else estimate_mean(values)
    return make_metric(name, unit, estimate, **{"condition": "default", **labels})


def spread_around(mean, spread=0.02, count=16):
    return mean * (1 + spread * np.linspace(-1, 1, count))


def make_absent_metric(name):
    return make_trial_metric(name, Estimate(status="absent", n=2), shape="flat")


def make_nvml_metric(name, true_s, refresh_s, lag_s):
    spans = [Interval(time_s + lag_s - refresh_s, time_s + lag_s) for time_s in true_s]
    return make_trial_metric(name, estimate_time(spans), sensor="nvml", shape="step")


def make_flat_fall(duration_s):
    trace = Trace.from_polls(np.array([0, duration_s]), np.array([1980.0, 1980.0]), 0.1)
    observations = [RampObservation(trace, make_flat_edge(1980, duration_s))]
    return RampResult(name="ramp_down", shape="flat", from_mhz=1980, to_mhz=1980, count=1, observations=observations)


def make_conditions(no_boost_state=None, reason=None):
    no_boost = {"no-boost": ConditionResult("no-boost", no_boost_state, reason=reason)} if no_boost_state else {}
    return {"default": ConditionResult("default"), **no_boost}


def make_environment(**gpu_fields):
    return Environment(gpu_info=GpuInfo(name="H100", index=0, fingerprint="", driver="580.65.06", **gpu_fields))


def make_result(*metrics, rise_s=0.25, hold_s=1.8, **fields):
    """Return a typical GPU's result, with `metrics` added or in place of its own."""
    typical = (
        make_trial_metric("ramp_up.t90", spread_around(rise_s), shape="step"),
        make_trial_metric("ramp_down.hold", spread_around(hold_s), shape="step"),
    )
    typical = [item for item in typical if item.name not in {given.name for given in metrics}]
    defaults = {
        "path": Path(f"runs/{next(_numbers)}"),
        "source": "hardware",
        "name": "H100",
        "driver": "580.65.06",
        "refresh_s": 0.1,
        "conditions": make_conditions(),
        "metrics": [*metrics, *typical],
    }
    return GpuResult(**(defaults | fields))


def make_flat_result(**fields):
    return make_result(make_absent_metric("ramp_up.t90"), make_absent_metric("ramp_down.hold"), **fields)


def make_side(results, load_errors=()):
    return ResultSet(Path("runs"), results if isinstance(results, list) else [results], list(load_errors))


def compare_results(base, new, margins=()):
    return compare_sides(make_side(base), make_side(new), Margins(margins)).result


def find_change(result, name="ramp_up.t90", condition="default"):
    return next(item for item in result.metrics if (item.name, item.condition) == (name, condition))
