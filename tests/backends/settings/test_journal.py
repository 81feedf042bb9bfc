import errno
import os
import sys

import pytest

from ramp_study.backends.hardware import restore_interrupted_runs
from ramp_study.backends.settings.changes import JournalEntry, LockClocks
from ramp_study.backends.settings.journal import FileJournal, list_journalled_uuids
from ramp_study.backends.settings.watchdog import WatchdogJournal
from ramp_study.core.errors import RampStudyError
from tests.backends.settings.fakes import FakeGpu

pytestmark = pytest.mark.usefixtures("state_directory")
ENTRY = JournalEntry("an earlier boot", FakeGpu().read(), (LockClocks(1410),))


def count_pending_journals():
    return len(list_journalled_uuids())


@pytest.fixture
def journal():
    journal = FileJournal("GPU-a")
    journal.save(ENTRY)
    return journal


def test_journal_entry_persists_until_cleared(journal):
    assert (FileJournal("GPU-a").load(), FileJournal("GPU-b").load(), count_pending_journals()) == (ENTRY, None, 1)
    journal.clear()
    assert (journal.load(), count_pending_journals()) == (None, 0)


def test_restore_without_journals_creates_nothing(state_directory):
    assert (restore_interrupted_runs(), count_pending_journals(), list(state_directory.iterdir())) == ([], 0, [])


def test_journal_keeps_its_previous_entry_on_a_full_disk(journal, monkeypatch):
    def raise_no_space(_descriptor):
        raise OSError(errno.ENOSPC, "No space left on device")

    monkeypatch.setattr(os, "fsync", raise_no_space)
    with pytest.raises(RampStudyError, match="No space"):
        journal.save(ENTRY.remove_changes(LockClocks))
    assert journal.load() == ENTRY


def test_restore_names_a_damaged_journal_and_handles_the_others(journal):
    FileJournal("GPU-b").save(ENTRY)
    journal.path.write_text("{")
    with pytest.raises(RampStudyError, match=r"GPU-a\.json is damaged.*GPU-b: discarded"):
        restore_interrupted_runs()
    assert count_pending_journals() == 1


def make_world_writable(directory):
    directory.chmod(0o777)


def replace_with_symlink(directory):
    directory.symlink_to(directory.rename(directory.with_name("elsewhere")))


def set_other_owner(directory):
    if os.geteuid():
        pytest.skip("only root can change a directory's owner")
    os.chown(directory, 12345, -1)


@pytest.mark.skipif(sys.platform == "win32", reason="POSIX permissions")
@pytest.mark.parametrize("expose", [make_world_writable, replace_with_symlink, set_other_owner])
def test_journal_is_ignored_if_another_user_could_have_written_it(journal, expose):
    expose(journal.path.parent)
    assert (journal.load(), count_pending_journals()) == (None, 0)
    with pytest.raises(RampStudyError, match="could be forged"):
        journal.save(ENTRY)


def test_watchdog_journal_saves_nothing_if_the_watchdog_fails_to_start():
    journal = WatchdogJournal("GPU-a", "no_such_module")
    with pytest.raises(RampStudyError, match="watchdog did not start"):
        journal.save(ENTRY)
    assert journal.load() is None
