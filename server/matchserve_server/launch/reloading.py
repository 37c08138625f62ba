"""A server that follows its repository. Triton polls private copies, so its load API, which runs code, stays closed."""

import contextlib
import re
import time
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

from matchserve_runtime.errors import BadInput, Failure
from matchserve_runtime.store.replacement import whole_models
from matchserve_server.launch.copies import Copy, Folders, Stamp, by_build, stamp
from matchserve_server.launch.endpoints import Endpoints
from matchserve_server.launch.polled_models import BACK, NEXT, NotLoaded, PolledModels
from matchserve_server.launch.process import LogListener, Server
from matchserve_server.launch.server import scratch_folder, server_of
from matchserve_server.launch.triton_configs import steps_of

LOOK_SECONDS = 0.5
# With strict readiness, the whole server would call itself unready while any new model loads.
POLLING = ["--model-control-mode=poll", "--repository-poll-secs=1", "--strict-readiness=false"]
# A reload learns from Triton's log how each model fared.
CONFLICTING = re.compile(r"--(model-control-mode|load-model|log-(file|info|error))\b")

Report = Callable[[str], object]


@dataclass
class Reloader:
    server: Server
    polled: PolledModels
    repository: Path
    scratch: Path
    extra_options: Sequence[str]
    report: Report
    # By the build's name: what is served, and the files that were last tried, loaded or not.
    copies: dict[str, Copy]
    tried: dict[str, Stamp | None]

    @property
    def url(self) -> str:
        return self.server.url

    def wait(self) -> None:
        """For as long as the server runs, reload each build whose files have changed and then held still."""
        last = dict(self.tried)
        while self.server.is_running():
            time.sleep(LOOK_SECONDS)
            try:
                with whole_models(self.repository) as found:
                    now = _stamps(found)
            except OSError:
                # Something other than a build is moving files about.
                continue
            for name in sorted(now.keys() | self.tried.keys()):
                if now.get(name) == last.get(name) != self.tried.get(name):
                    self.tried[name] = now.get(name)
                    self.report(self._reload(name))
            last = now

    def _reload(self, name: str) -> str:
        before = old.folders if (old := self.copies.get(name)) else {}
        refused = f"Could not load {name}" + (", and the old one goes on serving" if before else "")
        with contextlib.ExitStack() as unused:
            try:
                with whole_models(self.repository) as found:
                    new = Copy.of(by_build(found).get(name, {}), self.scratch)
                unused.callback(new.discard)
                if new.folders:
                    self.report(f"Loading {name}")
                    self._try_apart(name, new)
            except (Failure, OSError) as error:
                return f"{refused}: {error}"
            names = {*before, *new.folders}
            try:
                self.polled.switch(names, new.folders, NEXT)
            except NotLoaded as error:
                try:
                    self.polled.switch(names, before, BACK)
                except NotLoaded:
                    unused.pop_all()
                    return f"Only a part of {name} is new, so restart the server: {error}"
                return f"{refused}: {error}"
            unused.pop_all()
        self.copies[name] = new
        if old:
            old.discard()
        how = "".join({f" ({built.computed_by})" for built in new.built.values()})
        return f"Now serving {name}{how}" if new.folders else f"No longer serving {name}"

    def _try_apart(self, name: str, new: Copy) -> None:
        """In a Triton of its own, where a crash or a hang harms no request."""
        others = _folders([copy for other, copy in self.copies.items() if other != name])
        models = dict(new.folders)
        while needed := {step for folder in models.values() for step in steps_of(folder)} & (others.keys() - models):
            models |= {step: others[step] for step in needed}
        with server_of(models, new.built, self.repository, None, self.extra_options, None):
            pass


def _stamps(found: Folders) -> dict[str, Stamp | None]:
    return {name: stamp(folders) for name, folders in by_build(found).items()}


def _folders(copies: Sequence[Copy]) -> Folders:
    return {name: folder for copy in copies for name, folder in copy.folders.items()}


@contextlib.contextmanager
def reloading_server(
    repository: Path,
    endpoints: Endpoints | None = None,
    *,
    report: Report,
    extra_options: Sequence[str] = (),
    on_log: LogListener | None = None,
    shared_memory: bool = False,
) -> Iterator[Reloader]:
    """As `running_server`, but `wait` follows the repository."""
    if conflict := next(filter(CONFLICTING.match, extra_options), None):
        raise BadInput(f"--reload cannot work with Triton's {conflict}; leave out one of the two")
    with scratch_folder() as scratch:
        with whole_models(repository) as found:
            tried, copies = _stamps(found), {name: Copy.of(own, scratch) for name, own in by_build(found).items()}
        models = _folders(list(copies.values()))
        built = {name: description for copy in copies.values() for name, description in copy.built.items()}
        options = [*POLLING, *extra_options]
        with server_of(models, built, repository, endpoints, options, on_log, scratch, shared_memory) as server:
            polled = PolledModels(server, scratch, models)
            yield Reloader(server, polled, repository, scratch, extra_options, report, copies, tried)
