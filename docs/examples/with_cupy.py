"""ramp-study explain docs/examples/with_cupy.py:request"""

import time

import cupy

import ramp_study

signal = cupy.linspace(0, 1, 20_000_000, dtype=cupy.float32)
chirp = cupy.ElementwiseKernel("float32 x", "float32 y", "y = x; for (int k = 0; k < 200; ++k) y = sinf(y + x);")


def request():
    chirp(signal)


if __name__ == "__main__":
    print(ramp_study.measure(request))
    with ramp_study.keep_warm("1min") as warm:
        time.sleep(3)
        begin_s = time.perf_counter()
        with warm.request():
            request()
            cupy.cuda.Device().synchronize()
        print(f"After 3 s, kept warm: {1000 * (time.perf_counter() - begin_s):.2f} ms")
