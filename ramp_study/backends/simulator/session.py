"""The simulator behind the GpuSession and InProcessGpu interfaces."""

import os
from bisect import bisect_right
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from types import MappingProxyType

import msgspec
import numpy as np

from ramp_study.backends.executor import ExecutionResult, Executor
from ramp_study.backends.protocols import CycleSample, Function, LiveSettings, NvmlReading, NvmlSampler
from ramp_study.backends.session import GpuSession, WorkerOptions
from ramp_study.backends.settings.changes import AdminCommand, list_admin_commands
from ramp_study.backends.settings.journal import MemoryJournal
from ramp_study.backends.settings.manager import SettingsManager
from ramp_study.backends.simulator.launcher import SimulatedLauncher
from ramp_study.backends.simulator.profile import Profile
from ramp_study.core.conditions import BOOST_VARIABLE
from ramp_study.core.errors import InputError
from ramp_study.core.gpu_info import THROTTLE_REASONS, GpuInfo, compute_fingerprint
from ramp_study.core.manifest import SensorInfo
from ramp_study.core.schedule import Step, Traffic, Work
from ramp_study.core.trial import NVML_FIELDS, NvmlSamples
from ramp_study.core.units import NS_PER_S, to_ns
from ramp_study.core.workloads import BUILT_IN_WORKLOADS, LIGHT_WORKLOAD

_POLL_NS = 1_000_000
_SYNCHRONIZE_S, _FLUSH_S, _EVENT_OVERHEAD_S, _PULSE_OVERHEAD_S = 5e-6, 50e-6, 2e-6, 40e-6
_NO_STAND_INS: Mapping[str, str] = MappingProxyType({})


def _describe_gpu(profile: Profile, launcher: SimulatedLauncher) -> GpuInfo:
    governor, state = profile.governor, launcher.settings.read()
    return GpuInfo(
        name=f"Simulated {profile.name}",
        index=0,
        fingerprint=compute_fingerprint(msgspec.json.encode(profile)),
        driver=profile.driver,
        persistence=state.persistence,
        min_sm_mhz=round(governor.floor_mhz),
        max_sm_mhz=round(governor.ceiling_mhz),
        min_memory_mhz=round(min(profile.memory_mhz)),
        max_memory_mhz=round(max(profile.memory_mhz)),
        clock_step_mhz=round(governor.step_mhz),
        app_sm_mhz=state.app_clocks.sm_mhz if state.app_clocks else None,
        app_memory_mhz=state.app_clocks.memory_mhz if state.app_clocks else None,
        power_limit_w=profile.power.limit_w,
    )


class _SimulatedSampler:
    """Builds the polls that a sampler process would have stored."""

    def __init__(self, profile: Profile, launcher: SimulatedLauncher) -> None:
        self._profile, self._launcher = profile, launcher
        self._begin_ns = 0

    def start(self) -> None:
        self._begin_ns = self._launcher.get_time_ns()

    def stop(self) -> NvmlSamples:
        chip, begin_ns, end_ns = self._launcher.chip, self._begin_ns, self._launcher.get_time_ns()
        polls_ns = {begin_ns, end_ns}
        first_index, end_index = bisect_right(chip.refreshes_ns, begin_ns), bisect_right(chip.refreshes_ns, end_ns)
        for refresh_ns in chip.refreshes_ns[first_index:end_index]:
            before_ns = refresh_ns - 1 - (refresh_ns - 1 - begin_ns) % _POLL_NS
            polls_ns |= {before_ns, min(before_ns + _POLL_NS, end_ns)}
        return NvmlSamples.from_rows(
            [(t_ns, *chip.get_report(t_ns), self.count_processes(t_ns)) for t_ns in sorted(polls_ns)]
        )

    def count_processes(self, t_ns: int) -> int:
        return 1 + sum(begin_s <= t_ns / NS_PER_S < end_s for begin_s, end_s in self._profile.interference_intervals_s)


