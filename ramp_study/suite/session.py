"""One run, and its comparison with a baseline, for the length of a pytest session."""

import sys
from collections.abc import Iterator
from contextlib import ExitStack
from functools import cached_property
from pathlib import Path
from typing import NamedTuple, cast

import pytest

from ramp_study.api import ProgressTracker
from ramp_study.backends.settings.changes import SettingRefusedError
from ramp_study.core.errors import ERROR_EXIT_CODE, InputError, RampStudyError, describe_error
from ramp_study.core.plan import BUILT_IN_PLANS
from ramp_study.core.streams import GuardedStream
from ramp_study.core.text import print_to_stderr
from ramp_study.experiments.base import ConditionData, format_duration_id, format_workload_id
from ramp_study.report.output import ReportFile, render_report
from ramp_study.results.comparison.aggregation import Margins, MetricKey, collect_readings
from ramp_study.results.comparison.gate import DetailedComparison, compare_sides
from ramp_study.results.comparison.result import EXIT_CODES, Change
from ramp_study.results.comparison.sides import ResultSet, check_comparable
from ramp_study.results.result import GpuResult
from ramp_study.results.run_analysis import analyse_run
from ramp_study.runner.options import RunSchedule, ScheduledCase
from ramp_study.runner.runner import ProgressListener, Runner, open_session, start_runner


class GatedMetric(NamedTuple):
    """A metric that can fail the gate."""

    condition: str
    key: MetricKey

    @property
    def test_id(self) -> str:
        key = self.key
        parts = [self.condition.replace("=", "-"), key.name]
        if key.workload:
            parts.append(format_workload_id(key.workload))
        if key.domain == "memory":
            parts.append("memory")
        for label, duration_s in (("gap", key.gap_s), ("busy", key.busy_s)):
            if duration_s is not None:
                parts.append(label + format_duration_id(duration_s))
        return "-".join(parts)

    def find_change(self, compared: DetailedComparison) -> Change | None:
        """Return this metric's worst change, among the pooled one and those of single GPUs."""
        pairs = zip(compared.inputs, compared.result.metrics, strict=True)
        changes = [change for comparison, change in pairs if (comparison.condition, comparison.key) == self]
        return max(changes, key=lambda change: (change.gate == "failed", change.gate == "open"), default=None)


class Baseline:
    """The results to compare with. They are validated before the GPU is opened."""

    def __init__(self, path: Path, margins: list[str], is_simulated: bool) -> None:
        self._margins = Margins(margins)
        self._result_set = ResultSet.load(path)
        check_comparable(self._result_set, is_simulated)
        self._margins.check_patterns(metric for result in self._result_set.results for metric in result.metrics)

    @property
    def plan(self) -> str | None:
        """The name of the baseline's plan, if that is a built-in one."""
        names = {result.environment.plan and result.environment.plan.name for result in self._result_set.results}
        return next((name for name in BUILT_IN_PLANS if names == {name}), None)

    def list_gated_metrics(self, run_schedule: RunSchedule) -> list[GatedMetric]:
        measured, requested = (
            self._result_set.measured_conditions,
            {scheduled.condition.name for scheduled in run_schedule.cases},
        )
        if requested.isdisjoint(measured):
            raise InputError(
                f"the baseline {self._result_set.path} measured {', '.join(measured)}, and this run would measure "
                "none of them; choose one with --ramp-condition"
            )
        has_logs = any(result.source == "log" for result in self._result_set.results)
        return [
            GatedMetric(condition, key)
            for condition in filter(requested.__contains__, measured)
            for key, readings in collect_readings(self._result_set.results, condition, has_logs).items()
            if readings[0].spec.worse
            if key.name.endswith((".t90", ".hold")) or any(reading.is_present for reading in readings)
        ]

    def compare(self, result: GpuResult) -> DetailedComparison:
        return compare_sides(self._result_set, ResultSet(result.path, [result]), self._margins)


