"""Commits a run's results every so often, once the server has shown that it still has the same model."""

import contextlib
import time

from matchserve.client import Client
from matchserve.connection import BuildChanged
from matchserve.errors import MatchserveError
from matchserve.photo_sets.store import Store

# The most work that kill -9 loses. A commit for each pair would take as long as a GPU takes to match it.
SECONDS_BETWEEN = 0.5
# For the last one, when the run is being stopped.
PARTING_TIMEOUT = 1.0


class Checkpoints:
    """Around work that adds to the store. Results of a reloaded model must not be kept as the old one's."""

    def __init__(self, store: Store, client: Client, model: str, fingerprint: str) -> None:
        self._store, self._client, self._model, self._fingerprint = store, client, model, fingerprint
        self._due = 0.0
        self._rebuilt = False

    def __enter__(self) -> None:
        self._store.begin()
        self._due = time.monotonic() + SECONDS_BETWEEN

    def __exit__(self, failure: type[BaseException] | None, *_: object) -> None:
        try:
            with contextlib.suppress(MatchserveError) if failure else contextlib.nullcontext():
                self._save(PARTING_TIMEOUT if failure else None)
        finally:
            self._store.roll_back()

    def save_if_due(self) -> None:
        if time.monotonic() >= self._due:
            self._save(None)
            self.__enter__()

    def _save(self, timeout: float | None) -> None:
        # Once seen it stays so, though the next question might reach a server with the old build.
        try:
            self._rebuilt = self._rebuilt or self._client.identify(self._model, timeout=timeout)[1] != self._fingerprint
        except BuildChanged:
            self._rebuilt = True
        if self._rebuilt:
            raise BuildChanged(self._model)
        self._store.commit()
