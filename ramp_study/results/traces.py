"""Raw traces in the form that runs and logs share, and the causes of a trial's low clock."""

from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from ramp_study.analysis.trace import Floats, are_distinct_levels, get_min_amplitude_mhz
from ramp_study.core.gpu_info import THROTTLE_REASONS
from ramp_study.core.manifest import Run
from ramp_study.core.schedule import (
    AwaitPhase,
    CloseContext,
    Idle,
    InitDriver,
    OpenContext,
    StartProcess,
    Step,
    Traffic,
    Work,
)
from ramp_study.core.trial import NVML_FIELDS, Trial
from ramp_study.core.units import NS_PER_S
from ramp_study.core.workloads import get_workload_spec
from ramp_study.experiments.traces import get_nvml_readings, get_nvml_trace, get_true_clock
from ramp_study.storage.run_directory import RunDirectory

_PHASE_NAMES: dict[type, str] = {
    Idle: "idle",
    AwaitPhase: "idle",
    StartProcess: "start process",
    InitDriver: "initialise CUDA",
    OpenContext: "create context",
    CloseContext: "destroy context",
}
_PREPARATION_ROLES = ("warm", "reference", "start")
_VISIBLE_MHZ = 6.0
_RESUME_GAP_NS = NS_PER_S
_SAMPLES_PER_STEP = 400


class Series(NamedTuple):
    """Readings of one quantity; each holds until the next."""

    name: str  # with its unit, such as "sm_mhz" or "power_w"
    t_s: Floats
    values: Floats


class Phase(NamedTuple):
    """What the GPU was doing."""

    name: str
    begin_s: float
    end_s: float


class Load(NamedTuple):
    """What a trial measures. Only a grid cell or a single traffic pattern has a gap and a duration."""

    workload: str | None = None
    gap_s: float | None = None
    busy_s: float | None = None


class TraceSegment(NamedTuple):
    """A trial, or an unbroken part of a log."""

    condition: str
    name: str
    series: Sequence[Series]
    phases: Sequence[Phase] = ()
    exclusion_reason: str | None = None  # why it is left out of the metrics
    load: Load = Load()


class RunTraces:
    """A run's trials. Without `run`, they are read from `path` on first use, because they are large."""

    def __init__(self, path: Path, run: Run | None, cell_gaps_s: Mapping[tuple[str, str], float]) -> None:
        """`cell_gaps_s` is by condition and case, because a grid cell's gap can begin in the previous trial."""
        self._path, self._run, self._cell_gaps_s = path.absolute(), run, cell_gaps_s

    def drop_trials(self) -> "RunTraces":
        """Return a copy that holds no trial until one is used."""
        return RunTraces(self._path, None, self._cell_gaps_s)

    @property
    def run(self) -> Run:
        if self._run is None:
            self._run = RunDirectory(self._path).read()
        return self._run

    def iterate_segments(self) -> Iterator[TraceSegment]:
        """Yield each trial, from time 0. A resumed run has a new time axis, which is put just after the previous."""
        segment_index, origin_ns, next_start_ns = None, 0, 0
        for trial in self.run.trials:
            info, trial_id = trial.info, trial.info.trial_id
            times_ns = [info.events[0].begin_ns, info.events[-1].end_ns]
            for t_ns in (trial.samples.t_ns, trial.cycle_samples.t_ns):
                times_ns += [*t_ns[:1].tolist(), *t_ns[-1:].tolist()]
            if trial_id.segment_index != segment_index:
                segment_index, origin_ns = trial_id.segment_index, min(times_ns) - next_start_ns
            next_start_ns = max(times_ns) - origin_ns + _RESUME_GAP_NS
            phases = [
                Phase(_name_phase(step), (event.begin_ns - origin_ns) / NS_PER_S, (event.end_ns - origin_ns) / NS_PER_S)
                for step, event in zip(info.schedule.steps, info.events, strict=True)
            ]
            name, series = f"{trial_id.case} {trial_id.number + 1}", list(_iterate_series(trial, origin_ns))
            load = _find_load(trial, self._cell_gaps_s.get((trial_id.condition, trial_id.case)))
            yield TraceSegment(trial_id.condition, name, series, phases, trial.exclusion_reason, load)


