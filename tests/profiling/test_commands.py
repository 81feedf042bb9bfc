"""`explain` and `keep-warm` as commands, as far as that needs no GPU."""

import pytest

from ramp_study.profiling.keep_warm import KeepWarmStatus
from ramp_study.profiling.keep_warm_process import describe_cost
from tests.simulated_runs import run_command
from tests.stub.driver import Stub

# Stands in for the CUDA driver, so that the worker gets as far as the function.
_PRELUDE = "from ramp_study.backends.cuda import driver\ndriver.is_initialised = lambda: False\n"


@pytest.mark.parametrize(
    ("source", "target", "cause"),
    [
        (
            "def f():\n    return 1 / 0",
            "user_code.py:f",
            "user_code.py:f raised ZeroDivisionError at {}:4: division by zero",
        ),
        ("def f():\n    raise SystemExit(3)", "user_code:f", "user_code:f raised SystemExit"),
        ("import os\ndef f():\n    os._exit(9)", "user_code:f", "the explain_process process died (exit 9)"),
        ("def f():\n    while True: pass", "user_code:f", "user_code:f did not finish within 5 s"),
        ("def f():\n    print('hello')", "user_code:f", "the function ran nothing on a GPU"),
        ("import nothing_like_it", "user_code:f", "No module named 'nothing_like_it'"),
        ("f = 3", "user_code:f", "user_code has no function f"),
        ("", "other.py:f", "other.py does not exist"),
        ("", "user_code", "write MODULE:FUNCTION"),
    ],
)
def test_explain_reports_a_failing_function_in_one_line(tmp_path, source, target, cause):
    (tmp_path / "user_code.py").write_text(_PRELUDE + source)
    result = run_command("explain", target, "--timeout", "5s" if "within" in cause else "1min", cwd=tmp_path)
    assert (result.returncode, result.stdout, result.stderr.count("\n")) == (2, "", 1)
    assert cause.format(tmp_path / "user_code.py") in result.stderr


def test_keep_warm_rejects_a_gpu_in_exclusive_process_mode(tmp_path):
    stub = Stub(tmp_path, compute_mode=3)
    result = run_command("keep-warm", "--for", "1s", "--", "touch", tmp_path / "ran", env=stub.environment)
    assert (result.returncode, (tmp_path / "ran").exists()) == (2, False)
    assert "one process at a time" in result.stderr


def test_describe_cost_gives_the_duty():
    assert "never waited" in describe_cost([KeepWarmStatus(True, 0, 0, 0)])
    assert "12% of the GPU's time" in describe_cost([KeepWarmStatus(True, 0.12, 0.001, 0)])
