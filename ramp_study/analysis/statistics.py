"""Means with 95% confidence intervals, and tests of their differences against a margin."""

import math
from bisect import bisect_left
from collections.abc import Sequence
from typing import Literal, NamedTuple

import msgspec
import numpy as np
from scipy.special import ndtri, stdtrit

from ramp_study.analysis.trace import CLOCK_READING_ERROR_MHZ, Floats
from ramp_study.core.metric import Estimate

# Trials close in time share a sensor's lag, so it does not average out: it counts as one uniform error.
_UNIFORM_TO_95 = 1.96 / math.sqrt(3)
_EVEN_SPACING_TOLERANCE = 0.35  # of a stratum
_WRAP_CONTRAST = 4.0
_MODE_CONTRAST = 8.0
_MODE_MIN_TRIALS = 8

ALPHA = 0.05
MIN_TRIALS_FOR_TAIL = 8
MIN_GPUS_FOR_OUTLIER = 3
_TAIL_FRACTION = 0.25
_MAX_REPEATS = 1000  # the most that a plan may ask for
_MAD_TO_STANDARD_DEVIATION = 1.4826
_Z_95 = float(ndtri(0.975))

ChangeDirection = Literal["higher", "lower"]


class Interval(NamedTuple):
    """The range of one trial's result. An unfinished ramp has `high` infinite."""

    low: float
    high: float

    @property
    def middle(self) -> float:
        return (self.low + self.high) / 2


def estimate_mean(
    values: Sequence[float] | Floats, sensor_error: float = 0.0, phases: Sequence[float] | None = None
) -> Estimate:
    """Return the mean of `values` with its 95% confidence interval.

    `sensor_error` is the half-width of each reading. `phases` is each trial's phase in the governor period, 0 to 1.
    """
    data = np.asarray(values, dtype=float)
    if not len(data):
        return Estimate(status="absent")
    mean, low, high, degrees_of_freedom = float(data.mean()), None, None, None
    order = _sort_by_phase(phases) if phases is not None else None
    if len(data) > 1:
        variance, degrees_of_freedom = (
            _estimate_random_variance(data) if order is None else _estimate_stratified_variance(data[order])
        )
        half_width = math.hypot(stdtrit(degrees_of_freedom, 0.975) * math.sqrt(variance), _UNIFORM_TO_95 * sensor_error)
        low, high = mean - half_width, mean + half_width
    return Estimate(
        status="measured",
        value=mean,
        low=low,
        high=high,
        n=len(data),
        degrees_of_freedom=degrees_of_freedom,
        sensor_error=_UNIFORM_TO_95 * sensor_error,
        minimum=float(data.min()),
        maximum=float(data.max()),
        values=tuple(data.tolist()),
        design="random" if order is None else "stratified",
        modes=_find_two_modes(data, sensor_error),
    )


def estimate_clock(values_mhz: Sequence[float] | Floats) -> Estimate:
    """Return the mean clock. Its interval includes the reading error, so equal readings give no exact mean."""
    return clip_at_zero(estimate_mean(values_mhz, CLOCK_READING_ERROR_MHZ))


def estimate_time(intervals: Sequence[Interval], phases: Sequence[float] | None = None) -> Estimate:
    """Return the mean of times that are each known to an interval, or a bound if they allow no more."""
    lows, highs = np.array(intervals).T
    if np.isinf(highs).any():
        # The mean of these trials is not a bound on the mean of all, but the lower end of its interval is.
        lower = estimate_mean(lows.clip(0))
        return Estimate(status="lower_bound", value=max(lower.low or 0.0, lower.minimum or 0.0), n=len(intervals))
    half_width = float((highs - lows).mean() / 2)
    if lows.mean() <= half_width / 2:
        return Estimate(status="upper_bound", value=float(highs.max()), n=len(intervals))
    return clip_at_zero(estimate_mean((lows + highs) / 2, half_width, phases))


def as_upper_bound(estimate: Estimate) -> Estimate:
    return msgspec.structs.replace(estimate, status="upper_bound", low=None, high=None)


def clip_at_zero(estimate: Estimate) -> Estimate:
    return msgspec.structs.replace(estimate, low=estimate.low and max(estimate.low, 0.0))


