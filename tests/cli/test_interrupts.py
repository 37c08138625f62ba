import os
import signal
import threading
import time

import pytest

from matchserve_cli.interrupts import unwind_on_signals


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM])
def test_a_signal_never_leaves_a_lock_held(number):
    before = {one: signal.getsignal(one) for one in (signal.SIGINT, signal.SIGTERM)}
    unwind_on_signals()
    try:
        for _ in range(20):
            lock, running = threading.Lock(), []
            threading.Thread(target=signal_once_running, args=(running, number)).start()
            with pytest.raises(KeyboardInterrupt):
                use_for_ever(threading.Condition(lock), running)
            assert not lock.locked()
    finally:
        for one, handler in before.items():
            signal.signal(one, handler)


def signal_once_running(running, number):
    while not running:
        time.sleep(0.001)
    os.kill(os.getpid(), number)


def use_for_ever(condition, running):
    while True:
        with condition:
            running[:] = [True]