class SimulatedSession(GpuSession):
    source = "simulated"

    def __init__(
        self, profile: Profile, seed: int, allow_changes: bool = False, stand_ins: Mapping[str, str] = _NO_STAND_INS
    ) -> None:
        self._profile, self._stand_ins = profile, stand_ins
        self.launcher = SimulatedLauncher(profile, np.random.default_rng([seed, 1]))
        self._executor: Executor | None = None
        self._sampler = _SimulatedSampler(profile, self.launcher)
        self.settings_manager = SettingsManager(self.launcher.settings, MemoryJournal(), allow_changes)
        self.gpu_info = _describe_gpu(profile, self.launcher)
        self.sensors = SensorInfo(
            timer_tick_ns=profile.timer_tick_ns,
            sample_interval_ns=self.launcher.sample_interval_ns,
            poll_intervals_s=dict.fromkeys(NVML_FIELDS, _POLL_NS / NS_PER_S),
            power_is_instant=True,
        )

    def get_time_ns(self) -> int:
        return self.launcher.get_time_ns()

    def sleep(self, duration_s: float) -> None:
        self.launcher.sleep_until(self.get_time_ns() + to_ns(duration_s))

    def _terminate_worker(self) -> None:
        self.launcher.close_context()
        self._executor = None

    def stop_processes(self) -> None:
        self.stop_worker()

    def acquire_driver(self) -> None:
        self.launcher.is_driver_cold = False

    def read_live_settings(self) -> LiveSettings:
        state = self.launcher.settings.read()
        clocks = state.app_clocks
        return LiveSettings(state.persistence, clocks.sm_mhz if clocks else None, clocks.memory_mhz if clocks else None)

    def count_other_processes(self) -> int:
        self.stop_worker()
        return self._count_listed_processes() - 1

    def get_cold_driver_unverifiable_reason(self) -> str | None:
        return None

    def _start_worker(self, options: WorkerOptions) -> None:
        self.launcher.sleep_with_jitter(self._profile.context.process_start_s)
        self.launcher.no_boost = self._is_boost_disabled = options.no_boost
        self._executor = Executor(self.launcher)

    def _prepare(self, steps: Sequence[Step]) -> None:
        assert self._executor
        self._executor.prepare(steps)

    def _execute(self, steps: Sequence[Step], first_step_index: int) -> ExecutionResult:
        assert self._executor
        return self._executor.run(steps, first_step_index)

    def _release_driver(self, duration_ns: int) -> int:
        other_process_count = self._count_listed_processes() - 1
        self.launcher.sleep_until(self.get_time_ns() + duration_ns)
        if not self.launcher.settings.persistence and not other_process_count:
            self.launcher.is_driver_cold = True
            self.launcher.settings.drop_pins()
        return other_process_count

    def _start_sampling(self) -> None:
        self._sampler.start()

    def _stop_sampling(self) -> NvmlSamples:
        return self._sampler.stop()

    def _count_listed_processes(self) -> int:
        return self._sampler.count_processes(self.get_time_ns())

    def _resolve_step(self, step: Step) -> Step:
        if not isinstance(step, Work | Traffic) or step.workload in BUILT_IN_WORKLOADS:
            return step
        if (stand_in := self._stand_ins.get(step.workload)) not in BUILT_IN_WORKLOADS:
            raise InputError(
                f"the simulator cannot run {step.workload}, and its stand-in is {stand_in!r}; "
                f"give one of {', '.join(BUILT_IN_WORKLOADS)}"
            )
        return msgspec.structs.replace(step, workload=stand_in)


@contextmanager
def open_simulated_session(
    profile: Profile, seed: int, allow_changes: bool, stand_ins: Mapping[str, str] = _NO_STAND_INS
) -> Iterator[SimulatedSession]:
    """Yield a session. `stand_ins` maps each user function to the built-in workload that runs instead of it."""
    session = SimulatedSession(profile, seed, allow_changes, stand_ins)
    with session.settings_manager:
        try:
            yield session
        finally:
            session.stop_worker()  # an open context would hold the clock up while the unlock is verified


