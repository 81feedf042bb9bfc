import numpy as np
import pytest

from ramp_study.analysis.governor import Bursts, tabulate_periods
from ramp_study.analysis.periods import GovernorPeriod
from ramp_study.analysis.trace import Trace


@pytest.mark.parametrize("late_s", [-0.006, 0.0, 0.015])
def test_tabulate_periods_ignores_a_switch_slightly_off_the_period_boundary(late_s):
    """A real H100 has switched that early and that late."""
    edges_s = np.arange(10, 990) / 1000
    trace = Trace(edges_s[:-1], edges_s[1:], np.where(edges_s[:-1] < 0.6 + late_s, 1980.0, 420.0))
    table = tabulate_periods(trace, Bursts(np.array([0.01]), np.array([0.3])), GovernorPeriod(0.2, 0.0, 0.0, 10))
    assert table.mhz.tolist() == [1980, 1980, 1980, 420, 420]
    assert table.busy == pytest.approx([0.95, 0.5, 0, 0, 0])
