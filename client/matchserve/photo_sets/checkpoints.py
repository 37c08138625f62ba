"""Commits a run's results every so often."""

import time

from matchserve.photo_sets.store import Store

# The most work that kill -9 loses. A commit for each pair would take as long as a GPU takes to match it.
SECONDS_BETWEEN = 0.5


class Checkpoints:
    """Around work that adds to the store. What was added is kept however the work ends."""

    def __init__(self, store: Store) -> None:
        self._store, self._due = store, 0.0

    def __enter__(self) -> None:
        self._store.begin()
        self._due = time.monotonic() + SECONDS_BETWEEN

    def __exit__(self, *_: object) -> None:
        try:
            self._store.commit()
        finally:
            self._store.roll_back()

    def save_if_due(self) -> None:
        if time.monotonic() >= self._due:
            self._store.commit()
            self.__enter__()
