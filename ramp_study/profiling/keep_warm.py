"""`keep_warm`: holds the clock up between requests, without privileges."""

import math
import threading
from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import NamedTuple

from ramp_study.backends.hardware import open_in_process_gpu
from ramp_study.backends.protocols import InProcessGpu, NvmlReading
from ramp_study.core.schedule import QUIET_S
from ramp_study.core.units import NS_PER_S, parse_duration_within
from ramp_study.profiling.clock_control import IDLE_OBSERVATION_S, get_time_s

_POLL_S = 0.01
_DROP_RATIO, _FULL_CLOCK_RATIO, _RISE_RATIO = 0.9, 0.98, 1.03
_GAP_FRACTION = 0.75  # of the observed hold time, which NVML's lag and the governor's phase both lengthen
_MIN_PULSE_S, _MAX_PULSE_S, _MIN_GAP_S = 0.05, 1.0, 0.1
_BACKOFF_FACTOR = 1.3
_BUSY_UTILISATION_PCT = 50  # other work above this holds the clock by itself
_MIN_UTILISATION_LAG_S = 0.25
# A device-wide wait in the caller also waits for a launch, so launches are the shortest that reach `_LAUNCH_DUTY`.
_MIN_LAUNCH_S, _MAX_LAUNCH_S, _LAUNCH_DUTY = 0.001, 0.02, 0.92
_OVERHEAD_SMOOTHING = 0.2
_CALIBRATION_TIMEOUT_S = 8.0


@dataclass
class PulseTiming:
    """What is known of a GPU's governor. It counts consecutive idle periods, so one pulse restarts its hold time."""

    full_clocks: NvmlReading | None = None
    pulse_s: float | None = None  # the load that made a dropped clock rise
    gap_s: float | None = None  # between pulses; None until the clock has dropped after one
    is_calibrated: bool = False


@dataclass
class _RampUp:
    """Continuous load that brings a low clock back up."""

    begin_s: float
    initial_reading: NvmlReading
    last_rise_s: float
    peak_mhz: float
    measures_pulse: bool


