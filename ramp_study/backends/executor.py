"""Executes the steps of a schedule on a KernelLauncher."""

import math
from collections import deque
from collections.abc import Sequence
from typing import NamedTuple

from ramp_study.analysis.trace import are_distinct_levels, get_tolerance_mhz
from ramp_study.backends.protocols import Batch, CycleSample, KernelLauncher
from ramp_study.core.schedule import (
    QUIET_S,
    AwaitPhase,
    CloseContext,
    Idle,
    InitDriver,
    OpenContext,
    Schedule,
    SettleRule,
    Step,
    Traffic,
    Work,
)
from ramp_study.core.trial import Outcome, StepEvent
from ramp_study.core.units import NS_PER_S, to_ns
from ramp_study.core.workloads import LIGHT_WORKLOAD, Workload, get_workload_spec

_MIN_DWELL_S = 0.03  # at the target level
_RISE_DWELL_FRACTION = 0.3  # of the rise time: a gradual rise continues after it comes within tolerance

# Short launches stay far below any watchdog timeout, and three queued ones cover a stall of the host.
_MAX_LAUNCH_NS = 10_000_000
QUEUE_DEPTH = 3
_PROBE_INTERVAL_COUNT = 2
_PROBE_DUTY = 0.004
_POLL_BACKOFF_FRACTION = 0.0025  # of the elapsed time: the poll interval of a long wait
_NVML_POLL_NS = 5_000_000
_ALIGNMENT_PROBE_AFTER_NS = 200_000_000
ALIGNMENT_STEP_INDEX = -1  # of a launch that only aligns the device's timer with the host's


class SettleDetector:
    """Decides from clock readings when a wait for the clock is over. Times count from the start of the wait."""

    def __init__(self, rule: SettleRule, is_rising: bool, earliest_s: float = 0.0) -> None:
        self._rule, self._is_rising, self._earliest_s = rule, is_rising, earliest_s
        self._start_levels_mhz: list[float] = []  # the extremes opposite to the expected direction
        self._plateau_mhz: list[float] = []
        self._last_change_s = 0.0
        self._first_change_s: float | None = None
        self._arrival_s: float | None = None
        self.level_mhz: float | None = None
        self.outcome: Outcome | None = None

    def add_reading(self, t_s: float, sm_mhz: float, memory_mhz: float | None) -> None:
        clocks_mhz = [sm_mhz, memory_mhz or 0.0]
        self.level_mhz = sm_mhz
        if not self._start_levels_mhz:
            self._start_levels_mhz = self._plateau_mhz = clocks_mhz
        # NVML lags, so it may first show an earlier change in the opposite direction.
        self._start_levels_mhz = list(map(min if self._is_rising else max, self._start_levels_mhz, clocks_mhz))
        has_moved = any(map(are_distinct_levels, self._start_levels_mhz, clocks_mhz))
        self._first_change_s = (self._first_change_s or t_s) if has_moved else None
        pairs_mhz = zip(clocks_mhz, self._plateau_mhz, strict=True)
        if any(abs(mhz - plateau_mhz) > get_tolerance_mhz(plateau_mhz) for mhz, plateau_mhz in pairs_mhz):
            self._plateau_mhz, self._last_change_s = clocks_mhz, t_s
        is_at_target = self._rule.sm_mhz is not None and all(
            map(self._is_at_target, (sm_mhz, memory_mhz), (self._rule.sm_mhz, self._rule.memory_mhz))
        )
        if not is_at_target:
            self._arrival_s = None
        elif self._arrival_s is None:
            self._arrival_s = t_s
        self.outcome = self._evaluate_outcome(t_s, has_moved)

    def verify_unmoved(self, t_s: float, true_mhz: float) -> None:
        """Resume the wait if `true_mhz` shows a change that NVML has not reported yet."""
        if are_distinct_levels(true_mhz, self.level_mhz or true_mhz) and t_s < self._rule.no_change_timeout_s + QUIET_S:
            self.outcome = None

    def _is_at_target(self, mhz: float | None, target_mhz: float | None) -> bool:
        if mhz is None or target_mhz is None:
            return True
        remaining_mhz = target_mhz - mhz if self._is_rising else mhz - target_mhz
        return remaining_mhz <= get_tolerance_mhz(target_mhz)

    def _evaluate_outcome(self, t_s: float, has_moved: bool) -> Outcome | None:
        first_change_s = self._first_change_s or t_s
        if self._arrival_s is not None and t_s >= self._earliest_s:
            rise_dwell_s = _RISE_DWELL_FRACTION * (self._arrival_s - first_change_s) if self._is_rising else 0.0
            if t_s - self._arrival_s >= max(_MIN_DWELL_S, rise_dwell_s):
                return "reached"
        # A GPU with a long hold time may pause for as long between two steps down.
        quiet_s = max(QUIET_S, first_change_s if has_moved else 0.0)
        may_end = t_s >= self._rule.no_change_timeout_s or (has_moved and not self._rule.verify)
        if may_end and t_s - self._last_change_s >= quiet_s:
            return "steady" if has_moved else "unmoved"
        return "timeout" if t_s >= self._rule.timeout_s else None


