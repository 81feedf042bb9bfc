"""A real GPU, driven through a worker process and a sampler process."""

import time
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager

from ramp_study.backends.cuda import nvml
from ramp_study.backends.cuda.sampler import FieldInfo, SamplerWorker
from ramp_study.backends.cuda.settings import DriverClients, create_settings_manager
from ramp_study.backends.cuda.worker import CudaWorker
from ramp_study.backends.device_selection import start_worker_on_gpu
from ramp_study.backends.executor import ExecutionResult, list_user_functions
from ramp_study.backends.protocols import LiveSettings, get_sample_interval_ns
from ramp_study.backends.session import GpuSession, WorkerOptions
from ramp_study.backends.settings.journal import lock_gpu
from ramp_study.backends.worker_process import WorkerProcess
from ramp_study.core.conditions import BOOST_VARIABLE
from ramp_study.core.errors import InputError, RampStudyError, WorkerError, WorkerTimeoutError
from ramp_study.core.manifest import SensorInfo
from ramp_study.core.schedule import Schedule, Step, Traffic, Work
from ramp_study.core.trial import NvmlSamples
from ramp_study.core.units import NS_PER_S
from ramp_study.core.workloads import Workload

TIMEOUT_MARGIN_S = 30.0  # beyond the planned duration of the steps
PREPARE_TIMEOUT_S = 300.0  # allows for a user's function that loads and compiles a model
_MAX_CALL_SLOWDOWN = 20  # a call at the idle clock over a call at the full clock