class KeepWarmController:
    def __init__(self, gpu: InProcessGpu, timeout_s: float, timing: PulseTiming) -> None:
        self._gpu, self._timeout_s, self._timing = gpu, timeout_s, timing
        self.busy_s = self.max_launch_s = 0.0
        self.drop_count = self.open_request_count = 0
        self._last_request_s = self.last_active_s = get_time_s(gpu)
        self._remaining_pulse_s = 0.0
        self._next_pulse_s = -math.inf
        self._gap_begin_s: float | None = None  # None: no pulse is holding the clock
        self._ramp_up: _RampUp | None = None
        self._is_own_load_visible = self._has_seen_full_clock = False
        self._overhead_s, self._last_launch_end_s = 0.0, -math.inf

    def reset_timeout(self) -> None:
        self._last_request_s = get_time_s(self._gpu)

    @property
    def has_expired(self) -> bool:
        return get_time_s(self._gpu) > self._last_request_s + self._timeout_s

    @property
    def is_ramping_up(self) -> bool:
        return self._ramp_up is not None

    def run_step(self) -> float:
        """Poll NVML, and launch once if a pulse is due. Return the seconds to wait before the next step."""
        if self.open_request_count:
            return _POLL_S
        now_s, reading, timing = get_time_s(self._gpu), self._gpu.read_nvml(), self._timing
        has_other_load = self._detect_other_load(now_s, reading)
        if self.has_expired:
            self._ramp_up = self._gap_begin_s = None
            self._remaining_pulse_s, self._has_seen_full_clock = 0.0, False
            return _POLL_S
        if self._ramp_up:
            self._update_ramp_up(self._ramp_up, now_s, reading)
        elif self._remaining_pulse_s <= 0 and not has_other_load:
            if self._is_clock_low(reading):
                self._start_ramp_up(now_s, reading)
            else:
                self._has_seen_full_clock, timing.full_clocks = True, timing.full_clocks or reading
                if timing.pulse_s and timing.gap_s and now_s >= self._next_pulse_s:
                    self._remaining_pulse_s = timing.pulse_s
        if not self._ramp_up and self._remaining_pulse_s <= 0:
            return _POLL_S
        self._launch()
        return 0.0

    def _detect_other_load(self, now_s: float, reading: NvmlReading) -> bool:
        """Count other work as a request. Return whether it holds the clock up or throttles it."""
        # NVML's utilisation includes the pulses for some time after they end.
        self._is_own_load_visible &= reading.utilisation_pct > 0 or now_s < self.last_active_s + _MIN_UTILISATION_LAG_S
        self._is_own_load_visible &= now_s < self.last_active_s + QUIET_S
        if self._is_own_load_visible or not reading.utilisation_pct:
            return False
        self._last_request_s = now_s
        is_busy = reading.utilisation_pct >= _BUSY_UTILISATION_PCT
        if is_busy:
            self._next_pulse_s = max(self._next_pulse_s, now_s + (self._timing.gap_s or 0) / 2)
            self._gap_begin_s = None if self._timing.gap_s is None else now_s
        return is_busy or reading.is_throttled

    def _is_clock_low(self, reading: NvmlReading) -> bool:
        if full := self._timing.full_clocks:
            return reading.sm_mhz < _DROP_RATIO * full.sm_mhz or reading.memory_mhz < _DROP_RATIO * full.memory_mhz
        return reading.sm_mhz < _FULL_CLOCK_RATIO * (self._gpu.gpu_info.max_sm_mhz or math.inf)

    def _start_ramp_up(self, now_s: float, reading: NvmlReading) -> None:
        timing = self._timing
        # Only a load that starts right after a drop starts at a known phase of the governor period.
        measures_pulse = timing.pulse_s is None and self._has_seen_full_clock
        self._ramp_up = _RampUp(now_s, reading, now_s, reading.sm_mhz, measures_pulse)
        if self._gap_begin_s is None:
            return
        self.drop_count += 1
        if timing.gap_s and timing.pulse_s:
            timing.gap_s = max(timing.gap_s / _BACKOFF_FACTOR, _MIN_GAP_S)
            timing.pulse_s = min(timing.pulse_s * _BACKOFF_FACTOR, _MAX_PULSE_S)
        else:
            timing.gap_s = max(_GAP_FRACTION * (now_s - self._gap_begin_s), _MIN_GAP_S)

    def _update_ramp_up(self, ramp_up: _RampUp, now_s: float, reading: NvmlReading) -> None:
        timing, initial = self._timing, ramp_up.initial_reading
        if reading.sm_mhz > _RISE_RATIO * ramp_up.peak_mhz:
            ramp_up.last_rise_s, ramp_up.peak_mhz = now_s, reading.sm_mhz
        has_stalled = now_s > ramp_up.last_rise_s + QUIET_S
        has_risen = (
            reading.sm_mhz > _RISE_RATIO * initial.sm_mhz or reading.memory_mhz > _RISE_RATIO * initial.memory_mhz
        )
        if ramp_up.measures_pulse and (has_risen or has_stalled):
            timing.pulse_s = min(max(now_s - ramp_up.begin_s, _MIN_PULSE_S), _MAX_PULSE_S)
            ramp_up.measures_pulse = False
        full_mhz = timing.full_clocks.sm_mhz if timing.full_clocks else self._gpu.gpu_info.max_sm_mhz or math.inf
        if has_stalled or (reading.sm_mhz >= _FULL_CLOCK_RATIO * full_mhz and not self._is_clock_low(reading)):
            if has_stalled or not timing.full_clocks:
                timing.full_clocks = reading
            self._ramp_up, self._has_seen_full_clock = None, True

    def _launch(self) -> None:
        duration_s = self._overhead_s * _LAUNCH_DUTY / (1 - _LAUNCH_DUTY)
        duration_s = min(max(duration_s, _MIN_LAUNCH_S), _MAX_LAUNCH_S)
        begin_s = get_time_s(self._gpu)
        self._gpu.run_pulse(duration_s)
        end_s = get_time_s(self._gpu)
        if begin_s < self._last_launch_end_s + _POLL_S:  # the previous launch belongs to the same pulse
            overhead_s = max(end_s - self._last_launch_end_s - duration_s, 0)
            self._overhead_s += _OVERHEAD_SMOOTHING * (overhead_s - self._overhead_s)
        busy_s = min(duration_s, end_s - begin_s)
        self._remaining_pulse_s -= busy_s
        self.busy_s += busy_s
        self.max_launch_s = max(self.max_launch_s, duration_s)
        self._last_launch_end_s = self.last_active_s = self._gap_begin_s = end_s
        self._next_pulse_s, self._is_own_load_visible = end_s + (self._timing.gap_s or 0), True


