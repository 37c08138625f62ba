"""How long a call may take, which failures are worth another try, and how long to wait before it."""

import random
import re
import time

import numpy as np

from matchserve.errors import InputError

# About a year. A far longer deadline overflows in gRPC and passes at once.
LONGEST_SECONDS = 3e7
RECONNECT_SECONDS = 30.0
FIRST_PAUSE, LONGEST_PAUSE = 0.01, 1.0
# A request that brings a server down must not be handed to every other one.
MOST_LOSSES = 3

BUSY = re.compile("Exceeds maximum queue size")
# Triton gives its own check of a header the status UNAVAILABLE.
RESTRICTED = re.compile("This protocol is restricted")
UNKNOWN_MODEL = "Request for unknown model"
UNLOADED = re.compile("has no available versions|is not at ready state")
LOST = re.compile(
    r"(?!failed to connect).*(Socket closed|Connection reset|Broken pipe|Stream removed|RST_STREAM|recvmsg|sendmsg"
    r"|ping timeout|Stub process .* not healthy)"
)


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
    """Those of one request. No request changes what a later one gets, so one that may have run is safe to repeat."""

    def __init__(self, deadline: Deadline, reconnect_seconds: float) -> None:
        self._deadline, self._reconnect_seconds = deadline, reconnect_seconds
        self._away_since: float | None = None
        self._pause, self._losses = FIRST_PAUSE, 0

    def pause_after(self, status: str, message: str, *, server_answered: bool, model_answered: bool) -> float | None:
        """Seconds until the next try, or None to give up. What has never answered is taken for a wrong address."""
        if status in ("INVALID_ARGUMENT", "DEADLINE_EXCEEDED"):
            again = False
        elif BUSY.search(message):
            self._away_since, again = None, True
        elif status == "CANCELLED" or LOST.match(message):
            self._away_since, self._losses = None, self._losses + 1
            again = self._losses < MOST_LOSSES and self._may_wait()
        elif message.startswith(UNKNOWN_MODEL):
            again = model_answered and bool(UNLOADED.search(message)) and self._may_wait()
        else:
            again = server_answered and status == "UNAVAILABLE" and not RESTRICTED.match(message) and self._may_wait()
        # Callers who were refused together must not come back together.
        pause = random.uniform(0.5, 1) * self._pause
        self._pause = min(2 * self._pause, LONGEST_PAUSE)
        return pause if again and pause + FIRST_PAUSE < self._deadline.remaining else None

    def _may_wait(self) -> bool:
        self._away_since = self._away_since or time.monotonic()
        return time.monotonic() - self._away_since < self._reconnect_seconds
