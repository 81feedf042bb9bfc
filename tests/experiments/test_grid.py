"""The cells of the gap × duration grid recover the simulator's parameters."""

import json
import math
import shutil
from itertools import pairwise
from pathlib import Path

import pytest

import ramp_study
from ramp_study.core.errors import InputError
from ramp_study.experiments import idle_ramps
from ramp_study.experiments.base import ConditionData
from ramp_study.results.loader import load_run_result
from ramp_study.runner.options import RunOptions, make_run_schedule
from ramp_study.storage.run_directory import RunDirectory
from tests.simulated_runs import get_simulated_run, load_simulated_result, measure_plan, simulate, write_profile

NO_BOOST = {"conditions": ("no-boost",)}
GEFORCE_TAU_S = -0.025 / math.log(1 - 0.08)


def list_cells(result, condition):
    return [(metric.gap_s, metric.busy_s) for metric in result.select_metrics("burst.lost_time", condition)]


def list_cell_trials(result, condition):
    return ConditionData(result.load_run(), condition).list_trials(group="idle-burst")


def bind_cell(result, gap_s, busy_s, condition="no-boost", **labels):
    return lambda name: result.get_metric(name, condition, gap_s=gap_s, busy_s=busy_s, **labels)


@pytest.mark.parametrize("condition", ["default", "no-boost"])
def test_built_in_plans_have_the_same_grid_under_each_condition(condition):
    assert list_cells(load_simulated_result(), condition) == [(0.01, 0.01), (0.01, 0.5), (2.5, 0.01), (2.5, 0.5)]
    expected_cells = [(gap_s, busy_s) for gap_s in (0.01, 1, 2.5) for busy_s in (0.01, 0.1, 0.5)]
    assert list_cells(load_simulated_result("h100", "standard"), condition) == expected_cells


def test_cell_past_the_hold_time_measures_the_rise_and_the_fall():
    get = bind_cell(load_simulated_result(), 2.5, 0.5)
    assert get("burst.start_clock").value < 450
    assert get("burst.final_clock").value == pytest.approx(1980, abs=2)
    assert get("ramp_up.t90").status == "measured"
    assert 0.152 <= get("ramp_up.t90").value <= 0.353
    assert 1.6 < get("ramp_down.hold").value < 2
    assert get("burst.lost_time").value == pytest.approx(0.5 * (1 - get("burst.clock").value / 1980), rel=0.01)


def test_cell_within_the_hold_time_has_no_rise_and_loses_no_time():
    get = bind_cell(load_simulated_result(), 0.01, 0.5)
    assert (get("ramp_up.t90").status, get("burst.lost_time").value) == ("absent", 0)
    assert get("burst.start_clock").value == pytest.approx(1980, abs=2)


def test_cell_whose_load_is_too_short_to_restart_the_hold_time_falls_early():
    assert 0.6 < bind_cell(load_simulated_result("h100", "standard"), 1.0, 0.01)("ramp_down.hold").value < 1


def test_cell_whose_load_ends_before_the_rise_gives_lower_bounds():
    get = bind_cell(load_simulated_result(), 2.5, 0.01)
    for name in ("ramp_up.delay", "ramp_up.t90"):
        assert (get(name).status, get(name).value) == ("lower_bound", pytest.approx(0.01, abs=0.002))
    assert (get("ramp_down.hold").status, get("ramp_down.hold").note) == ("absent", "the load did not raise the clock")


def test_cell_on_a_gradual_gpu_bounds_a_partial_rise_and_fits_a_full_one(tmp_path):
    profile = write_profile(tmp_path / "gpu.toml", "geforce", governor={"hold_ticks": 40})
    result = measure_plan(
        tmp_path, '[idle]\ngaps = ["6s"]\ndurations = ["400ms", "3s"]\nrepeats = 2', profile, **NO_BOOST
    )
    partial, full = bind_cell(result, 6.0, 0.4), bind_cell(result, 6.0, 3.0)
    assert (partial("ramp_up.t90").status, partial("ramp_up.t90").value) == (
        "lower_bound",
        pytest.approx(0.4, abs=0.01),
    )
    assert partial("ramp_up.tau").status == "lower_bound"
    assert 0.1 < partial("ramp_up.tau").value < GEFORCE_TAU_S
    assert full("ramp_up.tau").value == pytest.approx(GEFORCE_TAU_S, rel=0.05)
    assert full("ramp_up.t90").value == pytest.approx(GEFORCE_TAU_S * math.log(10), abs=0.05)
    assert full("burst.lost_time").value == pytest.approx(GEFORCE_TAU_S * (1 - 210 / 1950), abs=0.03)
    assert [get("ramp_down.hold").value for get in (partial, full)] == pytest.approx([1, 1], abs=0.06)


