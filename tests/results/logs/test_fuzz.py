"""A corrupted log gives a result or a one-line error, and never another exception."""

import os
import random

import pytest

from ramp_study.core.errors import InputError
from ramp_study.report.output import render_report
from tests.results.logs.synthetic import FORMATTERS, GpuModel

_ROUND_COUNT = int(os.environ.get("RAMP_STUDY_FUZZ_ROUNDS", "25"))
_FRAGMENTS = [*(bytes([code]) for code in b'\0\n\r\t ,;"#:.-/09\xff'), b"\xff\xfe", b"[N/A]", b"1e99", b"9" * 400]
_FRAGMENTS.append("²٣".encode())


def corrupt_content(content, rng):
    for _ in range(rng.choice([1, 1, 3, 10])):
        offset, lines = rng.randrange(len(content) + 1), content.splitlines(keepends=True)
        row, fragment = rng.randrange(len(lines) + 1), rng.choice(_FRAGMENTS)
        content = rng.choice(
            [
                content[:offset],
                content[:offset] + fragment + content[offset + rng.randrange(3) :],
                content[:offset] + content[offset + rng.randrange(200) :],
                content[:offset] + rng.randbytes(20) + content[offset:],
                content.replace(content[offset : offset + rng.randint(1, 4)] or b"?", rng.choice([fragment, b""])),
                b"".join(lines[:row] + lines[rng.randrange(len(lines) + 1) :]),
                b"".join(lines[:row] + lines[row : row + 1] * 30 + lines[row:]),
                b"".join(lines[:2] + rng.sample(lines, min(len(lines), 3))),
            ]
        )
    return content


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("name", FORMATTERS)
def test_corrupted_log_gives_a_result_or_an_input_error(load_content, name):
    content, messages = FORMATTERS[name](GpuModel().generate_polls(cycles=1, interval_s=0.25)).encode(), []
    for seed in range(_ROUND_COUNT):
        rng = random.Random(f"{name} {seed}")
        columns = rng.choice([None] * 9 + ["timestamp,clocks.sm,index,power.draw"])
        try:
            results = load_content(corrupt_content(content, rng), columns=columns, interval=rng.choice([None, "1s"]))
        except InputError as error:
            messages.append(str(error))
            continue
        assert all(render_report("log", results, report_format) for report_format in ("json", "text"))
    assert len(messages) < _ROUND_COUNT
    assert all(message.isprintable() for message in messages)
