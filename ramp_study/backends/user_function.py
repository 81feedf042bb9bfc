"""Imports a user's function, and reports its exceptions as one-line errors."""

import importlib
import importlib.util
import sys
import traceback
from collections.abc import Iterator
from contextlib import contextmanager
from functools import reduce
from pathlib import Path

from ramp_study.backends.protocols import Function
from ramp_study.core.errors import InputError, RampStudyError

_PACKAGE_DIRECTORY = Path(__file__).parents[1]
_MAX_MESSAGE_LENGTH = 400


def load_function(target: str) -> Function:
    """Return the function that `target`, MODULE:FUNCTION or FILE.py:FUNCTION, names.

    Call this only in a worker process: it sets `sys.path` and `sys.argv` as running the module would.
    """
    location, _, name = target.rpartition(":")
    if not location or not name:
        raise InputError(f"{target!r} names no function; write MODULE:FUNCTION or FILE.py:FUNCTION")
    path, is_file = Path(location).resolve(), location.endswith(".py")
    if is_file and not path.is_file():
        raise InputError(f"{location} does not exist")
    sys.path.insert(0, str(path.parent if is_file else Path.cwd()))
    sys.argv[:] = [location]
    with translate_user_errors(location):
        module = _import_file(path) if is_file else importlib.import_module(location)
    function = reduce(lambda owner, part: getattr(owner, part, None), name.split("."), module)
    if not callable(function):
        raise InputError(f"{location} has no function {name}")
    return function


def _import_file(path: Path) -> object:
    """Import `path` once, so that two functions from one file share its data."""
    name = path.stem
    while name in sys.modules:
        if getattr(sys.modules[name], "__file__", None) == str(path):
            return sys.modules[name]
        name = f"_{name}"
    spec = importlib.util.spec_from_file_location(name, path)
    assert spec
    assert spec.loader
    module = sys.modules[name] = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module


@contextmanager
def translate_user_errors(target: str) -> Iterator[None]:
    """Convert an exception to an InputError that names `target` and the outermost line of user code."""
    try:
        yield
    except RampStudyError:
        raise
    except (Exception, SystemExit) as error:
        locations = [
            f" at {frame.filename}:{frame.lineno}"
            for frame in traceback.extract_tb(error.__traceback__)
            if frame.line and _is_user_file(frame.filename)
        ]
        message = " ".join(str(error).split())[:_MAX_MESSAGE_LENGTH]
        raise InputError(f"{target} raised {type(error).__name__}{''.join(locations[:1])}: {message}") from error


def _is_user_file(file_name: str) -> bool:
    return "importlib" not in file_name and not Path(file_name).is_relative_to(_PACKAGE_DIRECTORY)
