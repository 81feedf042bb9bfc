"""`explain` on functions that are slow for an injected reason."""

import json
import subprocess
import sys
from pathlib import Path

from ramp_study.core.units import format_duration

_FILE = Path(__file__).with_name("injected_functions.py")
# By function: the injected cause, a title, and the options of `explain`.
_CASES = {
    "run_long_kernel": ("sm clock", "4 ms kernel, `no-boost`, 3 s gap", "--gap", "3s", "--condition", "no-boost"),
    "run_short_kernel": ("host", "20 µs kernel, 1 s gap", "--gap", "1s"),
    "run_uncompiled_kernel": ("start-up", "A first call that compiles", "--gap", "10ms"),
    "run_cached_kernel": (
        "cache",
        "L2-sized kernel, evicted in a 100 ms gap",
        "--gap",
        "100ms",
        "--between",
        f"{_FILE}:flush_l2",
    ),
}


def measure(directory):
    for name, (_, _, *options) in _CASES.items():
        command = [sys.executable, "-m", "ramp_study", "explain", f"{_FILE}:{name}", "--json"]
        with (directory / f"{name}.json").open("w") as output:
            subprocess.run([*command, "--timeout", "20s", *options], stdout=output, check=False)


def build_table(directory):
    rows = [("Case", "Warm", "Extra", "Largest cause", "On the injected cause", "Clock?", "Remedies")]
    for name, (cause, title, *_) in _CASES.items():
        explanation = json.loads((directory / f"{name}.json").read_text())
        kind = "first call" if cause == "start-up" else "single gap"
        scenario = next(scenario for scenario in explanation["scenarios"] if scenario["kind"] == kind)
        parts_s = {key: part["value_s"] for key, part in scenario["parts"].items()}
        extra_s = scenario["extra"]["value_s"]
        remedies = [
            f"{remedy['name']}: {format_duration(remedy['latency']['value_s'])}, {remedy['extra_power_w'] or 0:+.0f} W"
            for remedy in explanation["remedies"]
            if cause != "start-up"
        ]
        times = map(format_duration, (explanation["warm"]["value_s"], extra_s))
        largest, fraction = max(parts_s, key=parts_s.get), f"{parts_s[cause] / extra_s:.0%}"
        rows.append((title, *times, largest, fraction, scenario["clocks"], "; ".join(remedies)))
    return rows
