"""The kernel-launching code makes the same cupy and CUDA driver calls as the release that ran on real GPUs."""

from tests.contract.snapshot_files import read_snapshot
from tests.stub.driver import Stub


def test_cuda_calls_match_the_transcript(tmp_path):
    result = Stub(tmp_path).run("-m", "tests.contract.cuda_scenario")
    assert result.returncode == 0, result.stderr
    transcript = result.stdout.splitlines()
    assert transcript == read_snapshot("cuda_calls.txt", transcript)