_PULSE_TIMINGS: defaultdict[InProcessGpu, PulseTiming] = defaultdict(PulseTiming)


class KeepWarmStatus(NamedTuple):
    """The cost and effect of `keep_warm` so far.

    Attributes:
        has_expired: Whether the timeout has passed since the last request.
        duty: The fraction of the time for which the pulses ran.
        longest_wait_s: The longest launch, for which work outside `request` may have waited.
        drops: How often the clock fell in spite of the pulses.
    """

    has_expired: bool
    duty: float
    longest_wait_s: float
    drops: int


class KeepWarmHandle:
    """The value of a `keep_warm` block."""

    def __init__(
        self, gpu: InProcessGpu, controller: KeepWarmController, begin_ns: int, raise_pending_error: Callable[[], None]
    ) -> None:
        self._gpu, self._controller, self._lock = gpu, controller, threading.Lock()
        self._begin_ns, self._raise_pending_error = begin_ns, raise_pending_error

    @contextmanager
    def request(self) -> Iterator[None]:
        """Mark a block of GPU work: the pulses stop at once, and the timeout restarts at its end. Thread-safe."""
        self._raise_pending_error()
        self._update_request_count(+1)
        try:
            yield
        finally:
            self._update_request_count(-1)

    def _update_request_count(self, change: int) -> None:
        with self._lock:
            self._controller.open_request_count += change
            self._gpu.set_pulses_cancelled(self._controller.open_request_count > 0)
            self._controller.reset_timeout()

    @property
    def status(self) -> KeepWarmStatus:
        self._raise_pending_error()
        controller, elapsed_s = self._controller, max(self._gpu.get_time_ns() - self._begin_ns, 1) / NS_PER_S
        return KeepWarmStatus(
            has_expired=controller.has_expired,
            duty=controller.busy_s / elapsed_s,
            longest_wait_s=controller.max_launch_s,
            drops=controller.drop_count,
        )


@contextmanager
def keep_warm(seconds: float | str, *, device: int | None = None) -> Iterator[KeepWarmHandle]:
    """Within the block, hold the clock up until `seconds` after the last request.

    The first use in a process takes a few seconds to measure the GPU's hold time. An exception in the background
    thread ends the pulses, and is raised once: by the next `request()` or `status`, or else at the end of the block.

    Args:
        seconds: The timeout, in seconds or as text such as "1min".
        device: The CUDA index of the GPU. Needed only if this process uses several.

    Raises:
        InputError: An argument is invalid.
        GpuError: The GPU cannot be used; GpuUnavailableError if there is none.
    """
    timeout_s = parse_duration_within("seconds", seconds, 0, math.inf)
    with keep_gpu_warm(open_in_process_gpu(device), timeout_s) as handle:
        yield handle


@contextmanager
def keep_gpu_warm(gpu: InProcessGpu, timeout_s: float) -> Iterator[KeepWarmHandle]:
    controller = KeepWarmController(gpu, timeout_s, calibrate_pulse_timing(gpu))
    begin_ns = gpu.get_time_ns()
    while not (wait_s := controller.run_step()):  # the block begins at the full clock
        pass
    gpu.sleep(wait_s)
    controller.reset_timeout()
    with gpu.run_in_background(controller.run_step) as raise_pending_error:
        yield KeepWarmHandle(gpu, controller, begin_ns, raise_pending_error)


def calibrate_pulse_timing(gpu: InProcessGpu) -> PulseTiming:
    """Return the GPU's timing. The first call lets the clock drop once, so that no request meets that drop."""
    timing = _PULSE_TIMINGS[gpu]
    controller, deadline_s = KeepWarmController(gpu, math.inf, timing), get_time_s(gpu) + _CALIBRATION_TIMEOUT_S
    while not timing.is_calibrated:
        gpu.sleep(controller.run_step())
        has_timed_out = get_time_s(gpu) > min(controller.last_active_s + IDLE_OBSERVATION_S, deadline_s)
        timing.is_calibrated = not controller.is_ramping_up and (has_timed_out or bool(timing.gap_s and timing.pulse_s))
    return timing
