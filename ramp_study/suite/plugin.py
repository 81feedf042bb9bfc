"""The suite's pytest options, and what they select."""

from collections.abc import Iterable
from dataclasses import replace
from pathlib import Path
from typing import cast

import pytest

from ramp_study.core import option_help
from ramp_study.core.errors import ERROR_EXIT_CODE, describe_error
from ramp_study.suite.entry import pytest_addhooks as pytest_addhooks  # for where entry points are disabled

_SUITE_PATH = Path(__file__).parent
_BASELINE = (
    "A run, or a directory of runs, to compare with: each regressed metric fails a test. Its plan is the default."
)
_MARGIN = "The smallest change from the baseline that counts, as for `ramp-study compare --margin`."


def pytest_addoption(parser: pytest.Parser, pluginmanager: pytest.PytestPluginManager) -> None:
    add = parser.getgroup("ramp_study", "GPU clock ramps").addoption
    add("--run-hardware", action="store_true", help="Characterise this machine's GPU, and run no other test.")
    add("--simulate", metavar="PROFILE", help=option_help.SIMULATE)
    add("--allow-state-changes", action="store_true", help=option_help.ALLOW_CHANGES)
    add("--ramp-plan", metavar="PLAN", help=option_help.PLAN)
    add("--ramp-condition", metavar="NAME", action="append", default=[], help=option_help.CONDITION)
    add("--ramp-gap", metavar="T", action="append", default=[], help=option_help.GAP)
    add("--ramp-duration", metavar="T", action="append", default=[], help=option_help.DURATION)
    add("--ramp-workload", metavar="NAME", action="append", default=[], help=option_help.WORKLOAD)
    add("--ramp-device", metavar="DEVICE", help=option_help.DEVICE)
    add("--ramp-seed", metavar="N", type=int, help=option_help.SEED)
    add("--ramp-out", metavar="DIR", type=Path, help=option_help.OUT)
    add("--ramp-label", metavar="TEXT", help=option_help.LABEL)
    add("--ramp-resume", action="store_true", help=option_help.RESUME)
    add("--ramp-baseline", metavar="PATH", type=Path, help=_BASELINE)
    add("--ramp-margin", metavar="[METRIC=]SIZE", action="append", default=[], help=_MARGIN)
    # pytest's early parse takes the value of --ramp-baseline for a test path, and would look for conftest.py there.
    config = pluginmanager.get_plugin("pytestconfig")
    if isinstance(config, pytest.Config) and (early := getattr(config, "known_args_namespace", None)):
        early.file_or_dir = parser.parse_known_args(config.invocation_params.args).file_or_dir


def pytest_ignore_collect(collection_path: Path, config: pytest.Config) -> bool | None:
    return True if collection_path == _SUITE_PATH / "test_baseline.py" and not config.option.ramp_baseline else None


@pytest.hookimpl(tryfirst=True)
def pytest_configure(config: pytest.Config) -> None:
    option = config.option
    if option.ramp_margin and not option.ramp_baseline:
        pytest.exit("--ramp-margin needs --ramp-baseline", returncode=2)
    if not option.run_hardware and option.simulate is None:
        if option.ramp_baseline:
            pytest.exit("--ramp-baseline needs --run-hardware, or --simulate PROFILE", returncode=2)
        return
    if option.run_hardware and option.simulate is not None:
        raise pytest.UsageError("give either --run-hardware or --simulate")
    if getattr(option, "numprocesses", None) or getattr(option, "tx", None) or hasattr(config, "workerinput"):
        raise pytest.UsageError("pytest-xdist workers would disturb each other's trials; run with -n 0")
    try:
        _register_conftest_experiments(config)
        _register_suite_session(config)
    except Exception as error:  # pytest would exit 3, which means inconclusive
        pytest.exit(describe_error(error), returncode=ERROR_EXIT_CODE)
    if config.args_source != pytest.Config.ArgsSource.ARGS:
        config.args[:] = [str(_SUITE_PATH)]


def _register_conftest_experiments(config: pytest.Config) -> None:
    from ramp_study.experiments.registry import attribute_errors, register_experiment

    for implementation in config.hook.pytest_ramp_study_experiments.get_hookimpls():
        origin = f"pytest_ramp_study_experiments in {implementation.plugin_name}"
        with attribute_errors(origin):
            experiments = list(cast(Iterable[object], implementation.function()))
        for experiment in experiments:
            config.add_cleanup(register_experiment(experiment, origin))


def _register_suite_session(config: pytest.Config) -> None:
    from ramp_study.report.output import ReportFile
    from ramp_study.runner.options import RunOptions, make_run_schedule
    from ramp_study.storage.run_directory import RunDirectory
    from ramp_study.suite.session import Baseline, ExitCodePlugin, SuiteSession

    option = config.option
    options = RunOptions(
        plan=option.ramp_plan,
        conditions=tuple(option.ramp_condition),
        gaps=tuple(option.ramp_gap),
        durations=tuple(option.ramp_duration),
        workloads=tuple(option.ramp_workload),
        device=option.ramp_device,
        simulate=option.simulate,
        seed=option.ramp_seed,
        output_directory=option.ramp_out,
        label=option.ramp_label,
        resume=option.ramp_resume,
        allow_changes=option.allow_state_changes,
    )
    baseline = None
    if option.ramp_baseline:
        baseline = Baseline(option.ramp_baseline, option.ramp_margin, is_simulated=not option.run_hardware)
        if not options.plan and not options.resume:
            options = replace(options, plan=baseline.plan)
    suite_session = SuiteSession(make_run_schedule(options), config, baseline)
    if options.resume and options.output_directory:  # these raise now if a report may not be replaced
        ReportFile("run", RunDirectory(options.output_directory).report_path)
        if baseline:
            ReportFile("comparison", options.output_directory / "comparison.html")
    config.pluginmanager.register(suite_session, SuiteSession.NAME)
    config.pluginmanager.register(ExitCodePlugin(suite_session, config))
