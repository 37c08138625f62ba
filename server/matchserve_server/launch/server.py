"""Starts a tritonserver on a repository, and sees that nothing of it is left afterwards."""

import contextlib
import dataclasses
import os
import shutil
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator, Mapping, Sequence
from functools import partial
from pathlib import Path

from matchserve_runtime.errors import BadInput
from matchserve_runtime.store.manifest import Manifest
from matchserve_runtime.store.replacement import whole_models
from matchserve_runtime.store.repository import Role, require_folder, roles_of, version_folder
from matchserve_runtime.store.stored import stored_name
from matchserve_server.launch import supervisor
from matchserve_server.launch.draining import SCRATCH_VARIABLE
from matchserve_server.launch.endpoints import LOOPBACK, Endpoints, free_port
from matchserve_server.launch.model_folder import MODELS, ModelFolder
from matchserve_server.launch.process import LogListener, Server
from matchserve_server.launch.servable import servable
from matchserve_server.launch.status import Status
from matchserve_server.launch.triton_configs import with_steps
from matchserve_server.launch.triton_options import STATUS_HEADER, triton_options, values_of, with_absolute_paths
from matchserve_server.launch.tritonserver import find_tritonserver, is_plain
from matchserve_server.launch.tuning import Tuning

EXIT_TIMEOUT = "--exit-timeout-secs"


@dataclasses.dataclass(frozen=True)
class Launch:
    """How to serve a repository.

    Attributes:
        endpoints: Without them the server is private: gRPC alone, on a free loopback port, and stopped without delay.
        options: These are passed on to Triton.
        shared_memory: Lets every caller register files of /dev/shm, as perf_analyzer does.
        status_key: Lets the launcher read configs over HTTP where callers may not.
    """

    repository: Path
    endpoints: Endpoints | None = None
    options: Sequence[str] = ()
    on_log: LogListener | None = None
    shared_memory: bool = False
    tuning: Tuning = dataclasses.field(default_factory=Tuning)
    status_key: str = ""

    @property
    def is_explicit(self) -> bool:
        """Whether the user has turned on Triton's load API."""
        return [mode.lower() for mode in values_of("--model-control-mode", self.options)][-1:] == ["explicit"]

    @property
    def drain_seconds(self) -> int:
        given = [text for text in values_of(EXIT_TIMEOUT, self.options) if text.isdecimal()]
        return int(given[-1]) if given else supervisor.DRAIN_SECONDS

    def loaded_first(self, models: Mapping[str, Path]) -> Mapping[str, Path]:
        named = values_of("--load-model", self.options)
        return with_steps(named, models) if self.is_explicit and "*" not in named else models


@contextlib.contextmanager
def scratch_folder() -> Iterator[Path]:
    """A folder for one server, at a path that Triton can use. The supervisor removes it if this process is killed."""
    path = tempfile.mkdtemp(prefix="matchserve-", dir=None if is_plain(Path(tempfile.gettempdir())) else "/tmp")
    try:
        yield Path(path)
    finally:
        shutil.rmtree(path, ignore_errors=True)


def running_server(
    repository: Path,
    endpoints: Endpoints | None = None,
    *,
    only: Sequence[str] | None = None,
    extra_options: Sequence[str] = (),
    on_log: LogListener | None = None,
    shared_memory: bool = False,
) -> contextlib.AbstractContextManager[Server]:
    """`serving`, with the repository's own tuning. The other arguments are those of `Launch`."""
    require_folder(repository)
    return serving(Launch(repository, endpoints, extra_options, on_log, shared_memory, Tuning.read(repository)), only)


