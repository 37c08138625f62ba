"""Features on a device. Those of a request and those in the cache are the same thing: a slot, with a key or without."""

import hashlib
import hmac
import os
from collections import OrderedDict, defaultdict
from collections.abc import Callable
from dataclasses import dataclass, field

import numpy as np

from matchserve_runtime.devices import Lane, Memory, Pending, Spec, Tensor
from matchserve_runtime.errors import Failure
from matchserve_runtime.features import Features
from matchserve_runtime.imaging.views import Size

SIZE_VARIABLE = "MATCHSERVE_CACHE_MB"
# On a CPU the networks need the memory, and sending features takes little time beside matching them.
CPU_MEGABYTES, GPU_MEGABYTES = 64, 256
# What is kept of the memory that requests have finished with, so that the next need not allocate.
SPARE_BYTES = 96 << 20
# Room is made for this many keypoints at a time, so that memory can pass between features of similar counts.
ROOM_STEP = 32
# The count, and then what aligns the arrays.
HEADER = Spec((4,), "int32")


@dataclass(eq=False, slots=True)
class Slot:
    """One image's features, whose count only the device knows. Each tensor has room for `capacity` keypoints."""

    memory: Memory
    capacity: int
    descriptors: Spec
    view_size: Size
    key: bytes | None = None
    # The leases that hold it.
    holders: int = 0

    @property
    def offsets(self) -> tuple[int, int, int, int]:
        """The byte offsets of the header, the keypoints, the scores and the descriptors."""
        return 0, 16, 16 + 8 * self.capacity, 16 + 12 * self.capacity

    @property
    def tensors(self) -> dict[str, Tensor]:
        specs = HEADER, Spec((self.capacity, 2), "float32"), Spec((self.capacity,), "float32"), self.descriptors
        named = zip(("count", "keypoints", "scores", "descriptors"), self.offsets, specs, strict=True)
        return {name: Tensor(self.memory, offset, spec) for name, offset, spec in named}

    def download(self, lane: Lane) -> Pending[Features]:
        pending, size = lane.download(self.tensors), self.view_size

        def finish() -> Features:
            count, *arrays = pending.result().values()
            return Features(arrays[0], arrays[1], arrays[2], size)[: count[0]]

        return Pending(finish)


class Slots:
    """A slot's memory is reused only once no lease holds it, so one may be evicted while a pair still uses it."""

    def __init__(self, allocate: Callable[[int], Memory], cache_bytes: int) -> None:
        self._allocate, self._free_cache_bytes = allocate, cache_bytes
        # The least recently used comes first.
        self._cache: OrderedDict[bytes, Slot] = OrderedDict()
        self._spare: dict[int, list[Memory]] = defaultdict(list)
        self._spare_bytes = 0

    def take(self, capacity: int, descriptors: Spec, view_size: Size) -> Slot:
        room = max(capacity + -capacity % ROOM_STEP, ROOM_STEP)
        size = HEADER.nbytes + room * (12 + Spec(descriptors.shape[:1], descriptors.dtype).nbytes)
        if spare := self._spare[size]:
            self._spare_bytes -= size
        return Slot(spare.pop() if spare else self._allocate(size), capacity, descriptors, view_size)

    def find(self, key: bytes) -> Slot | None:
        if key in self._cache:
            self._cache.move_to_end(key)
        return self._cache.get(key)

    def cache(self, key: bytes, slot: Slot) -> None:
        self._cache[key], slot.key = slot, key
        self._free_cache_bytes -= slot.memory.size
        while self._free_cache_bytes < 0:
            self.forget(next(iter(self._cache)))

    def forget(self, key: bytes) -> None:
        if slot := self._cache.pop(key, None):
            self._free_cache_bytes += slot.memory.size
            slot.key = None
            self.recycle(slot)

    def recycle(self, slot: Slot) -> None:
        """Keeps the slot's memory for reuse, unless a lease or the cache still holds it."""
        if slot.holders or slot.key:
            return
        if self._spare_bytes + slot.memory.size > SPARE_BYTES:
            # All is dropped, or sizes that nobody asks for any more would keep the room.
            self._spare.clear()
            self._spare_bytes = 0
        self._spare[slot.memory.size].append(slot.memory)
        self._spare_bytes += slot.memory.size


@dataclass
class Lease:
    """The slots that a batch uses. Close it once the device has finished with them."""

    slots: Slots
    held: list[Slot] = field(default_factory=list)

    def hold(self, slot: Slot) -> Slot:
        slot.holders += 1
        self.held.append(slot)
        return slot

    def take(self, capacity: int, width: int, dtype: str, view_size: Size) -> Slot:
        return self.hold(self.slots.take(capacity, Spec((width, capacity), dtype), view_size))

    def upload(self, features: Features, lane: Lane) -> Slot:
        dtype = "float16" if features.descriptors.dtype == np.float16 else "float32"
        slot = self.take(len(features), len(features.descriptors), dtype, features.image_size)
        points = (np.asarray(array, np.float32) for array in (features.keypoints, features.scores))
        header = np.full(HEADER.shape, len(features), HEADER.dtype)
        lane.upload(slot.memory, 0, header, *points, np.asarray(features.descriptors, dtype))
        return slot

    def find(self, key: bytes) -> Slot | None:
        slot = self.slots.find(key)
        return slot and self.hold(slot)

    def keep(self, features: Features, lane: Lane, salt: bytes = b"") -> tuple[bytes, Slot]:
        """Put features in the cache. The key is their digest, so no caller can change what another's stands for."""
        digest, shape = hashlib.sha256(), np.array([*features.image_size, *features.descriptors.shape])
        for array in shape, features.keypoints, features.scores, features.descriptors:
            digest.update(array.ravel().data)
        key = (hmac.new(salt, digest.digest(), "sha256") if salt else digest).hexdigest().encode()
        if (slot := self.find(key)) is None:
            self.slots.cache(key, slot := self.upload(features, lane))
        return key, slot

    def close(self) -> None:
        while self.held:
            slot = self.held.pop()
            slot.holders -= 1
            self.slots.recycle(slot)


def cache_bytes(*, on_cpu: bool) -> int:
    megabytes = os.environ.get(SIZE_VARIABLE, "").strip() or str(CPU_MEGABYTES if on_cpu else GPU_MEGABYTES)
    if not megabytes.isdecimal():
        raise Failure(f"{SIZE_VARIABLE} is {megabytes!r}; give a whole number of megabytes")
    return int(megabytes) * 10**6