def test_cell_times_the_fall_of_a_clock_that_rose_after_its_load(tmp_path):
    result = measure_plan(tmp_path, '[idle]\ngaps = ["3s"]\ndurations = ["170ms"]\nrepeats = 12', **NO_BOOST)
    get = bind_cell(result, 3.0, 0.17)
    assert get("ramp_up.t90").status == "lower_bound"
    assert get("burst.final_clock").minimum < 400
    assert get("ramp_down.hold").n == 12
    assert 1.7 < get("ramp_down.hold").minimum < get("ramp_down.hold").maximum < 2


def test_cell_with_heavy_load_does_not_count_throttling_as_a_ramp(tmp_path):
    plan = '[idle]\nworkloads = ["gemm"]\ngaps = ["200ms", "3s"]\ndurations = ["1s"]\nrepeats = 3'
    result = measure_plan(tmp_path, plan, **NO_BOOST)
    warm, cold = bind_cell(result, 0.2, 1.0), bind_cell(result, 3.0, 1.0)
    assert (warm("ramp_up.t90").status, warm("burst.lost_time").value) == ("absent", 0)
    assert warm("burst.start_clock").value == pytest.approx(1980, abs=2)
    assert cold("burst.final_clock").value == pytest.approx(1370, abs=15)
    assert 0.15 <= cold("ramp_up.t90").minimum <= cold("ramp_up.t90").maximum <= 0.36
    assert cold("burst.lost_time").value == pytest.approx(cold("ramp_up.t90").value * (1 - 345 / 1370), rel=0.25)
    assert 1.7 < cold("ramp_down.hold").value < 1.95


def test_cell_shorter_than_one_launch_has_no_metric(tmp_path):
    result = measure_plan(tmp_path, '[idle]\nworkloads = ["gemm"]\ngaps = ["1ms"]\ndurations = ["100us", "5ms"]')
    assert list_cells(result, "default") == [(0.001, 0.005)]


def test_cell_falls_back_to_nvml_where_probes_hold_the_clock(tmp_path):
    profile = write_profile(tmp_path / "gpu.toml", governor={"hold_busy": 0.0001})
    result = measure_plan(tmp_path, '[idle]\ngaps = ["10ms"]\ndurations = ["300ms"]\nrepeats = 3', profile, **NO_BOOST)
    hold = bind_cell(result, 0.01, 0.3)("ramp_down.hold")
    assert (hold.sensor, hold.n, hold.note) == ("nvml", 2, idle_ramps.PROBE_DISTURBANCE_NOTE)
    assert 1.75 < hold.value < 2.1


def test_cell_does_not_wait_for_a_clock_that_never_falls():
    assert not any(trial.find_steps("fall") for trial in list_cell_trials(load_simulated_result(), "default"))
    assert bind_cell(load_simulated_result(), 2.5, 0.5, "default")("ramp_down.hold").status == "absent"


def test_cell_reuses_the_previous_fall_without_shortening_its_gap_or_locking_its_phase(tmp_path):
    result = measure_plan(tmp_path, '[idle]\ngaps = ["3.5s"]\ndurations = ["500ms"]\nrepeats = 10', **NO_BOOST)
    trials = list_cell_trials(result, "no-boost")
    assert [bool(trial.find_steps("warm")) for trial in trials] == [True] + [False] * 9
    spans_ns = [trial.get_span_ns(trial.find_step("burst")) for trial in trials]
    gaps_s = [(later[0] - earlier[1]) / 1e9 for earlier, later in pairwise(spans_ns)]
    assert 3.5 <= min(gaps_s) <= max(gaps_s) < 3.71
    t90 = bind_cell(result, 3.5, 0.5)("ramp_up.t90")
    assert t90.maximum - t90.minimum > 0.1


