"""Runs the estimators on seeded synthetic cases, and scores their estimates against the truth."""

import math
from typing import NamedTuple

import numpy as np

from ramp_study.analysis.edges import RampEstimate, estimate_ramp, measure_edge
from tests.analysis import synthetic_sensors as sensors
from tests.analysis.synthetic_clocks import SHAPES, SyntheticGpu, Truth, get_tolerance_mhz

_SHORT_TAIL_S = 0.02


class Design(NamedTuple):
    phases: str
    trials: int


class Sensor(NamedTuple):
    name: str
    period_s: float
    rises_s: tuple  # the range of rise times that it is tried on


DESIGNS = tuple(Design(phases, trials) for phases in ("random", "even") for trials in (8, 16))
SENSORS = (
    Sensor("cycle samples", sensors.CYCLE_SAMPLE_PERIOD_S, (0.01, 0.5)),
    Sensor("idle probes", sensors.PROBE_PERIOD_S, (0.01, 2)),
    Sensor("NVML 100 ms", 0.1, (0.05, 4)),
    Sensor("NVML 500 ms", 0.5, (0.25, 20)),
)


class Case(NamedTuple):
    seed: int
    shape: str
    design: Design
    index: int


class Result(NamedTuple):
    case: Case
    sensor: Sensor
    rise_s: float
    truth: Truth | None  # None where there is no ramp
    estimate: RampEstimate
    fitted: list  # for each trace, whether it was given a time constant


def list_cases(seed, per_cell):
    return [Case(seed, shape, design, index) for shape in SHAPES for design in DESIGNS for index in range(per_cell)]


def run_case(case):
    rng = np.random.default_rng([case.seed, SHAPES.index(case.shape), DESIGNS.index(case.design), case.index])
    sensor, count = SENSORS[case.index % len(SENSORS)], case.design.trials
    gpu = SyntheticGpu.draw(case.shape, math.exp(rng.uniform(*np.log(sensor.rises_s))), rng)
    is_even = case.design.phases == "even"
    phases = (rng.permutation(count) + rng.random()) / count if is_even else rng.random(count)
    lags_s = sensor.period_s * rng.random(count)
    if rng.random() < 0.5:
        lags_s[:] = lags_s[0]
    has_fixed_length = case.shape == "dips" or rng.random() < 0.3
    edges = [_run_trial(gpu, sensor, *trial, has_fixed_length, rng) for trial in zip(phases, lags_s, strict=True)]
    truth = None if case.shape == "flat" else gpu.compute_truth()
    fitted = [edge.fit is not None for edge in edges]
    return Result(case, sensor, gpu.rise_s, truth, estimate_ramp(edges, phases.tolist()), fitted)


def _run_trial(gpu, sensor, phase, lag_s, has_fixed_length, rng):
    """Return one trial's edge. With `has_fixed_length`, the estimator has to infer whether the clock settled."""
    from_mhz, curve = gpu.draw_trial(phase, rng)
    start_s, amplitude_mhz = curve.t_s[0], gpu.to_mhz - from_mhz
    settled_s = curve.find_settling_s(get_tolerance_mhz(gpu.to_mhz) / max(abs(amplitude_mhz), 100))
    if gpu.shape == "unfinished":
        end_s, tail_s, finished = (
            curve.find_crossing_s(rng.uniform(0.4, 0.85)),
            _SHORT_TAIL_S,
            None if has_fixed_length else False,
        )
    elif has_fixed_length:
        end_s = 2 * (settled_s + sensor.period_s) + gpu.rise_s
        tail_s, finished = end_s / 2, None
    else:
        # As a trial that ends itself: soon after the sensor shows the clock within tolerance.
        creep_s = 0.3 * (settled_s - start_s) * (amplitude_mhz > 0)
        end_s, tail_s, finished = settled_s + sensor.period_s + max(0.03, creep_s), _SHORT_TAIL_S, True
    dips_s = rng.uniform(curve.find_crossing_s(0.95), end_s, 2) if gpu.shape == "dips" else ()

    def get_ideal_mhz(t_s):
        mhz = from_mhz + amplitude_mhz * np.interp(t_s, curve.t_s, curve.progress)
        for dip_s in dips_s:
            mhz[(t_s > dip_s) & (t_s < dip_s + 0.04 * end_s)] *= 0.8
        return mhz

    clock = sensors.add_quantisation_and_jitter(get_ideal_mhz, end_s, rng)
    if sensor.name == "cycle samples":
        trace = sensors.sample_cycles(clock, end_s, curve.jumps_s, rng)
    elif sensor.name == "idle probes":
        trace = sensors.sample_probes(clock, end_s, rng)
    else:
        trace = sensors.poll_nvml(clock, end_s, sensor.period_s, start_s + lag_s)
    # The starting level is one reading, so it has jitter too.
    return measure_edge(trace, float(clock(np.zeros(1))[0]), tail_s, finished)


def pair_with_truth(results, parts=("delay", "t90", "tau")):
    """Return each estimate that has a truth, with that truth."""
    pairs = [
        (getattr(result.estimate, part), getattr(result.truth, part))
        for result in results
        if result.truth
        for part in parts
    ]
    return [(estimate, truth) for estimate, truth in pairs if truth is not None]


def check_intervals(results, parts=("delay", "t90", "tau")):
    return [
        estimate.low <= truth <= estimate.high
        for estimate, truth in pair_with_truth(results, parts)
        if estimate.status == "measured"
    ]


def check_bounds(results):
    return [
        truth <= estimate.value if estimate.status == "upper_bound" else truth >= estimate.value
        for estimate, truth in pair_with_truth(results)
        if estimate.status.endswith("bound")
    ]


def list_tau_errors(results):
    """Return the relative errors for finished exponentials of at least three refreshes. A bound counts as 1."""
    slow = [
        result
        for result in results
        if result.truth
        and result.truth.tau
        and result.case.shape != "unfinished"
        and result.truth.tau >= 3 * result.sensor.period_s
    ]
    return [
        abs(estimate.value / truth - 1) if estimate.status == "measured" else 1.0
        for estimate, truth in pair_with_truth(slow, ["tau"])
    ]


def check_false_ramps(results):
    return [result.estimate.t90.status != "absent" for result in results if result.case.shape == "flat"]


def check_missed_ramps(results):
    return [result.estimate.t90.status == "absent" for result in results if result.truth]


def check_false_taus(results):
    """Return whether each step trace has a fit, which is stricter than a check of each case."""
    return [fitted for result in results if result.case.shape in ("step", "periodic") for fitted in result.fitted]


def check_shapes(results):
    """Return whether each of the product's shapes is classified correctly, given 15 readings on the rise."""
    named = [result for result in results if result.case.shape in ("step", "staircase", "linear", "exponential")]
    return [
        result.estimate.shape == result.case.shape for result in named if result.rise_s >= 15 * result.sensor.period_s
    ]


def list_t90_half_widths(results):
    """Return the half-widths relative to the truth, for periodic governors and the true clock."""
    periodic = [
        result for result in results if result.case.shape == "periodic" and not result.sensor.name.startswith("NVML")
    ]
    return [
        (estimate.high - estimate.low) / 2 / truth
        for estimate, truth in pair_with_truth(periodic, ["t90"])
        if estimate.status == "measured"
    ]
