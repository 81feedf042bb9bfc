"""A fake cupy and CUDA driver on which the real launcher runs, and whose kernels take real time on their streams.

The SM clock is constant. A launch returns at once and sets the time at which its stream becomes idle.
"""

import ctypes
import os
import sys
import time
from collections import defaultdict
from types import SimpleNamespace

import numpy as np
import pynvml

SM_MHZ = 1980
_BUS_ID = "00000000:3B:00.0"
_PRIMARY_CONTEXT, _ILLEGAL_ADDRESS, _NOT_INITIALIZED = 0xC0DE, 700, 3
_DEFAULT_STREAM, _TIMESTAMP_NS, _MIN_COUNTED_NS, _UTILISATION_WINDOW_NS = 0, 2_000, 5_000, 100_000_000
_idle_ns = defaultdict(int)  # by stream
_host_buffers = []
state = SimpleNamespace(context=0, is_initialized=False, has_fault=False, last_busy_ns=0)


def launch_kernel(duration_ns, stream=_DEFAULT_STREAM):
    """Queue a kernel, and return its start time. No stream waits for another."""
    open_context()
    begin_ns = max(time.perf_counter_ns(), _idle_ns[stream])
    _idle_ns[stream] = begin_ns + int(duration_ns)
    if duration_ns >= _MIN_COUNTED_NS:
        state.last_busy_ns = max(state.last_busy_ns, _idle_ns[stream])
    return begin_ns


def synchronize():
    _wait_until(max(_idle_ns.values(), default=0))


def open_context():
    state.is_initialized, state.context = True, state.context or _PRIMARY_CONTEXT


def _wait_until(t_ns):
    while (remaining_ns := t_ns - time.perf_counter_ns()) > 0:
        if remaining_ns > 300_000:
            time.sleep((remaining_ns - 300_000) / 1e9)


def _write_samples(address, times_ns, header=()):
    values = np.array([*header, *((t_ns, t_ns * SM_MHZ // 1000) for t_ns in map(int, times_ns))], dtype=np.int64)
    ctypes.memmove(int(address), values.ctypes.data, values.nbytes)


class _Stream:
    current = _DEFAULT_STREAM

    def __init__(self, **_):
        self.ptr = id(self)

    def __enter__(self):
        _Stream.current = self.ptr

    def __exit__(self, *_):
        _Stream.current = _DEFAULT_STREAM


class _Event:
    def __init__(self, *_, **__):
        self.ptr, self.t_ns = self, 0

    def record(self, stream=None):
        self.t_ns = max(
            time.perf_counter_ns(), _idle_ns[_Stream.current if stream is None else getattr(stream, "ptr", stream)]
        )

    def synchronize(self):
        _wait_until(self.t_ns)


def _run_spin(address, _capacity, interval_ns, duration_ns):
    interval_count = max(1, min(round(duration_ns / interval_ns), 20))
    times_ns = launch_kernel(duration_ns) + np.arange(interval_count + 1) * int(duration_ns) // interval_count
    _write_samples(address, times_ns, header=[(len(times_ns), 0)])


_KERNELS = {
    "spin": _run_spin,
    "write_timestamp": lambda address: _write_samples(address, [launch_kernel(_TIMESTAMP_NS)]),
    "run_pulse": lambda _, duration_ns: launch_kernel(duration_ns, _Stream.current),
    "sample_timer_ticks": lambda address, count: _write_samples(address, 32 * np.arange(1, count + 1)),
    # The kernel of the suite's profiling tests.
    "wait_cycles": lambda cycles: launch_kernel(1000 * int(cycles) // SM_MHZ, _Stream.current),
}


def _get_kernel(name):
    return lambda grid, block, arguments: _KERNELS[name](*arguments)


def _allocate_host(byte_count, flags):
    _host_buffers.append(np.zeros(byte_count // 8, dtype=np.int64))
    return _host_buffers[-1].ctypes.data


def _make_cupy():
    runtime = SimpleNamespace(
        CUDARuntimeError=RuntimeError,
        getDeviceCount=lambda: 1,
        deviceGetPCIBusId=lambda ordinal: [_BUS_ID][ordinal],
        driverGetVersion=lambda: 13000,
        runtimeGetVersion=lambda: 13000,
        setDevice=lambda ordinal: None,
        free=lambda address: open_context(),
        hostAlloc=_allocate_host,
        deviceSynchronize=synchronize,
        memsetAsync=lambda address, value, size, stream: launch_kernel(50_000, stream),
        eventRecord=lambda event, stream: event.record(stream),
    )
    attributes = {"MultiProcessorCount": 132, "L2CacheSize": 50 << 20}
    cuda = SimpleNamespace(
        runtime=runtime,
        Device=lambda: SimpleNamespace(attributes=attributes, synchronize=synchronize),
        Event=_Event,
        Stream=_Stream,
        Memory=lambda size: SimpleNamespace(ptr=0, size=size),
        get_elapsed_time=lambda begin, end: (end.t_ns - begin.t_ns) / 1e6,
    )
    return SimpleNamespace(
        __version__="fake",
        cuda=cuda,
        RawModule=lambda **_: SimpleNamespace(get_function=_get_kernel),
        RawKernel=lambda code, name: _get_kernel(name),
    )


class _Driver:
    def __getattr__(self, name):
        def call_driver(*arguments):
            state.is_initialized |= name == "cuInit"
            if name == "cuCtxSetCurrent":
                state.context = arguments[0].value
            if name == "cuCtxSynchronize":
                synchronize()
                return _ILLEGAL_ADDRESS if state.has_fault else 0
            values = {
                "cuCtxGetCurrent": [state.context],
                "cuDeviceGetCount": [1],
                "cuDevicePrimaryCtxRetain": [_PRIMARY_CONTEXT],
                "cuDevicePrimaryCtxGetState": [0, bool(state.context)],
                "cuGetErrorName": [b"CUDA_ERROR_ILLEGAL_ADDRESS"],
            }
            outputs = [argument._obj for argument in arguments if hasattr(argument, "_obj")]
            for output, value in zip(outputs, values.get(name, []), strict=False):
                output.value = value
            return 0 if state.is_initialized else _NOT_INITIALIZED

        return call_driver


def _read_utilisation(_handle):
    is_busy = time.perf_counter_ns() < state.last_busy_ns + _UTILISATION_WINDOW_NS
    return SimpleNamespace(gpu=100 if is_busy and "NVML_STUB_FROZEN_UTILISATION" not in os.environ else 0)


def install():
    """For the rest of this process."""
    sys.modules["cupy"] = _make_cupy()
    load_library = ctypes.CDLL
    ctypes.CDLL = lambda name, **options: _Driver() if name == "libcuda.so.1" else load_library(name, **options)
    pynvml.nvmlDeviceGetUtilizationRates = _read_utilisation
