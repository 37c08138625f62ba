"""Turns Ctrl-C and SIGTERM into KeyboardInterrupt, which stops a command's server and removes its unfinished files."""

import _thread
import signal
import threading
from types import FrameType

# Every future, event and semaphore goes through these. An exception inside one leaves its lock held, and the process
# then waits for ever for the thread that needs it next.
_HOLDING_A_LOCK = (threading.Condition.__enter__.__code__, threading.Condition.__exit__.__code__)


def unwind_on_signals() -> None:
    for number in signal.SIGINT, signal.SIGTERM:
        signal.signal(number, _interrupt)


def _interrupt(number: int, frame: FrameType | None) -> None:
    if frame is None or frame.f_code not in _HOLDING_A_LOCK:
        raise KeyboardInterrupt
    # Again in a moment. `threading.Thread` would take such a lock itself.
    _thread.start_new_thread(signal.pthread_kill, (threading.get_ident(), number))
