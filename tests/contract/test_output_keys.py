"""The keys of each JSON output, the CSV columns and the documented attributes: adding one passes."""

import json
import shutil
from functools import reduce
from pathlib import Path
from typing import get_type_hints

import pytest

import ramp_study
from tests.contract.schemas import list_key_paths, list_schema_entries
from tests.contract.snapshot_files import find_removed_entries
from tests.runner.simulation import run_cli

TESTS = Path(__file__).parents[1]
RUN, LOG = TESTS / "store/resumed_format_1", TESTS / "logs/h100_no_boost.csv"
JSON_COMMANDS = {
    "show_run": ("show", RUN),
    "show_log": ("show", LOG),
    "show_recording": ("show", TESTS / "logs/recording_1"),
    "show_fleet": ("show", "fleet"),
    "compare": ("compare", "fleet/580.1", "fleet/590.1"),
    "predict": ("predict", RUN, "--condition", "no-boost", "--busy", "10ms", "--gap", "10ms"),
}


@pytest.fixture(scope="module")
def working_directory(tmp_path_factory):
    """Holds `fleet`: one run under two drivers and two VBIOS versions."""
    directory = tmp_path_factory.mktemp("contract")
    for version in ("580.1", "590.1"):
        manifest_path = shutil.copytree(RUN, directory / "fleet" / version) / "manifest.json"
        manifest = json.loads(manifest_path.read_text())
        manifest["card"] |= {"driver": version, "vbios": version}
        manifest_path.write_text(json.dumps(manifest))
    return directory


@pytest.mark.parametrize("name", JSON_COMMANDS)
def test_json_output_has_every_released_key(working_directory, monkeypatch, name):
    monkeypatch.chdir(working_directory)
    result = run_cli(*JSON_COMMANDS[name], "--json")
    assert result.returncode in (0, 3), result.stderr
    assert find_removed_entries(f"json_{name}.txt", list_key_paths(json.loads(result.stdout))) == []


def test_explain_json_has_every_released_key():
    """`explain` needs a GPU, so this reads the type that `--json` encodes."""
    assert find_removed_entries("json_explain.txt", list_schema_entries(ramp_study.Explanation)) == []


def test_trace_events_have_every_released_key_and_counter(tmp_path):
    assert run_cli("export", RUN, "-o", tmp_path / "trace.json").returncode == 0
    document = json.loads((tmp_path / "trace.json").read_text())
    counters = {f"counter {event['name']}" for event in document["traceEvents"] if event["ph"] == "C"}
    assert find_removed_entries("json_trace_events.txt", list_key_paths(document) | counters) == []


@pytest.mark.parametrize(("name", "arguments"), [("run", (RUN,)), ("log", (LOG,)), ("metrics", (LOG, "--metrics"))])
def test_csv_export_has_every_released_column(tmp_path, name, arguments):
    assert run_cli("export", *arguments, "-o", tmp_path / "out.csv").returncode == 0
    header = (tmp_path / "out.csv").read_text(encoding="utf-8").partition("\n")[0]
    assert find_removed_entries(f"csv_{name}.txt", set(header.split(","))) == []


@pytest.mark.parametrize("timing", ["burst", "sustained"])
@pytest.mark.parametrize("attribute", ["time_s", "low_s", "high_s", "sm_mhz"])
def test_measurement_has_the_documented_attributes(timing, attribute):
    attribute_type = reduce(
        lambda owner, name: get_type_hints(owner)[name], (timing, attribute), ramp_study.Measurement
    )
    assert attribute_type is float


def test_comparison_and_prediction_have_the_documented_attributes():
    comparison = ramp_study.compare(LOG, LOG)
    assert (comparison.verdict, comparison.exit_code) in (("equivalent", 0), ("inconclusive", 3))
    assert comparison.regressions == []
    prediction = ramp_study.predict(RUN, busy="10ms", gap="10ms", condition="no-boost")
    assert (prediction.mean_mhz, prediction.slowdown) == pytest.approx((1980, 1))
