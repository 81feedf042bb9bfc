"""Prints how often the estimators are right on synthetic ramps, as the tables of docs/accuracy.md."""

import argparse

import numpy as np

from tests.analysis import coverage_study


def format_rate(outcomes):
    return f"{np.mean(outcomes):.1%} of {len(outcomes):,}" if outcomes else "none"


def print_table(header, rows):
    print()
    for row in (header, ["---"] * len(header), *rows):
        print("| " + " | ".join(row) + " |")


def select_design(results, design):
    return [result for result in results if result.case.design == design]


def print_coverage(heading, groups):
    rows = [
        [
            name,
            *(
                format_rate(coverage_study.check_intervals(select_design(results, design)))
                for design in coverage_study.DESIGNS
            ),
            format_rate(coverage_study.check_bounds(results)),
        ]
        for name, results in groups.items()
    ]
    print_table(
        [heading, *(f"{design.trials} {design.phases} phases" for design in coverage_study.DESIGNS), "Bounds hold"],
        rows,
    )


def print_checks(results):
    random = [result for result in results if result.case.design.phases == "random"]
    rows = [
        ["Coverage over all random-phase cases", format_rate(coverage_study.check_intervals(random)), "93 to 98%"],
        *(
            [f"Coverage of `{part}`", format_rate(coverage_study.check_intervals(results, [part])), "at least 93%"]
            for part in ("delay", "t90", "tau")
        ),
        [
            "Median error of a `tau` of 3 refreshes or more",
            f"{np.median(coverage_study.list_tau_errors(results)):.1%}",
            "at most 5%",
        ],
        ["Flat cases that yield a ramp", format_rate(coverage_study.check_false_ramps(results)), "at most 1%"],
        ["Ramps reported `absent`", format_rate(coverage_study.check_missed_ramps(results)), ""],
        [
            "Step traces that yield a measured `tau`",
            format_rate(coverage_study.check_false_taus(results)),
            "at most 1%",
        ],
        [
            "Shape classified correctly, given 15 readings on the rise",
            format_rate(coverage_study.check_shapes(results)),
            "",
        ],
    ]
    for design in coverage_study.DESIGNS:
        width = np.median(coverage_study.list_t90_half_widths(select_design(results, design)))
        rows.append(
            [f"Median interval on a periodic `t90`, {design.trials} {design.phases} phases", f"±{width:.1%}", ""]
        )
    print_table(["Check", "Result", "Target"], rows)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seed", type=int, default=2027)
    parser.add_argument("--per-cell", type=int, default=500, help="cases for each shape and design")
    options = parser.parse_args()
    results = [coverage_study.run_case(case) for case in coverage_study.list_cases(options.seed, options.per_cell)]
    print(f"{len(results):,} synthetic cases, seed {options.seed}.")
    ramps = [shape for shape in coverage_study.SHAPES if shape != "flat"]
    print_coverage("Shape", {shape: [result for result in results if result.case.shape == shape] for shape in ramps})
    print_coverage(
        "Sensor",
        {sensor.name: [result for result in results if result.sensor == sensor] for sensor in coverage_study.SENSORS},
    )
    print_checks(results)


if __name__ == "__main__":
    main()