def compute_welch_degrees_of_freedom(variances: Sequence[float], degrees: Sequence[float]) -> float:
    """Return the Welch–Satterthwaite degrees of freedom of a sum of independent variances."""
    denominator = sum(
        variance**2 / degrees_of_freedom for variance, degrees_of_freedom in zip(variances, degrees, strict=True)
    )
    return sum(variances) ** 2 / denominator if denominator else sum(degrees)


def _estimate_random_variance(data: Floats) -> tuple[float, float]:
    return float(data.var(ddof=1) / len(data)), len(data) - 1


def _sort_by_phase(phases: Sequence[float]) -> np.typing.NDArray[np.intp] | None:
    """Return the indices in order of phase, or None unless the phases are evenly spaced."""
    order = np.argsort(phases)
    spacing = np.diff(np.asarray(phases)[order], append=min(phases) + 1) * len(phases)
    return order if len(phases) >= 6 and np.abs(spacing - 1).max() <= _EVEN_SPACING_TOLERANCE else None


def _estimate_stratified_variance(by_phase: Floats) -> tuple[float, float]:
    """Return the variance of the mean and its degrees of freedom, from the differences between neighbours in phase.

    Those cancel the spread that phase explains. A squared difference counts as noise, with weight 1/2. The exception
    is a single one far above the others: the discontinuity where a start just misses a governor period. Even spacing
    puts that uniformly within one stratum, so its weight is 1/12.
    """
    count = len(by_phase)
    squares = np.sort((by_phase - np.roll(by_phase, 1)) ** 2)
    is_wrap = squares[-1] > _WRAP_CONTRAST**2 * squares[:-1].mean()
    total = squares[:-1].sum() / 2 + squares[-1] / (12 if is_wrap else 2)
    # Neighbouring differences share a trial, which costs a third of the degrees of freedom.
    return float(total / count**2), 2 * count / 3


def _find_two_modes(data: Floats, sensor_error: float) -> tuple[float, ...]:
    """Return the means of two clearly separate groups in `data`, or an empty tuple."""
    if len(data) < _MODE_MIN_TRIALS:
        return ()
    ordered = np.sort(data)
    split = int(np.diff(ordered).argmax()) + 1
    below, above = ordered[:split], ordered[split:]
    scatter = max(float(below.std()), float(above.std()), sensor_error, 0.005 * abs(float(data.mean())))
    is_bimodal = min(len(below), len(above)) >= 2 and above[0] - below[-1] > _MODE_CONTRAST * scatter
    return (float(below.mean()), float(above.mean())) if is_bimodal else ()


class Sample(NamedTuple):
    """A mean. Apart from noise it lies from `low` to `high`, which differ only for a bound."""

    low: float
    high: float
    standard_error: float | None  # None for a single value of unknown variation
    degrees_of_freedom: float = math.inf
    sensor_error: float = 0.0  # 95% half-width that repeats cannot shrink
    repeats: int = 1

    @property
    def point(self) -> float:
        return self.high if math.isfinite(self.high) else self.low


class Difference(NamedTuple):
    """New minus base, with the fields of a Sample."""

    low: float
    high: float
    standard_error: float | None
    degrees_of_freedom: float
    sensor_errors: tuple[float, float]
    repeats: int  # of the smaller side

    @property
    def smallest(self) -> float:
        """The change nearest to zero that the bounds allow; the estimate itself where there are none."""
        return min(max(self.low, 0.0), self.high)


class DifferenceTest(NamedTuple):
    """The outcome of testing one Difference against a margin."""

    direction: ChangeDirection | None = None  # of a significant change beyond the margin
    low: float = -math.inf  # the 95% interval, corrected for the number of tests
    high: float = math.inf
    max_decrease: float = math.inf  # one-sided 95% bounds, uncorrected
    max_increase: float = math.inf

    def get_max_worsening(self, worse: ChangeDirection | Literal["either"] | None) -> float:
        if worse == "higher":
            return self.max_increase
        return self.max_decrease if worse == "lower" else max(self.max_decrease, self.max_increase)


