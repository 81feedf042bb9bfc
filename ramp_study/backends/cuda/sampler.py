"""Polls NVML fields, in this process or in a worker process."""

import statistics
import threading
import time
from collections.abc import Callable, Collection, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import contextmanager
from typing import NamedTuple

from ramp_study.backends.cuda import nvml
from ramp_study.backends.protocols import LiveSettings, NvmlSampler
from ramp_study.backends.worker_process import WorkerProcess
from ramp_study.core.errors import GpuError
from ramp_study.core.trial import MISSING, NVML_FIELDS, NvmlSamples
from ramp_study.core.units import format_duration, to_ns

POLL_S = 0.001
_PROCESS_POLL_S = 0.25
_MAX_TIME_FRACTION = 0.1  # of the sampler's time, for any one field
_PROBE_READ_COUNT = 5

Reader = Callable[[nvml.Handle], int | None]
Row = tuple[int, ...]  # the time of a poll in nanoseconds, then NVML_FIELDS


def _make_reader(function: str, *arguments: int) -> Reader:
    return lambda handle: nvml.call_optional(function, handle, *arguments)


# For each field, its readers in order of preference.
_READERS: dict[str, tuple[Reader, ...]] = {
    "sm_mhz": (_make_reader("nvmlDeviceGetClockInfo", nvml.SM_CLOCK),),
    "memory_mhz": (_make_reader("nvmlDeviceGetClockInfo", nvml.MEMORY_CLOCK),),
    "power_mw": (nvml.read_instant_power_mw, _make_reader("nvmlDeviceGetPowerUsage")),
    "temperature_c": (
        _make_reader("nvmlDeviceGetTemperatureV", nvml.GPU_TEMPERATURE),
        _make_reader("nvmlDeviceGetTemperature", nvml.GPU_TEMPERATURE),
    ),
    "utilisation_pct": (nvml.read_utilisation_pct,),
    "reasons": (
        _make_reader("nvmlDeviceGetCurrentClocksEventReasons"),
        _make_reader("nvmlDeviceGetCurrentClocksThrottleReasons"),
    ),
    "processes": (nvml.count_compute_processes,),
}


def find_reader(field_name: str, handle: nvml.Handle) -> Reader | None:
    """Return the preferred reader of the field that this driver supports, or None."""
    return next((read for read in _READERS[field_name] if read(handle) is not None), None)


def _time_read_s(read: Reader, handle: nvml.Handle) -> float:
    begin_s = time.perf_counter()
    read(handle)
    return time.perf_counter() - begin_s


class FieldInfo(NamedTuple):
    poll_intervals_s: dict[str, float]  # of each field that NVML reports
    is_power_instant: bool
    notes: list[str]  # on each field that is missing or slow to read


class FieldPoller:
    """Polls the fields that NVML reports for one GPU, each as often as its cost allows."""

    def __init__(self, handle: nvml.Handle, poll_s: float = POLL_S, excluded_fields: Collection[str] = ()) -> None:
        self._handle = handle
        self._readers: dict[str, Reader] = {}
        intervals_s, notes = {}, []
        for name in _READERS:
            if name in excluded_fields:
                continue
            if (read := find_reader(name, handle)) is None:
                notes.append(f"NVML does not report {name} here, so it was dropped.")
                continue
            cost_s = statistics.median(_time_read_s(read, handle) for _ in range(_PROBE_READ_COUNT))
            default_interval_s = _PROCESS_POLL_S if name == "processes" else poll_s
            self._readers[name], intervals_s[name] = read, max(default_interval_s, cost_s / _MAX_TIME_FRACTION)
            if intervals_s[name] > default_interval_s:
                notes.append(
                    f"Reading {name} takes {format_duration(cost_s)} here, so it was read only every "
                    f"{format_duration(intervals_s[name])}."
                )
        if "sm_mhz" not in self._readers:
            raise GpuError("NVML cannot read this GPU's SM clock (as on Jetson and some vGPUs)")
        is_power_instant = self._readers.get("power_mw") is nvml.read_instant_power_mw
        if "power_mw" in self._readers and not is_power_instant:
            notes.append("NVML has no instant power here; its power may be a mean over one second.")
        self.field_info = FieldInfo(intervals_s, is_power_instant, notes)

    def iter_rows(self, origin_ns: int) -> Iterator[Row]:
        """Poll once for each item, with times from `origin_ns`. A field that is not due keeps its last value."""
        values = dict.fromkeys(NVML_FIELDS, MISSING)
        due_ns = dict.fromkeys(self._readers, 0)
        while True:
            now_ns = time.perf_counter_ns() - origin_ns
            for name, read in self._readers.items():
                if now_ns >= due_ns[name]:
                    value = read(self._handle)
                    values[name] = MISSING if value is None else value
                    due_ns[name] = now_ns + to_ns(self.field_info.poll_intervals_s[name] - POLL_S)
                if name in ("sm_mhz", "memory_mhz"):
                    # Taken after the clocks are read, so that no change is dated before it was visible.
                    t_ns = time.perf_counter_ns() - origin_ns
            yield (t_ns, *values.values())


