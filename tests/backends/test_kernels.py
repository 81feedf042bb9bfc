import re
from importlib.resources import files

import pytest

from ramp_study.suite.test_profiling import KERNEL_SOURCE

nvrtc = pytest.importorskip("cupy_backends.cuda.libs.nvrtc", reason="cupy has no wheel for this platform")
_CUDA = files("ramp_study.backends.cuda")


@pytest.mark.parametrize("architecture", ["sm_75", "sm_90", "sm_120"])
def test_kernels_compile_with_every_name_that_is_launched(architecture):
    program = nvrtc.createProgram(_CUDA.joinpath("kernels.cu").read_text(), "kernels.cu", [], [])
    nvrtc.compileProgram(program, ["--std=c++14", f"-arch={architecture}"])
    binary = nvrtc.getCUBIN(program)
    callers = "".join(_CUDA.joinpath(name).read_text() for name in ("launcher.py", "in_process.py"))
    names = set(re.findall(r'\.get\("(\w+)"\)', callers))
    assert {"spin", "write_timestamp", "run_pulse"} <= names
    assert [name for name in names if f".text.{name}\0".encode() not in binary] == []


def test_reference_kernel_of_the_suite_compiles():
    program = nvrtc.createProgram(KERNEL_SOURCE, "reference.cu", [], [])
    nvrtc.compileProgram(program, ["-arch=sm_90"])
    assert b".text.wait_cycles\0" in nvrtc.getCUBIN(program)
