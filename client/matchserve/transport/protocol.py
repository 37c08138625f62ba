"""All that `Matcher` asks of whatever runs the models. It imports no gRPC."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Protocol

import numpy as np
from numpy.typing import NDArray

from matchserve.images import ImageLike
from matchserve.transport.retries import Deadline

Tensors = dict[str, NDArray[Any]]
Parameters = Mapping[str, str]


@dataclass(frozen=True)
class Joined:
    """A long string of a BYTES tensor, in the pieces that it is made of. This saves a copy."""

    parts: Sequence[bytes | memoryview]


class Transport(Protocol):
    """A `model` of None stands for the only one, so the methods that send return its name beside the answer.

    Inputs and answers are the tensors of the manual's reference, with their batch axis. Threads share a transport.
    """

    def close(self) -> None: ...

    def models(self, deadline: Deadline) -> list[str]:
        """The names of those that take images."""

    def describe(self, model: str | None, deadline: Deadline) -> Mapping[str, Any]:
        """The fields of `ModelInfo`."""

    def identify(self, model: str | None, deadline: Deadline) -> tuple[str, str]: ...

    def max_batch_size(self, model: str | None, deadline: Deadline) -> int: ...

    def send_images(
        self, model: str | None, given: Mapping[str, ImageLike], settings: Parameters, deadline: Deadline
    ) -> tuple[str, Tensors]:
        """`given` has `image`, or `image0` and `image1`, as the caller gave them, and any masks as paths or bytes.

        A `BadImage` may name the one at fault by its key.
        """

    def send_features(
        self, model: str | None, inputs: Tensors, settings: Parameters, deadline: Deadline
    ) -> tuple[str, Tensors]:
        """As NAME_features answers."""

    def send_keys(
        self, model: str | None, inputs: Tensors, settings: Parameters, deadline: Deadline
    ) -> tuple[str, Tensors]:
        """As NAME_cached answers."""

    def input_types(self, model: str, deadline: Deadline) -> dict[str, np.dtype[Any]]:
        """`model` is one that `matchserve convert` made."""

    def infer(self, model: str, inputs: Tensors, parameters: Parameters, deadline: Deadline) -> Tensors: ...
