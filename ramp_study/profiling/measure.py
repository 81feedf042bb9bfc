"""`measure`: a function's time in a burst and under sustained load."""

import itertools
from typing import NamedTuple

import msgspec
import numpy as np

from ramp_study.analysis.statistics import estimate_mean
from ramp_study.analysis.trace import find_steady_index
from ramp_study.backends.hardware import open_in_process_gpu, time_first_call
from ramp_study.backends.protocols import Function, InProcessGpu
from ramp_study.core.errors import InputError
from ramp_study.core.units import format_duration
from ramp_study.profiling.clock_control import ClockController, get_time_s

_BURST_COUNT, _BURST_S, _RECOVERY_S = 4, 0.012, 0.1
_BLOCK_S, _MIN_STEADY_S, _PART_COUNT, _STEADY_TIMEOUT_S = 0.05, 1.7, 4, 20.0
_MIN_HOLDING_UTILISATION_PCT = 75  # an H100 keeps its clock up from about 40
_MAX_FLUSHED_CALLS = 2000
_STREAM_CHECK_CALLS = 5
_MAX_LAUNCH_OVERHEAD_S = 100e-6
_EVENT_RESOLUTION_S = 0.5e-6  # as CUDA states it; averaging may not reduce it


class Timing(msgspec.Struct, frozen=True, kw_only=True):
    """The time of one call.

    Attributes:
        time_s: The mean.
        low_s: The lower end of its 95% CI.
        high_s: The upper end.
        sm_mhz: The mean true SM clock during the calls.
        calls: The number of timed calls.
    """

    time_s: float
    low_s: float
    high_s: float
    sm_mhz: float
    calls: int

    def __str__(self) -> str:
        relative_half_width = (self.high_s - self.time_s) / self.time_s
        return f"{format_duration(self.time_s)} ± {relative_half_width:.1%} at {self.sm_mhz:.0f} MHz"


class Measurement(msgspec.Struct, frozen=True, kw_only=True):
    """The result of `measure`.

    Attributes:
        burst: The time at the full clock, before the GPU throttles.
        sustained: The time once the clock is steady under this load.
        flush_l2: Whether each call followed a flush of the L2 cache.
        warm_up_s: How long the load ran before the clock was steady; None if it never was.
        elapsed_s: The duration of the whole measurement.
    """

    burst: Timing
    sustained: Timing
    flush_l2: bool
    warm_up_s: float | None
    elapsed_s: float

    def __str__(self) -> str:
        text = f"burst {self.burst}; sustained {self.sustained}; L2 {'flushed' if self.flush_l2 else 'left warm'}"
        return text + ("; the clock was still moving" if self.warm_up_s is None else "")


class _Block(NamedTuple):
    call_count: int
    time_s: float  # of the calls, without flushes
    wall_s: float
    mhz: float


def measure(
    function: Function, *, flush_l2: bool = False, stream: object = None, device: int | None = None
) -> Measurement:
    """Return the time of `function` in a burst and under sustained load, from calls back to back.

    Args:
        function: Takes no arguments, and may use any stream.
        flush_l2: Flush the L2 cache before each call, and time the call with events on `stream`.
        stream: A cupy or PyTorch stream, or a stream handle. None is the default stream. Used only with `flush_l2`.
        device: The CUDA index of the GPU. Needed only if this process uses several.

    Raises:
        InputError: `function` uses no GPU, or with `flush_l2` its work is not on `stream`.
        GpuError: The GPU cannot be used; GpuUnavailableError if there is none.
    """
    time_first_call(function, device)
    handle = getattr(stream, "cuda_stream", None) or getattr(stream, "ptr", None)
    handle = handle or (stream if isinstance(stream, int) else 0)
    return measure_on_gpu(open_in_process_gpu(device), function, handle if flush_l2 else None)


def measure_on_gpu(gpu: InProcessGpu, function: Function, flushed_stream: int | None) -> Measurement:
    """As `measure`. `flushed_stream` is the stream handle, or None to leave the cache warm."""
    clock = ClockController(gpu)
    begin_s, timer = get_time_s(gpu), _BlockTimer(gpu, function, flushed_stream)
    clock.warm_up()
    timer.calibrate()
    bursts = []
    for _ in range(_BURST_COUNT):
        clock.warm_up(_RECOVERY_S)
        bursts.append(timer.run_burst())

    blocks: list[_Block] = []
    steady_blocks, warm_up_s = _run_until_steady(timer, blocks, 0.0)
    if gpu.read_nvml().utilisation_pct < _MIN_HOLDING_UTILISATION_PCT:
        # Under such a load the clock may fall once the hold time of the warm-up has expired.
        steady_blocks, warm_up_s = _run_until_steady(timer, blocks, clock.no_change_timeout_s)
    # Neighbouring blocks are correlated, so the interval comes from a few long parts.
    boundaries = np.linspace(0, len(steady_blocks), _PART_COUNT + 1).round().astype(int)
    error_s = 0.0 if flushed_stream is None else _EVENT_RESOLUTION_S
    return Measurement(
        burst=_estimate_timing([[block] for block in bursts], error_s),
        sustained=_estimate_timing([steady_blocks[i:j] for i, j in itertools.pairwise(boundaries)], error_s),
        flush_l2=flushed_stream is not None,
        warm_up_s=warm_up_s,
        elapsed_s=get_time_s(gpu) - begin_s,
    )


