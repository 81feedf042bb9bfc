"""A simulator profile from a stored run: the fitted model is the simulator's model."""

import math
from collections.abc import Mapping
from pathlib import Path

import msgspec

from ramp_study.analysis.governor import Governor, Throttle
from ramp_study.backends.simulator.profile import (
    BUILT_IN_PROFILES,
    Context,
    Nvml,
    Power,
    Profile,
    Settings,
    load_profile,
)
from ramp_study.core.errors import InputError
from ramp_study.core.workloads import HEAVY_WORKLOAD
from ramp_study.results.loader import load_run_result
from ramp_study.results.result import GpuResult

_MIN_TAU_S = 0.001


def load_or_fit_profile(name: str) -> Profile:
    """Return the built-in profile `name`, the one in that TOML file, or one fitted to that run."""
    if name in BUILT_IN_PROFILES or not Path(name).is_dir():
        return load_profile(name)
    result = load_run_result(Path(name))
    for condition in ("default", "no-boost"):
        model = result.conditions[condition].model if condition in result.conditions else None
        if model and not model.rejection_reason:
            return _make_profile(result, condition, model.fit.governor)
    raise InputError(
        f"{name} has no governor model that passed its check, so it cannot be simulated; "
        "that needs a run in which the clock ramps under default or no-boost"
    )


def _make_profile(result: GpuResult, condition: str, governor: Governor) -> Profile:
    manifest = result.load_run().manifest
    gpu_info, get_value = manifest.gpu_info, result.find_value
    memory_mhz = {get_value(name, condition, domain="memory") for name in ("clock.idle", "clock.busy")}
    default_hold = result.find_metric("ramp_down.hold", "default")
    context = {
        "boosts": condition == "no-boost" and default_hold is not None and default_hold.status == "absent",
        "create_s": get_value("context.create", "default"),
        "process_start_s": get_value("process.start", "default"),
    }
    power = {
        "floor_w": get_value("power.idle", condition),
        "ceiling_w": get_value("power.held", condition),
        "limit_w": gpu_info.enforced_power_limit_w or gpu_info.power_limit_w,
    }
    return Profile(
        name=gpu_info.name.removeprefix("Simulated "),
        governor=governor,
        throttle=_fit_throttle(result, governor),
        memory_mhz=tuple(sorted(mhz for mhz in memory_mhz if mhz)) or Profile(governor=governor).memory_mhz,
        timer_tick_ns=manifest.sensors.timer_tick_ns,
        context=msgspec.convert(_drop_unmeasured(context), Context),
        nvml=Nvml(refresh_s=result.refresh_s or Nvml().refresh_s),
        power=msgspec.convert(_drop_unmeasured(power), Power),
        settings=Settings(persistence=gpu_info.persistence is not False, app_clocks=gpu_info.app_sm_mhz is not None),
    )


def _drop_unmeasured(values: Mapping[str, object]) -> dict[str, object]:
    return {key: value for key, value in values.items() if value}


def _fit_throttle(result: GpuResult, governor: Governor) -> Throttle | None:
    def get_value(name: str) -> float:
        values = (result.find_value(name, condition, workload=HEAVY_WORKLOAD) for condition in ("default", "no-boost"))
        return next(filter(None, values), 0.0)

    if not get_value("throttle.t90"):
        return None
    burst_mhz, sustained_mhz = get_value("throttle.burst_clock"), get_value("throttle.sustained_clock")
    first_mhz, onset_s = get_value("recovery.first_clock"), get_value("throttle.onset")
    recovery_delay_s = get_value("recovery.onset")
    return Throttle(
        burst_mhz=burst_mhz,
        sustained_mhz=sustained_mhz,
        delay_s=onset_s,
        tau_s=_compute_tau_s(get_value("throttle.t90") - onset_s, burst_mhz, sustained_mhz, governor.ceiling_mhz),
        released_mhz=first_mhz,
        recovery_delay_s=recovery_delay_s,
        recovery_tau_s=_compute_tau_s(
            get_value("recovery.t90") - recovery_delay_s, first_mhz, governor.ceiling_mhz, sustained_mhz
        ),
    )


def _compute_tau_s(until_t90_s: float, from_mhz: float, to_mhz: float, ramp_from_mhz: float) -> float:
    """Return the time constant of the move from `from_mhz`, which follows an immediate jump from `ramp_from_mhz`."""
    remaining_fraction = 0.1 * abs(to_mhz - ramp_from_mhz) / max(abs(to_mhz - from_mhz), 1)
    return max(until_t90_s / -math.log(remaining_fraction), _MIN_TAU_S) if 0 < remaining_fraction < 1 else _MIN_TAU_S
