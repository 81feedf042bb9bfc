"""Runs user functions through the real session, worker and launcher, and prints the outcome as JSON.

`python -m tests.backends.function_scenario SCENARIO FUNCTION...` needs the stub and its timed CUDA.
"""

import json
import sys

import numpy as np

from ramp_study.backends.cuda import session as cuda_session
from ramp_study.core.errors import RampStudyError
from ramp_study.core.schedule import CloseContext, OpenContext, Schedule, SettleRule, StartProcess, Traffic, Work
from tests.stub.timed_cuda import SM_MHZ


def run_steps(session, *steps):
    return session.run(Schedule(steps), no_boost=False)


def run_burst(session, function):
    trial = run_steps(session, Work(workload=function, duration_s=0.2))
    samples = trial.cycle_samples
    return {
        "call_count": trial.info.events[0].launches,
        "intervals_ns": np.diff(samples.t_ns).tolist(),
        "mhz": 1e3 * np.ptp(samples.cycles) / np.ptp(samples.t_ns),
        "chain_count": len(set(samples.chain)),
        "interference": trial.info.interference,
    }


def run_patterns(session, function):
    until = SettleRule(sm_mhz=SM_MHZ, no_change_timeout_s=5, timeout_s=10)
    trial = run_steps(
        session,
        Work(workload=function, duration_s=0.001, until=until),
        Traffic(workload=function, busy_s=0.001, gap_s=0.099, duration_s=0.25),
    )
    settling, traffic = trial.info.events
    return {"outcome": settling.outcome, "level_mhz": settling.level_mhz, "traffic_call_count": traffic.launches}


def run_process_start(session, function):
    run_steps(session, Work(workload=function, duration_s=0.001))
    run_steps(session, CloseContext(), StartProcess(), OpenContext(), Work(workload="spin", duration_s=0.001))
    trial = run_steps(session, StartProcess(), Work(workload=function, duration_s=0.001))
    return {"process_started_ns": trial.info.events[0].end_ns + session._origin_ns}


def run_with_short_timeouts(session, function):
    cuda_session.TIMEOUT_MARGIN_S = 0.5 if "hanging" in function else 30
    return run_burst(session, function)


if __name__ == "__main__":
    scenario, outcomes = globals()[sys.argv[1]], []
    with cuda_session.open_cuda_session(None, allow_changes=False) as gpu_session:
        for target in sys.argv[2:]:
            try:
                outcomes.append(scenario(gpu_session, target))
            except RampStudyError as error:
                outcomes.append(f"{type(error).__name__}: {error}")
    print(json.dumps(outcomes))
