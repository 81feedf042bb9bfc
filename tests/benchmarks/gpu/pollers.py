"""The two common ways to poll a clock, running during the trials."""

import json
import signal
import subprocess
import sys
import time
from contextlib import contextmanager
from datetime import datetime

import numpy as np

_NVML_LOOP = """
import sys, time, pynvml
pynvml.nvmlInit()
handle, last = pynvml.nvmlDeviceGetHandleByIndex(0), None
while True:
    if (mhz := pynvml.nvmlDeviceGetClockInfo(handle, pynvml.NVML_CLOCK_SM)) != last:
        print(f"{time.time()}, {mhz}", flush=True)
    last = mhz
    time.sleep(0.001)
"""
SMI, LOOP = "`nvidia-smi -lms 10`", "NVML loop, 1 ms"
_COMMANDS = {
    SMI: ["nvidia-smi", "-i", "0", "--query-gpu=timestamp,clocks.sm", "--format=csv,noheader,nounits", "-lms", "10"],
    LOOP: [sys.executable, "-c", _NVML_LOOP],
}
_FILES = {SMI: "smi.csv", LOOP: "loop.csv"}


@contextmanager
def start_pollers(directory, gpu):
    """Yield a function that resumes the named pollers and suspends the others."""
    zero = {"wall_s": time.time() - gpu.get_time_ns() / 1e9, "zone": time.strftime("%z")}
    (directory / "zero.json").write_text(json.dumps(zero))
    processes = {}
    for name, command in _COMMANDS.items():
        with (directory / _FILES[name]).open("w") as log:
            processes[name] = subprocess.Popen(command, stdout=log)

    def enable_only(*names):
        for name, process in processes.items():
            process.send_signal(signal.SIGCONT if name in names else signal.SIGSTOP)

    try:
        yield enable_only
    finally:
        enable_only(*processes)
        for process in processes.values():
            process.terminate()
            process.wait()


def load_readings(directory, name):
    """Return the times, on the trials' axis, and the clocks that the poller `name` logged."""
    zero = json.loads((directory / "zero.json").read_text())

    def parse_wall_s(text):
        return datetime.strptime(text + zero["zone"], "%Y/%m/%d %H:%M:%S.%f%z").timestamp() if name == SMI else text

    rows = [line.split(", ") for line in (directory / _FILES[name]).read_text().splitlines()[:-1]]
    t_s, mhz = np.array([(parse_wall_s(timestamp), mhz) for timestamp, mhz in rows], dtype=float).T
    return t_s - zero["wall_s"], mhz
