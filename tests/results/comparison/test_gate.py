"""Exit 0 means no regression: simulated runs, logs and fleets through `compare`."""

import itertools
from pathlib import Path

import pytest

import ramp_study
from ramp_study.core.metric import Estimate
from ramp_study.report.comparison import describe_verdict, list_reasons
from ramp_study.results.comparison.gate import compare_sides
from ramp_study.results.comparison.sides import ResultSet
from ramp_study.results.fleet import summarise_fleet
from ramp_study.results.result import Settings
from tests.benchmarks.detection import iterate_shifted_exit_codes
from tests.results.comparison.factories import (
    compare_results,
    make_conditions,
    make_flat_result,
    make_result,
    make_trial_metric,
    spread_around,
)
from tests.results.comparison.profiles import write_profile
from tests.results.logs import synthetic
from tests.simulated_runs import simulate

REFERENCE_DIRECTORY = Path(__file__).parents[3] / "results/reference"
SHORT_PLAN = '[idle]\nramps = { spin = 2 }\nwatch = "3s"\n[context]\ncycles = 4\n[throttle]\ncycles = { gemm = 3 }\n'


@pytest.fixture(scope="module")
def simulate_h100(tmp_path_factory):
    plan = tmp_path_factory.mktemp("plan") / "short.toml"
    plan.write_text(SHORT_PLAN)
    seeds = itertools.count()

    def run(edits=None, driver="580.178.04"):
        directory = tmp_path_factory.mktemp("run")
        return simulate(directory / "run", write_profile(directory / "gpu.toml", edits, driver), next(seeds), plan)

    return run


@pytest.fixture(scope="module")
def base_run(simulate_h100):
    return simulate_h100()


def test_throttle_start_up_power_and_recovery_gate_with_one_run_a_side(base_run, simulate_h100):
    edits = {
        "sustained_mhz = 1370": "sustained_mhz = 1096",
        "boosts = true": "boosts = true\nprocess_start_s = 2.1",
        "floor_w = 72\nceiling_w = 120": "floor_w = 108\nceiling_w = 180",
        "recovery_delay_s = 0.02\nrecovery_tau_s = 0.035": "recovery_delay_s = 0.06\nrecovery_tau_s = 0.105",
    }
    result = ramp_study.compare(base_run, simulate_h100(edits))
    failed = {change.name for change in result.regressions}
    assert failed >= {"throttle.sustained_clock", "process.start", "power.idle", "power.no_context", "recovery.t90"}
    assert "Sustained clock under heavy load (gemm), −20%" in describe_verdict(result)


def test_condition_without_effect_on_one_side_gates(base_run, simulate_h100):
    long_hold = simulate_h100({"hold_ticks = 9": "hold_ticks = 125"})
    for base, new in itertools.permutations((base_run, long_hold)):
        assert ("ramp_down.hold", "no-boost") in {
            (change.name, change.condition) for change in ramp_study.compare(base, new).regressions
        }


def test_no_boost_on_old_driver_is_named_in_verdict():
    reason = "needs driver 580.105.08"
    old = make_flat_result(conditions=make_conditions("unsupported", reason))
    current = make_flat_result(conditions=make_conditions("in force"))
    for base, new, exit_code in ((old, current, 0), (old, old, 0), (current, old, 3)):
        result = compare_results(base, new)
        assert result.exit_code == exit_code
        assert any("no-boost" in line and reason in line for line in list_reasons(result))


@pytest.mark.parametrize("model", ["h100", "h200"])
def test_reference_runs_pass_against_each_other(model):
    quick, standard = (ResultSet.load(REFERENCE_DIRECTORY / f"{model}-{plan}") for plan in ("quick", "standard"))
    assert [compare_sides(*pair).result.exit_code for pair in ((quick, standard), (standard, quick))] == [0, 0]
    assert [name for name, exit_code in iterate_shifted_exit_codes(quick, standard) if exit_code == 0] == []


@pytest.mark.parametrize(
    ("field", "base_s", "new_s"), [("delay_s", 0.2, 2), ("hold_s", 0.5, 3), ("hold_s", 3, 0.5), ("hold_s", 2, 2)]
)
def test_once_a_second_logs_never_pass_on_ramp_times(tmp_path, field, base_s, new_s):
    for name, time_s in (("base", base_s), ("new", new_s)):
        gpu = synthetic.GpuModel(idle_s=12, load_s=8, **{field: time_s})
        (tmp_path / name).write_text(synthetic.format_smi(gpu.generate_polls(cycles=8, interval_s=1)))
    result = ramp_study.compare(tmp_path / "base", tmp_path / "new")
    assert result.exit_code in ((3,) if base_s == new_s else (1, 3))
    assert all(change.note or change.more_needed for change in result.metrics if change.gate == "open")