def _find_load(trial: Trial, cell_gap_s: float | None) -> Load:
    steps = trial.info.schedule.steps
    loads = [step for step in steps if isinstance(step, Work | Traffic) and step.role not in _PREPARATION_ROLES]
    if len(loads) == 1 and isinstance(loads[0], Traffic):
        return Load(loads[0].workload, loads[0].gap_s, loads[0].busy_s)
    if loads and loads[0].role == "burst":
        gap_s = cell_gap_s or next((step.duration_s for step in steps if isinstance(step, Idle)), None)
        return Load(loads[0].workload, gap_s, loads[0].duration_s)
    return Load(loads[0].workload if loads else None)


def _name_phase(step: Step) -> str:
    if isinstance(step, Work | Traffic):
        return f"{step.workload} {'load' if isinstance(step, Work) else 'traffic'}"
    return _PHASE_NAMES.get(type(step), type(step).__name__)


def _iterate_series(trial: Trial, origin_ns: int) -> Iterator[Series]:
    true_clock = get_true_clock(trial, origin_ns=origin_ns)
    yield Series("true_sm_mhz", true_clock.since_s, true_clock.mhz.round(1))
    for field in NVML_FIELDS:
        t_s, values = get_nvml_readings(trial, field, origin_ns)
        yield Series("power_w", t_s, values / 1000) if field == "power_mw" else Series(field, t_s, values)


def find_corners(mhz: Floats) -> NDArray[np.bool_]:
    """Return a mask of the readings at which a step plot visibly turns, with the first and the last."""
    is_corner: NDArray[np.bool_] = np.diff(np.round(mhz / _VISIBLE_MHZ), prepend=np.inf) != 0
    is_corner[-1:] = True
    return is_corner


def attribute_low_clock_s(trial: Trial, busy_mhz: float, max_mhz: float, is_pinned: bool) -> dict[str, float]:
    """Return the seconds of low clock by cause, longest first. `busy_mhz` is the clock under light load."""
    times_s: dict[str, float] = defaultdict(float)
    is_recovering = False
    for index, step in enumerate(trial.info.schedule.steps):
        begin_ns, end_ns = trial.get_span_ns(index)
        step_s, is_load = (end_ns - begin_ns) / NS_PER_S, isinstance(step, Work | Traffic)
        true_clock = get_true_clock(trial, index, begin_ns)
        clock = true_clock if len(true_clock) else get_nvml_trace(trial, "sm_mhz", 1.0, begin_ns, end_ns)
        if not len(clock):
            continue
        is_low = clock.resample(0, step_s, _SAMPLES_PER_STEP) < busy_mhz - get_min_amplitude_mhz(busy_mhz)
        if is_pinned and are_distinct_levels(busy_mhz, max_mhz):
            times_s["clock pin"] += step_s * (~is_low).mean()
        # An idle GPU may report a throttle reason that means nothing.
        if is_load and len(reasons := get_nvml_trace(trial, "reasons", 1.0, begin_ns, end_ns)):
            masks = reasons.resample(0, step_s, _SAMPLES_PER_STEP).astype(np.int64)
            for cause, bits in THROTTLE_REASONS.items():
                times_s[cause] += step_s * (is_low & (masks & bits > 0)).mean()
                is_low &= masks & bits == 0
        power_fraction = get_workload_spec(step.workload).power_fraction if isinstance(step, Work | Traffic) else 0
        is_heavy = power_fraction is not None and power_fraction >= 1
        if is_heavy:
            cause = "heavy load, with no reason from NVML"
        elif power_fraction is None:
            cause = "under load, with no reason from NVML"
        elif is_recovering:
            cause = "recovery from heavy load"
        elif isinstance(step, Traffic):
            cause = "low duty cycle"
        else:
            cause = "ramp-up" if is_load else "idle"
        times_s[cause] += step_s * is_low.mean()
        is_recovering = is_heavy
    return dict(sorted(times_s.items(), key=lambda entry: -entry[1]))
