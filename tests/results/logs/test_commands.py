"""`show` and `report` on logs and recordings."""

import json
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
from typer.testing import CliRunner

from ramp_study.cli.app import app
from ramp_study.core.errors import RampStudyError
from ramp_study.storage.run_directory import RunDirectory
from tests.results.logs.synthetic import GpuModel, format_timestamp

MARKUP_NAME = "<script>[x](y)*\x1b[2J"
POLLS = GpuModel().generate_polls()
RECORDING_1 = Path(__file__).parents[2] / "logs/recording_1"
# Removes what Windows lacks. portalocker is imported first, because it selects its backend by the system's name.
_WINDOWS_LIKE_SCRIPT = """
import importlib, os, pkgutil, signal, subprocess, sys
import portalocker
sys.modules.update(dict.fromkeys(["fcntl", "grp", "pty", "pwd", "resource", "termios", "tty"]))
for module, names in ((os, "fork forkpty killpg setsid getuid"), (signal, "SIGHUP SIGKILL SIGUSR1 SIGQUIT")):
    for name in names.split():
        vars(module).pop(name, None)
from ramp_study.cli.app import app
app(["show", sys.argv[1]], standalone_mode=False)
assert not {"matplotlib", "pandas", "cupy", "pynvml"} & set(sys.modules)
import ramp_study
for module in pkgutil.walk_packages(ramp_study.__path__, "ramp_study."):
    try:
        module.name.endswith("__main__") or importlib.import_module(module.name)
    except ModuleNotFoundError as error:
        assert error.name == "cupy", module.name
"""


def invoke_cli(*arguments):
    return CliRunner().invoke(app, list(map(str, arguments)), catch_exceptions=False).stdout


@pytest.fixture
def log(log_path):
    lines = (f"{format_timestamp(time)}, {MARKUP_NAME}, {mhz}, {percent}\n" for time, mhz, percent, _ in POLLS)
    log_path.write_text("timestamp, name, clocks.sm, utilization.gpu\n" + "".join(lines))
    return log_path


def test_show_json_has_the_documented_keys(log):
    result = json.loads(invoke_cli("show", log, "--json"))
    (gpu,) = result["gpus"]
    assert result["source"] == "log"
    assert gpu.keys() >= {"index", "name", "driver", "samples", "min_mhz", "max_mhz", "duration_s", "metrics"}
    assert {(metric["condition"], metric["sensor"]) for metric in gpu["metrics"]} == {("default", "nvml")}


def test_gpu_name_is_escaped_in_every_output(log, tmp_path):
    html = Path(invoke_cli("report", log).strip()).read_text(encoding="utf-8")
    markdown = Path(invoke_cli("report", log, "-o", tmp_path / "log.md").strip()).read_text(encoding="utf-8")
    assert "\x1b" not in html + markdown + invoke_cli("show", log)
    assert "<script" not in html
    assert all(label in html for label in ("<svg", "full clock", "ramp-up from idle", "Utilisation"))
    assert r"\<script\>\[x\](y)\*" in markdown


def test_report_does_not_overwrite_its_log(log):
    log = log.rename(log.with_suffix(".md"))
    before = log.read_bytes()
    with pytest.raises(RampStudyError, match="is an input"):
        invoke_cli("report", log, "-o", log)
    assert log.read_bytes() == before


def test_show_suggests_a_logging_command_for_an_incomplete_log(log_path):
    log_path.write_text(
        "timestamp, clocks.sm\n" + "".join(f"{format_timestamp(time)}, {mhz}\n" for time, mhz, *_ in POLLS)
    )
    assert "nvidia-smi --query-gpu=" in invoke_cli("show", log_path)


def test_show_opens_a_recording_in_format_1():
    (gpu,) = json.loads(invoke_cli("show", RECORDING_1, "--json"))["gpus"]
    assert (gpu["name"], gpu["min_mhz"], gpu["max_mhz"]) == ("NVIDIA H100 80GB HBM3", 345, 1980)
    with pytest.raises(RampStudyError, match="is a recording"):
        RunDirectory(RECORDING_1).read()


@pytest.mark.parametrize(
    ("name", "content", "cause"),
    [("recording.json", '{"format": 2}', "upgrade ramp-study"), ("samples/0001.parquet", "PAR1", "is damaged")],
)
def test_show_rejects_a_newer_or_damaged_recording(tmp_path, name, content, cause):
    directory = shutil.copytree(RECORDING_1, tmp_path / "copy")
    (directory / name).write_text(content)
    with pytest.raises(RampStudyError, match=cause):
        invoke_cli("show", directory)


def test_show_needs_no_posix_modules_or_slow_imports(log):
    result = subprocess.run(
        [sys.executable, "-c", _WINDOWS_LIKE_SCRIPT, log], capture_output=True, text=True, check=False
    )
    assert result.returncode == 0, result.stderr
