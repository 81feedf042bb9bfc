"""Loaded by every pytest where ramp_study is installed, so it acts only when this suite is the target.

Other projects have a --run-hardware or --simulate of their own, which these options would collide with.
"""

from pathlib import Path

import pytest

_SUITE = "ramp_study.suite"


class _HookSpecs:
    @pytest.hookspec
    def pytest_ramp_study_experiments(self) -> object:
        """Return or yield the `ramp_study.experiments.base.Experiment`s that a plan may use in this session."""


def pytest_addhooks(pluginmanager: pytest.PytestPluginManager) -> None:
    """Declare the hook in every session, because pytest rejects a conftest.py with an unknown one."""
    hook = getattr(pluginmanager.hook, "pytest_ramp_study_experiments", None)
    if not (hook and hook.has_spec()):
        pluginmanager.add_hookspecs(_HookSpecs)


def _is_target(arguments: list[str], invocation_directory: Path) -> bool:
    suite_path = Path(__file__).parent
    is_in_checkout = (invocation_directory / "ramp_study" / "suite" / "entry.py").is_file() and (
        invocation_directory / "tox.ini"
    ).is_file()
    return is_in_checkout or any(
        f"{name}.".startswith(f"{_SUITE}.")
        or name == "ramp_study"
        or (invocation_directory / name).is_relative_to(suite_path)
        for name in (argument.partition("::")[0] for argument in arguments if not argument.startswith("-"))
        if name != "ramp_study" or "--pyargs" in arguments
    )


@pytest.hookimpl(tryfirst=True)
def pytest_load_initial_conftests(early_config: pytest.Config, args: list[str]) -> None:
    if _is_target(args, early_config.invocation_params.dir):
        early_config.pluginmanager.import_plugin(f"{_SUITE}.plugin")
