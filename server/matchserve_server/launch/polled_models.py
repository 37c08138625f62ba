"""The folder that a reloading Triton polls, and the order of changes to it in which no request fails."""

import os
import queue
import re
import shutil
import tempfile
import time
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path

from google.protobuf import text_format

from matchserve_runtime.errors import Failure
from matchserve_runtime.store.repository import CONFIG, FINGERPRINT_PARAMETER
from matchserve_server.launch.log import LOAD_FAILURE, explanation
from matchserve_server.launch.process import START_SECONDS, Server
from matchserve_server.launch.server import MODELS
from matchserve_server.launch.triton_configs import read_config, steps_of

# Stand-ins for a new build's steps, and for the old one's on the way back. No build may have such a name.
NEXT, BACK = "@next", "@back"
LOADED = re.compile(r"successfully loaded '([^']+)'")


class NotLoaded(Failure):
    """The server runs on."""


@dataclass(frozen=True)
class _Model:
    folder: Path
    # In place of the folder's own.
    config: str | None = None


class PolledModels:
    """The folders that it is given must stay as they are while they are served."""

    def __init__(self, server: Server, scratch: Path, folders: Mapping[str, Path]) -> None:
        self._server, self._scratch = server, scratch
        self._served = {name: _Model(folder) for name, folder in folders.items()}

    def switch(self, names: set[str], folders: Mapping[str, Path], suffix: str) -> None:
        """Of the Triton models `names`, serve those in `folders` and drop the rest.

        Triton swaps each model without a gap, but one by one, so an ensemble would run some old steps and some new.
        So it is first moved to stand-ins for all of its new steps, and moved back once the real ones are new too.
        """
        wanted = {name: _Model(folder) for name, folder in folders.items()}
        ensembles = {name: steps for name, folder in folders.items() if (steps := steps_of(folder))}
        chains = [own for own in ensembles.values() if len(own) > 1]
        steps = {step for own in chains for step in own if step in wanted and step not in ensembles}
        bridged = any(self._served.get(step, wanted[step]) != wanted[step] for step in steps)
        renamed = {step: step + suffix for step in steps if bridged}

        def rewired(name: str) -> _Model:
            if not renamed:
                return wanted[name]
            config = read_config(folders[name])
            config.name = renamed.get(name, name)
            for step in config.ensemble_scheduling.step:
                step.model_name = renamed.get(step.model_name, step.model_name)
            return _Model(folders[name], text_format.MessageToString(config))

        # The fingerprint changes last, so that no old result is ever stored under the new one.
        last = {name for name in folders if FINGERPRINT_PARAMETER in read_config(folders[name]).parameters}
        first = {name: wanted[name] for name in wanted.keys() - last - ensembles.keys() - renamed.keys()}
        self._load(first | {renamed[step]: rewired(step) for step in renamed})
        self._load({name: wanted[name] for name in last} | {name: rewired(name) for name in ensembles})
        self._load({step: wanted[step] for step in renamed})
        self._load({name: wanted[name] for name in ensembles})
        for name in {name + end for name in names for end in ("", NEXT, BACK)} - wanted.keys():
            self._served.pop(name, None)
            self._discard(self._link(name, None))

    def _load(self, models: Mapping[str, _Model]) -> None:
        pending = {name: model for name, model in models.items() if self._served.get(name) != model}
        deadline, failures = time.monotonic() + START_SECONDS, []
        try:
            published = {name: self._publish(model) for name, model in pending.items()}
        except OSError as error:
            raise NotLoaded(f"cannot write under {self._scratch} ({error}); make room there") from error
        with self._server.overhearing() as log:
            before = {name: self._link(name, folder) for name, folder in published.items()}
            while pending and time.monotonic() < deadline:
                try:
                    line = log.get(timeout=1)
                except queue.Empty:
                    if not self._server.is_running():
                        raise Failure("tritonserver was stopped during a reload") from None
                    continue
                if (loaded := LOADED.search(line)) and loaded[1] in pending:
                    self._served[loaded[1]] = pending.pop(loaded[1])
                    self._discard(before[loaded[1]])
                elif (failed := LOAD_FAILURE.search(line)) and failed[1] in pending:
                    del pending[failed[1]]
                    failures.append(explanation([line], {}) or f"Triton cannot load {failed[1]} ({failed[2]})")
                    # At once, or Triton tries again at every poll.
                    self._discard(self._link(failed[1], before[failed[1]]))
        for name in pending:
            failures.append(f"Triton has not loaded {name} after {START_SECONDS} s")
            self._link(name, before[name])
        if failures:
            raise NotLoaded(failures[0])

    def _publish(self, model: _Model) -> Path:
        """New folders around the same files, since Triton reloads only what has a later time."""
        published = Path(tempfile.mkdtemp(prefix="published-", dir=self._scratch))
        shutil.copytree(model.folder, published, copy_function=os.symlink, dirs_exist_ok=True)
        if model.config is not None:
            (published / CONFIG).unlink(missing_ok=True)
            (published / CONFIG).write_text(model.config, encoding="utf-8")
        return published

    def _link(self, name: str, target: Path | None) -> Path | None:
        """Returns where the name led before."""
        link, unfinished = self._scratch / MODELS / name, self._scratch / "link"
        before = link.readlink() if link.is_symlink() else None
        if target is None:
            link.unlink(missing_ok=True)
        else:
            unfinished.symlink_to(target)
            unfinished.replace(link)
        return before

    def _discard(self, folder: Path | None) -> None:
        if folder and folder.parent == self._scratch:
            shutil.rmtree(folder, ignore_errors=True)
