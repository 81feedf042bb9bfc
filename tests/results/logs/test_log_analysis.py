"""The levels, ramps and verdict of logs with the noise and the loads that real ones have."""

import os

import numpy as np
import pytest

import ramp_study
from ramp_study.analysis.segmentation import compute_sustained_clock_mhz
from ramp_study.analysis.trace import Trace
from ramp_study.report.output import render_report
from tests.results.logs.synthetic import SMI_FIELDS, GpuModel, build_phases, format_smi, is_consistent

SEED_COUNT = int(os.environ.get("RAMP_STUDY_PROPERTY_SEEDS", "6"))
IDLE, HELD, BUSY = (20, 300, 0, 20), (6, 1900, 0, 60), (60, 1900, 100, 300)


@pytest.fixture
def analyse_polls(load_content):
    return lambda polls, *fields, **columns: load_content(format_smi(polls, fields or SMI_FIELDS, **columns))[0]


def list_ramps(gpu):
    return sorted((ramp.name, ramp.count, ramp.from_mhz, ramp.to_mhz) for ramp in gpu.ramps)


def get_main_cause(gpu):
    verdict = gpu.log.verdict
    return verdict.status, verdict.causes[0].cause if verdict.status in ("slowed", "stuck") else verdict.capped_by


def test_desktop_activity_at_the_idle_clock_changes_no_result(analyse_polls):
    desktop = [(3, 345, 30, 25), IDLE] * 6
    gpu = analyse_polls(build_phases(IDLE, *desktop, BUSY, HELD, IDLE))
    assert list_ramps(gpu) == [("ramp_down", 1, 1900, 300), ("ramp_up", 1, 300, 1900)]
    assert (gpu.find_value("clock.busy"), gpu.find_value("load.below_full")) == (1900, 0)


@pytest.mark.parametrize("row_count", [2, 12])
def test_full_clock_is_not_a_higher_boost_without_load(analyse_polls, row_count):
    gpu = analyse_polls(build_phases(IDLE, (row_count, 2010, 0, 60), BUSY, IDLE))
    assert (gpu.log.verdict.full_clock_mhz, gpu.find_value("load.below_full")) == (1900, 0)


def test_jitter_in_one_load_is_no_ramp(analyse_polls):
    rng, offset_mhz, polls = np.random.default_rng(1), 0.0, []
    for poll in build_phases((400, 2400, 99, 200)):
        offset_mhz = 0.6 * offset_mhz + rng.normal(0, 45)
        polls.append(poll._replace(mhz=poll.mhz + 15 * round(offset_mhz / 15)))
    gpu = analyse_polls(polls)
    assert (gpu.ramps, get_main_cause(gpu)) == ([], ("unaffected", None))


def test_ramps_between_different_levels_are_not_averaged(analyse_polls):
    partial = [IDLE, (5, 1000, 40, 80), (4, 1000, 0, 40)]
    gpu = analyse_polls(build_phases(*partial * 4, *[IDLE, BUSY, HELD] * 2))
    assert [(ramp.count, ramp.to_mhz) for ramp in gpu.ramps if ramp.name == "ramp_up"] == [(2, 1900), (4, 1000)]
    assert gpu.get_metric("ramp_up.t90").n == 2


def test_ramp_up_ends_before_a_gradual_thermal_slowdown(analyse_polls):
    drift = [(3, mhz, 100, 250) for mhz in range(1885, 1600, -15)]
    polls = build_phases(IDLE, BUSY, *drift, (150, 1600, 100, 240), IDLE)
    gpu = analyse_polls(polls, **{"temperature.gpu": lambda poll: 70 if poll.mhz == 1900 else 88})
    assert list_ramps(gpu) == [("ramp_down", 1, 1600, 300), ("ramp_up", 1, 300, 1900), ("throttle", 1, 1900, 1600)]
    assert (get_main_cause(gpu), gpu.find_value("throttle.sustained_clock")) == (
        ("slowed", "thermal"),
        pytest.approx(1600, abs=2),
    )


def test_sustained_clock_is_that_of_the_throttled_load_only(analyse_polls):
    gpu = analyse_polls(build_phases(IDLE, (200, 1300, 100, 300), IDLE, BUSY, IDLE))
    assert (gpu.find_value("throttle.sustained_clock"), gpu.find_value("clock.busy")) == (1300, 1300)
    assert get_main_cause(gpu) == ("slowed", "power_cap")
    assert gpu.log.verdict.causes[0].lost_pct == pytest.approx(100 * 200 / 260 * 600 / 1900, abs=0.5)


def test_each_throttle_cycle_under_constant_utilisation_is_counted(analyse_polls):
    cycles = [(12, 1900, 100, 100), (25, 1200, 100, 300)] * 7
    polls = build_phases((100, 1900, 0, 60), *cycles, (100, 1900, 0, 60), interval_s=0.02)
    gpu = analyse_polls([poll._replace(power_w=poll.power_w + index % 3) for index, poll in enumerate(polls)])
    assert list_ramps(gpu) == [("recovery", 7, 1200, 1900), ("throttle", 7, 1900, 1200)]


