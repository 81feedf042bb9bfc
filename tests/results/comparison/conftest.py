from types import SimpleNamespace

import pytest

from tests.benchmarks import detection
from tests.results.comparison import profiles


@pytest.fixture(scope="session")
def runs(tmp_path_factory):
    """A small detection benchmark, and the directories of its runs."""
    directory = tmp_path_factory.mktemp("pools")
    plan = directory / "ramps.toml"
    plan.write_text(profiles.RAMPS_PLAN)
    results = detection.run_study(directory, str(plan), detection.RAMP_REGRESSIONS, 4, 2, pair_count=8, seed=1)
    return SimpleNamespace(
        results=results,
        plan=plan,
        pool=directory / "same",
        base=directory / "same/1",
        again=directory / "same/2",
        slower=directory / "slower-ramp-up/5",
        profile=directory / "same/gpu.toml",
        slower_profile=directory / "slower-ramp-up/gpu.toml",
    )
