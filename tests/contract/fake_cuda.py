"""A fake cupy and a fake CUDA driver, which print each call that they receive.

The output holds no name that the product chooses: a kernel is shown by its position in the CUDA source.
"""

import ctypes
import re
import sys
from collections import Counter
from types import SimpleNamespace

import numpy as np

from tests.stub.driver import BUS_ID

PRIMARY_CONTEXT = 0xC0DE
_SPIN, _FMA, _COPY, _SINGLE_SAMPLE, _HOLD, _TIMER_TICKS, _FILL_RANDOM = range(7)
_KERNEL = re.compile(r"__global__.*?void (\w+)\((.*?)\)", re.DOTALL)
_CYCLES_PER_NS, _FLOPS_PER_NS, _TIMER_TICK_NS = 2, 400_000, 32
_INVALID_DEVICE, _NOT_INITIALIZED = 101, 3
_host_buffers, _object_counts = [], Counter()
_state = SimpleNamespace(timer_ns=1_000_000, is_initialized=False, context=0)


def log_call(name, *arguments, **keywords):
    parts = [*map(_format_value, arguments), *(f"{key}={_format_value(value)}" for key, value in keywords.items())]
    print(f"{name}({', '.join(parts)})")


def _format_value(value):
    if isinstance(value, np.generic):
        return f"{value.dtype}:{_format_value(value.item())}"
    if isinstance(value, tuple):
        return f"({', '.join(map(_format_value, value))})"
    if isinstance(value, int):
        for index, buffer in enumerate(_host_buffers):
            if 0 <= (offset := value - buffer.ctypes.data) < buffer.nbytes:
                return f"host{index}+{offset}"
    return repr(value)


def _make_function(name, implementation=lambda *_, **__: None):
    def call_logged(*arguments, **keywords):
        log_call(name, *arguments, **keywords)
        return implementation(*arguments, **keywords)

    return call_logged


class _Handle:
    """A stream, an event or a device allocation, named by its type and its order of creation."""

    def __init__(self, kind):
        self._name = f"{kind}{_object_counts[kind]}"
        _object_counts[kind] += 1
        self.ptr = self

    def __repr__(self):
        return self._name

    def __getattr__(self, method):
        return _make_function(f"{self}.{method}")

    def __enter__(self):
        log_call(f"{self}.__enter__")

    def __exit__(self, *_):
        log_call(f"{self}.__exit__")


class _Array(_Handle):
    def __init__(self, shape, dtype):
        super().__init__("array")
        self.shape, self.dtype, self.size = shape, dtype, int(np.prod(shape))

    def __iter__(self):
        for index in range(self.shape[0]):
            yield _ArrayView(f"{self}[{index}]", self.shape[1:])


class _ArrayView(_Handle):
    def __init__(self, name, shape):
        self._name, self.shape = name, shape


def _allocate_host(byte_count, flags):
    _host_buffers.append(np.zeros(byte_count // 8, dtype=np.int64))
    return _host_buffers[-1].ctypes.data


def _write_pairs(address, pairs):
    values = np.array(pairs, dtype=np.int64)
    ctypes.memmove(int(address), values.ctypes.data, values.nbytes)


def _take_samples(count, step_ns):
    times_ns = _state.timer_ns + int(step_ns) * np.arange(1, count + 1)
    _state.timer_ns = int(times_ns[-1])
    return [(t_ns, t_ns * _CYCLES_PER_NS) for t_ns in times_ns]


def _run_kernel(index, arguments):
    if index in (_SPIN, _FMA, _COPY):
        address, _, step_ns, duration_ns, *_ = arguments
        samples = _take_samples(int(duration_ns // step_ns) + 1, step_ns)
        _write_pairs(address, [(len(samples), 5), *samples])
    elif index == _SINGLE_SAMPLE:
        _write_pairs(arguments[0], _take_samples(1, 2000))
    elif index == _TIMER_TICKS:
        _write_pairs(arguments[0], _take_samples(int(arguments[1]), _TIMER_TICK_NS))


def _multiply(left, right, out):
    _state.timer_ns += 2 * left.shape[0] ** 3 // _FLOPS_PER_NS


class _RawModule:
    def __init__(self, code, **keywords):
        log_call("cupy.RawModule", **keywords)
        self._parameter_lists = dict(_KERNEL.findall(code))

    def get_function(self, name):
        index = list(self._parameter_lists).index(name)
        log_call("cupy.RawModule.get_function", index)

        def launch_kernel(grid, block, arguments):
            assert len(arguments) == len(self._parameter_lists[name].split(","))
            _run_kernel(index, arguments)

        return _make_function(f"kernel{index}", launch_kernel)


def _make_namespace(prefix, **implementations):
    return SimpleNamespace(
        **{name: _make_function(f"{prefix}.{name}", function) for name, function in implementations.items()}
    )


def _make_cupy():
    attributes = {"MultiProcessorCount": 132, "L2CacheSize": 50 << 20}
    cupy = _make_namespace("cupy", empty=_Array, dot=_multiply, get_default_memory_pool=lambda: _Handle("pool"))
    cupy.RawModule, cupy.float16, cupy.float32 = _RawModule, "float16", "float32"
    cupy.cuda = _make_namespace(
        "cupy.cuda",
        Device=lambda: SimpleNamespace(attributes=attributes),
        Event=lambda *_, **__: _Handle("event"),
        Stream=lambda **_: _Handle("stream"),
        Memory=lambda size: SimpleNamespace(ptr=1 << 30, size=size),
        get_elapsed_time=lambda begin, end: 0.25,
    )
    procedures = ("setDevice", "free", "deviceSynchronize", "memsetAsync", "eventRecord")
    cupy.cuda.runtime = _make_namespace(
        "cupy.cuda.runtime",
        deviceGetPCIBusId=lambda ordinal: BUS_ID,
        hostAlloc=_allocate_host,
        memGetInfo=lambda: (70 << 30, 80 << 30),
        **dict.fromkeys(procedures, lambda *_: None),
    )
    return cupy


class _Driver:
    """libcuda with one device."""

    def __getattr__(self, name):
        def call_driver(*arguments):
            outputs = [argument._obj for argument in arguments if hasattr(argument, "_obj")]
            inputs = [getattr(argument, "value", argument) for argument in arguments if not hasattr(argument, "_obj")]
            log_call(name, *inputs, outputs=tuple(ctypes.sizeof(output) for output in outputs))
            _state.is_initialized |= name == "cuInit"
            if name == "cuCtxSetCurrent":
                (_state.context,) = inputs
            values = {
                "cuCtxGetCurrent": [_state.context],
                "cuDeviceGetCount": [1],
                "cuDevicePrimaryCtxRetain": [PRIMARY_CONTEXT],
                "cuDevicePrimaryCtxGetState": [0, bool(_state.context)],
                "cuGetErrorName": [b"CUDA_ERROR_INVALID_DEVICE"],
            }
            for output, value in zip(outputs, values.get(name, []), strict=False):
                output.value = value
            if name == "cuDevicePrimaryCtxReset_v2":
                return _INVALID_DEVICE if inputs != [0] else 0
            return 0 if _state.is_initialized else _NOT_INITIALIZED

        return call_driver


def install_fakes():
    """For the rest of this process."""
    sys.modules["cupy"] = _make_cupy()
    load_library = ctypes.CDLL
    ctypes.CDLL = lambda name, **options: _Driver() if name == "libcuda.so.1" else load_library(name, **options)
