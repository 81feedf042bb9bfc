import numpy as np
from hypothesis import given, settings
from hypothesis import strategies as st

from ramp_study.backends.cycle_samples import align_timers


@settings(derandomize=True, deadline=None, max_examples=40)
@given(seed=st.integers(0, 1000), drift_ppm=st.integers(-500, 500), launch_count=st.integers(2, 500))
def test_align_timers_error_bounds_the_true_error(seed, drift_ppm, launch_count):
    rng = np.random.default_rng(seed)
    first_ns = np.cumsum(rng.integers(1_000_000, 10_000_000, launch_count))
    last_ns = first_ns + 20_000
    submitted_ns, collected_ns = (
        first_ns - 4000 - rng.integers(0, 50_000, launch_count),
        last_ns + rng.integers(4000, 9000, launch_count),
    )

    def to_timer_ns(host_ns):
        return 1_700_000_000_000_000_000 + host_ns + (host_ns * drift_ppm // 1_000_000)

    alignment = align_timers(submitted_ns, to_timer_ns(first_ns), to_timer_ns(last_ns), collected_ns)
    assert np.abs(alignment.to_host_ns(to_timer_ns(first_ns)) - first_ns).max() <= alignment.error_ns < 60_000


def test_align_timers_reports_a_large_error_for_a_timer_jump():
    host_ns = np.arange(1, 101) * 1_000_000
    timer_ns = host_ns + 5_000_000 * (host_ns > 50_000_000)
    assert align_timers(host_ns - 5000, timer_ns, timer_ns, host_ns + 5000).error_ns > 1_000_000
