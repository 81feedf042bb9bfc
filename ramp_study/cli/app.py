"""The options of each command, and the entry point that turns a failure into exit code 2."""

import logging
import sys
import traceback
from collections.abc import Iterator
from contextlib import contextmanager, redirect_stderr, redirect_stdout
from pathlib import Path
from typing import Annotated, Any

import typer
from typer.core import TyperGroup

from ramp_study import __version__, commands
from ramp_study.core import option_help
from ramp_study.core.errors import ERROR_EXIT_CODE, RampStudyError, describe_error
from ramp_study.core.streams import GuardedStream

_ANY_SOURCE = "A run, a recording, a clock log, or a directory of runs."
_VERBOSE_HELP = "Log each step, and print the traceback of a failure."
_MARGIN_HELP = (
    "The smallest change that counts [depends on the metric]: 15%, ramp_up.t90=30ms, 'clock.*=45MHz'. "
    "Repeat for several."
)

AnyPath = Annotated[Path, typer.Argument(metavar="PATH", help=_ANY_SOURCE)]
AsJson = Annotated[bool, typer.Option("--json", help="Print JSON.")]
Force = Annotated[bool, typer.Option("--force", help="Replace FILE even if it is not an earlier output of this kind.")]
Device = Annotated[str | None, typer.Option(metavar="INDEX|UUID|BUS_ID", help=option_help.DEVICE)]
Label = Annotated[str | None, typer.Option(help=option_help.LABEL)]
OutputDirectory = Annotated[Path | None, typer.Option("--out", metavar="DIR", help=option_help.OUT)]
SideCondition = Annotated[str | None, typer.Option(metavar="NAME", help="Compare only this condition of that side.")]
Columns = Annotated[
    str | None, typer.Option(metavar="A,B,...", help="A log's fields, as for --query-gpu; or FIELD=NAME,...")
]
Interval = Annotated[str | None, typer.Option(metavar="T", help="For a log with no timestamps: the time between rows.")]

_package_logger = logging.getLogger("ramp_study")


def _set_verbose(is_verbose: bool) -> None:
    if is_verbose:
        _package_logger.setLevel(logging.DEBUG)


class _CommandGroup(TyperGroup):
    def __init__(self, **arguments: Any) -> None:
        """Share --verbose with each command, so that it works before or after the command's name."""
        super().__init__(**arguments)
        for command in self.commands.values():
            command.params += [option for option in self.params if option.name == "verbose"]

    def invoke(self, ctx: Any) -> Any:
        try:
            return super().invoke(ctx)
        except (BrokenPipeError, EOFError, typer.Abort) as error:  # typer would exit 1, which is a verdict
            raise RampStudyError(describe_error(error)) from error


app = typer.Typer(
    cls=_CommandGroup, add_completion=False, no_args_is_help=True, rich_markup_mode=None, pretty_exceptions_enable=False
)


def _print_version(is_requested: bool) -> None:
    if is_requested:
        print(__version__)
        raise typer.Exit


@app.callback()
def _parse_group_options(
    version: Annotated[bool, typer.Option("--version", callback=_print_version, help="Print the version.")] = False,
    verbose: Annotated[
        bool, typer.Option("--verbose", callback=_set_verbose, expose_value=False, help=_VERBOSE_HELP)
    ] = False,
) -> None:
    """Characterise how NVIDIA GPU clocks ramp."""


