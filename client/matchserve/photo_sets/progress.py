"""What a long run tells the user as it goes, on standard error."""

import sys
import time
from collections.abc import Collection, Generator, Iterable
from itertools import islice
from typing import TypeVar

from tqdm import tqdm

Item = TypeVar("Item")

SECONDS_BETWEEN_LOGGED_BARS = 10


def some_of(names: Collection[str], most: int = 5) -> str:
    """The first few names, and how many more there are."""
    return ", ".join(islice(names, most)) + (f" and {len(names) - most:,} more" if len(names) > most else "")


class Progress:
    def __init__(self, *, bars: bool = True) -> None:
        self._bars = bars
        # This says what was wrong with each photo that was left out.
        self.skipped: dict[str, str] = {}
        # This says how long each phase of the run took.
        self.seconds: dict[str, float] = {}
        self._phase_start = time.perf_counter()

    def end_phase(self, name: str) -> None:
        """The phase began where the one before it ended."""
        start, self._phase_start = self._phase_start, time.perf_counter()
        self.seconds[name] = self.seconds.get(name, 0.0) + self._phase_start - start

    def note(self, message: str) -> None:
        tqdm.write(message, file=sys.stderr)

    def skip(self, name: str, reason: str) -> None:
        if name not in self.skipped:
            self.skipped[name] = reason
            self.note(f"Skipped: {name} {reason}")

    def bar(self, items: Iterable[Item], doing: str, total: int | None, unit: str) -> Generator[Item, None, None]:
        interval = 0.1 if sys.stderr.isatty() else SECONDS_BETWEEN_LOGGED_BARS
        # Results come in bursts, so a rate over the last few would jump about.
        yield from tqdm(items, doing, total, unit=unit, mininterval=interval, smoothing=0.05, disable=not self._bars)
