"""A server that follows its repository. Triton polls private copies, so its load API, which runs code, stays closed."""

import contextlib
import re
import secrets
import shutil
import tempfile
import time
from collections.abc import Callable, Collection, Iterator
from dataclasses import dataclass, replace
from pathlib import Path

from google.protobuf import text_format

from matchserve_runtime.errors import BadInput, Failure
from matchserve_runtime.files import digest
from matchserve_runtime.store.replacement import whole_models
from matchserve_runtime.store.repository import CONFIG, FINGERPRINT_PARAMETER, RECORD, VERSION_MARK, build_name
from matchserve_runtime.store.stored import descriptions
from matchserve_server.launch.model_folder import ModelFolder
from matchserve_server.launch.process import Server
from matchserve_server.launch.server import Launch, scratch_folder, server_of
from matchserve_server.launch.triton_configs import read_config, steps_of, with_steps

LOOK_SECONDS = 0.5
# With strict readiness, the whole server would call itself unready while any new model loads.
POLLING = ["--model-control-mode=poll", "--repository-poll-secs=1", "--strict-readiness=false"]
CONFLICTING = re.compile(r"--(model-control-mode|load-model|model-config-name)\b")
# Each config carries a mark of its files in this parameter, so asking for the config shows what is answering.
MARK = "matchserve_reload"
# The stand-ins for a new build's steps add this to their names. No build may have such a name.
NEXT = "~next"
# Triton keeps the old model if the new one fails, and no status call says so. A load gets this long, and three times
# as long as its trial took.
PATIENCE_SECONDS = 10
BYTECODE = "__pycache__"

# By the Triton model's name.
Folders = dict[str, Path]


@dataclass
class Reloader:
    server: Server
    launch: Launch
    scratch: Path
    report: Callable[[str], object]
    served: Folders
    # By the build's name, the files that were last tried, whether they loaded or not.
    tried: dict[str, object]
    # By the name in Triton, the config that it was last given.
    given: dict[str, bytes]

    def wait(self) -> None:
        """For as long as the server runs, reload each build whose files have changed and then held still."""
        last = dict(self.tried)
        while self.server.is_running():
            time.sleep(LOOK_SECONDS)
            # An error here means that something other than a build is moving files about.
            with contextlib.suppress(OSError):
                with whole_models(self.launch.repository) as found:
                    now = _stamps(found)
                changed = [name for name in now | self.tried if now.get(name) != self.tried.get(name)]
                # A version comes before the names that lead to it, and goes after them.
                for name in sorted(changed, key=lambda name: (name not in now, VERSION_MARK not in name)) * (
                    now == last
                ):
                    self.tried[name] = now.get(name)
                    self.report(self._reload(name))
                last = now

    def _reload(self, name: str) -> str:
        others = {model: folder for model, folder in self.served.items() if build_name(model) != name}
        refused = f"Could not load {name}" + ", and the old one goes on serving" * (others != self.served)
        new, seconds = Folders(), float(PATIENCE_SECONDS)
        try:
            with whole_models(self.launch.repository) as found:
                new = _copies({model: found[model] for model in found if build_name(model) == name}, self.scratch)
            if new:
                self.report(f"Loading {name}")
                if not _is_change_of_default(new, others):
                    seconds += 3 * self._trial_seconds(with_steps(new, others | new))
            # Triton swaps models one by one, so an ensemble would run some old steps and some new. It therefore moves
            # to stand-ins for all of its new steps, and back once the real ones are new too.
            chained = {step for folder in new.values() if len(steps := steps_of(folder)) > 1 for step in steps}
            self._serve(others | new, seconds, chained & new.keys() & self.served.keys())
            self._serve(others | new, seconds)
        except (Failure, OSError) as error:
            try:
                self._serve(self.served, seconds)
            except Failure:
                return f"Only a part of {name} is new, so restart the server: {error}"
            _discard(new.values())
            return f"{refused}: {error}"
        _discard([folder for model, folder in self.served.items() if model not in others])
        self.served = others | new
        how = "".join({f" ({built.computed_by})" for built in descriptions(new).values()})
        return f"Now serving {name}{how}" if new else f"No longer serving {name}"

    def _trial_seconds(self, models: Folders) -> float:
        """Load the models in a Triton of their own, where a crash or a hang harms no request."""
        started = time.monotonic()
        with server_of(models, replace(self.launch, endpoints=None, on_log=None)):
            return time.monotonic() - started

    def _serve(self, models: Folders, seconds: float, stand_ins: Collection[str] = ()) -> None:
        wanted, shown = _marked(models, self.launch, stand_ins), ModelFolder(self.scratch)
        # Ensembles follow their steps, and the fingerprint changes last, so no old result is stored under the new one.
        configs = {name: read_config(folder) for name, (folder, _) in wanted.items()}
        last = {
            name for name, c in configs.items() if c.platform == "ensemble" or FINGERPRINT_PARAMETER in c.parameters
        }
        for names in wanted.keys() - last, last:
            pending = [name for name in sorted(names) if self.given.get(name) != wanted[name][1]]
            for name in pending:
                self.given[name] = wanted[name][1]
                shown.put(name, *wanted[name])
            deadline = time.monotonic() + seconds
            for name in pending:
                while not (mark := self.server.status.parameter(name, MARK)) or mark.encode() not in self.given[name]:
                    if time.monotonic() > deadline or not self.server.is_running():
                        raise Failure(f"Triton has not loaded {name} after {seconds:.0f} s; its log says why")
                    time.sleep(0.1)
        for name in self.given.keys() - wanted.keys() - set(stand_ins):
            del self.given[name]
            shown.remove(name)


