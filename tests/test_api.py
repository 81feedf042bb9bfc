"""`run_experiments`, the progress display and --verbose."""

import logging
from unittest import mock

import pytest

import ramp_study
from ramp_study.api import ProgressTracker
from ramp_study.core.units import format_duration
from ramp_study.report.document import Table
from ramp_study.report.run import build_document
from ramp_study.storage.run_directory import RunDirectory
from tests.report.test_run import list_blocks, list_rows
from tests.runner.simulation import interrupt_after, run_cli


@pytest.fixture
def options(tmp_path):
    (tmp_path / "plan.toml").write_text('[idle]\nramps = { spin = 2 }\nwatch = "3s"\n')
    return {"plan": tmp_path / "plan.toml", "simulate": "h100", "seed": 1, "output_directory": tmp_path / "run"}


def test_run_experiments_returns_what_load_results_does_and_prints_only_progress(options, capsys):
    (result,) = ramp_study.run_experiments(**options, conditions="no-boost", device=0, label="first")
    (loaded,) = ramp_study.load_results(options["output_directory"])
    assert (result.source, result.label, list(result.conditions)) == ("simulated", "first", ["no-boost"])
    assert (result.metrics, result.path) == (loaded.metrics, loaded.path)
    assert result.get_traces().equals(loaded.get_traces())
    assert (result.path / "report.html").exists()
    output = capsys.readouterr()
    assert (output.out, [line.split()[0] for line in output.err.splitlines()]) == ("", ["[1/2]", "[2/2]"])
    assert output.err.endswith(" left\n")


def test_grid_options_give_the_same_cells_in_command_api_traces_and_report(options, tmp_path):
    grid = {"gaps": [0.2, "past-hold"], "durations": "500ms", "workloads": "copy"}
    (result,) = ramp_study.run_experiments(**options, conditions="no-boost", **grid)
    expected = {("copy", 0.2, 0.5), ("copy", 2.5, 0.5)}
    for table in (result.get_metrics(), result.get_traces()):
        rows = table.select(["workload", "gap_s", "busy_s"]).drop_null().to_pylist()
        assert {tuple(row.values()) for row in rows} == expected
    t90s = [row["Ramp-up t90"] for row in list_rows(list_blocks(build_document(result, "text"), Table)[2])]
    assert t90s == ["none", format_duration(result.get_metric("ramp_up.t90", gap_s=2.5).value)]

    arguments = "--gap 200ms --gap past-hold --duration 0.5s --workload copy --condition no-boost --seed 1"
    process = run_cli(
        "run", "--simulate=h100", "--plan", options["plan"], "--out", tmp_path / "cli", *arguments.split()
    )
    assert (process.returncode, ramp_study.load_results(tmp_path / "cli")[0].metrics) == (0, result.metrics)


def test_run_experiments_refuses_a_function_object_as_workload(options):
    with pytest.raises(ramp_study.InputError, match="MODULE:FUNCTION"):
        ramp_study.run_experiments(**options, workloads=print)


def test_run_experiments_lets_an_interrupt_through_and_resumes(options, capsys):
    with interrupt_after(2), pytest.raises(KeyboardInterrupt, match="2 trials are kept"):
        ramp_study.run_experiments(**options, progress=False)
    (result,) = ramp_study.run_experiments(**options, resume=True, progress=False)
    assert (result.partial, capsys.readouterr().err) == (False, "")


def test_run_experiments_keeps_the_type_of_a_failure(options):
    failure = mock.patch.object(RunDirectory, "add_trial", side_effect=ramp_study.StorageError("disk full"))
    with failure, pytest.raises(ramp_study.StorageError, match=r"disk full.*--resume"):
        ramp_study.run_experiments(**options)


def test_run_experiments_reports_a_failed_check_in_log_and_notes(options, caplog):
    with mock.patch("ramp_study.api.find_problems", return_value=["injected"]):
        (result,) = ramp_study.run_experiments(**options, conditions=["default"])
    assert "injected" in result.notes[0]
    assert [record.levelname for record in caplog.records if "injected" in record.getMessage()] == ["WARNING"] * 2


def test_progress_tracker_counts_resumed_cases_and_repeats_a_long_one():
    with mock.patch("time.monotonic", return_value=0) as get_time:
        tracker = ProgressTracker("abcd", "a")
        lines = [tracker.format_log_line("b", 64), tracker.format_log_line("b", 60)]
        get_time.return_value = 31
        lines += [tracker.format_log_line("b", 33), tracker.format_log_line("c", 1)]
    assert lines == ["[2/4] b: about 1:05 left", None, "[2/4] b: about 0:35 left", "[3/4] c: about 0:05 left"]


@pytest.mark.parametrize("arguments", [("--verbose", "show", "run"), ("show", "run", "--verbose"), ("show", "run")])
def test_verbose_adds_debug_log_and_traceback_with_notes(arguments):
    error = ramp_study.StorageError("injected")
    error.add_note("the worker's traceback")
    with mock.patch.object(RunDirectory, "read", side_effect=error):
        process = run_cli(*arguments)
    assert (process.returncode, process.stderr.splitlines()[-1]) == (2, "ramp-study: injected")
    for text in ("analysing the run", "Traceback (most", "the worker's traceback"):
        assert (text in process.stderr) == ("--verbose" in arguments)
    assert logging.getLogger("ramp_study").level == logging.NOTSET


def test_public_names_resolve():
    assert all(getattr(ramp_study, name).__name__ == name for name in ramp_study.__all__)
