"""`ramp-study doctor`: what works on this machine."""

import platform
import shlex
import sys

from ramp_study import __version__
from ramp_study.backends.hardware import GpuDiagnostics, open_diagnostics
from ramp_study.backends.settings.changes import (
    SETTING_CONDITIONS,
    SettingRefusedError,
    list_admin_commands,
    list_needed_changes,
)
from ramp_study.backends.settings.journal import list_journalled_uuids, lock_gpu
from ramp_study.core.conditions import DEFAULT, get_no_boost_unsupported_reason
from ramp_study.core.gpu_info import list_gpu_facts
from ramp_study.core.units import NS_PER_S, format_duration
from ramp_study.core.workloads import HEAVY_WORKLOAD
from ramp_study.runner import runner as environment
from ramp_study.runner.condition_controller import has_custom_power_limit


def run_doctor(selector: str) -> None:
    """Print the result of each check at once, so that the checks that passed precede an error."""
    print(f"ramp-study {__version__} on Python {platform.python_version()}; the simulator needs nothing more.")
    for name, value in environment.read_variables().items():
        print(f"{name}={value}")
    if journal_count := len(list_journalled_uuids()):
        print(f"{journal_count} GPU(s) have settings that a run changed; if none is running, use `ramp-study restore`.")
    with open_diagnostics(selector) as diagnostics:
        for name, value in list_gpu_facts(diagnostics.gpu_info):
            print(f"{name}: {value}")
        fields = diagnostics.nvml_fields
        print(f"NVML reports: {', '.join(fields.poll_intervals_s)}", *fields.notes, sep="\n")
        if diagnostics.other_process_count:
            print(f"{diagnostics.other_process_count} other process(es) are using this GPU; a run needs exclusive use.")
        _print_conditions(diagnostics)
        with lock_gpu(diagnostics.gpu.uuid):  # these kernels would disturb a run in progress
            interval_s = diagnostics.measure_sample_interval_ns() / NS_PER_S
            print(f"\nKernels compile and run; the true clock is read every {format_duration(interval_s)}.")
            diagnostics.run_workload(HEAVY_WORKLOAD)
            print("cuBLAS runs. This machine is ready.")


def _print_conditions(diagnostics: GpuDiagnostics) -> None:
    gpu_info, bus_id = diagnostics.gpu_info, diagnostics.gpu.bus_id
    state, refusal_reason = diagnostics.settings.read(), diagnostics.settings.get_refusal_reason()
    commands = {command.condition.partition("=")[0]: command for command in list_admin_commands(state, bus_id)}
    print("\nConditions")
    if reason := get_no_boost_unsupported_reason(gpu_info.driver):
        print(f"{DEFAULT.name}: ready; it changes nothing.\nno-boost: unsupported: {reason}")
    else:
        print(f"{DEFAULT.name}, no-boost: ready; they change nothing.")
    for condition in SETTING_CONDITIONS:
        try:
            changes = list_needed_changes(condition, state)
        except SettingRefusedError as error:
            print(f"{condition.name}: {error.skip_reason}: {error}")
            continue
        if not changes:
            print(f"{condition.name}: already in force.")
            continue
        print(f"{condition.name}: {refusal_reason or 'needs --allow-state-changes and root'}.")
        if command := commands.get(condition.name):
            print(f"  An administrator can run:  {command.command}\n  and undo it with:          {command.undo}")
    if commands and not refusal_reason and sys.platform != "win32":
        # sudo resets PATH and CUDA_VISIBLE_DEVICES, so the interpreter and the GPU are given in full.
        arguments = ["sudo", sys.executable, "-m", "ramp_study", "run", "--device", bus_id, "--allow-state-changes"]
        print(f"To measure them all on this GPU:  {shlex.join(arguments)}")
    if "persistence-off" in commands and has_custom_power_limit(gpu_info):
        print(f"Turning persistence off loses the power limit; set it again with -pl {gpu_info.power_limit_w:g}.")
    if state.persistence is False and not state.release_hazard:
        print("With persistence off, a pin may end with the driver's last client; have persistence turned on first.")
    print("A GPU that an administrator has set up is measured as found, under default; name the run with --label.")
