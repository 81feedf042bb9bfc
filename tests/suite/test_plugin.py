import ctypes.util
import json
from pathlib import Path

import pytest

_ROOT = Path(__file__).parents[2]
_SUITE = ("--pyargs", "ramp_study.suite", "-p", "no:cacheprovider")


def test_suite_skips_without_a_flag_and_names_it(pytester):
    result = pytester.runpytest_subprocess(*_SUITE, "-rs")
    assert set(result.parseoutcomes()) == {"skipped"}
    result.stdout.fnmatch_lines(["*needs --run-hardware*"])


@pytest.mark.skipif(bool(ctypes.util.find_library("nvidia-ml")), reason="this machine has a driver")
def test_run_hardware_fails_with_the_cause_without_a_gpu(pytester):
    result = pytester.runpytest_subprocess(*_SUITE, "--run-hardware")
    assert (result.ret, result.parseoutcomes()["failed"], result.parseoutcomes().get("passed")) == (2, 1, None)
    result.stdout.fnmatch_lines(["*install the NVIDIA driver*"])
    assert not (pytester.path / "results").exists()


def test_k_option_measures_only_the_selected_cases(pytester):
    result = pytester.runpytest_subprocess(
        *_SUITE, "--simulate", "h100", "-k", "no-boost and ramp-spin", "--ramp-out=o"
    )
    result.assert_outcomes(passed=1)
    result.stdout.fnmatch_lines(["SIMULATED*", "Report: o/report.html"])
    cases = json.loads((pytester.path / "o/manifest.json").read_text())["cases"]
    assert cases == ["no-boost/idle-scout", "no-boost/idle-ramp-spin"]


def test_grid_options_give_one_test_for_each_cell(pytester):
    pytester.makepyfile(**{"my-model": "def step(): pass"})
    grid = ("--ramp-gap=5ms", "--ramp-gap=past-hold", "--ramp-duration=20ms", "--ramp-workload", "my-model.py:step")
    selection = ("-v", "-k", "no-boost and burst-my_model.py:step")
    result = pytester.runpytest_subprocess(*_SUITE, "--simulate=h100", *grid, *selection, "--ramp-out=o")
    result.assert_outcomes(passed=2)
    for gap_id in ("gap5ms", "past-hold"):
        result.stdout.fnmatch_lines([f"*test_case?no-boost-idle-burst-my_model.py:step-{gap_id}-busy20ms?*"])


def test_run_hardware_selects_only_the_suite_in_the_checkout(pytester, monkeypatch):
    monkeypatch.chdir(_ROOT)
    result = pytester.runpytest_subprocess("--run-hardware", "--collect-only", "-q", "-p", "no:cacheprovider")
    collected = [line for line in result.outlines if "::" in line]
    assert len(collected) > 10
    assert all(line.startswith("ramp_study/suite/") for line in collected)


def test_entry_point_adds_no_option_or_heavy_import_to_another_project(pytester):
    pytester.makeconftest("""
        def pytest_addoption(parser):
            parser.addoption("--run-hardware", action="store_true")
            parser.addoption("--simulate")
    """)
    pytester.makepyfile("""
        import sys
        def test_theirs(pytestconfig):
            assert pytestconfig.option.simulate == "theirs"
            assert not {"scipy", "pynvml", "cupy", "ramp_study.suite.plugin", "ramp_study.profiling"} & set(sys.modules)
    """)
    arguments = ("--run-hardware", "--simulate", "theirs", "-p", "ramp_study.fixtures")
    pytester.runpytest_subprocess(*arguments).assert_outcomes(passed=1)
