"""CUDA contexts through the driver API, which sees those of any framework and creates none by a query."""

import ctypes
import os
import sys
from functools import cache
from pathlib import Path
from typing import Any

from ramp_study.core.errors import GpuError, GpuUnavailableError, InputError

VISIBLE_DEVICES_VARIABLE = "CUDA_VISIBLE_DEVICES"
_NOT_INITIALISED, _STUB_LIBRARY, _NO_DEVICE = 3, 34, 100  # CUresult
_PCI_DIRECTORY = Path("/sys/bus/pci/devices")
_NVIDIA_VENDOR_ID, _DISPLAY_CLASS_PREFIX = "0x10de", "0x03"


def is_gpu_expected() -> bool:
    """Return whether the PCI bus has an NVIDIA GPU that CUDA_VISIBLE_DEVICES does not hide.

    If so, a driver that reports no device is broken rather than absent.
    """
    return os.environ.get(VISIBLE_DEVICES_VARIABLE) not in ("", "-1") and any(
        (device / "vendor").read_text().startswith(_NVIDIA_VENDOR_ID)
        and (device / "class").read_text().startswith(_DISPLAY_CLASS_PREFIX)
        for device in _PCI_DIRECTORY.glob("*")
    )


def get_error_type(code: int) -> type[GpuError]:
    """Return the exception type for an error code of the CUDA driver or runtime, which number these alike."""
    is_absent = code == _STUB_LIBRARY or (code == _NO_DEVICE and not is_gpu_expected())
    return GpuUnavailableError if is_absent else GpuError


@cache
def _load_library() -> ctypes.CDLL:
    try:
        return ctypes.CDLL("nvcuda.dll" if sys.platform == "win32" else "libcuda.so.1")
    except OSError:
        raise GpuUnavailableError("there is no CUDA driver on this machine; this needs an NVIDIA GPU") from None


def call(function: str, *arguments: object) -> None:
    if code := getattr(_load_library(), function)(*arguments):
        name = ctypes.c_char_p(b"unknown")
        _load_library().cuGetErrorName(code, ctypes.byref(name))
        raise get_error_type(code)(f"{function} failed with {(name.value or b'error').decode()} ({code})")


def _query(function: str, value_type: Any, *arguments: object) -> int:
    value = value_type()
    call(function, ctypes.byref(value), *arguments)
    return int(value.value or 0)


def is_initialised() -> bool:
    return bool(_load_library().cuCtxGetCurrent(ctypes.byref(ctypes.c_void_p())) != _NOT_INITIALISED)


def get_current_context() -> int:
    """Return the context of this thread, or 0."""
    return _query("cuCtxGetCurrent", ctypes.c_void_p)


def make_current(context: int) -> None:
    call("cuCtxSetCurrent", ctypes.c_void_p(context))


def synchronize() -> None:
    call("cuCtxSynchronize")


def list_devices_in_use() -> list[int]:
    if not is_initialised():
        return []
    ordinals = {_query("cuCtxGetDevice", ctypes.c_int)} if get_current_context() else set()
    for ordinal in range(_query("cuDeviceGetCount", ctypes.c_int)):
        flags, is_active = ctypes.c_uint(), ctypes.c_int()
        call("cuDevicePrimaryCtxGetState", ordinal, ctypes.byref(flags), ctypes.byref(is_active))
        if is_active.value:
            ordinals.add(ordinal)
    return sorted(ordinals)


def attach_context(ordinal: int | None) -> tuple[int, int]:
    """Return the ordinal and the current context. If that is not on this device, switch to the primary one."""
    if ordinal is None:
        if len(in_use := list_devices_in_use()) > 1:
            raise InputError(f"this process uses CUDA devices {in_use}; select one with the device argument")
        ordinal = in_use[0] if in_use else 0
    call("cuInit", 0)
    if not 0 <= ordinal < (count := _query("cuDeviceGetCount", ctypes.c_int)):
        raise InputError(f"there is no CUDA device {ordinal}; CUDA shows {count}")
    context = get_current_context()
    if not context or _query("cuCtxGetDevice", ctypes.c_int) != ordinal:
        make_current(context := _query("cuDevicePrimaryCtxRetain", ctypes.c_void_p, ordinal))
    return ordinal, context
