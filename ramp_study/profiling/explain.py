"""`explain`: why a function is slow after an idle gap, and which remedies help."""

import os
from collections.abc import Generator, Iterable, Iterator, Sequence
from itertools import cycle
from typing import Any, Literal, NamedTuple

import msgspec
import numpy as np

from ramp_study.analysis.attribution import (
    NEGLIGIBLE_FRACTION,
    Attribution,
    Call,
    CallPair,
    Cause,
    DurationEstimate,
    Verdict,
    attribute_first_call,
    attribute_gap,
    estimate_difference,
    has_low_clock,
    list_extra_times_s,
)
from ramp_study.backends.hardware import open_in_process_gpu, time_first_call
from ramp_study.backends.protocols import Function, InProcessGpu
from ramp_study.backends.settings.changes import AdminCommand
from ramp_study.core.conditions import BOOST_VARIABLE, get_no_boost_unsupported_reason
from ramp_study.core.errors import InputError
from ramp_study.core.units import format_duration, parse_duration_within
from ramp_study.profiling.clock_control import IDLE_OBSERVATION_S
from ramp_study.profiling.explain_trials import CallSeries, TrialRunner
from ramp_study.profiling.keep_warm import calibrate_pulse_timing, keep_gpu_warm

ScenarioKind = Literal["first call", "single gap", "periodic"]
RemedyName = Literal["warm ahead", "keep warm"]
Gaps = float | str | Iterable[float | str]

DEFAULT_GAPS_S, DEFAULT_REPEATS = (0.2, IDLE_OBSERVATION_S), 5
_MIN_GAP_S, _MAX_GAP_S, _MAX_GAP_COUNT, _MAX_REPEATS = 0.001, 3600.0, 20, 1000
_REMEDY_REPEATS, _FLUSH_REPEATS = 3, 3
_QUIET_FRACTION = 0.7  # of the pulse gap that is known to keep the clock up
_BLOCKING_FRACTION = 0.9  # of the latency spent inside a function that waits for the GPU


class Scenario(msgspec.Struct, frozen=True, kw_only=True):
    """The latency of a call in one situation.

    Attributes:
        kind: The first call of a process, a call after one gap, or periodic calls.
        gap_s: The idle gap; None for the first call.
        n: The number of calls.
        latency: Until the GPU has finished.
        extra: The latency above that of a warm call.
        is_slower: Whether `extra` is significant and over 5% of the warm latency.
        parts: `extra` by cause. The values add up to it.
        clocks: Whether the clocks are the cause.
        sm_mhz: The SM clock at the start of the call.
        power_w: The mean power of periodic calls.
    """

    kind: ScenarioKind
    gap_s: float | None
    n: int
    latency: DurationEstimate
    extra: DurationEstimate
    is_slower: bool
    parts: dict[Cause, DurationEstimate]
    clocks: Verdict
    sm_mhz: float | None = None
    power_w: float | None = None

    @property
    def cause(self) -> Cause | None:
        """The largest part, or None if the call is not slower."""
        return max(self.parts, key=lambda cause: self.parts[cause].value_s) if self.is_slower else None


class Remedy(msgspec.Struct, frozen=True, kw_only=True):
    """The measured effect of a remedy on periodic calls.

    Attributes:
        name: A warm-up ahead of each request, or `keep_warm`.
        gap_s: The idle gap between the calls.
        latency: With the remedy.
        gain: The latency that it saves.
        extra_power_w: The mean power above that without it.
        ahead_s: For "warm ahead", how long before the request it must begin.
        duty: For "keep warm", the fraction of the time for which its pulses ran.
    """

    name: RemedyName
    gap_s: float
    latency: DurationEstimate
    gain: DurationEstimate
    extra_power_w: float | None
    ahead_s: float | None = None
    duty: float | None = None


class Explanation(msgspec.Struct, frozen=True, kw_only=True):
    """The result of `explain`. `str` gives the report.

    Attributes:
        card: The GPU's name.
        driver: The driver's version.
        warm: The latency of a call back to back, until the GPU has finished it.
        warm_mhz: The SM clock of that call.
        clocks: The verdict of the gap with the largest extra latency.
        scenarios: The first call, if it was measured, and then each gap.
        remedies: Those tried on that gap.
        commands: Settings that an administrator could change. They are never run.
        notes: Caveats.
    """

    card: str
    driver: str
    warm: DurationEstimate
    warm_mhz: float
    clocks: Verdict
    scenarios: list[Scenario]
    remedies: list[Remedy]
    commands: list[AdminCommand]
    notes: list[str]

    def __str__(self) -> str:
        from ramp_study.report.output import render_report

        return render_report("explanation", self)

    def _repr_pretty_(self, printer: Any, cycle: bool) -> None:
        """Show the report in IPython and notebooks."""
        printer.text(str(self))


