"""Resolve `--device` to a GPU, for every command, so that CUDA and NVML agree on it."""

import os
import re
from collections.abc import Sequence
from contextlib import ExitStack, suppress
from typing import NamedTuple

from ramp_study.backends.cuda import nvml
from ramp_study.backends.cuda.driver import VISIBLE_DEVICES_VARIABLE, is_gpu_expected
from ramp_study.backends.cuda.worker import CudaWorker
from ramp_study.backends.worker_process import WorkerProcess
from ramp_study.core.errors import GpuError, GpuUnavailableError, InputError, RampStudyError

_BUS_ID = re.compile(r"(?:([0-9a-f]{1,8}):)?([0-9a-f]{1,2}):([0-9a-f]{1,2})\.([0-7])")
_INDEXED_MIG_ID = re.compile(r"mig-(gpu-[0-9a-f-]+)/[0-9]+/[0-9]+")  # MIG-<GPU UUID>/<GPU instance>/<compute instance>


class SelectedGpu(NamedTuple):
    """A physical GPU. MIG instances share its clocks, so NVML is always given `uuid`."""

    ordinal: int  # among the visible GPUs
    bus_id: str
    uuid: str
    mig_id: str | None = None  # the instance that CUDA must use

    @property
    def worker_variables(self) -> dict[str, str]:
        """The environment in which `worker_ordinal` names this GPU. Only the variable can select a MIG instance."""
        return {VISIBLE_DEVICES_VARIABLE: self.mig_id} if self.mig_id else {}

    @property
    def worker_ordinal(self) -> int:
        return 0 if self.mig_id else self.ordinal

    @property
    def isolating_variables(self) -> dict[str, str]:
        """The environment in which this GPU or MIG instance is the only one, with ordinal 0."""
        return {VISIBLE_DEVICES_VARIABLE: self.mig_id or self.uuid}

    def make_worker_target(self, max_sm_mhz: int | None, origin_ns: int) -> nvml.WorkerTarget:
        return nvml.WorkerTarget(self.worker_ordinal, self.bus_id, self.uuid, max_sm_mhz, origin_ns)


class StartedWorker(NamedTuple):
    worker: WorkerProcess[CudaWorker]  # has no CUDA context yet
    gpu: SelectedGpu
    versions: nvml.CudaVersions


def select_gpu(
    selector: str | None, cuda_bus_ids: Sequence[str] | None = None, *, for_changes: bool = False
) -> SelectedGpu:
    """Return the GPU that `selector` names: a CUDA index (None is 0), a UUID or its prefix, a MIG id or a bus id.

    The caller holds an NVML session. `cuda_bus_ids` lists the GPUs that CUDA shows. Without it, that list is derived
    from NVML and CUDA_VISIBLE_DEVICES, and an id may also name a GPU that the variable hides.
    With `for_changes`, `selector` may be None only if a single GPU is visible.
    """
    text = "0" if selector is None else selector.strip()
    if cuda_bus_ids is not None:
        gpus = _describe_cuda_gpus(cuda_bus_ids)
    else:
        gpus = _list_visible_gpus() if text.isdecimal() else _list_nvml_gpus()
    listing = ", ".join(f"{gpu.ordinal} ({gpu.bus_id})" for gpu in gpus) or "none"
    if for_changes and selector is None and len({gpu.uuid for gpu in gpus}) > 1:
        raise InputError(
            f"--allow-state-changes needs --device (pytest: --ramp-device) when several GPUs are visible: {listing}; "
            f"give a bus id or UUID, because sudo drops {VISIBLE_DEVICES_VARIABLE} and so changes the indices"
        )
    matches = _find_matches(text, gpus)
    if cuda_bus_ids is not None:
        matches = [gpu for gpu in matches if not _is_hidden_mig_instance(gpu, gpus)]
    if len(matches) != 1:
        raise InputError(
            f"device {text!r} names {'several' if matches else 'none'} of the visible GPUs: {listing}; "
            f"give an index, UUID, MIG id or bus id, and check {VISIBLE_DEVICES_VARIABLE}"
        )
    return matches[0]


def start_worker_on_gpu(selector: str | None, for_changes: bool = False) -> StartedWorker:
    """Start a worker process, and resolve `selector` among the GPUs that CUDA shows in it."""
    with nvml.open_session(), ExitStack() as cleanup:
        worker = cleanup.enter_context(WorkerProcess(CudaWorker))
        environment = worker.call(CudaWorker.query_environment)
        gpu = select_gpu(selector, environment.bus_ids, for_changes=for_changes)
        if gpu.worker_variables:
            worker = WorkerProcess(CudaWorker, gpu.worker_variables)  # and `cleanup` stops the first one
        else:
            cleanup.pop_all()
    return StartedWorker(worker, gpu, environment.versions)