class InProcessSimulatedGpu(SimulatedLauncher):
    """A simulated GPU with an open context. Background steps run during `sleep`, in virtual time."""

    is_simulated = True

    def __init__(self, profile: Profile, seed: int = 0, no_boost: bool | None = None) -> None:
        """`no_boost` defaults to this process's CUDA_DISABLE_PERF_BOOST, as on a real GPU."""
        super().__init__(profile, np.random.default_rng([seed, 1]))
        self.gpu_info = _describe_gpu(profile, self)
        self.no_boost = os.environ.get(BOOST_VARIABLE) == "1" if no_boost is None else no_boost
        self.are_pulses_cancelled = False
        self._background_step: Callable[[], float] | None = None
        self._step_due_ns = 0
        self.open_context()

    def open_sampler(self) -> AbstractContextManager[NvmlSampler]:
        return nullcontext(_SimulatedSampler(self._profile, self))

    def add_user_time(self, duration_s: float) -> None:
        """Run the light workload as a stand-in."""
        self._run_light_load(duration_s)

    def _run_light_load(self, duration_s: float) -> None:
        self.chip.advance(self.chip.t_ns + to_ns(duration_s), LIGHT_WORKLOAD)

    def sleep(self, duration_s: float) -> None:
        end_ns = self.get_time_ns() + to_ns(duration_s)
        while self._background_step and max(self._step_due_ns, self.get_time_ns()) < end_ns:
            self.sleep_until(self._step_due_ns)
            wait_s = self._background_step()
            self._step_due_ns = self.get_time_ns() + to_ns(wait_s)
        self.sleep_until(end_ns)

    def synchronize(self) -> None:
        self.sleep_until(max(self.get_time_ns(), self.chip.t_ns) + to_ns(_SYNCHRONIZE_S))

    def read_nvml(self) -> NvmlReading:
        report = self.chip.get_report(self.get_time_ns())
        is_throttled = bool(report.reasons & sum(THROTTLE_REASONS.values()))
        return NvmlReading(report.sm_mhz, report.memory_mhz, report.utilisation_pct, is_throttled)

    def read_energy_j(self) -> float:
        return self._profile.nvml.refresh_s * sum(report.power_mw for report in self.chip.reports) / 1000

    def count_other_processes(self) -> int:
        return 0

    def list_admin_commands(self) -> list[AdminCommand]:
        return list_admin_commands(self.settings.read(), "0")

    def sample_cycles(self) -> CycleSample:
        self.synchronize()
        return CycleSample(self.chip.t_ns, round(self.chip.cycles))

    def _queue_flush(self) -> None:
        self._run_light_load(_FLUSH_S)

    def flush_l2(self) -> None:
        self._queue_flush()
        self.synchronize()

    def time_flushed_calls_s(self, function: Function, call_count: int, stream: int) -> list[float]:
        """All simulated work is on the default stream, so events on another stream do not enclose it."""
        times_s = []
        for _ in range(call_count):
            self._queue_flush()
            begin_ns = self.chip.t_ns
            function()
            times_s.append(_EVENT_OVERHEAD_S + (0 if stream else (self.chip.t_ns - begin_ns) / NS_PER_S))
        self.synchronize()
        return times_s

    def run_pulse(self, duration_s: float) -> None:
        self.sleep_with_jitter(_PULSE_OVERHEAD_S)
        if not self.are_pulses_cancelled:
            self._run_light_load(duration_s)
        self.synchronize()

    def set_pulses_cancelled(self, is_cancelled: bool) -> None:
        self.are_pulses_cancelled = is_cancelled

    @contextmanager
    def run_in_background(self, step: Callable[[], float]) -> Iterator[Callable[[], None]]:
        self._background_step = step
        try:
            yield lambda: None  # `sleep` has already raised any exception from `step`
        finally:
            self._background_step = None
