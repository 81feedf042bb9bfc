"""The boundary to NVML: sessions, errors and queries."""

import logging
import warnings
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from functools import cache
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from ramp_study.backends.cuda.driver import is_gpu_expected
from ramp_study.core.errors import GpuError, GpuUnavailableError
from ramp_study.core.gpu_info import GpuInfo, ReleaseHazard, compute_fingerprint

with warnings.catch_warnings():
    # The deprecated `pynvml` distribution, where installed, warns on import.
    warnings.simplefilter("ignore", FutureWarning)
    import pynvml

Handle = object  # pynvml's opaque device handle

SM_CLOCK, MEMORY_CLOCK, GRAPHICS_CLOCK = pynvml.NVML_CLOCK_SM, pynvml.NVML_CLOCK_MEM, pynvml.NVML_CLOCK_GRAPHICS
FEATURE_ENABLED, FEATURE_DISABLED = pynvml.NVML_FEATURE_ENABLED, pynvml.NVML_FEATURE_DISABLED
GPU_TEMPERATURE = pynvml.NVML_TEMPERATURE_GPU
INVALID_ARGUMENT, NO_PERMISSION = pynvml.NVML_ERROR_INVALID_ARGUMENT, pynvml.NVML_ERROR_NO_PERMISSION
# The `pynvml` 11 distribution, which shadows nvidia-ml-py if both are installed, lacks these three.
FREQUENCY_NOT_SUPPORTED = getattr(pynvml, "NVML_ERROR_FREQ_NOT_SUPPORTED", 24)
_DEPRECATED = getattr(pynvml, "NVML_ERROR_DEPRECATED", 26)
_POWER_INSTANT = getattr(pynvml, "NVML_FI_DEV_POWER_INSTANT", 186)
UNAVAILABLE = (pynvml.NVML_ERROR_NOT_SUPPORTED, pynvml.NVML_ERROR_FUNCTION_NOT_FOUND, _DEPRECATED)

_SIMULATOR_HINT = "or try the simulator: ramp-study run --simulate h100"
_REMEDIES = {
    pynvml.NVML_ERROR_DRIVER_NOT_LOADED: f"load the NVIDIA driver, {_SIMULATOR_HINT}",
    pynvml.NVML_ERROR_LIBRARY_NOT_FOUND: f"install the NVIDIA driver, {_SIMULATOR_HINT}",
    pynvml.NVML_ERROR_GPU_IS_LOST: "the GPU has fallen off the bus and needs an administrator",
    pynvml.NVML_ERROR_RESET_REQUIRED: "an administrator must reset the GPU",
    pynvml.NVML_ERROR_LIB_RM_VERSION_MISMATCH: "the driver was updated since boot; reboot",
}
_COMPUTE_MODES = {
    pynvml.NVML_COMPUTEMODE_DEFAULT: "default",
    pynvml.NVML_COMPUTEMODE_EXCLUSIVE_THREAD: "exclusive-thread",
    pynvml.NVML_COMPUTEMODE_PROHIBITED: "prohibited",
    pynvml.NVML_COMPUTEMODE_EXCLUSIVE_PROCESS: "exclusive-process",
}
_VALUE_MEMBERS = ("dVal", "uiVal", "ulVal", "ullVal", "sllVal", "siVal", "usVal")  # by NVML_VALUE_TYPE_*

_logger = logging.getLogger(__name__)


class NvmlError(GpuError):
    def __init__(self, message: str, code: int = 0) -> None:
        super().__init__(message)
        self.code = code


class NvmlUnavailableError(NvmlError, GpuUnavailableError):
    """NVML is not installed, or has no GPU to drive."""


@cache
def _log_failure_once(function: str, message: str) -> None:
    """A poll would otherwise repeat the entry a thousand times a second."""
    _logger.debug("%s failed: %s", function, message)


def call(function: str, *arguments: object) -> Any:
    """Call pynvml's `function`, which old bindings may lack."""
    if not hasattr(pynvml, function):
        raise NvmlError(
            f"{pynvml.__file__} has no {function}; upgrade nvidia-ml-py", pynvml.NVML_ERROR_FUNCTION_NOT_FOUND
        )
    try:
        return getattr(pynvml, function)(*arguments)
    except pynvml.NVMLError as error:
        _log_failure_once(function, str(error))
        remedy = _REMEDIES.get(error.value)
        is_absent = error.value == pynvml.NVML_ERROR_LIBRARY_NOT_FOUND or (
            error.value == pynvml.NVML_ERROR_DRIVER_NOT_LOADED and not is_gpu_expected()
        )
        error_type = NvmlUnavailableError if is_absent else NvmlError
        raise error_type(f"{function}: {error}" + (f"; {remedy}" if remedy else ""), error.value) from None


def call_optional(function: str, *arguments: object) -> Any:
    """Like `call`, but return None on an error, unless the GPU is lost or needs a reset."""
    try:
        return call(function, *arguments)
    except NvmlError as error:
        if error.code in (pynvml.NVML_ERROR_GPU_IS_LOST, pynvml.NVML_ERROR_RESET_REQUIRED):
            raise
        return None


@contextmanager
def open_session() -> Iterator[None]:
    """Initialise NVML for the block. Keep it short: a session keeps the driver loaded, as persistence mode does."""
    call("nvmlInit")
    try:
        yield
    finally:
        with suppress(NvmlError):
            call("nvmlShutdown")


def get_handle(uuid: str) -> Handle:
    return call("nvmlDeviceGetHandleByUUID", uuid)


@contextmanager
def open_device(uuid: str) -> Iterator[Handle]:
    """Yield a new handle, in a session of its own."""
    with open_session():
        yield get_handle(uuid)