@pytest.mark.parametrize(("hold_ticks", "expected_gap_s"), [(1, 0.6), (9, 2.5), (90, 25)])
def test_past_hold_follows_the_calibrated_hold_time(tmp_path, hold_ticks, expected_gap_s):
    profile = write_profile(tmp_path / "gpu.toml", governor={"hold_ticks": hold_ticks})
    result = measure_plan(tmp_path, '[idle]\ngaps = ["10ms", "past-hold"]\ndurations = ["1ms"]', profile, **NO_BOOST)
    within, past = result.select_metrics("burst.start_clock", "no-boost")
    assert (past.gap_s, past.maximum < 1900) == (expected_gap_s, True)
    assert within.maximum > 1970


def test_past_hold_differs_from_the_plans_other_gaps(tmp_path):
    result = measure_plan(tmp_path, '[idle]\ngaps = ["past-hold", "2.5s"]\ndurations = ["1ms"]', **NO_BOOST)
    assert list_cells(result, "no-boost") == [(2.5, 0.001), (4, 0.001)]


def test_cell_ramps_are_neither_headline_metrics_nor_compared(tmp_path):
    result = measure_plan(tmp_path, '[idle]\ngaps = ["3s"]\ndurations = ["500ms"]', **NO_BOOST)
    assert result.find_metric("ramp_up.t90", "no-boost") is None
    changes = ramp_study.compare(get_simulated_run(), get_simulated_run()).metrics
    assert {change.name for change in changes if change.gap_s is not None and change.gate} == set()
    assert not [change for change in changes if change.gap_s is not None and change.name.startswith("ramp_")]


def test_grid_options_replace_the_plans_axes_and_keep_its_traffic():
    options = RunOptions(gaps=("1s", 1.0, "past-hold"), durations=("5ms",), workloads=("fma",), conditions=("default",))
    names = {scheduled.case.name for scheduled in make_run_schedule(options).cases}
    assert {name for name in names if name.startswith(("idle-burst", "idle-traffic"))} == {
        "idle-burst-fma-gap1s-busy5ms",
        "idle-burst-fma-past-hold-busy5ms",
        "idle-traffic-spin-busy1ms-gap9ms",
    }


def test_grid_options_complete_a_plan_without_a_grid(tmp_path):
    result = measure_plan(tmp_path, "[idle]\nrepeats = 0\n[context]\ncycles = 1", durations=("1ms",), **NO_BOOST)
    assert list_cells(result, "no-boost") == [(0.01, 0.001), (2.5, 0.001)]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"gaps": ("2",)}, "gap: '2' is not a duration"),
        ({"gaps": ("2h",)}, "gap 2h is outside 20 µs to 60 min"),
        ({"durations": ("past-hold",)}, "duration: 'past-hold' is not a duration"),
        ({"durations": (math.nan,)}, "duration nan is outside"),
        ({"workloads": ("sort",)}, "unknown workload 'sort'"),
        ({"gaps": tuple(range(1, 102))}, "at most 100"),
    ],
)
def test_grid_options_reject_invalid_values(options, message):
    with pytest.raises(InputError, match=message):
        make_run_schedule(RunOptions(**options))


@pytest.mark.parametrize("plan", [None, "quick"])
def test_resume_finishes_a_grid_that_release_0_2_began(tmp_path, plan):
    directory = shutil.copytree(Path(__file__).parents[1] / "store/resumed_format_1", tmp_path / "run")
    case_names = [trial.info.trial_id.case for trial in RunDirectory(directory).read().trials]
    trial_count = case_names.index("idle-burst-spin-gap2.5s")
    for path in sorted(directory.glob("trials/*"))[trial_count:]:
        path.unlink()
    manifest = json.loads((directory / "manifest.json").read_text())
    cases = [key for key in manifest["cases"] if not key.startswith(("app-clocks", "persistence-on"))]
    manifest |= {"trial_count": trial_count, "cases": cases, "finished_cases": cases[:-1]}
    manifest["card"] = json.loads((get_simulated_run() / "manifest.json").read_text())["card"]
    manifest["plan"]["name"] = "quick"
    (directory / "manifest.json").write_text(json.dumps(manifest))
    assert load_run_result(directory).partial

    result = load_run_result(simulate(directory, "h100", None, plan, resume=True))
    assert not result.partial
    assert [trial.info.trial_id.case for trial in result.load_run().trials[trial_count:]] == [case_names[trial_count]]
    short, long = result.select_metrics("burst.clock", "no-boost")
    assert [(clock.gap_s, clock.busy_s) for clock in (short, long)] == [(2.5, 0.001), (2.5, 0.3)]
    assert short.value < 450
    assert not result.select_metrics("burst.lost_time", "no-boost")
