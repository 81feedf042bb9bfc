"""A run's directory: a manifest, and a validated Parquet file for each trial."""

from collections.abc import Iterator
from functools import cache
from itertools import pairwise

import msgspec
import numpy as np

from ramp_study.core.errors import InputError
from ramp_study.core.manifest import Manifest, Run
from ramp_study.core.trial import MISSING, NVML_FIELDS, CycleSamples, NvmlSamples, Trial, TrialId, TrialInfo
from ramp_study.core.workloads import get_workload_spec
from ramp_study.storage.atomic_write import write_atomically
from ramp_study.storage.directory import RUN_MANIFEST, VersionedDirectory, is_recording
from ramp_study.storage.parquet import ColumnFile, Origin, encode_columns

_INFO_KEY = b"ramp_study.trial"
_CYCLE_COLUMNS = ("cycles", "chain", "step")
TRIAL_COLUMNS = ("t_ns", *_CYCLE_COLUMNS, *NVML_FIELDS)

# These trials verify a condition, so the manifest does not list their cases.
_UNLISTED_CASES = ("lock-check", "pin-check")
_CALIBRATION_CASE = "idle-scout"

# Every format that a release has written must stay readable.
FORMAT_VERSION = 1


def encode_trial(trial: Trial, origin: Origin) -> bytes:
    """Return `trial` as a Parquet file: its cycle samples, then its NVML samples."""
    cycle_samples, samples = trial.cycle_samples, trial.samples
    cycle_padding, nvml_padding = (np.full(len(part.t_ns), MISSING) for part in (samples, cycle_samples))
    columns = {name: np.concatenate([getattr(cycle_samples, name), cycle_padding]) for name in _CYCLE_COLUMNS}
    columns |= {name: np.concatenate([nvml_padding, values]) for name, values in samples.fields.items()}
    t_ns = np.concatenate([cycle_samples.t_ns, samples.t_ns])
    return encode_columns(
        {"t_ns": t_ns, **columns}, {_INFO_KEY: msgspec.json.encode(trial.info, enc_hook=float)}, origin
    )


def decode_trial(file: ColumnFile) -> Trial:
    """Return the trial in `file`. Raise ValueError or KeyError if it is damaged."""
    columns, metadata, origin = file
    if not origin:
        check_info_keys(metadata[_INFO_KEY])
    info = msgspec.json.decode(metadata[_INFO_KEY], type=TrialInfo)
    if not info.events or len(info.events) != len(info.schedule.steps):
        raise ValueError(f"it has {len(info.events)} events for {len(info.schedule.steps)} steps")
    try:
        for workload in info.schedule.workloads:
            get_workload_spec(workload)
    except InputError as error:
        raise ValueError(error) from None
    is_cycle_sample = columns["chain"] != MISSING
    cycle_samples = CycleSamples(*(columns[name][is_cycle_sample] for name in ("t_ns", *_CYCLE_COLUMNS)))
    samples = NvmlSamples(
        columns["t_ns"][~is_cycle_sample], {name: columns[name][~is_cycle_sample] for name in NVML_FIELDS}
    )
    return Trial(info, cycle_samples, samples)


def check_info_keys(encoded_info: bytes) -> None:
    """Raise ValueError for an unknown key. Decoding ignores it, and would give the damaged field its default."""
    if unknown_keys := set(_iterate_keys(msgspec.json.decode(encoded_info))) - _get_info_keys():
        raise ValueError(f"its metadata has the unknown key {min(unknown_keys)!r}")


@cache
def _get_info_keys() -> set[str]:
    _, schemas = msgspec.json.schema_components([TrialInfo])
    return {key for schema in schemas.values() for key in schema["properties"]}


def _iterate_keys(value: object) -> Iterator[str]:
    if isinstance(value, dict):
        yield from value
        value = list(value.values())
    if isinstance(value, list):
        for item in value:
            yield from _iterate_keys(item)


