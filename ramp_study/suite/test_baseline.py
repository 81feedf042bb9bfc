"""With --ramp-baseline, each metric that can fail the gate is one test."""

import pytest

from ramp_study.core.text import escape_unprintable
from ramp_study.report.comparison import describe_change, describe_verdict, list_reasons
from ramp_study.results.comparison.gate import DetailedComparison
from ramp_study.suite.session import GatedMetric, SuiteSession


def pytest_generate_tests(metafunc: pytest.Metafunc) -> None:
    if "gated_metric" in metafunc.fixturenames:
        suite_session = metafunc.config.pluginmanager.get_plugin(SuiteSession.NAME)
        gated_metrics = suite_session.gated_metrics if suite_session else []
        metafunc.parametrize(
            "gated_metric", gated_metrics, ids=[gated_metric.test_id for gated_metric in gated_metrics]
        )


@pytest.fixture
def compared(pytestconfig: pytest.Config) -> DetailedComparison:
    suite_session: SuiteSession | None = pytestconfig.pluginmanager.get_plugin(SuiteSession.NAME)
    if not (suite_session and suite_session.compared):
        pytest.skip("needs --ramp-baseline, and a run to compare with it")
    return suite_session.compared


def _label_source(compared: DetailedComparison, text: str) -> str:
    return escape_unprintable(f"SIMULATED: {text}" if compared.result.source == "simulated" else text)


def test_metric(compared: DetailedComparison, gated_metric: GatedMetric) -> None:
    change = gated_metric.find_change(compared)
    if not change:
        if gated_metric not in compared.uninformative:
            pytest.skip("this run did not measure it")
        return  # neither side has the ramp, or its t90 says the same
    if change.gate == "failed":
        pytest.fail(_label_source(compared, describe_change(change)), pytrace=False)
    if change.verdict == "inconclusive":
        pytest.skip(_label_source(compared, describe_change(change)))


def test_gate(compared: DetailedComparison) -> None:
    result = compared.result
    text = _label_source(compared, " ".join([describe_verdict(result), *list_reasons(result, "see the summary")]))
    if result.verdict == "regressed":
        pytest.fail(text, pytrace=False)
    if result.verdict == "inconclusive":
        pytest.skip(text)
