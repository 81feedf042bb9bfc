"""Run Python processes against a stub NVML library, and inspect their effect on the GPU.

The stub is never loaded into pytest itself, where pynvml would keep it for every later test.
"""

import ctypes
import functools
import json
import os
import shutil
import signal
import subprocess
import sys
import tempfile
import textwrap
import time
from contextlib import contextmanager, suppress
from pathlib import Path

import portalocker
import psutil
import pytest

UUID = "GPU-5eed0000-1111-2222-3333-444444444444"
BUS_ID = "00000000:3B:00.0"
NEIGHBOUR_BUS_ID = "00000000:1A:00.0"
NEIGHBOUR_UUID = "GPU-0dd00000-1111-2222-3333-444444444444"
MIG_UUIDS = ("MIG-aaaa0000-1111-2222-3333-444444444444", "MIG-bbbb0000-1111-2222-3333-444444444444")
HOST_NAME = "secret-host"
_STUB_DIRECTORY = Path(__file__).parent
_LIBRARY = "libnvidia-ml.so.1"
_TIMEOUT_S = 120
_SETTINGS = ("persistence", "app_memory_mhz", "app_sm_mhz", "locked_mhz")

_H100 = {
    "uuid": UUID,
    "neighbour_uuid": NEIGHBOUR_UUID,
    "neighbour_name": "NVIDIA H100 80GB HBM3",
    "neighbour_listed": 0,  # NVML enumerates the neighbour too, first
    "first_mig_uuid": MIG_UUIDS[0],
    "second_mig_uuid": MIG_UUIDS[1],
    "cuda_bus_ids": BUS_ID,  # the GPUs that CUDA shows, with spaces between
    "name": "NVIDIA H100 80GB HBM3",
    "driver": "580.178.04",
    "cuda_driver": 13000,
    "vbios": "96.00.74.00.01",
    "geforce": 0,  # refuses the MIG getter, and instant power entry by entry
    "memory_mib": 81559,
    "old_names": 0,  # event reasons go by their deprecated name only
    "compute_mode": 0,
    "mig": 0,  # also refuses utilisation and the process lists
    "confidential_computing": 0,
    "confidential_computing_error": 0,  # an NVML code, from its getter
    "numa_node": 0,  # 0: GPU memory is not a NUMA node
    "idle_sm_mhz": 0,  # 0: the minimum
    "boost_sm_mhz": 0,  # under load while auto boost is on; 0: the application clock
    "auto_boost": 1,  # setting application clocks turns it off, and resetting them turns it on
    "default_app_sm_mhz": 1980,
    "min_sm_mhz": 345,
    "max_sm_mhz": 1980,
    "min_memory_mhz": 1593,
    "max_memory_mhz": 2619,
    "performance_states": 1,
    "power_limit_mw": 700_000,
    "default_power_limit_mw": 700_000,
    "out_of_band_limit_mw": 0,  # if not 0, the enforced power limit
    "power_mw": 72_000,
    "power_instant_mw": 74_000,
    "temperature_c": 35,
    "temperature_delay_ms": 0,
    "utilisation_percent": 0,
    "event_reasons": 1,
    "compute_processes": 0,  # any raises the SM clock from its minimum to the application clock
    "graphics_processes": 0,
    "persistence": 1,
    "app_memory_mhz": 2619,
    "app_sm_mhz": 1980,
    "locked_mhz": 0,
    "lock_outlives_clients": 0,  # real drivers may go either way with persistence off
    "app_clocks_error": 0,  # an NVML code, from their getters and setters
    "setter_error": 0,  # an NVML code, from every setter
    "setters_ignored": 0,
    "resets_ignored": 0,  # only the two reset calls succeed without effect
    "setters_paused": 0,  # a setter logs its call, then blocks until this is 0
    "lost": 0,
    "preempted_ms": 0,  # from each launch of the fake launcher, by a process that NVML does not list
    "paused_trial": 0,  # the fake launcher logs this trial, counted from 1, then blocks until this changes
}
PROFILES = {
    "h100": {},
    "h100-590": {"driver": "590.48.01", "cuda_driver": 13010, "app_clocks_error": 26},
    "geforce": {
        "name": "NVIDIA GeForce RTX 4080 SUPER",
        "geforce": 1,
        "memory_mib": 16376,
        "min_sm_mhz": 210,
        "max_sm_mhz": 3105,
        "min_memory_mhz": 405,
        "max_memory_mhz": 11501,
        "app_memory_mhz": 11501,
        "app_sm_mhz": 3105,
        "default_app_sm_mhz": 3105,
        "performance_states": 5,
        "power_limit_mw": 320_000,
        "default_power_limit_mw": 320_000,
        "graphics_processes": 1,
        "persistence": 0,
        "app_clocks_error": 3,
    },
    "t4": {
        "name": "Tesla T4",
        "memory_mib": 15360,
        "min_sm_mhz": 300,
        "max_sm_mhz": 1590,
        "boost_sm_mhz": 1590,
        "min_memory_mhz": 405,
        "max_memory_mhz": 5001,
        "app_memory_mhz": 5001,
        "app_sm_mhz": 585,
        "default_app_sm_mhz": 585,
        "power_limit_mw": 70_000,
        "default_power_limit_mw": 70_000,
    },
    # No memory clock, and so no list of supported clocks. No memory size and no power limit either.
    "gb10": {
        "name": "NVIDIA GB10",
        "memory_mib": 0,
        "max_sm_mhz": 3003,
        "idle_sm_mhz": 2411,
        "boost_sm_mhz": 2411,
        "min_memory_mhz": 0,
        "max_memory_mhz": 0,
        "app_memory_mhz": 0,
        "app_sm_mhz": 2418,
        "default_app_sm_mhz": 2418,
        "power_limit_mw": 0,
        "default_power_limit_mw": 0,
    },
    "no-permission": {"setter_error": 4},
    "ignored": {"setters_ignored": 1},
    "lost": {"lost": 1},
    "mig": {"mig": 1},
}


