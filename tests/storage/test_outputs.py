"""An output replaces only an earlier output of its own kind, unless --force is given."""

import os
import shutil
import stat
import sys
import zipfile
from pathlib import Path

import pytest

from ramp_study import RampStudyError
from ramp_study.storage.outputs import OutputFile
from tests.runner.simulation import Simulation, interrupt_after, read_files, run_cli
from tests.runner.stub_runs import get_error_line

LOG = Path(__file__).parents[1] / "logs/h100_no_boost.csv"
RELEASED_OUTPUTS = zipfile.Path(Path(__file__).with_name("outputs_0_2_1.zip"))
KINDS = {
    **dict.fromkeys(("run", "log", "recording", "fleet"), "report"),
    "comparison": "comparison",
    "trace": "trace export",
    "metrics": "metrics export",
}
COMMANDS = {
    **{f"run.{suffix}": ("report", "fleet/run") for suffix in ("html", "md", "json")},
    **{f"log.{suffix}": ("report", "log.csv") for suffix in ("md", "json")},
    **{f"fleet.{suffix}": ("report", "fleet") for suffix in ("md", "json")},
    **{f"comparison.{suffix}": ("compare", "fleet/run", "fleet/run") for suffix in ("md", "json")},
    **{f"trace.{suffix}": ("export", "fleet/run") for suffix in ("csv", "json", "parquet")},
    **{f"metrics.{suffix}": ("export", "fleet/run", "--metrics") for suffix in ("csv", "parquet")},
}
posix_only = pytest.mark.skipif(sys.platform == "win32", reason="needs POSIX modes, links and FIFOs")


@pytest.fixture(scope="module")
def run_directory(tmp_path_factory):
    simulation = Simulation(tmp_path_factory.mktemp("outputs"))
    assert simulation.measure().returncode == 0
    return simulation.output_directory


@pytest.fixture(autouse=True)
def _enter_working_directory(run_directory, tmp_path, monkeypatch):
    shutil.copytree(run_directory, tmp_path / "fleet/run")
    shutil.copy(LOG, tmp_path / "log.csv")
    monkeypatch.chdir(tmp_path)


def write_output(name, *options):
    result = run_cli(*COMMANDS[name], "-o", name, *options)
    assert result.returncode in (0, 3), result.stderr
    return Path(name).read_bytes()


def list_replacing_kinds(path):
    kinds = []
    for kind in dict.fromkeys(KINDS.values()):
        try:
            OutputFile(path, kind, [], force=False)
        except RampStudyError:
            continue
        kinds.append(kind)
    return kinds


@pytest.mark.parametrize("name", COMMANDS)
def test_other_file_is_replaced_only_with_force_and_the_result_only_by_its_own_kind(name):
    path = Path(name)
    path.write_bytes(LOG.read_bytes())
    assert "add --force" in get_error_line(run_cli(*COMMANDS[name], "-o", name))
    assert path.read_bytes() == LOG.read_bytes()
    assert write_output(name, "--force") != LOG.read_bytes()
    assert list_replacing_kinds(path) == [KINDS[path.stem]]


@pytest.mark.parametrize("name", [path.name for path in RELEASED_OUTPUTS.iterdir()])
def test_output_of_release_0_2_1_is_replaced_only_by_its_own_kind(name):
    path, content = Path(name), (RELEASED_OUTPUTS / name).read_bytes()
    for saved_content in (content, content.replace(b"\n", b"\r\n")):
        path.write_bytes(saved_content)
        assert list_replacing_kinds(path) == [KINDS[path.stem]]
    if path.suffix != ".csv":
        path.write_bytes(content + b"\nMy conclusions.\n")
        assert list_replacing_kinds(path) == []


@pytest.mark.parametrize(
    "content",
    [
        b"",
        b"# GPU clock ramps: my notes\n\n- The H100 is slow.\n",
        b"<!doctype html>\n<title>GPU clock ramps: a talk</title>\n</html>\n",
        b'{"source": "camera", "gpus": []}',
        b'{"traceEvents":[],"displayTimeUnit":"ms"}',
        b'{"a":' * 100_000,
        b"source,run,gpu\n1,2,3\n",
        bytes(range(256)),
        b"PAR1 damaged PAR1",
        (LOG.parent / "recording_1/samples/0001.parquet").read_bytes(),
    ],
    ids=range(10),
)
def test_similar_file_is_not_taken_for_an_output(content):
    Path("other").write_bytes(content)
    assert list_replacing_kinds(Path("other")) == []


