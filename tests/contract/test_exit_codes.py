"""Exit 1 is only ever a verdict: a failure to run exits 2 with one line, and a closed pipe changes nothing."""

import json
import os
import subprocess
import sys
from contextlib import contextmanager
from pathlib import Path

import pytest
import typer

from ramp_study.cli.app import app
from tests.runner.simulation import Simulation, run_cli
from tests.runner.stub_runs import get_error_line

LOG = Path(__file__).parents[1] / "logs/h100_no_boost.csv"
PLAN = '[idle]\nwatch = "3s"\nramps = { spin = 6 }\n'
SUITE = ("--pyargs", "ramp_study.suite", "-p", "no:cacheprovider")
needs_dev_full = pytest.mark.skipif(not Path("/dev/full").exists(), reason="needs /dev/full")


@pytest.fixture(scope="module")
def simulations(tmp_path_factory):
    """A base run, and one whose governor period is four times as long."""
    base, regressed = (Simulation(tmp_path_factory.mktemp("exit"), PLAN) for _ in range(2))
    profile = regressed.profile.read_text()
    regressed.profile.write_text(profile.replace("tick_s = 0.2", "tick_s = 0.8").replace("ticks = 9", "ticks = 2"))
    assert [simulation.measure("--condition", "no-boost").returncode for simulation in (base, regressed)] == [0, 0]
    return base, regressed


@contextmanager
def open_closed_pipe():
    read_descriptor, write_descriptor = os.pipe()
    os.close(read_descriptor)
    with os.fdopen(write_descriptor, "wb") as pipe:
        yield pipe


def open_full_device():
    return Path("/dev/full").open("wb")


def run_module(module, *arguments, **options):
    options = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE} | options
    return subprocess.run([sys.executable, "-m", module, *map(str, arguments)], text=True, check=False, **options)


def list_pytest_arguments(simulation, output_directory):
    options = (f"--ramp-plan={simulation.plan}", f"--ramp-out={output_directory}", "--ramp-condition=no-boost")
    return *SUITE, f"--simulate={simulation.profile}", "--ramp-seed=1", *options


def make_raising_function(error):
    def raise_error(*_, **__):
        raise error

    return raise_error


@pytest.mark.parametrize(
    "error",
    [KeyError("key"), ValueError("two\nlines"), EOFError(), BrokenPipeError(32, "pipe"), typer.Abort()],
    ids=repr,
)
def test_unexpected_exception_exits_2_with_one_line_in_every_command(monkeypatch, error):
    group = typer.main.get_command(app)
    monkeypatch.setattr(typer.main, "get_command", lambda _: group)
    for name, command in group.commands.items():
        command.params, command.callback = [], make_raising_function(error)
        result = run_cli(name)
        assert (result.returncode, result.stderr.count("\n")) == (2, 1), name
        assert result.stderr.startswith(f"ramp-study: unexpected {type(error).__name__} at ramp_study/")


def test_unexpected_exception_during_a_run_names_the_resume_options(tmp_path, monkeypatch):
    monkeypatch.setattr(
        "ramp_study.storage.run_directory.RunDirectory.add_trial", make_raising_function(KeyError("key"))
    )
    message = get_error_line(Simulation(tmp_path).measure())
    assert ("unexpected KeyError" in message, "add --resume" in message) == (True, True)


def test_error_about_a_path_with_a_newline_is_one_line():
    result = run_cli("show", "two\nlines")
    assert (result.returncode, result.stderr.count("\n")) == (2, 1)


@needs_dev_full
@pytest.mark.parametrize("arguments", [("--version",), ("--help",), ("show", LOG, "--json")], ids=lambda row: row[0])
def test_full_stdout_exits_2_with_one_line(arguments):
    with open_full_device() as stdout:
        result = run_module("ramp_study", *arguments, stdout=stdout)
    assert (result.returncode, result.stderr) == (2, "ramp-study: cannot write the output: No space left on device\n")


@pytest.mark.parametrize(
    ("open_stream", "expected_code"), [(open_closed_pipe, 1), pytest.param(open_full_device, 2, marks=needs_dev_full)]
)
def test_compare_writes_its_report_whatever_happens_to_its_streams(simulations, tmp_path, open_stream, expected_code):
    arguments = ("compare", *(simulation.output_directory for simulation in simulations), "-o", tmp_path / "out.json")
    with open_stream() as stream:
        assert run_module("ramp_study", *arguments, stdout=stream, stderr=stream).returncode == expected_code
    assert json.loads((tmp_path / "out.json").read_text())["verdict"] == "regressed"


