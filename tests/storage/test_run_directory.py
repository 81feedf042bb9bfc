"""Stored runs: never overwritten, and never half-read."""

import json
import shutil

import numpy as np
import pytest

from ramp_study.core.errors import RampStudyError
from ramp_study.core.manifest import Run
from ramp_study.storage.run_directory import FORMAT_VERSION, RunDirectory
from tests.runner.simulation import Simulation, read_files, run_cli
from tests.runner.stub_runs import get_error_line

MANIFEST, FIRST_TRIAL, LAST_TRIAL = "manifest.json", "trials/0001.parquet", "trials/0002.parquet"


@pytest.fixture(scope="module")
def original(tmp_path_factory):
    simulation = Simulation(tmp_path_factory.mktemp("original"))
    assert simulation.measure().returncode == 0
    return simulation.output_directory


@pytest.fixture
def copy(original, tmp_path):
    simulation = Simulation(tmp_path)
    shutil.copytree(original, simulation.output_directory)
    return simulation


def edit_manifest(simulation, **fields):
    path = simulation.output_directory / MANIFEST
    path.write_text(json.dumps(json.loads(path.read_text()) | fields))


def flip_byte(content, index):
    return content[:index] + bytes([content[index] ^ 0xFF]) + content[index + 1 :]


def assert_same_trials(read, written):
    for actual, expected in zip(read, written, strict=True):
        assert actual.info == expected.info
        np.testing.assert_equal(vars(actual.cycle_samples), vars(expected.cycle_samples))
        np.testing.assert_equal(vars(actual.samples), vars(expected.samples))


def test_read_includes_trials_after_the_last_manifest_and_skips_a_partial_file(original, tmp_path):
    source, directory = RunDirectory(original).read(), RunDirectory(tmp_path / "new")
    run = Run(RunDirectory(original).read_manifest())
    run.manifest.trial_count = 0
    directory.create(run.manifest)
    for trial in source.trials:
        directory.add_trial(run, trial)
    (directory.path / "trials/.0003.parquet.77.part").write_bytes(b"PAR1")
    assert_same_trials(directory.read().trials, source.trials)


def test_create_never_overwrites_a_run(copy):
    before = read_files(copy.output_directory)
    assert "never overwrites" in get_error_line(copy.measure())
    with pytest.raises(RampStudyError, match="never overwrites"):
        RunDirectory(copy.output_directory).create(copy.read_run().manifest)
    assert read_files(copy.output_directory) == before


@pytest.mark.parametrize("name", ["notes.txt", ".", "notes.txt/run"])
def test_create_never_overwrites_other_files(tmp_path, name):
    simulation = Simulation(tmp_path)
    (tmp_path / "notes.txt").write_text("mine")
    simulation.output_directory, before = tmp_path / name, read_files(tmp_path)
    assert str(simulation.output_directory) in get_error_line(simulation.measure())
    assert read_files(tmp_path) == before


def test_read_asks_for_an_upgrade_for_a_newer_format(copy):
    edit_manifest(copy, format=FORMAT_VERSION + 1, card="of another shape")
    for result in (run_cli("show", copy.output_directory), run_cli("report", copy.output_directory), copy.resume()):
        assert "upgrade ramp-study" in get_error_line(result)


@pytest.mark.parametrize(
    ("name", "damage"),
    [
        (MANIFEST, lambda content: b""),
        (MANIFEST, lambda content: content[: len(content) // 2]),
        (MANIFEST, lambda content: b"[]"),
        (MANIFEST, lambda content: flip_byte(content, 40)),
        (MANIFEST, lambda content: content.replace(b'"card"', b'"cart"')),
        (FIRST_TRIAL, lambda content: b""),
        (FIRST_TRIAL, lambda content: flip_byte(content, 60)),
        (FIRST_TRIAL, lambda content: content.replace(b"ramp_study.trial", b"someone_elses.it")),
        (LAST_TRIAL, lambda content: content[:-20]),
    ],
)
def test_read_names_a_damaged_file_and_leaves_it_unchanged(copy, name, damage):
    path = copy.output_directory / name
    path.write_bytes(damage(path.read_bytes()))
    before = read_files(copy.output_directory)
    for result in (run_cli("show", copy.output_directory), copy.resume()):
        assert get_error_line(result).startswith(f"ramp-study: {path} is damaged")
    assert read_files(copy.output_directory) == before


@pytest.mark.parametrize("name", [MANIFEST, FIRST_TRIAL, LAST_TRIAL])
def test_read_names_a_missing_file(copy, name):
    (copy.output_directory / name).unlink()
    assert (copy.output_directory / name).name in get_error_line(run_cli("show", copy.output_directory))