class Stub:
    """One GPU, with its own locks and journals. Skips the calling test where a stub is unsafe."""

    def __init__(self, directory, profile="h100", **values):
        if skip_reason := _get_skip_reason():
            pytest.skip(skip_reason)
        self._gpu_directory = Path(directory, "gpu")
        self._gpu_directory.mkdir(parents=True)
        for name in ("mutex", "clients", "setter_calls", "trials"):
            (self._gpu_directory / name).touch()
        self._write(_H100 | PROFILES[profile] | values)
        self.state_directory = Path(directory, "state")
        self.environment = os.environ | {
            "LD_LIBRARY_PATH": _build_library().name,
            "PYTHONPATH": os.pathsep.join([str(_STUB_DIRECTORY / "startup"), str(_STUB_DIRECTORY.parents[1])]),
            "NVML_STUB_DIR": str(self._gpu_directory),
            "RAMP_STUDY_STATE_DIR": str(self.state_directory),
        }
        self.environment.pop("RAMP_STUDY_READ_ONLY", None)

    def run(self, *arguments, **variables):
        """Run `python ARGUMENTS`, and wait for it and its watchdog."""
        with self.start(*arguments, **variables) as process:
            stdout, stderr = process.communicate(timeout=_TIMEOUT_S)
        return subprocess.CompletedProcess(process.args, process.returncode, stdout, stderr)

    def check_output(self, code, **variables):
        """Return the stdout of `code`, which must succeed."""
        result = self.run("-c", textwrap.dedent(code), **variables)
        assert result.returncode == 0, result.stderr
        return result.stdout.strip()

    @contextmanager
    def start(self, *arguments, **variables):
        """Start `python ARGUMENTS` with text pipes, as leader of a process group that ends with the block."""
        with subprocess.Popen(
            [sys.executable, "-u", *map(str, arguments)],
            env=self.environment | variables,
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=subprocess.PIPE,
            text=True,
            start_new_session=True,
        ) as process:
            try:
                yield process
            finally:
                if process.returncode is None:
                    os.killpg(process.pid, signal.SIGKILL)

    def set(self, **values):
        """Change the GPU from outside, as an administrator or a fault would."""
        if values.keys() & set(_SETTINGS):
            values = self.read_settings() | values  # what the driver has dropped stays dropped
        self._write(values)

    def read_settings(self):
        """Return the settings that the next client will read."""
        settings = {name: self._read(name) for name in _SETTINGS}
        if not settings["persistence"] and not self.has_clients():
            # The library itself drops pins only when that client arrives.
            settings["app_memory_mhz"] = self._read("max_memory_mhz")
            settings["app_sm_mhz"] = self._read("default_app_sm_mhz")
            settings["locked_mhz"] *= self._read("lock_outlives_clients")
        return settings

    def has_auto_boost(self):
        return bool(self._read("auto_boost"))

    def has_clients(self):
        with (self._gpu_directory / "mutex").open() as mutex, (self._gpu_directory / "clients").open() as clients:
            portalocker.lock(mutex, portalocker.LOCK_EX)
            try:
                portalocker.lock(clients, portalocker.LOCK_EX | portalocker.LOCK_NB)
            except portalocker.AlreadyLocked:
                return True
            return False

    def read_setter_calls(self):
        """Return calls such as "SetGpuLockedClocks 1980 1980", in order, refused ones included."""
        return (self._gpu_directory / "setter_calls").read_text().splitlines()

    def read_started_trials(self):
        """Return the GPU's settings at the start of each trial, as the fake launcher logged them."""
        return [json.loads(line) for line in (self._gpu_directory / "trials").read_text().split("\n")[:-1]]

    def list_journals(self):
        return sorted(self.state_directory.glob("*/*.json"))

    def list_started_pids(self):
        """Return the pid of every process that has started on this stub."""
        return {int(path.name.removeprefix("proof-")) for path in self._gpu_directory.glob("proof-*")}

    def list_live_processes(self):
        processes = []
        for pid in self.list_started_pids():
            with suppress(psutil.NoSuchProcess, psutil.AccessDenied):
                process = psutil.Process(pid)
                # A zombie has no environment, and a process that reused the pid has another.
                if process.environ().get("NVML_STUB_DIR") == str(self._gpu_directory):
                    processes.append(process)
        return processes

    def find_process(self, module):
        """Return the one live process of `module`: worker, sampler, or settings for the watchdog."""
        full_name = f"ramp_study.backends.cuda.{module}"
        (process,) = (process for process in self.list_live_processes() if full_name in process.cmdline())
        return process

    def _read(self, name):
        return int((self._gpu_directory / name).read_text())

    def _write(self, values):
        for name, value in values.items():
            assert name in _H100, f"the stub has no {name}"
            temporary_path = self._gpu_directory / "staged"
            temporary_path.write_text(str(value))
            temporary_path.replace(self._gpu_directory / name)


