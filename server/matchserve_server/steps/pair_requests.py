"""The features that a request holds, or names by their keys."""

import re
import struct

import numpy as np

from matchserve_runtime.arrays import Array, Tensors
from matchserve_runtime.devices import Lane
from matchserve_runtime.errors import BadInput
from matchserve_runtime.features import Features
from matchserve_runtime.slots import Lease, Slot
from matchserve_runtime.store.manifest import Manifest
from matchserve_server.steps.base import Request
from matchserve_server.steps.shared_cache import SharedCache
from matchserve_server.steps.tally import HIT, MISS, SENT, Tally

FEATURE_TENSORS = ("keypoints", "scores", "descriptors", "image_size")
# Tensors hold features of one count, and for every row or none. So an entry of `keys` may hold features itself:
# this mark, the image's width and height, the count, then the three arrays as float32.
PACKED_MARK, PACKED_HEADER = b"MSF1", struct.Struct("<4siiI")
# Such an entry stands for an earlier one of its request, counting row by row from 0.
REPEAT = re.compile(rb"@(\d{1,9})")


class NotCached(BadInput):
    """The cache lacks what these entries of `keys` name. That is routine, and the caller sends them again."""

    code = "not_cached"

    def __init__(self, entries: list[int]) -> None:
        super().__init__(
            f"these features are not in the cache (entries {', '.join(map(str, entries))} of keys); "
            "send them again, with an empty key"
        )
        self.entries = entries


def cached_sides(
    request: Request, manifest: Manifest, lease: Lease, lane: Lane, tally: Tally, shared: SharedCache | None
) -> tuple[Array, list[Slot]]:
    """`cached_keys`, and the slot of each entry of `keys`."""
    tensors, salt = request.tensors, request.salt
    entries: list[bytes] = tensors["keys"].ravel().tolist()
    # All are found before any is kept, which might evict them.
    named = {
        position: lease.find(entry)
        for position, entry in enumerate(entries)
        if entry and not entry.startswith((PACKED_MARK, b"@"))
    }
    if shared:
        for position, slot in named.items():
            if slot is None and (packed := shared.read(entries[position])):
                named[position] = lease.keep(_unpacked(packed, position, manifest), lane, salt)[1]
    if missing := [position for position, slot in named.items() if slot is None]:
        # The rest of the request is counted when it comes again.
        tally.cache_entries[MISS] += len(missing)
        raise NotCached(missing)
    tally.cache_entries[HIT] += len(named)
    tally.cache_entries[SENT] += sum(not entry or entry.startswith(PACKED_MARK) for entry in entries)
    resolved: list[tuple[bytes, Slot]] = []
    for position, entry in enumerate(entries):
        if slot := named.get(position):
            resolved.append((entry, slot))
        elif not entry or entry.startswith(PACKED_MARK):
            features = _unpacked(entry, position, manifest) if entry else from_tensors(tensors, position, manifest)
            resolved.append(lease.keep(features, lane, salt))
            if shared:
                shared.write(resolved[-1][0], [entry] if entry else _packed(features))
        elif (repeat := REPEAT.fullmatch(entry)) and int(repeat[1]) < position:
            resolved.append(resolved[int(repeat[1])])
        else:
            raise BadInput(f"entry {position} of keys is {entry[:20]!r}; after @, give the number of an earlier entry")
    return np.array([key for key, _ in resolved], object).reshape(-1, 2), [slot for _, slot in resolved]


def from_tensors(tensors: Tensors, position: int, manifest: Manifest) -> Features:
    """`position` counts sides, row by row."""
    row, side = divmod(position, 2)
    names = [f"{name}{side}" for name in FEATURE_TENSORS]
    if missing := [name for name in names if name not in tensors]:
        raise BadInput(f"image {side} has no key and no {', '.join(missing)}; give its key or all of its features")
    keypoints, scores, descriptors, (width, height) = (tensors[name][row] for name in names)
    features = Features(keypoints, scores, descriptors, (int(width), int(height)))
    features.validate(side, manifest)
    return features


def _packed(features: Features) -> list[bytes]:
    arrays = features.keypoints, features.scores, features.descriptors
    return [PACKED_HEADER.pack(PACKED_MARK, *features.image_size, len(features)), *(x.tobytes() for x in arrays)]


def _unpacked(entry: bytes, position: int, manifest: Manifest) -> Features:
    _, width, height, count = PACKED_HEADER.unpack_from(entry[: PACKED_HEADER.size].ljust(PACKED_HEADER.size, b"\0"))
    # The descriptors' width is whatever the length implies, so that `validate` can name a wrong one.
    array_bytes = len(entry) - PACKED_HEADER.size
    descriptor_width = max(array_bytes // (4 * count) - 3, 0) if count else manifest.descriptor_width
    if array_bytes != 4 * count * (3 + descriptor_width):
        raise BadInput(
            f"entry {position} of keys has {len(entry)} bytes, which does not fit its {count} keypoints; "
            "give the header, then keypoints, scores and descriptors as float32"
        )
    values = np.frombuffer(entry, "<f4", offset=PACKED_HEADER.size)
    keypoints, scores, descriptors = np.split(values, [2 * count, 3 * count])
    features = Features(
        keypoints.reshape(count, 2), scores, descriptors.reshape(descriptor_width, count), (width, height)
    )
    features.validate(position % 2, manifest)
    return features
