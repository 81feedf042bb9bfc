"""Failures that the user can act on."""

import traceback
from pathlib import Path

ERROR_EXIT_CODE = 2


class RampStudyError(Exception):
    """The job could not run. The message is one line: the cause, then the remedy."""


class InputError(RampStudyError):
    """An argument, plan, profile, log or user function is invalid."""


class StorageError(RampStudyError):
    """A stored run or recording is missing or damaged, or a file cannot be written."""


class GpuError(RampStudyError):
    """The GPU or its driver failed, is busy, or refused a setting."""


class GpuUnavailableError(GpuError):
    """There is no NVIDIA GPU, driver or cupy to use."""


class WorkerError(GpuError):
    """A helper process died or timed out. A new one may succeed."""


class WorkerTimeoutError(WorkerError):
    """A helper process did not answer in time."""


def describe_error(error: BaseException) -> str:
    """Format `error` on one line. For an unexpected type, name the innermost line of this package that it passed."""
    if isinstance(error, RampStudyError):
        return " ".join(str(error).splitlines())
    package_directory = Path(__file__).parents[1]
    locations = [
        f" at {path.relative_to(package_directory.parent).as_posix()}:{frame.lineno}"
        for frame in traceback.extract_tb(error.__traceback__)
        if (path := Path(frame.filename)).is_relative_to(package_directory)
    ]
    return " ".join(f"unexpected {type(error).__name__}{''.join(locations[-1:])}: {error}".split()).removesuffix(":")
