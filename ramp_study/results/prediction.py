"""`predict`: the clock that periodic traffic will get on a measured GPU."""

import itertools
import os
from pathlib import Path

import msgspec
import numpy as np

from ramp_study.analysis.governor import predict_periodic_mhz
from ramp_study.core.conditions import parse_condition
from ramp_study.core.errors import InputError
from ramp_study.core.units import format_duration, parse_duration_within
from ramp_study.experiments.governor import GovernorModel
from ramp_study.results.loader import load_run_result
from ramp_study.results.result import ConditionResult

_MIN_TIME_S, _MAX_TIME_S = 1e-6, 3600.0
_MAX_BUSY_S = 120.0


class Prediction(msgspec.Struct, frozen=True, kw_only=True):
    source: str
    condition: str
    busy_s: float
    gap_s: float
    duration_s: float | None  # None: in steady state
    mean_mhz: float  # over the busy time
    slowdown: float  # of clock-bound work, against the full clock
    # Over the phases of the governor period and the thresholds that fit the run equally well.
    low_mhz: float
    high_mhz: float
    model_error_pct: float | None  # the median on held-out trials; None where the clock is flat


def predict(
    run: str | os.PathLike[str],
    busy: str | float,
    gap: str | float,
    condition: str = "default",
    duration: str | float | None = None,
) -> Prediction:
    """Return the mean clock of periodic light load that starts at the full clock.

    Args:
        run: A run's directory.
        busy: The duration of each burst, in seconds or as text such as "200ms".
        gap: The idle time after each burst.
        condition: One of the run's conditions.
        duration: Predict only this much of the traffic. By default the steady state.

    Raises:
        InputError: If the run lacks `condition`, or has no validated model or observation that covers the traffic.
    """
    busy_s, gap_s = (
        parse_duration_within("busy", busy, _MIN_TIME_S, _MAX_BUSY_S),
        parse_duration_within("gap", gap, 0, _MAX_TIME_S),
    )
    duration_s = None if duration is None else parse_duration_within("duration", duration, _MIN_TIME_S, _MAX_TIME_S)
    name, result = parse_condition(condition).name, load_run_result(Path(run))
    if name not in result.conditions or not (calibration := result.conditions[name].calibration):
        names = ", ".join(measured.name for measured in result.measured_conditions)
        raise InputError(f"{run} did not measure {name}; it has {names or 'no condition'}")

    error_pct = None
    if calibration.falls:
        model = _get_validated_model(result.conditions[name])
        full_mhz = model.fit.governor.ceiling_mhz
        mean_mhz, low_mhz, high_mhz = _predict_clocks_mhz(model, busy_s, gap_s, duration_s)
        error_pct = 100 * float(np.median([check.error for check in model.informative_checks]))
    elif max(gap_s, duration_s or 0) <= calibration.settle_s:
        # Light traffic does not restart a hold, so a flat clock is known only for as long as it was observed.
        duration_s = duration_s or round(calibration.settle_s, 1)
        full_mhz = mean_mhz = low_mhz = high_mhz = round(calibration.busy_mhz)
    else:
        raise InputError(
            f"under {name} the clock stayed up for "
            f"the {format_duration(calibration.settle_s)} that the run "
            f"observed, which says nothing of {format_duration(max(gap_s, duration_s or 0))}; "
            "measure that with a plan of your own"
        )
    return Prediction(
        source=result.source,
        condition=name,
        busy_s=busy_s,
        gap_s=gap_s,
        duration_s=duration_s,
        mean_mhz=mean_mhz,
        slowdown=full_mhz / mean_mhz,
        low_mhz=low_mhz,
        high_mhz=high_mhz,
        model_error_pct=error_pct,
    )


def _get_validated_model(condition: ConditionResult) -> GovernorModel:
    model = condition.model
    if model and not model.rejection_reason:
        return model
    cause = model.rejection_reason if model else "the run has no model of the governor"
    raise InputError(
        f"no prediction under {condition.name}: {cause}; use the measured grid in the report, "
        "or measure this traffic with a plan of your own"
    )


def _predict_clocks_mhz(
    model: GovernorModel, busy_s: float, gap_s: float, duration_s: float | None
) -> tuple[float, float, float]:
    """Return the mean, the lowest and the highest clock over the governor's phases and thresholds."""
    governor, thresholds = model.fit.governor, model.fit.thresholds
    by_phase = predict_periodic_mhz(governor, busy_s, gap_s, duration_s)
    # Lower thresholds never give a lower clock, so the two extremes bound what the run leaves open.
    extremes = (
        msgspec.structs.replace(governor, **{name: span[end] for name, span in thresholds.items()}) for end in (0, 1)
    )
    possible = list(
        itertools.chain(by_phase, *(predict_periodic_mhz(other, busy_s, gap_s, duration_s) for other in extremes))
    )
    return float(by_phase.mean()), float(min(possible)), float(max(possible))