def _find_matches(selector: str, gpus: Sequence[SelectedGpu]) -> list[SelectedGpu]:
    key = selector.lower()
    if key.isdecimal():
        return [gpu for gpu in gpus if gpu.ordinal == int(key)]
    # CUDA may list a GPU once for each of its MIG instances.
    gpus = list({gpu.uuid: gpu for gpu in reversed(gpus)}.values())
    if address := _parse_bus_id(key):
        return [gpu for gpu in gpus if _parse_bus_id(gpu.bus_id) == address]
    if indexed_id := _INDEXED_MIG_ID.fullmatch(key):
        return [gpu._replace(mig_id=selector) for gpu in _find_matches(indexed_id[1], gpus)]
    if key.startswith("mig-"):
        instances = (gpu._replace(mig_id=mig_id) for gpu in gpus for mig_id in _list_mig_uuids(gpu.uuid))
        return [gpu for gpu in instances if str(gpu.mig_id).lower().startswith(key)]
    return [gpu for gpu in gpus if key and gpu.uuid.lower().startswith("gpu-" + key.removeprefix("gpu-"))]


def _parse_bus_id(text: str) -> tuple[int, ...] | None:
    match = _BUS_ID.fullmatch(text.lower())
    return tuple(int(part or "0", 16) for part in match.groups()) if match else None


def _is_hidden_mig_instance(gpu: SelectedGpu, gpus: Sequence[SelectedGpu]) -> bool:
    """Return whether CUDA_VISIBLE_DEVICES lists MIG instances, and the instance of `gpu` is not among them."""
    mig_entries = [entry for entry in _read_visible_entries() or () if entry.lower().startswith("mig-")]
    return bool(gpu.mig_id and mig_entries) and not any(gpu in _find_matches(entry, gpus) for entry in mig_entries)


def _read_visible_entries() -> list[str] | None:
    value = os.environ.get(VISIBLE_DEVICES_VARIABLE)
    return None if value is None else [entry.strip() for entry in value.split(",")]


def _describe_cuda_gpus(bus_ids: Sequence[str]) -> list[SelectedGpu]:
    return [
        SelectedGpu(ordinal, *ids) for ordinal, ids in enumerate(zip(bus_ids, nvml.read_uuids(bus_ids), strict=True))
    ]


def _list_visible_gpus() -> list[SelectedGpu]:
    """Return the GPUs that a CUDA program started from this process would see, in its order."""
    gpus, entries = _list_nvml_gpus(), _read_visible_entries()
    has_indices = entries is None or any(entry.isdecimal() for entry in entries)
    if has_indices and os.environ.get("CUDA_DEVICE_ORDER") != "PCI_BUS_ID" and _has_mixed_models(gpus):
        return _query_cuda_gpus()
    if entries is None:
        return gpus
    visible_gpus: list[SelectedGpu] = []
    for entry in entries:
        if len(matches := _find_matches(entry, gpus)) != 1:
            break  # as CUDA does
        visible_gpus.append(matches[0]._replace(ordinal=len(visible_gpus)))
    return visible_gpus


def _has_mixed_models(gpus: Sequence[SelectedGpu]) -> bool:
    """Return whether CUDA's default order, fastest first, can differ from NVML's order by bus id."""
    return len({nvml.call_optional("nvmlDeviceGetName", nvml.get_handle(gpu.uuid)) for gpu in gpus}) > 1


def _query_cuda_gpus() -> list[SelectedGpu]:
    try:
        with WorkerProcess(CudaWorker) as worker:
            return _describe_cuda_gpus(worker.call(CudaWorker.query_environment).bus_ids)
    except RampStudyError as error:
        raise GpuError(
            f"this machine has several GPU models, so only CUDA can resolve a device index ({error}); "
            "give --device a UUID or bus id, or set CUDA_DEVICE_ORDER=PCI_BUS_ID"
        ) from None


def _list_nvml_gpus() -> list[SelectedGpu]:
    gpus: list[SelectedGpu] = []
    for index in range(nvml.call("nvmlDeviceGetCount")):
        # A container may count GPUs that it cannot open.
        if handle := nvml.call_optional("nvmlDeviceGetHandleByIndex", index):
            bus_id = getattr(nvml.call_optional("nvmlDeviceGetPciInfo", handle), "busId", "no bus id")
            bus_id = bus_id.decode() if isinstance(bus_id, bytes) else str(bus_id)
            gpus.append(SelectedGpu(len(gpus), bus_id, nvml.call("nvmlDeviceGetUUID", handle)))
    if not gpus:
        raise (GpuError if is_gpu_expected() else GpuUnavailableError)("NVML shows no GPU; check with nvidia-smi")
    return gpus


def _list_mig_uuids(uuid: str) -> list[str]:
    mig_uuids, handle = [], nvml.get_handle(uuid)
    for index in range(nvml.call_optional("nvmlDeviceGetMaxMigDeviceCount", handle) or 0):
        with suppress(nvml.NvmlError):  # an index without an instance
            instance = nvml.call("nvmlDeviceGetMigDeviceHandleByIndex", handle, index)
            mig_uuids.append(nvml.call("nvmlDeviceGetUUID", instance))
    return mig_uuids
