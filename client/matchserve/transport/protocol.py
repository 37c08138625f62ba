"""All that `Matcher` asks of whatever runs the models. It imports no gRPC."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, Protocol

import numpy as np
from numpy.typing import NDArray

from matchserve.images import ImageLike
from matchserve.results import Features
from matchserve.transport.retries import Deadline

if TYPE_CHECKING:
    from matchserve.streaming.server_cache import Outcome, Side, Sides

Tensors = dict[str, NDArray[Any]]
Parameters = Mapping[str, str]


@dataclass(frozen=True)
class Joined:
    """A long string of a BYTES tensor, in the pieces that it is made of. This saves a copy."""

    parts: Sequence[bytes | memoryview]


class FeatureCache(Protocol):
    """Matches the features of one `match_many`, each of which goes to the model only once."""

    @property
    def largest_batch(self) -> int:
        """The most pairs to give `match` at once."""

    def side(self, features: Features) -> "Side":
        """It is called from one thread, in the order in which pairs go to `match`."""

    def match(self, pairs: "Sequence[Sides]") -> "list[Outcome]": ...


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
        self, model: str | None, features0: Features, features1: Features, settings: Parameters, deadline: Deadline
    ) -> tuple[str, Tensors]:
        """As NAME_features answers."""

    def feature_cache(self, model: str | None, settings: Parameters, deadline: Callable[[], Deadline]) -> FeatureCache:
        """`deadline` gives a new one for each request."""

    def copied(self, image: Any) -> Any:
        """An image that its owner can no longer change, made in the thread that reads the pairs."""

    def input_types(self, model: str, deadline: Deadline) -> dict[str, np.dtype[Any]]:
        """`model` is one that `matchserve convert` made."""

    def infer(self, model: str, inputs: Tensors, parameters: Parameters, deadline: Deadline) -> Tensors: ...
