"""Keeps perf_analyzer's shared memory from harming others, and clears up after it."""

import contextlib
import fcntl
import logging
import os
import re
import tempfile
from collections.abc import Iterator, Sequence
from pathlib import Path

from matchserve import Tls
from matchserve.errors import CallerRefused, MatchserveError
from matchserve.transport.connection import Connection
from matchserve.transport.retries import Deadline
from matchserve_runtime.errors import BadInput

FOLDER = Path("/dev/shm")


class SharedMemory(Connection):
    def __init__(self, url: str, timeout: float, tls: bool | Tls = False) -> None:
        super().__init__(url, tls=tls, reconnect_seconds=0)
        self._timeout = timeout

    def obstacle(self, models: Sequence[str]) -> str | None:
        """Why perf_analyzer should not use shared memory for these Triton models, and the remedy."""
        if reason := self._out_of_reach():
            return reason
        # Another benchmark's files and regions are gone when its turn ends.
        with _taking_turns():
            return self._in_use(models)

    @contextlib.contextmanager
    def reserved(self, model: str) -> Iterator[None]:
        """Around a run. perf_analyzer names its regions after the tensors, so two on one machine would share them."""
        with _taking_turns():
            if reason := self._out_of_reach() or self._in_use([model]):
                raise BadInput(f"{reason}, or use --shared-memory off")
            regions = self._regions_for(model)
            try:
                yield
            finally:
                # None was there before. They outlast a perf_analyzer that is killed, and the server lets go of them
                # at the start of the next.
                for path in _files(regions):
                    with contextlib.suppress(OSError):
                        path.unlink()

    def _regions_for(self, model: str) -> re.Pattern[str]:
        """An input has a region for each request in the input file."""
        metadata = self.ask("ModelMetadata", Deadline(self._timeout), name=model)
        inputs = [rf"{re.escape(tensor.name)}_0_\d+" for tensor in metadata.inputs]
        return re.compile("|".join([*inputs, *(re.escape(tensor.name) for tensor in metadata.outputs)]))

    def _in_use(self, models: Sequence[str]) -> str | None:
        for model in models:
            if files := _files(self._regions_for(model)):
                return f"perf_analyzer would overwrite and remove {files[0]}; remove it yourself if nothing needs it"
        deadline = Deadline(self._timeout)
        registered = self.ask("SystemSharedMemoryStatus", deadline).regions
        names = set(registered)
        if names:
            # Those of an earlier perf_analyzer belong to nobody: their files had their names, and are gone.
            gone = {name for name in names if registered[name].key == f"/{name}" and not (FOLDER / name).exists()}
            for model in [
                name for role in ("match", "features", "converted") for name in self.models_with_role(role, deadline)
            ]:
                regions = self._regions_for(model)
                names -= {name for name in gone if regions.fullmatch(name)}
        # A server built without CUDA may refuse the question.
        with contextlib.suppress(MatchserveError):
            names.update(self.ask("CudaSharedMemoryStatus", deadline).regions)
        if not names:
            return None
        return f"perf_analyzer would unregister another client's shared memory ({min(names)}); wait for that client"

    def _out_of_reach(self) -> str | None:
        """The address does not tell: a server in a container answers on loopback and has its own /dev/shm."""
        try:
            with tempfile.NamedTemporaryFile(prefix="matchserve-probe-", dir=FOLDER) as file:
                file.truncate(1)
                name, deadline = Path(file.name).name, Deadline(self._timeout)
                self.ask("SystemSharedMemoryRegister", deadline, name=name, key=f"/{name}", byte_size=1)
                self.ask("SystemSharedMemoryUnregister", deadline, name=name)
        except CallerRefused:
            return f"the server at {self.url} refuses shared memory; run `matchserve serve --shared-memory`"
        except (MatchserveError, OSError) as error:
            return f"the server at {self.url} cannot use this machine's shared memory ({error}); run this beside it"
        return None


def _files(regions: re.Pattern[str]) -> list[Path]:
    return sorted(path for path in FOLDER.iterdir() if regions.fullmatch(path.name))


@contextlib.contextmanager
def _taking_turns() -> Iterator[None]:
    # The lock is on the folder itself, which every user can open and which leaves no file behind.
    folder = os.open(FOLDER, os.O_RDONLY)
    try:
        try:
            fcntl.flock(folder, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            logging.getLogger(__name__).warning("Waiting for another `matchserve bench` to finish with shared memory")
            fcntl.flock(folder, fcntl.LOCK_EX)
        yield
    finally:
        os.close(folder)
