"""Fixtures for other projects' GPU benchmarks. Opt in with `-p ramp_study.fixtures` or `pytest_plugins`."""

from collections.abc import Callable, Generator, Iterator
from contextlib import closing
from typing import TYPE_CHECKING

import pytest

from ramp_study.core.errors import GpuUnavailableError, RampStudyError

if TYPE_CHECKING:
    from ramp_study.backends.protocols import InProcessGpu
    from ramp_study.profiling.clock_control import ClockController
    from ramp_study.profiling.clock_trace import ClockTrace
    from ramp_study.runner.cell_runner import CellResult, CellRunner

_WARM, _COLD, _TRACE, _STEADY = "gpu_warm_clock", "gpu_cold_clock", "gpu_clock_trace", "gpu_steady_clock"


def pytest_addoption(parser: pytest.Parser) -> None:
    parser.getgroup("ramp_study", "GPU clock ramps").addoption(
        "--gpu-simulate",
        metavar="PROFILE",
        help="Give the gpu_* fixtures a simulated GPU: h100, geforce, a profile file or a stored run.",
    )
    parser.getgroup("ramp_study").addoption(
        "--gpu-allow-state-changes",
        action="store_true",
        help="Let the conditions of gpu_ramp_cell change persistence mode and clock pins, for one cell at a time.",
    )


def pytest_report_header(config: pytest.Config) -> str | None:
    profile = config.getoption("gpu_simulate")
    return f"ramp_study: the gpu_* fixtures use a SIMULATED GPU ({profile})" if profile else None


@pytest.fixture
def gpu_clock_device() -> int | None:
    """The index of the CUDA device. Override it if the process uses several."""
    return None


@pytest.fixture
def gpu_clock_simulate(pytestconfig: pytest.Config) -> str | None:
    """The simulator profile, or None for the real GPU. Defaults to --gpu-simulate; override it to choose per test."""
    profile: str | None = pytestconfig.getoption("gpu_simulate")
    return profile


@pytest.fixture
def _ramp_gpu(gpu_clock_device: int | None, gpu_clock_simulate: str | None) -> "InProcessGpu":
    try:
        return _open_gpu(gpu_clock_device, gpu_clock_simulate)
    except GpuUnavailableError as error:
        pytest.skip(f"{error}; --gpu-simulate h100 runs this test on a simulated GPU")
    except RampStudyError as error:
        message = str(error)
    pytest.fail(message, pytrace=False)


def _open_gpu(device: int | None, profile: str | None) -> "InProcessGpu":
    if profile is None:
        from ramp_study.backends.hardware import open_in_process_gpu

        return open_in_process_gpu(device)
    from ramp_study.backends.simulator.session import InProcessSimulatedGpu
    from ramp_study.runner.profile_from_run import load_or_fit_profile

    return InProcessSimulatedGpu(load_or_fit_profile(profile))


@pytest.fixture
def gpu_clock_trace(_ramp_gpu: "InProcessGpu") -> Iterator["ClockTrace"]:
    """The SM clock during the test."""
    from ramp_study.profiling.clock_trace import ClockTrace

    with _ramp_gpu.open_sampler() as sampler:
        yield ClockTrace(_ramp_gpu, sampler)


@pytest.fixture
def gpu_steady_clock(gpu_clock_trace: "ClockTrace") -> None:
    """Fail the test if the SM clock moves during it."""


@pytest.fixture
def gpu_warm_clock(_ramp_gpu: "InProcessGpu", gpu_clock_trace: "ClockTrace") -> "ClockController":
    """Start the test at the full clock."""
    from ramp_study.profiling.clock_control import ClockController

    return ClockController(_ramp_gpu)


@pytest.fixture
def gpu_cold_clock(_ramp_gpu: "InProcessGpu", gpu_clock_trace: "ClockTrace") -> "ClockController":
    """Start the test at the idle clock, or skip it if the clock does not fall."""
    from ramp_study.profiling.clock_control import ClockController

    return ClockController(_ramp_gpu)


