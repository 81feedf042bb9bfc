"""The `gpu_ramp_cell` fixture, and the CellRunner behind it."""

import ctypes.util
import re
from contextlib import closing
from dataclasses import replace
from pathlib import Path

import pytest

from ramp_study.backends.settings.changes import SettingRefusedError
from ramp_study.backends.simulator.session import SimulatedSession
from ramp_study.core.errors import GpuError, InputError
from ramp_study.runner.cell_runner import CellRunner
from ramp_study.runner.options import RunOptions
from tests.simulated_runs import write_profile

PAGE = (Path(__file__).parents[2] / "docs/extending.md").read_text(encoding="utf-8")
EXAMPLE = re.search(r"```python\n(.*?)```", PAGE, re.DOTALL)[1]
FIXTURES = ("-p", "ramp_study.fixtures", "-p", "no:cacheprovider", "-rs")
H100 = RunOptions(simulate="h100")
LOCKED_TEST = """
    def test_locked(gpu_ramp_cell):
        cell = gpu_ramp_cell("3s", "10ms", "no-boost+locked-clocks=1410")
        assert round(cell.get_metric("burst.clock").value) == 1410
"""


@pytest.fixture
def measure():
    with closing(CellRunner()) as runner:

        def measure_cell(gap="3s", duration="500ms", condition="no-boost", workload="spin", repeats=2, options=H100):
            return runner.measure(options, gap, duration, condition, workload, repeats)

        yield measure_cell


@pytest.fixture
def calls(monkeypatch):
    """The session and the first role of each schedule that runs."""
    recorded, run = [], SimulatedSession.run

    def run_and_record(session, schedule, no_boost):
        recorded.append((session, schedule.steps[0].role))
        return run(session, schedule, no_boost)

    monkeypatch.setattr(SimulatedSession, "run", run_and_record)
    return recorded


def test_documented_example_passes_with_one_session_and_one_calibration_a_condition(pytester, calls):
    pytester.makepyfile(EXAMPLE)
    pytester.runpytest(*FIXTURES, "--gpu-simulate=h100", "--junitxml=junit.xml").assert_outcomes(passed=8)
    assert len({session for session, _ in calls}) == 1
    assert [role for _, role in calls].count("load") == 2
    assert (pytester.path / "junit.xml").read_text().count("SIMULATED") == 8
    assert not (pytester.path / "results").exists()


@pytest.mark.skipif(bool(ctypes.util.find_library("nvidia-ml")), reason="this machine has a driver")
def test_fixture_skips_without_a_gpu_and_gives_the_reason(pytester):
    pytester.makepyfile(EXAMPLE)
    result = pytester.runpytest(*FIXTURES)
    result.assert_outcomes(skipped=8)
    result.stdout.fnmatch_lines(["*NVIDIA driver*--gpu-simulate h100*"])


def test_fixture_changes_a_setting_only_with_permission(pytester):
    pytester.makepyfile(LOCKED_TEST)
    result = pytester.runpytest(*FIXTURES, "--gpu-simulate=h100")
    result.assert_outcomes(skipped=1)
    result.stdout.fnmatch_lines(["*not permitted*without --gpu-allow-state-changes*"])
    pytester.runpytest(*FIXTURES, "--gpu-simulate=h100", "--gpu-allow-state-changes").assert_outcomes(passed=1)


def test_measure_returns_the_cells_metrics(measure):
    cell = measure(gap="past-hold", duration=0.5)
    assert (cell.source, cell.condition, cell.gap_s, cell.busy_s) == ("simulated", "no-boost", 2.5, 0.5)
    t90 = cell.get_metric("ramp_up.t90")
    assert (t90.condition, t90.n, 0.15 < t90.value < 0.36) == ("no-boost", 2, True)
    assert measure(gap="past-hold", duration=0.5).get_metric("ramp_up.t90").values != t90.values
    with pytest.raises(InputError, match=r"no metric 'ramp_up.t50'; it has .*ramp_up.t90"):
        cell.get_metric("ramp_up.t50")


def test_measure_restores_settings_after_each_cell(measure, calls):
    options = replace(H100, allow_changes=True)
    for _ in range(2):
        cell = measure(condition="no-boost+locked-clocks=1410", options=options)
        assert cell.get_metric("burst.start_clock").value == pytest.approx(1410, abs=2)
        assert calls[-1][0].launcher.chip.locked_mhz is None
    assert measure(options=options).get_metric("burst.start_clock").value == pytest.approx(345, abs=2)


def test_measure_continues_after_a_refused_condition(measure, calls):
    measure()
    with pytest.raises(SettingRefusedError):
        measure(condition="persistence-off")
    measure()
    assert [role for _, role in calls].count("load") == 1


def test_measure_recalibrates_for_a_gap_longer_than_the_clock_was_observed(measure, tmp_path):
    profile = write_profile(tmp_path / "gpu.toml", governor={"hold_ticks": 40}, context={"boosts": False})
    options = RunOptions(simulate=str(profile))
    assert measure("1s", condition="default", options=options).get_metric("ramp_down.hold").status == "absent"
    hold = measure("12s", condition="default", options=options).get_metric("ramp_down.hold")
    assert hold.value == pytest.approx(8, abs=0.2)


def test_measure_fails_while_another_process_uses_the_gpu(measure, tmp_path):
    profile = write_profile(tmp_path / "gpu.toml")
    profile.write_text(f"intrusions_s = [[0, 1000]]\n{profile.read_text()}")
    with pytest.raises(GpuError, match="another process used the GPU"):
        measure(options=RunOptions(simulate=str(profile)))


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"repeats": 0}, "repeats 0 is outside"),
        ({"gap": "soon"}, "gap: 'soon' is not a duration"),
        ({"condition": "fast"}, "unknown condition"),
        ({"workload": "missing.py:step"}, "cannot read"),
        ({"workload": "gemm", "duration": "100us"}, "one launch of gemm takes over twice"),
    ],
)
def test_measure_rejects_invalid_arguments(measure, arguments, message):
    with pytest.raises(InputError, match=message):
        measure(**arguments)
