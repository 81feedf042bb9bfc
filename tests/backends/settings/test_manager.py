import signal

import pytest

from ramp_study.backends.settings.changes import (
    AppClocks,
    LockClocks,
    SetAppClocks,
    SetPersistence,
    SettingRefusedError,
    UnlockClocks,
)
from ramp_study.backends.settings.manager import SettingsManager
from ramp_study.backends.settings.watchdog import interrupt_on_termination
from ramp_study.core.conditions import parse_condition
from ramp_study.core.errors import RampStudyError
from tests.backends.settings.fakes import ADMIN_CLOCKS, FACTORY_CLOCKS, FakeGpu, FakeJournal, inject_no_fault


def apply_condition(gpu, name, journal=None):
    settings_manager = SettingsManager(gpu, journal or FakeJournal(), allow_changes=True)
    with gpu.open_client():
        settings_manager.apply(parse_condition(name))
    return settings_manager


def make_failing_hook(gpu, kind, error):
    def raise_on_write(step):
        if step == "write" and isinstance(gpu.writes[-1], kind):
            raise error

    return raise_on_write


@pytest.mark.parametrize(
    ("initial_clocks", "name", "expected"),
    [
        (FACTORY_CLOCKS, "no-boost+persistence-on+app-clocks", []),
        (FACTORY_CLOCKS, "locked-clocks+persistence-off", [SetPersistence(False), LockClocks(1980)]),
        (ADMIN_CLOCKS, "app-clocks=1410", [SetAppClocks(AppClocks(1593, 1410))]),
        (ADMIN_CLOCKS, "app-clocks", [SetAppClocks(AppClocks(2619, 1980))]),
    ],
)
def test_list_changes_calls_no_setter(initial_clocks, name, expected):
    gpu = FakeGpu(app_clocks=initial_clocks)
    assert SettingsManager(gpu, FakeJournal(), allow_changes=True).list_changes(parse_condition(name)) == expected
    assert gpu.writes == []


def test_list_changes_counts_from_the_initial_state():
    settings_manager = apply_condition(FakeGpu(), "persistence-off")
    assert settings_manager.list_changes(parse_condition("persistence-on")) == []


@pytest.mark.parametrize(
    ("gpu_options", "name", "skip_reason", "remedy"),
    [
        ({}, "persistence-off", "not permitted", "--allow-state-changes"),
        ({"mig": True}, "locked-clocks", "unsupported", "MIG"),
        ({"app_clocks": None}, "app-clocks", "unsupported", "use locked-clocks"),
        ({}, "locked-clocks=1400", "unsupported", "locked-clocks=1410"),
        ({"persistence": None}, "persistence-on", "unsupported", "no persistence mode"),
    ],
)
def test_apply_refusal_names_its_skip_reason_and_remedy(gpu_options, name, skip_reason, remedy):
    gpu = FakeGpu(**gpu_options)
    with pytest.raises(SettingRefusedError, match=remedy) as refusal:
        SettingsManager(gpu, FakeJournal(), allow_changes=False).apply(parse_condition(name))
    assert (refusal.value.skip_reason, gpu.writes) == (skip_reason, [])


def test_apply_needs_no_permission_for_a_condition_in_force():
    gpu = FakeGpu(mig=True)
    gpu.refusal_reason = "read-only"
    SettingsManager(gpu, FakeJournal(), allow_changes=False).apply(parse_condition("persistence-on"))
    assert gpu.writes == []


def test_persistence_is_set_first_and_restored_last():
    gpu = FakeGpu(persistence=False)
    settings_manager = apply_condition(gpu, "locked-clocks+persistence-on")
    settings_manager.restore()
    settings_manager.restore()
    assert gpu.writes == [SetPersistence(True), LockClocks(1980), UnlockClocks(), SetPersistence(False)]


def test_restore_keeps_an_administrators_clocks_after_persistence_off():
    gpu = FakeGpu(app_clocks=ADMIN_CLOCKS)
    with apply_condition(gpu, "persistence-off") as settings_manager:
        assert gpu.app_clocks == FACTORY_CLOCKS
        with gpu.open_client():
            settings_manager.reapply()
            assert gpu.app_clocks == ADMIN_CLOCKS
    assert gpu.read_settings() == (True, ADMIN_CLOCKS, None)


def test_restore_clears_the_journal_if_the_driver_dropped_the_initial_clocks():
    gpu, journal = FakeGpu(persistence=False, app_clocks=ADMIN_CLOCKS), FakeJournal()
    apply_condition(gpu, "app-clocks=1410", journal).restore()
    assert (gpu.app_clocks, journal.load()) == (FACTORY_CLOCKS, None)


