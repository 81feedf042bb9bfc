import json
import shutil
import subprocess
import sys
from pathlib import Path
from xml.etree import ElementTree

import pytest

import ramp_study

CHECKOUT = Path(ramp_study.__file__).parents[1]


@pytest.fixture
def run_gate(runs, tmp_path):
    """Each value is an argument of its own, as users write it, although pytest first takes it for a test path."""

    def run(profile, *options, baseline=runs.base):
        command = [sys.executable, "-m", "pytest", "-p", "no:cacheprovider", "--junitxml", tmp_path / "junit.xml"]
        command += [
            "--simulate",
            profile,
            "--ramp-plan",
            runs.plan,
            "--ramp-seed",
            "20",
            "--ramp-out",
            tmp_path / "run",
        ]
        command += ["--ramp-baseline", baseline, *options]
        return subprocess.run(command, cwd=CHECKOUT, capture_output=True, text=True, check=False)

    return run


def list_test_names(tmp_path, outcome):
    cases = ElementTree.parse(tmp_path / "junit.xml").iter("testcase")
    return {case.get("name") for case in cases if case.find(outcome) is not None}


def test_baseline_option_fails_a_test_for_each_regressed_metric(run_gate, runs, tmp_path):
    process = run_gate(runs.slower_profile)
    assert process.returncode == 1, process.stdout
    regressions = ramp_study.compare(runs.base, tmp_path / "run").regressions
    assert "ramp_up.t90" in {change.name for change in regressions}
    assert list_test_names(tmp_path, "failure") == {
        "test_gate",
        *(f"test_metric[no-boost-{change.name}-spin]" for change in regressions),
    }
    assert (tmp_path / "run/comparison.html").exists()


def test_baseline_option_passes_an_unchanged_gpu_without_skips(run_gate, runs, tmp_path):
    process = run_gate(runs.profile)
    assert process.returncode == 0, process.stdout
    assert not [name for name in list_test_names(tmp_path, "skipped") if name.startswith(("test_metric", "test_gate"))]


def test_baseline_option_exits_3_if_inconclusive(run_gate, runs, tmp_path):
    process = run_gate(runs.profile, "-k", "scout or test_gate")
    assert process.returncode == 3, process.stdout
    assert "test_gate" in list_test_names(tmp_path, "skipped")


def test_baseline_option_refuses_a_bad_baseline_before_measuring(run_gate, runs, tmp_path):
    real = shutil.copytree(runs.base, tmp_path / "real")
    manifest = json.loads((real / "manifest.json").read_text())
    (real / "manifest.json").write_text(json.dumps(manifest | {"source": "hardware"}))
    for baseline, options, cause in (
        (tmp_path / "missing", [], "does not exist"),
        (real, [], "is real and the new side is simulated"),
        (runs.base, ["--ramp-condition", "persistence-on"], "would measure none"),
    ):
        process = run_gate(runs.profile, *options, baseline=baseline)
        assert process.returncode == 2
        assert cause in process.stderr
        assert not (tmp_path / "run").exists()
