"""`ramp-study keep-warm`: holds the clock up from a separate process."""

import time
from collections.abc import Sequence
from contextlib import ExitStack

from ramp_study.backends.device_selection import SelectedGpu
from ramp_study.backends.hardware import GpuMonitor, GpuUsage, open_in_process_gpu, open_monitor
from ramp_study.backends.user_command import UserCommand
from ramp_study.backends.worker_process import WorkerProcess
from ramp_study.core.conditions import BOOST_VARIABLE
from ramp_study.core.errors import GpuError, RampStudyError
from ramp_study.core.text import print_to_stderr
from ramp_study.core.units import format_duration
from ramp_study.profiling.keep_warm import KeepWarmStatus, keep_gpu_warm

_POLL_S = 0.1


class KeepWarmWorker:
    """The service of the process that owns the CUDA context."""

    def start(self, timeout_s: float) -> None:
        self._cleanup = ExitStack()
        self._handle = self._cleanup.enter_context(keep_gpu_warm(open_in_process_gpu(0), timeout_s))

    def get_status(self) -> KeepWarmStatus:
        return self._handle.status


class _WorkerSupervisor:
    """Stops the worker when its timeout expires, because an open context alone can hold the clock up."""

    def __init__(self, gpu: SelectedGpu, timeout_s: float) -> None:
        self._gpu, self._timeout_s = gpu, timeout_s
        self._worker: WorkerProcess[KeepWarmWorker] | None = None
        self.statuses: list[KeepWarmStatus] = []  # the last of each worker

    def start(self) -> None:
        # Without that variable, the context's own boost often makes pulses unnecessary.
        self._worker = WorkerProcess(KeepWarmWorker, {BOOST_VARIABLE: None, **self._gpu.isolating_variables})
        self._worker.call(KeepWarmWorker.start, self._timeout_s)
        self.statuses.append(self._worker.call(KeepWarmWorker.get_status))

    def poll(self) -> bool:
        """Update the status, and return whether the worker is still running."""
        if self._worker:
            self.statuses[-1] = self._worker.call(KeepWarmWorker.get_status)
            if self.statuses[-1].has_expired:
                self.stop()
        return self._worker is not None

    def stop(self) -> None:
        if self._worker:
            self._worker.stop()
        self._worker = None


def run_keep_warm_command(selector: str, timeout_s: float, arguments: Sequence[str]) -> int:
    """Return the exit code. Once the command has started, no failure here ends it or changes its exit code."""
    command = UserCommand(arguments)
    with open_monitor(selector) as monitor:
        if not monitor.allows_several_processes():
            raise GpuError(
                "this GPU's compute mode admits one process at a time, so keep-warm would lock the program out; "
                "use ramp_study.keep_warm inside the program"
            )
        supervisor, initial_usage = _WorkerSupervisor(monitor.gpu, timeout_s), monitor.read_usage()
        try:
            supervisor.start()
            print_to_stderr(f"ramp-study: Holding the clock{_describe_usage(initial_usage, monitor.read_usage())}.")
            with command.run():
                _poll_until_end(supervisor, monitor, command, has_command=bool(arguments))
        finally:
            supervisor.stop()
    print_to_stderr(f"ramp-study: {describe_cost(supervisor.statuses)}")
    return command.exit_code


def _poll_until_end(
    supervisor: _WorkerSupervisor, monitor: GpuMonitor, command: UserCommand, has_command: bool
) -> None:
    try:
        while not command.has_ended:
            if not supervisor.poll():
                if not has_command:
                    return
                if monitor.read_utilisation_pct():
                    supervisor.start()
            time.sleep(_POLL_S)
    except RampStudyError as error:
        if not has_command:
            raise
        supervisor.stop()
        print_to_stderr(f"ramp-study: keep-warm stopped, and the command continues: {error}")


def _describe_usage(before: GpuUsage, after: GpuUsage) -> str:
    text = ""
    if before.memory_bytes and after.memory_bytes:
        text += f" with {(after.memory_bytes - before.memory_bytes) >> 20} MiB of GPU memory"
    if before.power_mw and after.power_mw:
        text += f"; the GPU draws {after.power_mw / 1000:.0f} W, against {before.power_mw / 1000:.0f} W"
    return text


def describe_cost(statuses: Sequence[KeepWarmStatus]) -> str:
    duty = max(status.duty for status in statuses)
    if not duty:
        return "An open context was enough: no kernel was launched, so the program never waited for one."
    wait_s = max(status.longest_wait_s for status in statuses)
    return (
        f"The pulses took up to {duty:.0%} of the GPU's time. Processes are time-sliced, so work that arrived "
        f"during a pulse waited up to {format_duration(wait_s)} for each slice. "
        f"The clock dropped {sum(status.drops for status in statuses)} time(s)."
    )