@pytest.fixture(scope="session")
def _ramp_cell_runner() -> Iterator["CellRunner"]:
    from ramp_study.runner.cell_runner import CellRunner

    with closing(CellRunner()) as cell_runner:
        yield cell_runner


@pytest.fixture
def gpu_ramp_cell(
    request: pytest.FixtureRequest,
    _ramp_cell_runner: "CellRunner",
    gpu_clock_device: int | None,
    gpu_clock_simulate: str | None,
) -> Callable[..., "CellResult"]:
    """A function that measures one cell of the gap × duration grid, and returns its metrics."""
    from ramp_study.backends.settings.changes import SettingRefusedError
    from ramp_study.runner.options import RunOptions

    device = None if gpu_clock_device is None else str(gpu_clock_device)
    allow_changes = request.config.getoption("gpu_allow_state_changes")
    options = RunOptions(device=device, simulate=gpu_clock_simulate, allow_changes=allow_changes)
    if gpu_clock_simulate:
        _record_properties(request.node, {"sm_clock_source": "SIMULATED"})

    def measure_cell(
        gap: str | float, duration: str | float, condition: str = "default", workload: str = "spin", repeats: int = 3
    ) -> "CellResult":
        try:
            return _ramp_cell_runner.measure(options, gap, duration, condition, workload, repeats)
        except GpuUnavailableError as error:
            pytest.skip(f"{error}; --gpu-simulate h100 runs this test on a simulated GPU")
        except SettingRefusedError as error:
            message = str(error).replace("--allow-state-changes", "--gpu-allow-state-changes")
            pytest.skip(f"{condition} is {error.skip_reason}: {message}")

    return measure_cell


@pytest.hookimpl(wrapper=True)
def pytest_runtest_call(item: pytest.Item) -> Generator[None, None, None]:
    """Set and trace the clock. In a fixture, another fixture's set-up could move the clock afterwards."""
    fixtures = getattr(item, "funcargs", {})
    if _TRACE not in fixtures:
        return (yield)
    trace: ClockTrace = fixtures[_TRACE]
    message_prefix = ""
    if trace.is_simulated:
        message_prefix = "SIMULATED: "
        _record_properties(item, {"sm_clock_source": "SIMULATED"})
    _set_clock(fixtures.get(_WARM), fixtures.get(_COLD), message_prefix)
    trace.start()
    yield
    metrics = trace.figures()
    _record_properties(item, metrics)
    if _STEADY in fixtures and trace.has_moved:
        clock_range = f"{metrics['sm_min_mhz']:.0f} and {metrics['sm_max_mhz']:.0f} MHz"
        pytest.fail(f"{message_prefix}the SM clock moved between {clock_range} during the test", pytrace=False)
    return None


def _record_properties(item: pytest.Item, properties: dict[str, float] | dict[str, str]) -> None:
    """Add `properties` to the JUnit output and to pytest-benchmark's."""
    item.user_properties += properties.items()
    benchmark = getattr(item, "funcargs", {}).get("benchmark")
    if (extra_info := getattr(benchmark, "extra_info", None)) is not None:
        extra_info.update(properties)


def _set_clock(warm: "ClockController | None", cold: "ClockController | None", message_prefix: str) -> None:
    from ramp_study.core.conditions import BOOST_VARIABLE, NO_BOOST_MIN_DRIVER
    from ramp_study.experiments.calibration import WARM_S

    if warm and cold:
        pytest.fail(f"request {_WARM} or {_COLD}, not both", pytrace=False)
    if warm:
        warm.warm_up(WARM_S)
    if cold and not cold.wait_for_idle_clock():
        pytest.skip(
            f"{message_prefix}this GPU's clock stays up while a context is open; try {BOOST_VARIABLE}=1 "
            f"(driver {NO_BOOST_MIN_DRIVER} or later)"
        )
