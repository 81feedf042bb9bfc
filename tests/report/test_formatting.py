import pytest

from ramp_study.core.metric import Metric
from ramp_study.report.formatting import format_estimate, format_metric_title, get_ramp_title


@pytest.mark.parametrize(
    ("unit", "status", "value", "low", "high", "expected"),
    [
        ("s", "measured", 0.2536, 0.2452, 0.262, "254 ± 8 ms"),
        ("s", "measured", 1.8268, 1.8228, 1.8308, "1.83 ± 0.01 s"),
        ("s", "measured", 0.99999, 0.9, 1.09998, "1.00 ± 0.10 s"),
        ("s", "measured", 0.000867, 0.000836, 0.000898, "867 ± 31 µs"),
        ("s", "measured", 0.197, 0.0, 0.827, "197 ± 630 ms"),
        ("s", "measured", 0.2, None, None, "200 ms"),
        ("MHz", "measured", 1321.4, 1309.0, 1333.8, "1321 ± 12 MHz"),
        ("%", "measured", 41.0, 35.0, 52.0, "41% (35 to 52%)"),
        ("GB/s", "measured", 2.5, 2.25, 2.75, "2.50 ± 0.25 GB/s"),
        ("", "measured", 0.004, 0.003, 0.005, "0.0040 ± 0.0010"),
        ("s", "upper_bound", 0.0875, None, None, "< 87.5 ms"),
        ("s", "lower_bound", 8.0, None, None, "> 8 s"),
        ("s", "absent", None, None, None, "none"),
    ],
)
def test_format_estimate_gives_value_and_ci_at_one_precision(unit, status, value, low, high, expected):
    assert format_estimate(Metric(name="x", unit=unit, status=status, value=value, low=low, high=high)) == expected


def test_titles_of_unregistered_metrics_and_ramps_are_their_names():
    metric = Metric(name="wake.t90", unit="s", status="absent", workload="copy", domain="memory", gap_s=2.0)
    assert format_metric_title(metric) == "wake.t90 (memory clock, copy, 2 s gap)"
    assert get_ramp_title("wake") == "wake"
