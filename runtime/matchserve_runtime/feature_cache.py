"""Features that the server has seen lately, so that a caller may name them instead of sending them again."""

import hashlib
import os
from collections import OrderedDict
from collections.abc import Callable

import numpy as np

from matchserve_runtime.errors import BadInput, Failure
from matchserve_runtime.features import Features

SIZE_VARIABLE = "MATCHSERVE_CACHE_MB"
# On a CPU the networks need the memory, and sending features takes little time beside matching them.
CPU_MEGABYTES, GPU_MEGABYTES = 64, 256
# What Python spends on an entry, so that features without keypoints count too.
ENTRY_BYTES = 1000


class NotCached(BadInput):
    """Routine: the caller sends the features again."""


def copied(features: Features) -> Features:
    return Features(features.keypoints.copy(), features.scores.copy(), features.descriptors.copy(), features.image_size)


class FeatureCache:
    """Keys are digests that the cache works out itself, so no caller can change what another's key stands for.

    `hold` makes the copy that is kept, since a request's arrays lie in memory that Triton takes back. An entry may be
    evicted while a pair still uses it.
    """

    def __init__(self, capacity_bytes: int, hold: Callable[[Features], Features] = copied) -> None:
        self._free_bytes, self._hold = capacity_bytes, hold
        # Each with its size. The least recently used comes first.
        self._entries: OrderedDict[bytes, tuple[Features, int]] = OrderedDict()

    @classmethod
    def from_environment(cls, *, on_cpu: bool, hold: Callable[[Features], Features] = copied) -> "FeatureCache":
        megabytes = os.environ.get(SIZE_VARIABLE, "").strip() or str(CPU_MEGABYTES if on_cpu else GPU_MEGABYTES)
        if not megabytes.isdecimal():
            raise Failure(f"{SIZE_VARIABLE} is {megabytes!r}; give a whole number of megabytes")
        return cls(int(megabytes) * 10**6, hold)

    def recall(self, key: bytes) -> Features | None:
        if key not in self._entries:
            return None
        self._entries.move_to_end(key)
        return self._entries[key][0]

    def keep(self, features: Features) -> tuple[bytes, Features]:
        """Their key, and the copy that it stands for."""
        digest, shape = hashlib.sha256(), np.array([*features.image_size, *features.descriptors.shape])
        for array in shape, features.keypoints, features.scores, features.descriptors:
            digest.update(array.ravel().data)
        key = digest.hexdigest().encode()
        if (held := self.recall(key)) is None:
            held = self._hold(features)
            self._entries[key] = held, _size(features)
            self._free_bytes -= _size(features)
        while self._free_bytes < 0:
            self._free_bytes += self._entries.popitem(last=False)[1][1]
        return key, held


def _size(features: Features) -> int:
    return ENTRY_BYTES + features.keypoints.nbytes + features.scores.nbytes + features.descriptors.nbytes