class TrialSequence:
    """The trials of a run, in the order of their files."""

    def __init__(self, manifest: Manifest) -> None:
        self._manifest = manifest
        self.trials: list[Trial] = []
        self._calibrated_conditions: set[str] = set()
        self._completed_trials: set[tuple[str, str, int]] = set()

    def append(self, trial: Trial) -> None:
        trial_id, info = trial.info.trial_id, trial.info
        self.trials.append(trial)
        if trial_id.case == _CALIBRATION_CASE:
            self._calibrated_conditions.add(trial_id.condition)
        # Stricter than `Trial.exclusion_reason`, so that no release can have had a reason to repeat this trial.
        if not info.interference and all(event.outcome in (None, "reached") for event in info.events):
            self._completed_trials.add((trial_id.condition, trial_id.case, trial_id.number))

    def check_next(self, info: TrialInfo) -> None:
        """Raise ValueError if the run could not have stored a trial with `info` next."""
        self._check_trial_id(info.trial_id)
        times_ns = [t_ns for event in info.events for t_ns in (event.begin_ns, event.end_ns)]
        if any(later_ns < earlier_ns for earlier_ns, later_ns in pairwise(times_ns)):
            raise ValueError("the times of its steps are out of order")
        previous = self.trials[-1].info if self.trials else None
        if previous and (info.trial_id.segment_index, times_ns[0]) < (
            previous.trial_id.segment_index,
            previous.events[-1].end_ns,
        ):
            raise ValueError(
                "it begins before the previous trial ends, so one of the two files is duplicated, moved or foreign"
            )

    def _check_trial_id(self, trial_id: TrialId) -> None:
        manifest, case_key = self._manifest, f"{trial_id.condition}/{trial_id.case}"
        if not 0 <= trial_id.segment_index < manifest.segment_count:
            raise ValueError(
                f"it is from segment {trial_id.segment_index + 1} of a run that has {manifest.segment_count}"
            )
        if trial_id.case in _UNLISTED_CASES and trial_id.condition in ("default", *manifest.conditions):
            return
        if case_key not in manifest.cases:
            raise ValueError(f"its case {case_key!r} is not in the manifest")
        if trial_id.case != _CALIBRATION_CASE and trial_id.condition not in self._calibrated_conditions:
            raise ValueError(f"no earlier file has the {_CALIBRATION_CASE} trial that {case_key!r} needs")
        if (trial_id.condition, trial_id.case, trial_id.number) in self._completed_trials:
            raise ValueError(f"an earlier file also has trial {trial_id.number + 1} of {case_key!r}")


class RunDirectory(VersionedDirectory[Manifest]):
    _KIND, _VERSION, _MANIFEST, _PARTS = "run", FORMAT_VERSION, RUN_MANIFEST, "trials"
    _OTHER_REMEDY = ", or resume the run that is there"

    def add_trial(self, run: Run, trial: Trial) -> None:
        index = len(run.trials)
        write_atomically(self._get_part_path(index), encode_trial(trial, self._get_origin(index)))
        run.trials.append(trial)
        run.manifest.trial_count = len(run.trials)

    def read_manifest(self) -> Manifest:
        if is_recording(self.path):
            raise InputError(
                f"{self.path} is a recording, with no trials; this needs a directory from `ramp-study run`"
            )
        return self._read_manifest(Manifest)

    def read(self) -> Run:
        manifest = self.read_manifest()
        sequence = TrialSequence(manifest)

        def append_trial(file: ColumnFile) -> None:
            trial = decode_trial(file)
            if not file.origin:
                sequence.check_next(trial.info)
            sequence.append(trial)

        self._read_parts(manifest.trial_count, TRIAL_COLUMNS, append_trial, was_resumed=manifest.segment_count > 1)
        manifest.trial_count = len(sequence.trials)
        return Run(manifest, sequence.trials)
