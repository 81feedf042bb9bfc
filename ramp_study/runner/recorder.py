"""`record`: polls one GPU through NVML, beside any program."""

import math
import shutil
import sys
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from datetime import UTC, datetime
from pathlib import Path

from rich.console import Console

from ramp_study import __version__
from ramp_study.backends.hardware import GpuMonitor, open_monitor
from ramp_study.backends.user_command import UserCommand
from ramp_study.core.gpu_info import THROTTLE_REASONS
from ramp_study.core.text import print_to_stderr
from ramp_study.core.trial import MISSING, NVML_FIELDS, NvmlSamples
from ramp_study.core.units import NS_PER_S, parse_duration_s
from ramp_study.runner import runner as environment
from ramp_study.storage.directory import make_default_path
from ramp_study.storage.recording_directory import RecordingDirectory, RecordingManifest

View = Callable[[Mapping[str, int]], None]
_SAVE_TITLE, _SET_TITLE, _RESTORE_TITLE = "\x1b[22;0t", "\x1b]2;{}\a", "\x1b[23;0t"
_SET_LINE = "\r{}\x1b[K"

POLL_S = 0.02  # a fifth of NVML's shortest update period, which is enough to measure that period
_CHUNK_S = 5.0  # the most data that a kill can lose
_VIEW_INTERVAL_S = 0.25


def format_live_line(values: Mapping[str, int]) -> str:
    parts = [
        template.format(values[name] / scale)
        for name, template, scale in (
            ("sm_mhz", "{:.0f} MHz", 1),
            ("utilisation_pct", "{:.0f}% busy", 1),
            ("power_mw", "{:.0f} W", 1000),
        )
        if values[name] != MISSING
    ]
    if values["reasons"] != MISSING:
        causes = [cause for cause, mask in THROTTLE_REASONS.items() if values["reasons"] & mask]
        parts.append(f"throttled by {' and '.join(causes)}" if causes else "not throttled")
    return ", ".join(parts)


@contextmanager
def open_live_view(has_command: bool) -> Iterator[View]:
    """Yield a function that shows the latest values: in the window title with a command, whose output it must avoid."""
    console = Console(stderr=True)
    is_visible = console.file.isatty() and not console.is_dumb_terminal and not console.legacy_windows
    prefix, template, suffix = (
        (_SAVE_TITLE, _SET_TITLE, _RESTORE_TITLE) if has_command else ("", _SET_LINE, _SET_LINE.format(""))
    )

    def write(text: str) -> None:
        if is_visible:
            with suppress(OSError):  # a closed terminal must not end the recording
                print(text, end="", file=console.file, flush=True)

    write(prefix)
    try:
        yield lambda values: write(template.format(format_live_line(values)[: shutil.get_terminal_size().columns - 1]))
    finally:
        write(suffix)


class Recorder:
    """Creates its directory at once, so that an unusable path fails before the user's command starts."""

    def __init__(self, monitor: GpuMonitor, output_directory: Path | None, label: str | None) -> None:
        self._poller = monitor.create_poller(POLL_S)
        gpu_info, started = monitor.read_gpu_info(), datetime.now(UTC)
        self._manifest = RecordingManifest(
            tool_version=__version__,
            started=started.isoformat(timespec="seconds"),
            label=label,
            gpu_info=gpu_info,
            poll_s=POLL_S,
            power_is_instant=self._poller.field_info.is_power_instant,
            system=environment.read_system_info(),
            variables=environment.read_variables(),
            notes=self._poller.field_info.notes,
        )
        self.directory = RecordingDirectory(output_directory or make_default_path(gpu_info.name, started, "-recording"))
        self.directory.create(self._manifest)

    def record(self, duration_s: float, should_stop: Callable[[], bool], view: View) -> None:
        rows: list[tuple[int, ...]] = []
        last_store_s, last_view_s = 0.0, -_VIEW_INTERVAL_S
        try:
            for row in self._poller.iter_rows(time.perf_counter_ns()):
                rows.append(row)
                now_s = row[0] / NS_PER_S
                if now_s >= duration_s or should_stop():
                    break
                if now_s - last_view_s >= _VIEW_INTERVAL_S:
                    view(dict(zip(NVML_FIELDS, row[1:], strict=True)))
                    last_view_s = now_s
                if now_s - last_store_s >= _CHUNK_S:
                    self._store_chunk(rows)
                    last_store_s = now_s
                time.sleep(POLL_S)
        finally:
            self._store_chunk(rows)  # also keeps the samples that precede a lost GPU
        self._manifest.finished = True
        self.directory.save_manifest(self._manifest)

    def _store_chunk(self, rows: list[tuple[int, ...]]) -> None:
        if rows:
            self.directory.add_chunk(self._manifest, NvmlSamples.from_rows(rows))
            rows.clear()


def record_and_summarise(
    arguments: Sequence[str],
    device: str,
    output_directory: Path | None,
    label: str | None,
    duration: str | None,
    summarise: Callable[[Path], str],
) -> int:
    """Return the exit code. Once the command has started, no failure here ends it or changes its exit code."""
    duration_s = math.inf if duration is None else parse_duration_s(duration)
    command = UserCommand(arguments)
    with open_monitor(device) as monitor:
        recorder = Recorder(monitor, output_directory, label)
        path = recorder.directory.path
        with command.run():
            if not arguments:
                print(f"Recording to {path}; Ctrl-C ends it.", file=sys.stderr)
            try:
                with open_live_view(bool(arguments)) as view:
                    recorder.record(duration_s, lambda: command.has_ended, view)
            except Exception as error:
                if not arguments:
                    raise
                print_to_stderr(f"ramp-study: the recording stopped, and the command continues: {error}")
    if not arguments:
        print(summarise(path))
        return 0
    try:
        print_to_stderr("\n" + summarise(path))
    except Exception as error:
        print_to_stderr(f"ramp-study: no summary: {error}")
    return command.exit_code
