"""The real GPU as the layers above use it. Importing this module needs neither a driver nor cupy."""

import time
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager
from functools import cache
from typing import NamedTuple

from ramp_study.backends.cuda import driver, nvml, sampler
from ramp_study.backends.cuda.session import open_cuda_session
from ramp_study.backends.cuda.settings import NvmlSettings, recover_journal
from ramp_study.backends.cuda.worker import CudaWorker, import_cupy
from ramp_study.backends.device_selection import SelectedGpu, StartedWorker, select_gpu, start_worker_on_gpu
from ramp_study.backends.protocols import Function, InProcessGpu, get_sample_interval_ns
from ramp_study.backends.session import GpuSession
from ramp_study.backends.settings.changes import SettingsPort
from ramp_study.backends.settings.journal import GpuBusyError, list_journalled_uuids, lock_gpu
from ramp_study.core.errors import GpuError, GpuUnavailableError, InputError, RampStudyError
from ramp_study.core.gpu_info import GpuInfo
from ramp_study.core.schedule import Work
from ramp_study.core.workloads import Workload


def open_hardware_session(selector: str | None, allow_changes: bool) -> AbstractContextManager[GpuSession]:
    """Return a session that locks the GPU which `selector` names, and restores its settings at the end."""
    return open_cuda_session(selector, allow_changes)


def restore_interrupted_runs() -> list[str]:
    """Undo each of this user's journals that no live run owns. Return a line for each action."""
    lines = []
    has_failed = False
    for uuid in list_journalled_uuids():
        try:
            with lock_gpu(uuid):
                lines += [f"{uuid}: {line}" for line in recover_journal(uuid)]
        except GpuBusyError as error:
            lines.append(f"{uuid}: skipped: {error}")
        except RampStudyError as error:
            has_failed = True
            lines.append(f"{uuid}: {error}")
    if has_failed:
        raise GpuError("; ".join(lines))
    return lines


def read_driver_version() -> str:
    with nvml.open_session():
        return str(nvml.call("nvmlSystemGetDriverVersion"))


class FirstCall(NamedTuple):
    duration_s: float  # until the GPU had finished
    includes_cuda_start: bool  # CUDA was not initialised before it


def time_first_call(function: Function, device: int | None) -> FirstCall:
    """Call `function` before cupy or any kernel of this package is loaded, so that it pays for its own start-up."""
    if not callable(function):
        raise InputError(f"{type(function).__name__} is not callable; pass the function itself, not its result")
    was_initialised = driver.is_initialised()  # raises without a driver, before the function fails less clearly
    begin_s = time.perf_counter()
    function()
    if not driver.list_devices_in_use():
        raise InputError("the function ran nothing on a GPU: after its call this process has no CUDA context")
    driver.attach_context(device)
    driver.synchronize()
    return FirstCall(time.perf_counter() - begin_s, includes_cuda_start=not was_initialised)


def open_in_process_gpu(device: int | None) -> InProcessGpu:
    """Return the GPU of CUDA index `device`, by default the one that this process uses, on the caller's context."""
    return _get_gpu_for_context(*driver.attach_context(device))


@cache
def _get_gpu_for_context(ordinal: int, context: int) -> InProcessGpu:
    import_cupy()
    from ramp_study.backends.cuda.in_process import InProcessCudaGpu

    try:
        return InProcessCudaGpu(ordinal, context)
    except GpuUnavailableError as error:
        raise GpuError(f"CUDA has a GPU, but NVML does not: {error}") from None


class GpuUsage(NamedTuple):
    """None for each value that NVML does not report."""

    memory_bytes: int | None
    power_mw: int | None


class GpuMonitor:
    """Reads one GPU through NVML, without a CUDA context."""

    def __init__(self, gpu: SelectedGpu) -> None:
        """The caller holds an NVML session."""
        self.gpu = gpu
        self._handle = nvml.get_handle(gpu.uuid)

    def read_gpu_info(self) -> GpuInfo:
        return nvml.read_gpu_info(self._handle, self.gpu.ordinal)

    def read_usage(self) -> GpuUsage:
        memory = nvml.call_optional("nvmlDeviceGetMemoryInfo", self._handle)
        return GpuUsage(memory.used if memory else None, nvml.read_instant_power_mw(self._handle))

    def read_utilisation_pct(self) -> int | None:
        return nvml.read_utilisation_pct(self._handle)

    def allows_several_processes(self) -> bool:
        return nvml.read_compute_mode(self._handle) in (None, "default")

    def create_poller(self, poll_s: float) -> sampler.FieldPoller:
        """Return a poller of NVML's cached fields, which excludes the process list."""
        return sampler.FieldPoller(self._handle, poll_s, excluded_fields=["processes"])


@contextmanager
def open_monitor(selector: str) -> Iterator[GpuMonitor]:
    with nvml.open_session():
        yield GpuMonitor(select_gpu(selector))


class GpuDiagnostics:
    """Checks one at a time the parts that a run needs. Changes no setting."""

    def __init__(self, started: StartedWorker) -> None:
        self._worker, self.gpu = started.worker, started.gpu
        with nvml.open_device(self.gpu.uuid) as handle:
            self.gpu_info = nvml.read_gpu_info(handle, self.gpu.ordinal, started.versions)
            self.nvml_fields = sampler.FieldPoller(handle).field_info
            self.other_process_count = nvml.count_compute_processes(handle) or 0
        self.settings: SettingsPort = NvmlSettings(self.gpu.uuid)

    def measure_sample_interval_ns(self) -> int:
        """Compile the kernels, and run the one that measures the device timer's resolution."""
        target = self.gpu.make_worker_target(self.gpu_info.max_sm_mhz, origin_ns=0)
        self._worker.call(CudaWorker.set_target, target)
        return get_sample_interval_ns(self._worker.call(CudaWorker.measure_timer_tick_ns))

    def run_workload(self, workload: Workload) -> None:
        """Launch `workload` once. Call `measure_sample_interval_ns` first."""
        self._worker.call(CudaWorker.prepare, [Work(workload=workload, duration_s=0)])


@contextmanager
def open_diagnostics(selector: str) -> Iterator[GpuDiagnostics]:
    started = start_worker_on_gpu(selector)
    with started.worker:
        yield GpuDiagnostics(started)
