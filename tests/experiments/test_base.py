from dataclasses import replace

from ramp_study.experiments.base import ConditionData, find_ramp_period
from ramp_study.experiments.governor import build_checked_model
from ramp_study.storage.run_directory import RunDirectory
from tests.simulated_runs import get_simulated_run


def test_condition_data_computes_calibration_period_and_model_once():
    data = ConditionData(RunDirectory(get_simulated_run()).read(), "no-boost")
    assert data.calibration is data.calibration
    assert find_ramp_period(data) is find_ramp_period(data) is not None
    assert build_checked_model(data) is build_checked_model(data) is not None


def test_condition_data_cache_follows_new_trials():
    run = RunDirectory(get_simulated_run()).read()
    data = ConditionData(replace(run, trials=[]), "no-boost")
    assert find_ramp_period(data) is None
    data.run.trials += run.trials
    assert round(find_ramp_period(data).period_s, 3) == 0.2