def read_supported_clocks_mhz(handle: Handle) -> dict[int, list[int]]:
    """Return the supported SM clocks, in ascending order, for each memory clock."""
    return {
        memory_mhz: sorted(call_optional("nvmlDeviceGetSupportedGraphicsClocks", handle, memory_mhz) or [])
        for memory_mhz in call_optional("nvmlDeviceGetSupportedMemoryClocks", handle) or []
    }


def read_instant_power_mw(handle: Handle) -> int | None:
    entries = call_optional("nvmlDeviceGetFieldValues", handle, [_POWER_INSTANT])
    if entries is None or entries[0].nvmlReturn != pynvml.NVML_SUCCESS:
        return None
    return int(getattr(entries[0].value, _VALUE_MEMBERS[entries[0].valueType]))


def read_utilisation_pct(handle: Handle) -> int | None:
    return getattr(call_optional("nvmlDeviceGetUtilizationRates", handle), "gpu", None)


def read_compute_mode(handle: Handle) -> str | None:
    return _COMPUTE_MODES.get(call_optional("nvmlDeviceGetComputeMode", handle))


def count_compute_processes(handle: Handle) -> int | None:
    """Return the number of compute processes that are not also graphics clients, such as a desktop's programs.

    They are counted and not identified, because in a container the pids may be the host's.
    """
    processes = call_optional("nvmlDeviceGetComputeRunningProcesses", handle)
    if not processes:
        return None if processes is None else 0
    graphics_pids = {process.pid for process in call_optional("nvmlDeviceGetGraphicsRunningProcesses", handle) or []}
    pids = [process.pid for process in processes if process.pid not in graphics_pids]
    # A process with several contexts counts once. A sandbox may report every process as pid 0 or 1.
    return len({pid for pid in pids if pid > 1}) + sum(pid <= 1 for pid in pids)


class CudaVersions(NamedTuple):
    driver: str
    runtime: str
    cupy: str


class WorkerTarget(NamedTuple):
    """The GPU that a worker process uses."""

    ordinal: int
    bus_id: str
    uuid: str
    max_sm_mhz: int | None
    origin_ns: int  # of the trials' time axis, on time.perf_counter_ns
    timer_tick_ns: int = 0


def read_uuids(bus_ids: Sequence[str]) -> list[str]:
    handles = [call("nvmlDeviceGetHandleByPciBusId", bus_id) for bus_id in bus_ids]
    return [call("nvmlDeviceGetUUID", handle) for handle in handles]


def read_gpu_info(handle: Handle, ordinal: int, versions: CudaVersions | None = None) -> GpuInfo:
    def read(name: str, *arguments: int) -> Any:
        return call_optional(f"nvmlDeviceGet{name}", handle, *arguments)

    supported_mhz = read_supported_clocks_mhz(handle)
    sm_clocks = sorted({mhz for clocks in supported_mhz.values() for mhz in clocks})
    memory, persistence, limit_mw = read("MemoryInfo"), read("PersistenceMode"), read("PowerManagementLimit")
    default_limit_mw, enforced_limit_mw = read("PowerManagementDefaultLimit"), read("EnforcedPowerLimit")
    return GpuInfo(
        name=read("Name") or "unknown GPU",
        index=ordinal,
        fingerprint=compute_fingerprint(read("UUID").encode()),
        driver=call("nvmlSystemGetDriverVersion"),
        module_flavour=_read_module_flavour(),
        vbios=read("VbiosVersion"),
        cuda_driver=versions.driver if versions else None,
        cuda_runtime=versions.runtime if versions else None,
        cupy=versions.cupy if versions else None,
        memory_mib=memory.total >> 20 if memory else None,
        persistence=None if persistence is None else bool(persistence),
        compute_mode=read_compute_mode(handle),
        mig=bool((read("MigMode") or [0])[0]),
        min_sm_mhz=min(sm_clocks, default=None),
        max_sm_mhz=read("MaxClockInfo", SM_CLOCK),
        min_memory_mhz=min(supported_mhz, default=None),
        max_memory_mhz=read("MaxClockInfo", MEMORY_CLOCK),
        clock_step_mhz=int(np.median(np.diff(sm_clocks))) if len(sm_clocks) > 1 else None,
        app_sm_mhz=read("ApplicationsClock", SM_CLOCK),
        app_memory_mhz=read("ApplicationsClock", MEMORY_CLOCK),
        power_limit_w=limit_mw / 1000 if limit_mw else None,
        default_power_limit_w=default_limit_mw / 1000 if default_limit_mw else None,
        display_clients=len(read("GraphicsRunningProcesses") or []),
        enforced_power_limit_w=enforced_limit_mw / 1000 if enforced_limit_mw else None,
        release_hazard=read_release_hazard(handle),
    )


def _read_module_flavour() -> str | None:
    try:
        return "open" if "Open Kernel Module" in Path("/proc/driver/nvidia/version").read_text() else "proprietary"
    except OSError:
        return None


def read_release_hazard(handle: Handle) -> ReleaseHazard | None:
    """Return why deinitialising this GPU is unsafe, or None. Never raises: a failed query gives "unknown"."""
    try:
        if getattr(_query_feature("nvmlSystemGetConfComputeState"), "ccFeature", 0):
            return "confidential-computing"
        numa_node = _query_feature("nvmlDeviceGetNumaNodeId", handle)
    except NvmlError:
        return "unknown"
    return "numa-memory" if numa_node is not None and numa_node >= 0 else None


def _query_feature(getter: str, *arguments: object) -> Any:
    """Return the result of `getter`, or None if this GPU or driver lacks the feature."""
    try:
        return call(getter, *arguments)
    except NvmlError as error:
        if error.code in (*UNAVAILABLE, INVALID_ARGUMENT):
            return None
        raise
