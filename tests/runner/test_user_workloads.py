"""A user's function as a plan's workload."""

import json
import sys

import pytest

from ramp_study.backends.simulator.session import SimulatedSession
from ramp_study.core.errors import InputError, StorageError
from ramp_study.experiments.base import ConditionData
from ramp_study.results.loader import load_run_result
from ramp_study.runner.options import RunOptions, make_run_schedule
from tests.runner.simulation import interrupt_after
from tests.simulated_runs import measure_plan, simulate

MODULE = "raise SystemExit('imported')\ndef step(): pass\ndef heavy(): pass\n"
PLAN = """
no_boost = "all"
[idle]
ramps = { spin = 3, "kernels/spin-x.py:step" = 2 }
workloads = ["kernels/spin-x.py:step", "./kernels/spin-x.py:step"]
gaps = ["3s"]
durations = ["500ms"]
traffic = [{ busy = "10ms", gap = "10ms" }]
repeats = 1
[throttle]
cycles = { "kernels/spin-x.py:heavy" = 2 }
gaps = ["100ms"]
workload = "kernels/spin-x.py:heavy"
[sensor]
repeats = 1
workload = "kernels/spin-x.py:heavy"
"""
LIGHT, HEAVY = "spin-x.py:step", "spin-x.py:heavy"


def write_module(directory, name="kernels/spin-x.py", source=MODULE):
    (directory / name).parent.mkdir(parents=True, exist_ok=True)
    (directory / name).write_text(source)
    return directory / name


@pytest.fixture(scope="module")
def result(tmp_path_factory):
    directory = tmp_path_factory.mktemp("workloads")
    write_module(directory)
    return measure_plan(directory, PLAN, conditions=("no-boost",))


def test_function_gives_metrics_in_every_experiment_that_takes_a_workload(result):
    names = {
        workload: {metric.name for metric in result.metrics if metric.workload == workload}
        for workload in (LIGHT, HEAVY)
    }
    assert names[LIGHT] >= {"ramp_up.t90", "ramp_down.hold", "burst.lost_time", "traffic.clock"}
    assert names[HEAVY] >= {"throttle.t90", "recovery.clock", "nvml.error", "probe.stamp_cost"}
    assert 1.7 < result.find_value("ramp_down.hold", "no-boost", workload=LIGHT) < 1.95


def test_simulator_uses_a_heavy_stand_in_only_for_a_throttle_workload_and_says_so(result):
    assert result.find_value("throttle.sustained_clock", "no-boost") == pytest.approx(1370, abs=15)
    assert result.get_metric("burst.final_clock", gap_s=3.0).value == pytest.approx(1980, abs=2)
    assert sorted(result.notes) == [
        f"The simulator did not call {HEAVY}: the built-in gemm workload stood in.",
        f"The simulator did not call {LIGHT}: the built-in spin workload stood in.",
    ]


def test_function_whose_name_starts_like_a_built_in_keeps_its_own_trials(result):
    assert [
        metric.n
        for metric in result.select_metrics("ramp_up.t90", "no-boost")
        if not metric.gap_s and metric.domain == "sm"
    ] == [3, 2]
    condition_data = ConditionData(result.load_run(), "no-boost")
    assert condition_data.list_trials(group="idle-burst-spin") == []
    assert len(condition_data.list_trials("idle-burst-spin_x.py:step-gap3s-busy500ms")) == 1


def test_hardware_session_gets_the_full_path_and_the_run_stores_only_the_name(tmp_path, monkeypatch):
    target, launched = f"{write_module(tmp_path)}:step", []

    class HardwareSession(SimulatedSession):
        source = "hardware"

        def run(self, schedule, no_boost):
            launched.append(schedule.workloads)
            return super().run(schedule.replace_workloads({target: "spin"}), no_boost)

    monkeypatch.setattr("ramp_study.backends.simulator.session.SimulatedSession", HardwareSession)
    result = measure_plan(tmp_path, f"[idle]\nramps = {{ {json.dumps(target)} = 1 }}", conditions=("default",))
    assert launched == [[target], ["spin"], [target]]
    assert (result.find_metric("ramp_up.t90").workload, result.notes) == (LIGHT, [])
    stored = b"".join(path.read_bytes() for path in result.path.rglob("*.*"))
    assert b"kernels" not in stored


@pytest.mark.parametrize(
    ("workload", "message"),
    [
        ("missing.py:step", "cannot read .*missing.py"),
        ("model.py:stp", "model.py has no function stp"),
        ("model:stp", "model.py has no function stp"),
        ("broken.py:step", "cannot import .*broken.py: .*line 1"),
        ("no_such_module:step", "cannot import no_such_module"),
        (".model:step", "cannot import .model"),
        ("package.missing:step", "its package has no module missing"),
        ("package.inner.model:stp", "model.py has no function stp"),
        ("model.py", "unknown workload 'model.py'"),
    ],
)
def test_function_that_cannot_be_imported_fails_before_the_gpu_is_opened(tmp_path, monkeypatch, workload, message):
    monkeypatch.chdir(tmp_path)
    for name in ("model.py", "package/__init__.py", "package/inner/model.py"):
        write_module(tmp_path, name)
    write_module(tmp_path, "broken.py", "def step(:")
    with pytest.raises(InputError, match=message):
        make_run_schedule(RunOptions(workloads=(workload,)))


@pytest.mark.parametrize("workload", ["package.inner.model:step", "os.path:join", "math:sqrt", "star.py:anything"])
def test_function_is_located_without_importing_it(tmp_path, monkeypatch, workload):
    monkeypatch.chdir(tmp_path)
    for name in ("package/__init__.py", "package/inner/model.py"):
        write_module(tmp_path, name)
    write_module(tmp_path, "star.py", "from package import *")
    assert make_run_schedule(RunOptions(workloads=(workload,))).plan.idle.workloads == (workload,)
    assert "package" not in sys.modules


@pytest.mark.parametrize("other_name", ["other/spin-x.py", "kernels/spin_x.py"])
def test_functions_with_one_stored_name_are_rejected(tmp_path, other_name):
    workloads = tuple(f"{write_module(tmp_path, name)}:step" for name in ("kernels/spin-x.py", other_name))
    with pytest.raises(InputError, match="would have the same name"):
        make_run_schedule(RunOptions(workloads=workloads))


def test_resume_runs_a_function_only_if_the_options_name_it_again(tmp_path):
    workloads = (f"{write_module(tmp_path)}:step",)
    with interrupt_after(1), pytest.raises(KeyboardInterrupt):
        measure_plan(
            tmp_path, '[idle]\ngaps = ["1ms"]\ndurations = ["1ms"]', workloads=workloads, conditions=("default",)
        )
    with pytest.raises(InputError, match=f"without locating its workload {LIGHT}"):
        simulate(tmp_path / "run", "h100", None, None, resume=True)
    assert not load_run_result(simulate(tmp_path / "run", "h100", None, None, resume=True, workloads=workloads)).partial


def test_stored_plan_with_an_invalid_workload_is_reported_as_damaged(tmp_path):
    manifest_path = measure_plan(tmp_path, 'idle.watch = "1s"', conditions=("default",)).path / "manifest.json"
    manifest_path.write_text(manifest_path.read_text().replace('"gemm"', '"gemn"'))
    with pytest.raises(StorageError, match=r"is damaged .*unknown workload 'gemn'"):
        load_run_result(manifest_path.parent)