def test_alternating_clock_is_described_and_not_counted(analyse_polls):
    row_counts = np.random.default_rng(2).geometric(0.5, 120)
    gpu = analyse_polls(
        build_phases(*((count, 900 if index % 2 else 300, 40, 9) for index, count in enumerate(row_counts)))
    )
    assert not gpu.ramps
    assert "alternates between about 300 and 900 MHz" in render_report("log", [gpu])


def test_light_requests_have_a_hold_time(analyse_polls):
    gpu = analyse_polls(build_phases(*[IDLE, (2, 1900, 4, 62), (40, 1900, 0, 60)] * 4, IDLE, interval_s=0.25))
    assert gpu.find_value("ramp_down.hold") == pytest.approx(10, abs=1.5)


def test_rise_at_the_end_of_short_requests_is_a_costly_ramp_up(analyse_polls):
    request = [(80, 300, 0, 20), (3, 300, 100, 40), (1, 1900, 100, 200), (30, 1900, 0, 60)]
    gpu = analyse_polls(build_phases(*request * 6, IDLE, interval_s=0.1))
    assert ("ramp_up", 6, 300, 1900) in list_ramps(gpu)
    assert get_main_cause(gpu) == ("slowed", "ramp_up")


def test_power_only_log_separates_a_held_clock_from_load(analyse_polls):
    polls = build_phases(IDLE, BUSY, (10, 1900, 0, 60), IDLE, interval_s=0.5)
    gpu = analyse_polls(polls, *SMI_FIELDS[:2], "power.draw.instant [W]")
    assert (gpu.find_value("power.held"), gpu.find_value("load.busy")) == (60, pytest.approx(100 * 60 / 110))


def test_verdict_is_capped_where_even_the_highest_clock_is_limited(analyse_polls):
    gpu = analyse_polls(build_phases(IDLE, BUSY, IDLE), **{"enforced.power.limit [W]": lambda _: 300})
    assert (get_main_cause(gpu), gpu.find_value("load.throttled")) == (("capped", "power_cap"), 100)
    assert gpu.log.verdict.max_lost_pct is None


