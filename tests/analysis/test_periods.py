import numpy as np
import pytest

from ramp_study.analysis.periods import EventTimes, find_governor_period


def make_event_groups(starts_s, offsets_s, jitter_s=2e-4):
    rng = np.random.default_rng(0)
    return [EventTimes(start_s + offsets_s + rng.normal(0, jitter_s, 3), np.full(3, 1e-5)) for start_s in starts_s]


@pytest.mark.parametrize("period_s", [0.025, 0.2, 1.0])
def test_find_governor_period_finds_a_free_running_timer_and_its_phase(period_s):
    period = find_governor_period(
        make_event_groups(period_s * (0.3 + np.array([0, 14, 29, 41, 57])), period_s * np.array([0, 1, 9]))
    )
    assert period.period_s == pytest.approx(period_s, rel=0.001)
    assert period.get_phase(100.8 * period_s) == pytest.approx(0.5, abs=0.02)


def test_find_governor_period_rejects_events_that_follow_each_start():
    starts_s = np.cumsum(np.random.default_rng(1).uniform(3, 4, 12))
    assert find_governor_period(make_event_groups(starts_s, np.array([0.2, 0.4, 2.0]))) is None
