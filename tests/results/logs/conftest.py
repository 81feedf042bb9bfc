import json

import pytest

from ramp_study.report.output import render_report
from ramp_study.results.loader import load_log


@pytest.fixture
def log_path(tmp_path):
    return tmp_path / "clocks.log"


@pytest.fixture
def load_content(log_path):
    """Return a function from a log's text or bytes to its results."""

    def load_content(content, **options):
        log_path.write_bytes(content.encode() if isinstance(content, str) else content)
        return load_log(log_path, **options)

    return load_content


@pytest.fixture
def show_json(load_content):
    """Return a function from a log's text or bytes to what `show --json` prints."""
    return lambda content, **options: json.loads(render_report("log", load_content(content, **options), "json"))
