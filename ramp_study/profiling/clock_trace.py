"""Traces the SM clock during the caller's own work."""

import time

import numpy as np

from ramp_study.analysis.trace import Floats, are_distinct_levels
from ramp_study.backends.executor import launch_probe
from ramp_study.backends.protocols import CycleSample, InProcessGpu, NvmlSampler
from ramp_study.core.errors import InputError
from ramp_study.core.trial import MISSING, NvmlSamples
from ramp_study.core.units import NS_PER_S


class ClockTrace:
    """The value of the `gpu_clock_trace` fixture. Recording ends with `stop`, or when a result is first read.

    Attributes:
        is_simulated: Whether the clock is that of a simulated GPU.
    """

    def __init__(self, gpu: InProcessGpu, sampler: NvmlSampler) -> None:
        self._gpu, self._sampler = gpu, sampler
        self._first_sample: CycleSample | None = None
        self._samples: NvmlSamples | None = None
        self.is_simulated = gpu.is_simulated

    def start(self) -> None:
        self._sampler.start()
        self._first_mhz, self._first_sample = launch_probe(self._gpu).mhz, self._gpu.sample_cycles()
        self._begin_wall_s = time.perf_counter()

    def stop(self) -> NvmlSamples:
        """Wait for the GPU, end the recording if it is still running, and return NVML's samples."""
        if self._first_sample is None:
            raise InputError("the clock trace begins with the test; read it in the test or after it")
        if self._samples is None:
            self._gpu.add_user_time(time.perf_counter() - self._begin_wall_s)
            self._gpu.synchronize()
            self._mean_mhz = self._gpu.sample_cycles().compute_mhz_since(self._first_sample)
            self._last_mhz = launch_probe(self._gpu).mhz
            self._samples = self._sampler.stop()
        return self._samples

    @property
    def t_s(self) -> Floats:
        """The time of each NVML reading since the start. Readings without a change are omitted."""
        samples = self.stop()
        t_s: Floats = (samples.t_ns - samples.t_ns[0])[samples.fields["sm_mhz"] != MISSING] / NS_PER_S
        return t_s

    @property
    def sm_mhz(self) -> Floats:
        """NVML's SM clock at each of `t_s`."""
        mhz = self.stop().fields["sm_mhz"]
        return np.array(mhz[mhz != MISSING], dtype=float)

    def figures(self) -> dict[str, float]:
        """Return `sm_mean_mhz`, `sm_min_mhz` and `sm_max_mhz`.

        The mean is that of the true clock. The extremes cover it, NVML's readings, and the true clock at both ends.
        """
        # NVML's first value may date from before the start.
        updated_mhz = self.sm_mhz[1:][np.diff(self.sm_mhz) != 0]
        clocks_mhz = [self._first_mhz, self._mean_mhz, self._last_mhz, *updated_mhz]
        metrics = {"sm_mean_mhz": self._mean_mhz, "sm_min_mhz": min(clocks_mhz), "sm_max_mhz": max(clocks_mhz)}
        return {name: round(float(mhz), 1) for name, mhz in metrics.items()}

    @property
    def has_moved(self) -> bool:
        metrics = self.figures()
        return are_distinct_levels(metrics["sm_min_mhz"], metrics["sm_max_mhz"])