@contextlib.contextmanager
def serving(launch: Launch, only: Sequence[str] | None = None) -> Iterator[Server]:
    """Serve a repository, or `only` those of its Triton models with their steps, and enter once they are ready."""
    with contextlib.ExitStack() as running:
        scratch = running.enter_context(scratch_folder())
        # Builds wait meanwhile, or Triton could load some of a model's folders before one and some after.
        with whole_models(launch.repository) as found:
            models = with_steps(only, found) if only else found
            # Triton then sees a build the moment that it ends. With *, it would take any stray folder for a model.
            is_direct = launch.is_explicit and not launch.tuning.tables and launch.loaded_first(models) is not models
            if is_direct:
                (scratch / MODELS).symlink_to(launch.repository.absolute())
            else:
                ModelFolder(scratch).show(models, launch.tuning)
            server = running.enter_context(server_of(models, launch, scratch))
        if launch.is_explicit and not is_direct:
            server.follow = partial(_show_later_builds, server, launch, ModelFolder(scratch))
        yield server


def _show_later_builds(server: Server, launch: Launch, shown: ModelFolder) -> None:
    """A build changes the time of the repository's folder."""
    seen = None
    while server.is_running():
        with contextlib.suppress(OSError):
            if (changed := launch.repository.stat().st_mtime_ns) != seen:
                with whole_models(launch.repository) as models:
                    shown.show(models, launch.tuning)
                seen = changed
        time.sleep(0.05)


def private_server(
    repository: Path, model: str, roles: Sequence[Role], *, shared_memory: bool = False
) -> contextlib.AbstractContextManager[Server]:
    """A `running_server` that loads only those `roles` of one `model`."""
    manifest = Manifest.read(version_folder(repository, stored := stored_name(repository, model)))
    for role in roles_of(manifest):
        if role in (*roles, Role.DIRECT) and not (folder := version_folder(repository, stored, role)).is_dir():
            raise BadInput(f"{folder.parent} is missing; rebuild the model with `{manifest.rebuild_command}`")
    only = [role.model_name(name) for role in roles for name in (model, stored)]
    return running_server(repository, only=only, shared_memory=shared_memory)


@contextlib.contextmanager
def server_of(models: Mapping[str, Path], launch: Launch, scratch: Path | None = None) -> Iterator[Server]:
    """A `scratch` folder shows the `models` already. Triton's messages name the repository as their place."""
    private, built = launch.endpoints is None, servable(launch.loaded_first(models))
    endpoints = launch.endpoints or Endpoints(LOOPBACK, free_port(), None, None)
    tritonserver = find_tritonserver()
    endpoints.require_usable()
    with contextlib.ExitStack() as made:
        if scratch is None:
            ModelFolder(scratch := made.enter_context(scratch_folder())).show(models, launch.tuning)
        if tritonserver.backends:
            (scratch / "backends").symlink_to(tritonserver.backends)
            tritonserver = dataclasses.replace(tritonserver, backends=scratch / "backends")
        given = with_absolute_paths(launch.options)
        ours = triton_options(endpoints, given, shared_memory=launch.shared_memory, status_key=launch.status_key)
        ours.append(f"{EXIT_TIMEOUT}={launch.drain_seconds}")
        # Whatever the extra options say, a private server stays private.
        options = [*given, *ours] if private else [*ours, *given]
        options.append(f"--backend-config=python,shm-region-prefix-name={scratch.name}-")
        # Completing configs starts every Python model twice. Ours need none of it, but a user's own might.
        options += ["--disable-auto-complete-config"] * (built.keys() == models.keys() and not launch.is_explicit)
        process = subprocess.Popen(
            [sys.executable, "-I", supervisor.__file__, str(scratch), *tritonserver.command(scratch / MODELS, options)],
            cwd=scratch,
            env=os.environ | tritonserver.environment | {SCRATCH_VARIABLE: str(scratch)},
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            start_new_session=True,
        )
        status = Status(*endpoints.http_address, {STATUS_HEADER: launch.status_key} if launch.status_key else {})
        server = Server(process, endpoints.url, status, {str(scratch / MODELS): str(launch.repository)}, launch.on_log)
        made.callback(server.stop)
        server.wait_until_ready(endpoints, built)
        if not private:
            made.callback(server.drain, scratch, launch.drain_seconds)
        yield server