def make_sample(estimate: Estimate, variation: float | None = None) -> Sample:
    """Convert an estimate that has a value. `variation` is the relative standard deviation of a single reading."""
    value, count = estimate.value, estimate.n
    assert value is not None
    if estimate.status != "measured":
        ends = (0.0, value) if estimate.status == "upper_bound" else (value, math.inf)
        return Sample(*ends, standard_error=0.0, repeats=count)
    if estimate.high is None:
        standard_error = None if variation is None else variation * abs(value)
        return Sample(value, value, standard_error, sensor_error=estimate.sensor_error, repeats=count)
    half_width = estimate.high - value  # the low end may have been cut off at zero
    if not estimate.degrees_of_freedom:
        return Sample(value, value, 0.0, sensor_error=half_width, repeats=count)
    standard_error = math.sqrt(max(half_width**2 - estimate.sensor_error**2, 0)) / _get_t(
        estimate.degrees_of_freedom, 0.025
    )
    return Sample(value, value, standard_error, estimate.degrees_of_freedom, estimate.sensor_error, count)


def borrow_variance(sample: Sample, reference_values: Sequence[float]) -> Sample:
    """Give a mean of very few trials the spread of `reference_values`, unless its own is larger."""
    standard_error = float(np.std(reference_values, ddof=1)) / math.sqrt(sample.repeats)
    own_error = (sample.standard_error or 0) if sample.repeats > 1 else 0
    return sample._replace(standard_error=max(standard_error, own_error), degrees_of_freedom=len(reference_values) - 1)


def estimate_tail(estimate: Estimate, upper: bool, phases: Sequence[float] | None = None) -> Estimate:
    """Estimate the mean of the highest or lowest quarter of the trials.

    It is the plain mean of each trial's scaled excess over the quartile, so the design's own interval applies.
    """
    sign = 1 if upper else -1
    values = sign * np.array(estimate.values)
    quartile = np.quantile(values, 1 - _TAIL_FRACTION)
    tail = estimate_mean(sign * (quartile + (values - quartile).clip(0) / _TAIL_FRACTION), phases=phases)
    assert tail.value is not None and tail.high is not None  # noqa: PT018
    half_width = math.hypot(tail.high - tail.value, estimate.sensor_error)
    return Estimate(
        status="measured",
        value=tail.value,
        low=tail.value - half_width,
        high=tail.value + half_width,
        n=tail.n,
        degrees_of_freedom=tail.degrees_of_freedom,
        sensor_error=estimate.sensor_error,
    )


def pool_runs(runs: Sequence[Sample]) -> Sample:
    """Return the mean of several runs, with the run as the statistical unit."""
    if len(runs) == 1:
        return runs[0]
    count = len(runs)
    # A few runs may agree by chance, but their variance cannot be below that within each.
    within_run_variance = np.mean([(run.standard_error or 0) ** 2 for run in runs])
    variance = max(np.var([run.point for run in runs], ddof=1), within_run_variance)
    low, high, sensor_error = np.mean([(run.low, run.high, run.sensor_error) for run in runs], axis=0).tolist()
    return Sample(low, high, math.sqrt(variance / count), count - 1, sensor_error, count)


def compute_difference(base_runs: Sequence[Sample], new_runs: Sequence[Sample]) -> Difference:
    base, new = pool_runs(base_runs), pool_runs(new_runs)
    error, degrees_of_freedom, repeats = None, 1.0, min(base.repeats, new.repeats)
    if (len(base_runs) == 1) != (len(new_runs) == 1):
        # A single run is taken to vary as the other side's runs do.
        single, several = (base, new) if len(base_runs) == 1 else (new, base)
        assert several.standard_error is not None
        between_runs = several.standard_error * math.sqrt(several.repeats)
        error = math.hypot(several.standard_error, max(between_runs, single.standard_error or 0))
        degrees_of_freedom, repeats = several.degrees_of_freedom, 1
    elif base.standard_error is not None and new.standard_error is not None:
        error = math.hypot(base.standard_error, new.standard_error)
        degrees_of_freedom = compute_welch_degrees_of_freedom(
            [base.standard_error**2, new.standard_error**2], [base.degrees_of_freedom, new.degrees_of_freedom]
        )
    sensor_errors = base.sensor_error, new.sensor_error
    return Difference(new.low - base.high, new.high - base.low, error, degrees_of_freedom, sensor_errors, repeats)


def compute_paired_difference(gpus: Sequence[tuple[Sequence[Sample], Sequence[Sample]]]) -> Difference:
    """Take each GPU's base runs and new runs, so that the variation between GPUs cancels."""
    pairs = [(pool_runs(base), pool_runs(new)) for base, new in gpus]
    shifts = []
    for base, new in pairs:
        change = new.point - base.point
        shifts.append(Sample(change, change, math.hypot(base.standard_error or 0, new.standard_error or 0)))
    shift = pool_runs(shifts)
    return compute_difference(*zip(*pairs, strict=True))._replace(
        standard_error=shift.standard_error, degrees_of_freedom=shift.degrees_of_freedom
    )