@pytest.mark.parametrize("buffering", ["", "1"], ids=["buffered", "unbuffered"])
def test_closed_pipes_do_not_abort_a_run(tmp_path, buffering):
    simulation = Simulation(tmp_path)
    arguments = ("run", "--simulate", "h100", "--plan", simulation.plan, "--out", simulation.output_directory)
    with open_closed_pipe() as pipe:
        environment = os.environ | {"PYTHONUNBUFFERED": buffering}
        assert run_module("ramp_study", *arguments, stdout=pipe, stderr=pipe, env=environment).returncode == 0
    assert (simulation.show_json()["partial"], (simulation.output_directory / "report.html").exists()) == (False, True)


@pytest.mark.parametrize(("arguments", "expected_code"), [(("--help",), 0), (("show", "missing"), 2), (("typo",), 2)])
def test_closed_pipes_keep_the_exit_code(arguments, expected_code):
    with open_closed_pipe() as pipe:
        assert run_module("ramp_study", *arguments, stdout=pipe, stderr=pipe).returncode == expected_code


@pytest.mark.skipif(sys.platform == "win32", reason="needs preexec_fn")
def test_closed_stdout_descriptor_is_no_error():
    result = run_module("ramp_study", "--version", stdout=None, preexec_fn=lambda: os.close(1))
    assert (result.returncode, result.stderr) == (0, "")


@pytest.mark.parametrize(
    ("option", "content", "cause"),
    [
        ("--plan", "", "the plan is empty"),
        *((name, "a = " + "[" * 5000, "nested") for name in ("--plan", "--simulate")),
    ],
    ids=["empty plan", "nested plan", "nested profile"],
)
def test_bad_toml_file_exits_2_with_one_line(tmp_path, option, content, cause):
    (tmp_path / "bad.toml").write_text(content)
    result = run_cli("run", "--simulate", "h100", "--out", tmp_path / "run", option, tmp_path / "bad.toml")
    assert (result.returncode, result.stderr.count("\n"), (tmp_path / "run").exists()) == (2, 1, False)
    assert cause in result.stderr


@pytest.mark.parametrize(
    ("open_stream", "expected_code"), [(open_closed_pipe, 0), pytest.param(open_full_device, 2, marks=needs_dev_full)]
)
def test_pytest_finishes_the_run_whatever_happens_to_stdout(tmp_path, open_stream, expected_code):
    simulation = Simulation(tmp_path)
    with open_stream() as stream:
        result = run_module(
            "pytest", *list_pytest_arguments(simulation, simulation.output_directory), stdout=stream, cwd=tmp_path
        )
    assert (result.returncode, result.stderr.count("\n")) == (expected_code, int(expected_code == 2)), result.stderr
    assert (simulation.show_json()["partial"], (simulation.output_directory / "report.html").exists()) == (False, True)


@pytest.mark.parametrize(
    ("target", "error_name"),
    [
        ("ramp_study.runner.options.make_run_schedule", "KeyError"),
        ("ramp_study.storage.run_directory.RunDirectory.add_trial", "AssertionError"),
        ("ramp_study.results.run_analysis.analyse_run", "KeyError"),
    ],
    ids=["start-up", "measurement", "analysis"],
)
def test_pytest_exits_2_on_an_unexpected_exception(pytester, target, error_name):
    pytester.makepyfile(inject=f"from unittest import mock\nmock.patch({target!r}, side_effect={error_name}).start()")
    simulation = Simulation(pytester.path)
    result = pytester.runpytest_subprocess(
        "-p", "inject", *list_pytest_arguments(simulation, simulation.output_directory)
    )
    output = f"{result.stdout}{result.stderr}"
    assert (result.ret, error_name in output) == (2, True)
    assert ("INTERNALERROR" in output, "Traceback" in output) == (False, False)


def test_pytest_exits_1_on_a_failed_check(pytester):
    pytester.makepyfile(
        inject="from ramp_study.experiments import checks\nchecks.find_problems = lambda *_: ['injected']"
    )
    simulation = Simulation(pytester.path)
    result = pytester.runpytest_subprocess(
        "-p", "inject", *list_pytest_arguments(simulation, simulation.output_directory)
    )
    assert result.ret == 1
    result.stdout.fnmatch_lines(["*AssertionError: injected*"])
