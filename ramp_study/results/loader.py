"""Loads a run, a recording, a log or a directory of them as `GpuResult`s."""

import logging
import os
from collections.abc import Iterable, Iterator
from concurrent.futures import BrokenExecutor
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Literal, NamedTuple

from ramp_study.analysis.edges import RampObservation
from ramp_study.analysis.trace import Trace
from ramp_study.core.errors import InputError, RampStudyError, StorageError, WorkerError, describe_error
from ramp_study.core.text import escape_unprintable
from ramp_study.core.units import parse_duration_s
from ramp_study.experiments.registry import can_analyse_in_workers
from ramp_study.results.result import GpuResult
from ramp_study.results.run_analysis import analyse_run
from ramp_study.results.traces import find_corners
from ramp_study.storage.directory import RECORDING_MANIFEST, RUN_MANIFEST, is_recording
from ramp_study.storage.run_directory import RunDirectory

MAX_LOG_BYTES = 2_000_000_000

_MIN_RUNS_FOR_PROCESSES = 12  # fewer are read before the processes have started
_MAX_PROCESSES = 16
_MIN_INTERVAL_S, _MAX_INTERVAL_S = 1e-4, 86_400

_logger = logging.getLogger(__name__)


class LoadedResults(NamedTuple):
    results: list[GpuResult]
    errors: list[str]  # one for each member of a directory that cannot be read

    def log_errors(self) -> None:
        for error in self.errors:
            _logger.warning("left out: %s", escape_unprintable(error))


def load_results(
    path: str | os.PathLike[str], *, columns: str | None = None, interval: str | None = None
) -> list[GpuResult]:
    """Return one result for each GPU under `path`. This needs no GPU.

    Args:
        path: A run, a recording, a clock log, or a directory with runs and recordings at any depth. A member of a
            directory that cannot be read is skipped, with a warning on the `ramp_study` logger.
        columns: The fields of a log's columns, in place of its header, such as "timestamp,clocks.sm".
        interval: The time between the rows of a log with no timestamps, such as "100ms".

    Raises:
        InputError: If `path` holds nothing to load, or the log is not understood.
        StorageError: If the run is missing or damaged.
    """
    loaded = read_results(Path(path), columns, interval)
    loaded.log_errors()
    return loaded.results


def read_results(
    path: Path, columns: str | None = None, interval: str | None = None, keep_traces: bool = False
) -> LoadedResults:
    """Return the results under `path`, or raise if there are none.

    The runs of a directory drop their traces unless `keep_traces` is set, so that hundreds fit in memory.
    """
    members = list(_walk_members(path, set())) if os.path.isdir(path) else [path]  # noqa: PTH112 (it never raises)
    if not members:
        raise InputError(f"{path} holds no run; give a run's directory, a directory of runs, or a clock log")
    if members == [path]:
        return LoadedResults(_load_source(path, columns, interval), [])
    # A recording's result holds all its samples, which would cost more to transfer than to read.
    recordings = [member for member in members if is_recording(member)]
    runs = [member for member in members if member not in recordings]
    outcomes = [*_load_runs(runs, keep_traces), *map(_load_member, recordings)]
    errors = [outcome for outcome in outcomes if isinstance(outcome, str)]
    if len(errors) == len(members):
        raise StorageError(f"no run under {path} can be read: {errors[0]}")
    return LoadedResults([result for outcome in outcomes if not isinstance(outcome, str) for result in outcome], errors)


def classify_path(path: Path) -> Literal["log", "fleet", "run"]:
    """Return "log" for a file or a recording. A path that cannot be read is a "run", whose loader gives the cause."""
    is_directory = os.path.isdir(path)  # noqa: PTH112 (os.path never raises)
    if is_recording(path) or (os.path.exists(path) and not is_directory):  # noqa: PTH110
        return "log"
    return "fleet" if is_directory and not os.path.lexists(path / RUN_MANIFEST) else "run"


def load_run_result(path: Path) -> GpuResult:
    """Return the result of one run, even if it has no metric yet."""
    _logger.debug("analysing the run %s", path)
    return analyse_run(RunDirectory(path).read(), path)