def make_node(clocks_mhz, first_id=0, **fields):
    return [
        make_result(
            make_trial_metric("clock.busy", spread_around(mhz, 0.001), "MHz"),
            fingerprint=f"id{index}",
            label=f"gpu{index}",
            **fields,
        )
        for index, mhz in enumerate(clocks_mhz, first_id)
    ]


def test_four_gpus_each_slower_regress():
    assert compare_results(make_node([1980] * 4), make_node([1980 * 0.923] * 4)).exit_code == 1


@pytest.mark.parametrize(("gpu_count", "first_id"), [(8, 0), (64, 0), (64, 100)])
def test_one_slow_gpu_fails_and_is_named(gpu_count, first_id):
    result = compare_results(make_node([1980] * gpu_count), make_node([1980] * (gpu_count - 1) + [990], first_id))
    label = f"gpu{first_id + gpu_count - 1}"
    assert [change.gpu.label for change in result.regressions] == [label]
    assert label in describe_verdict(result)


def test_gpus_that_differ_from_each_other_pass_against_their_own_base():
    assert compare_results(make_node([1980, 1700]), make_node([1980, 1700])).exit_code == 0
    assert compare_results(make_node([1700, 1980, 1980, 1980]), make_node([1700])).exit_code == 0


def test_gpus_of_two_logs_are_matched_by_index():
    base, new = (
        [
            make_result(make_trial_metric("clock.busy", [mhz], "MHz"), source="log", index=index)
            for index, mhz in enumerate(clocks_mhz)
        ]
        for clocks_mhz in ([1980] * 8, [1980] * 3 + [990] + [1980] * 4)
    )
    assert [change.gpu.index for change in compare_results(base, new).regressions] == [3]


def test_gpu_whose_settings_changed_is_compared_with_its_own_base():
    locked = make_node([990], first_id=7, settings=Settings(is_clock_locked=True, locked_clock_mhz=990))
    base, new = (make_node([1980] * count, settings=Settings(is_clock_locked=False)) for count in (8, 7))
    result = compare_results(base, new + locked)
    assert [change.settings for change in result.regressions] == ["clock not fixed → clock fixed at 990 MHz"]
    assert "gpu7" in describe_verdict(result)


def test_runs_with_different_settings_are_not_pooled(base_run, simulate_h100):
    runs = [base_run] + [
        simulate_h100({"[power]": f"[settings]\n{setting}\n[power]"})
        for setting in ("persistence = false", "locked_mhz = 1410")
    ]
    side = ResultSet(base_run.parents[1], [ResultSet.load(run).results[0] for run in runs])
    (model,) = summarise_fleet(side).models
    row = next(row for row in model.metrics if (row.name, row.condition) == ("clock.busy", "default"))
    assert {cell.settings: round(cell.typical.value, -1) for cell in row.cells} == {
        "persistence on, clock not fixed": 1980,
        "persistence off, clock not fixed": 1980,
        "persistence on, clock fixed at 1410 MHz": 1410,
    }
    assert {change.base.runs for change in compare_sides(side, side).result.metrics} == {1}


def test_new_runs_without_base_of_their_settings_keep_gate_open():
    on, off = ({"settings": Settings(persistence=mode)} for mode in (True, False))
    assert compare_results([make_result(**on)], [make_result(**on), make_result(**off)]).exit_code == 3
    assert compare_results([make_result(**on), make_result(**off)], [make_result(**on)]).exit_code == 0


def test_levels_of_a_log_and_a_run_are_not_compared():
    run, log = (
        make_result(make_trial_metric("clock.busy", spread_around(mhz), "MHz"), source=source)
        for mhz, source in ((1980, "hardware"), (1400, "log"))
    )
    result = compare_results(run, log)
    assert (result.exit_code, {change.name for change in result.metrics} & {"clock.busy"}) == (0, set())
    assert len(result.not_compared) == 1


@pytest.mark.parametrize(("bound_s", "is_listed"), [(0.12, False), (0.05, True)])
def test_refresh_bound_differs_only_from_a_period_that_it_excludes(bound_s, is_listed):
    base = make_result(make_trial_metric("nvml.refresh", [0.1]))
    new = make_result(
        make_trial_metric("nvml.refresh", Estimate(status="upper_bound", value=bound_s)), refresh_s=bound_s
    )
    assert bool(compare_results(base, new).differences) == is_listed