class CudaStub(Stub):
    """A stub on which whole runs work: its processes get a fake launcher and an accelerated clock."""

    def __init__(self, directory, profile="h100", **values):
        super().__init__(directory, profile, **values)
        self.environment = {
            name: value for name, value in self.environment.items() if not name.startswith(("CUDA_", "PYTEST_"))
        } | {"NVML_STUB_WITH_CUDA": "1", "NVML_STUB_HOST": HOST_NAME, "OPENBLAS_NUM_THREADS": "1"}

    def trigger_timeout(self):
        """Make the run's wait for a worker process time out, once."""
        (self._gpu_directory / "timeout").touch()
        wait_until(lambda: not (self._gpu_directory / "timeout").exists())


def wait_until(condition):
    deadline_s = time.monotonic() + _TIMEOUT_S
    while not condition():
        assert time.monotonic() < deadline_s, f"the condition was not met within {_TIMEOUT_S} s"
        time.sleep(0.005)


@functools.cache
def _get_skip_reason():
    if sys.platform != "linux" or not shutil.which("cc"):
        return "the NVML stub needs Linux and a C compiler"
    real_driver = "a real NVIDIA driver is installed, and these tests call setters"
    if any(Path(path).exists() for path in ("/proc/driver/nvidia", "/dev/nvidiactl", "/dev/dxg")):
        return real_driver
    try:
        ctypes.CDLL(_LIBRARY)
    except OSError:
        return None
    return real_driver


@functools.cache
def _build_library():
    directory = tempfile.TemporaryDirectory(prefix="nvml-stub-")
    flags = ["-shared", "-fPIC", "-pthread", "-Wall", f"-Wl,-soname,{_LIBRARY}"]
    subprocess.run(["cc", *flags, "-o", Path(directory.name, _LIBRARY), _STUB_DIRECTORY / "nvml.c"], check=True)
    return directory
