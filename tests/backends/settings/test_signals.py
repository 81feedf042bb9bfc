import signal
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest

from ramp_study.backends.settings.watchdog import interrupt_on_termination


def get_handler_in_block(number):
    with interrupt_on_termination():
        return signal.getsignal(number)


def test_interrupt_on_termination_restores_the_previous_handler():
    before = signal.getsignal(signal.SIGTERM)
    with pytest.raises(KeyboardInterrupt), interrupt_on_termination():
        signal.raise_signal(signal.SIGTERM)
    assert signal.getsignal(signal.SIGTERM) == before


@pytest.mark.skipif(sys.platform == "win32", reason="no SIGHUP")
def test_interrupt_on_termination_respects_nohup():
    previous = signal.signal(signal.SIGHUP, signal.SIG_IGN)
    try:
        assert get_handler_in_block(signal.SIGHUP) == signal.SIG_IGN
    finally:
        signal.signal(signal.SIGHUP, previous)


def test_interrupt_on_termination_does_nothing_in_other_threads():
    with ThreadPoolExecutor() as pool:
        assert pool.submit(get_handler_in_block, signal.SIGTERM).result() == signal.getsignal(signal.SIGTERM)
