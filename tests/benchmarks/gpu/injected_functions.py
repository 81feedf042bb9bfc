"""Functions that are slow for a known reason. Each uses a stream of its own."""

import os

import cupy
import numpy as np

_SOURCE = """
extern "C" __global__ void chain(float* out, int rounds) {
    float x = 0.001f * threadIdx.x;
    for (int i = 0; i < rounds; ++i) x = fmaf(x, x, -1.9f);
    out[threadIdx.x] = x;
}
// Each load waits for the one before it, and skips the L1 cache.
extern "C" __global__ void chase(const unsigned* lines, unsigned count, float* out) {
    unsigned sum = 0;
    for (unsigned line = threadIdx.x; line < count; line += blockDim.x) sum += __ldcg(lines + 32 * (line + sum));
    out[threadIdx.x] = sum;
}
"""
_MODULE = cupy.RawModule(code=_SOURCE)
_chain, _chase = _MODULE.get_function("chain"), _MODULE.get_function("chase")
_stream = cupy.cuda.Stream(non_blocking=True)
_L2_BYTES = cupy.cuda.Device().attributes["L2CacheSize"]
# With a partitioned L2 cache, an SM has fast access to only half of it.
_LINES = _L2_BYTES // 3 // 128
_out, _lines, _large = (cupy.cuda.Memory(size) for size in (1024, 128 * _LINES, 4 * _L2_BYTES))
cupy.cuda.runtime.memset(_lines.ptr, 0, _lines.size)
cupy.cuda.Device().synchronize()
# The pid makes this source miss the compiler's disk cache.
_uncompiled = cupy.RawKernel(f'extern "C" __global__ void fresh(float* out) {{ *out = {os.getpid()}; }}', "fresh")


def run_long_kernel():
    with _stream:
        _chain((1,), (32,), (np.uint64(_out.ptr), np.int32(2_000_000)))


def run_short_kernel():
    with _stream:
        _chain((1,), (32,), (np.uint64(_out.ptr), np.int32(9_000)))


def run_uncompiled_kernel():
    with _stream:
        _uncompiled((1,), (1,), (np.uint64(_out.ptr),))


def run_cached_kernel():
    with _stream:
        _chase((1,), (2,), (np.uint64(_lines.ptr), np.uint32(_LINES), np.uint64(_out.ptr)))


def flush_l2():
    cupy.cuda.runtime.memsetAsync(_large.ptr, 0, _large.size, _stream.ptr)
