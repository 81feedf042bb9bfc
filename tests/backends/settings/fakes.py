"""A GPU and a journal in memory, with a hook before and after each operation."""

from contextlib import contextmanager

from ramp_study.backends.settings.changes import (
    AppClocks,
    ClockSample,
    LockClocks,
    ResetAppClocks,
    SetAppClocks,
    SetPersistence,
    SettingsState,
    UnlockClocks,
)
from ramp_study.backends.settings.journal import MemoryJournal

FACTORY_CLOCKS = AppClocks(2619, 1980)
ADMIN_CLOCKS = AppClocks(1593, 1200)
SUPPORTED_MHZ = {2619: [345, 1200, 1410, 1980], 1593: [345, 1200, 1410]}


def inject_no_fault(_step):
    pass


class FakeGpu:
    def __init__(self, persistence=True, app_clocks=FACTORY_CLOCKS, locked_mhz=None, mig=False):
        self.persistence, self.app_clocks, self.locked_mhz, self.mig = (
            persistence,
            app_clocks,
            locked_mhz,
            mig,
        )
        self.lock_outlives_clients = False
        self.refusal_reason = self.release_hazard = None
        self.power_limit_mw, self.process_count = 700_000, 0
        self.ignores_writes = False
        self.hook = inject_no_fault
        self.writes = []
        self._client_count = 0

    def read_settings(self):
        return self.persistence, self.app_clocks, self.locked_mhz

    @contextmanager
    def open_client(self):
        self._client_count += 1
        try:
            yield
        finally:
            self._client_count -= 1
            if not self._client_count and self.persistence is False:
                self.app_clocks = self.app_clocks and FACTORY_CLOCKS
                self.locked_mhz = self.locked_mhz if self.lock_outlives_clients else None

    def get_refusal_reason(self):
        return self.refusal_reason

    def read(self):
        self.hook("read")
        default = self.app_clocks and FACTORY_CLOCKS
        details = {"power_limit_mw": self.power_limit_mw, "release_hazard": self.release_hazard}
        return SettingsState(self.persistence, self.app_clocks, SUPPORTED_MHZ, self.mig, default, **details)

    def poll_sm_clock(self, _interval_s):
        self.hook("poll")
        while True:
            yield ClockSample(self.locked_mhz or (1980 if self.process_count else 345), self.process_count)

    def write(self, change):
        self.writes.append(change)
        with self.open_client():
            self.hook("write")
            match None if self.ignores_writes else change:
                case SetPersistence(enabled):
                    self.persistence = enabled
                case SetAppClocks(clocks):
                    self.app_clocks = clocks
                case ResetAppClocks():
                    self.app_clocks = FACTORY_CLOCKS
                case LockClocks(sm_mhz):
                    self.locked_mhz = sm_mhz
                case UnlockClocks():
                    self.locked_mhz = None
            self.hook("written")


class FakeJournal(MemoryJournal):
    def __init__(self):
        super().__init__()
        self.hook = inject_no_fault

    def save(self, entry):
        self.hook("save")
        super().save(entry)
        self.hook("saved")

    def clear(self):
        self.hook("clear")
        super().clear()
        self.hook("cleared")
