"""`InProcessCudaGpu`'s own logic, on mocks of CUDA and NVML."""

from collections import Counter
from importlib import import_module
from unittest.mock import MagicMock

import pytest

pytest.importorskip("cupy", reason="cupy has no wheel for this platform")
in_process = import_module("ramp_study.backends.cuda.in_process")
_L2_BYTES = 1 << 20


@pytest.fixture
def cuda(monkeypatch):
    for name in ("cupy", "driver", "nvml", "find_reader", "SampleBuffer"):
        monkeypatch.setattr(in_process, name, MagicMock())
    in_process.nvml.read_uuids.return_value = ["GPU-0"]
    monkeypatch.setattr(in_process.CudaLauncher, "__init__", lambda *_: None)
    for name in ("_handle", "_kernels", "measure_timer_tick_ns"):
        monkeypatch.setattr(in_process.InProcessCudaGpu, name, MagicMock(), raising=False)
    in_process.cupy.cuda.Device().attributes = {"L2CacheSize": _L2_BYTES}
    in_process.cupy.cuda.Memory = lambda size: MagicMock(ptr=0, size=size)
    return in_process.cupy.cuda


@pytest.mark.parametrize("kernel_count", [1, 2, 3])
def test_time_flushed_calls_flushes_fully_and_covers_each_launch_index_modulo_4(cuda, kernel_count):
    launches, index_counts, flushed = [], Counter(), []

    def record_memset(address, value, size, stream):
        launches.append("flush")
        flushed.extend(range(address, address + size, _L2_BYTES // 2))

    def launch_kernels():
        assert flushed == list(range(0, 3 * _L2_BYTES, _L2_BYTES // 2))
        flushed.clear()
        index_counts[len(launches) % 4] += 1
        launches.extend(["kernel"] * kernel_count)

    cuda.runtime.memsetAsync = record_memset
    in_process.InProcessCudaGpu(0, 0).time_flushed_calls_s(launch_kernels, 400, 0)
    assert [index_counts[index] for index in range(4)] == pytest.approx([100] * 4, abs=25)


def test_run_in_background_raises_an_error_from_making_the_context_current(cuda):
    in_process.driver.make_current.side_effect = OSError("invalid context")
    with (
        pytest.raises(OSError, match="invalid context"),
        in_process.InProcessCudaGpu(0, 0).run_in_background(lambda: 1.0),
    ):
        pass
