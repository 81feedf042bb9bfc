"""`show --json` gives the released values for stored runs.

Release 0.2.1 wrote `tests/store/resumed_format_1` on the simulator, from the `plan.toml` in it. That run was
interrupted and resumed, another process disturbed five of its trials, and `app-clocks` was refused.
"""

import json
from pathlib import Path

import pytest

from tests.contract.snapshot_files import read_snapshot
from tests.runner.simulation import run_cli

LABEL_KEYS = ("condition", "name", "workload", "domain", "gap_s", "busy_s")
VALUE_KEYS = ("unit", "sensor", "shape", "status", "n", "value", "low", "high", "minimum", "maximum")
GPU_KEYS = ("name", "driver", "samples", "min_mhz", "max_mhz", "duration_s")


def list_rows(document):
    """Return each row as its labels and its values."""
    (gpu,) = document["gpus"]
    rows = [(["run"], [document["source"], document["label"], document["partial"], *(gpu[key] for key in GPU_KEYS)])]
    rows += [([condition["name"]], [condition["state"], condition["equals"]]) for condition in gpu["conditions"]]
    return rows + [
        ([metric[key] for key in LABEL_KEYS], [metric[key] for key in VALUE_KEYS]) for metric in gpu["metrics"]
    ]


@pytest.mark.parametrize("name", ["h100_format_1", "resumed_format_1"])
def test_stored_run_gives_the_released_values(name):
    result = run_cli("show", Path(__file__).parents[1] / "store" / name, "--json")
    assert result.returncode == 0, result.stderr
    rows = list_rows(json.loads(result.stdout))
    values_by_labels = {tuple(labels): values for labels, values in rows}
    assert len(values_by_labels) == len(rows)
    for labels, expected_values in map(json.loads, read_snapshot(f"values_{name}.jsonl", map(json.dumps, rows))):
        # The tolerance covers the optimisers of the supported SciPy versions.
        expected = [pytest.approx(value, rel=1e-4) if isinstance(value, float) else value for value in expected_values]
        assert values_by_labels.get(tuple(labels)) == expected, labels
