import json
import re
from pathlib import Path

import pytest

from ramp_study.report.comparison import build_document
from ramp_study.report.document import render_document
from ramp_study.report.output import ReportFile, render_report
from ramp_study.results.comparison.gate import compare_sides
from ramp_study.results.fleet import summarise_fleet
from ramp_study.results.result import Environment
from tests.results.comparison.factories import make_flat_result, make_result, make_side

MARKUP = "<script>alert(1)</script>|[x](http://x)\x1b[2J$\\frac$\n# y"


def render_reports(tmp_path, suffix, base, new):
    """The comparison's report, then the fleet's."""
    path = tmp_path / f"comparison{suffix}"
    ReportFile("comparison", path).write(compare_sides(make_side(base), make_side(new)))
    return [
        path.read_text(),
        render_report("fleet", summarise_fleet(make_side(base + new)), suffix[1:].replace("md", "markdown")),
    ]


def render_text_reports(base, new):
    detailed = compare_sides(make_side(base), make_side(new))
    texts = [render_document(build_document(detailed, "text", shows_all), "text") for shows_all in (False, True)]
    return [*texts, render_report("fleet", summarise_fleet(make_side(base + new)))]


def list_outlier_labels(fleet):
    cells = (cell for model in fleet.models for row in model.metrics for cell in row.cells)
    return {gpu.label for cell in cells for gpu in cell.gpus if gpu.stands_out}


def test_fleet_orders_drivers_by_version_and_compares_each_with_the_previous():
    rises_s = {"580.178.04": 0.4, "95.1": 0.25, "580.65.06": 0.25}
    runs = [make_result(driver=driver, rise_s=rise_s) for driver, rise_s in rises_s.items() for _ in range(3)]
    (model,) = summarise_fleet(make_side(runs)).models
    assert (
        list(model.drivers) == [cell.driver for cell in model.metrics[0].cells] == ["95.1", "580.65.06", "580.178.04"]
    )
    assert [update.verdict for update in model.updates] == ["equivalent", "regressed"]


def test_fleet_finds_outliers_only_within_a_model_and_driver():
    typical = [make_result(label=f"node{index}") for index in range(4)]
    others = [
        make_result(label="other model", name="A100", rise_s=1),
        make_result(label="other driver", driver="590", rise_s=1),
    ]
    assert list_outlier_labels(summarise_fleet(make_side(typical + others))) == set()
    outliers = [make_result(label="slow", rise_s=0.32), make_flat_result(label="pinned")]
    assert list_outlier_labels(summarise_fleet(make_side(typical + others + outliers))) == {"slow", "pinned"}


def test_fleet_counts_many_runs_of_one_gpu_once():
    runs = [make_result(label="slow", fingerprint="a", rise_s=0.4) for _ in range(6)] + [
        make_result(label=name) for name in "bcd"
    ]
    assert list_outlier_labels(summarise_fleet(make_side(runs))) == {"slow"}


def test_reports_keep_names_and_labels_as_text(tmp_path):
    fields = {"name": MARKUP, "notes": [MARKUP], "source": "simulated"}
    base = [
        make_result(
            label=MARKUP, driver=MARKUP, rise_s=0.5, environment=Environment(variables={MARKUP: MARKUP}), **fields
        )
    ]
    base += [make_result(driver=MARKUP, **fields) for _ in range(3)]
    new = [make_result(label=MARKUP, **fields)]
    pages, markdown, terminal = (
        render_reports(tmp_path, ".html", base, new),
        render_reports(tmp_path, ".md", base, new),
        render_text_reports(base, new),
    )
    for page in pages:
        assert "<script" not in page
        assert not re.search(r"""(src|href)=["'](?!#|data:)""", page)
    for text in markdown:
        assert not re.search(r"(?<!\\)[<\[]|^# y", text, re.MULTILINE)
    for text in markdown + terminal:
        assert "\x1b" not in text
    assert all("SIMULATED" in text for text in pages + markdown + terminal)
    assert [json.loads(text)["source"] for text in render_reports(tmp_path, ".json", base, new)] == ["simulated"] * 2


def test_markdown_holds_no_identifiers(tmp_path):
    def make_secret_result(number, **fields):
        path = Path(f"runs/secret-{number}")
        return make_result(
            path=path, label="secret-node", fingerprint=f"secret{number}", notes=[f"{path} is outliers"], **fields
        )

    base, new = [make_secret_result(number) for number in range(3)], [make_secret_result(3, driver="590", rise_s=0.4)]
    for text in render_reports(tmp_path, ".md", base, new):
        assert "secret" not in text
        assert len(text) < 3000


@pytest.mark.parametrize("suffix", [".html", ".md"])
def test_reports_render_gpus_without_ramps_or_names(tmp_path, suffix):
    base, new = ([make_flat_result(name=None, driver=None)] for _ in range(2))
    comparison, fleet = render_reports(tmp_path, suffix, base, new)
    assert "the gate passes" in comparison
    assert "It takes 3 GPUs" in fleet
