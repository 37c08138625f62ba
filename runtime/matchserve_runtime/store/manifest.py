"""The one description of a built model. Triton's configs are generated from it, and each step reads it at load."""

import json
import shlex
from collections.abc import Mapping
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import TypeVar

import msgspec

from matchserve_runtime.errors import SetupFailure, remedy_command
from matchserve_runtime.files import digest
from matchserve_runtime.settings import Settings

Record = TypeVar("Record")

# Every earlier version is still read, so a field added since version 1 needs a default.
FORMAT_VERSION = 3
# This joins a name and the number that was given to `build --version`. Triton does not decode URLs, so it has only
# characters that clients leave as they are.
VERSION_MARK = "~v"
FILE_NAME = "manifest.json"
# Raise this whenever the same model, images and settings give other results than before.
PIPELINE_VERSION = 2

ONNX_RUNTIME = "onnxruntime"
TENSORRT = "tensorrt"
TENSORRT_RTX = "tensorrt-rtx"

# Triton's backends. The stock one runs a plan with no Python around it.
PYTHON_BACKEND, STOCK_BACKEND = "python", "tensorrt"
# The value of NVIDIA_TF32_OVERRIDE that forbids TF32. Plans whose description names no value were built with it.
TF32_OFF = "0"


@dataclass(frozen=True)
class TensorSpec:
    name: str
    dtype: str
    # Text names a dimension that varies within the network's `ranges`.
    shape: list[int | str]

    def shape_at(self, lengths: Mapping[str, int]) -> tuple[int, ...]:
        return tuple(lengths[length] if isinstance(length, str) else length for length in self.shape)


@dataclass(frozen=True)
class Kernels:
    """The weights of the fused kernels that run most of a network, and the tensors of the plan that runs the rest."""

    file: str
    sha256: str
    inputs: list[TensorSpec]
    outputs: list[TensorSpec]
    ranges: dict[str, list[int]]


@dataclass(frozen=True)
class StoredNetwork:
    """An ONNX graph, a TensorRT plan or the program of a user's own model, stored beside the manifest."""

    file: str
    sha256: str
    inputs: list[TensorSpec]
    outputs: list[TensorSpec]
    # The smallest, usual and largest length of each named dimension.
    ranges: dict[str, list[int]]
    # The files of a program's stages, and their SHA-256.
    parts: dict[str, str] = field(default_factory=dict)
    kernels: Kernels | None = None

    @property
    def planned(self) -> "StoredNetwork | Kernels":
        """What describes the tensors of `file`."""
        return self.kernels or self

    @property
    def files(self) -> dict[str, str]:
        """The SHA-256 of each of the network's files, by name."""
        return {self.file: self.sha256, **self.parts} | (
            {self.kernels.file: self.kernels.sha256} if self.kernels else {}
        )


class StoredModel:
    """What matching models and converted ones have in common."""

    name: str
    engine: str
    engine_version: str | None
    precision: str
    backend: str
    # The value of NVIDIA_TF32_OVERRIDE that the plans were built with, and load with.
    tf32_override: str | None

    @property
    def allows_tf32(self) -> bool:
        """TensorRT for RTX ignores the builder's flag, and obeys only the variable."""
        return self.engine == TENSORRT_RTX and self.tf32_override != TF32_OFF

    @property
    def command(self) -> list[str]:
        """The words after `matchserve` that say what this model is made from."""
        raise NotImplementedError

    @property
    def rebuild_command(self) -> str:
        return self.rebuild_with()

    def rebuild_with(self, *, engine: str | None = None, precision: str | None = None) -> str:
        """The command that makes this model again, with another engine or precision if one is given."""
        engine, precision = engine or self.engine, precision or self.precision
        flags = ["--engine", engine]
        if (engine, precision) != (ONNX_RUNTIME, "fp32"):
            flags += ["--precision", precision]
        if engine == self.engine and self.backend != PYTHON_BACKEND:
            flags += ["--backend", self.backend]
        return remedy_command(shlex.join([*self.command, *flags]))

    @property
    def computed_by(self) -> str:
        return " ".join(part for part in (self.engine, self.engine_version, self._arithmetic) if part)

    @property
    def _arithmetic(self) -> str:
        return self.precision + "+tf32" * self.allows_tf32


