"""GpuSession: runs a schedule on a real or simulated GPU, and returns the trial."""

import logging
from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import Literal, NamedTuple

import msgspec
import numpy as np

from ramp_study.backends.cycle_samples import convert_to_cycle_samples, sum_preempted_ns
from ramp_study.backends.executor import ExecutionResult, list_user_functions, list_workloads
from ramp_study.backends.protocols import LiveSettings
from ramp_study.backends.settings.manager import SettingsManager
from ramp_study.core.gpu_info import GpuInfo
from ramp_study.core.manifest import SensorInfo
from ramp_study.core.schedule import CloseContext, Schedule, StartProcess, Step, Traffic, Work
from ramp_study.core.trial import MISSING, NvmlSamples, StepEvent, Trial, TrialInfo
from ramp_study.core.units import NS_PER_S, to_ns

# A display server takes time slices too; a compute process takes about half of the time.
_MAX_PREEMPTED_FRACTION, _MAX_PREEMPTED_FRACTION_WITH_DISPLAY = 0.02, 0.25
_TOLERATED_PREEMPTION_NS = 5_000_000
_PROCESS_LIST_LAG_NS = 300_000_000

_logger = logging.getLogger(__name__)


class WorkerOptions(NamedTuple):
    """What is fixed when a worker process starts."""

    no_boost: bool = False
    runs_user_functions: bool = False


