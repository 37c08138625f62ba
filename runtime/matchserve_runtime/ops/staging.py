"""What brings photos to an extractor, its features to slots, and slots to a matcher.

An extractor has these tensors, of which it may ignore all but the image:

    tile or canvas      uint8 (batch, height, width[, channels])   the image at the top left, and zeros beyond
    mask                uint8 (batch, height, width)   1 where a keypoint may lie, and 0 elsewhere
    extent              int32 (batch, 2)     width and height of the image
    window, placement   int32 (batch, 4)     where a tile lies, as families/superpoint/graph.py describes them
    max_keypoints, keypoint_threshold        int32 and float32 (batch,)
    slots               int32 (count,)       only its length matters: how many keypoints to return

It gives `keypoints` (batch, count, 2), `scores` (batch, count) and `descriptors` (batch, width, count), by falling
score. A place with no keypoint has a score of 0 or less. A matcher has the tensors of `padding.pad_all`.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, Protocol

from matchserve_runtime.arrays import Array
from matchserve_runtime.devices import Lengths, OnDevice, Spec, Tensor
from matchserve_runtime.devices.foreign import Foreign
from matchserve_runtime.imaging.photos import Photo
from matchserve_runtime.imaging.views import View
from matchserve_runtime.plan import Tile
from matchserve_runtime.settings import Settings
from matchserve_runtime.slots import Slot


@dataclass(frozen=True, eq=False)
class Scanned:
    """A file that the device will decode, and what its decoder has read of the header."""

    scan: Any


@dataclass(frozen=True, eq=False)
class Picture:
    """A photo's pixels on the device, as (height, stride, channels), and what is still to be done to them."""

    pixels: Tensor
    view: View
    # An int32 that placing sets if the view has two colours. A network answers a blank image with points near its
    # edges, which would match any other blank image's.
    varied: Tensor
    # It has the size of the view. None allows keypoints everywhere.
    mask: Tensor | None


class Source(NamedTuple):
    """A file for the device to decode, or pixels, and what is still to be done to them."""

    content: Scanned | Foreign | Array
    view: View
    mask: Array | None = None


class Loaded(NamedTuple):
    pictures: list[Picture]
    # A row for each file that the device decoded.
    verdicts: Tensor | None = None


class Placing(NamedTuple):
    tile: Tile
    picture: Picture
    settings: Settings
    # The best keypoints of the photo's earlier tiles, and where to put the best so far.
    earlier: Slot | None
    target: Slot


class Staging(Protocol):
    def scan(self, photo: Photo) -> Scanned | Foreign | None:
        """None unless the device decodes this file, or has these pixels already."""

    def renders(self, view: View) -> bool:
        """Whether the device turns and resizes so. Otherwise the host does that as it decodes."""

    def load(self, feeder: int, sources: Sequence[Source], channels: int) -> Loaded:
        """Uploads and decodes on that feeder. The pictures last until its next load, which waits for their readers."""

    def decoded(self, verdict: Array) -> bool: ...

    def place(self, jobs: Sequence[Placing], at: OnDevice) -> None: ...

    def keep(self, jobs: Sequence[Placing], at: OnDevice) -> None: ...

    def gather(self, pairs: Sequence[tuple[Slot, Slot, float]], at: OnDevice) -> None:
        """Each pair comes with its match threshold. `lengths` gets the true counts."""

    def trim(self) -> None:
        """With nothing in flight, give back what an unusually large photo took."""


def image_of(at: OnDevice) -> Tensor:
    tensor = at.get("canvas") or at["tile"]
    return Tensor(tensor.memory, tensor.offset, Spec((*tensor.spec.shape, 1)[:4], "uint8"))


def window_of(tile: Tile) -> tuple[int, int, int, int]:
    x, y = tile.x, tile.y
    return x.keep_start - x.start, y.keep_start - y.start, x.keep_stop - x.start, y.keep_stop - y.start


def threshold_of(settings: Settings) -> float:
    """The keypoint threshold, capped at what float32 can hold."""
    return min(settings.keypoint_threshold, 1e38)


def tile_inputs(lengths: Lengths) -> dict[str, Spec]:
    batch = lengths["batch"]
    return {
        "mask": Spec((batch, lengths["height"], lengths["width"]), "uint8"),
        "extent": Spec((batch, 2), "int32"),
        "window": Spec((batch, 4), "int32"),
        "placement": Spec((batch, 4), "int32"),
        "max_keypoints": Spec((batch,), "int32"),
        "keypoint_threshold": Spec((batch,), "float32"),
    }


def pair_inputs(lengths: Lengths) -> dict[str, Spec]:
    """All but the descriptors, which every matcher reads."""
    batch, bucket = lengths["batch"], lengths["bucket"]
    return {
        "keypoints": Spec((batch, 2, bucket, 2), "float32"),
        "scores": Spec((batch, 2, bucket), "float32"),
        "image_sizes": Spec((batch, 2, 2), "float32"),
        "counts": Spec((batch, 2), "int32"),
        "lengths": Spec((batch, 2), "int32"),
        "match_threshold": Spec((batch, 1), "float32"),
    }
