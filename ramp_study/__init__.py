"""Characterise how NVIDIA GPU clocks ramp."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from ramp_study.core.errors import (
    GpuError,
    GpuUnavailableError,
    InputError,
    RampStudyError,
    StorageError,
    WorkerError,
    WorkerTimeoutError,
)

if TYPE_CHECKING:
    from ramp_study.api import run_experiments
    from ramp_study.core.metric import Metric
    from ramp_study.profiling.explain import Explanation, explain
    from ramp_study.profiling.keep_warm import keep_warm
    from ramp_study.profiling.measure import Measurement, measure
    from ramp_study.results.comparison.gate import compare
    from ramp_study.results.comparison.result import Comparison
    from ramp_study.results.loader import load_results
    from ramp_study.results.prediction import Prediction, predict
    from ramp_study.results.result import GpuResult

__version__ = "0.3.0"
__all__ = [
    "Comparison",
    "Explanation",
    "GpuError",
    "GpuResult",
    "GpuUnavailableError",
    "InputError",
    "Measurement",
    "Metric",
    "Prediction",
    "RampStudyError",
    "StorageError",
    "WorkerError",
    "WorkerTimeoutError",
    "compare",
    "explain",
    "keep_warm",
    "load_results",
    "measure",
    "predict",
    "run_experiments",
]

# Loaded on first use: every pytest start and every worker imports this package.
_MODULES = {
    "compare": "results.comparison.gate",
    "Comparison": "results.comparison.result",
    "explain": "profiling.explain",
    "Explanation": "profiling.explain",
    "GpuResult": "results.result",
    "keep_warm": "profiling.keep_warm",
    "load_results": "results.loader",
    "measure": "profiling.measure",
    "Measurement": "profiling.measure",
    "Metric": "core.metric",
    "predict": "results.prediction",
    "Prediction": "results.prediction",
    "run_experiments": "api",
}


def __dir__() -> list[str]:
    return sorted({*globals(), *__all__})


def __getattr__(name: str) -> Any:
    if name not in _MODULES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(import_module(f"{__name__}.{_MODULES[name]}"), name)
