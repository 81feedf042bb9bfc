"""Snapshots of what is released. They were written by release 0.2.1, and only grow.

With RAMP_STUDY_EXTEND_SNAPSHOTS=1, the tests add new entries to them and create those that are missing.
"""

import os
from pathlib import Path

_DIRECTORY = Path(__file__).with_name("snapshots")
_IS_EXTENDING = os.environ.get("RAMP_STUDY_EXTEND_SNAPSHOTS") == "1"


def read_snapshot(name, current_lines):
    """Return the lines of the snapshot `name`. `current_lines` only creates a missing one."""
    path = _DIRECTORY / name
    if _IS_EXTENDING and not path.exists():
        _write_lines(path, current_lines)
    return path.read_text(encoding="utf-8").splitlines()


def find_removed_entries(name, entries):
    """Return the entries of the snapshot `name` that are not in `entries`."""
    expected_entries = set(read_snapshot(name, sorted(entries)))
    assert expected_entries
    if _IS_EXTENDING:
        _write_lines(_DIRECTORY / name, sorted(expected_entries | set(entries)))
    return sorted(expected_entries - set(entries))


def _write_lines(path, lines):
    path.write_text("".join(f"{line}\n" for line in lines), encoding="utf-8")
