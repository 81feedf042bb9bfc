"""`explain` in new processes, which show the start-up time and can be given a timeout."""

import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager

import msgspec

from ramp_study.backends.device_selection import start_worker_on_gpu
from ramp_study.backends.hardware import open_in_process_gpu, read_driver_version, time_first_call
from ramp_study.backends.user_function import load_function, translate_user_errors
from ramp_study.backends.worker_process import WorkerProcess
from ramp_study.core.conditions import BOOST_VARIABLE, get_no_boost_unsupported_reason
from ramp_study.core.errors import GpuError, InputError, WorkerError, WorkerTimeoutError
from ramp_study.core.units import format_duration
from ramp_study.profiling.explain import Explainer, Explanation, Progress

_PROCESS_COUNT = 3


class ExplainOptions(msgspec.Struct, frozen=True, kw_only=True):
    """The options of `ramp-study explain`."""

    target: str
    gaps_s: Sequence[float]
    between: str | None
    repeats: int
    device: str | None
    no_boost: bool
    timeout_s: float  # for each trial, in addition to its gaps and warm-ups


class ExplainWorker:
    """The service of a process that imports the user's function."""

    def load(self, target: str, device: int | None) -> float:
        """Import the function, and return the seconds that this took."""
        begin_s = time.perf_counter()
        self._target, self._device, self._function = target, device, load_function(target)
        return time.perf_counter() - begin_s

    def time_first_call_s(self) -> float:
        with translate_user_errors(self._target):
            return time_first_call(self._function, self._device).duration_s

    def start_trials(self, gaps_s: Sequence[float], between_target: str | None, repeats: int) -> None:
        between = load_function(between_target) if between_target else None
        self._explainer = Explainer(open_in_process_gpu(self._device), self._function, between, repeats)
        self._trials = self._explainer.run(gaps_s)

    def run_next_trial(self) -> Progress | None:
        """Run the trial that was last announced. Return the next one, or None after the last."""
        with translate_user_errors(self._target):
            return next(self._trials, None)

    def build_explanation(self, first_calls_s: Sequence[float]) -> Explanation:
        return self._explainer.build_explanation(first_calls_s)


def explain_in_new_processes(options: ExplainOptions, report_progress: Callable[[str], None]) -> Explanation:
    """Time the first call in several processes, and run the other trials in the last of them."""
    ordinal, variables = _resolve_worker_options(options)
    first_calls_s, imports_s = [], []
    for number in range(1, _PROCESS_COUNT + 1):
        report_progress(f"first call in a new process, {number} of {_PROCESS_COUNT}")
        with _open_worker(options, variables) as worker:
            imports_s.append(worker.call(ExplainWorker.load, options.target, ordinal, timeout_s=options.timeout_s))
            first_calls_s.append(worker.call(ExplainWorker.time_first_call_s, timeout_s=options.timeout_s))
            if number == _PROCESS_COUNT:
                _run_trials(worker, options, report_progress)
                explanation = worker.call(ExplainWorker.build_explanation, first_calls_s)
    notes = [f"Importing the function took {format_duration(min(imports_s))}, which none of these times includes."]
    if first_calls_s[0] > 2 * max(first_calls_s[1:]):
        first, later = format_duration(first_calls_s[0]), format_duration(max(first_calls_s[1:]))
        notes.append(f"The very first call took {first}, and at most {later} in later processes, as with a disk cache.")
    return msgspec.structs.replace(explanation, notes=[*explanation.notes, *notes])


def _run_trials(
    worker: WorkerProcess[ExplainWorker], options: ExplainOptions, report_progress: Callable[[str], None]
) -> None:
    timeout_s = options.timeout_s
    worker.call(ExplainWorker.start_trials, options.gaps_s, options.between, options.repeats, timeout_s=timeout_s)
    while progress := worker.call(ExplainWorker.run_next_trial, timeout_s=timeout_s):
        report_progress(progress.description)
        timeout_s = options.timeout_s + progress.max_wait_s


def _resolve_worker_options(options: ExplainOptions) -> tuple[int | None, dict[str, str]]:
    """Return the workers' CUDA ordinal and environment variables. Raise if the driver does not support no-boost."""
    variables = {}
    if options.no_boost:
        if reason := get_no_boost_unsupported_reason(read_driver_version()):
            raise GpuError(f"no-boost is unsupported: {reason}")
        variables[BOOST_VARIABLE] = "1"
    if options.device is None:
        return None, variables
    worker, gpu, _ = start_worker_on_gpu(options.device)
    worker.stop()
    return gpu.worker_ordinal, variables | gpu.worker_variables


@contextmanager
def _open_worker(options: ExplainOptions, variables: dict[str, str]) -> Iterator[WorkerProcess[ExplainWorker]]:
    try:
        with WorkerProcess(ExplainWorker, variables) as worker:
            yield worker
    except WorkerTimeoutError as error:
        timeout = format_duration(options.timeout_s)
        raise InputError(
            f"{options.target} did not finish within {timeout}; if it is only slow, raise --timeout"
        ) from error
    except WorkerError as error:
        raise InputError(f"while running {options.target}, {error}") from error