def _marked(models: Folders, launch: Launch, stand_ins: Collection[str] = ()) -> dict[str, tuple[Path, bytes]]:
    """The files and the config of each model, by its name in Triton."""
    changed, marked = launch.tuning.configs(models), {}
    for name, folder in models.items():
        if name in stand_ins or steps_of(folder) & set(stand_ins):
            config = changed.setdefault(name, read_config(folder))
            config.name = name + NEXT * (name in stand_ins)
            for step in config.ensemble_scheduling.step:
                step.model_name += NEXT * (step.model_name in stand_ins)
        text = (folder / CONFIG).read_bytes() if (folder / CONFIG).exists() else b""
        text = text_format.MessageToString(changed[name]).encode() if name in changed else text
        mark = f'\nparameters {{ key: "{MARK}" value {{ string_value: "{digest(bytes(folder) + text)}" }} }}\n'
        marked[name + NEXT * (name in stand_ins)] = folder, text + mark.encode()
    return marked


def _is_change_of_default(new: Folders, served: Folders) -> bool:
    """Whether these are unedited ensembles over a version that is being served, which need no trial."""
    built = descriptions(with_steps(new, served | new))
    return len({one.fingerprint for one in built.values()}) == 1 and all(
        set() < steps_of(folder) <= served.keys() & built.keys()
        and (folder / RECORD).is_file()
        and digest((folder / CONFIG).read_bytes()) in (folder / RECORD).read_text("utf-8")
        for folder in new.values()
    )


def _stamps(found: Folders) -> dict[str, object]:
    """For each build, something that changes when any of its files does."""
    stamps: dict[str, set[object]] = {}
    for name, folder in found.items():
        files = {path: path.stat() for path in folder.rglob("*") if BYTECODE not in path.parts and path.is_file()}
        stamps.setdefault(build_name(name), set()).update(
            (path, file.st_ino, file.st_size, file.st_mtime_ns) for path, file in files.items()
        )
    return dict(stamps)


def _copies(models: Folders, scratch: Path) -> Folders:
    """Not hard links: deleting the original would change their time, and Triton would reload them."""
    copies = {name: Path(tempfile.mkdtemp(prefix="copy-", dir=scratch)) for name in models}
    try:
        for name, copy in copies.items():
            ignored = shutil.ignore_patterns(BYTECODE)
            shutil.copytree(models[name], copy, ignore=ignored, copy_function=shutil.copy, dirs_exist_ok=True)
            for script in list(copy.rglob("*.py")):
                # A file of this name keeps Python from writing bytecode, which Triton would take for a change.
                script.with_name(BYTECODE).touch()
    except OSError as error:
        _discard(copies.values())
        raise Failure(f"cannot copy to {scratch.parent} ({error!s:.200}); make room there, or set TMPDIR") from error
    return copies


def _discard(copies: Collection[Path]) -> None:
    for copy in copies:
        shutil.rmtree(copy, ignore_errors=True)


@contextlib.contextmanager
def reloading_server(launch: Launch, report: Callable[[str], object]) -> Iterator[Server]:
    """As `serving`, but the server's `wait` follows the repository."""
    if conflict := next(filter(CONFLICTING.match, launch.options), None):
        raise BadInput(f"--reload cannot work with Triton's {conflict}; leave out one of the two")
    with scratch_folder() as scratch:
        with whole_models(launch.repository) as found:
            tried, models = _stamps(found), _copies(found, scratch)
        first = _marked(models, launch)
        for name, (folder, config) in first.items():
            ModelFolder(scratch).put(name, folder, config)
        polling = replace(launch, options=[*POLLING, *launch.options], status_key=secrets.token_hex(16))
        with server_of(models, polling, scratch) as server:
            if models and not server.status.parameter(next(iter(models)), MARK):
                raise BadInput("--reload asks Triton for configs over HTTP; leave out the options that close that")
            given = {name: config for name, (_, config) in first.items()}
            server.follow = Reloader(server, launch, scratch, report, models, tried, given).wait
            yield server
