import json
import shutil
import subprocess
import sys

import pytest

import ramp_study
from ramp_study.results.loader import read_results
from tests.benchmarks import detection
from tests.results.comparison import profiles
from tests.runner.simulation import read_files, run_cli
from tests.simulated_runs import simulate


def test_compare_passes_an_unchanged_gpu_and_detects_injected_regressions(runs):
    assert {result.exit_code for result in runs.results["none"]} == {0}
    for regression in detection.RAMP_REGRESSIONS:
        assert detection.compute_detection_rate(runs.results[regression], regression) >= 0.9


def test_compare_exits_1_on_a_regression_in_every_format(runs, tmp_path):
    process = run_cli("compare", runs.base, runs.slower, "--json", "-o", tmp_path / "report.html")
    document = json.loads(process.stdout)
    assert (process.returncode, document["verdict"], document["source"]) == (1, "regressed", "simulated")
    t90 = next(item for item in document["metrics"] if (item["name"], item["condition"]) == ("ramp_up.t90", "no-boost"))
    assert 0 < t90["low"] < 0.2 * 0.252 < t90["high"]
    page = (tmp_path / "report.html").read_text()
    assert "SIMULATED" in page
    assert page.count("<svg") >= 3
    assert ramp_study.compare(runs.base, str(runs.slower)).exit_code == 1
    assert ramp_study.compare(runs.base, runs.slower, "50%").exit_code == 0


def test_compare_exits_3_on_a_tight_margin_with_the_trials_needed(runs):
    process = run_cli("compare", runs.base, runs.again, "--margin", "ramp_up.t90=3%", "--json")
    assert process.returncode == 3
    assert any(change["more_needed"] for change in json.loads(process.stdout)["metrics"] if change["gate"] == "open")


def test_compare_finds_a_ramp_that_appears_between_two_conditions(runs):
    process = run_cli(
        "compare", runs.base, runs.base, "--base-condition", "default", "--new-condition", "no-boost", "--json"
    )
    assert process.returncode == 1
    assert "appeared" in {change["event"] for change in json.loads(process.stdout)["metrics"]}


def test_compare_lists_a_slower_nvml_as_a_difference_only(runs, tmp_path):
    profile = profiles.write_profile(tmp_path / "gpu.toml", profiles.SLOW_NVML)
    result = ramp_study.compare(runs.base, simulate(tmp_path / "run", profile, 9, str(runs.plan)))
    assert result.verdict == "equivalent"
    assert [item.name for item in result.differences] == ["NVML refresh"]


def test_compare_excludes_the_new_run_from_a_base_directory_that_holds_it(runs):
    result = ramp_study.compare(runs.pool, runs.base)
    assert (result.base.runs, result.exit_code) == (3, 0)


def test_compare_refuses_bad_input_in_one_line_and_changes_nothing(runs, tmp_path):
    before = read_files(runs.base)
    (tmp_path / "empty").mkdir()
    (tmp_path / "notes.csv").write_text("not a log\n")
    for arguments, cause in (
        ([tmp_path / "missing"], "does not exist"),
        ([tmp_path / "empty"], "holds no run"),
        ([tmp_path / "notes.csv"], "notes.csv"),
        ([runs.base, "--new-condition", "persistence-off"], "did not measure persistence-off"),
        ([runs.base, "-o", tmp_path / "report.pdf"], "end it in"),
        ([runs.base, "-o", runs.base / "manifest.json"], "manifest"),
        ([runs.base, "--margin", "wide"], "not a margin"),
    ):
        process = run_cli("compare", runs.base, *arguments)
        assert (process.returncode, process.stdout, process.stderr.count("\n")) == (2, "", 1)
        assert cause in process.stderr
    assert read_files(runs.base) == before


@pytest.fixture
def shared_directory(runs, tmp_path):
    """Four valid runs at two depths, a link to one of them, one damaged, and one just starting."""
    directory = tmp_path / "shared"
    shutil.copytree(runs.pool, directory / "rack")
    (directory / "rack/4").rename(directory / "4")
    (directory / "alias").symlink_to(directory / "4")
    (directory / "rack/loop").symlink_to(directory)
    shutil.copytree(runs.base, directory / "damaged")
    (directory / "damaged/trials/0002.parquet").write_bytes(b"cut short")
    (directory / "starting/trials").mkdir(parents=True)
    return directory


def test_read_results_returns_valid_runs_and_an_error_for_each_other(shared_directory):
    results, load_errors = read_results(shared_directory)
    assert sorted(result.label for result in results) == ["gpu-1", "gpu-2", "gpu-3", "gpu-4"]
    assert ["damaged" in load_errors[0], "starting" in load_errors[1], len(load_errors)] == [True, True, 2]
    assert next(iter(results[0].iterate_segments())).series


def test_load_results_runs_in_parallel_from_a_threaded_script_without_main_guard(shared_directory, tmp_path):
    for copy in "ab":
        shutil.copytree(shared_directory, tmp_path / "fleet" / copy, ignore=shutil.ignore_patterns("alias", "loop"))
    (tmp_path / "script.py").write_text(
        "import threading\n"
        "from ramp_study import load_results\n"
        "threading.Thread(target=threading.Event().wait, daemon=True).start()\n"
        "print('begun', flush=True)\n"
        "print(len(load_results('fleet')))\n"
    )
    command = [sys.executable, "-W", "error", "script.py"]
    process = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, timeout=120, check=False)
    assert (process.stdout.split(), process.stderr.count("left out")) == (["begun", "8"], 4), process.stderr


def test_fleet_report_names_the_outlier_and_the_unreadable_runs(runs, shared_directory, tmp_path):
    shutil.copytree(runs.slower, shared_directory / "odd")
    assert run_cli("report", shared_directory, "-o", tmp_path / "fleet.html").returncode == 0
    page = (tmp_path / "fleet.html").read_text()
    assert page.count("stands out under") == 1
    for text in ("gpu-5 stands out", "SIMULATED", "2 runs cannot be read", "0002.parquet is damaged"):
        assert text in page
