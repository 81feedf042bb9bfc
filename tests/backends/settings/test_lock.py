import os
import stat
import sys

import pytest

from ramp_study.backends.settings.journal import lock_gpu
from ramp_study.core.errors import RampStudyError

pytestmark = pytest.mark.usefixtures("state_directory")
posix_only = pytest.mark.skipif(sys.platform == "win32", reason="POSIX files")


def test_lock_gpu_admits_one_run_for_each_gpu():
    refused = pytest.raises(RampStudyError, match="another ramp-study run is using GPU-a")
    with lock_gpu("GPU-a"), lock_gpu("GPU-b"), refused, lock_gpu("GPU-a"):
        pass
    with lock_gpu("GPU-a"):
        pass


def test_lock_gpu_does_not_convert_errors_from_its_block():
    with pytest.raises(FileNotFoundError), lock_gpu("GPU-a"):
        raise FileNotFoundError


@posix_only
def test_lock_file_is_readable_by_other_users_under_any_umask(state_directory):
    previous = os.umask(0o077)
    try:
        with lock_gpu("GPU-a"):
            modes = {stat.S_IMODE(path.stat().st_mode) for path in state_directory.iterdir()}
    finally:
        os.umask(previous)
    assert modes == {0o444}


@posix_only
@pytest.mark.parametrize("kind", ["link", "fifo"])
def test_lock_gpu_rejects_anything_but_a_regular_file(state_directory, kind):
    path, target = state_directory / "ramp-study-GPU-a.run.lock", state_directory / "target"
    if kind == "link":
        path.symlink_to(target)
    else:
        os.mkfifo(path)
    with pytest.raises(RampStudyError, match="cannot lock"), lock_gpu("GPU-a"):
        pass
    assert not target.exists()