class SuiteSession:
    """The pytest plugin that orders the suite's tests, measures their cases and reports the run."""

    NAME = "ramp_study.session"

    def __init__(self, run_schedule: RunSchedule, config: pytest.Config, baseline: Baseline | None = None) -> None:
        self.run_schedule, self._config, self._baseline = run_schedule, config, baseline
        self.gated_metrics = baseline.list_gated_metrics(run_schedule) if baseline else []
        self._selected: list[ScheduledCase] = []
        self._runner: Runner | None = None
        self._cleanup = ExitStack()
        self._failure: str | None = None
        self._tracker = ProgressTracker(())
        self._summary_lines: list[str] = []

    def measure(self, scheduled: ScheduledCase) -> ConditionData:
        """Measure a case. Skip the test if its condition is unavailable, and fail it on a GPU error."""
        if self._failure:
            pytest.skip(f"the run has stopped: {self._failure}")
        try:
            if not self._runner:
                gpu = self._cleanup.enter_context(open_session(self.run_schedule))
                self._runner = start_runner(
                    self.run_schedule, self._selected, gpu, ProgressListener(self._report_progress, self._print_line)
                )
                self._tracker = ProgressTracker(self._runner.run.manifest.cases, self.run_schedule.finished_keys)
            self._runner.measure(scheduled)
            return self._runner.get_condition_data(scheduled.condition)
        except SettingRefusedError as error:
            pytest.skip(f"{scheduled.condition.name} is {error.skip_reason}: {error}")
        except RampStudyError as error:
            self._failure = str(error)
        pytest.fail(self._failure, pytrace=False)

    def release_gpu(self) -> None:
        """End the run's use of the GPU and restore its settings. Skip the test if the run has stopped."""
        if self._failure:
            pytest.skip(f"the run has stopped: {self._failure}")
        self._cleanup.close()

    @cached_property
    def _result(self) -> GpuResult | None:
        """The analysis of the finished run. The GPU is released first, so that its settings are restored early."""
        self._cleanup.close()
        return analyse_run(self._runner.run, self._runner.directory.path) if self._runner else None

    @cached_property
    def compared(self) -> DetailedComparison | None:
        if not (self._baseline and self._runner and self._result and self._result.metrics):
            return None
        return self._baseline.compare(self._result)

    def _report_progress(self, scheduled: ScheduledCase, left_s: float | None) -> None:
        if line := self._tracker.format_log_line(scheduled.key, left_s):
            self._print_line(line)

    def _print_line(self, line: str) -> None:
        plugins = self._config.pluginmanager
        reporter, capture = plugins.get_plugin("terminalreporter"), plugins.get_plugin("capturemanager")
        if reporter and capture and self._config.get_verbosity() >= 0:
            with capture.global_and_fixture_disabled():
                reporter.write(f"\n{line} ", flush=True)

    def pytest_report_header(self) -> str:
        source = "SIMULATED GPU" if self.run_schedule.options.simulate else "real GPU"
        return f"ramp_study: {source}, plan {self.run_schedule.plan.name}, seed {self.run_schedule.seed}"

    @pytest.hookimpl(wrapper=True)
    def pytest_collection_modifyitems(self, items: list[pytest.Item]) -> Iterator[None]:
        yield
        cases_by_test: dict[pytest.Item, ScheduledCase] = {
            test: cast(ScheduledCase, test.callspec.params["scheduled"])
            for test in items
            if isinstance(test, pytest.Function) and _is_in_file(test, "test_gpu.py")
        }
        later_tests = [test for test in items if _is_in_file(test, "test_baseline.py")]
        later_tests += [test for test in items if _is_in_file(test, "test_profiling.py")]
        self._config.hook.pytest_deselected(
            items=[test for test in items if test not in cases_by_test and test not in later_tests]
        )
        # The stored seed decides the order, even if another plugin shuffled the tests.
        items[:] = sorted(cases_by_test, key=lambda test: self.run_schedule.cases.index(cases_by_test[test]))
        self._selected = [cases_by_test[test] for test in items]
        items += later_tests

    def pytest_sessionfinish(self, session: pytest.Session) -> None:
        try:
            if (result := self._result) and self._runner:
                directory = self._runner.directory
                self._summary_lines.append(render_report("run", result))
                ReportFile("run", directory.report_path).write(result)
                self._summary_lines.append(f"\nReport: {directory.report_path}")
                if result.partial:
                    self._summary_lines.append(f"To finish it, add --ramp-resume --ramp-out={directory.path}")
            if self._baseline and not self._config.option.collectonly:
                exit_code = self._report_comparison()
                session.exitstatus = session.exitstatus or exit_code
        except RampStudyError as error:
            self._summary_lines.append(f"ramp_study: {error}")
            session.exitstatus = session.exitstatus or pytest.ExitCode.TESTS_FAILED

    def _report_comparison(self) -> int:
        """Return the exit code of `compare`, which applies even if -k deselected the baseline's tests."""
        if not (self.compared and self._runner):
            self._summary_lines.append("Nothing was measured, so nothing is compared with the baseline.")
            return EXIT_CODES["inconclusive"]
        path = self._runner.directory.path / "comparison.html"
        self._summary_lines += ["", render_report("comparison", self.compared)]
        ReportFile("comparison", path).write(self.compared)
        self._summary_lines.append(f"\nComparison: {path}")
        return self.compared.result.exit_code

    def pytest_terminal_summary(self, terminalreporter: pytest.TerminalReporter) -> None:
        if self._summary_lines:
            terminalreporter.section("ramp_study")
            terminalreporter.write_line("\n".join(self._summary_lines))


