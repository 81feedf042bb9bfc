"""Measures ramp_study against other tools on this machine's first GPU, and prints the tables. Changes no setting."""

import argparse
from importlib import import_module
from pathlib import Path

_PARTS = ("sensors", "injected", "timers")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("directory", type=Path, help="for the raw data; a part that is there is not measured again")
    parser.add_argument("--part", choices=_PARTS, action="append")
    options = parser.parse_args()
    for name in options.part or _PARTS:
        part, directory = import_module(f"{__package__}.{name}"), options.directory / name
        if not directory.exists():
            directory.mkdir(parents=True)
            part.measure(directory)
        header, *rows = part.build_table(directory)
        print(f"\n{part.__doc__}\n")
        for row in (header, ["---"] * len(header), *rows):
            print(f"| {' | '.join(row)} |", flush=True)


if __name__ == "__main__":
    main()