@dataclass(frozen=True)
class Manifest(StoredModel):
    name: str
    preset: str
    licence: str
    # None for a matcher alone.
    detector: str | None
    descriptor_width: int
    defaults: Settings
    buckets: list[int]
    # Width, height and largest batch of each shape that images are padded to. Empty where any shape runs.
    canvases: list[list[int]]
    engine: str
    # None where the networks load in any version.
    engine_version: str | None
    precision: str
    # The GPU that ran the check.
    gpu: str | None
    networks: dict[str, StoredNetwork]
    # SHA-256 of the weights' tensors, by network.
    sources: dict[str, str]
    # Agreement with ONNX Runtime in fp32, by case. None marks plans that have not run yet.
    check: dict[str, float] | None
    # Covers everything in the build that its results depend on, and no tuning.
    fingerprint: str
    # The keypoint counts that a matcher exported at a fixed size is checked at.
    fixed_counts: list[int] = field(default_factory=list)
    # What followed `matchserve build`, where that was not a preset.
    arguments: list[str] = field(default_factory=list)
    # The --weights folder. Only `sources` says which weights it held.
    weights: str | None = None
    backend: str = PYTHON_BACKEND
    # Whether --no-kernels was given.
    no_kernels: bool = False
    # A digest of Triton's configs, which can go out of date while the results stay the same.
    configs: str = ""
    tf32_override: str | None = TF32_OFF

    @property
    def command(self) -> list[str]:
        plain, _, version = self.name.partition(VERSION_MARK)
        name = ["--name", plain] * (plain != self.preset) + ["--version", version] * bool(version)
        weights = [] if self.weights is None else ["--weights", self.weights]
        flags = ["--no-kernels"] * self.no_kernels
        return ["build", *(self.arguments or [self.preset]), *weights, *name, *flags]

    @property
    def result_fingerprint(self) -> str:
        """Answers that carry the same one can be combined."""
        return digest(f"{self.fingerprint} {PIPELINE_VERSION}".encode())

    @property
    def descriptor_type(self) -> str:
        """The NumPy type in which the matcher takes descriptors."""
        return next(spec.dtype for spec in self.networks["matcher"].inputs if spec.name == "descriptors")

    @property
    def is_fused(self) -> bool:
        return any(network.kernels for network in self.networks.values())

    @property
    def computed_by(self) -> str:
        if self.is_fused:
            return f"{self.engine} {self.engine_version}+kernels {self._arithmetic}"
        return super().computed_by

    def read_network(self, folder: Path, role: str) -> bytes:
        network = self.networks[role]
        return read_intact(folder / network.file, network.sha256, self.rebuild_command)

    def to_json(self) -> str:
        fields = {"format_version": FORMAT_VERSION, **asdict(self)}
        # The fingerprint is taken of this text, and must stay the same for the same plans.
        if self.tf32_override == TF32_OFF:
            del fields["tf32_override"]
        return json.dumps(fields, indent=1) + "\n"

    @classmethod
    def read(cls, folder: Path) -> "Manifest":
        return read_json(cls, folder / FILE_NAME, FORMAT_VERSION, "build")


def read_json(kind: type[Record], path: Path, latest_version: int, command: str) -> Record:
    """Read a description of any version up to `latest_version`. `command` is the one that would write it again."""
    try:
        fields = json.loads(path.read_bytes())
        version = fields.pop("format_version")
        if type(version) is not int or version < 1:
            raise ValueError(f"{version!r} is not a format version")
        if version > latest_version:
            raise SetupFailure(f"{path} has format version {version}, from a later matchserve", "upgrade matchserve")
        # A field that is no longer used, such as version 2's `low_memory`, is ignored.
        return msgspec.convert(fields, kind)
    except (
        msgspec.ValidationError,
        OSError,
        ValueError,
        LookupError,
        TypeError,
        AttributeError,
        RecursionError,
    ) as error:
        raise SetupFailure(
            f"cannot read {path} ({error})", f"rebuild the model with `{remedy_command(command)}`"
        ) from error


def read_intact(path: Path, sha256: str, rebuild_command: str) -> bytes:
    if not path.is_file() or digest(content := path.read_bytes()) != sha256:
        raise SetupFailure(f"{path} is missing or damaged", f"rebuild it with `{rebuild_command}`")
    return content
