"""The service of the worker process, which owns a run's only CUDA context."""

import gc
import os
from collections.abc import Sequence
from typing import Any, NamedTuple

from ramp_study.backends.cuda.driver import get_error_type
from ramp_study.backends.cuda.nvml import CudaVersions, WorkerTarget
from ramp_study.backends.executor import ExecutionResult, Executor
from ramp_study.core.conditions import BOOST_VARIABLE
from ramp_study.core.errors import GpuError, GpuUnavailableError
from ramp_study.core.schedule import Step
from ramp_study.core.workloads import Workload


class CudaEnvironment(NamedTuple):
    bus_ids: list[str]  # by CUDA ordinal
    versions: CudaVersions


def import_cupy() -> Any:
    try:
        import cupy
    except ImportError as error:
        is_missing = isinstance(error, ModuleNotFoundError) and error.name == "cupy"
        raise (GpuUnavailableError if is_missing else GpuError)(
            f"cupy cannot be imported ({str(error).strip().splitlines()[0]}); "
            "install ramp-study with its cuda12 or cuda13 extra"
        ) from error
    return cupy


def _format_cuda_version(number: int) -> str:
    return f"{number // 1000}.{number % 1000 // 10}"


class CudaWorker:
    def query_environment(self) -> CudaEnvironment:
        """Return the visible GPUs and the software versions, without opening a context."""
        cupy = import_cupy()
        runtime = cupy.cuda.runtime
        try:
            bus_ids = [runtime.deviceGetPCIBusId(ordinal) for ordinal in range(runtime.getDeviceCount())]
        except runtime.CUDARuntimeError as error:
            raise get_error_type(error.status)(
                f"CUDA finds no usable GPU ({error}); check CUDA_VISIBLE_DEVICES, and that the driver "
                "is new enough for this cupy"
            ) from error
        versions = CudaVersions(
            driver=_format_cuda_version(runtime.driverGetVersion()),
            runtime=_format_cuda_version(runtime.runtimeGetVersion()),
            cupy=cupy.__version__,
        )
        return CudaEnvironment(bus_ids, versions)

    def set_target(self, target: WorkerTarget) -> bool:
        """Select the GPU, without opening a context. Return whether the boost is disabled in this process."""
        from ramp_study.backends.cuda.launcher import CudaLauncher

        self._launcher = CudaLauncher(target)
        self._executor = Executor(self._launcher)
        gc.disable()  # a collection would stall the host in the middle of a trial
        return os.environ.get(BOOST_VARIABLE) == "1"

    def measure_timer_tick_ns(self) -> int:
        return self._launcher.measure_timer_tick_ns()

    def prepare(self, steps: Sequence[Step]) -> None:
        self._executor.prepare(steps)

    def time_call_ns(self, function: Workload) -> int:
        """Return the duration of one call of a prepared user function."""
        begin_ns = self._launcher.get_time_ns()
        self._launcher.launch(function, 1, is_first=True)
        self._launcher.collect()
        return self._launcher.get_time_ns() - begin_ns

    def run(self, steps: Sequence[Step], first_step_index: int) -> ExecutionResult:
        return self._executor.run(steps, first_step_index)
