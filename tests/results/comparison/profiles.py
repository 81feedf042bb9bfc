"""Simulated H100s with injected differences."""

from importlib.resources import files
from pathlib import Path

# The mean ramp-up is 1.26 governor periods and the mean hold 9.1. Each edit leaves the other nearly alone.
SLOWER_RAMP = {"tick_s = 0.2": "tick_s = 0.24", "hold_ticks = 9": "hold_ticks = 8"}
LONGER_HOLD = {"tick_s = 0.2": "tick_s = 0.1964", "hold_ticks = 9": "hold_ticks = 11"}
SLOW_NVML = {"[power]": "[nvml]\nrefresh_s = 0.5\n\n[power]"}

# The standard plan's ramps, and context cycles.
RAMPS_PLAN = '[idle]\nramps = { spin = 16 }\nwatch = "4s"\n[context]\ncycles = 6\n'


def write_profile(path: Path, edits=None, driver="580.178.04") -> str:
    text = files("ramp_study.backends.simulator").joinpath("profiles/h100.toml").read_text()
    for old, new in (edits or {}).items():
        assert old in text
        text = text.replace(old, new)
    path.write_text(f'driver = "{driver}"\n{text}')
    return str(path)
