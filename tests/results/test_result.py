"""`GpuResult`, on a real H100's stored run."""

import json
import pickle
import shutil
from dataclasses import replace
from datetime import datetime
from pathlib import Path
from unittest import mock

import msgspec
import numpy as np
import pyarrow.compute as pc
import pytest

from ramp_study import InputError, StorageError, load_results
from ramp_study.analysis.edges import RampObservation, estimate_transition, measure_edge
from ramp_study.analysis.trace import Trace
from ramp_study.results.traces import attribute_low_clock_s
from ramp_study.storage.run_directory import RunDirectory

ROOT = Path(__file__).parents[2]
RUN = ROOT / "results/reference/h100-standard"


@pytest.fixture(scope="module")
def result():
    return load_results(str(RUN))[0]


def test_get_metric_returns_the_headline_with_its_json_fields(result):
    metric = result.get_metric("ramp_up.t90", condition="no-boost")
    assert (metric.workload, metric.domain, metric.value) == ("spin", "sm", pytest.approx(0.2536, abs=1e-4))
    assert all(getattr(metric, key) == value for key, value in msgspec.to_builtins(metric).items())


def test_get_metric_selects_by_workload_domain_and_cell(result):
    assert result.get_metric("ramp_up.t90", "no-boost", workload="copy").n == 2
    assert result.get_metric("ramp_up.t90", "no-boost", domain="memory").status == "absent"
    cell = result.get_metric("burst.clock", "no-boost", gap_s=2.5, busy_s=0.3 - 0.2)
    assert (cell.busy_s, cell.value) == (0.1, pytest.approx(345, abs=1))
    assert result.get_metric("burst.clock", gap_s=1, busy_s=0.1).value == pytest.approx(1980, abs=1)


def test_get_metric_defaults_to_default_or_the_only_condition(result):
    assert [result.get_metric(name).condition for name in ("ramp_up.t90", "governor.tick")] == ["default", "no-boost"]
    renamed = [msgspec.structs.replace(metric, condition=f"{metric.condition}+app-clocks") for metric in result.metrics]
    with pytest.raises(InputError, match=r"ambiguous.*default\+app-clocks, no-boost\+app-clocks"):
        replace(result, metrics=renamed).get_metric("ramp_up.t90")


def test_get_metric_never_takes_a_cell_for_the_headline(result):
    headline = result.get_metric("ramp_up.t90", "no-boost")
    cell = msgspec.structs.replace(headline, gap_s=1.0, busy_s=0.1, value=9.0)
    assert replace(result, metrics=[cell, headline]).get_metric("ramp_up.t90") is headline
    with pytest.raises(InputError, match="give gap_s and busy_s"):
        replace(result, metrics=[cell]).get_metric("ramp_up.t90")


@pytest.mark.parametrize(
    ("name", "labels", "choices"),
    [
        ("ramp_up.t99", {}, "ramp_up.delay, ramp_up.t90"),
        ("ramp_up.t90", {"condition": "locked-clocks"}, "'default', 'no-boost'"),
        ("ramp_up.t90", {"workload": "gemm"}, "'spin', 'fma', 'copy'"),
        ("burst.clock", {"gap_s": 7}, "0.01, 1.0, 2.5"),
        ("burst.clock", {"gap_s": 2.5}, r"ambiguous.*\(2.5, 0.001\), \(2.5, 0.01\)"),
    ],
)
def test_get_metric_lists_the_choices_if_missing_or_ambiguous(result, name, labels, choices):
    with pytest.raises(InputError, match=choices):
        result.get_metric(name, **labels)


def test_get_metrics_has_date_label_and_settings_on_each_row(result):
    rows = replace(result, label="node-17", started="2027-01-05T12:00:00+02:00").get_metrics().to_pylist()
    assert [(row["name"], row["value"]) for row in rows] == [(metric.name, metric.value) for metric in result.metrics]
    shared = {(row["date"], row["label"], row["power_limit_w"], row["is_clock_locked"]) for row in rows}
    assert shared == {(datetime(2027, 1, 5, 10), "node-17", 700, False)}


