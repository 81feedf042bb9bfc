"""The suite's profiling tests, as part of a pytest run."""

from tests.stub.driver import Stub

_SUITE = ("--pyargs", "ramp_study.suite", "-p", "no:cacheprovider")


def test_profiling_tests_run_after_the_run_has_released_the_gpu(tmp_path):
    stub = Stub(tmp_path, idle_sm_mhz=1980)
    (plan_path := tmp_path / "plan.toml").write_text('[idle]\nwatch = "1s"\n')
    options = (f"--ramp-plan={plan_path}", f"--ramp-out={tmp_path / 'run'}", "--ramp-condition=default")
    selection = ("-v", "-k", "test_case or test_keep_warm")
    result = stub.run("-m", "pytest", *_SUITE, "--run-hardware", *options, *selection, NVML_STUB_WITH_TIMED_CUDA="1")
    # The test takes the GPU's lock, so it passes only if the run has released it.
    assert result.stdout.index("::test_case[") < result.stdout.index("::test_keep_warm_holds_the_clock_up PASSED")
    assert ((tmp_path / "run/report.html").exists(), stub.read_setter_calls()) == (True, [])


def test_profiling_tests_skip_on_the_simulator(pytester):
    result = pytester.runpytest_subprocess(*_SUITE, "--simulate", "h100", "-k", "test_profiling", "-rs")
    assert (result.ret, set(result.parseoutcomes()) - {"deselected"}) == (0, {"skipped"})
    result.stdout.fnmatch_lines(["*needs --run-hardware*"])
