"""Converts a trial's launches to cycle samples on the host's time axis."""

from collections import Counter
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from ramp_study.analysis.trace import Floats
from ramp_study.backends.executor import ALIGNMENT_STEP_INDEX, Launch
from ramp_study.core.schedule import Step, Traffic, Work
from ramp_study.core.trial import CycleSamples, Integers
from ramp_study.core.workloads import get_workload_spec

# Two crystals differ by some tens of ppm; NTP may slew the host by up to 500 more.
_DRIFTS = np.arange(-600, 601) * 1e-6
_BIN_COUNT = 64

_DOWNSAMPLED_INTERVAL_NS = 1_000_000
_MIN_INTERVAL_NS = 5_000  # a shorter one gives a noisy slope
_EDGE_WINDOW = 10  # samples on each side of a possible edge
_MIN_EDGE_CHANGE = 0.005  # just under one clock step at the full clock
# A clock that changes at more samples than both limits keeps only its largest edges.
_MAX_EDGE_FRACTION, _MAX_EDGE_COUNT = 0.02, 1000
_MIN_PREEMPTION_NS = 500_000  # above the pause of a clock switch, below another context's time slice


class Alignment(NamedTuple):
    origin_ns: int  # a reading of the device's timer
    offset_ns: float  # the host's time at that reading
    drift: float
    error_ns: int

    def to_host_ns(self, timer_ns: Integers) -> Integers:
        elapsed_ns = timer_ns - self.origin_ns
        return elapsed_ns + np.rint(self.offset_ns + self.drift * elapsed_ns).astype(np.int64)


def align_timers(submitted_ns: Integers, first_ns: Integers, last_ns: Integers, collected_ns: Integers) -> Alignment:
    """Return the linear map from the device's timer to the host's.

    A launch's first sample follows its submission, and its last precedes its collection. The result is the middle of
    the lines that satisfy this for every launch. Its error is the largest distance to any of them or, if there is
    none, the size of the smallest violation.
    """
    origin_ns = int(first_ns[0])
    begins_ns, ends_ns = (first_ns - origin_ns).astype(float), (last_ns - origin_ns).astype(float)
    min_offsets_ns = _find_greatest_lower_bounds(begins_ns, submitted_ns - begins_ns)
    max_offsets_ns = -_find_greatest_lower_bounds(ends_ns, ends_ns - collected_ns, drift_sign=-1)
    slack_ns = max_offsets_ns - min_offsets_ns
    is_feasible = slack_ns >= min(0.0, slack_ns.max())
    duration_ns = max(float(ends_ns[-1]), 1.0)
    offsets_ns, errors_ns = [], []
    for t_ns in (0.0, duration_ns):
        low_ns = (min_offsets_ns + _DRIFTS * t_ns)[is_feasible].min()
        high_ns = (max_offsets_ns + _DRIFTS * t_ns)[is_feasible].max()
        offsets_ns.append((low_ns + high_ns) / 2)
        errors_ns.append(max((high_ns - low_ns) / 2, low_ns - high_ns))
    drift = (offsets_ns[1] - offsets_ns[0]) / duration_ns
    return Alignment(origin_ns, offsets_ns[0], drift, int(np.ceil(max(errors_ns))))


def _find_greatest_lower_bounds(t_ns: Floats, bounds_ns: Floats, drift_sign: int = 1) -> Floats:
    """Return the greatest lower bound on the offset for each drift, from the tightest launch of each bin."""
    bins = np.array_split(np.arange(len(t_ns)), _BIN_COUNT)
    tightest = [indices[np.argmax(bounds_ns[indices])] for indices in bins if len(indices)]
    offsets_ns: Floats = (bounds_ns[tightest] - drift_sign * np.outer(_DRIFTS, t_ns[tightest])).max(axis=1)
    return offsets_ns


