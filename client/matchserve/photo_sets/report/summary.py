"""The report at the end of a run, in words and as run.json."""

import json
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any

from matchserve.photo_sets.inputs.photo_set import Orientation, PhotoSet
from matchserve.photo_sets.model import ServedModel
from matchserve.photo_sets.pairing.groups import connected_groups
from matchserve.photo_sets.pairing.orders import NamePair
from matchserve.photo_sets.progress import some_of
from matchserve.photo_sets.request import PairsRequest

FORMAT_VERSION = 1
MOST_NAMED, MOST_GROUPS = 20, 10
FEW_KEYPOINTS = 100


@dataclass
class Summary:
    """The reused photos and pairs are those that an earlier run had computed."""

    request: PairsRequest
    model: ServedModel
    # These are the photos that could be used.
    photo_set: PhotoSet
    keypoint_counts: Mapping[str, int]
    orientations: Mapping[str, Orientation]
    photos_reused: int = 0
    pairs: int = 0
    pairs_reused: int = 0
    matches: int = 0
    # This has the inliers of each verified pair, of which a quick test counts only the best. It is None without one.
    verified: dict[NamePair, int] | None = field(default_factory=dict)
    seconds: float = 0.0

    @property
    def photos(self) -> int:
        return len(self.photo_set.names)

    def groups(self) -> list[list[str]]:
        """The photos that verified pairs connect, with the largest group first."""
        return [group for group in connected_groups(self.photo_set.names, self.verified or ()) if len(group) > 1]

    def unmatched(self) -> list[str]:
        """The photos, or in a run with queries the queries, that are in no verified pair."""
        paired = {name for pair in self.verified or () if pair[0] != pair[1] for name in pair}
        queries = self.photo_set.queries
        return [name for name in self.photo_set.names if name not in paired and (name in queries or not queries)]

    def report(self) -> Iterator[str]:
        if turned := [name for name in self.photo_set.names if self.orientations[name].degrees]:
            yield f"Turned {len(turned)} of {self.photos} photos for the detector; keypoints are in the stored pixels"
        if self.verified is None:
            yield "No pair was verified, since that needs the opencv extra: pip install '.[opencv]'"
            return
        # Queries connect nothing but themselves.
        groups, unmatched = [] if self.photo_set.queries else self.groups(), self.unmatched()
        sizes = some_of([str(len(group)) for group in groups], MOST_GROUPS)
        joined = f", in {len(groups)} connected group{'s' * (len(groups) > 1)} of {sizes} photos" if groups else ""
        yield f"{len(self.verified)} of {self.pairs} pair{'s' * (self.pairs != 1)} verified{joined}"
        for number, group in enumerate(groups[1:MOST_GROUPS], 2):
            yield f"Group {number}: {some_of(group)}"
        if unmatched:
            yield f"No good pair: {some_of(unmatched, MOST_NAMED)}"
        if blank := [name for name in unmatched if self.keypoint_counts[name] < min(FEW_KEYPOINTS, self._asked)]:
            yield f"Few keypoints: {some_of(blank)}. They may be blurred, blank or masked"
        if unmatched or len(groups) > 1:
            yield f"If these photos do overlap, try: {'; '.join(self._remedies())}"

    @property
    def _asked(self) -> int:
        return int(self.model.used["max_keypoints"])

    def _remedies(self) -> Iterator[str]:
        """Those that can add to the folder come first."""
        request, info = self.request, self.model.info
        if not request.exhaustive:
            yield f"--similar {2 * max(request.similar, 10)} or --exhaustive, which add pairs to this folder"
        others = []
        if info.needs_turning and not self.model.turns_photos:
            others.append("--rotation auto")
        if self._asked < info.keypoint_limit:
            others.append(f"--max-keypoints {min(2 * self._asked, info.keypoint_limit)}")
        others += ["a larger --resize", "another --model" if info.needs_turning else "a learned --model"]
        yield f"in a new --out, {', '.join(others[:-1])} or {others[-1]}"
        yield "or more photos between them"

    def as_json(self, skipped: Mapping[str, str]) -> bytes:
        is_verified = self.verified is not None
        orientations = {name: self.orientations[name] for name in self.photo_set.names}
        summary: dict[str, Any] = {
            "format_version": FORMAT_VERSION,
            "format": self.request.format,
            "model": self.model.name,
            "computed_by": self.model.info.computed_by,
            "fingerprint": self.model.fingerprint,
            "settings": self.model.used,
            "pairing": self.request.ways,
            "photos": self.photos,
            "pairs": self.pairs,
            "matches": self.matches,
            "verified_pairs": len(self.verified or ()) if is_verified else None,
            "groups": self.groups() if is_verified else None,
            "unmatched": self.unmatched() if is_verified else None,
            "queries": [name for name in self.photo_set.names if name in self.photo_set.queries],
            "turns": {name: (one.rot + one.turns) % 4 for name, one in orientations.items()},
            "angles": {name: one.degrees for name, one in orientations.items()},
            "skipped": skipped,
        }
        return (json.dumps(summary, indent=1) + "\n").encode()
