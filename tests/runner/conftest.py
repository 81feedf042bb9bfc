from contextlib import suppress

import psutil
import pytest

from tests.runner.stub_runs import RunStub


@pytest.fixture
def make_stub(tmp_path):
    stubs = []

    def make(profile="h100", **values):
        stubs.append(RunStub(tmp_path, profile, **values))
        return stubs[-1]

    yield make
    for process in (process for stub in stubs for process in stub.list_live_processes()):
        with suppress(psutil.NoSuchProcess):
            process.kill()
