"""Prints how often `compare` raises a false alarm, and how often it detects an injected regression.

Each pool holds independent simulated runs with seeds of their own. The pairs are drawn without replacement from all
that the pools allow, so they are distinct but share runs.
"""

import argparse
import dataclasses
import itertools
import random
import tempfile
from collections import Counter
from pathlib import Path

import msgspec
import numpy as np

from ramp_study.core.metric import get_metric_spec
from ramp_study.results.comparison.gate import compare_sides
from ramp_study.results.comparison.sides import ResultSet
from tests.results.comparison import profiles
from tests.simulated_runs import simulate

# Profile edits that worsen one metric by twice its margin.
RAMP_REGRESSIONS = {
    "slower ramp-up": (profiles.SLOWER_RAMP, "ramp_up.t90"),
    "longer hold": (profiles.LONGER_HOLD, "ramp_down.hold"),
}
REGRESSIONS = RAMP_REGRESSIONS | {
    "lower sustained clock": ({"sustained_mhz = 1370": "sustained_mhz = 1288"}, "throttle.sustained_clock"),
}


def build_pool(directory, edits, seeds, plan):
    directory.mkdir(parents=True, exist_ok=True)
    profile = profiles.write_profile(directory / "gpu.toml", edits)
    for seed in seeds:
        if not (directory / str(seed)).exists():
            simulate(directory / str(seed), profile, seed, plan, label=f"gpu-{seed}")
    return [ResultSet.load(directory / str(seed)) for seed in seeds]


def draw_pairs(candidates, count, seed):
    pairs = list(candidates)
    return random.Random(seed).sample(pairs, min(count, len(pairs)))


def run_study(directory, plan, regressions, run_count, regressed_run_count, pair_count, seed):
    """Return the comparisons of each row. No two runs share a seed."""
    seeds = itertools.count(seed)
    base = build_pool(directory / "same", {}, list(itertools.islice(seeds, run_count)), plan)
    candidates = {"none": itertools.combinations(base, 2)}
    for name, (edits, _) in regressions.items():
        pool_seeds = list(itertools.islice(seeds, regressed_run_count))
        candidates[name] = itertools.product(
            base, build_pool(directory / name.replace(" ", "-"), edits, pool_seeds, plan)
        )
    return {
        name: [compare_sides(*pair).result for pair in draw_pairs(pairs, pair_count, seed)]
        for name, pairs in candidates.items()
    }


def compute_detection_rate(comparisons, regression):
    """Count only failures of the injected metric itself."""
    name = REGRESSIONS[regression][1]
    return np.mean([any(change.name == name for change in comparison.regressions) for comparison in comparisons])


def shift_metric(result, change, offset):
    """Return `result` with every trial of the metric behind `change` moved by `offset`."""
    key_fields = ("name", "condition", "workload", "domain")

    def shift(metric):
        if any(getattr(metric, field) != getattr(change, field) for field in key_fields):
            return metric
        moved = {field: value + offset for field in ("value", "low", "high") if (value := getattr(metric, field))}
        return msgspec.structs.replace(metric, values=tuple(value + offset for value in metric.values), **moved)

    return dataclasses.replace(result, metrics=list(map(shift, result.metrics)))


def iterate_shifted_exit_codes(base, new):
    """Worsen each gated metric of `new` in turn by twice its margin, and yield its name and the exit code."""
    for change in compare_sides(base, new).result.metrics:
        if change.gate and change.margin and not change.name.endswith("_tail"):
            for sign in {"higher": [1], "lower": [-1], "either": [1, -1]}[get_metric_spec(change.name).worse]:
                if change.new.value + sign * 2 * change.margin > 0:
                    shifted = shift_metric(new.results[0], change, sign * 2 * change.margin)
                    yield change.name, compare_sides(base, ResultSet(new.path, [shifted])).result.exit_code


def format_row(title, exit_codes):
    counts = Counter(exit_codes)
    return (
        f"| {title} | {len(exit_codes)} | "
        + " | ".join(f"{counts[code] / len(exit_codes):.1%}" for code in (0, 1, 3))
        + " |"
    )


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--plan", default="standard")
    parser.add_argument("--pairs", type=int, default=500)
    parser.add_argument("--shifted-pairs", type=int, default=500, help="in which each gated metric is shifted")
    parser.add_argument("--runs", type=int, default=40, help="in the pool of the unchanged GPU")
    parser.add_argument("--regressed-runs", type=int, default=13, help="in each pool of a changed GPU")
    parser.add_argument("--seed", type=int, default=1000)
    parser.add_argument("--keep", type=Path, metavar="DIR", help="store the runs here, and reuse those already there")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as temporary_directory:
        directory = options.keep or Path(temporary_directory)
        results = run_study(
            directory, options.plan, REGRESSIONS, options.runs, options.regressed_runs, options.pairs, options.seed
        )
        base = build_pool(directory / "same", {}, range(options.seed, options.seed + options.runs), options.plan)
    print("| Injected | Comparisons | Exit 0 | Exit 1 | Exit 3 |\n|---|---|---|---|---|")
    for name, comparisons in results.items():
        print(format_row(name, [comparison.exit_code for comparison in comparisons]), flush=True)
    pairs = draw_pairs(itertools.permutations(base, 2), options.shifted_pairs, options.seed)
    shifted = [entry for pair in pairs for entry in iterate_shifted_exit_codes(*pair)]
    print(format_row("each gated metric, by twice its margin", [exit_code for _, exit_code in shifted]))
    for name, count in Counter(name for name, exit_code in shifted if exit_code == 0).items():
        print(f"Missed {count} times: {name}")
    undecided = Counter(
        f"{change.condition} {change.name} {change.workload or ''}: {change.gate}"
        for comparison in results["none"]
        for change in comparison.metrics
        if change.gate in ("failed", "open")
    )
    for description, count in undecided.most_common():
        print(f"With nothing injected, {count} times: {description}")


if __name__ == "__main__":
    main()
