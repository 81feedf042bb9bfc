"""A run: its manifest and its trials."""

from dataclasses import dataclass, field
from typing import Literal

import msgspec

from ramp_study.core.conditions import NO_BOOST, SkipReason, get_no_boost_unsupported_reason
from ramp_study.core.gpu_info import GpuInfo
from ramp_study.core.plan import Plan
from ramp_study.core.trial import Trial


class SensorInfo(msgspec.Struct, frozen=True, kw_only=True):
    """The properties of the sensors, probed before the first trial."""

    timer_tick_ns: int = msgspec.field(name="timer_tick_ns")
    sample_interval_ns: int = msgspec.field(name="stamp_step_ns")
    # By NVML field; a field that is missing here was dropped.
    poll_intervals_s: dict[str, float] = msgspec.field(name="poll_intervals_s")
    power_is_instant: bool = msgspec.field(name="power_is_instant")  # otherwise a mean over up to a second
    notes: tuple[str, ...] = msgspec.field(name="notes", default=())
    # Every other client of the driver would have been visible.
    can_verify_cold_driver: bool = msgspec.field(name="can_verify_cold_driver", default=False)


class SkippedCondition(msgspec.Struct, frozen=True):
    skip_reason: SkipReason = msgspec.field(name="obstacle")
    reason: str = msgspec.field(name="reason")


class Manifest(msgspec.Struct, kw_only=True):
    tool_version: str = msgspec.field(name="tool_version")
    source: Literal["hardware", "simulated"] = msgspec.field(name="source")
    started: str = msgspec.field(name="started")  # UTC, ISO 8601
    label: str | None = msgspec.field(name="label")
    seed: int = msgspec.field(name="seed")
    plan: Plan = msgspec.field(name="plan")
    conditions: list[str] = msgspec.field(name="conditions")
    gpu_info: GpuInfo = msgspec.field(name="card")
    sensors: SensorInfo = msgspec.field(name="sensors")
    system: dict[str, str] = msgspec.field(name="system")
    variables: dict[str, str] = msgspec.field(name="variables")
    cases: list[str] = msgspec.field(name="cases")  # "condition/case", in the order of the run
    finished_cases: list[str] = msgspec.field(name="finished_cases", default_factory=list)
    # By condition.
    skipped_conditions: dict[str, SkippedCondition] = msgspec.field(name="refusals", default_factory=dict)
    # Condition -> the one that it equals on this GPU.
    aliases: dict[str, str] = msgspec.field(name="aliases", default_factory=dict)
    segment_count: int = msgspec.field(name="sittings", default=1)
    trial_count: int = msgspec.field(name="trial_count", default=0)  # when this was written; a killed run may hold more

    @property
    def system_text(self) -> str:
        return " ".join(self.system.get(key, "") for key in ("os", "release", "machine"))

    def get_unsupported_reason(self, condition: str) -> str | None:
        """Return why the run's driver cannot have been in `condition`, whatever trials were stored under that name."""
        return get_no_boost_unsupported_reason(self.gpu_info.driver) if NO_BOOST.name in condition.split("+") else None

    def get_skipped_condition(self, condition: str) -> SkippedCondition | None:
        """Return why `condition` has no metrics, if it was refused or is unsupported."""
        if reason := self.get_unsupported_reason(condition):
            return SkippedCondition("unsupported", reason)
        return self.skipped_conditions.get(condition)

    @property
    def missing_cases(self) -> list[str]:
        finished_cases = set(self.finished_cases)
        return [
            case
            for case in self.cases
            if case not in finished_cases and not self.get_skipped_condition(case.partition("/")[0])
        ]


@dataclass
class Run:
    manifest: Manifest
    trials: list[Trial] = field(default_factory=list)
