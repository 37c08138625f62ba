"""Where the time goes, and which decoder took each photo."""

import contextlib
import time
from collections import Counter, defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, field

DECODE, EXTRACT, MATCH = "decode", "extract", "match"
# The last counts files that the GPU began and the host had to decode again.
GPU_DECODER, HOST_DECODER, FALLBACK = "gpu", "host", "host_after_gpu"


@dataclass
class Timers:
    """Totals since the start. Lanes and threads overlap, so under load the stages add up to more than the clock."""

    seconds: defaultdict[str, float] = field(default_factory=lambda: defaultdict(float))
    photos: Counter[str] = field(default_factory=Counter)

    def reset(self) -> None:
        self.seconds.clear()
        self.photos.clear()

    @contextlib.contextmanager
    def timing(self, stage: str) -> Iterator[None]:
        start = time.perf_counter()
        try:
            yield
        finally:
            self.seconds[stage] += time.perf_counter() - start