@app.command()
def run(
    plan: Annotated[str | None, typer.Option(metavar="quick|standard|FILE", help=option_help.PLAN)] = None,
    condition: Annotated[list[str] | None, typer.Option(metavar="NAME", help=option_help.CONDITION)] = None,
    gap: Annotated[list[str] | None, typer.Option(metavar="T", help=option_help.GAP)] = None,
    duration: Annotated[list[str] | None, typer.Option(metavar="T", help=option_help.DURATION)] = None,
    workload: Annotated[list[str] | None, typer.Option(metavar="NAME", help=option_help.WORKLOAD)] = None,
    device: Device = None,
    simulate: Annotated[str | None, typer.Option(metavar="PROFILE", help=option_help.SIMULATE)] = None,
    seed: Annotated[int | None, typer.Option(help=option_help.SEED)] = None,
    output_directory: OutputDirectory = None,
    label: Label = None,
    resume: Annotated[bool, typer.Option("--resume", help=option_help.RESUME)] = False,
    allow_changes: Annotated[bool, typer.Option("--allow-state-changes", help=option_help.ALLOW_CHANGES)] = False,
) -> None:
    """Measure a GPU, store the run and write its report."""
    exit_code = commands.run_plan(
        plan=plan,
        conditions=tuple(condition or ()),
        gaps=tuple(gap or ()),
        durations=tuple(duration or ()),
        workloads=tuple(workload or ()),
        device=device,
        simulate=simulate,
        seed=seed,
        output_directory=output_directory,
        label=label,
        resume=resume,
        allow_changes=allow_changes,
    )
    raise typer.Exit(exit_code)


@app.command()
def show(path: AnyPath, as_json: AsJson = False, columns: Columns = None, interval: Interval = None) -> None:
    """Print the results of a run, a log or a directory of runs."""
    commands.show_results(path, as_json, columns, interval)


@app.command()
def report(
    path: AnyPath,
    output: Annotated[
        Path | None,
        typer.Option(
            "-o", "--output", metavar="FILE", help="Ends in .html, .md or .json [DIR/report.html, or LOG.report.html]."
        ),
    ] = None,
    force: Force = False,
    columns: Columns = None,
    interval: Interval = None,
) -> None:
    """Write a report, as HTML or Markdown."""
    commands.write_report(path, output, force, columns, interval)


@app.command()
def record(
    command: Annotated[
        list[str] | None, typer.Argument(metavar="[-- COMMAND]", help="Run this, and record until it ends.")
    ] = None,
    device: Device = None,
    output_directory: OutputDirectory = None,
    label: Label = None,
    duration: Annotated[
        str | None, typer.Option("--for", metavar="T", help="Stop recording after T; a command runs on.")
    ] = None,
) -> None:
    """Record a GPU through NVML, alone or beside any program."""
    raise typer.Exit(commands.record_gpu(command or (), device, output_directory, label, duration))


@app.command()
def compare(
    base: Annotated[Path, typer.Argument(metavar="BASE", help=_ANY_SOURCE)],
    new: Annotated[Path, typer.Argument(metavar="NEW", help="The same.")],
    as_json: AsJson = False,
    output: Annotated[
        Path | None, typer.Option("-o", "--output", metavar="FILE", help="Also write a report: .html, .md or .json.")
    ] = None,
    force: Force = False,
    margin: Annotated[list[str] | None, typer.Option(metavar="[METRIC=]SIZE", help=_MARGIN_HELP)] = None,
    base_condition: SideCondition = None,
    new_condition: SideCondition = None,
    shows_all: Annotated[bool, typer.Option("--all", help="List every metric.")] = False,
    columns: Columns = None,
    interval: Interval = None,
) -> None:
    """Test whether the ramps changed. Exits 1 on a regression, 3 if inconclusive."""
    exit_code = commands.compare_paths(
        (base, new),
        (base_condition, new_condition),
        margin or (),
        as_json=as_json,
        shows_all=shows_all,
        output=output,
        force=force,
        columns=columns,
        interval=interval,
    )
    raise typer.Exit(exit_code)


@app.command()
def export(
    path: AnyPath,
    output: Annotated[
        Path, typer.Option("-o", "--output", metavar="FILE", help="Ends in .csv, .parquet, or .json for Perfetto.")
    ],
    force: Force = False,
    metrics: Annotated[bool, typer.Option("--metrics", help="Write the metrics instead of the traces.")] = False,
    columns: Columns = None,
    interval: Interval = None,
) -> None:
    """Write the traces or metrics as CSV, Parquet or trace events."""
    commands.export_results(path, output, force, metrics, columns, interval)


