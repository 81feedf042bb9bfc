"""`select_gpu` on the stub, with CUDA's list of GPUs (run, doctor, explain) and without (record, keep-warm)."""

import json

import pytest

from tests.runner.stub_runs import get_error_line
from tests.stub.driver import BUS_ID, MIG_UUIDS, NEIGHBOUR_BUS_ID, NEIGHBOUR_UUID, UUID, CudaStub

SELECT_EACH = """
import json, os
from ramp_study.core.errors import RampStudyError
from ramp_study.backends.cuda import nvml
from ramp_study.backends.device_selection import select_gpu

with nvml.open_session():
    for selector, variables, cuda_bus_ids in json.loads(os.environ["CASES"]):
        os.environ.update(variables)
        try:
            gpu = select_gpu(selector, cuda_bus_ids)
            print(gpu.uuid, gpu.mig_id)
        except RampStudyError as error:
            print("none" if "names none" in str(error) else "several" if "names several" in str(error) else error)
        for name in variables:
            del os.environ[name]
"""
BOTH_GPUS = [NEIGHBOUR_BUS_ID, BUS_ID]
INDEXED_MIG_ID = f"MIG-{UUID}/1/0"
WHOLE_GPU, NEIGHBOUR = f"{UUID} None", f"{NEIGHBOUR_UUID} None"


def select_each(stub, cases):
    return stub.check_output(SELECT_EACH, CASES=json.dumps(cases)).splitlines()


@pytest.mark.parametrize("cuda_bus_ids", [None, BOTH_GPUS], ids=["NVML only", "with CUDA"])
def test_select_gpu_resolves_every_kind_of_selector(tmp_path, cuda_bus_ids):
    expected = {
        None: NEIGHBOUR,
        " 1 ": WHOLE_GPU,
        "3b:00.0": WHOLE_GPU,
        UUID.upper(): WHOLE_GPU,
        "5eed": WHOLE_GPU,
        MIG_UUIDS[0]: f"{UUID} {MIG_UUIDS[0]}",
        "mig-bbbb": f"{UUID} {MIG_UUIDS[1]}",
        INDEXED_MIG_ID: f"{UUID} {INDEXED_MIG_ID}",
        "MIG-": "several",
        "GPU-": "several",
        "MIG-cccc": "none",
        "2": "none",
        "": "none",
    }
    stub = CudaStub(tmp_path, "mig", neighbour_listed=1)
    actual = select_each(stub, [(selector, {}, cuda_bus_ids) for selector in expected])
    assert dict(zip(expected, actual, strict=True)) == expected


def test_select_gpu_follows_cuda_visible_devices(tmp_path):
    cases = [
        ("0", "1,0", None, WHOLE_GPU),
        ("1", "1, GPU-0dd0", None, NEIGHBOUR),
        ("1", "1,7,0", None, "none"),
        ("0", "", None, "none"),
        ("0", MIG_UUIDS[1], None, f"{UUID} {MIG_UUIDS[1]}"),
        ("0", INDEXED_MIG_ID, None, f"{UUID} {INDEXED_MIG_ID}"),
        (UUID, "0", None, WHOLE_GPU),
        (UUID, "0", [NEIGHBOUR_BUS_ID], "none"),
        (MIG_UUIDS[0], MIG_UUIDS[1], [BUS_ID], "none"),
        (MIG_UUIDS[1], ",".join(MIG_UUIDS), [BUS_ID, BUS_ID], f"{UUID} {MIG_UUIDS[1]}"),
    ]
    arguments = [(selector, {"CUDA_VISIBLE_DEVICES": visible}, bus_ids) for selector, visible, bus_ids, _ in cases]
    assert select_each(CudaStub(tmp_path, "mig", neighbour_listed=1), arguments) == [case[-1] for case in cases]


def test_select_gpu_takes_cudas_order_on_a_machine_with_mixed_models(tmp_path):
    stub = CudaStub(tmp_path, neighbour_listed=1, neighbour_name="Tesla T4", cuda_bus_ids=" ".join(BOTH_GPUS[::-1]))
    cases = [("0", {}, None), ("0", {"CUDA_DEVICE_ORDER": "PCI_BUS_ID"}, None)]
    assert select_each(stub, cases) == [WHOLE_GPU, NEIGHBOUR]
    stub.set(cuda_bus_ids="")
    assert "give --device a UUID or bus id" in select_each(stub, cases)[0]


@pytest.mark.parametrize(
    "command", [["run"], ["doctor"], ["explain", "math:sin"], ["record"], ["keep-warm", "--for=1s"]]
)
def test_device_option_of_each_command_lists_the_gpus_for_an_unknown_mig_id(tmp_path, command):
    result = CudaStub(tmp_path, "mig").run("-m", "ramp_study", *command, "--device", "MIG-cccc")
    assert f"device 'MIG-cccc' names none of the visible GPUs: 0 ({BUS_ID})" in get_error_line(result)
