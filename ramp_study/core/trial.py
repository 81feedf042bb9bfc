"""A trial: what happened while a schedule ran, on one time axis."""

from dataclasses import dataclass
from typing import Literal

import msgspec
import numpy as np
from numpy.typing import NDArray

from ramp_study.core.schedule import Idle, Schedule, Work

Integers = NDArray[np.int64]
Outcome = Literal["reached", "steady", "unmoved", "timeout"]

NVML_FIELDS = (
    "sm_mhz",
    "memory_mhz",
    "power_mw",
    "temperature_c",
    "utilisation_pct",
    "reasons",
    "processes",
)
MISSING = -1
# Temperature moves the busy clock by a few steps over a run. A larger relative difference is another state.
_START_TOLERANCE = 0.05


class StepEvent(msgspec.Struct, frozen=True, omit_defaults=True):
    """One step as the host timed it."""

    begin_ns: int = msgspec.field(name="begin_ns")
    end_ns: int = msgspec.field(name="end_ns")
    outcome: Outcome | None = msgspec.field(name="outcome", default=None)  # how a wait for the clock ended
    level_mhz: float | None = msgspec.field(name="level_mhz", default=None)  # and the SM clock then
    launches: int = msgspec.field(name="launches", default=0)
    preempted_ns: int = msgspec.field(name="stolen_ns", default=0)  # the time for which a kernel was descheduled


@dataclass(frozen=True)
class CycleSamples:
    """Readings of an SM's cycle counter. Counts compare only within a chain: one burst on one SM."""

    t_ns: Integers
    cycles: Integers
    chain: Integers
    step: Integers

    def select(self, mask: NDArray[np.bool_]) -> "CycleSamples":
        return CycleSamples(self.t_ns[mask], self.cycles[mask], self.chain[mask], self.step[mask])


@dataclass(frozen=True)
class NvmlSamples:
    """NVML polls: the first, the last, each that saw a change, and the one before it."""

    t_ns: Integers
    fields: dict[str, Integers]  # every name in NVML_FIELDS; MISSING where a read failed

    @classmethod
    def from_rows(cls, rows: list[tuple[int, ...]]) -> "NvmlSamples":
        t_ns, *columns = np.array(rows, dtype=np.int64).reshape(-1, len(NVML_FIELDS) + 1).T
        return cls(t_ns, dict(zip(NVML_FIELDS, columns, strict=True)))


class TrialId(msgspec.Struct, frozen=True):
    """A trial's position in the run."""

    condition: str = msgspec.field(name="condition", default="")
    case: str = msgspec.field(name="case", default="")
    number: int = msgspec.field(name="number", default=0)
    segment_index: int = msgspec.field(name="sitting", default=0)  # each resumption starts a new time axis


class TrialInfo(msgspec.Struct, frozen=True, kw_only=True, omit_defaults=True):
    trial_id: TrialId = msgspec.field(name="slot", default=TrialId())
    schedule: Schedule = msgspec.field(name="schedule")
    events: tuple[StepEvent, ...] = msgspec.field(name="events")  # one for each step
    # Bound on the offset between cycle samples and host time.
    alignment_error_ns: int | None = msgspec.field(name="alignment_error_ns", default=None)
    # As the worker read it from its own environment.
    boost_disabled: bool = msgspec.field(name="boost_disabled", default=False)
    interference: str | None = msgspec.field(name="intrusion", default=None)  # evidence of another process on the GPU


@dataclass(frozen=True)
class Trial:
    info: TrialInfo
    cycle_samples: CycleSamples
    samples: NvmlSamples

    def find_steps(self, role: str) -> list[int]:
        return [index for index, step in enumerate(self.info.schedule.steps) if step.role == role]

    def find_step(self, role: str) -> int:
        """Return the index of the first step with `role`."""
        return self.find_steps(role)[0]

    def get_span_ns(self, step: int) -> tuple[int, int]:
        """Return when a step began and ended: by the device's timer for a load, else by the host's."""
        t_ns = self.cycle_samples.t_ns[self.cycle_samples.step == step]
        if len(t_ns) and not isinstance(self.info.schedule.steps[step], Idle):
            return int(t_ns[0]), int(t_ns[-1])
        return self.info.events[step].begin_ns, self.info.events[step].end_ns

    @property
    def duration_ns(self) -> int:
        return self.info.events[-1].end_ns - self.info.events[0].begin_ns

    @property
    def exclusion_reason(self) -> str | None:
        """Why this trial is excluded from the metrics, or None if it is valid."""
        if self.info.interference:
            return f"another process used the GPU ({self.info.interference})"
        for step, event in zip(self.info.schedule.steps, self.info.events, strict=True):
            until = step.until if isinstance(step, Work | Idle) else None
            if until and until.verify and until.sm_mhz and event.outcome != "reached":
                level_mhz = event.level_mhz or 0
                if event.outcome == "timeout" or abs(level_mhz / until.sm_mhz - 1) > _START_TOLERANCE:
                    return f"it had to start at {until.sm_mhz:.0f} MHz, and the clock was {level_mhz:.0f} MHz"
        return None
