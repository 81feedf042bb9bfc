"""User experiments: the example of docs/extending.md, installed and registered, and experiments with defects."""

import json
import os
import re
import shutil
import tomllib
from contextlib import ExitStack
from dataclasses import replace
from pathlib import Path

import pytest

import ramp_study
from ramp_study.core.errors import InputError
from ramp_study.experiments import base, registry
from ramp_study.results import loader
from ramp_study.runner.options import RunOptions, make_run_schedule
from tests.runner.simulation import run_cli
from tests.simulated_runs import measure_plan, run_command, write_profile

PAGE = (Path(__file__).parents[2] / "docs/extending.md").read_text(encoding="utf-8")
MODULE, PLAN, PYPROJECT, CONFTEST = re.findall(
    r"```\w+\n(.*?)```", PAGE.partition("## Your own experiment")[2], re.DOTALL
)
SUITE = ("--pyargs", "ramp_study.suite", "-p", "no:cacheprovider", "--ramp-plan=plan.toml", "--ramp-seed=1", "-v")
NO_BOOST = {"conditions": ("no-boost",)}


def install(site_directory, module=MODULE, pyproject=PYPROJECT):
    """Lay out a distribution as pip does."""
    (metadata := site_directory / "wake-1.0.dist-info").mkdir(parents=True)
    (metadata / "METADATA").write_text("Metadata-Version: 2.1\nName: wake\nVersion: 1.0\n")
    ((group, entries),) = tomllib.loads(pyproject)["project"]["entry-points"].items()
    (metadata / "entry_points.txt").write_text("\n".join([f"[{group}]", *map(" = ".join, entries.items())]))
    (site_directory / "wake_experiment.py").write_text(module)
    return os.environ | {"PYTHONPATH": os.pathsep.join([str(site_directory), os.environ.get("PYTHONPATH", "")])}


@pytest.fixture(scope="module")
def example():
    namespace = {"__name__": "wake_experiment"}
    exec(MODULE, namespace)
    return namespace["EXPERIMENT"]


@pytest.fixture
def register():
    with ExitStack() as cleanup:
        yield lambda experiment: cleanup.callback(registry.register_experiment(experiment, "a test"))


@pytest.fixture(scope="module")
def runs(tmp_path_factory, example):
    """`base` and `slow`, whose GPU has a lower clock, measured with the example and left without it."""
    directory, unregister = tmp_path_factory.mktemp("wake"), registry.register_experiment(example, "a test")
    for name, ceiling_mhz in (("base", 1980), ("slow", 900)):
        (directory / name).mkdir()
        profile = write_profile(directory / name / "gpu.toml", governor={"ceiling_mhz": ceiling_mhz})
        measure_plan(directory / name, PLAN, profile, **NO_BOOST)
    unregister()
    return directory


def test_entry_point_experiment_is_measured_and_reported(tmp_path):
    environment = install(tmp_path / "site")
    (tmp_path / "plan.toml").write_text(PLAN)
    options = ("--simulate=h100", "--plan=plan.toml", "--condition=no-boost", "--out=run")
    result = run_command("run", *options, cwd=tmp_path, env=environment)
    assert result.returncode == 0, result.stderr
    report = (tmp_path / "run/report.html").read_text(encoding="utf-8")
    assert ("Wake from idle" in report, "Mean clock after waking" in report) == (True, True)
    section = json.loads((tmp_path / "run/manifest.json").read_text())["plan"]["user_sections"]["wake"]
    assert section == {"workload": "copy", "load_s": 0.8, "repeats": 6}


def test_entry_point_experiment_gates_runs_that_workers_load(tmp_path, runs):
    for index in range(loader._MIN_RUNS_FOR_PROCESSES):
        for name in ("base", "slow"):
            shutil.copytree(runs / name / "run", tmp_path / name / str(index))
    result = run_command("compare", "base", "slow", "--json", cwd=tmp_path, env=install(tmp_path / "site"))
    changes = json.loads(result.stdout)["metrics"]
    assert "wake.mean_clock" in {change["name"] for change in changes if change["gate"] == "failed"}


