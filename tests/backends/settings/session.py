"""The smallest run, for the stub only: applies each condition named, and waits for a line after each."""

import os
import signal
import sys

from ramp_study.backends.cuda import nvml
from ramp_study.backends.cuda.settings import create_settings_manager
from ramp_study.backends.settings.changes import SettingRefusedError
from ramp_study.backends.settings.journal import lock_gpu
from ramp_study.backends.settings.watchdog import interrupt_on_termination
from ramp_study.core.conditions import parse_condition
from ramp_study.core.errors import RampStudyError


def run(uuid, names):
    with (
        interrupt_on_termination(),
        lock_gpu(uuid),
        create_settings_manager(uuid, allow_changes=True) as settings_manager,
    ):
        for line in settings_manager.recover_if_permitted():
            print(line)
        for name in names:
            with nvml.open_device(uuid):
                settings_manager.apply(parse_condition(name))
                print("in force")
                sys.stdin.readline()


if __name__ == "__main__":
    assert "NVML_STUB_DIR" in os.environ
    # Whatever started pytest may have had these ignored.
    signal.signal(signal.SIGINT, signal.default_int_handler)
    signal.signal(signal.SIGHUP, signal.SIG_DFL)
    try:
        run(sys.argv[1], sys.argv[2:])
    except SettingRefusedError as error:
        sys.exit(f"{error.skip_reason}: {error}")
    except RampStudyError as error:
        sys.exit(f"failed: {error}")
