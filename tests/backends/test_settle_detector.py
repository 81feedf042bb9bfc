import numpy as np
import pytest

from ramp_study.backends.executor import SettleDetector
from ramp_study.core.schedule import SettleRule


@pytest.mark.parametrize(
    ("clock", "outcome", "end_s"),
    [
        (lambda t_s: 345 if t_s < 0.25 else 1980, "reached", 0.28),
        (lambda t_s: 345 if t_s < 0.25 else 1700, "steady", 1.35),
        (lambda t_s: 345, "unmoved", 3),
        (lambda t_s: 345 + 100 * t_s, "timeout", 10),
        (lambda t_s: 1980 if 0.2 < t_s < 0.215 or t_s > 0.5 else 345, "reached", 0.54),
    ],
)
def test_settle_detector_ends_the_wait_as_soon_as_the_clock_allows(clock, outcome, end_s):
    detector = SettleDetector(SettleRule(sm_mhz=1980, no_change_timeout_s=3, timeout_s=10), is_rising=True)
    for t_s in np.arange(0, 20, 0.01):
        detector.add_reading(t_s, clock(t_s), None)
        if detector.outcome:
            break
    assert (detector.outcome, t_s) == (outcome, pytest.approx(end_s, abs=0.021))