def test_conftest_experiment_is_a_pytest_case_and_gates(pytester, runs):
    pytester.makeconftest(CONFTEST)
    pytester.makepyfile(wake_experiment=MODULE)
    pytester.makefile(".toml", plan=PLAN)
    options = (
        f"--simulate={runs / 'slow/gpu.toml'}",
        f"--ramp-baseline={runs / 'base/run'}",
        "--ramp-condition=no-boost",
    )
    result = pytester.runpytest_subprocess(*SUITE, *options, "--ramp-out=run")
    assert result.ret == 1
    result.stdout.fnmatch_lines_random(["*no-boost-wake-from-idle?*", "FAILED*no-boost-wake.mean_clock*"])
    assert "Wake from idle" in (pytester.path / "run/report.html").read_text(encoding="utf-8")


def test_conftest_hook_is_accepted_where_the_suite_is_not_the_target(pytester):
    pytester.makeconftest(CONFTEST)
    pytester.makepyfile("def test_other(): pass")
    pytester.runpytest().assert_outcomes(passed=1)


def test_registered_experiment_is_seen_in_a_directory_large_enough_for_workers(runs, example, register, monkeypatch):
    register(example)
    monkeypatch.setattr(loader, "_MIN_RUNS_FOR_PROCESSES", 2)
    for result in loader.load_results(runs):
        t90 = result.get_metric("wake.t90")
        assert (result.notes, t90.n, 0.1 < t90.value < 0.36) == ([], 6, True)


def test_run_opens_without_its_experiment_and_says_what_is_missing(runs):
    (result,) = loader.load_results(runs / "base/run")
    assert result.find_value("ramp_up.t90", "no-boost")
    assert not [metric for metric in result.metrics if metric.name.startswith("wake")]
    assert "The metrics of the experiment wake are not shown" in " ".join(run_cli("show", result.path).stdout.split())


def test_comparison_cannot_pass_without_the_experiment(runs, example, register):
    comparison = ramp_study.compare(runs / "base/run", runs / "base/run", "100%")
    assert comparison.exit_code == 3
    assert "experiment wake cannot be computed" in comparison.obstacles[0]
    register(example)
    assert ramp_study.compare(runs / "base/run", runs / "base/run", "100%").exit_code == 0


def test_resume_needs_the_experiment(runs):
    with pytest.raises(InputError, match=r"cannot resume .* its experiment wake"):
        make_run_schedule(RunOptions(output_directory=runs / "base/run", resume=True))


def test_experiment_runs_only_if_the_plan_has_its_section(example, register):
    register(example)
    assert not [scheduled for scheduled in make_run_schedule(RunOptions()).cases if "wake" in scheduled.key]


@pytest.mark.parametrize(
    ("plan", "message"),
    [
        ("[wkae]", "unknown section `wkae`"),
        ("[user_sections.wake]", "unknown section `user_sections`"),
        ("wake = 1", r"`wake` must be a section"),
        ("wake.repets = 1", r"\[wake\]: unknown field `repets`"),
        ("wake.repeats = 'x'", r"\[wake\]: Expected `int`.*repeats"),
        ("wake.load = 1", r"\[wake\]: load: '1' is not a duration"),
        ("wake.load_s = 1", r"\[wake\]: unknown key load_s"),
        ("wake.workload = 'sort'", r"unknown workload 'sort'.*at wake.workload"),
        ("wake.workload = 'missing.py:step'", r"cannot read .*missing.py"),
    ],
)
def test_plan_with_an_invalid_section_is_rejected(tmp_path, example, register, plan, message):
    register(example)
    with pytest.raises(InputError, match=f"plan.toml: .*{message}"):
        measure_plan(tmp_path, plan)


def make_case_lister(*schedules, name="wake", **fields):
    return lambda plan: [base.Case(name, lambda condition_data, rng: schedules, **fields)]