def convert_to_cycle_samples(launches: Sequence[Launch], steps: Sequence[Step]) -> tuple[CycleSamples, int | None]:
    """Return the downsampled cycle samples on the host's time axis, and the alignment error."""
    launches = [launch for launch in launches if len(launch.batch.timer_ns)]
    if not launches:
        return CycleSamples(*np.empty((4, 0), dtype=np.int64)), None
    times_ns = [(launch.submitted_ns, *launch.batch.timer_ns[[0, -1]], launch.collected_ns) for launch in launches]
    alignment = align_timers(*np.array(times_ns).T)
    sample_counts = [len(launch.batch.timer_ns) for launch in launches]
    step_indices, sm_indices, is_first = np.array(
        [(launch.step_index, launch.batch.sm_index, launch.is_first) for launch in launches]
    ).T
    has_new_sm = np.diff(sm_indices, prepend=sm_indices[0]) != 0
    chains = np.cumsum(is_first | has_new_sm | (np.diff(step_indices, prepend=step_indices[0]) != 0))
    samples = CycleSamples(
        alignment.to_host_ns(np.concatenate([launch.batch.timer_ns for launch in launches])),
        np.concatenate([launch.batch.cycles for launch in launches]),
        np.repeat(chains, sample_counts),
        np.repeat(step_indices, sample_counts),
    )
    full_detail_indices = [
        index
        for index, step in enumerate(steps)
        if isinstance(step, Work) and (step.full_detail or not _is_sampled_in_kernel(step))
    ]
    is_kept = _make_downsampling_mask(samples) | np.isin(samples.step, full_detail_indices)
    is_kept &= samples.step != ALIGNMENT_STEP_INDEX
    is_kept[1:] &= (np.diff(samples.t_ns) >= _MIN_INTERVAL_NS) | (np.diff(samples.chain) != 0)
    return samples.select(is_kept), alignment.error_ns


def _is_sampled_in_kernel(step: Work | Traffic) -> bool:
    return get_workload_spec(step.workload).timestamping == "in-kernel"


def _make_downsampling_mask(samples: CycleSamples) -> NDArray[np.bool_]:
    """Select one sample a millisecond, the ends of each chain, and all samples near an edge.

    Cycle counts are cumulative, so the mean clock between the selected samples is still exact.
    """
    t_ns, cycles, chain, window = samples.t_ns, samples.cycles, samples.chain, _EDGE_WINDOW
    is_kept: NDArray[np.bool_] = np.diff(t_ns // _DOWNSAMPLED_INTERVAL_NS, prepend=-1) != 0
    is_kept |= (np.diff(chain, prepend=-1) != 0) | (np.diff(chain, append=-1) != 0)
    if len(t_ns) > 4 * window:
        slope = (cycles[window:] - cycles[:-window]) / np.maximum(t_ns[window:] - t_ns[:-window], 1)
        change = np.abs(slope[window:] - slope[:-window]) / np.maximum(np.abs(slope[:-window]), 1e-9)
        change[chain[2 * window :] != chain[: -2 * window]] = 0
        is_edge = change > _MIN_EDGE_CHANGE
        if is_edge.mean() > _MAX_EDGE_FRACTION and is_edge.sum() > _MAX_EDGE_COUNT:
            is_edge = change > np.quantile(change, 1 - _MAX_EDGE_FRACTION)
        is_kept |= np.convolve(is_edge, np.ones(2 * window + 1)) > 0
    return is_kept


def sum_preempted_ns(launches: Sequence[Launch], steps: Sequence[Step], sample_interval_ns: int) -> Counter[int]:
    """Return the time for which kernels were preempted, by step index. Only in-kernel samples can show that."""
    preempted_ns: Counter[int] = Counter()
    for launch in launches:
        step = steps[launch.step_index]
        if (
            launch.step_index != ALIGNMENT_STEP_INDEX
            and isinstance(step, Work | Traffic)
            and _is_sampled_in_kernel(step)
        ):
            intervals_ns = np.diff(launch.batch.timer_ns)
            is_preempted = intervals_ns > sample_interval_ns + _MIN_PREEMPTION_NS
            preempted_ns[launch.step_index] += int(intervals_ns[is_preempted].sum())
    return preempted_ns
