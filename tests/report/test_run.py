import json
import re
from dataclasses import replace
from pathlib import Path

import msgspec
import pytest

import ramp_study
from ramp_study.core.metric import Metric
from ramp_study.report.document import Plot, Section, Table
from ramp_study.report.formatting import make_time_constant_table
from ramp_study.report.output import render_report
from ramp_study.report.run import build_document
from tests.report.test_document import MARKUP, Page

FORMATS = ("text", "markdown", "html")
REFERENCE_RUN = Path(__file__).parents[2] / "results/reference/h100-standard"


@pytest.fixture(scope="module")
def result():
    return ramp_study.load_results(REFERENCE_RUN)[0]


def list_blocks(parent, block_type):
    nested = [list_blocks(block, block_type) if hasattr(block, "blocks") else [block] for block in parent.blocks]
    return [block for blocks in nested for block in blocks if isinstance(block, block_type)]


def list_rows(table):
    header, rows = table.get_cells()
    return [dict(zip(header, (cell.text for cell in row), strict=True)) for row in rows]


@pytest.mark.parametrize("document_format", FORMATS)
def test_first_table_has_each_conditions_time_constants(result, document_format):
    table = list_blocks(build_document(result, document_format), Table)[0]
    rows = {(row["Condition"], row["Ramp"]): row for row in list_rows(table)}
    rise = rows["no-boost", "Ramp-up from idle"]
    assert [rise[key] for key in ("Shape", "Delay", "t90", "tau")] == ["step", "228 ± 9 ms", "254 ± 9 ms", ""]
    assert rise["Transition"] == "867 ± 31 µs"
    assert rows["no-boost", "Ramp-down after load"]["Hold time"] == "1.83 ± 0.01 s"
    assert rows["default", "Ramp-down after load"]["Hold time"] == "> 8.02 s"
    assert rows["default", "Recovery after heavy load (gemm)"]["tau"] == "36 ± 16 ms"


def test_table_of_many_conditions_groups_by_ramp_and_merges_flat_rows(result):
    flat, moving = (result.find_ramp("ramp_down", condition) for condition in ("default", "no-boost"))
    ramps = [flat, moving, *(replace(flat, condition=name) for name in ("app-clocks", "locked-clocks"))]
    rows = [(row["Condition"], row["Hold time"]) for row in list_rows(make_time_constant_table(ramps))]
    assert rows == [("no-boost", "1.83 ± 0.01 s"), ("default and 2 more conditions", "> 8.02 s")]


def test_answer_gives_rise_hold_and_the_time_and_reason_of_throttling(result):
    answer = " ".join(build_document(result, "text").blocks[1].items)
    assert all(fact in answer for fact in ("254 ms", "1.83 s", "1321 MHz in 51.2 ms", "SW power cap", "63 W"))


def test_answer_names_the_memory_clock_where_only_that_falls(result):
    condition = result.conditions["default"]
    calibration = replace(condition.calibration, busy_memory_mhz=9500, idle_memory_mhz=405)
    changed = replace(result, conditions={"default": replace(condition, calibration=calibration)})
    answer = build_document(changed, "text").blocks[1].items[0]
    assert re.findall(r"(SM|memory) clock \D*(\d+)", answer) == [("SM", "1980"), ("memory", "405")]


def test_first_plots_overlay_conditions_and_mark_load_and_times(result):
    first_section = next(block for block in build_document(result, "html").blocks if isinstance(block, Section))
    rise, fall = (plot.render() for plot in list_blocks(first_section, Plot)[:2])
    assert {"load", "default", "no-boost"} <= {entry.label for entry in rise.legend}
    assert all(mark in rise.svg + fall.svg for mark in ("delay 228 ms", "t90 254 ms", "hold time 1.83 s"))


def test_html_needs_no_network_and_keeps_names_as_text(result):
    text = render_report("run", replace(result, name=MARKUP, label=MARKUP, source="simulated"), "html")
    page = Page(text)
    assert (page.tag_counts["script"], page.tag_counts["nav"]) == (0, 1)
    assert all(target.startswith(("#", "data:")) for target in page.targets)
    assert not re.search(r"url\((?!#)|@import", text)
    assert "SIMULATED" in text


def test_markdown_has_no_label_path_or_fingerprint(result):
    text = render_report("run", replace(result, label="node-17"), "markdown")
    assert not any(identifier in text for identifier in ("node-17", result.fingerprint, result.path.name))


@pytest.mark.parametrize("document_format", ["text", "markdown"])
def test_report_says_simulated_only_of_a_simulated_run(result, document_format):
    texts = (
        render_report("run", replace(result, source=source), document_format) for source in ("simulated", "hardware")
    )
    assert ["SIMULATED" in text for text in texts] == [True, False]


@pytest.mark.parametrize("document_format", FORMATS)
def test_report_shows_ramp_and_metric_of_unknown_kind(result, document_format):
    ramp = result.find_ramp("recovery")
    metrics = [msgspec.structs.replace(metric, name=metric.name.replace("recovery", "wake")) for metric in ramp.metrics]
    level = Metric(name="bandwidth", condition="default", unit="GB/s", status="measured", value=2.5, n=1)
    changed = replace(result, ramps=[replace(ramp, name="wake", metrics=metrics)], metrics=[*metrics, level])
    text = render_report("run", changed, document_format)
    assert all(part in text for part in ("wake (gemm)", "79 ± 21 ms", "bandwidth", "2.5 GB/s"))


def test_heat_map_shades_cells_by_their_clock(result):
    heat_map = [table for table in list_blocks(build_document(result, "html"), Table) if table.layout == "matrix"][1]
    cells = {
        (row[0].text, name): cell for row in heat_map.rows for name, cell in zip(heat_map.header, row, strict=True)
    }
    assert (cells["10 ms", "1 ms"].text, cells["10 ms", "1 ms"].shade) == ("1980", pytest.approx(0, abs=0.01))
    assert (cells["2.5 s", "1 ms"].text, cells["2.5 s", "1 ms"].shade) == ("345", pytest.approx(0.83, abs=0.01))


def test_json_has_advice_as_text_and_as_data(result):
    (gpu,) = json.loads(render_report("run", result, "json"))["gpus"]
    advice = {condition["name"]: [item["kind"] for item in condition["advice"]] for condition in gpu["conditions"]}
    assert advice == {"default": ["burst_limit", "cool_down"], "no-boost": ["warm_up", "stay_warm"]}
    assert [len(sentences) for sentences in gpu["advice"].values()] == [2, 2]
