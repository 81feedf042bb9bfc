"""Plain text: sanitising, counts and lists."""

import sys
from collections.abc import Iterable, Sequence
from contextlib import suppress

_MAX_JOINED_VALUES = 4


def escape_unprintable(text: str) -> str:
    """Return `text` with control characters escaped, so that a stored name cannot steer the terminal."""
    if text.isprintable():
        return text
    return "".join(character if character.isprintable() else ascii(character)[1:-1] for character in text)


def print_to_stderr(text: str) -> None:
    """Print `text` and ignore write errors, because stderr may be closed after a hang-up."""
    with suppress(OSError):
        print(text, file=sys.stderr)


def format_count(count: int, noun: str) -> str:
    """Return `count` and `noun`, in the plural unless `count` is 1."""
    return f"{count} {noun}" if count == 1 else f"{count} {noun}s"


def list_distinct(values: Iterable[str | None]) -> list[str]:
    """Return the non-empty values in order of first appearance."""
    return list(dict.fromkeys(value for value in values if value))


def join_values(values: Sequence[str]) -> str:
    """Return the first few values, and the count of the others."""
    remaining_count = len(values) - _MAX_JOINED_VALUES
    return "; ".join(values[:_MAX_JOINED_VALUES]) + (f" and {remaining_count} more" if remaining_count > 0 else "")
