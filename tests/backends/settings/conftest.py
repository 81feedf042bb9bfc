import pytest


@pytest.fixture
def state_directory(tmp_path, monkeypatch):
    monkeypatch.setenv("RAMP_STUDY_STATE_DIR", str(tmp_path))
    return tmp_path