def test_flat_power_under_a_moving_clock_is_a_power_cap(analyse_polls):
    drift = [(2, 1900 - 7 * (step // 5), 100, 350 + 0.1 * (step % 3)) for step in range(30)]
    assert get_main_cause(analyse_polls(build_phases(IDLE, *drift))) == ("capped", "power_cap")


def test_power_shows_load_where_the_clock_idles_somewhat_below_its_peak(analyse_polls):
    polls = build_phases(*[(20, 1500, 0, 30), (40, 2100, 0, 170)] * 2, (20, 1500, 0, 30))
    gpu = analyse_polls(polls, *SMI_FIELDS[:2], "power.draw [W]")
    assert list_ramps(gpu) == [("ramp_down", 2, 2100, 1500), ("ramp_up", 2, 1500, 2100)]


def test_sustained_clock_ends_with_the_final_recovery(analyse_polls):
    gpu = analyse_polls(build_phases(HELD, (40, 900, 100, 300), (20, 1900, 100, 150), HELD))
    assert gpu.find_value("throttle.sustained_clock") == 900


def test_small_response_to_many_loads_is_listed_beside_one_large_rise(analyse_polls):
    gpu = analyse_polls(build_phases(IDLE, *[(12, 1750, 0, 60), (5, 1900, 100, 300)] * 8))
    assert list_ramps(gpu) == [("ramp_down", 7, 1900, 1750), ("ramp_up", 8, 1750, 1900), ("rise", 1, 300, 1750)]


def test_lagging_power_after_a_load_is_not_busy_time_at_a_low_clock(analyse_polls):
    polls = build_phases(*[(20, 1500, 0, 30), (6, 2100, 0, 170), (1, 1500, 0, 110)] * 3, (20, 1500, 0, 30))
    assert analyse_polls(polls, *SMI_FIELDS[:2], "power.draw [W]").find_value("load.below_full") == 0


def test_idle_first_row_is_not_a_spike(analyse_polls):
    gpu = analyse_polls(build_phases((1, 300, 0, 20), *[HELD, (1, 1000, 0, 60)] * 3, HELD))
    assert list_ramps(gpu) == [("rise", 1, 300, 1900)]


@pytest.mark.parametrize("phase", [(30, 900, 25, 40), (1, 1500, 100, 200)])
def test_verdict_is_unknown_for_a_constant_clock_without_sustained_heavy_load(analyse_polls, phase):
    gpu = analyse_polls(build_phases(phase))
    assert (gpu.log.verdict.status, gpu.find_metric("load.below_full")) == ("unknown", None)


def test_held_clock_is_not_the_idle_clock(analyse_polls):
    assert not analyse_polls(build_phases((1, 300, 0, 20), BUSY, (9, 1900, 0, 60))).find_metric("clock.idle")


def test_reliability_limit_at_the_full_clock_is_not_throttling(analyse_polls):
    gpu = analyse_polls(
        build_phases(BUSY), **{"clocks_event_reasons.active": lambda _: "0x400", "clocks.max.sm": lambda _: 3105}
    )
    assert (get_main_cause(gpu), gpu.find_value("load.throttled")) == (("unaffected", None), 0)


def test_verdict_bounds_the_time_that_ramp_ups_really_cost(analyse_polls):
    true_pct = 100 * 0.3 / 3 * (1 - 345 / 1980)
    for interval_s in (0.02, 1):
        gpu = analyse_polls(GpuModel(delay_s=0.3).generate_polls(8, interval_s))
        assert true_pct <= gpu.find_value("load.time_lost") < 90


@pytest.mark.parametrize("columns", [{}, {"clocks.max.sm [MHz]": lambda _: 2100}])
def test_stuck_clock_is_the_headline(analyse_polls, columns):
    gpu = analyse_polls(build_phases(IDLE, (60, 300, 100, 50), IDLE), **columns)
    assert "stuck at 300 MHz" in render_report("log", [gpu]).splitlines()[3]
    assert gpu.find_value("load.below_full") == (100 if columns else None)


def test_snapshot_gives_the_reported_cause(load_content):
    (gpu,) = load_content(
        "clocks.sm, clocks.max.sm, utilization.gpu, clocks_event_reasons.active\n500, 2000, 99, 0x40\n"
    )
    assert (get_main_cause(gpu), gpu.log.verdict.max_lost_pct) == (("slowed", "thermal"), pytest.approx(75))


@pytest.mark.parametrize("stuck_mhz", [300, 1100])
def test_compare_never_reports_a_stuck_gpu_as_improved(tmp_path, stuck_mhz):
    polls = build_phases(*[IDLE, BUSY, HELD] * 4)
    (tmp_path / "base").write_text(format_smi(polls))
    (tmp_path / "new").write_text(format_smi([poll._replace(mhz=stuck_mhz) for poll in polls]))
    result = ramp_study.compare(tmp_path / "base", tmp_path / "new")
    assert result.exit_code == 1
    assert "improved" not in {change.verdict for change in result.metrics if change.unit != "W"}


def add_jitter(poll, rng):
    return poll._replace(mhz=15 * round(poll.mhz * rng.normal(1, 0.02) / 15))


def add_spike(poll, rng):
    return poll._replace(mhz=int(rng.uniform(200, 2200))) if rng.random() < 0.02 else poll


def add_idle_flicker(poll, rng):
    return poll._replace(mhz=int(rng.choice([210, 700]))) if poll.mhz == 345 and rng.random() < 0.1 else poll


def add_background_load(poll, rng):
    return poll._replace(utilisation_pct=min(poll.utilisation_pct + int(rng.integers(1, 10)), 100))


def summarise_main_results(gpu):
    main_ramps = [gpu.find_ramp(name) for name in ("ramp_up", "ramp_down", "throttle", "recovery", "rise", "fall")]
    counts = [(ramp.name, ramp.count) for ramp in main_ramps if ramp]
    levels_mhz = [mhz for ramp in main_ramps if ramp for mhz in (ramp.from_mhz, ramp.to_mhz)]
    levels_mhz += [gpu.find_value("clock.busy"), gpu.find_value("clock.idle"), gpu.log.verdict.full_clock_mhz]
    return counts, levels_mhz, gpu.find_value("load.below_full")


@pytest.mark.parametrize("perturb", [add_jitter, add_spike, add_idle_flicker, add_background_load])
@pytest.mark.parametrize("interval_s", [0.1, 1])
@pytest.mark.parametrize("seed", range(SEED_COUNT))
def test_main_results_are_invariant_to_noise(analyse_polls, perturb, interval_s, seed):
    rng = np.random.default_rng(seed)
    idle_s, load_s, hold_s = interval_s * rng.uniform([60, 40, 12], [90, 80, 25])
    model = GpuModel(
        idle_s=idle_s, load_s=load_s, hold_s=hold_s, throttled_mhz=1400 if seed % 2 and interval_s < 1 else None
    )
    polls = model.generate_polls(4, interval_s, seed=seed)
    counts, levels_mhz, below_full_pct = summarise_main_results(analyse_polls(polls))
    noisy_gpu = analyse_polls([perturb(poll, rng) for poll in polls])
    assert is_consistent(noisy_gpu.get_metric("ramp_down.hold"), hold_s)
    assert summarise_main_results(noisy_gpu) == (
        counts,
        pytest.approx(levels_mhz, rel=0.03, abs=15),
        pytest.approx(below_full_pct, abs=5),
    )


@pytest.mark.parametrize("is_held", [False, True])
def test_sustained_clock_excludes_the_initial_transient_and_weights_by_time(is_held):
    boundaries_s, mhz = np.array([0, 0.2, 1, 3, 3.5, 7, 7.5, 10]), np.array([345, 1980, 1400, 1000, 1400, 1000, 1400.0])
    trace = (
        Trace.from_polls(boundaries_s[:-1], mhz, 0.1) if is_held else Trace(boundaries_s[:-1], boundaries_s[1:], mhz)
    )
    assert compute_sustained_clock_mhz(trace, 0, 10) == pytest.approx(1400 - 400 / 9)
