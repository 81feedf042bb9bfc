"""Runs first in every Python process under a stub test, and ends it unless NVML is the stub."""

import ctypes
import os
from pathlib import Path

try:
    # Once loaded, this is also what pynvml gets under the same name.
    ctypes.c_int.in_dll(ctypes.CDLL("libnvidia-ml.so.1"), "ramp_study_nvml_stub")
    Path(os.environ["NVML_STUB_DIR"], f"proof-{os.getpid()}").touch()
except Exception as error:
    os.write(2, f"refusing to run: NVML is not the stub ({error})\n".encode())
    os._exit(97)  # Python would print an exception from here and carry on

if "NVML_STUB_WITH_TIMED_CUDA" in os.environ:
    from tests.stub import timed_cuda

    timed_cuda.install()

if "NVML_STUB_WITH_CUDA" in os.environ:
    try:
        import fakes

        fakes.install()
    except Exception as error:
        os.write(2, f"refusing to run: CUDA is not the fake ({error})\n".encode())
        os._exit(97)
