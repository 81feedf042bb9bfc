"""The workloads that a plan can name, each declared once."""

import re
from dataclasses import dataclass
from typing import Literal

from ramp_study.core.errors import InputError

Workload = str  # a built-in name, MODULE:FUNCTION or FILE.py:FUNCTION

_LAUNCHER_MODULE = "ramp_study.backends.cuda.launcher"
_USER_FUNCTION = re.compile(r"(?:[\w.]+|.+\.py):[\w.]+")


@dataclass(frozen=True)
class WorkloadSpec:
    """How a workload is built and timestamped.

    Attributes:
        name: The name in plans and metrics.
        factory: MODULE:FUNCTION that builds the load. It is imported only in the process that owns the CUDA context.
        timestamping: "in-kernel" if the kernel samples its own cycle counter. Otherwise a timestamp kernel runs
            between launches, so the time resolution is one launch.
        power_fraction: The fraction of the power headroom that it draws; None if unknown. At 1 the GPU throttles.
    """

    name: Workload
    factory: str
    timestamping: Literal["in-kernel", "between-launches"]
    power_fraction: float | None

    @property
    def is_user_function(self) -> bool:
        return self.name not in BUILT_IN_WORKLOADS

    @property
    def may_throttle(self) -> bool:
        return self.power_fraction is None or self.power_fraction >= 1


LIGHT_WORKLOAD, HEAVY_WORKLOAD = "spin", "gemm"
BUILT_IN_WORKLOADS = {
    spec.name: spec
    for spec in (
        WorkloadSpec(LIGHT_WORKLOAD, f"{_LAUNCHER_MODULE}:build_spin_load", "in-kernel", 0.0),
        WorkloadSpec("fma", f"{_LAUNCHER_MODULE}:build_fma_load", "in-kernel", 0.5),
        WorkloadSpec("copy", f"{_LAUNCHER_MODULE}:build_copy_load", "in-kernel", 0.5),
        WorkloadSpec(HEAVY_WORKLOAD, f"{_LAUNCHER_MODULE}:build_gemm_load", "between-launches", 1.0),
    )
}


def get_workload_spec(name: Workload) -> WorkloadSpec:
    """Return the spec of a built-in workload or of a user's function, which is not imported here."""
    if name in BUILT_IN_WORKLOADS:
        return BUILT_IN_WORKLOADS[name]
    if not _USER_FUNCTION.fullmatch(name):
        raise InputError(
            f"unknown workload {name!r}; use {', '.join(BUILT_IN_WORKLOADS)}, MODULE:FUNCTION or FILE.py:FUNCTION"
        )
    return WorkloadSpec(name, f"{_LAUNCHER_MODULE}:build_function_load", "between-launches", None)
