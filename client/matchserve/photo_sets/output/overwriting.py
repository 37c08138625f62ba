"""Decides whether a run may write into its folder, and clears its way.

A run replaces only what runs wrote and nobody has changed, and a folder never mixes two models or settings.
"""

import json
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

from matchserve.errors import InputError
from matchserve.photo_sets.formats import Format
from matchserve.photo_sets.inputs.frames import FRAMES, numbered_frames
from matchserve.photo_sets.inputs.photo_set import PhotoSet
from matchserve.photo_sets.output.folder import BACKUPS, OutputFolder
from matchserve.photo_sets.output.provenance import UNKNOWN_VIDEO, Provenance, changed_options
from matchserve.photo_sets.pairing.orders import NamePair
from matchserve.photo_sets.progress import Progress

# These two describe the last run alone.
SUMMARY, GRAPH = "run.json", "match_graph.png"


@dataclass(frozen=True)
class Video:
    digest: str
    every: int


class OverwritePlan:
    """Call `require_free`, then `require_unmixed`, which change nothing; then `clear` before writing, and `finish`."""

    def __init__(
        self,
        output: OutputFolder,
        form: Format,
        progress: Progress,
        video: Video | None = None,
        *,
        overwrite: bool = False,
    ) -> None:
        self.output, self.form = output, form
        self._progress, self._video, self._overwrite = progress, video, overwrite
        self._provenance = self._finished = output.store.provenance()
        # The run writes the first of these files anew. The others must be deleted or backed up before it writes.
        self._replaced: set[str] = set()
        self._to_remove: list[str] = []
        self._to_back_up: list[str] = []
        # This becomes true if another build of the model computed the format's files.
        self.is_outdated = False

    def require_free(self, photo_set: PhotoSet | None, pairs: Iterable[NamePair] = ()) -> None:
        """Refuse to replace the user's own files. `photo_set` is None until a video's frames are saved."""
        output, form = self.output, self.form
        if photo_set and not self._video:
            self._require_other_input(photo_set)
        wanted = [
            SUMMARY,
            *form.files,
            *form.pair_files(output, photo_set.names if photo_set else None, pairs),
            *self._frames(wanted=True),
        ]
        self._replaced = set(filter(output.exists, wanted))
        if self._overwrite:
            return
        foreign = sorted(name for name in self._replaced if not output.is_ours(name))
        present = list(filter(output.exists, form.appended_files))
        if present and not form.recognises(output):
            foreign = present + foreign
        if foreign:
            more = f" (and {len(foreign) - 1} more)" if len(foreign) > 1 else ""
            raise InputError(
                f"{output.folder / foreign[0]}{more} exists and matchserve did not write it, or it has been changed "
                f"since; move it, choose another --out, or add --overwrite, which moves it to {BACKUPS}"
            )

    def require_unmixed(self, model: str, fingerprint: str, settings: Mapping[str, Any]) -> None:
        output, form, old = self.output, self.form, self._provenance
        new = Provenance(model, json.loads(json.dumps(settings)), self._video.digest if self._video else "")
        recorded = [name for name in output.recorded() if name != GRAPH]
        mixed = self._incompatible_files(new, recorded)
        self._to_remove = [name for name in mixed if name not in (SUMMARY, *form.files)]
        if old.video == UNKNOWN_VIDEO:
            self._to_remove += [name for name in recorded if name.startswith(f"{FRAMES}/")]
        # What is recorded of the formats holds only as long as any of their files stay.
        staying = sorted(set(recorded).difference(mixed))
        builds, options = (old.builds, old.options) if staying else ({}, {})

        own = list(filter(form.owns, staying))
        self.is_outdated = bool(own) and builds.get(form.name) != fingerprint
        if self.is_outdated or (builds and fingerprint not in builds.values()):
            self._progress.note(
                f"{output.folder} holds results of another build of {model}, or of an earlier matchserve: recomputing"
            )
        if self.is_outdated:
            # Left in place, a pair's file would pass for a new one.
            pair_files = [name for name in own if name not in (*form.files, *form.appended_files)]
            self._to_back_up = self._not_replaced(pair_files)
            self._to_remove += pair_files
        if self._overwrite:
            self._to_back_up += form.appended_files
            self.is_outdated = False

        new = replace(new, options={**options, form.name: form.options})
        self._finished = replace(new, builds={**builds, form.name: fingerprint})
        self._provenance = replace(new, builds={**builds, form.name: "" if self.is_outdated else fingerprint})

    def _incompatible_files(self, new: Provenance, recorded: list[str]) -> list[str]:
        """The files that cannot stay beside this run's. Without --overwrite, it must replace every one."""
        form, old = self.form, self._provenance
        other_frames = sorted(set(self._frames(wanted=False)).intersection(recorded))
        differences = [*old.differences(new), *["another --every"] * bool(other_frames)]
        other_options = list(changed_options(old.options.get(form.name, form.options), form.options))
        mixed = recorded if differences else list(filter(form.owns, recorded)) if other_options else []
        folder, described = self.output.folder, ", ".join(differences + other_options)
        if (left := self._not_replaced(mixed)) and not self._overwrite:
            raise InputError(
                f"{folder} holds results of {described}, such as {(other_frames or left)[0]}; "
                "run it as before, choose another --out, or add --overwrite to replace them"
            )
        if mixed:
            self._progress.note(f"Replacing the results of {described} in {folder}")
        return mixed

    def _not_replaced(self, names: Sequence[str]) -> list[str]:
        # Which pairs a video gives is not known yet.
        return [name for name in names if self._video or name not in self._replaced]

    def clear(self) -> None:
        removed, aside, self._to_remove, self._to_back_up = self._to_remove, self._to_back_up, [], []
        if removed or aside:
            self.output.remove([SUMMARY, *self.form.files])
        self.output.back_up(aside)
        self.output.remove(removed)
        self.output.store.set_provenance(self._provenance)

    def finish(self) -> None:
        self.output.store.set_provenance(self._finished)

    def _frames(self, *, wanted: bool) -> list[str]:
        if not self._video:
            return []
        if (self.output.folder / FRAMES).is_file():
            raise InputError(f"{self.output.folder / FRAMES} is a file, where frames go; choose another --out")
        every = self._video.every
        return [name for name, number in numbered_frames(self.output.folder).items() if (number % every == 0) == wanted]

    def _require_other_input(self, photo_set: PhotoSet) -> None:
        folder = self.output.folder
        if frames := {(folder / name).resolve() for name in self.output.recorded() if name.startswith(f"{FRAMES}/")}:
            for name in photo_set.names:
                if photo_set.path(name).resolve() in frames:
                    raise InputError(
                        f"{photo_set.path(name)} is a frame that a run into {folder} saved; "
                        "give the video, or choose another --out"
                    )
