"""The manual's commands run as written, on the simulator wherever they would measure."""

import inspect
import os
import re
import shlex
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import typer

import ramp_study
from ramp_study.cli.app import app
from ramp_study.core.plan import load_plan
from tests.simulated_runs import get_simulated_run, run_command

_ROOT = Path(__file__).parents[1]
_PAGES = {path: path.read_text(encoding="utf-8") for path in (_ROOT / "README.md", *sorted(_ROOT.glob("docs/*.md")))}
_NEED_A_GPU = ("doctor", "restore", "explain", "keep-warm", "record")


def list_code_blocks(language, page=None):
    texts = [text for path, text in _PAGES.items() if page in (None, path.name)]
    return [block for text in texts for block in re.findall(rf"```{language}\n(.*?)```", text, re.DOTALL)]


def list_documented_commands():
    lines = (line for block in list_code_blocks("(?:sh|console)") for line in block.splitlines())
    matches = (re.search(r"(?:^|sudo |time |\$ |bin/)ramp-study (.*)", line) for line in lines)
    return list(
        dict.fromkeys(
            tuple(shlex.split(match[1], comments=True)) for match in matches if match and "$@" not in match[1]
        )
    )


@pytest.fixture
def working_directory(tmp_path):
    for name in ("first", "before", "after", "fleet/before/a", "fleet/after/a", "pools/same/a"):
        shutil.copytree(get_simulated_run("h100", "standard"), tmp_path / name)
    for name in ("clocks.csv", "tests/logs/h100_no_boost.csv"):
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        shutil.copy(_ROOT / "tests/logs/h100_no_boost.csv", tmp_path / name)
    shutil.copytree(_ROOT / "results/reference", tmp_path / "results/reference")
    return tmp_path


@pytest.mark.parametrize("arguments", list_documented_commands(), ids=" ".join)
def test_documented_command_succeeds(working_directory, arguments):
    name, *rest = arguments
    assert typer.main.get_command(app).commands[name].make_context(name, list(rest)).args == []
    if name in _NEED_A_GPU or "--device" in rest:
        return  # its options parse, which is as far as it goes here
    if name == "run":
        rest += ["--out", "new", "--plan", "quick", *(["--simulate", "h100"] * ("--simulate" not in rest))]
    result = run_command(name, *rest, cwd=working_directory)
    assert (result.returncode, bool(result.stdout)) == (0, True), result.stderr


@pytest.mark.parametrize("page", ["characterise.md", "compare.md"])
def test_python_example_runs(working_directory, page):
    (source,) = list_code_blocks("python", page)
    line = [sys.executable, "-c", f"import ramp_study\n{source}"]
    assert subprocess.run(line, cwd=working_directory, capture_output=True, check=True).stdout


def test_api_examples_run_and_plot_a_ramp_in_ten_lines(tmp_path):
    measure_source, plot_source = list_code_blocks("python", "api.md")
    assert len(plot_source.splitlines()) <= 10
    check = "print(*axes.lines[0].get_ydata()[[0, -1]].round(-1))"
    command_line = [sys.executable, "-c", measure_source + plot_source + check]
    environment = os.environ | {"MPLBACKEND": "agg"}
    stdout = subprocess.run(command_line, cwd=tmp_path, env=environment, capture_output=True, check=True).stdout
    assert list(map(float, stdout.split()[-2:])) == pytest.approx([345, 1980], abs=10)
    assert (tmp_path / "ramp.png").exists()


def test_api_page_names_every_public_name_and_parameter():
    functions = [value for name in ramp_study.__all__ if inspect.isfunction(value := getattr(ramp_study, name))]
    signatures = map(inspect.signature, [*functions, ramp_study.GpuResult.get_metric])
    expected = {*ramp_study.__all__, *(name for signature in signatures for name in signature.parameters)} - {"self"}
    code_spans = re.findall(r"`([^`\n]+)`", _PAGES[_ROOT / "docs/api.md"])
    assert expected - set(re.findall(r"\w+", " ".join(code_spans))) == set()


def test_example_plan_is_valid(tmp_path):
    (tmp_path / "plan.toml").write_text(list_code_blocks("toml", "characterise.md")[0])
    assert load_plan(str(tmp_path / "plan.toml")).idle.gaps_s == (0.1, 5, 120)


def test_relative_links_resolve():
    links = [(page, link) for page, text in _PAGES.items() for link in re.findall(r"\]\(([^)#]+)", text)]
    assert [link for page, link in links if "://" not in link and not (page.parent / link).exists()] == []
