"""The one build flow. Presets, users' exports and `convert` each fill in a `Build`, and `Build.run` does the rest."""

import contextlib
import importlib.metadata
from abc import ABC, abstractmethod
from dataclasses import replace
from pathlib import Path
from typing import Generic, TypeVar, cast

import onnx

import matchserve_builder
import matchserve_plugins
import matchserve_runtime
from matchserve_builder.plans.engine_choice import choose_engine
from matchserve_builder.request import DTYPES, Request
from matchserve_builder.triton import layout
from matchserve_builder.triton.installer import Installer
from matchserve_runtime.errors import BadInput
from matchserve_runtime.files import cache_folder, digest, write_atomically
from matchserve_runtime.store.conversion import Conversion
from matchserve_runtime.store.manifest import Manifest
from matchserve_runtime.store.stored import Description, default_version

Result = TypeVar("Result", Manifest, Conversion)

VERSION = importlib.metadata.version("matchserve")
# Graphs can change without a new version number. The files are read at import, since this is the code that runs.
_PACKAGES = [Path(package.__path__[0]) for package in (matchserve_builder, matchserve_plugins, matchserve_runtime)]
CODE_DIGEST = digest(b"".join(file.read_bytes() for folder in _PACKAGES for file in sorted(folder.rglob("*.py"))))


class Build(ABC, Generic[Result]):
    """One request for one model in one repository."""

    # Whatever the result depends on beside the request and the engine, such as the digests of the weights.
    inputs: object

    def __init__(self, repository: Path, request: Request, default_name: str) -> None:
        if request.precision not in (None, *DTYPES):
            raise BadInput(f"--precision is {request.precision!r}; choose from {', '.join(DTYPES)}")
        self.request, self.report = request, request.report
        self.name = default_name if request.name is None else request.name
        self.installer = Installer(repository, self.name, self.has_same_source, request.overwrite, request.version)
        self.engine = choose_engine(request.engine, request.backend)

    @abstractmethod
    def has_same_source(self, stored: Description, folder: Path) -> bool:
        """Whether the model that is stored in `folder` was made from what this one is, and so may be replaced."""

    @abstractmethod
    def fingerprint(self) -> str:
        """The fingerprint that the result will have. Finding it may take as long as making the graphs."""

    @abstractmethod
    def make(self) -> tuple[Result, layout.Files]:
        """Build and check the model. Returns its description, and the files of its Triton models."""

    def run(self) -> Result:
        """Build the model unless it is up to date. The repository changes only once all else has succeeded."""
        repository = self.installer.repository
        self.report(f"Engine: {self.engine.name}, {self.engine.reason}")
        installed = None if self.request.force or self.request.overwrite else self.installer.installed()
        if installed and (self._receipt(installed).exists() or installed.fingerprint == self.fingerprint()):
            result, outcome = cast("Result", installed), f"{self.installer.stored_name} in {repository} is up to date"
        else:
            self.installer.require_allowed()
            result, files = self.make()
            if not self.engine.runs_here:
                self.report("Unchecked: there is no GPU to run the plans on. The server checks them when it loads them")
            self.installer.install(files, self.report)
            outcome = f"Installed {layout.public_names(result)} in {repository} ({result.computed_by})"
        with contextlib.suppress(OSError):
            write_atomically(self._receipt(result), b"")
        self.report(outcome)
        if default := self.request.version and default_version(repository, self.name):
            self.report(f"Callers of {self.name} who name no version get version {default}")
        return result

    def _receipt(self, result: Description) -> Path:
        """An empty file which says that this code gave this fingerprint for this request, so no graph need be made."""
        request = replace(self.request, force=False, overwrite=False, report=print)
        facts = CODE_DIGEST, VERSION, onnx.__version__, self.name, request, self.engine, self.inputs, result.fingerprint
        return cache_folder("builds") / digest(repr(facts).encode())
