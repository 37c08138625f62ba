"""A request to NAME_features or NAME_cached, to the pairs that it asks for."""

import re
import struct

import numpy as np

from matchserve_runtime.arrays import Tensors
from matchserve_runtime.errors import BadInput
from matchserve_runtime.feature_cache import FeatureCache, NotCached
from matchserve_runtime.features import Features
from matchserve_runtime.padding import Pair
from matchserve_runtime.settings import MATCHING
from matchserve_runtime.store.manifest import Manifest
from matchserve_server.steps.base import Request

FEATURE_TENSORS = ("keypoints", "scores", "descriptors", "image_size")
# Tensors hold features of one count, and for every row or none. So an entry of `keys` may hold features itself:
# this mark, the image's width and height, the count, then the three arrays as float32.
PACKED_MARK, PACKED_HEADER = b"MSF1", struct.Struct("<4siiI")
# An entry that stands for an earlier one of its request, counting row by row from 0.
REPEAT = re.compile(rb"@(\d{1,9})")


def pairs_of(request: Request, manifest: Manifest, cache: FeatureCache) -> tuple[list[Pair], Tensors]:
    """A pair for each row, and the outputs that go back beside the matches: `cached_keys`, if it has `keys`."""
    tensors, threshold = request.tensors, manifest.defaults.overridden(request.parameters, MATCHING).match_threshold
    extra: Tensors = {}
    if "keys" in tensors:
        keys, sides = zip(*_resolved(tensors, manifest.descriptor_width, cache), strict=True)
        extra["cached_keys"] = np.array(keys, object).reshape(-1, 2)
    else:
        rows = max(map(len, tensors.values()), default=1)
        sides = tuple(_from_tensors(tensors, position) for position in range(2 * rows))
    return [Pair(first, second, threshold) for first, second in zip(sides[::2], sides[1::2], strict=True)], extra


def _resolved(tensors: Tensors, descriptor_width: int, cache: FeatureCache) -> list[tuple[bytes, Features]]:
    entries: list[bytes] = tensors["keys"].ravel().tolist()
    # All are recalled before any is kept, which might evict them.
    named = {
        position: cache.recall(entry)
        for position, entry in enumerate(entries)
        if entry and not entry.startswith((PACKED_MARK, b"@"))
    }
    if missing := [str(position) for position, features in named.items() if features is None]:
        raise NotCached(
            f"these features are not in the cache (entries {', '.join(missing)} of keys); "
            "send them again, with an empty key"
        )
    resolved: list[tuple[bytes, Features]] = []
    for position, entry in enumerate(entries):
        if (features := named.get(position)) is not None:
            resolved.append((entry, features))
        elif not entry:
            resolved.append(cache.keep(_from_tensors(tensors, position)))
        elif entry.startswith(PACKED_MARK):
            resolved.append(cache.keep(_unpacked(entry, position, descriptor_width)))
        elif (repeat := REPEAT.fullmatch(entry)) and int(repeat[1]) < position:
            resolved.append(resolved[int(repeat[1])])
        else:
            raise BadInput(f"entry {position} of keys is {entry[:20]!r}; after @, give the number of an earlier entry")
    return resolved


def _from_tensors(tensors: Tensors, position: int) -> Features:
    row, side = divmod(position, 2)
    names = [f"{name}{side}" for name in FEATURE_TENSORS]
    if missing := [name for name in names if name not in tensors]:
        raise BadInput(f"image {side} has no key and no {', '.join(missing)}; give its key or all of its features")
    keypoints, scores, descriptors, (width, height) = (tensors[name][row] for name in names)
    features = Features(keypoints, scores, descriptors, (int(width), int(height)))
    features.validate(side)
    return features


def _unpacked(entry: bytes, position: int, descriptor_width: int) -> Features:
    _, width, height, count = PACKED_HEADER.unpack_from(entry[: PACKED_HEADER.size].ljust(PACKED_HEADER.size, b"\0"))
    if len(entry) != (expected := PACKED_HEADER.size + 4 * count * (3 + descriptor_width)):
        raise BadInput(
            f"entry {position} of keys has {len(entry)} bytes, and {count} keypoints with descriptors of width "
            f"{descriptor_width} take {expected}; give the header, then keypoints, scores and descriptors as float32"
        )
    values = np.frombuffer(entry, "<f4", offset=PACKED_HEADER.size)
    keypoints, scores, descriptors = np.split(values, [2 * count, 3 * count])
    features = Features(
        keypoints.reshape(count, 2), scores, descriptors.reshape(descriptor_width, count), (width, height)
    )
    features.validate(position % 2)
    return features
