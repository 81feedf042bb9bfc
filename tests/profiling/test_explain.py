import json

import pytest

from ramp_study import RampStudyError
from ramp_study.profiling.explain import Explainer, validate_gaps_s
from ramp_study.report.output import to_json
from tests.profiling.simulated_caller import SimulatedCaller


def run_explainer(gpu, function, gaps_s, between=None, first_calls_s=()):
    explainer = Explainer(gpu, function, between, repeats=4)
    for _ in explainer.run(gaps_s):
        pass
    explanation = explainer.build_explanation(first_calls_s)
    for scenario in explanation.scenarios:
        assert sum(part.value_s for part in scenario.parts.values()) == pytest.approx(scenario.extra.value_s)
    return explanation


def get_fraction(scenario, *causes):
    return sum(scenario.parts[cause].value_s for cause in causes) / scenario.extra.value_s


def get_scenario(explanation, kind, gap_s=None):
    (scenario,) = (scenario for scenario in explanation.scenarios if (scenario.kind, scenario.gap_s) == (kind, gap_s))
    return scenario


@pytest.fixture(scope="module")
def clock_bound():
    gpu = SimulatedCaller(no_boost=True)
    return run_explainer(gpu, lambda: gpu.run_kernel(0.004), [0.2, 3.0])


def test_explain_attributes_a_compute_kernel_after_a_long_gap_to_the_sm_clock(clock_bound):
    after_gap = get_scenario(clock_bound, "single gap", 3.0)
    assert (clock_bound.clocks, after_gap.cause) == ("yes", "sm clock")
    assert after_gap.parts["sm clock"].value_s == pytest.approx(0.004 * (1980 / 345 - 1), rel=0.01)
    assert after_gap.sm_mhz == pytest.approx(345, abs=5)


def test_explain_finds_a_clock_that_falls_only_under_periodic_calls(clock_bound):
    assert get_scenario(clock_bound, "single gap", 0.2).clocks == "no"
    assert get_fraction(get_scenario(clock_bound, "periodic", 0.2), "sm clock") > 0.95


def test_explain_measures_the_gain_and_power_of_remedies(clock_bound):
    ahead, keep = clock_bound.remedies
    assert ahead.latency.value_s < 0.0042
    assert 0.15 < ahead.ahead_s < 0.45
    assert keep.latency.value_s < 0.0044
    assert 0.08 < keep.duty < 0.25
    # The profile draws 72 W at the floor, where this traffic sits, and 120 W at the ceiling.
    assert 20 < ahead.extra_power_w < keep.extra_power_w == pytest.approx(120 - 72, abs=3)
    assert "-lgc 1980,1980   undo: nvidia-smi -i 0 -rgc" in str(clock_bound)


def test_explanation_encodes_as_json_and_notes_unmeasured_start_up(clock_bound):
    assert json.loads(to_json(clock_bound))["scenarios"][-1]["parts"]["sm clock"]["low_s"] > 0
    assert "start-up was not measured" in str(clock_bound)


def test_explain_attributes_a_short_kernel_at_a_full_clock_to_the_host():
    gpu = SimulatedCaller()
    explanation = run_explainer(gpu, lambda: gpu.run_kernel(20e-6), [1.0])
    assert explanation.clocks == "no"
    assert all(get_fraction(scenario, "host") > 0.95 for scenario in explanation.scenarios)
    assert [remedy.name for remedy in explanation.remedies] == ["warm ahead"]
    assert not explanation.commands


def test_explain_rejects_a_low_clock_for_work_that_does_not_depend_on_it():
    gpu = SimulatedCaller(no_boost=True)
    explanation = run_explainer(gpu, lambda: gpu.run_kernel(0, fixed_s=0.001), [3.0])
    assert (explanation.clocks, explanation.scenarios[0].cause) == ("no", "host")
    assert explanation.scenarios[0].sm_mhz < 400


def test_explain_splits_a_slow_host_and_a_low_clock():
    gpu, called_ns = SimulatedCaller(no_boost=True), [0]

    def connect_and_launch():
        if gpu.get_time_ns() - called_ns[0] > 2e9:
            gpu.run_on_host(0.02)
        called_ns[0] = gpu.get_time_ns()
        gpu.run_kernel(0.004)
        gpu.synchronize()

    (scenario,) = run_explainer(gpu, connect_and_launch, [3.0]).scenarios
    assert scenario.clocks == "partly"
    assert scenario.parts["host"].value_s == pytest.approx(0.02, rel=0.1)


@pytest.mark.parametrize(("evicts", "cause"), [(True, "cache"), (False, None)])
def test_explain_attributes_to_the_cache_only_after_an_eviction(evicts, cause):
    gpu = SimulatedCaller()
    between = gpu.flush_l2 if evicts else None
    scenario = run_explainer(gpu, lambda: gpu.run_kernel(0.01, cold_cache_s=0.006), [0.2], between).scenarios[0]
    assert scenario.cause == cause
    assert scenario.parts["cache"].value_s == pytest.approx(0.006 if evicts else 0, abs=3e-4)


def test_explain_leaves_uncontrolled_time_unexplained():
    gpu, called_ns = SimulatedCaller(), [0]

    def launch_with_page_faults():
        was_idle, called_ns[0] = gpu.get_time_ns() - called_ns[0] > 1e8, gpu.get_time_ns()
        gpu.run_kernel(0.001, fixed_s=0.005 if was_idle else 0)

    assert get_fraction(run_explainer(gpu, launch_with_page_faults, [0.5]).scenarios[0], "unexplained") > 0.9


def test_explain_attributes_a_slow_first_call_to_start_up():
    gpu = SimulatedCaller()
    first = run_explainer(gpu, lambda: gpu.run_kernel(0.001), [0.2], first_calls_s=[0.41, 0.4, 0.42]).scenarios[0]
    assert (first.kind, first.cause, first.clocks) == ("first call", "start-up", "no")
    assert first.parts["start-up"].low_s < 0.409 < first.parts["start-up"].high_s


def test_explain_cannot_rule_out_the_clock_for_a_first_call_from_short_gaps():
    gpu = SimulatedCaller()
    first = run_explainer(gpu, lambda: gpu.run_kernel(0.1), [0.2], first_calls_s=[0.41, 0.4, 0.42]).scenarios[0]
    assert first.clocks == "cannot tell"


def test_explain_gives_wide_intervals_to_clocks_that_fall_together():
    gpu = SimulatedCaller("geforce")
    (scenario,) = run_explainer(gpu, lambda: gpu.run_kernel(0.002), [25.0]).scenarios[:1]
    assert scenario.clocks == "yes"
    assert scenario.parts["memory clock"].low_s < 1e-4
    assert scenario.parts["sm clock"].high_s > 0.95 * scenario.extra.value_s


@pytest.mark.parametrize(
    ("gaps", "repeats", "cause"),
    [("3", 5, "not a duration"), (4000, 5, "outside"), ([], 5, "not 0"), (1, 1, "2 to")],
)
def test_validate_gaps_names_the_invalid_argument(gaps, repeats, cause):
    with pytest.raises(RampStudyError, match=cause):
        validate_gaps_s(gaps, repeats)


def test_explain_measures_remedy_power_against_idle_traffic_for_a_long_gap():
    gpu = SimulatedCaller(no_boost=True)
    ahead, keep = run_explainer(gpu, lambda: gpu.run_kernel(0.004), [3.0]).remedies
    assert 20 < ahead.extra_power_w < keep.extra_power_w == pytest.approx(120 - 72, abs=3)
