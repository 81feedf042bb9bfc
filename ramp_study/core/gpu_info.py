"""What a run records about the GPU, none of which identifies a machine."""

import hashlib
from collections.abc import Iterable
from typing import Literal

import msgspec

_DEFAULT_STEP_MHZ = 15

# Why deinitialising the GPU, by persistence mode off or by its last client leaving, can leave it unusable.
ReleaseHazard = Literal["confidential-computing", "numa-memory", "unknown"]
RELEASE_HAZARD_DESCRIPTIONS: dict[ReleaseHazard, str] = {
    "confidential-computing": "in confidential-computing mode, releasing the driver disables the GPU until a reset",
    "numa-memory": "this GPU's memory is a NUMA node, which releasing the driver takes offline",
    "unknown": "NVML failed to report whether this GPU is in confidential-computing mode or has NUMA memory",
}

POWER_CAP, THERMAL = 0x4, 0x20
THROTTLE_REASONS = {
    "SW power cap": POWER_CAP,
    "thermal slowdown": THERMAL | 0x40,
    "HW slowdown": 0x8,
    "HW power brake": 0x80,
}


def compute_fingerprint(identity: bytes) -> str:
    """Return a short hash that distinguishes GPUs without revealing a UUID. Runs and logs of one GPU share it."""
    return hashlib.sha256(identity).hexdigest()[:8]


class GpuInfo(msgspec.Struct, frozen=True, kw_only=True):
    """None means that the driver does not report it."""

    name: str = msgspec.field(name="name")
    index: int = msgspec.field(name="index")  # CUDA ordinal
    fingerprint: str = msgspec.field(name="fingerprint")  # of the UUID
    driver: str = msgspec.field(name="driver")
    module_flavour: str | None = msgspec.field(name="module_flavour", default=None)
    vbios: str | None = msgspec.field(name="vbios", default=None)
    cuda_driver: str | None = msgspec.field(name="cuda_driver", default=None)
    cuda_runtime: str | None = msgspec.field(name="cuda_runtime", default=None)
    cupy: str | None = msgspec.field(name="cupy", default=None)
    memory_mib: int | None = msgspec.field(name="memory_mib", default=None)
    persistence: bool | None = msgspec.field(name="persistence", default=None)
    compute_mode: str | None = msgspec.field(name="compute_mode", default=None)
    mig: bool = msgspec.field(name="mig", default=False)
    min_sm_mhz: int | None = msgspec.field(name="min_sm_mhz", default=None)
    max_sm_mhz: int | None = msgspec.field(name="max_sm_mhz", default=None)
    min_memory_mhz: int | None = msgspec.field(name="min_memory_mhz", default=None)
    max_memory_mhz: int | None = msgspec.field(name="max_memory_mhz", default=None)
    clock_step_mhz: int | None = msgspec.field(name="clock_step_mhz", default=None)
    app_sm_mhz: int | None = msgspec.field(name="app_sm_mhz", default=None)
    app_memory_mhz: int | None = msgspec.field(name="app_memory_mhz", default=None)
    power_limit_w: float | None = msgspec.field(name="power_limit_w", default=None)  # the administrator's
    default_power_limit_w: float | None = msgspec.field(name="default_power_limit_w", default=None)
    display_clients: int = msgspec.field(name="display_clients", default=0)
    # Includes out-of-band limiters, and can change at any time.
    enforced_power_limit_w: float | None = msgspec.field(name="enforced_power_limit_w", default=None)
    release_hazard: ReleaseHazard | None = msgspec.field(name="release_hazard", default=None)

    @property
    def step_mhz(self) -> int:
        return self.clock_step_mhz or _DEFAULT_STEP_MHZ


def drop_unknown_facts(facts: Iterable[tuple[str, object]]) -> list[tuple[str, str]]:
    return [(name, str(value)) for name, value in facts if value is not None]


def list_gpu_facts(gpu_info: GpuInfo) -> list[tuple[str, str]]:
    persistence = {True: "on", False: "off", None: "not applicable"}[gpu_info.persistence]
    app_memory = f", memory {gpu_info.app_memory_mhz} MHz" if gpu_info.app_memory_mhz else ""
    enforced_limit_w = (
        None if gpu_info.enforced_power_limit_w == gpu_info.power_limit_w else gpu_info.enforced_power_limit_w
    )
    return drop_unknown_facts(
        [
            ("GPU", gpu_info.name),
            ("Driver", gpu_info.driver),
            ("Kernel module", gpu_info.module_flavour),
            ("VBIOS", gpu_info.vbios),
            ("CUDA", gpu_info.cuda_driver and f"driver {gpu_info.cuda_driver}, runtime {gpu_info.cuda_runtime}"),
            ("cupy", gpu_info.cupy),
            ("Persistence, as found", persistence),
            ("Compute mode", gpu_info.compute_mode),
            ("SM clocks", gpu_info.max_sm_mhz and f"{gpu_info.min_sm_mhz or '?'} to {gpu_info.max_sm_mhz} MHz"),
            ("Application clocks", gpu_info.app_sm_mhz and f"{gpu_info.app_sm_mhz} MHz{app_memory}"),
            ("Power limit", gpu_info.power_limit_w and f"{gpu_info.power_limit_w:g} W"),
            ("Enforced power limit", enforced_limit_w and f"{enforced_limit_w:g} W"),
        ]
    )
