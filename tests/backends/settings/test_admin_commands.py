from ramp_study.backends.settings.changes import list_admin_commands
from tests.backends.settings.fakes import ADMIN_CLOCKS, FakeGpu


def get_options(gpu):
    return {
        entry.condition: tuple(line.replace("nvidia-smi -i 3 ", "") for line in (entry.command, entry.undo))
        for entry in list_admin_commands(gpu.read(), "3")
    }


def test_admin_commands_omit_conditions_already_in_force():
    assert get_options(FakeGpu()) == {
        "persistence-off": ("-pm 0", "-pm 1"),
        "locked-clocks": ("-lgc 1980,1980", "-rgc"),
    }


def test_admin_commands_undo_to_the_initial_clocks():
    commands = get_options(FakeGpu(app_clocks=ADMIN_CLOCKS))
    assert commands["app-clocks"] == ("-ac 2619,1980", "-ac 1593,1200")
    assert commands["persistence-off"] == ("-pm 0", "-pm 1 && -ac 1593,1200")


def test_admin_commands_omit_unsupported_conditions():
    assert list(get_options(FakeGpu(persistence=None, app_clocks=None))) == ["locked-clocks"]
    assert get_options(FakeGpu(mig=True)) == {}
