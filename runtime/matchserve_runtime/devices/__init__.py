"""Where the pipeline's work runs. Only what is declared here has a CPU form and a GPU form."""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Generic, NamedTuple, Protocol, TypeAlias, TypeVar

import numpy as np

from matchserve_runtime.arrays import Array, Tensors

# TensorRT asks this much of its scratch memory.
ALIGNMENT = 512
# The tensor that an op needs only while it runs. The ops of a network take turns with one.
SCRATCH = "scratch"

Result = TypeVar("Result")
# The value of each named dimension, such as "batch".
Lengths: TypeAlias = Mapping[str, int]
OnDevice: TypeAlias = Mapping[str, "Tensor"]


class Memory(Protocol):
    address: int
    size: int


class Spec(NamedTuple):
    shape: tuple[int, ...]
    dtype: str

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * np.dtype(self.dtype).itemsize


@dataclass(slots=True)
class Tensor:
    """A place on a device. It is not an array: only `Lane.download` can read it."""

    memory: Memory
    offset: int
    spec: Spec

    @property
    def address(self) -> int:
        return self.memory.address + self.offset

    def row(self, index: int) -> "Tensor":
        spec = Spec(self.spec.shape[1:], self.spec.dtype)
        return Tensor(self.memory, self.offset + index * spec.nbytes, spec)


class Pending(Generic[Result]):
    """Work that has been queued. `result` is the only wait."""

    def __init__(self, finish: Callable[[], Result]) -> None:
        self._finish: Callable[[], Result] | None = finish

    def result(self) -> Result:
        if self._finish:
            self._result, self._finish = self._finish(), None
        return self._result


class Mark(Protocol):
    """A point in a lane's queue."""

    def wait(self) -> None: ...

    def seconds_since(self, earlier: "Mark") -> float:
        """Once the lane has passed both."""


class Lane(Protocol):
    """A queue of work, which runs in order and beside that of other lanes."""

    def upload(self, memory: Memory, offset: int, *arrays: Array) -> None:
        """Lay the arrays end to end. The caller may change them as soon as this returns."""

    def download(self, tensors: OnDevice) -> Pending[Tensors]: ...

    def call(self, function: Callable[[Tensors], Tensors], inputs: OnDevice, outputs: OnDevice) -> None:
        """Run a function of arrays. A GPU has to stop for that."""

    def mark(self) -> Mark: ...

    def after(self, mark: Mark) -> None:
        """What is queued from now on waits until another lane has passed `mark`."""

    def wait(self) -> None: ...


class Op(Protocol):
    """A part of a network: a plan, kernels, an ONNX session or NumPy."""

    def tensors(self, lengths: Lengths) -> Mapping[str, Spec]:
        """All that it reads and writes. The ops of a network share the tensors of one name."""

    def enqueue(self, lengths: Lengths, at: OnDevice) -> None:
        """On the compute lane of the device that it was made for."""


@dataclass(frozen=True, eq=False)
class Network:
    ops: Sequence[Op]
    # Tensors that are filled for every network of its kind, whether or not its ops read them.
    given: Callable[[Lengths], Mapping[str, Spec]]
    # Whether a GPU can run it without the host, and so replay a recording of it.
    recordable: bool = True

    def tensors(self, lengths: Lengths) -> dict[str, Spec]:
        own = [op.tensors(lengths) for op in self.ops]
        scratch = Spec((max(specs[SCRATCH].nbytes if SCRATCH in specs else 0 for specs in own),), "uint8")
        return dict(self.given(lengths)) | {name: x for specs in own for name, x in specs.items()} | {SCRATCH: scratch}


class Device(Protocol):
    """Networks run on the compute lane, one at a time, and share their memory. Feeders upload and decode meanwhile."""

    @property
    def compute(self) -> Lane: ...

    @property
    def feeders(self) -> Sequence[Lane]: ...

    def allocate(self, size: int) -> Memory:
        """It is freed once nothing refers to it."""

    def prepare(self, shapes: Sequence[tuple[Network, Lengths]]) -> None:
        """Do now whatever would slow the first run at each of these lengths."""

    def tensors(self, network: Network, lengths: Lengths) -> OnDevice:
        """They hold their values until another run's are asked for. Lengths that are new are prepared first."""

    def run(self, network: Network, lengths: Lengths, at: OnDevice) -> None: ...


def laid_out(specs: Mapping[str, Spec]) -> tuple[dict[str, int], int]:
    """The offset of each tensor in one block of memory, and the block's size."""
    offsets, end = {}, 0
    for name, spec in specs.items():
        offsets[name] = end
        end += spec.nbytes + -spec.nbytes % ALIGNMENT
    return offsets, end
