"""A fake `cupy` that only lists the GPUs."""

import os
from pathlib import Path
from types import SimpleNamespace

__version__ = "fake"


class _CudaError(RuntimeError):
    status = 100  # cudaErrorNoDevice


def _read_bus_ids():
    if bus_ids := Path(os.environ["NVML_STUB_DIR"], "cuda_bus_ids").read_text().split():
        return bus_ids
    raise _CudaError("cudaErrorNoDevice: no CUDA-capable device is detected")


cuda = SimpleNamespace(
    runtime=SimpleNamespace(
        CUDARuntimeError=_CudaError,
        getDeviceCount=lambda: len(_read_bus_ids()),
        deviceGetPCIBusId=lambda ordinal: _read_bus_ids()[ordinal],
        driverGetVersion=lambda: 13000,
        runtimeGetVersion=lambda: 12090,
    )
)
