"""One measurement, as a part reports it and as it is printed."""

from dataclasses import dataclass
from enum import Enum

from cases import MAIN, Case

# A match is the authors' if both its ends are this many of the detector's pixels from theirs.
TOLERANCE = 1.5
LEAST_RETURNED, MOST_EXTRA = 0.94, 0.06
HEADER = "| Who | What | Image, keypoints | Figures | The authors' matches | At, s |\n|---|---|---|---|---|---|"


class Measure(str, Enum):
    FILES = "JPEG files to matches"
    REMOTE_FILES = "JPEG files to matches, all through gRPC"
    BATCH_FILES = "JPEG files to matches, batched"
    STAGES = "ms a pair by stage"
    FEATURES = "features to matches"
    REMOTE_FEATURES = "features to matches, all through gRPC"
    CLIENT_LOAD = "JPEG files under load from Clients"
    MODEL = "decoded images to matches, batched"
    DECODING = "decoding files"
    ON_DEVICE = "matcher, inputs on the GPU"
    FROM_HOST = "matcher, host to host"
    BATCH_ON_DEVICE = "matcher, batched, inputs on the GPU"
    BATCH_FROM_HOST = "matcher, batched, host to host"
    IMAGE_LOAD = "images under load"
    FEATURE_LOAD = "features under load, through shared memory"
    MIXED_LOAD = "features of mixed counts under load, through shared memory"
    ARRIVALS = "images arriving at 70% of the peak rate"
    FIRST_SEEN = "first-seen count or batch size"
    MEMORY = "GPU memory of the server"


@dataclass(frozen=True)
class Result:
    who: str
    measure: Measure
    detail: str = ""
    case: Case = MAIN
    median_ms: float | None = None
    p99_ms: float | None = None
    first_ms: float | None = None
    pairs_per_s: float | None = None
    gigabytes: float | None = None
    # How many matches the authors have, how many of those were returned, and how many others.
    agreement: tuple[int, int, int] | None = None

    @property
    def correct(self) -> bool:
        if self.agreement is None:
            return False
        expected, returned, extra = self.agreement
        return returned >= LEAST_RETURNED * expected and extra <= MOST_EXTRA * expected

    @property
    def accuracy(self) -> str:
        if self.agreement is None:
            return ""
        expected, returned, extra = self.agreement
        return f"{returned / expected:.1%} of {expected}, {extra / expected:.1%} extra"

    def __str__(self) -> str:
        forms = {
            "{:.1f} pairs/s": self.pairs_per_s,
            "{:.2f} ms": self.median_ms,
            "p99 {:.2f}": self.p99_ms,
            "the first time {:.2f}": self.first_ms,
            "{:.2f} GB": self.gigabytes,
        }
        figures = ", ".join(form.format(figure) for form, figure in forms.items() if figure is not None)
        what = self.measure.value + (f" ({self.detail})" if self.detail else "")
        return f"| {self.who} | {what} | {self.case} | {figures} | {self.accuracy} |"
