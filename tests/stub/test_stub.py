"""The stub must be safe, and must behave through the real pynvml as the other tests assume."""

import subprocess

from tests.stub.driver import BUS_ID, UUID, Stub

OPEN = "from pynvml import *; nvmlInit(); gpu = nvmlDeviceGetHandleByIndex(0)\n"


def evaluate(stub, expressions):
    code = OPEN + "".join(f"print({expression})\n" for expression in expressions)
    return dict(zip(expressions, stub.check_output(code).splitlines(), strict=True))


def test_stub_process_exits_if_the_library_lacks_the_marker(tmp_path):
    stub = Stub(tmp_path)
    other = tmp_path / "libnvidia-ml.so.1"
    subprocess.run(["cc", "-shared", "-xc", "-o", other, "-"], input=b"int unmarked;", check=True)
    result = stub.run("-c", "print('ran')", LD_LIBRARY_PATH=str(tmp_path))
    assert (result.returncode, result.stdout) == (97, "")


def test_stub_readings_reach_pynvml(tmp_path):
    expected = {
        "nvmlDeviceGetCount()": "1",
        f"nvmlDeviceGetPciInfo(nvmlDeviceGetHandleByUUID('{UUID}')).busId": BUS_ID,
        "nvmlDeviceGetUUID(nvmlDeviceGetHandleByPciBusId('0000:3b:00.0'))": UUID,
        "nvmlDeviceGetName(gpu), nvmlDeviceGetVbiosVersion(gpu)": "NVIDIA H100 80GB HBM3 96.00.74.00.01",
        "nvmlSystemGetDriverVersion(), nvmlSystemGetCudaDriverVersion()": "580.178.04 13000",
        "nvmlDeviceGetMemoryInfo(gpu).total >> 20": "81559",
        "nvmlDeviceGetComputeMode(gpu), nvmlDeviceGetMigMode(gpu)": "0 [0, 0]",
        "nvmlDeviceGetMaxClockInfo(gpu, 1), nvmlDeviceGetClockInfo(gpu, 1)": "1980 1410",
        "nvmlDeviceGetSupportedPerformanceStates(gpu)": "[0]",
        "nvmlDeviceGetEnforcedPowerLimit(gpu), nvmlDeviceGetPowerUsage(gpu)": "700000 72000",
        "nvmlDeviceGetFieldValues(gpu, [186])[0].value.uiVal": "74000",
        "nvmlDeviceGetTemperature(gpu, 0), nvmlDeviceGetUtilizationRates(gpu).gpu": "35 0",
        "nvmlDeviceGetCurrentClocksEventReasons(gpu)": "1",
        "[process.pid for process in nvmlDeviceGetComputeRunningProcesses(gpu)]": "[4000, 4001]",
        "nvmlDeviceGetGraphicsRunningProcesses(gpu)": "[]",
    }
    assert evaluate(Stub(tmp_path, compute_processes=2, app_sm_mhz=1410), expected) == expected


def test_stub_geforce_refuses_instant_power_in_the_field_entry(tmp_path):
    expected = {"nvmlDeviceGetFieldValues(gpu, [186])[0].nvmlReturn": "3"}
    assert evaluate(Stub(tmp_path, "geforce"), expected) == expected


def test_stub_drops_a_pin_with_the_last_client_without_persistence(tmp_path):
    stub = Stub(tmp_path, persistence=0)
    read_clock = OPEN + "print(nvmlDeviceGetClockInfo(gpu, 1))"
    with stub.start("-c", OPEN + "nvmlDeviceSetGpuLockedClocks(gpu, 900, 900); print(); input()") as client:
        client.stdout.readline()
        assert (stub.read_settings()["locked_mhz"], stub.check_output(read_clock)) == (900, "900")
    assert (stub.read_settings()["locked_mhz"], stub.check_output(read_clock)) == (0, "345")