class SamplerWorker:
    """The service of the sampler process."""

    def __init__(self) -> None:
        self._pool = ThreadPoolExecutor(1)
        self._should_stop = threading.Event()
        self._rows_future: Future[list[Row]] | None = None

    def open(self, uuid: str, origin_ns: int) -> FieldInfo:
        nvml.call("nvmlInit")
        self._handle, self._origin_ns = nvml.get_handle(uuid), origin_ns
        self._poller = FieldPoller(self._handle)
        return self._poller.field_info

    def count_processes(self) -> int:
        return nvml.count_compute_processes(self._handle) or 0

    def read_settings(self) -> LiveSettings:
        persistence = nvml.call_optional("nvmlDeviceGetPersistenceMode", self._handle)
        return LiveSettings(
            persistence=None if persistence is None else bool(persistence),
            app_sm_mhz=nvml.call_optional("nvmlDeviceGetApplicationsClock", self._handle, nvml.SM_CLOCK),
            app_memory_mhz=nvml.call_optional("nvmlDeviceGetApplicationsClock", self._handle, nvml.MEMORY_CLOCK),
        )

    def start(self) -> None:
        """Start polling in a thread, and return after the first poll."""
        if self._rows_future:  # a trial failed before `stop`
            self.stop()
        self._should_stop.clear()
        has_started = threading.Event()
        self._rows_future = self._pool.submit(self._poll, has_started)
        self._rows_future.add_done_callback(lambda _: has_started.set())
        has_started.wait()

    def stop(self) -> NvmlSamples:
        rows_future, self._rows_future = self._rows_future, None
        assert rows_future
        self._should_stop.set()
        return NvmlSamples.from_rows(rows_future.result())

    def _poll(self, has_started: threading.Event) -> list[Row]:
        """Return the first poll, the last, each that differs from the previous one, and that previous one."""
        rows: list[Row] = []
        polls = self._poller.iter_rows(self._origin_ns)
        previous: Row = ()
        while True:
            is_last = self._should_stop.is_set()
            row = next(polls)
            if row[1:] != previous[1:] or is_last:
                if previous and previous is not rows[-1]:
                    rows.append(previous)
                rows.append(row)
            if is_last:
                return rows
            previous = row
            has_started.set()
            time.sleep(POLL_S)


class _SamplerProxy:
    def __init__(self, process: WorkerProcess[SamplerWorker]) -> None:
        self._process = process

    def start(self) -> None:
        self._process.call(SamplerWorker.start)

    def stop(self) -> NvmlSamples:
        return self._process.call(SamplerWorker.stop)


@contextmanager
def open_sampler_process(uuid: str) -> Iterator[NvmlSampler]:
    with WorkerProcess(SamplerWorker) as process:
        process.call(SamplerWorker.open, uuid, 0)
        yield _SamplerProxy(process)
