import csv
import io
import itertools
import json
import shutil
from dataclasses import replace
from types import SimpleNamespace
from unittest import mock

import numpy as np
import pyarrow.parquet as pq
import pytest

from ramp_study import load_results
from ramp_study.report.export import get_encoders
from ramp_study.results.traces import Load
from ramp_study.storage.run_directory import RunDirectory
from tests.runner.simulation import Simulation, interrupt_after, read_files, run_cli
from tests.storage.test_outputs import RELEASED_OUTPUTS

LOG = "timestamp, clocks.current.sm [MHz]\n" + "".join(
    f"2027/01/05 12:00:{second:02}.000, {345 if second < 5 else 1980} MHz\n" for second in range(10)
)


@pytest.fixture(scope="module")
def run_directory(tmp_path_factory):
    """Resumed once, so that its trials lie on two time axes."""
    simulation = Simulation(tmp_path_factory.mktemp("export"), '[idle]\nramps = { spin = 3 }\nwatch = "3s"\n')
    with interrupt_after(2):
        simulation.measure("--condition", "no-boost", "--label", "=cmd|'/c calc'!A1")
    assert simulation.resume().returncode == 0
    return simulation.output_directory


def export(path, output, *options):
    process = run_cli("export", path, "-o", output, *options)
    assert process.returncode == 0, process.stderr
    if output.suffix == ".parquet":
        return pq.read_table(output)
    text = output.read_text()
    return json.loads(text) if output.suffix == ".json" else list(csv.DictReader(io.StringIO(text)))


def test_csv_has_every_reading_in_time_order(run_directory, tmp_path):
    rows, trials = export(run_directory, tmp_path / "out.csv"), RunDirectory(run_directory).read().trials
    origins = {(row["source"], row["condition"], row["label"]) for row in rows}
    assert origins == {("simulated", "no-boost", "'=cmd|'/c calc'!A1")}
    assert (np.diff([float(row["t_s"]) for row in rows]) >= 0).all()
    for column, field, scale in (("sm_mhz", "sm_mhz", 1), ("power_w", "power_mw", 1e-3)):
        stored = np.concatenate([trial.samples.fields[field] for trial in trials])
        assert [float(row[column]) for row in rows if row[column]] == pytest.approx(stored * scale)


def test_csv_traces_reproduce_the_exported_t90(run_directory, tmp_path):
    rows = [row for row in export(run_directory, tmp_path / "out.csv") if row["trial"].startswith("idle-ramp")]
    loads = [row for row in rows if row["true_sm_mhz"] and row["phase"] == "spin load"]
    rises_s = []
    for _, trial_rows in itertools.groupby(loads, lambda row: row["trial"]):
        t_s, mhz = np.array([(float(row["trial_t_s"]), float(row["true_sm_mhz"])) for row in trial_rows]).T
        rises_s.append(t_s[np.argmax(mhz >= 345 + 0.9 * (1980 - 345))] - t_s[0])
    metrics = export(run_directory, tmp_path / "metrics.csv", "--metrics")
    t90 = next(row for row in metrics if row["name"] == "ramp_up.t90")
    assert np.mean(rises_s) == pytest.approx(float(t90["value"]), abs=0.001)


@pytest.mark.parametrize(("name", "options"), [("trace.csv", ()), ("metrics.csv", ("--metrics",))])
def test_csv_begins_with_the_released_columns_and_has_those_of_the_table(run_directory, tmp_path, name, options):
    (result,) = load_results(run_directory)
    table = result.get_metrics() if options else result.get_traces()
    released_columns = (RELEASED_OUTPUTS / name).read_text().splitlines()[0].split(",")
    columns = list(export(run_directory, tmp_path / name, *options)[0])
    assert (columns[: len(released_columns)], columns) == (released_columns, table.column_names)
    assert export(run_directory, tmp_path / "out.parquet", *options).equals(table)


def test_export_reads_each_run_of_a_directory_once(run_directory, tmp_path):
    for name in "ab":
        shutil.copytree(run_directory, tmp_path / "fleet" / name)
    with mock.patch.object(RunDirectory, "read", autospec=True, side_effect=RunDirectory.read) as read:
        table = export(tmp_path / "fleet", tmp_path / "out.parquet")
    assert (read.call_count, table["run"].unique().to_pylist()) == (2, [1, 2])


def test_trace_events_have_counters_and_slices_that_never_overlap(run_directory, tmp_path):
    events = export(run_directory, tmp_path / "out.json")["traceEvents"]
    assert next(event for event in events if event["name"] == "process_name")["args"]["name"].startswith("SIMULATED")
    clocks_mhz = [event["args"]["value"] for event in events if event["ph"] == "C" and event["name"] == "true_sm_mhz"]
    assert (min(clocks_mhz), max(clocks_mhz)) == pytest.approx((345, 1980), abs=5)
    trials, phases = ([event for event in events if (event["ph"], event["tid"]) == ("X", tid)] for tid in (1, 2))
    assert len(trials) == len(RunDirectory(run_directory).read().trials)
    for event, following in (*itertools.pairwise(trials), *itertools.pairwise(phases)):
        assert 0 <= event["ts"] <= event["ts"] + event["dur"] <= following["ts"]


@pytest.mark.parametrize("text", ["=1+1", "+1", "-1", "@SUM(A1)", " =1", "\t=1", "\r=1", "a;=1", 'a\n=1,"'])
def test_csv_escapes_formulas_in_every_text_column(run_directory, text):
    (result,) = load_results(run_directory)
    segment = next(result.iterate_segments())._replace(
        condition=text, name=text, exclusion_reason=text, load=Load(text)
    )
    run_traces = SimpleNamespace(iterate_segments=lambda: [segment])
    result = replace(result, label=text, name=text, driver=text, run_traces=run_traces)
    for kind in ("metrics export", "trace export"):
        row = list(csv.reader(io.StringIO(get_encoders(kind)[".csv"]([result]).decode())))[1]
        assert not any(part.lstrip().startswith(tuple("=+-@")) for cell in row for part in cell.split(";"))


def test_export_of_a_log_has_its_rows_and_never_replaces_it(tmp_path):
    log, link = tmp_path / "log.csv", tmp_path / "link.csv"
    log.write_text(LOG)
    rows = [(row["source"], row["t_s"], row["sm_mhz"]) for row in export(log, tmp_path / "out.csv")]
    assert rows[4:6] == [("log", "4", "345"), ("log", "5", "1980")]
    link.symlink_to(log)
    for path, output in ((log, log), (log, link), (link, log)):
        assert "is an input" in run_cli("export", path, "-o", output).stderr
    assert log.read_text() == LOG


@pytest.mark.parametrize("name", ["manifest.json", "trials/0001.parquet", "trials/0099.parquet", "missing/out.csv"])
def test_export_refuses_stored_file_or_missing_directory(run_directory, name):
    expected_contents = read_files(run_directory)
    process = run_cli("export", run_directory, "-o", run_directory / name, "--force")
    assert (process.returncode, process.stderr.count("\n"), read_files(run_directory)) == (2, 1, expected_contents)
