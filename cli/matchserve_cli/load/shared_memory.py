"""Keeps perf_analyzer's shared memory from harming others, and clears up after it."""

import contextlib
import fcntl
import os
import re
import tempfile
from collections.abc import Iterator
from pathlib import Path

from matchserve.connection import Connection, Deadline
from matchserve.errors import MatchserveError
from matchserve_cli.common import say
from matchserve_runtime.errors import BadInput

FOLDER = Path("/dev/shm")


class SharedMemory(Connection):
    def __init__(self, url: str, timeout: float) -> None:
        super().__init__(url, reconnect_seconds=0)
        self._timeout = timeout

    def obstacle(self) -> str | None:
        """Why perf_analyzer should not use shared memory with this server, if there is a reason."""
        return self._in_use() or self._out_of_reach()

    @contextlib.contextmanager
    def reserved(self, model: str) -> Iterator[None]:
        """Around a run. perf_analyzer names its regions after the tensors, so two on one machine would share them."""
        with _taking_turns():
            if reason := self._in_use():
                raise BadInput(f"{reason}; use --shared-memory off")
            regions = self._regions_for(model)
            try:
                yield
            finally:
                # They outlast a perf_analyzer that is killed. The server lets go of them at the start of the next.
                for path in FOLDER.iterdir():
                    if regions.fullmatch(path.name):
                        with contextlib.suppress(OSError):
                            path.unlink()

    def _regions_for(self, model: str) -> re.Pattern[str]:
        """An input has a region for each request in the input file."""
        metadata = self.ask("ModelMetadata", Deadline(self._timeout), name=model)
        inputs = [rf"{re.escape(tensor.name)}_0_\d+" for tensor in metadata.inputs]
        return re.compile("|".join([*inputs, *(re.escape(tensor.name) for tensor in metadata.outputs)]))

    def _in_use(self) -> str | None:
        deadline = Deadline(self._timeout)
        names = set(self.ask("SystemSharedMemoryStatus", deadline).regions)
        # A server built without CUDA may refuse the question.
        with contextlib.suppress(MatchserveError):
            names.update(self.ask("CudaSharedMemoryStatus", deadline).regions)
        if names:
            # Those of an earlier perf_analyzer belong to nobody.
            for model in self.models_with_role("match", deadline) + self.models_with_role("features", deadline):
                regions = self._regions_for(model)
                names = {name for name in names if not regions.fullmatch(name)}
        if not names:
            return None
        return f"perf_analyzer would unregister another client's shared memory ({min(names)}) at {self.url}"

    def _out_of_reach(self) -> str | None:
        """The address does not tell: a server in a container answers on loopback and has its own /dev/shm."""
        try:
            with tempfile.NamedTemporaryFile(prefix="matchserve-probe-", dir=FOLDER) as file:
                file.truncate(1)
                name, deadline = Path(file.name).name, Deadline(self._timeout)
                self.ask("SystemSharedMemoryRegister", deadline, name=name, key=f"/{name}", byte_size=1)
                self.ask("SystemSharedMemoryUnregister", deadline, name=name)
        except (MatchserveError, OSError) as error:
            return f"the server at {self.url} cannot use this machine's shared memory ({error})"
        return None


@contextlib.contextmanager
def _taking_turns() -> Iterator[None]:
    # The lock is on the folder itself, which every user can open and which leaves no file behind.
    folder = os.open(FOLDER, os.O_RDONLY)
    try:
        try:
            fcntl.flock(folder, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            say("Waiting for another `matchserve bench` to finish with shared memory")
            fcntl.flock(folder, fcntl.LOCK_EX)
        yield
    finally:
        os.close(folder)