def test_get_traces_labels_each_trial_with_its_load_and_own_time(result):
    groups = result.get_traces().filter(pc.field("condition") == "no-boost").group_by("trial", use_threads=False)
    aggregations = [(name, "first") for name in ("workload", "gap_s", "busy_s")] + [("trial_t_s", "min")]
    rows = {row.pop("trial"): tuple(row.values()) for row in groups.aggregate(aggregations).to_pylist()}
    assert rows["idle-ramp-fma 1"] == ("fma", None, None, 0)
    assert rows["idle-burst-spin-gap2.5s 1"] == ("spin", 2.5, 0.3, 0)
    assert rows["idle-traffic-spin-busy1ms-gap9ms 2"] == ("spin", 0.009, 0.001, 0)


def test_directory_results_are_small_and_read_their_traces_once_on_demand(result, tmp_path):
    shutil.copytree(RUN, tmp_path / "run")
    (member,) = load_results(tmp_path)
    assert len(pickle.dumps(member)) < len(pickle.dumps(result)) / 10
    with mock.patch.object(RunDirectory, "read", autospec=True, side_effect=RunDirectory.read) as read:
        assert member.get_metrics().equals(result.get_metrics())
        assert read.call_count == 0
        assert all(member.get_traces().equals(result.get_traces()) for _ in range(2))
        assert read.call_count == 1


def test_load_results_gives_a_recording_its_settings_and_a_log_none():
    (recording,), (log,) = (load_results(ROOT / "tests/logs" / name) for name in ("recording_1", "h100_no_boost.csv"))
    stored = json.loads((recording.path / "recording.json").read_text())["card"]
    assert (recording.settings.persistence, recording.settings.power_limit_w) == (stored["persistence"], 700)
    assert log.get_metrics()["settings"].unique().to_pylist() == [None]
    assert log.get_traces().num_rows == log.samples.sample_count


def test_load_results_raises_typed_errors(tmp_path):
    with pytest.raises(InputError, match="holds no run"):
        load_results(tmp_path)
    with pytest.raises(StorageError, match="no run under"):
        load_results((tmp_path / "starting/trials").mkdir(parents=True) or tmp_path)


def test_throttling_has_reason_power_and_temperature(result):
    assert result.find_ramp("throttle").throttling == (["SW power cap"], pytest.approx(900, abs=1), 700, 66)


@pytest.mark.parametrize(
    ("case", "cause"),
    [
        ("throttle-cycle-gemm", "SW power cap"),
        ("idle-traffic-spin-busy1ms-gap9ms", "low duty cycle"),
        ("idle-ramp-spin", "ramp-up"),
        ("context-cycle", "idle"),
    ],
)
def test_attribute_low_clock_finds_the_cause(result, case, cause):
    trials = [trial for trial in result.load_run().trials if trial.info.trial_id.case == case]
    assert max(attribute_low_clock_s(trial, 1980, 1980, False)[cause] for trial in trials) > 0.2


@pytest.mark.parametrize("is_rise", [True, False])
@pytest.mark.parametrize("duration_s", [0, 0.0005, 0.0015])
def test_estimate_transition_recovers_the_main_jump_despite_an_earlier_move(duration_s, is_rise):
    t_s = np.arange(0, 0.4, 10e-6)
    progress = 0.15 * (t_s > 0.1) + 0.85 * np.clip((t_s - 0.3) / (duration_s + 1e-9), 0, 1)
    trace = Trace(t_s, t_s + 10e-6, 345 + 1635 * (progress if is_rise else 1 - progress))
    estimate = estimate_transition([RampObservation(trace, measure_edge(trace, trace.mhz[0], 0.02, True))] * 2)
    assert estimate.status == ("measured" if duration_s else "upper_bound")
    assert estimate.value == pytest.approx(0.8 * duration_s, abs=25e-6)


def test_transition_exists_only_for_steps_on_the_true_clock(result):
    ramps = [ramp for ramp in result.ramps if ramp.find_metric("transition")]
    assert {(ramp.shape, ramp.sensor) for ramp in ramps} == {("step", "device")}
    assert 0.0008 < result.get_metric("ramp_up.transition").value < 0.001
