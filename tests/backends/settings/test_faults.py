"""Whatever fails and wherever the process dies, the initial settings are restored."""

import itertools

import pytest
from hypothesis import settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, initialize, invariant, rule

from ramp_study.backends.settings.changes import LockClocks, SettingRefusedError
from ramp_study.backends.settings.manager import SettingsManager
from ramp_study.core.conditions import Condition, Pin
from ramp_study.core.errors import RampStudyError
from tests.backends.settings.fakes import ADMIN_CLOCKS, FACTORY_CLOCKS, FakeGpu, FakeJournal, inject_no_fault

INITIAL_SETTINGS = [(True, FACTORY_CLOCKS), (True, ADMIN_CLOCKS), (False, FACTORY_CLOCKS), (True, None), (False, None)]
PINS = [None, Pin("app-clocks"), Pin("app-clocks", 1410), Pin("locked-clocks", 1410)]
CONDITIONS = [Condition(persistence=mode, pin=pin) for mode in (None, True, False) for pin in PINS]
FAULTS = ["kill", "error", "persistent error", "refusal", "ignored"]
MAX_STEP_COUNT = 30  # more than any one call takes, so that some calls have no fault
faults = st.tuples(st.sampled_from(FAULTS), st.integers(0, MAX_STEP_COUNT))


class Killed(BaseException):
    """Nothing reaches the GPU or the journal afterwards."""


class SettingsManagerMachine(RuleBasedStateMachine):
    @initialize(initial_settings=st.sampled_from(INITIAL_SETTINGS), lock_outlives_clients=st.booleans())
    def create_gpu(self, initial_settings, lock_outlives_clients):
        self.gpu, self.journal = FakeGpu(*initial_settings), FakeJournal()
        self.gpu.lock_outlives_clients = lock_outlives_clients
        self.initial_settings = self.gpu.read_settings()
        self.start_process()

    def start_process(self):
        self.settings_manager = SettingsManager(self.gpu, self.journal, allow_changes=True)
        self.in_force = None

    def run_with_fault(self, action, fault):
        """Return whether `action` succeeded, with `fault` injected at one of its steps."""
        kind, fault_index = fault
        steps = itertools.count()

        def inject_fault(step):
            step_index = next(steps)
            if step_index < fault_index:
                return
            if kind == "kill":
                raise Killed
            if kind == "persistent error" or (kind == "error" and step_index == fault_index):
                raise RampStudyError("injected")
            if kind == "refusal" and step == "write":
                raise SettingRefusedError("injected")
            # Only the caller's check under load can show that a lock was ignored.
            if kind == "ignored" and step == "write":
                self.gpu.ignores_writes = not isinstance(self.gpu.writes[-1], LockClocks)

        self.gpu.hook = self.journal.hook = inject_fault
        try:
            action()
        except Killed:
            self.start_process()
        except SettingRefusedError:
            assert self.gpu.read_settings() == self.initial_settings
        except RampStudyError:
            pass
        else:
            return True
        finally:
            self.gpu.hook = self.journal.hook = inject_no_fault
            self.gpu.ignores_writes = False
        self.in_force = None
        return False

    def check_in_force(self):
        persistence, pin = self.in_force.persistence, self.in_force.pin
        assert self.gpu.persistence == (self.initial_settings[0] if persistence is None else persistence)
        assert self.gpu.locked_mhz == (pin.sm_mhz if pin and pin.kind == "locked-clocks" else None)
        if pin and pin.kind == "app-clocks":
            assert self.gpu.app_clocks.sm_mhz == (pin.sm_mhz or 1980)
        else:
            assert self.gpu.app_clocks == self.initial_settings[1]

    @rule(condition=st.sampled_from(CONDITIONS), fault=faults)
    def apply(self, condition, fault):
        with self.gpu.open_client():
            if self.run_with_fault(lambda: self.settings_manager.apply(condition), fault):
                self.in_force = condition
                self.check_in_force()

    @rule(fault=faults)
    def reapply(self, fault):
        with self.gpu.open_client():
            if self.run_with_fault(self.settings_manager.reapply, fault) and self.in_force:
                self.check_in_force()

    @rule(fault=faults)
    def restore(self, fault):
        self.in_force = None
        self.run_with_fault(self.settings_manager.restore, fault)

    @rule(fault=faults)
    def kill_and_recover(self, fault):
        self.start_process()
        if self.run_with_fault(self.settings_manager.recover, fault):
            assert (self.gpu.read_settings(), self.journal.load()) == (self.initial_settings, None)

    @invariant()
    def check_changed_gpu_has_journal(self):
        assert self.gpu.read_settings() == self.initial_settings or self.journal.load()

    def teardown(self):
        if hasattr(self, "gpu"):  # Hypothesis may stop before the initialisation
            SettingsManager(self.gpu, self.journal, allow_changes=False).recover()
            assert (self.gpu.read_settings(), self.journal.load()) == (self.initial_settings, None)


TestSettingsManagerWithFaults = SettingsManagerMachine.TestCase
TestSettingsManagerWithFaults.settings = settings(
    max_examples=500, stateful_step_count=20, derandomize=True, deadline=None, database=None
)


@pytest.mark.parametrize("kind", FAULTS)
@pytest.mark.parametrize("action", ["apply", "reapply", "restore", "kill_and_recover"])
def test_settings_manager_restores_after_a_single_fault_at_each_step(kind, action):
    no_fault = (kind, MAX_STEP_COUNT)
    for initial_settings, condition, fault_index in itertools.product(
        INITIAL_SETTINGS, CONDITIONS, range(MAX_STEP_COUNT)
    ):
        machine = SettingsManagerMachine()
        machine.create_gpu(initial_settings, lock_outlives_clients=True)
        machine.apply(condition, (kind, fault_index) if action == "apply" else no_fault)
        if action != "apply":
            getattr(machine, action)((kind, fault_index))
        machine.check_changed_gpu_has_journal()
        machine.teardown()
