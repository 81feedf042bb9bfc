"""Damaged, duplicated, swapped and foreign files are detected, and valid runs of any release open."""

import json
import shutil
from pathlib import Path

import numpy as np
import pyarrow.parquet as pq
import pytest

from ramp_study import RampStudyError
from ramp_study.core.trial import NvmlSamples
from ramp_study.storage.parquet import verify_checksum
from ramp_study.storage.recording_directory import COLUMNS, RecordingDirectory
from ramp_study.storage.run_directory import RunDirectory
from tests.runner.simulation import Simulation, interrupt_after, run_cli
from tests.runner.stub_runs import get_error_line

TESTS = Path(__file__).parents[1]
RELEASED_RUN, RELEASED_HARDWARE_RUN = TESTS / "store/resumed_format_1", TESTS / "store/h100_format_1"
RELEASED_RECORDING = TESTS / "logs/recording_1"
PLAN = '[idle]\nwatch = "3s"\nramps = { spin = 4 }\n'
NO_BOOST = ("--condition", "no-boost")


@pytest.fixture(scope="module")
def new_runs(tmp_path_factory):
    """Two runs with the same seed, so that their trials differ only in their origin."""
    simulations = [Simulation(tmp_path_factory.mktemp("integrity"), PLAN) for _ in range(2)]
    assert [simulation.measure(*NO_BOOST).returncode for simulation in simulations] == [0, 0]
    return [simulation.output_directory for simulation in simulations]


@pytest.fixture(params=["new", "released"])
def run_directory(request, new_runs, tmp_path):
    return shutil.copytree(new_runs[0] if request.param == "new" else RELEASED_RUN, tmp_path / "run")


def create_recording(directory):
    manifest, _ = RecordingDirectory(RELEASED_RECORDING).read()
    manifest.chunk_count = 0
    recording = RecordingDirectory(directory)
    recording.create(manifest)
    for index in range(3):
        values = np.arange(10) + 10 * index
        recording.add_chunk(manifest, NvmlSamples(values, dict.fromkeys(COLUMNS[1:], values)))
    return directory


def edit_manifest(directory, edit):
    manifest = json.loads((directory / "manifest.json").read_text())
    edit(manifest)
    (directory / "manifest.json").write_text(json.dumps(manifest))


def remove_manifest_id(manifest):
    for key in ("id", "id_from_index"):
        manifest.pop(key, None)


def remove_origin(path):
    """Rewrite a file as release 0.2.1 stored it."""
    metadata = {key: value for key, value in pq.read_metadata(path).metadata.items() if key == b"ramp_study.trial"}
    pq.write_table(pq.read_table(path).replace_schema_metadata(metadata), path)


def swap_files(first_path, second_path):
    first_content = first_path.read_bytes()
    first_path.write_bytes(second_path.read_bytes())
    second_path.write_bytes(first_content)