class GpuSession(ABC):
    source: Literal["hardware", "simulated"]
    gpu_info: GpuInfo
    sensors: SensorInfo
    settings_manager: SettingsManager
    recovery_messages: Sequence[str] = ()  # what was done about an interrupted run's settings
    _own_process_count = 1  # in NVML's list; 0 in a container that hides the worker
    _worker_options: WorkerOptions | None = None  # None: there is no worker
    _is_context_closed = False
    _is_boost_disabled = False  # as the worker reports it

    def run(self, schedule: Schedule, no_boost: bool) -> Trial:
        """Execute `schedule` in a worker that has CUDA_DISABLE_PERF_BOOST=1 if `no_boost`."""
        steps = [self._resolve_step(step) for step in schedule.steps]
        _logger.debug("trial begins, no_boost=%s: %s", no_boost, schedule)
        restart_index = next((i for i, step in enumerate(steps) if isinstance(step, StartProcess)), len(steps))
        first_steps, later_steps = steps[:restart_index], steps[restart_index + 1 :]
        if not self._can_reuse_worker(first_steps, no_boost):
            self.stop_worker()
            self._start_worker_for(first_steps, no_boost)
        self._is_context_closed = any(isinstance(step, CloseContext) for step in steps)
        self._prepare(first_steps)
        if schedule.poll:
            self._start_sampling()
        events, launches = self._execute(first_steps, 0)
        driver_client_count = 0
        if restart_index < len(steps):
            restart = steps[restart_index]
            assert isinstance(restart, StartProcess)
            self.stop_worker()
            if restart.release_driver_s:
                driver_client_count = self._release_driver(to_ns(restart.release_driver_s))
            begin_ns = self.get_time_ns()
            self._start_worker_for(later_steps, no_boost)
            events.append(StepEvent(begin_ns, self.get_time_ns()))
            later_result = self._execute(later_steps, restart_index + 1)
            events, launches = events + later_result.events, launches + later_result.launches
        samples = self._stop_sampling() if schedule.poll else NvmlSamples.from_rows([])

        preempted_ns = sum_preempted_ns(launches, steps, self.sensors.sample_interval_ns)
        events = [msgspec.structs.replace(event, preempted_ns=preempted_ns[i]) for i, event in enumerate(events)]
        cycle_samples, alignment_error_ns = convert_to_cycle_samples(launches, steps)
        info = TrialInfo(
            schedule=schedule,
            events=tuple(events),
            alignment_error_ns=alignment_error_ns,
            boost_disabled=self._is_boost_disabled,
            interference=self._find_interference(steps, events, samples, driver_client_count),
        )
        _logger.debug(
            "trial ends at %.3f s: %d cycle samples, %d NVML samples, alignment error %s ns, interference: %s",
            *(events[-1].end_ns / NS_PER_S, len(cycle_samples.t_ns), len(samples.t_ns)),
            *(alignment_error_ns, info.interference),
        )
        return Trial(info, cycle_samples, samples)

    def stop_worker(self) -> None:
        """Destroy the CUDA context. The next trial starts another worker."""
        self._worker_options = None
        self._terminate_worker()

    def _can_reuse_worker(self, steps: Sequence[Step], no_boost: bool) -> bool:
        options = self._worker_options
        if options is None or options.no_boost != no_boost or (self._is_context_closed and list_workloads(steps)):
            return False
        if list_user_functions(steps):
            return options.runs_user_functions
        # A user's framework can keep a context open, or open one again from a thread of its own.
        return not (options.runs_user_functions and any(isinstance(step, CloseContext) for step in steps))

    def _start_worker_for(self, steps: Sequence[Step], no_boost: bool) -> None:
        options = WorkerOptions(no_boost, runs_user_functions=bool(list_user_functions(steps)))
        self._start_worker(options)
        self._worker_options = options

    def _resolve_step(self, step: Step) -> Step:
        """Return the step that is executed for `step`. The trial records `step` itself."""
        return step

    def _find_interference(
        self, steps: Sequence[Step], events: Sequence[StepEvent], samples: NvmlSamples, driver_client_count: int
    ) -> str | None:
        """Return the evidence that another process used the GPU during the trial, or None."""
        if driver_client_count:
            return f"{driver_client_count} other client(s) kept the driver loaded"
        process_count = int(samples.fields["processes"].max(initial=self._count_listed_processes()))
        if process_count > self._own_process_count:
            return f"NVML listed {process_count - self._own_process_count} other process(es)"
        if _has_new_process_without_context(steps, events, samples):
            return "NVML listed a new process while the worker had no CUDA context"
        has_display = self.gpu_info.display_clients > 0
        max_fraction = _MAX_PREEMPTED_FRACTION_WITH_DISPLAY if has_display else _MAX_PREEMPTED_FRACTION
        for step, event in zip(steps, events, strict=True):
            if isinstance(step, Work | Traffic):
                duty = step.busy_s / (step.busy_s + step.gap_s) if isinstance(step, Traffic) else 1
                busy_ns = duty * (event.end_ns - event.begin_ns)
                if event.preempted_ns > max(_TOLERATED_PREEMPTION_NS, max_fraction * busy_ns):
                    return f"the {step.workload} kernel was descheduled for {event.preempted_ns / 1e6:.0f} ms"
        return None

    @abstractmethod
    def get_time_ns(self) -> int:
        """Return the current time on the axis of this session's trials."""

    @abstractmethod
    def sleep(self, duration_s: float) -> None: ...

    @abstractmethod
    def stop_processes(self) -> None:
        """Stop the worker and the sampler, in whatever state they are."""

    @abstractmethod
    def acquire_driver(self) -> None:
        """Become an NVML client, so that a pin survives while persistence is off."""

    @abstractmethod
    def read_live_settings(self) -> LiveSettings: ...

    @abstractmethod
    def count_other_processes(self) -> int:
        """Stop the worker, and return how many compute processes NVML still lists."""

    @abstractmethod
    def get_cold_driver_unverifiable_reason(self) -> str | None:
        """Return why another client could keep the driver loaded unnoticed, or None if it could not."""

    @abstractmethod
    def _start_worker(self, options: WorkerOptions) -> None: ...

    @abstractmethod
    def _terminate_worker(self) -> None: ...

    @abstractmethod
    def _prepare(self, steps: Sequence[Step]) -> None: ...

    @abstractmethod
    def _execute(self, steps: Sequence[Step], first_step_index: int) -> ExecutionResult: ...

    @abstractmethod
    def _release_driver(self, duration_ns: int) -> int:
        """Close every connection to the driver for `duration_ns`. Return the number of its other clients."""

    @abstractmethod
    def _start_sampling(self) -> None: ...

    @abstractmethod
    def _stop_sampling(self) -> NvmlSamples: ...

    @abstractmethod
    def _count_listed_processes(self) -> int: ...


def _has_new_process_without_context(steps: Sequence[Step], events: Sequence[StepEvent], samples: NvmlSamples) -> bool:
    """Return True if NVML's process count increased while the worker had no CUDA context."""
    is_closed, counts = np.zeros(len(samples.t_ns), dtype=bool), samples.fields["processes"]
    for step, event in zip(steps, events, strict=True):
        if isinstance(step, CloseContext):
            # The list is polled at a low rate, so it shows the worker's context for a little longer.
            is_closed[samples.t_ns >= event.end_ns + _PROCESS_LIST_LAG_NS] = True
        elif isinstance(step, StartProcess):
            is_closed[samples.t_ns >= event.begin_ns] = False
    return bool((is_closed[1:] & is_closed[:-1] & (counts[:-1] != MISSING) & (np.diff(counts) > 0)).any())