class Launch(NamedTuple):
    step_index: int
    is_first: bool  # of a burst
    submitted_ns: int  # host time
    collected_ns: int
    batch: Batch


class ExecutionResult(NamedTuple):
    events: list[StepEvent]  # one for each step
    launches: list[Launch]


class _QueuedLaunch(NamedTuple):
    is_first: bool
    planned_ns: int
    submitted_ns: int


def list_workloads(steps: Sequence[Step]) -> list[Workload]:
    """Return the distinct workloads of `steps`, in order."""
    return list(dict.fromkeys(Schedule(tuple(steps)).workloads))


def list_user_functions(steps: Sequence[Step]) -> list[Workload]:
    return [workload for workload in list_workloads(steps) if get_workload_spec(workload).is_user_function]


def launch_probe(launcher: KernelLauncher) -> Batch:
    """Return the samples of a kernel that is too short to move the clock."""
    launcher.launch(LIGHT_WORKLOAD, _PROBE_INTERVAL_COUNT * launcher.sample_interval_ns, is_first=True)
    return launcher.collect()


class Executor:
    def __init__(self, launcher: KernelLauncher) -> None:
        self._launcher = launcher
        self._launches: list[Launch] = []
        self._step_index = 0
        self._has_context = False  # known only once work has run in it
        self._last_work_ns = -to_ns(QUIET_S)

    def prepare(self, steps: Sequence[Step]) -> None:
        """Compile, import and warm up the workloads of `steps`, so that no timed step pays for that."""
        for workload in list_workloads(steps):
            if self._launcher.prepare(workload):
                self._last_work_ns = self._launcher.get_time_ns()

    def run(self, steps: Sequence[Step], first_step_index: int = 0) -> ExecutionResult:
        self._launches, events = [], []
        for self._step_index, step in enumerate(steps, first_step_index):
            begin_ns, earlier_count = self._launcher.get_time_ns(), len(self._launches)
            detector = self._run_step(step, begin_ns)
            end_ns = self._launcher.get_time_ns()
            launches = (launch for launch in self._launches[earlier_count:] if launch.step_index == self._step_index)
            event = StepEvent(
                begin_ns,
                end_ns,
                outcome=detector.outcome if detector else None,
                level_mhz=detector.level_mhz if detector else None,
                launches=sum(launch.batch.launch_count for launch in launches),
            )
            events.append(event)
        return ExecutionResult(events, self._launches)

    def _run_step(self, step: Step, begin_ns: int) -> SettleDetector | None:
        match step:
            case Work():
                return self._run_work(step, begin_ns)
            case Idle():
                return self._run_idle(step, begin_ns)
            case Traffic():
                self._run_traffic(step, begin_ns)
            case AwaitPhase():
                period_count = math.ceil((begin_ns - step.anchor_ns) / NS_PER_S / step.period_s)
                self._launcher.sleep_until(step.anchor_ns + to_ns(period_count * step.period_s))
            case InitDriver():
                self._launcher.init_driver()
            case OpenContext():
                self._launcher.open_context()
            case CloseContext():
                self._launcher.close_context()
                self._has_context = False
        return None

    def _run_work(self, work: Work, begin_ns: int) -> SettleDetector | None:
        detector = SettleDetector(work.until, is_rising=True) if work.until else None
        if get_workload_spec(work.workload).is_user_function:
            self._run_blocking_launches(work, begin_ns, detector)
        else:
            self._run_queued_launches(work, begin_ns, detector)
        self._last_work_ns, self._has_context = self._launcher.get_time_ns(), True
        if self._last_work_ns - begin_ns > _ALIGNMENT_PROBE_AFTER_NS:
            self._probe(ALIGNMENT_STEP_INDEX)
        return detector

    def _run_queued_launches(self, work: Work, begin_ns: int, detector: SettleDetector | None) -> None:
        queue: deque[_QueuedLaunch] = deque()
        remaining_ns, is_first, last_timer_ns = to_ns(work.duration_s), True, None
        while remaining_ns > 0 or queue:
            while remaining_ns > 0 and len(queue) < QUEUE_DEPTH:
                planned_ns = min(remaining_ns, _MAX_LAUNCH_NS)
                queue.append(_QueuedLaunch(is_first, planned_ns, self._launcher.get_time_ns()))
                self._launcher.launch(work.workload, planned_ns, is_first=is_first, sparse_samples=work.sparse_samples)
                remaining_ns, is_first = remaining_ns - planned_ns, False
                if detector and not remaining_ns and not detector.outcome:
                    remaining_ns = to_ns(work.extend_s)
            queued = queue.popleft()
            batch = self._collect(queued.is_first, queued.submitted_ns).batch
            if len(batch.timer_ns) and remaining_ns:
                # A library call cannot be shortened, so later launches compensate for the difference.
                actual_ns = int(batch.timer_ns[-1]) - (last_timer_ns or int(batch.timer_ns[0]))
                remaining_ns = max(1, remaining_ns + queued.planned_ns - actual_ns)
                last_timer_ns = int(batch.timer_ns[-1])
            if detector and not detector.outcome:
                self._update_detector(detector, begin_ns, batch.mhz if len(batch.timer_ns) > 1 else None)

    def _run_blocking_launches(self, work: Work, begin_ns: int, detector: SettleDetector | None) -> None:
        """Call a user function for the whole number of calls, at least one, that is nearest to the duration."""
        self._launcher.prepare(work.workload)  # has an effect only after a StartProcess step
        end_ns = self._launcher.get_time_ns() + to_ns(work.duration_s)
        is_first = True
        last_sample: CycleSample | None = None
        while True:
            submitted_ns = self._launcher.get_time_ns()
            planned_ns = min(max(end_ns - submitted_ns, 1), _MAX_LAUNCH_NS)
            self._launcher.launch(work.workload, planned_ns, is_first=is_first, sparse_samples=work.sparse_samples)
            launch, is_first = self._collect(is_first, submitted_ns), False
            batch, true_mhz = launch.batch, None
            if len(batch.timer_ns):
                # A batch of one long call has a single sample, so the mean starts at the previous batch.
                first_sample, last_sample = last_sample or batch.get_sample(0), batch.get_sample(-1)
                true_mhz = None if last_sample == first_sample else last_sample.compute_mhz_since(first_sample)
            if detector and not detector.outcome:
                self._update_detector(detector, begin_ns, true_mhz)
            next_call_middle_ns = launch.collected_ns + (launch.collected_ns - submitted_ns) // batch.launch_count // 2
            if next_call_middle_ns >= end_ns:
                if not detector or detector.outcome:
                    return
                extend_ns = to_ns(work.extend_s)
                end_ns += extend_ns * (1 + (next_call_middle_ns - end_ns) // extend_ns)

    def _collect(self, is_first: bool, submitted_ns: int) -> Launch:
        batch = self._launcher.collect()
        self._launches.append(Launch(self._step_index, is_first, submitted_ns, self._launcher.get_time_ns(), batch))
        return self._launches[-1]

    def _run_traffic(self, traffic: Traffic, begin_ns: int) -> None:
        burst = Work(workload=traffic.workload, duration_s=traffic.busy_s)
        period_ns, end_ns = to_ns(traffic.busy_s + traffic.gap_s), begin_ns + to_ns(traffic.duration_s)
        due_ns = begin_ns
        while due_ns < end_ns:
            self._run_work(burst, due_ns)
            # After a late burst the schedule slips; there is no catch-up.
            due_ns = max(due_ns + period_ns, self._launcher.get_time_ns())
            self._launcher.sleep_until(due_ns)

    def _run_idle(self, idle: Idle, begin_ns: int) -> SettleDetector | None:
        launcher = self._launcher
        # The governor may still react to recent work, so a low clock does not end the wait before `earliest_s`.
        earliest_s = QUIET_S - (begin_ns - self._last_work_ns) / NS_PER_S
        detector = SettleDetector(idle.until, is_rising=False, earliest_s=earliest_s) if idle.until else None
        end_ns = begin_ns + to_ns(idle.duration_s)
        probe_period_ns = round(_PROBE_INTERVAL_COUNT * launcher.sample_interval_ns / _PROBE_DUTY)
        min_poll_ns = probe_period_ns if idle.idle_probe else _NVML_POLL_NS
        while (detector and not detector.outcome) or (idle.idle_probe and launcher.get_time_ns() < end_ns):
            now_ns = launcher.get_time_ns()
            launcher.sleep_until(now_ns + max(min_poll_ns, round(_POLL_BACKOFF_FRACTION * (now_ns - begin_ns))))
            true_mhz = self._probe(self._step_index).mhz if idle.idle_probe else None
            if detector and not detector.outcome:
                self._update_detector(detector, begin_ns, true_mhz)
                if detector.outcome == "unmoved" and not idle.idle_probe and self._has_context:
                    elapsed_s = (launcher.get_time_ns() - begin_ns) / NS_PER_S
                    detector.verify_unmoved(elapsed_s, self._probe(ALIGNMENT_STEP_INDEX).mhz)
        launcher.sleep_until(end_ns)
        return detector

    def _probe(self, step_index: int) -> Batch:
        submitted_ns = self._launcher.get_time_ns()
        batch = launch_probe(self._launcher)
        self._launches.append(Launch(step_index, True, submitted_ns, self._launcher.get_time_ns(), batch))
        return batch

    def _update_detector(self, detector: SettleDetector, begin_ns: int, true_mhz: float | None) -> None:
        nvml_mhz, memory_mhz = self._launcher.read_nvml_clocks_mhz()
        sm_mhz = nvml_mhz if true_mhz is None else true_mhz
        detector.add_reading((self._launcher.get_time_ns() - begin_ns) / NS_PER_S, sm_mhz, memory_mhz)
