"""One of the user's files, and the two things that it can become."""

import contextlib
from collections.abc import Callable, Collection, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import NoReturn

import onnx

from matchserve_builder.convert.dataflow import DataFlow
from matchserve_builder.convert.original import Original
from matchserve_builder.convert.profiles import Profile
from matchserve_builder.convert.reading import read_onnx
from matchserve_builder.graphs.fused import Fused
from matchserve_runtime.arrays import Tensors
from matchserve_runtime.errors import BadInput
from matchserve_runtime.exports.wiring import Wiring
from matchserve_runtime.files import digest

# A matcher that runs as exported is tried on the CPU at its largest count, and twice this many would take minutes.
MOST_AS_EXPORTED = 4096


class Source:
    def __init__(
        self, path: Path, role: str, allowed_roles: Collection[str], model: onnx.ModelProto | None = None
    ) -> None:
        """By default the `model` is the whole file."""
        self.path, self.role, self._allowed_roles = path, role, allowed_roles
        self.model = model or read_onnx(path)[0]
        self.tensors = [tensor.name for tensor in (*self.model.graph.input, *self.model.graph.output)]
        # The roles that the user gave with --tensor, by tensor.
        self.user_roles: dict[str, str] = {}

    def part(self, role: str, model: onnx.ModelProto, roles: dict[str, str]) -> "Source":
        """A graph that was made from this file, and the roles that its tensors are known to have."""
        part = Source(self.path, role, self._allowed_roles, model)
        part.user_roles = {name: one for name, one in self.user_roles.items() if name in part.tensors} | roles
        return part

    @cached_property
    def sha256(self) -> str:
        return digest(self.model.SerializeToString())

    @cached_property
    def original(self) -> Original:
        return Original(self.model)

    @cached_property
    def flow(self) -> DataFlow:
        return DataFlow(self.original.model.graph)

    def accept(self, name: str, role: str) -> bool:
        is_input = any(tensor.name == name for tensor in self.model.graph.input)
        if name in self.tensors and role in self._allowed_roles and not (is_input and role == "unused"):
            self.user_roles[name] = role
        return self.user_roles.get(name) == role

    def with_unused(self, roles: dict[str, str]) -> dict[str, str]:
        """Mark the outputs that have no role as unused, so that the report names every one."""
        return roles | {tensor.name: "unused" for tensor in self.model.graph.output if tensor.name not in roles}

    @contextlib.contextmanager
    def blaming_roles(self) -> Iterator[None]:
        """Blame an error of shape within the block on the roles, since a tensor in the wrong one does not fit it."""
        try:
            yield
        except (ValueError, IndexError) as error:
            self.ask(f"has a tensor whose shape does not fit its role ({error})")

    def ask(self, problem: str, name: str = "NAME") -> NoReturn:
        raise BadInput(
            f"{self.path}, given as the {self.role}, {problem}. Its tensors are {', '.join(self.tensors)}; "
            f"say what one holds with `--tensor {name}=ROLE`, where ROLE is one of {', '.join(self._allowed_roles)}"
        )


def assign_roles(flags: Sequence[str], sources: Sequence[Source]) -> None:
    for flag in flags:
        name, _, role = (part.strip() for part in flag.rpartition("="))
        if not sum(source.accept(name, role) for source in sources):
            nearest = next((source for source in sources if name in source.tensors), sources[-1])
            nearest.ask(f"cannot take --tensor {flag}")


@dataclass(frozen=True)
class Lifted:
    """The user's weights and settings in our own graph."""

    # This takes the NumPy type to compute in, and whether images will be padded to canvases.
    graph: Callable[[str, bool], onnx.ModelProto]
    # None where the fused kernels do not have these settings.
    fused: Callable[[], Fused] | None = None
    # The shapes that an extractor's images are padded to.
    canvases: Sequence[list[int]] = ()


@dataclass(frozen=True)
class AsExported:
    source: Source
    wiring: Wiring
    profile: Profile
    # These inputs come from real photos.
    samples: list[Tensors]


class NotLiftable(Exception):
    """The message completes "It is not lifted, because ..."."""
