"""What the results in a folder were made with."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any

# Store version 1 did not record which video its frames came from.
UNKNOWN_VIDEO = "unknown"


@dataclass(frozen=True)
class Provenance:
    """None stands for what is not recorded, and agrees with anything."""

    model: str | None = None
    settings: Mapping[str, Any] | None = None
    # This is the digest of the video, or "" for photos.
    video: str | None = None
    # Each format has the fingerprint of the build that computed its files ("" while in doubt), and its own options.
    builds: Mapping[str, str] = field(default_factory=dict)
    options: Mapping[str, Mapping[str, Any]] = field(default_factory=dict)

    def differences(self, wanted: "Provenance") -> Iterator[str]:
        """How these results differ from the wanted ones, in words that follow "holds results of"."""
        if self.video not in (None, wanted.video) and not (self.video == UNKNOWN_VIDEO and wanted.video):
            yield "photos" if not self.video else "another video" if wanted.video else "a video"
        if self.model not in (None, wanted.model):
            yield f"the model {self.model}"
        if self.settings is not None:
            yield from changed_options(self.settings, wanted.settings or {})


def changed_options(old: Mapping[str, Any], new: Mapping[str, Any]) -> Iterator[str]:
    for name in sorted({*old, *new}):
        if old.get(name) != new.get(name):
            flag = f"--{name.replace('_', '-')}"
            if old.get(name) is True or new.get(name) is True:
                yield f"a run {'with' if name in old else 'without'} {flag}"
            else:
                yield f"{flag} {old[name]}" if name in old else f"the default {flag}"
