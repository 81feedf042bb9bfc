"""Each case of each experiment, under each condition, is one test."""

from collections.abc import Callable

import pytest

from ramp_study.experiments.checks import find_problems
from ramp_study.runner.options import RunOptions, ScheduledCase, make_run_schedule
from ramp_study.suite.session import SuiteSession


def pytest_generate_tests(metafunc: pytest.Metafunc) -> None:
    suite_session = metafunc.config.pluginmanager.get_plugin(SuiteSession.NAME)
    run_schedule = suite_session.run_schedule if suite_session else make_run_schedule(RunOptions(seed=0))
    # -k cannot match "=".
    ids = [f"{scheduled.condition.name.replace('=', '-')}-{scheduled.case.name}" for scheduled in run_schedule.cases]
    metafunc.parametrize("scheduled", run_schedule.cases, ids=ids)


@pytest.fixture(scope="session")
def suite_session(
    pytestconfig: pytest.Config, record_testsuite_property: Callable[[str, object], None]
) -> SuiteSession:
    plugin: SuiteSession | None = pytestconfig.pluginmanager.get_plugin(SuiteSession.NAME)
    if not plugin:
        pytest.skip("needs --run-hardware, or --simulate PROFILE")
    record_testsuite_property("ramp_study.source", "simulated" if plugin.run_schedule.options.simulate else "hardware")
    record_testsuite_property("ramp_study.seed", plugin.run_schedule.seed)
    return plugin


def test_case(suite_session: SuiteSession, scheduled: ScheduledCase) -> None:
    """The traces are valid, the two sensors agree, and the condition is in force."""
    condition_data = suite_session.measure(scheduled)
    problems = find_problems(condition_data, scheduled.case.name)
    assert not problems, "\n".join(problems)
    if not condition_data.list_trials(scheduled.case.name):
        pytest.skip("nothing to measure: the clock does not ramp here, or earlier trials have settled this")