class Progress(NamedTuple):
    description: str  # of the next trial
    max_wait_s: float  # of gaps and warm-ups in it


class _ScenarioResult(NamedTuple):
    scenario: Scenario
    attribution: Attribution
    series: CallSeries


def explain(
    function: Function,
    gaps: Gaps = DEFAULT_GAPS_S,
    *,
    between: Function | None = None,
    repeats: int = DEFAULT_REPEATS,
    device: int | None = None,
) -> Explanation:
    """Return the extra latency of `function` after each idle gap, split by cause, and the effect of remedies.

    Args:
        function: Takes no arguments, and may use any stream.
        gaps: One to 20 idle gaps of 1 ms to 1 h, each in seconds or as text such as "200ms".
        between: Other work, which runs at the start of each gap.
        repeats: The number of trials of each kind, 2 to 1000.
        device: The CUDA index of the GPU. Needed only if this process uses several.

    Raises:
        InputError: An argument is invalid, or `function` uses no GPU.
        GpuError: The GPU cannot be used; GpuUnavailableError if there is none.
    """
    gaps_s = validate_gaps_s(gaps, repeats)
    first_call = time_first_call(function, device)
    explainer = Explainer(open_in_process_gpu(device), function, between, repeats)
    for _ in explainer.run(gaps_s):
        pass
    return explainer.build_explanation([first_call.duration_s] if first_call.includes_cuda_start else [])


def validate_gaps_s(gaps: Gaps, repeats: int) -> list[float]:
    """Return the distinct gaps in seconds, in ascending order. Raise InputError for invalid `gaps` or `repeats`."""
    gap_list = [gaps] if isinstance(gaps, float | int | str) else list(gaps)
    if not 1 <= len(gap_list) <= _MAX_GAP_COUNT:
        raise InputError(f"give 1 to {_MAX_GAP_COUNT} gaps, not {len(gap_list)}")
    if not 2 <= repeats <= _MAX_REPEATS:
        raise InputError(f"repeats {repeats} is outside 2 to {_MAX_REPEATS}")
    return sorted({parse_duration_within("gap", gap, _MIN_GAP_S, _MAX_GAP_S) for gap in gap_list})


