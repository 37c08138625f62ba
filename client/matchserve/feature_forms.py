"""Features as other libraries give them: in a dictionary, with a batch axis, or with a row for each descriptor."""

from collections.abc import Mapping
from typing import Any

import numpy as np
from numpy.typing import NDArray

from matchserve.errors import InputError
from matchserve.images import as_array

# As SuperGlue's, hloc's and XFeat's code name them, then LightGlue's, then kornia's DISK.
SCORE_KEYS = "scores", "keypoint_scores", "detection_scores"


def is_record(value: object) -> bool:
    """Whether it holds a whole image's features by name. kornia's extractors give objects instead of dictionaries."""
    # `Features` are known by `has_scores`, since asking for their descriptors would copy those from a GPU.
    is_object = hasattr(value, "keypoints") and (hasattr(value, "has_scores") or hasattr(value, "descriptors"))
    return is_object or isinstance(value, Mapping)


def parts_of(record: Any) -> tuple[Any, Any, Any, Any]:
    """The keypoints, scores, descriptors and image size. The scores and the size are None where it has none."""

    def part(name: str) -> Any:
        value: Any = record.get(name) if isinstance(record, Mapping) else getattr(record, name, None)
        # SuperPoint's own code gives a list, with a tensor for each image.
        is_batch = isinstance(value, list | tuple) and len(value) == 1 and hasattr(value[0], "shape")
        return value[0] if is_batch else value

    if missing := [name for name in ("keypoints", "descriptors") if part(name) is None]:
        raise InputError(f"these features have no {' and no '.join(missing)}; give a dictionary with both")
    size, image = part("image_size"), part("image")
    if size is None and len(getattr(image, "shape", ())) == 4:
        size = image.shape[3], image.shape[2]
    scores = next((part(name) for name in SCORE_KEYS if part(name) is not None), None)
    return part("keypoints"), scores, part("descriptors"), size


def without_batch_axis(array: NDArray[Any], rank: int) -> NDArray[Any]:
    return array.reshape(array.shape[1:]) if array.ndim == rank + 1 and len(array) == 1 else array


def as_columns(descriptors: NDArray[Any], count: int) -> NDArray[Any]:
    """From (N, D) or (D, N). Where N is D, the descriptors are whichever of the rows and columns have one length."""
    if descriptors.ndim != 2 or len(descriptors) != count:
        return descriptors
    if descriptors.shape[1] == count > 1:
        columns, rows = (np.sqrt(as_array((descriptors * descriptors).sum(axis))) for axis in (0, 1))
        if columns.std() < rows.std():
            return descriptors
    return descriptors.T
