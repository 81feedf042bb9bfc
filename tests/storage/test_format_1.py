"""A real H100's quick run, in format 1. Every release must open it whole, so its files never change."""

from pathlib import Path

import pytest

from ramp_study.experiments.base import ConditionData
from ramp_study.experiments.checks import find_problems
from ramp_study.results.run_analysis import analyse_run
from ramp_study.storage.run_directory import RunDirectory
from tests.simulated_runs import run_command

_RUN = Path(__file__).parents[1] / "store/h100_format_1"


@pytest.fixture(scope="module")
def result():
    return analyse_run(RunDirectory(_RUN).read(), _RUN)


def test_stored_trials_open_and_pass_their_checks(result):
    run = result.load_run()
    assert (run.manifest.source, len(run.trials)) == ("hardware", len(list(_RUN.glob("trials/*"))))
    cases = [key.split("/") for key in run.manifest.finished_cases]
    assert len(cases) == 17
    assert [
        problem for condition, case in cases for problem in find_problems(ConditionData(run, condition), case)
    ] == []


def test_stored_run_has_the_four_ramps_and_no_default_idle_ramp(result):
    assert result.find_metric("ramp_up.t90", "default").status == "absent"
    assert result.find_value("ramp_up.t90", "no-boost") == pytest.approx(0.251, abs=0.002)
    assert result.find_value("ramp_down.hold", "no-boost") == pytest.approx(1.824, abs=0.005)
    assert result.find_value("governor.tick", "no-boost") == pytest.approx(0.2, rel=0.001)
    assert result.find_value("context.hold", "default") == pytest.approx(1.34, abs=0.05)
    assert 0.03 < result.find_value("throttle.t90", "default") < 0.13
    assert 0.05 < result.find_value("recovery.t90", "default") < 0.12


def test_sustained_clock_ignores_a_late_dip(result):
    # Each trial holds 1320 to 1350 MHz, but for a dip from 0.75 to 1.15 s of its 1.2 s.
    assert result.find_metric("throttle.sustained_clock", "default").values == pytest.approx([1330] * 3, abs=20)
    assert result.find_value("throttle.lowest_clock") == pytest.approx(950, abs=1)


def test_report_is_written_for_the_stored_run(tmp_path):
    assert run_command("report", _RUN, "-o", tmp_path / "report.html").returncode == 0
    assert "NVIDIA H100 80GB HBM3" in (tmp_path / "report.html").read_text(encoding="utf-8")