def test_restore_skips_settings_that_the_run_did_not_change():
    gpu = FakeGpu()
    with apply_condition(gpu, "locked-clocks"):
        gpu.app_clocks = ADMIN_CLOCKS
    assert gpu.read_settings() == (True, ADMIN_CLOCKS, None)


def test_apply_keeps_another_users_lock_if_its_own_is_refused():
    gpu = FakeGpu(locked_mhz=1200)
    gpu.lock_outlives_clients = True
    gpu.hook = make_failing_hook(gpu, LockClocks, SettingRefusedError("no"))
    with pytest.raises(SettingRefusedError):
        apply_condition(gpu, "persistence-off+locked-clocks")
    assert gpu.read_settings() == (True, FACTORY_CLOCKS, 1200)


def test_restore_continues_after_a_failed_step_and_keeps_the_journal():
    gpu, journal = FakeGpu(persistence=False), FakeJournal()
    settings_manager = apply_condition(gpu, "persistence-on+locked-clocks", journal)
    gpu.hook = make_failing_hook(gpu, UnlockClocks, SettingRefusedError("no"))
    with pytest.raises(RampStudyError, match="ramp-study restore") as failure:
        settings_manager.restore()
    assert not isinstance(failure.value, SettingRefusedError)
    assert gpu.persistence is False
    assert LockClocks(1980) in journal.load().changes


def test_recover_does_not_repeat_a_completed_unlock():
    gpu, journal = FakeGpu(persistence=False), FakeJournal()
    settings_manager = apply_condition(gpu, "persistence-on+locked-clocks", journal)
    gpu.hook = make_failing_hook(gpu, SetPersistence, RampStudyError("timeout"))
    with pytest.raises(RampStudyError, match="timeout"):
        settings_manager.restore()
    gpu.hook = inject_no_fault
    SettingsManager(gpu, journal, allow_changes=False).recover()
    assert (gpu.persistence, gpu.writes.count(UnlockClocks())) == (False, 1)


def test_restore_raises_if_the_driver_ignores_a_step():
    gpu = FakeGpu()
    settings_manager = apply_condition(gpu, "app-clocks=1410")
    gpu.ignores_writes = True
    with pytest.raises(RampStudyError, match="ignored"):
        settings_manager.restore()


def test_recover_clears_a_journalled_lock_on_a_gpu_without_locks():
    gpu, journal = FakeGpu(), FakeJournal()
    apply_condition(gpu, "locked-clocks", journal)
    gpu.locked_mhz = None  # the run was killed before it could note that the lock was refused
    gpu.hook = make_failing_hook(gpu, UnlockClocks, SettingRefusedError("no", "unsupported"))
    SettingsManager(gpu, journal, allow_changes=False).recover()
    assert journal.load() is None


def test_apply_undoes_a_stale_journal_first():
    gpu, journal = FakeGpu(), FakeJournal()
    apply_condition(gpu, "app-clocks=1410", journal)
    apply_condition(gpu, "locked-clocks", journal).restore()
    assert gpu.read_settings() == (True, FACTORY_CLOCKS, None)


def test_recover_keeps_a_stale_journal_if_writes_are_forbidden():
    gpu, journal = FakeGpu(), FakeJournal()
    apply_condition(gpu, "locked-clocks", journal)
    gpu.refusal_reason = "read-only"
    with SettingsManager(gpu, journal, allow_changes=True) as settings_manager:
        (line,) = settings_manager.recover()
        settings_manager.apply(parse_condition("default"))
    assert line.endswith("journal is kept: read-only")
    assert journal.load().changes == tuple(gpu.writes) == (LockClocks(1980),)


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM])
def test_restore_defers_signals(number):
    gpu, journal = FakeGpu(), FakeJournal()
    settings_manager = apply_condition(gpu, "persistence-off+locked-clocks", journal)
    gpu.hook = journal.hook = lambda _step: signal.raise_signal(number)
    # A shell starts background jobs with SIGINT ignored.
    previous = signal.signal(signal.SIGINT, signal.default_int_handler)
    try:
        with pytest.raises(KeyboardInterrupt), interrupt_on_termination():
            settings_manager.restore()
    finally:
        signal.signal(signal.SIGINT, previous)
    assert (gpu.read_settings(), journal.load()) == ((True, FACTORY_CLOCKS, None), None)
