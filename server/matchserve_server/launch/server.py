"""Starts a tritonserver on a repository, and sees that nothing of it is left afterwards."""

import contextlib
import dataclasses
import os
import shutil
import subprocess
import sys
import tempfile
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path

from matchserve_runtime.errors import BadInput
from matchserve_runtime.store.manifest import Manifest, StoredModel
from matchserve_runtime.store.replacement import whole_models
from matchserve_runtime.store.repository import Role, require_folder, roles_of, version_folder
from matchserve_server.launch import supervisor
from matchserve_server.launch.endpoints import LOOPBACK, Endpoints, free_port
from matchserve_server.launch.process import LogListener, Server
from matchserve_server.launch.servable import servable
from matchserve_server.launch.triton_configs import steps_of
from matchserve_server.launch.triton_options import triton_options, with_absolute_paths
from matchserve_server.launch.tritonserver import find_tritonserver, is_plain

MODELS = "models"


@contextlib.contextmanager
def scratch_folder() -> Iterator[Path]:
    """A folder for one server, at a path that Triton can use. The supervisor removes it if this process is killed."""
    path = tempfile.mkdtemp(prefix="matchserve-", dir=None if is_plain(Path(tempfile.gettempdir())) else "/tmp")
    try:
        Path(path, MODELS).mkdir()
        yield Path(path)
    finally:
        shutil.rmtree(path, ignore_errors=True)


@contextlib.contextmanager
def running_server(
    repository: Path,
    endpoints: Endpoints | None = None,
    *,
    only: Sequence[str] | None = None,
    extra_options: Sequence[str] = (),
    on_log: LogListener | None = None,
    shared_memory: bool = False,
) -> Iterator[Server]:
    """Serve a repository, or `only` those of its Triton models with their steps, and enter once they are ready.

    Without `endpoints` the server is private: gRPC alone, on a free loopback port, and stopped without delay.
    `shared_memory` lets every caller register files of /dev/shm, as perf_analyzer does.
    """
    require_folder(repository)
    with contextlib.ExitStack() as running:
        # Builds wait meanwhile, or Triton could load some of a model's folders before one and some after.
        with whole_models(repository) as models:
            if only:
                wanted = set(only).union(*(steps_of(models[name]) for name in only if name in models))
                models = {name: folder for name, folder in models.items() if name in wanted}
            server = running.enter_context(
                server_of(models, servable(models), repository, endpoints, extra_options, on_log, None, shared_memory)
            )
        yield server


def private_server(
    repository: Path, model: str, roles: Sequence[Role], *, shared_memory: bool = False
) -> contextlib.AbstractContextManager[Server]:
    """A `running_server` that loads only those `roles` of one `model`."""
    manifest = Manifest.read(version_folder(repository, model))
    for role in roles_of(manifest):
        if role in (*roles, Role.DIRECT) and not (folder := version_folder(repository, model, role)).is_dir():
            raise BadInput(f"{folder.parent} is missing; rebuild the model with `{manifest.rebuild_command}`")
    return running_server(repository, only=[role.model_name(model) for role in roles], shared_memory=shared_memory)


@contextlib.contextmanager
def server_of(
    models: Mapping[str, Path],
    built: Mapping[str, StoredModel],
    repository: Path,
    endpoints: Endpoints | None,
    extra_options: Sequence[str],
    on_log: LogListener | None,
    scratch: Path | None = None,
    shared_memory: bool = False,
) -> Iterator[Server]:
    """Triton gets links to `models`, in the scratch folder. Its messages name `repository` as their place."""
    private = endpoints is None
    endpoints = endpoints or Endpoints(LOOPBACK, free_port(), None, None)
    tritonserver = find_tritonserver()
    endpoints.require_usable()
    with contextlib.nullcontext(scratch) if scratch else scratch_folder() as scratch:
        if tritonserver.backends:
            (scratch / "backends").symlink_to(tritonserver.backends)
            tritonserver = dataclasses.replace(tritonserver, backends=scratch / "backends")
        for name, folder in models.items():
            (scratch / MODELS / name).symlink_to(folder.absolute())
        given = with_absolute_paths(extra_options)
        ours = triton_options(endpoints, given, shared_memory=shared_memory)
        # Whatever the extra options say, a private server stays private.
        options = [*given, *ours] if private else [*ours, *given]
        options.append(f"--backend-config=python,shm-region-prefix-name={scratch.name}-")
        # Completing configs starts every Python model twice. Ours need none of it, but a user's own might.
        options += ["--disable-auto-complete-config"] * (built.keys() == models.keys())
        process = subprocess.Popen(
            [sys.executable, "-I", supervisor.__file__, str(scratch), *tritonserver.command(scratch / MODELS, options)],
            cwd=scratch,
            env=os.environ | tritonserver.environment,
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            start_new_session=True,
        )
        server, drain = Server(process, endpoints.url, {str(scratch / MODELS): str(repository)}, on_log), False
        try:
            server.wait_until_ready(endpoints, built)
            drain = not private
            yield server
        finally:
            server.stop(drain=drain)
