"""Schedules: plain data that says what a trial does on the GPU."""

from collections.abc import Mapping

import msgspec

from ramp_study.core.workloads import Workload

# A clock that is constant for this long is steady: it is longer than any NVML update period or driver timer.
QUIET_S = 1.1


class SettleRule(msgspec.Struct, frozen=True, kw_only=True, omit_defaults=True):
    """When to stop waiting for the clock to rise (under load) or fall (in idle)."""

    # The expected level; reaching it ends the wait early.
    sm_mhz: float | None = msgspec.field(name="sm_mhz", default=None)
    memory_mhz: float | None = msgspec.field(name="memory_mhz", default=None)
    no_change_timeout_s: float = msgspec.field(name="patience_s")  # for a clock that has not moved
    timeout_s: float = msgspec.field(name="limit_s")  # for a clock that keeps moving
    # The trial is valid only if the wait ends at `sm_mhz`.
    verify: bool = msgspec.field(name="verify", default=False)


class _Step(msgspec.Struct, frozen=True, kw_only=True, omit_defaults=True, tag_field="type"):
    role: str = msgspec.field(name="role", default="")  # the name by which an analysis finds this step


class Work(_Step, frozen=True, kw_only=True, tag="Work"):
    """Continuous load for `duration_s`, and with `until` for as much longer as the clock needs to settle."""

    workload: Workload = msgspec.field(name="workload")
    duration_s: float = msgspec.field(name="duration_s")
    until: SettleRule | None = msgspec.field(name="until", default=None)
    # The load is extended by whole multiples of this.
    extend_s: float = msgspec.field(name="extend_s", default=0.01)
    full_detail: bool = msgspec.field(name="full_detail", default=False)  # store every cycle sample
    # Where cycle samples are taken between launches, take one a batch and not one a launch.
    sparse_samples: bool = msgspec.field(name="sparse_stamps", default=False)


class Traffic(_Step, frozen=True, kw_only=True, tag="Traffic"):
    """Bursts of `busy_s`, one every `busy_s + gap_s`."""

    workload: Workload = msgspec.field(name="workload")
    busy_s: float = msgspec.field(name="busy_s")
    gap_s: float = msgspec.field(name="gap_s")
    duration_s: float = msgspec.field(name="duration_s")


class Idle(_Step, frozen=True, kw_only=True, tag="Idle"):
    """No load for `duration_s`, and with `until` for as much longer as the clock needs to settle."""

    duration_s: float = msgspec.field(name="duration_s", default=0.0)
    until: SettleRule | None = msgspec.field(name="until", default=None)
    idle_probe: bool = msgspec.field(name="peek", default=False)  # read the true clock with short, sparse kernels


class AwaitPhase(_Step, frozen=True, kw_only=True, tag="AwaitPhase"):
    """Idle until the next time that is `anchor_ns` plus a whole number of periods."""

    anchor_ns: int = msgspec.field(name="anchor_ns")
    period_s: float = msgspec.field(name="period_s")


class StartProcess(_Step, frozen=True, kw_only=True, tag="StartProcess"):
    """Replace the worker process, after releasing the driver for `release_driver_s`."""

    release_driver_s: float = msgspec.field(name="let_go_s", default=0.0)


class InitDriver(_Step, frozen=True, tag="InitDriver"):
    pass


class OpenContext(_Step, frozen=True, tag="OpenContext"):
    pass


class CloseContext(_Step, frozen=True, tag="CloseContext"):
    pass


Step = Work | Traffic | Idle | AwaitPhase | StartProcess | InitDriver | OpenContext | CloseContext


class Schedule(msgspec.Struct, frozen=True, omit_defaults=True):
    """The steps of one trial."""

    steps: tuple[Step, ...] = msgspec.field(name="steps")
    poll: bool = msgspec.field(name="poll", default=True)  # sample NVML throughout

    @property
    def releases_driver(self) -> bool:
        return any(isinstance(step, StartProcess) and step.release_driver_s > 0 for step in self.steps)

    @property
    def workloads(self) -> list[Workload]:
        return [step.workload for step in self.steps if isinstance(step, Work | Traffic)]

    @property
    def max_duration_s(self) -> float:
        """An upper bound on the planned duration, from which the worker's timeout is set."""
        total_s = 0.0
        for step in self.steps:
            if isinstance(step, Work | Idle):
                total_s += step.duration_s + (step.until.timeout_s if step.until else 0)
            elif isinstance(step, Traffic):
                total_s += step.duration_s + step.busy_s + step.gap_s
        return total_s

    def replace_workloads(self, replacements: Mapping[Workload, Workload]) -> "Schedule":
        steps = tuple(
            msgspec.structs.replace(step, workload=replacements[step.workload])
            if isinstance(step, Work | Traffic) and step.workload in replacements
            else step
            for step in self.steps
        )
        return msgspec.structs.replace(self, steps=steps)
