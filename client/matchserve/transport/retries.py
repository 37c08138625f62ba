"""How long a call may take, which failures are worth another try, and how long to wait before it."""

import random
import time

import numpy as np

from matchserve.errors import InputError
from matchserve.transport.failures import Cause, FailedCall

# This is about a year. A far longer deadline overflows in gRPC and passes at once.
LONGEST_SECONDS = 3e7
RECONNECT_SECONDS = 30.0
FIRST_PAUSE, LONGEST_PAUSE = 0.01, 1.0
# A request that brings a server down must not be handed to every other one.
MOST_LOSSES = 3


class Deadline:
    """One time limit, shared by every request that a call makes."""

    def __init__(self, seconds: float) -> None:
        if not (isinstance(seconds, int | float | np.number) and seconds > 0):
            raise InputError(f"timeout is {seconds!r}; give a positive number of seconds")
        self.seconds = float(seconds)
        self._end = time.monotonic() + min(self.seconds, LONGEST_SECONDS)

    @property
    def remaining(self) -> float:
        return max(self._end - time.monotonic(), 1e-6)


class Retries:
    """The retries of one request. None changes what a later one gets, so one that may have run is safe to repeat."""

    def __init__(self, deadline: Deadline, reconnect_seconds: float) -> None:
        self._deadline, self._reconnect_seconds = deadline, reconnect_seconds
        self._away_since: float | None = None
        self._pause, self._losses = FIRST_PAUSE, 0

    def pause_after(self, failure: FailedCall, *, server_answered: bool, model_answered: bool) -> float | None:
        """Seconds until the next try, or None to give up. What has never answered is taken for a wrong address."""
        if failure.status in ("INVALID_ARGUMENT", "DEADLINE_EXCEEDED"):
            again = False
        elif failure.cause is Cause.BUSY:
            self._away_since, again = None, True
        elif failure.cause is Cause.LOST:
            self._away_since, self._losses = None, self._losses + 1
            again = self._losses < MOST_LOSSES and self._may_wait()
        elif failure.cause is Cause.STOPPING:
            again = self._may_wait()
        elif failure.cause is Cause.UNLOADED:
            again = model_answered and self._may_wait()
        else:
            again = server_answered and failure.status == "UNAVAILABLE" and not failure.cause and self._may_wait()
        # Callers who were refused together must not come back together.
        pause = random.uniform(0.5, 1) * self._pause
        self._pause = min(2 * self._pause, LONGEST_PAUSE)
        return pause if again and pause + FIRST_PAUSE < self._deadline.remaining else None

    def _may_wait(self) -> bool:
        self._away_since = self._away_since or time.monotonic()
        return time.monotonic() - self._away_since < self._reconnect_seconds
