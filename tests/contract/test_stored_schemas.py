"""Stored keys, tags, omitted defaults, case names and role names: adding one passes, and renaming one fails."""

import json
from pathlib import Path

import msgspec
import pyarrow.parquet as pq
import pytest

from ramp_study.backends.settings.changes import JournalEntry
from ramp_study.core.manifest import Manifest
from ramp_study.core.trial import TrialInfo
from ramp_study.storage.recording_directory import RecordingManifest
from tests.contract.schemas import list_key_paths, list_object_paths, list_required_keys, list_schema_entries
from tests.contract.snapshot_files import find_removed_entries, read_snapshot
from tests.runner.simulation import Simulation
from tests.simulated_runs import get_simulated_run

STORED_TYPES = {"manifest": Manifest, "trial": TrialInfo, "recording": RecordingManifest, "journal": JournalEntry}


def read_trial_infos(run_directory):
    paths = sorted(run_directory.glob("trials/*.parquet"))
    return [json.loads(pq.read_metadata(path).metadata[b"ramp_study.trial"]) for path in paths]


@pytest.mark.parametrize("name", STORED_TYPES)
def test_stored_type_accepts_every_released_key_and_value(name):
    entries = list_schema_entries(STORED_TYPES[name])
    removed_entries = find_removed_entries(f"schema_{name}.txt", entries)
    # A set of string literals may be widened to any string.
    assert [entry for entry in removed_entries if entry.partition(': "')[0] + ": str" not in entries] == []


@pytest.mark.parametrize("name", STORED_TYPES)
def test_stored_type_requires_no_key_that_released_files_lack(name):
    required_keys = list_required_keys(STORED_TYPES[name])
    released_keys = set(read_snapshot(f"required_{name}.txt", sorted(required_keys)))
    # A new optional object may require keys of its own.
    released_objects = set(read_snapshot(f"objects_{name}.txt", sorted(list_object_paths(STORED_TYPES[name]))))
    assert {key for key in required_keys - released_keys if key.rpartition(".")[0] in released_objects} == set()


def test_schema_entries_depend_only_on_the_encoding():
    class Work(msgspec.Struct, tag=True, omit_defaults=True):
        patience_s: float = 1.0

    class RenamedInPython(msgspec.Struct, tag="Work", omit_defaults=True):
        timeout_s: float = msgspec.field(default=1.0, name="patience_s")
        added_key: int = 0

    class RenamedTag(Work):
        pass

    class RenamedKey(msgspec.Struct, tag="Work", omit_defaults=True):
        timeout_s: float = 1.0

    class ChangedDefault(msgspec.Struct, tag="Work", omit_defaults=True):
        patience_s: float = 2.0

    variants = (RenamedInPython, RenamedTag, RenamedKey, ChangedDefault)
    assert [list_schema_entries(Work) <= list_schema_entries(variant) for variant in variants] == [True] + [False] * 3


def test_new_run_stores_the_released_cases_roles_and_columns(tmp_path):
    simulation = Simulation(tmp_path)
    assert simulation.measure("--condition", "locked-clocks=1410", "--allow-state-changes").returncode == 0
    entries = set()
    for directory in (simulation.output_directory, get_simulated_run("h100", "standard")):
        manifest = json.loads((directory / "manifest.json").read_text())
        entries |= {f"manifest case {key}" for key in manifest["cases"]}
        entries |= {f"manifest key {path}" for path in list_key_paths(manifest)}
        entries |= {f"column {field.name}: {field.type}" for field in pq.read_schema(directory / "trials/0001.parquet")}
        for info in read_trial_infos(directory):
            case = info["slot"]["case"]
            entries.add(f"trial case {case}")
            entries |= {f"role {step['role']} in {case}" for step in info["schedule"]["steps"] if "role" in step}
    assert find_removed_entries("stored_names.txt", entries) == []


def test_resumed_fixture_contains_every_released_trial_key_and_tag():
    infos = read_trial_infos(Path(__file__).parents[1] / "store/resumed_format_1")
    tags = {step["type"] for info in infos for step in info["schedule"]["steps"]}
    keys = {path.rpartition(".")[2] for path in list_key_paths(infos)}
    assert len(tags) == 8
    assert {"intrusion", "stolen_ns", "sitting", "let_go_s", "verify", "memory_mhz", "poll", "peek"} <= keys