def _run_until_steady(timer: "_BlockTimer", blocks: list[_Block], hold_s: float) -> tuple[list[_Block], float | None]:
    """Append to `blocks`. Return the steady ones and the time before them, or on a timeout the later half and None."""
    while True:
        blocks.append(timer.run_block(_BLOCK_S))
        ends_s = np.cumsum([block.wall_s for block in blocks])
        index = find_steady_index(ends_s, [block.mhz for block in blocks], hold_s)
        warm_up_s = None if index is None else float(ends_s[index] - blocks[index].wall_s)
        steady_blocks = blocks[len(blocks) // 2 if index is None else index :]
        is_long_enough = warm_up_s is not None and ends_s[-1] >= warm_up_s + _MIN_STEADY_S
        if len(steady_blocks) >= _PART_COUNT and (is_long_enough or ends_s[-1] > hold_s + _STEADY_TIMEOUT_S):
            return steady_blocks, warm_up_s


def _estimate_timing(parts: list[list[_Block]], error_s: float) -> Timing:
    """Return the mean over `parts`, with an interval from their variation, widened by `error_s`."""

    def compute_mean_s(blocks: list[_Block]) -> float:
        return sum(block.time_s for block in blocks) / sum(block.call_count for block in blocks)

    blocks = list(itertools.chain(*parts))
    estimate = estimate_mean([compute_mean_s(part) for part in parts])
    time_s, ci_half_width_s = compute_mean_s(blocks), ((estimate.high or 0) - (estimate.low or 0)) / 2 + error_s
    return Timing(
        time_s=time_s,
        low_s=max(time_s - ci_half_width_s, 0),
        high_s=time_s + ci_half_width_s,
        sm_mhz=float(np.average([block.mhz for block in blocks], weights=[block.wall_s for block in blocks])),
        calls=sum(block.call_count for block in blocks),
    )


class _BlockTimer:
    def __init__(self, gpu: InProcessGpu, function: Function, flushed_stream: int | None) -> None:
        self._gpu, self._function, self._stream = gpu, function, flushed_stream
        self._wall_per_call_s = _BURST_S

    def calibrate(self) -> None:
        """Estimate the time of a call. With a flush, raise InputError unless the work is on the timed stream."""
        self.run_block(0)
        self.run_block(_BURST_S / 4)
        if self._stream is None:
            return
        call_count = _STREAM_CHECK_CALLS if self._wall_per_call_s < _BURST_S else 1
        stream_s = np.median(self._gpu.time_flushed_calls_s(self._function, call_count, self._stream))
        empty_s = np.median(self._gpu.time_flushed_calls_s(lambda: None, _STREAM_CHECK_CALLS, self._stream))
        context_s = min(self._run_calls(1, None).time_s for _ in range(call_count))
        if stream_s < empty_s + _EVENT_RESOLUTION_S or context_s > 1.5 * stream_s + _MAX_LAUNCH_OVERHEAD_S:
            raise InputError(
                f"the function takes {format_duration(context_s)}, but only {format_duration(stream_s)} of it is on "
                "the stream that flush_l2 times; pass the function's own stream as stream"
            )

    def run_burst(self) -> _Block:
        # The first call after an idle time is slower and is discarded, unless it would start the throttling.
        if self._wall_per_call_s < _BURST_S:
            self.run_block(0)
        return self.run_block(_BURST_S)

    def run_block(self, duration_s: float) -> _Block:
        """Time calls for about `duration_s`, and at least one."""
        call_count = max(1, round(duration_s / self._wall_per_call_s))
        if self._stream is not None:
            call_count = min(call_count, _MAX_FLUSHED_CALLS)
        block = self._run_calls(call_count, self._stream)
        if duration_s or self._wall_per_call_s == _BURST_S:
            self._wall_per_call_s = block.wall_s / block.call_count
        return block

    def _run_calls(self, call_count: int, stream: int | None) -> _Block:
        first_sample, begin_s = self._gpu.sample_cycles(), get_time_s(self._gpu)
        if stream is None:
            for _ in range(call_count):
                self._function()
            self._gpu.synchronize()
            time_s = wall_s = get_time_s(self._gpu) - begin_s
        else:
            time_s = sum(self._gpu.time_flushed_calls_s(self._function, call_count, stream))
            wall_s = get_time_s(self._gpu) - begin_s
        return _Block(call_count, time_s, wall_s, self._gpu.sample_cycles().compute_mhz_since(first_sample))