def flip_bit(content, bit_index):
    flipped = bytearray(content)
    flipped[bit_index // 8] ^= 1 << bit_index % 8
    return bytes(flipped)


def read_error(directory):
    return get_error_line(run_cli("show", directory))


def test_checksum_detects_every_flipped_bit(new_runs, tmp_path):
    for path in (new_runs[0] / "trials/0001.parquet", create_recording(tmp_path / "new") / "samples/0001.parquet"):
        content = path.read_bytes()
        verify_checksum(content)
        for bit_index in range(8 * len(content)):
            with pytest.raises(ValueError, match="checksum"):
                verify_checksum(flip_bit(content, bit_index))


@pytest.mark.parametrize("text", [b"PAR1", b"end_ns", b"ramp_study.origin", b"ramp_study.crc32", b"parquet-cpp"])
def test_flipped_bit_is_reported_with_the_file_name(new_runs, tmp_path, text):
    run_directory, recording = shutil.copytree(new_runs[0], tmp_path / "run"), create_recording(tmp_path / "new")
    for path in (run_directory / "trials/0002.parquet", recording / "samples/0002.parquet"):
        content = path.read_bytes()
        path.write_bytes(flip_bit(content, 8 * (content.find(text) % len(content))))
        assert f"{path} is damaged (its checksum" in read_error(path.parents[1])


@pytest.mark.parametrize("destination", ["next", "0004"])
def test_duplicated_trial_is_detected(run_directory, destination):
    trials = run_directory / "trials"
    name = f"{len(list(trials.iterdir())) + 1:04}" if destination == "next" else destination
    shutil.copy(trials / "0003.parquet", trials / f"{name}.parquet")
    assert f"{name}.parquet is damaged" in read_error(run_directory)


def test_trial_copied_past_the_end_is_named(run_directory):
    shutil.copy(run_directory / "trials/0003.parquet", run_directory / "trials/0099.parquet")
    assert "the files go up to 0099.parquet" in read_error(run_directory)


def test_swapped_trials_are_detected(run_directory):
    swap_files(run_directory / "trials/0002.parquet", run_directory / "trials/0003.parquet")
    assert "is damaged" in read_error(run_directory)


@pytest.mark.parametrize("source", ["new", "released"])
def test_foreign_trial_is_detected(run_directory, new_runs, source):
    source_directory = new_runs[1] if source == "new" else RELEASED_HARDWARE_RUN
    shutil.copy(source_directory / "trials/0003.parquet", run_directory / "trials")
    assert "is damaged" in read_error(run_directory)


def test_released_trial_that_repeats_a_valid_trial_is_detected(tmp_path):
    run_directory = shutil.copytree(RELEASED_RUN, tmp_path / "run")
    path = run_directory / "trials/0027.parquet"
    path.write_bytes(path.read_bytes().replace(b'"number":2', b'"number":1'))
    assert "also has trial 2 of 'no-boost/idle-ramp-spin'" in read_error(run_directory)


def test_new_trial_in_a_released_run_is_foreign(new_runs, tmp_path):
    run_directory = shutil.copytree(RELEASED_HARDWARE_RUN, tmp_path / "run")
    shutil.copy(new_runs[0] / "trials/0001.parquet", run_directory / "trials")
    assert "0001.parquet is damaged (it belongs to another run)" in read_error(run_directory)


@pytest.mark.parametrize(
    ("old", "new", "cause"),
    [
        (b'"intrusion"', b'"intrusioo"', "unknown key 'intrusioo'"),
        (b'"idle-scout"', b'"idle-scouu"', "'default/idle-scouu' is not in the manifest"),
        (b'"sitting":0', b'"sitting":2', "segment 3 of a run that has 2"),
        (b'"end_ns":2', b'"end_ns":6', "out of order"),
    ],
)
def test_flipped_bit_in_released_metadata_is_detected_if_inconsistent(tmp_path, old, new, cause):
    path = shutil.copytree(RELEASED_RUN, tmp_path / "run") / "trials/0004.parquet"
    path.write_bytes(path.read_bytes().replace(old, new, 1))
    assert cause in read_error(tmp_path / "run")


def test_stray_files_and_an_edited_label_change_no_metric(run_directory):
    expected_output = json.loads(run_cli("show", run_directory, "--json").stdout) | {"label": "edited"}
    for name in ("0003 (copy).parquet", "0003-old.parquet", "00003.parquet", "0000.parquet", "._0003.parquet"):
        shutil.copy(run_directory / "trials/0003.parquet", run_directory / "trials" / name)
    edit_manifest(run_directory, lambda manifest: manifest.update(label="edited"))
    assert json.loads(run_cli("show", run_directory, "--json").stdout) == expected_output


def test_deeply_nested_manifest_is_reported_as_damaged(run_directory):
    (run_directory / "manifest.json").write_text('{"a":' * 200_000)
    assert "manifest.json is damaged" in read_error(run_directory)


def test_released_run_is_resumed_and_its_new_trials_are_verified(new_runs, tmp_path):
    simulation = Simulation(tmp_path, PLAN)
    with interrupt_after(2):
        simulation.measure(*NO_BOOST)
    edit_manifest(simulation.output_directory, remove_manifest_id)
    for path in simulation.output_directory.glob("trials/*"):
        remove_origin(path)
    with interrupt_after(3):
        simulation.resume()
    assert simulation.resume().returncode == 0
    assert len(simulation.read_run().trials) == 5
    shutil.copy(new_runs[0] / "trials/0003.parquet", simulation.output_directory / "trials")
    assert "0003.parquet is damaged (it belongs to another run)" in read_error(simulation.output_directory)


def test_new_run_that_release_0_2_1_resumed_opens(tmp_path):
    simulation = Simulation(tmp_path, PLAN)
    with interrupt_after(2):
        simulation.measure(*NO_BOOST)
    assert simulation.resume().returncode == 0
    edit_manifest(simulation.output_directory, remove_manifest_id)
    for path in sorted(simulation.output_directory.glob("trials/*"))[2:]:
        remove_origin(path)
    assert len(simulation.read_run().trials) == 5


@pytest.mark.parametrize("directory", sorted(TESTS.parent.glob("results/reference/*")), ids=lambda path: path.name)
def test_reference_run_opens_whole(directory):
    assert len(RunDirectory(directory).read().trials) == len(list(directory.glob("trials/*")))


@pytest.mark.parametrize("has_origin", [True, False])
@pytest.mark.parametrize("damage", [shutil.copy, swap_files], ids=["duplicated", "swapped"])
def test_moved_recording_chunk_is_detected(tmp_path, damage, has_origin):
    directory = create_recording(tmp_path / "recording")
    if not has_origin:
        shutil.copy(RELEASED_RECORDING / "recording.json", directory)
        for path in directory.glob("samples/*"):
            remove_origin(path)
    shutil.copy(directory / "samples/0001.parquet", directory / "samples/0001 (copy).parquet")
    assert RecordingDirectory(directory).read()[1]["t_ns"].tolist() == list(range(30))
    damage(directory / "samples/0002.parquet", directory / "samples/0003.parquet")
    with pytest.raises(RampStudyError, match=r"parquet is damaged"):
        RecordingDirectory(directory).read()


def test_foreign_recording_chunk_is_detected(tmp_path):
    directory, other_directory = (create_recording(tmp_path / name) for name in ("first", "second"))
    shutil.copy(other_directory / "samples/0002.parquet", directory / "samples")
    assert "it belongs to another recording" in read_error(directory)
