"""Photos as samples of `--inputs`: upright, in RGB or grey, from 0 to 1 if the input is of floats."""

from collections.abc import Mapping, Sequence
from pathlib import Path

import cv2
import numpy as np

from matchserve_runtime.arrays import Array, Tensors
from matchserve_runtime.errors import BadImage, BadInput
from matchserve_runtime.imaging.photos import open_photo
from matchserve_runtime.settings import MAX_IMAGE_BYTES, Settings
from matchserve_runtime.store.manifest import TensorSpec
from matchserve_runtime.store.program import Range

AS_STORED = Settings(max_keypoints=1, keypoint_threshold=0, match_threshold=0, resize=(-1,))


def photo_samples(paths: Sequence[Path], specs: Sequence[TensorSpec], limits: Mapping[str, Range]) -> list[Tensors]:
    """A sample takes one photo for each input, in order. `limits` holds the shapes that were asked for."""
    arrays = [_tensor(path, specs[at % len(specs)], limits) for at, path in enumerate(paths)]
    names = [spec.name for spec in specs]
    if len(arrays) % len(specs):
        raise BadInput(
            f"a photo fills one input, and the model has {', '.join(names)}; give a photo for each, or an .npz file"
        )
    return [dict(zip(names, arrays[at : at + len(names)], strict=True)) for at in range(0, len(arrays), len(names))]


def _tensor(path: Path, spec: TensorSpec, limits: Mapping[str, Range]) -> Array:
    try:
        with path.open("rb") as file:
            photo = open_photo(file.read(MAX_IMAGE_BYTES + 1), AS_STORED, str(path))
    except BadImage as error:
        raise BadInput(f"{error}. --inputs also takes NumPy's files and Polygraphy's JSON") from error
    free = [[length if isinstance(length, int) else end for length in spec.shape] for end in (1, 1, 2**31)]
    low, _, high = limits.get(spec.name, free)
    places = [at for at in (-3, -1) if len(low) in (3, 4) and low[at] == high[at] and low[at] in (1, 3)]
    if not places or spec.dtype == "bool" or spec.dtype == "int8":
        raise BadInput(
            f"{path} is a photo, and the input {spec.name} is {spec.dtype} {spec.shape}, not an image with 1 or 3 "
            "channels; give its --shape if it is one, or else an .npz file"
        )
    is_planar, channels = places[0] == -3, low[places[0]]
    pixels = photo.decode(colour=channels == 3)
    sides = zip(pixels.shape, (-2, -1) if is_planar else (-3, -2), strict=False)
    height, width = (min(max(length, low[at]), high[at]) for length, at in sides)
    pixels = np.atleast_3d(cv2.resize(pixels, (width, height), interpolation=cv2.INTER_AREA))
    pixels = np.broadcast_to(pixels, (height, width, channels))
    values = pixels / np.float32(255) if spec.dtype.startswith("float") else pixels
    values = values.transpose(2, 0, 1) if is_planar else values
    batch = [max(length, 1) for length in low[:-3]]
    return np.broadcast_to(values, (*batch, *values.shape)).astype(spec.dtype, order="C")
