"""`measure` against `do_bench` and nvbench, all on a flushed L2 cache, as errors against long reference runs."""

import json
import os
import subprocess
import sys

from ramp_study.core.conditions import BOOST_VARIABLE
from ramp_study.core.units import format_duration

_CONDITIONS = {"default": {}, "no-boost": {BOOST_VARIABLE: "1"}}
_TOOLS = ("`measure`", "`do_bench`", "nvbench")


def measure(directory):
    for condition, variables in _CONDITIONS.items():
        command = [sys.executable, "-m", f"{__package__}.timed_kernels", str(directory / condition)]
        subprocess.run(command, env=os.environ | variables, check=False)


def build_table(directory):
    rows = [("Kernel", "Reference: burst, sustained", *(f"{tool}: errors, time" for tool in _TOOLS))]
    worst = dict.fromkeys(_TOOLS, 0.0)
    for condition in _CONDITIONS:
        for kernel, results in json.loads((directory / f"{condition}.json").read_text()).items():
            cells = []
            for tool in _TOOLS:
                # The other tools give one time, which is compared with both references.
                *times_s, duration_s = results[tool.strip("`")]
                if times_s[0] is None:
                    cells.append(f"no result; {duration_s:.1f} s")
                    continue
                errors = [times_s[0] / results["reference"][0] - 1, times_s[-1] / results["reference"][1] - 1]
                worst[tool] = max(worst[tool], *map(abs, errors))
                cells.append(f"{errors[0]:+.1%}, {errors[1]:+.1%}; {duration_s:.1f} s")
            rows.append((f"{kernel}, `{condition}`", ", ".join(map(format_duration, results["reference"])), *cells))
    return [*rows, ("Worst error of a result", "", *(f"{error:.1%}" for error in worst.values()))]