def analyse_as(name, unit):
    return lambda condition_data: [base.make_metric(name, unit, base.estimate_mean([1]))]


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"section_type": dict}, "section_type must be"),
        ({"metric_specs": [base.MetricSpec("ramp_up.t50", "s", "")]}, "ramp_up.t50 is reserved"),
        ({"metric_specs": 2 * base.declare_ramp("wake", "")}, "wake.delay is declared twice"),
        ({"list_cases": lambda plan: 1 / 0}, "ZeroDivisionError"),
        ({"list_cases": make_case_lister(name="idle-ramp-spin")}, "case name 'idle-ramp-spin' must be wake"),
        ({"list_cases": make_case_lister(name="wake-a/b")}, "case name 'wake-a/b' must be wake"),
        ({"list_cases": make_case_lister(prerequisites=("wake",))}, "is not among its earlier cases"),
        ({"list_cases": make_case_lister(base.Schedule(()))}, "not a Schedule with at least one step"),
        ({"list_cases": make_case_lister(base.Schedule((base.Idle(duration_s="1s"),)))}, "Expected `float`"),
        ({"list_cases": make_case_lister(base.Schedule((base.Work(workload="x", duration_s=1),)))}, "unknown workload"),
        ({"analyse": lambda condition_data: {}["key"]}, "KeyError: 'key'"),
        ({"analyse": lambda condition_data: [1.0]}, "yielded a float"),
        ({"analyse": analyse_as("wake.meen_clock", "MHz")}, "do not declare wake.meen_clock"),
        ({"analyse": analyse_as("wake.mean_clock", "GHz")}, "do not declare wake.mean_clock in 'GHz'"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_defective_experiment_gives_an_error_that_names_it(tmp_path, example, register, changes, message):
    with pytest.raises(InputError, match=rf"the experiment wake \(a test\) failed: .*{message}"):  # noqa: PT012
        register(replace(example, **changes))
        measure_plan(tmp_path, "wake.repeats = 1", conditions=("default",))


@pytest.mark.parametrize("name", ["idle", "lock", "Wake", "wake-up"])
def test_experiment_with_a_reserved_or_malformed_name_is_rejected(example, register, name):
    with pytest.raises(InputError, match=f"the experiment {name} .*its name"):
        register(replace(example, name=name))


def test_metric_spec_rejects_a_direction_that_could_never_fail_the_gate():
    with pytest.raises(InputError, match="worse must be"):
        base.MetricSpec("wake.clock", "MHz", "", worse="low")


@pytest.mark.parametrize(
    ("module", "message"),
    [
        ("import no_such_module", "ModuleNotFoundError"),
        ("EXPERIMENT = 1", "gives a int"),
        (MODULE.replace('name="wake",\n', 'name="other",\n'), "its name is 'other'"),
    ],
    ids=["import", "type", "name"],
)
def test_broken_entry_point_fails_only_the_plans_that_use_it(tmp_path, monkeypatch, request, module, message):
    module_name = f"broken_{request.node.callspec.id}"
    install(tmp_path, pyproject=PYPROJECT.replace("wake_experiment", module_name))
    (tmp_path / f"{module_name}.py").write_text(module)
    monkeypatch.syspath_prepend(tmp_path)
    assert make_run_schedule(RunOptions()).cases
    assert registry.can_analyse_in_workers()
    with pytest.raises(InputError, match=f"entry point {module_name}:EXPERIMENT.*{message}"):
        measure_plan(tmp_path, "[wake]")


def test_experiment_may_use_a_function_and_a_built_in_role(tmp_path, example, register):
    steps = base.Idle(role="rise", duration_s=0.01), base.Work(role="heavy", workload="model:step", duration_s=0.01)
    register(replace(example, list_cases=make_case_lister(base.Schedule(steps)), analyse=lambda condition_data: []))
    result = measure_plan(tmp_path, "[wake]", conditions=("default",))
    assert result.notes == ["The simulator did not call model:step: the built-in spin workload stood in."]