@app.command()
def explain(
    target: Annotated[str, typer.Argument(metavar="MODULE:FUNCTION", help="Or FILE.py:FUNCTION; takes no arguments.")],
    gap: Annotated[
        list[str] | None, typer.Option(metavar="T", help="An idle gap to try; repeat for several [200ms, 3s].")
    ] = None,
    between: Annotated[str | None, typer.Option(metavar="MODULE:FUNCTION", help="Other work for each gap.")] = None,
    condition: Annotated[str, typer.Option(metavar="default|no-boost", help="For the workers.")] = "default",
    repeats: Annotated[int | None, typer.Option(help="Trials of each kind [5].")] = None,
    timeout: Annotated[str, typer.Option(metavar="T", help="For the import, and for each trial.")] = "2min",
    device: Annotated[
        str | None, typer.Option(metavar="INDEX|UUID|BUS_ID", help="Where the function uses several GPUs.")
    ] = None,
    as_json: AsJson = False,
) -> None:
    """Find why a function is slow after idle, and what fixes it."""
    commands.explain_function(
        target,
        gap or (),
        between=between,
        condition=condition,
        repeats=repeats,
        timeout=timeout,
        device=device,
        as_json=as_json,
    )


@app.command()
def keep_warm(
    duration: Annotated[str, typer.Option("--for", metavar="T", help="How long after the GPU was last used.")],
    command: Annotated[list[str] | None, typer.Argument(metavar="[-- COMMAND]", help="Run this meanwhile.")] = None,
    device: Device = None,
) -> None:
    """Hold the clock up for a program in any language."""
    raise typer.Exit(commands.keep_gpu_warm(duration, command or (), device))


@app.command()
def predict(
    path: Annotated[Path, typer.Argument(metavar="RUN", help="A run's directory.")],
    busy: Annotated[str, typer.Option(metavar="T", help="Each burst's duration, such as 10ms.")],
    gap: Annotated[str, typer.Option(metavar="T", help="The idle gap after each burst.")],
    condition: Annotated[str, typer.Option(metavar="NAME", help="One of the run's conditions.")] = "default",
    duration: Annotated[
        str | None, typer.Option("--for", metavar="T", help="Only the traffic's first T [the steady state].")
    ] = None,
    as_json: AsJson = False,
) -> None:
    """Predict the clock of periodic light load on the measured GPU."""
    commands.predict_clock(path, busy, gap, condition, duration, as_json)


@app.command()
def doctor(device: Device = None) -> None:
    """Check what works on this machine. Changes nothing."""
    commands.check_machine(device)


@app.command()
def restore() -> None:
    """Undo the settings of an interrupted run."""
    commands.restore_settings()


@contextmanager
def _log_to(stream: GuardedStream) -> Iterator[None]:
    """Send the package's log records to `stream`, and undo --verbose afterwards."""
    handler, level = logging.StreamHandler(stream), _package_logger.level
    handler.setFormatter(logging.Formatter("ramp-study: %(message)s"))
    _package_logger.addHandler(handler)
    try:
        yield
    finally:
        _package_logger.removeHandler(handler)
        _package_logger.setLevel(level)


def main() -> None:
    stdout, stderr = GuardedStream(sys.stdout), GuardedStream(sys.stderr)
    # A console that cannot show µ or × must not cost the user a run's summary.
    stdout.reconfigure(errors="replace")
    exit_code, message = None, None
    with _log_to(stderr):
        try:
            with redirect_stdout(stdout), redirect_stderr(stderr):
                app(prog_name="ramp-study")
        except SystemExit as exit_request:
            exit_code = exit_request.code
        except Exception as error:
            message = describe_error(error)
            if _package_logger.level == logging.DEBUG:
                stderr.write("".join(traceback.format_exception(error)))
    stdout_message = stdout.flush_and_describe_error()
    if message := message or stdout_message:
        stderr.write(f"ramp-study: {message}\n")
    stderr.flush()
    sys.exit(ERROR_EXIT_CODE if message else exit_code)