def test_edited_report_is_not_replaced():
    report = write_output("run.md")
    for content in (report + b"Notes\n", b"# README\n\n" + report, report.replace(b"\n- ", b"\n- Checked. ", 1)):
        Path("run.md").write_bytes(content)
        assert "add --force" in get_error_line(run_cli("report", "fleet/run", "-o", "run.md"))
        assert Path("run.md").read_bytes() == content


@posix_only
@pytest.mark.parametrize("mode", [0o600, 0o664, 0o444])
def test_replaced_output_keeps_its_mode(mode):
    earlier_content = write_output("metrics.csv")
    Path("metrics.csv").chmod(mode)
    assert run_cli("export", "log.csv", "--metrics", "-o", "metrics.csv").returncode == 0
    assert Path("metrics.csv").read_bytes() != earlier_content
    assert stat.S_IMODE(Path("metrics.csv").stat().st_mode) == mode


@pytest.mark.parametrize(
    ("source", "output"),
    [("fleet/run", "fleet/run/report.html"), ("fleet", "fleet/report.html"), ("log.csv", "log.csv.report.html")],
)
def test_default_output_path_is_protected(source, output):
    Path(output).write_text("mine")
    assert "add --force" in get_error_line(run_cli("report", source))
    assert Path(output).read_text() == "mine"
    assert run_cli("report", source, "--force").returncode == 0
    assert list_replacing_kinds(Path(output)) == ["report"]


@pytest.mark.parametrize("command", [("report", "bad"), ("export", "bad"), ("compare", "bad", "bad")], ids=" ".join)
@pytest.mark.parametrize("output", ["notes.json", "missing/out.json", "notes.json/out.json"])
def test_output_is_checked_before_the_input_is_read(command, output):
    Path("notes.json").write_text("mine")
    assert output in get_error_line(run_cli(*command, "-o", output))


def test_file_that_appears_during_the_work_is_not_replaced():
    output_file = OutputFile(Path("late.csv"), "trace export", [], force=False)
    Path("late.csv").write_text("mine")
    with pytest.raises(RampStudyError, match="add --force"):
        output_file.write(b"export")


def test_resume_checks_the_report_before_measuring(tmp_path):
    simulation = Simulation(tmp_path)
    with interrupt_after(1):
        assert simulation.measure().returncode == 2
    (simulation.output_directory / "report.html").write_text("mine")
    expected_contents = read_files(simulation.output_directory)
    assert "move it away" in get_error_line(simulation.resume())
    assert read_files(simulation.output_directory) == expected_contents


@posix_only
@pytest.mark.parametrize("link", [None, os.symlink, os.link])
@pytest.mark.parametrize(("source", "target"), [("log.csv", "log.csv"), ("fleet/run", "fleet/run/manifest.json")])
def test_force_replaces_no_input(tmp_path, link, source, target):
    if link:
        link(target, "link.json")
    expected_contents = read_files(tmp_path)
    assert "choose another output" in get_error_line(
        run_cli("export", source, "-o", "link.json" if link else target, "--force")
    )
    assert read_files(tmp_path) == expected_contents


@posix_only
@pytest.mark.parametrize("target", ["fleet/run/manifest.json", "fleet/run/trials/0001.parquet"])
def test_force_replaces_no_file_of_another_run(tmp_path, target):
    Path("link.json").symlink_to(target)
    expected_contents = read_files(tmp_path)
    for output in ("link.json", target):
        assert run_cli("export", "log.csv", "-o", output, "--force").returncode == 2
    assert read_files(tmp_path) == expected_contents


@posix_only
def test_link_to_an_earlier_output_is_kept_and_its_target_is_replaced():
    earlier_content = write_output("trace.csv")
    Path("latest.csv").symlink_to("trace.csv")
    assert run_cli("export", "log.csv", "-o", "latest.csv").returncode == 0
    assert Path("latest.csv").is_symlink()
    assert Path("trace.csv").read_bytes() != earlier_content


@posix_only
@pytest.mark.parametrize("target", ["log.csv", "missing.csv", "trace.csv"], ids=["file", "dangling", "loop"])
def test_other_link_needs_force_which_leaves_its_target_alone(target):
    Path("trace.csv").symlink_to(target)
    assert "add --force" in get_error_line(run_cli("export", "fleet/run", "-o", "trace.csv"))
    write_output("trace.csv", "--force")
    assert (Path("trace.csv").is_symlink(), Path("missing.csv").exists()) == (False, False)
    assert Path("log.csv").read_bytes() == LOG.read_bytes()


@posix_only
@pytest.mark.parametrize("function_name", ["mkdir", "mkfifo"])
def test_force_replaces_no_directory_or_fifo(function_name):
    getattr(os, function_name)("out.csv")
    assert "not a regular file" in get_error_line(run_cli("export", "log.csv", "-o", "out.csv", "--force"))
