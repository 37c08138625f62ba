"""What a run writes. Each format is a module, imported only when it is chosen."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, ClassVar

from matchserve.errors import InputError
from matchserve.photo_sets.output.folder import OutputFolder
from matchserve.photo_sets.output.store import ResultStore
from matchserve.photo_sets.pairing import NamePair, PhotoSet
from matchserve.photo_sets.progress import Progress
from matchserve.results import Features, Floats, Indices


@dataclass(frozen=True)
class Photos:
    """The photos that could be read. Their features stay on disk until they are asked for."""

    folder: Path
    ids: Mapping[str, int]
    store: ResultStore

    @property
    def names(self) -> list[str]:
        return list(self.ids)

    def features(self, name: str) -> Features:
        return self.store.features(self.ids[name])

    def keypoints(self, name: str) -> Floats:
        return self.store.keypoints(self.ids[name])


@dataclass(frozen=True)
class MatchedPair:
    names: NamePair
    matches0: Indices
    matching_scores0: Floats
    count: int


class Format:
    """A run calls these methods in the order in which they stand here."""

    name: ClassVar[str]
    # Each run writes the first of these files anew, and appends to the others.
    files: ClassVar[tuple[str, ...]] = ()
    appended_files: ClassVar[tuple[str, ...]] = ()
    holds_self_pairs: ClassVar[bool] = True
    # The user chose these, and a folder keeps to one choice.
    options: Mapping[str, Any] = {}

    def check(self, names: Sequence[str]) -> None:
        """Refuse photos' names that the format cannot hold, before any work is done."""
        for name in names:
            try:
                name.encode()
            except UnicodeEncodeError as error:
                raise InputError(f"the name {name!r} is not UTF-8, as {self.name}'s must be; rename it") from error

    def owns(self, file: str) -> bool:
        return file in self.files or file in self.appended_files

    def pair_files(self, output: OutputFolder, photo_set: PhotoSet | None) -> Iterable[str]:
        """The existing files that these pairs would replace, or that any of a video's might."""
        return ()

    def recognises(self, output: OutputFolder) -> bool:
        """Whether the files that it adds to came from runs into this folder, however they have been edited."""
        return False

    def stale_pairs(self, photos: Photos, output: OutputFolder, *, outdated: bool) -> PhotoSet | None:
        """The pairs in its files that this run must match again, because the build or one of their photos changed."""
        return None

    def prepare(self, photos: Photos, output: OutputFolder, progress: Progress) -> None:
        """Skip the photos that it cannot take. This comes before `write`."""

    def write(self, photos: Photos, pairs: Iterable[MatchedPair], output: OutputFolder, progress: Progress) -> None:
        raise NotImplementedError
