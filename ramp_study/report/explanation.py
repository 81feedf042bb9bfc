"""The report of `explain`: the extra latency after each gap by cause, and the remedies."""

from __future__ import annotations

from typing import TYPE_CHECKING

from ramp_study.analysis.attribution import CAUSES, Cause, DurationEstimate
from ramp_study.core.units import format_duration
from ramp_study.report.document import Block, BulletList, Command, Document, DocumentFormat, Paragraph, Section, Table
from ramp_study.report.formatting import format_range

if TYPE_CHECKING:
    from ramp_study.profiling.explain import Explanation, Remedy, Scenario

_MIN_PART_S = 1e-8  # less is a rounding error
_CAUSE_TITLES: dict[Cause, str] = {
    "start-up": "one-time start-up",
    "sm clock": "SM clock",
    "memory clock": "memory clock",
    "cache": "cold L2 cache",
    "host": "host and launch",
    "unexplained": "unexplained",
}


def build_document(explanation: Explanation, document_format: DocumentFormat) -> Document:
    remedies = explanation.remedies
    commands = [Command(f"{item.condition}: {item.command}   undo: {item.undo}") for item in explanation.commands]
    blocks: list[Block] = [
        Paragraph(f"Is it the clock? {explanation.clocks.capitalize()}.", "lead"),
        Paragraph(f"Back to back: {_format_amount(explanation.warm)} at {explanation.warm_mhz:.0f} MHz."),
        *map(_build_scenario, explanation.scenarios),
    ]
    if remedies:
        title = f"Remedies, tried with gaps of {format_duration(remedies[0].gap_s)}"
        blocks.append(Section(title, [BulletList([_describe_remedy(remedy) for remedy in remedies], "advice")]))
    blocks += [Section("For an administrator; not tried", commands), *map(Paragraph, explanation.notes)]
    return Document(f"{explanation.card}, driver {explanation.driver}", blocks)


def build_json(explanation: Explanation) -> Explanation:
    return explanation


def _format_interval(amount: DurationEstimate) -> str:
    """Return the CI, or nothing if its ends are equal to three significant digits."""
    interval = format_range(amount.low_s, amount.high_s, "s")
    return interval if " to " in interval else ""


def _format_amount(amount: DurationEstimate) -> str:
    interval = _format_interval(amount)
    return format_duration(amount.value_s) + (f" (95% CI {interval})" if interval else "")


def _build_scenario(scenario: Scenario) -> Section:
    gap = format_duration(scenario.gap_s or 0)
    titles = {"single gap": f"After one gap of {gap}", "periodic": f"In steady state, with gaps of {gap}"}
    title = f"{titles.get(scenario.kind, 'First call of a process')}: {format_duration(scenario.latency.value_s)}"
    if scenario.sm_mhz:
        title += f" at {scenario.sm_mhz:.0f} MHz"
    if not scenario.cause:
        return Section(
            title, [BulletList([f"Not clearly slower: the difference is {_format_amount(scenario.extra)}."])]
        )
    rows = [
        [
            _CAUSE_TITLES[cause],
            format_duration(part.value_s),
            f"{part.value_s / scenario.extra.value_s:.0%}",
            _format_interval(part),
        ]
        for cause in CAUSES
        if max(abs((part := scenario.parts[cause]).value_s), part.high_s or 0) >= _MIN_PART_S
    ]
    summary = f"{_format_amount(scenario.extra)} extra. Is it the clock? {scenario.clocks.capitalize()}."
    return Section(title, [BulletList([summary]), Table(["Cause", "Time", "Fraction", "95% CI"], rows)])


def _describe_remedy(remedy: Remedy) -> str:
    if remedy.duty is not None:
        method = f"ramp_study.keep_warm, at a duty cycle of {remedy.duty:.0%}"
    else:
        method = f"Warm up and call once, {format_duration(remedy.ahead_s or 0)} ahead of the request"
    cost = "" if remedy.extra_power_w is None else f", for {remedy.extra_power_w:+.0f} W"
    return f"{method}: {format_duration(remedy.latency.value_s)}, a gain of {_format_amount(remedy.gain)}{cost}."
