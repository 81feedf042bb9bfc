"""What an undo leaves alone, and how it verifies steps that NVML cannot read back."""

import pytest

from ramp_study.backends.settings.changes import AppClocks, LockClocks, SettingRefusedError
from ramp_study.backends.settings.manager import SettingsManager
from ramp_study.core.conditions import parse_condition
from ramp_study.core.errors import RampStudyError
from tests.backends.settings.fakes import ADMIN_CLOCKS, FACTORY_CLOCKS, FakeGpu, FakeJournal

LATER_CLOCKS = AppClocks(2619, 1200)


def create_stale_journal(gpu, condition_name):
    journal = FakeJournal()
    with gpu.open_client():
        SettingsManager(gpu, journal, allow_changes=True).apply(parse_condition(condition_name))
    gpu.writes.clear()
    return journal


def run_restore(gpu, journal):
    return "\n".join(SettingsManager(gpu, journal, allow_changes=True).recover())


def test_manager_without_permission_never_undoes_a_stale_journal():
    gpu = FakeGpu()
    journal = create_stale_journal(gpu, "locked-clocks")
    with SettingsManager(gpu, journal, allow_changes=False) as settings_manager:
        with pytest.raises(RampStudyError, match=r"lock the SM clock at 1980 MHz.*ramp-study restore"):
            settings_manager.recover_if_permitted()
        settings_manager.apply(parse_condition("persistence-on"))
        with pytest.raises(SettingRefusedError):
            settings_manager.apply(parse_condition("persistence-off"))
    assert (gpu.writes, journal.load().changes) == ([], (LockClocks(1980),))


def test_manager_without_permission_discards_a_journal_from_before_a_reboot():
    gpu = FakeGpu()
    journal = create_stale_journal(gpu, "locked-clocks")
    journal.boot_id = "a later boot"
    SettingsManager(gpu, journal, allow_changes=False).recover_if_permitted()
    assert (gpu.writes, journal.load()) == ([], None)


@pytest.mark.parametrize(
    ("initial_clocks", "condition_name", "later_clocks"),
    [
        (FACTORY_CLOCKS, "app-clocks=1410", LATER_CLOCKS),
        (ADMIN_CLOCKS, "app-clocks=1410", LATER_CLOCKS),
        (ADMIN_CLOCKS, "app-clocks=1410", FACTORY_CLOCKS),
        (ADMIN_CLOCKS, "persistence-off", LATER_CLOCKS),
    ],
)
def test_recover_leaves_application_clocks_that_were_set_later(initial_clocks, condition_name, later_clocks):
    gpu = FakeGpu(app_clocks=initial_clocks)
    journal = create_stale_journal(gpu, condition_name)
    gpu.persistence, gpu.app_clocks = True, later_clocks
    assert "someone else has changed the application clocks" in run_restore(gpu, journal)
    assert (gpu.writes, journal.load()) == ([], None)


@pytest.mark.parametrize(
    ("attribute", "value", "reason"),
    [
        ("app_clocks", LATER_CLOCKS, "would drop the application clocks"),
        ("power_limit_mw", 500_000, "would drop the power limit"),
        ("release_hazard", "numa-memory", "NUMA node"),
    ],
)
def test_recover_unlocks_but_leaves_persistence_on_if_turning_it_off_does_damage(attribute, value, reason):
    gpu = FakeGpu(persistence=False)
    journal = create_stale_journal(gpu, "persistence-on+locked-clocks")
    setattr(gpu, attribute, value)
    assert reason in run_restore(gpu, journal)
    assert (gpu.persistence, gpu.locked_mhz, getattr(gpu, attribute), journal.load()) == (True, None, value, None)


@pytest.mark.parametrize(("lock_mhz", "process_count"), [(1980, 0), (1410, 0), (1410, 1)])
def test_recover_keeps_the_journal_if_the_driver_ignores_the_unlock(lock_mhz, process_count):
    gpu = FakeGpu()
    journal = create_stale_journal(gpu, f"locked-clocks={lock_mhz}")
    gpu.ignores_writes, gpu.process_count = True, process_count
    with pytest.raises(RampStudyError, match="ignored the request to unlock"):
        run_restore(gpu, journal)
    assert journal.load().changes == (LockClocks(lock_mhz),)


@pytest.mark.parametrize(
    ("lock_mhz", "process_count", "is_verified"), [(1980, 0, True), (1410, 1, True), (1980, 1, False), (345, 0, False)]
)
def test_recover_reports_an_unlock_that_the_sm_clock_cannot_confirm(lock_mhz, process_count, is_verified):
    gpu = FakeGpu()
    journal = create_stale_journal(gpu, f"locked-clocks={lock_mhz}")
    gpu.process_count = process_count
    assert ("could not verify" not in run_restore(gpu, journal)) == is_verified
    assert (gpu.locked_mhz, journal.load()) == (None, None)


def test_failed_restore_writes_a_deleted_journal_again():
    gpu, journal = FakeGpu(), FakeJournal()
    settings_manager = SettingsManager(gpu, journal, allow_changes=True)
    settings_manager.apply(parse_condition("locked-clocks"))
    journal.clear()
    gpu.ignores_writes = True
    with pytest.raises(RampStudyError, match="the journal is kept"):
        settings_manager.restore()
    assert journal.load().changes == (LockClocks(1980),)