def load_log(path: Path, columns: str | None = None, interval: str | None = None) -> list[GpuResult]:
    """Return a result for each GPU. `interval` applies only to a log with no valid timestamps."""
    interval_s = parse_duration_s(interval) if interval is not None else None
    if interval_s is not None and not _MIN_INTERVAL_S <= interval_s <= _MAX_INTERVAL_S:
        raise InputError(f"--interval {interval} is outside 100us to 24h; give the time between two rows, such as 1s")
    if os.path.isfile(path) and path.stat().st_size > MAX_LOG_BYTES:  # noqa: PTH113
        raise InputError(f"{path} is past the limit of {MAX_LOG_BYTES / 1e9:g} GB for a log; split it")
    # Imported here, so that a run does not pay for them.
    from ramp_study.results.log_analysis import analyse_log
    from ramp_study.results.log_formats.reader import read_log, read_recording

    _logger.debug("analysing the log %s", path)
    return analyse_log(read_recording(path) if is_recording(path) else read_log(path, columns, interval_s), path)


def _walk_members(directory: Path, visited: set[Path]) -> Iterator[Path]:
    """Yield the runs and recordings under `directory`, each once."""
    if (resolved := directory.resolve()) in visited:
        return
    visited.add(resolved)
    try:
        entries = sorted(entry for entry in directory.iterdir() if not entry.name.startswith("."))
        # A run creates its trials directory before its manifest.
        is_member = any(entry.name in (RUN_MANIFEST, "trials", RECORDING_MANIFEST) for entry in entries)
        children = [entry for entry in entries if entry.is_dir() or (entry.is_symlink() and not entry.exists())]
    except OSError:
        is_member = True  # loading it gives the cause
    if is_member:
        yield directory
        return
    for child in children:
        yield from _walk_members(child, visited)


def _load_source(path: Path, columns: str | None = None, interval: str | None = None) -> list[GpuResult]:
    if classify_path(path) == "log":
        return load_log(path, columns, interval)
    result = load_run_result(path)
    if not result.metrics:
        raise InputError(f"{path} holds no measurement yet; wait for the run, or resume it")
    return [result]


def _load_member(path: Path, keep_traces: bool = True) -> list[GpuResult] | str:
    """Return the results of one member of a directory, or why it cannot be read."""
    try:
        if (path / "trials").exists() and not (path / RUN_MANIFEST).exists():
            return f"{path} has no {RUN_MANIFEST}: its run is starting, or failed to start"
        results = _load_source(path)
    except RampStudyError as error:
        return str(error)
    except Exception as error:  # one run must not cost the fleet its report
        return f"{path} cannot be analysed ({describe_error(error)}); `ramp-study show --verbose` gives the traceback"
    return results if keep_traces else [_drop_traces(result) for result in results]


def _drop_traces(result: GpuResult) -> GpuResult:
    """Return a run's result without its trials, and with only the points of its ramps that a plot shows."""

    def thin(observation: RampObservation) -> RampObservation:
        trace, keep = observation.trace, find_corners(observation.trace.mhz)
        return observation._replace(trace=Trace(trace.since_s[keep], trace.t_s[keep], trace.mhz[keep], trace.refresh_s))

    ramps = [replace(ramp, observations=list(map(thin, ramp.observations))) for ramp in result.ramps]
    return replace(result, ramps=ramps, run_traces=result.run_traces and result.run_traces.drop_trials())


def _load_runs(paths: list[Path], keep_traces: bool) -> Iterable[list[GpuResult] | str]:
    load = partial(_load_member, keep_traces=keep_traces)
    if len(paths) < _MIN_RUNS_FOR_PROCESSES or not can_analyse_in_workers():
        return map(load, paths)
    # Not multiprocessing: its fork can deadlock a caller that has threads, and its spawn runs their script again.
    import loky

    with loky.ProcessPoolExecutor(min(loky.cpu_count(), len(paths), _MAX_PROCESSES)) as executor:
        try:
            return list(executor.map(load, paths))
        except BrokenExecutor:
            raise WorkerError("a process that read the runs was killed; give it more memory, or fewer cores") from None
