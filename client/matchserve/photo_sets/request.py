"""What the user asks of `matchserve pairs`."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from matchserve.errors import InputError

WAYS = ("pairs", "exhaustive", "sequential", "similar", "nearby")


@dataclass(frozen=True)
class PairsRequest:
    """The fields are the command's options. `settings` are keyword arguments of `Client.match`."""

    source: Path
    out: Path
    pairs: Path | None = None
    exhaustive: bool = False
    sequential: int = 0
    similar: int = 0
    nearby: int = 0
    queries: Path | None = None
    masks: Path | None = None
    features: Path | None = None
    rotation: str | None = None
    format: str = "npz"
    # True draws the match graph into the folder, under its usual name.
    plot: Path | bool = False
    overwrite: bool = False
    every: int | None = None
    in_flight: int | None = None
    cameras: Mapping[str, Any] = field(default_factory=dict)
    settings: Mapping[str, Any] = field(default_factory=dict)

    def __post_init__(self) -> None:
        if not self.ways:
            raise InputError(
                "say which pairs to match: --exhaustive for a few dozen photos, --similar K for more, --nearby K for "
                "photos with GPS, --sequential N for a video, --pairs FILE for your own list, or several of these"
            )
        if not self.source.exists():
            raise InputError(f"{self.source} does not exist; give a folder of photos, or a video file")
        if self.source.is_dir() and self.every:
            raise InputError(f"--every is for a video, and {self.source} is a folder; leave it out")
        if not self.source.is_dir() and self.nearby:
            raise InputError(
                f"--nearby goes by photos' GPS, and {self.source} is no folder; use --sequential or --similar"
            )
        if self.masks and self.features:
            raise InputError("--masks applies while extracting, and --features takes features as they are; give one")
        if self.cameras and self.format != "colmap":
            option = next(iter(self.cameras)).replace("_", "-")
            raise InputError(f"--{option} is for --format colmap; add that, or leave it out")

    @property
    def ways(self) -> dict[str, int | bool]:
        """The ways of choosing pairs that are in use."""
        return {way: True if way == "pairs" else value for way in WAYS if (value := getattr(self, way))}