def evaluate_difference(difference: Difference, margin: float, test_count: int) -> DifferenceTest:
    """Test for a change beyond `margin`, with Bonferroni's correction for `test_count` simultaneous tests.

    The one-sided bounds need no correction: the gate passes only if every one of them is within its margin.
    """
    if difference.standard_error is None:
        return DifferenceTest()
    # Each side's sensor lag is fixed and may be at its worst, so the two add up in full.
    t_corrected = _get_t(difference.degrees_of_freedom, ALPHA / 2 / max(test_count, 1))
    half_width = t_corrected * difference.standard_error + sum(difference.sensor_errors)
    one_sided_width = math.hypot(
        _get_t(difference.degrees_of_freedom, ALPHA) * difference.standard_error,
        math.hypot(*difference.sensor_errors) * float(ndtri(1 - ALPHA)) / _Z_95,
    )
    direction: ChangeDirection | None = None
    if abs(difference.smallest) > max(margin, half_width):
        direction = "higher" if difference.smallest > 0 else "lower"
    return DifferenceTest(
        direction,
        low=difference.low - half_width,
        high=difference.high + half_width,
        max_decrease=one_sided_width - difference.low,
        max_increase=one_sided_width + difference.high,
    )


def count_repeats_to_decide(
    difference: Difference, margin: float, test_count: int, worse: ChangeDirection | Literal["either"] | None = None
) -> int | None:
    """Return how many more repeats a side needs if the estimate and the spread stay, or None if no number does."""
    if difference.standard_error is None:
        return max(2 - difference.repeats, 1)

    def is_decided(total: int) -> bool:
        growth = total / difference.repeats
        grown = difference._replace(
            standard_error=(difference.standard_error or 0) / math.sqrt(growth),
            degrees_of_freedom=max(difference.degrees_of_freedom * growth, total - 1),
        )
        result = evaluate_difference(grown, margin, test_count)
        return result.direction is not None or result.get_max_worsening(worse) <= margin

    totals = range(difference.repeats + 1, _MAX_REPEATS + 1)
    first = bisect_left(totals, True, key=is_decided)
    return first + 1 if first < len(totals) else None


def do_proportions_differ(base: Sequence[bool], new: Sequence[bool], test_count: int) -> bool:
    """Return whether the fraction of True differs between the sides, by Fisher's exact test."""
    from scipy.stats import fisher_exact  # slow to import, and seldom needed

    table = [[sum(side), len(side) - sum(side)] for side in (base, new)]
    return bool(fisher_exact(table).pvalue < ALPHA / max(test_count, 1))


def find_outliers(gpus: Sequence[Sample], margin: float, test_count: int) -> list[int]:
    """Return the indices that are further from the median than the margin, the spread and the noise all allow."""
    if len(gpus) < MIN_GPUS_FOR_OUTLIER:
        return []
    points = np.array([gpu.point for gpu in gpus])
    median, tail_area = float(np.median(points)), ALPHA / 2 / max(test_count, 1) / len(gpus)
    # Without standard errors the spread is the only evidence, and a few GPUs estimate it poorly.
    degrees_of_freedom = len(gpus) - 1 if all(gpu.standard_error is None for gpu in gpus) else math.inf
    deviation = _MAD_TO_STANDARD_DEVIATION * float(np.median(np.abs(points - median)))
    spread = _get_t(degrees_of_freedom, tail_area) * deviation
    # The GPUs ran one plan, so their standard errors pool: each alone rests on too few trials.
    noise = 0.0
    if with_error := [gpu for gpu in gpus if gpu.standard_error]:
        median_error = float(np.median([gpu.standard_error or 0 for gpu in with_error]))
        t_value = _get_t(sum(gpu.degrees_of_freedom for gpu in with_error), tail_area)
        noise = t_value * median_error * math.sqrt(1 + math.pi / 2 / len(gpus))
    return [
        index
        for index, gpu in enumerate(gpus)
        if max(gpu.low - median, median - gpu.high) > max(margin, spread, noise + 2 * gpu.sensor_error)
    ]


def _get_t(degrees_of_freedom: float, tail_area: float) -> float:
    return float(stdtrit(min(degrees_of_freedom, 1e6), 1 - tail_area))