class Explainer:
    def __init__(self, gpu: InProcessGpu, function: Function, between: Function | None, repeats: int) -> None:
        self._gpu, self._trials, self._repeats = gpu, TrialRunner(gpu, function, between), repeats
        self._between = between
        self._warm_calls: list[Call] = []
        self._results: list[_ScenarioResult] = []
        self._remedies: list[Remedy] = []
        self._other_process_count = 0

    def run(self, gaps_s: Sequence[float]) -> Iterator[Progress]:
        """Run the trials, and yield before each one."""
        trials = self._trials
        yield Progress("warming up", trials.max_lead_in_s)
        if self._between:
            self._between()  # its start-up must not count as the function's
        trials.warm_up()
        flush_costs_s = [
            trials.time_warm_call(flush=True).total_s - trials.time_warm_call().total_s for _ in range(_FLUSH_REPEATS)
        ]
        for gap_s in gaps_s:
            yield from self._run_gap(gap_s, float(np.median(flush_costs_s)))
        # Remedies are tried on periodic calls, so a gap's periodic result replaces its single one.
        last_results = {result.scenario.gap_s: result for result in self._results}.values()
        worst = max(last_results, key=lambda result: result.scenario.extra.value_s)
        if worst.scenario.is_slower:
            yield from self._run_remedies(worst)

    def _run_single_gaps(
        self, suffix: str, gap_s: float, quiet_s: float | None = None, flush: bool = False
    ) -> Generator[Progress, None, list[CallPair]]:
        pairs = []
        for number in range(1, self._repeats + 1):
            description = f"{format_duration(gap_s)} gap{suffix}, {number} of {self._repeats}"
            yield Progress(description, gap_s + 2 * IDLE_OBSERVATION_S)
            pairs.append(self._trials.run_single_gap(gap_s, quiet_s, flush))
            self._other_process_count = max(self._other_process_count, self._gpu.count_other_processes())
        return pairs

    def _run_gap(self, gap_s: float, flush_cost_s: float) -> Iterator[Progress]:
        baseline = yield from self._run_single_gaps("", gap_s)
        self._warm_calls += [pair.warm for pair in baseline]
        raised: list[CallPair] = []
        flushed: list[CallPair] = []
        quiet_s = None
        if has_low_clock(baseline):
            yield Progress("measuring the hold time", 4 * IDLE_OBSERVATION_S)
            quiet_s = _QUIET_FRACTION * (calibrate_pulse_timing(self._gpu).gap_s or IDLE_OBSERVATION_S)
            raised = yield from self._run_single_gaps(" with the clock up", gap_s, quiet_s)
        extra_s, remaining_s = (float(np.mean(list_extra_times_s(pairs))) for pairs in (baseline, raised or baseline))
        is_cache_sensitive = flush_cost_s > NEGLIGIBLE_FRACTION * max(extra_s, self._warm_s)
        if is_cache_sensitive and remaining_s > NEGLIGIBLE_FRACTION * self._warm_s:
            flushed = yield from self._run_single_gaps(" on a flushed cache", gap_s, quiet_s, flush=True)
        flush_cost_s = min(flush_cost_s, max(remaining_s, 0))
        attribution = attribute_gap(baseline, raised, flushed, flush_cost_s)
        self._add_result("single gap", gap_s, baseline, attribution, CallSeries([pair.cold for pair in baseline]))
        if not raised and gap_s < self._trials.clock.no_change_timeout_s:
            max_wait_s = self._trials.max_lead_in_s + (self._repeats + 1) * gap_s + 2 * IDLE_OBSERVATION_S
            yield Progress(f"a call every {format_duration(gap_s)}", max_wait_s)
            series = self._trials.run_settled_traffic(gap_s, self._repeats)
            pairs = list(map(CallPair, cycle(pair.warm for pair in baseline), series.calls))
            attribution = attribute_gap(pairs, baseline if has_low_clock(pairs) else [], flushed, flush_cost_s)
            self._add_result("periodic", gap_s, pairs, attribution, series)

    @property
    def _warm_s(self) -> float:
        return float(np.mean([call.total_s for call in self._warm_calls]))

    def _add_result(
        self, kind: ScenarioKind, gap_s: float, pairs: list[CallPair], attribution: Attribution, series: CallSeries
    ) -> None:
        extra = attribution.extra
        is_significant = extra.value_s > extra.ci_half_width_s or min(list_extra_times_s(pairs)) > 0
        scenario = Scenario(
            kind=kind,
            gap_s=gap_s,
            n=len(pairs),
            latency=estimate_difference([call.total_s for call in series.calls]),
            extra=extra,
            is_slower=is_significant and extra.value_s > NEGLIGIBLE_FRACTION * self._warm_s,
            parts=attribution.parts,
            clocks=attribution.clocks,
            sm_mhz=float(np.mean([pair.sm_fraction * pair.warm.sm_mhz for pair in pairs])),
            power_w=series.power_w,
        )
        self._results.append(_ScenarioResult(scenario, attribution, series))

    def _run_remedies(self, worst: _ScenarioResult) -> Iterator[Progress]:
        trials, gap_s, call_count = self._trials, worst.scenario.gap_s or 0.0, min(self._repeats, _REMEDY_REPEATS)
        may_be_clock = worst.scenario.clocks != "no"
        lead_in_s = min(worst.series.lead_in_s, trials.clock.no_change_timeout_s) if may_be_clock else 0.0
        max_wait_s = lead_in_s + (call_count + 1) * (gap_s + IDLE_OBSERVATION_S) + 4 * IDLE_OBSERVATION_S
        baseline_w = worst.series.power_w
        if worst.scenario.kind == "single gap":
            # Each of those gaps followed a warm-up, whose power the user's traffic does not draw.
            yield Progress("measuring the power without a remedy", max_wait_s)
            baseline_w = trials.run_traffic(gap_s, 2, trials.function).power_w

        def add_remedy(
            name: RemedyName, series: CallSeries, ahead_s: float | None = None, duty: float | None = None
        ) -> None:
            latencies_s = [call.total_s for call in series.calls]
            remedy = Remedy(
                name=name,
                gap_s=gap_s,
                latency=estimate_difference(latencies_s),
                gain=estimate_difference([call.total_s for call in worst.series.calls], latencies_s),
                extra_power_w=series.power_w - baseline_w if series.power_w and baseline_w else None,
                ahead_s=ahead_s,
                duty=duty,
            )
            self._remedies.append(remedy)

        yield Progress("trying a warm-up ahead of each request", max_wait_s)
        series = trials.run_traffic(gap_s, call_count, trials.function, lead_in_s, warm_ahead=True)
        add_remedy("warm ahead", series, ahead_s=series.ahead_s)
        if may_be_clock:
            yield Progress("trying keep_warm", max_wait_s)
            with keep_gpu_warm(self._gpu, gap_s + IDLE_OBSERVATION_S) as handle:

                def run_request() -> None:
                    with handle.request():
                        trials.function()
                        self._gpu.synchronize()

                series = trials.run_traffic(gap_s, call_count, run_request, lead_in_s)
                add_remedy("keep warm", series, duty=handle.status.duty)

    def build_explanation(self, first_calls_s: Sequence[float]) -> Explanation:
        """Return the result after `run`. `first_calls_s` has the function's first call in each new process."""
        scenarios = [result.scenario for result in self._results]
        is_clock = any(scenario.clocks in ("yes", "partly") for scenario in scenarios)
        conditions = {"persistence-on", "locked-clocks", "app-clocks"} if is_clock else {"persistence-on"}
        return Explanation(
            card=self._gpu.gpu_info.name,
            driver=self._gpu.gpu_info.driver,
            warm=estimate_difference([call.total_s for call in self._warm_calls]),
            warm_mhz=self._trials.clock.full_mhz,
            clocks=max(scenarios, key=lambda scenario: scenario.extra.value_s).clocks,
            scenarios=[self._build_first_call_scenario(first_calls_s), *scenarios] if first_calls_s else scenarios,
            remedies=self._remedies,
            commands=[
                command
                for command in self._gpu.list_admin_commands()
                if command.condition.partition("=")[0] in conditions
            ],
            notes=list(self._iter_notes(has_first_call=bool(first_calls_s), is_clock=is_clock)),
        )

    def _iter_notes(self, has_first_call: bool, is_clock: bool) -> Iterator[str]:
        if not has_first_call:
            yield "CUDA was already initialised, so start-up was not measured; `ramp-study explain` measures it."
        if self._other_process_count:
            yield f"{self._other_process_count} other process(es) had this GPU open; their work affects these times."
        is_no_boost_supported = not get_no_boost_unsupported_reason(self._gpu.gpu_info.driver)
        if is_clock and is_no_boost_supported and os.environ.get(BOOST_VARIABLE) == "1":
            yield f"{BOOST_VARIABLE}=1 is set; without it, an open context may hold the clock up by itself."
        if min(call.launch_s / call.total_s for call in self._warm_calls) > _BLOCKING_FRACTION:
            yield "The function returns only once the GPU is done, so host time includes its own waits."

    def _build_first_call_scenario(self, first_calls_s: Sequence[float]) -> Scenario:
        clock = self._trials.clock
        idle = [result for result in self._results if result.scenario.kind == "single gap"][-1]  # the longest gap
        is_clock_observed = idle.scenario.clocks != "no" or (idle.scenario.gap_s or 0) >= clock.no_change_timeout_s
        max_slowdown = clock.full_mhz / (self._gpu.gpu_info.min_sm_mhz or 0.1 * clock.full_mhz)
        unobserved_clock_s = 0 if is_clock_observed else self._warm_s * (max_slowdown - 1)
        attribution = attribute_first_call(first_calls_s, self._warm_s, idle.attribution, unobserved_clock_s)
        return Scenario(
            kind="first call",
            gap_s=None,
            n=len(first_calls_s),
            latency=estimate_difference(first_calls_s),
            extra=attribution.extra,
            is_slower=min(first_calls_s) > (1 + NEGLIGIBLE_FRACTION) * self._warm_s,
            parts=attribution.parts,
            clocks=attribution.clocks,
        )