class CudaSession(GpuSession):
    source = "hardware"

    def __init__(self, selector: str | None, allow_changes: bool, cleanup: ExitStack) -> None:
        self._origin_ns = time.perf_counter_ns()
        self._worker: WorkerProcess[CudaWorker] | None = None
        self._sampler: WorkerProcess[SamplerWorker] | None = None
        self._call_durations_s: dict[Workload, float] = {}  # of the user functions in the current worker
        cleanup.callback(self.stop_processes)

        self._worker, self._gpu, versions = start_worker_on_gpu(selector, allow_changes)
        uuid = self._gpu.uuid
        cleanup.enter_context(lock_gpu(uuid))
        self.settings_manager = cleanup.enter_context(create_settings_manager(uuid, allow_changes))
        cleanup.callback(self.stop_worker)  # settings are restored only after the load has stopped
        self.recovery_messages = self.settings_manager.recover_if_permitted()

        with nvml.open_device(uuid) as handle:
            self.gpu_info = nvml.read_gpu_info(handle, self._gpu.ordinal, versions)
            self._driver_clients = DriverClients(nvml.call_optional("nvmlDeviceGetMinorNumber", handle))
            field_info = self._start_sampler()
        if self.gpu_info.release_hazard:
            # Replacing a dead worker and sampler would otherwise leave the driver without a client.
            cleanup.enter_context(nvml.open_device(uuid))
        self._target = self._gpu.make_worker_target(self.gpu_info.max_sm_mhz, self._origin_ns)
        self._is_boost_disabled = self._worker.call(CudaWorker.set_target, self._target)
        self._worker_options = WorkerOptions()

        other_process_count, notes = self._count_listed_processes(), list(field_info.notes)
        timer_tick_ns = self._worker.call(CudaWorker.measure_timer_tick_ns)
        self._own_process_count = int(self._count_listed_processes() > other_process_count)
        if not self._own_process_count:
            notes.append("NVML does not list the worker process, so another process may show only as preemption.")
        self._target = self._target._replace(timer_tick_ns=timer_tick_ns)
        self.sensors = SensorInfo(
            timer_tick_ns=timer_tick_ns,
            sample_interval_ns=get_sample_interval_ns(timer_tick_ns),
            poll_intervals_s=field_info.poll_intervals_s,
            power_is_instant=field_info.is_power_instant,
            notes=tuple(notes),
        )

    def get_time_ns(self) -> int:
        return time.perf_counter_ns() - self._origin_ns

    def sleep(self, duration_s: float) -> None:
        time.sleep(duration_s)

    def acquire_driver(self) -> None:
        if not self._sampler:
            self._start_sampler()

    def stop_processes(self) -> None:
        self.stop_worker()
        self._stop_sampler()

    def read_live_settings(self) -> LiveSettings:
        return self._get_sampler().call(SamplerWorker.read_settings)

    def count_other_processes(self) -> int:
        self.stop_worker()
        return self._count_listed_processes()

    def get_cold_driver_unverifiable_reason(self) -> str | None:
        return self._driver_clients.get_unverifiable_reason()

    def _start_worker(self, options: WorkerOptions) -> None:
        variables, target = self._gpu.worker_variables, self._target
        if options.runs_user_functions and not self.gpu_info.mig:  # in MIG mode, CUDA already shows one instance
            # With one visible GPU, "cuda" and "cuda:0" in the user's code both name it. Other workers see every GPU,
            # as a user's program does, because the number of GPUs affects the start-up metrics.
            variables, target = self._gpu.isolating_variables, target._replace(ordinal=0)
        if options.no_boost:
            variables[BOOST_VARIABLE] = "1"
        self._worker = WorkerProcess(CudaWorker, variables)
        self._is_boost_disabled = self._worker.call(CudaWorker.set_target, target)

    def _terminate_worker(self) -> None:
        if self._worker:
            self._worker.stop()
        self._worker = None
        self._call_durations_s.clear()

    def _prepare(self, steps: Sequence[Step]) -> None:
        assert self._worker
        with self._report_user_function_failure(steps, "being imported and warmed up"):
            if not (functions := list_user_functions(steps)):
                self._worker.call(CudaWorker.prepare, steps)
                return
            self._worker.call(CudaWorker.prepare, steps, timeout_s=PREPARE_TIMEOUT_S)
            for function in functions:
                if function not in self._call_durations_s:
                    call_ns = self._worker.call(CudaWorker.time_call_ns, function, timeout_s=PREPARE_TIMEOUT_S)
                    self._call_durations_s[function] = call_ns / NS_PER_S

    def _execute(self, steps: Sequence[Step], first_step_index: int) -> ExecutionResult:
        assert self._worker
        timeout_s = Schedule(tuple(steps)).max_duration_s + TIMEOUT_MARGIN_S
        functions = list_user_functions(steps)
        for step in steps:
            if isinstance(step, Work | Traffic) and step.workload in functions:
                # The step can overrun by one call. After a StartProcess step it also imports the function.
                call_s = self._call_durations_s.get(step.workload)
                timeout_s += PREPARE_TIMEOUT_S if call_s is None else _MAX_CALL_SLOWDOWN * call_s
        with self._report_user_function_failure(steps, "running in a trial"):
            return self._worker.call(CudaWorker.run, steps, first_step_index, timeout_s=timeout_s)

    @contextmanager
    def _report_user_function_failure(self, steps: Sequence[Step], activity: str) -> Iterator[None]:
        """Convert a WorkerError to an InputError if `steps` has a user function, so that it is not retried."""
        try:
            yield
        except RampStudyError as error:
            if not (functions := list_user_functions(steps)):
                raise
            self.stop_worker()  # its context may have a sticky error
            if not isinstance(error, WorkerError):
                raise
            outcome = "did not return" if isinstance(error, WorkerTimeoutError) else "crashed"
            raise InputError(f"{' or '.join(functions)} {outcome} while {activity}: {error}") from error

    def _release_driver(self, duration_ns: int) -> int:
        listed_count = self._count_listed_processes() + self.gpu_info.display_clients
        self._stop_sampler()
        initial_client_count = self._driver_clients.count_visible()
        time.sleep(duration_ns / NS_PER_S)
        return max(listed_count, initial_client_count, self._driver_clients.count_visible())

    def _start_sampler(self) -> FieldInfo:
        self._sampler = WorkerProcess(SamplerWorker)
        return self._sampler.call(SamplerWorker.open, self._gpu.uuid, self._origin_ns)

    def _stop_sampler(self) -> None:
        if self._sampler:
            self._sampler.stop()
        self._sampler = None

    def _get_sampler(self) -> WorkerProcess[SamplerWorker]:
        self.acquire_driver()
        assert self._sampler
        return self._sampler

    def _start_sampling(self) -> None:
        self._get_sampler().call(SamplerWorker.start)

    def _stop_sampling(self) -> NvmlSamples:
        return self._get_sampler().call(SamplerWorker.stop)

    def _count_listed_processes(self) -> int:
        return self._get_sampler().call(SamplerWorker.count_processes)


@contextmanager
def open_cuda_session(selector: str | None, allow_changes: bool) -> Iterator[CudaSession]:
    with ExitStack() as cleanup:
        yield CudaSession(selector, allow_changes, cleanup)
