"""What each command does with its parsed arguments: it prints, writes its files and returns any exit code.

Each imports only what it uses, so that `--help` is quick and reading a log loads no GPU library.
"""

import sys
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal

from ramp_study.core.errors import InputError, RampStudyError
from ramp_study.core.units import parse_duration_s, parse_duration_within

if TYPE_CHECKING:
    from ramp_study.report.output import ReportKind

_DEFAULT_DEVICE = "0"
_MIN_TIMEOUT_S, _MAX_TIMEOUT_S = 0.1, 86_400


def _print_report(kind: "ReportKind", data: object, as_json: bool = False) -> None:
    from ramp_study.report.output import render_report

    print(render_report(kind, data, "json" if as_json else "text"))


def run_plan(**options: Any) -> int:
    """Measure a run with these fields of RunOptions. Return 1 if a check failed."""
    from ramp_study.api import RunInterrupted, measure_run
    from ramp_study.runner.options import RunOptions

    try:
        outcome = measure_run(RunOptions(**options))
    except RunInterrupted as interrupt:
        raise RampStudyError(str(interrupt)) from interrupt
    _print_report("run", outcome.result)
    outcome.write_report()
    print(f"\nReport: {outcome.report_path}")
    for check in outcome.failed_checks:
        print(f"ramp-study: check failed: {check}", file=sys.stderr)
    outcome.raise_if_refused()
    return 1 if outcome.failed_checks else 0


def _load_report_data(
    kind: Literal["run", "log", "fleet"], path: Path, columns: str | None, interval: str | None
) -> object:
    from ramp_study.results.loader import load_log, load_run_result

    if kind == "fleet":
        from ramp_study.results.comparison.sides import ResultSet
        from ramp_study.results.fleet import summarise_fleet

        return summarise_fleet(ResultSet.load(path))
    return load_log(path, columns, interval) if kind == "log" else load_run_result(path)


def show_results(path: Path, as_json: bool, columns: str | None, interval: str | None) -> None:
    from ramp_study.results.loader import classify_path

    kind = classify_path(path)
    _print_report(kind, _load_report_data(kind, path, columns, interval), as_json)


def write_report(path: Path, output: Path | None, force: bool, columns: str | None, interval: str | None) -> None:
    from os.path import isdir  # unlike Path.is_dir, it never raises

    from ramp_study.report.output import ReportFile
    from ramp_study.results.loader import classify_path

    kind = classify_path(path)
    output = output or (path / "report.html" if isdir(path) else Path(f"{path}.report.html"))  # noqa: PTH112
    report_file = ReportFile(kind, output, [path], force)
    report_file.write(_load_report_data(kind, path, columns, interval))
    print(output)


def compare_paths(
    paths: tuple[Path, Path],
    conditions: tuple[str | None, str | None],
    margins: Sequence[str],
    *,
    as_json: bool,
    shows_all: bool,
    output: Path | None,
    force: bool,
    columns: str | None,
    interval: str | None,
) -> int:
    """Compare a base with a new side, and return the gate's exit code."""
    from ramp_study.report.comparison import build_document
    from ramp_study.report.document import render_document
    from ramp_study.report.output import ReportFile, to_json
    from ramp_study.results.comparison.aggregation import Margins
    from ramp_study.results.comparison.gate import compare_sides, load_sides

    parsed_margins = Margins(margins)
    report_file = ReportFile("comparison", output, paths, force) if output else None
    detailed = compare_sides(*load_sides(*paths, *conditions, columns, interval), parsed_margins)
    text = to_json(detailed.result) if as_json else render_document(build_document(detailed, "text", shows_all), "text")
    print(text, flush=True)
    if report_file:
        report_file.write(detailed)
        print(f"Report: {output}", file=sys.stderr)
    return detailed.result.exit_code


def export_results(
    path: Path, output: Path, force: bool, is_metrics: bool, columns: str | None, interval: str | None
) -> None:
    from ramp_study.report.export import get_encoders
    from ramp_study.results.loader import read_results
    from ramp_study.storage.outputs import OutputFile, OutputKind, select_format

    kind: OutputKind = "metrics export" if is_metrics else "trace export"
    encode = select_format(output, get_encoders(kind))
    output_file = OutputFile(output, kind, [path], force)
    loaded = read_results(path, columns, interval, keep_traces=not is_metrics)
    loaded.log_errors()
    output_file.write(encode(loaded.results))
    print(output)


def predict_clock(path: Path, busy: str, gap: str, condition: str, duration: str | None, as_json: bool) -> None:
    from ramp_study.results.prediction import predict

    _print_report("prediction", predict(path, busy, gap, condition, duration), as_json)


def record_gpu(
    command: Sequence[str], device: str | None, output_directory: Path | None, label: str | None, duration: str | None
) -> int:
    """Record a GPU, and return the exit code of `command`."""
    from ramp_study.runner.recorder import record_and_summarise

    def summarise(path: Path) -> str:
        from ramp_study.report.output import render_report
        from ramp_study.results.loader import load_log

        return f"{render_report('log', load_log(path))}\n\nRecording: {path}"

    return record_and_summarise(command, device or _DEFAULT_DEVICE, output_directory, label, duration, summarise)


def explain_function(
    target: str,
    gaps: Sequence[str],
    *,
    between: str | None,
    condition: str,
    repeats: int | None,
    timeout: str,
    device: str | None,
    as_json: bool,
) -> None:
    from rich.console import Console

    from ramp_study.core.conditions import parse_condition
    from ramp_study.profiling.explain import DEFAULT_GAPS_S, DEFAULT_REPEATS, validate_gaps_s
    from ramp_study.profiling.explain_process import ExplainOptions, explain_in_new_processes

    if (requested := parse_condition(condition)).has_settings:
        raise InputError(f"explain changes no setting, so it cannot try {requested.name}; use default or no-boost")
    repeats = DEFAULT_REPEATS if repeats is None else repeats
    job = ExplainOptions(
        target=target,
        gaps_s=validate_gaps_s(gaps or DEFAULT_GAPS_S, repeats),
        between=between,
        repeats=repeats,
        device=device,
        no_boost=requested.no_boost,
        timeout_s=parse_duration_within("timeout", timeout, _MIN_TIMEOUT_S, _MAX_TIMEOUT_S),
    )
    with Console(stderr=True).status("Starting") as status:
        explanation = explain_in_new_processes(job, status.update)
    _print_report("explanation", explanation, as_json)


def keep_gpu_warm(duration: str, command: Sequence[str], device: str | None) -> int:
    """Hold the clock up, and return the exit code of `command`."""
    from ramp_study.profiling.keep_warm_process import run_keep_warm_command

    return run_keep_warm_command(device or _DEFAULT_DEVICE, parse_duration_s(duration), list(command))


def check_machine(device: str | None) -> None:
    from ramp_study.runner.doctor import run_doctor

    run_doctor(device or _DEFAULT_DEVICE)


def restore_settings() -> None:
    from ramp_study.backends.hardware import restore_interrupted_runs

    print("\n".join(restore_interrupted_runs()) or "Nothing to restore.")
