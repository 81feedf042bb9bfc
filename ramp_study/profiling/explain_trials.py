"""The trials of `explain`: timed calls of the user's function after gaps."""

import math
from collections.abc import Callable
from typing import NamedTuple

import msgspec
import numpy as np

from ramp_study.analysis.attribution import Call, CallPair
from ramp_study.backends.executor import SettleDetector
from ramp_study.backends.protocols import Function, InProcessGpu
from ramp_study.core.units import NS_PER_S
from ramp_study.experiments.calibration import WARM_S, make_fall_rule
from ramp_study.profiling.clock_control import ClockController, get_time_s

_MAX_WARM_CALLS, _WARM_CALLS_S = 9, 0.01  # few enough that heavy work has not begun to throttle
_GOLDEN_RATIO_CONJUGATE = (math.sqrt(5) - 1) / 2
_PHASE_SPREAD_S = 0.2
_MIN_POWER_WINDOW_S = 2.0  # NVML's energy counter advances in steps
_MAX_KEPT_CALLS = 500
_DECAY_TIMEOUT_S = 15.0
_FULL_CLOCK_FRACTION = 0.98


class CallSeries(NamedTuple):
    calls: list[Call]
    power_w: float | None = None
    lead_in_s: float = 0.0  # of traffic before the clock settled
    ahead_s: float = 0.0  # the longest warm-up before a request


class _Request(NamedTuple):
    call: Call
    ahead_s: float


class TrialRunner:
    def __init__(self, gpu: InProcessGpu, function: Function, between: Function | None) -> None:
        self._gpu, self.function, self._between = gpu, function, between
        self.clock = ClockController(gpu)
        self._warm_up_count = 0

    @property
    def max_lead_in_s(self) -> float:
        return self.clock.no_change_timeout_s + _DECAY_TIMEOUT_S

    def time_warm_call(self, flush: bool = False) -> Call:
        """Return the median of a few calls back to back, each on a flushed L2 cache if `flush`."""
        call_s = self._time_call(self.function).total_s
        calls = []
        for _ in range(min(max(round(_WARM_CALLS_S / call_s), 1), _MAX_WARM_CALLS)):
            if flush:
                self._gpu.flush_l2()
            calls.append(self._time_call(self.function))
        # NVML may lag behind the warm-up, which has verified the clock.
        return Call(*np.median(calls, axis=0).tolist())._replace(sm_mhz=self.clock.full_mhz)

    def warm_up(self) -> None:
        """Restart the hold time, each time at another phase of the governor period."""
        self._warm_up_count += 1
        self.clock.warm_up(WARM_S + self._warm_up_count * _GOLDEN_RATIO_CONJUGATE % 1 * _PHASE_SPREAD_S)

    def run_single_gap(self, gap_s: float, quiet_s: float | None = None, flush: bool = False) -> CallPair:
        """Return a warm call and a call after one gap.

        With `quiet_s`, the clock is raised that long before the second call, which leaves everything else as cold.
        """
        self.warm_up()
        warm_call = self.time_warm_call(flush)
        end_s = self._start_gap(gap_s)
        if flush:
            self._gpu.flush_l2()
        if quiet_s is not None:
            self._sleep_until(end_s - quiet_s - WARM_S)
            self.clock.warm_up(WARM_S)
            end_s = max(end_s, get_time_s(self._gpu) + min(quiet_s, gap_s))
        self._sleep_until(end_s)
        return CallPair(warm_call, self._time_call(self.function))

    def run_settled_traffic(self, gap_s: float, call_count: int) -> CallSeries:
        """Run periodic calls until the clock has settled, and return at least `call_count` further ones."""
        self.warm_up()
        rule = make_fall_rule(self._gpu.gpu_info, self.clock.no_change_timeout_s)
        detector = SettleDetector(msgspec.structs.replace(rule, timeout_s=self.max_lead_in_s), is_rising=False)
        begin_s = get_time_s(self._gpu)
        while not detector.outcome:
            call = self._run_request(gap_s, self.function).call
            detector.add_reading(get_time_s(self._gpu) - begin_s, call.sm_mhz, call.memory_mhz)
        lead_in_s = get_time_s(self._gpu) - begin_s
        return self.run_traffic(gap_s, call_count, self.function)._replace(lead_in_s=lead_in_s)

    def run_traffic(
        self, gap_s: float, call_count: int, function: Function, lead_in_s: float = 0.0, warm_ahead: bool = False
    ) -> CallSeries:
        """Return at least `call_count` periodic calls. With `warm_ahead`, a warm-up precedes each."""
        end_s = get_time_s(self._gpu) + lead_in_s
        while get_time_s(self._gpu) < end_s:
            self._run_request(gap_s, function, warm_ahead)
        # The power excludes the first gap, whose clock depends on the previous trial.
        requests = [self._run_request(gap_s, function, warm_ahead)]
        read_power_w, end_s = self._start_power_meter(), get_time_s(self._gpu) + _MIN_POWER_WINDOW_S
        while len(requests) < call_count or get_time_s(self._gpu) < end_s:
            requests.append(self._run_request(gap_s, function, warm_ahead))
        calls = [request.call for request in requests[-_MAX_KEPT_CALLS:]]
        return CallSeries(calls, read_power_w(), ahead_s=max(request.ahead_s for request in requests))

    def _run_request(self, gap_s: float, function: Function, warm_ahead: bool = False) -> _Request:
        self._sleep_until(self._start_gap(gap_s))
        begin_s = get_time_s(self._gpu)
        if warm_ahead:
            if self.clock.probe_mhz() < _FULL_CLOCK_FRACTION * self.clock.full_mhz:
                self.clock.warm_up()
            self._time_call(function)
        ahead_s = get_time_s(self._gpu) - begin_s
        return _Request(self._time_call(function), ahead_s)

    def _start_gap(self, gap_s: float) -> float:
        """Run `between`, and return the time at which the gap ends."""
        end_s = get_time_s(self._gpu) + gap_s
        if self._between:
            self._between()
            self._gpu.synchronize()
        return end_s

    def _sleep_until(self, t_s: float) -> None:
        self._gpu.sleep(max(t_s - get_time_s(self._gpu), 0))

    def _time_call(self, function: Function) -> Call:
        gpu = self._gpu
        sm_mhz, memory_mhz = gpu.read_nvml_clocks_mhz()
        begin_ns = gpu.get_time_ns()
        function()
        returned_ns = gpu.get_time_ns()
        gpu.synchronize()
        total_s, launch_s = (gpu.get_time_ns() - begin_ns) / NS_PER_S, (returned_ns - begin_ns) / NS_PER_S
        return Call(total_s, launch_s, sm_mhz, memory_mhz or 0, self.clock.probe_mhz())

    def _start_power_meter(self) -> Callable[[], float | None]:
        """Return a function that gives the mean power since now, or None without an energy counter."""
        begin_j, begin_s = self._gpu.read_energy_j(), get_time_s(self._gpu)

        def read_power_w() -> float | None:
            end_j = self._gpu.read_energy_j()
            return None if begin_j is None or end_j is None else (end_j - begin_j) / (get_time_s(self._gpu) - begin_s)

        return read_power_w