def _is_in_file(test: pytest.Item, file_name: str) -> bool:
    return test.path == Path(__file__).with_name(file_name)


class ExitCodePlugin:
    """Exits 1 only for a failed check or a regression, and 3 only for an inconclusive comparison."""

    def __init__(self, suite_session: SuiteSession, config: pytest.Config) -> None:
        """Construct this before pytest's terminal reporter, which keeps the `sys.stdout` that it finds."""
        self._suite_session, self._has_failed_verdict = suite_session, False
        self._stdout = GuardedStream(sys.stdout)
        patch = pytest.MonkeyPatch()
        patch.setattr(sys, "stdout", self._stdout)
        config.add_cleanup(patch.undo)
        config.add_cleanup(self._stdout.flush)

    def pytest_runtest_makereport(self, item: pytest.Item, call: pytest.CallInfo[None]) -> None:
        """A verdict is an assertion in the test module itself. Any other failure means that the run has stopped."""
        if (failure := call.excinfo) and failure.errisinstance((AssertionError, pytest.fail.Exception)):
            self._has_failed_verdict |= failure.traceback.filter(failure)[-1].path == item.path

    @pytest.hookimpl(wrapper=True, tryfirst=True)
    def pytest_sessionfinish(self, session: pytest.Session) -> Iterator[None]:
        is_internal_error = session.exitstatus == pytest.ExitCode.INTERNAL_ERROR
        try:
            yield
            has_no_verdict = session.exitstatus == pytest.ExitCode.TESTS_FAILED and not self._is_verdict_failed()
            message = self._stdout.flush_and_describe_error()
        except Exception as error:
            has_no_verdict, message = True, describe_error(error)
        if message:
            print_to_stderr(f"ramp_study: {message}")
        if message or has_no_verdict or is_internal_error:
            session.exitstatus = ERROR_EXIT_CODE

    def _is_verdict_failed(self) -> bool:
        if self._has_failed_verdict:
            return True
        compared = self._suite_session.compared  # -k may have deselected its tests
        return compared is not None and compared.result.exit_code == pytest.ExitCode.TESTS_FAILED
