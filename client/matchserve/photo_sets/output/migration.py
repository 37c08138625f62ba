"""Migrates a folder of store version 1, which recorded its files by name alone."""

import contextlib
import json
import zipfile
from collections.abc import Container
from pathlib import Path

import numpy as np

from matchserve.photo_sets.formats.npz import ENDING
from matchserve.photo_sets.inputs.frames import FRAMES, numbered_frames
from matchserve.photo_sets.output.folder import OutputFolder, file_digest
from matchserve.photo_sets.output.overwriting import SUMMARY
from matchserve.photo_sets.output.provenance import UNKNOWN_VIDEO, Provenance
from matchserve.photo_sets.output.store import keypoints_digest
from matchserve.photo_sets.progress import Progress

# These are added to, and known by the keypoints in them.
APPENDED_FILES = ("database.db", "features.h5", "matches.h5")


def migrate_version_1(output: OutputFolder, progress: Progress) -> None:
    """Nobody can tell whether the files have been changed, so each is copied before it counts as ours."""
    named = output.store.version_1_outputs()
    if not named:
        return
    # A run that failed at its start has named files that it never wrote.
    known = output.store.ids_by_keypoints()
    names = [*named, *(path.name for path in output.folder.glob(f"*{ENDING}") if _holds(path, known))] if known else []
    has_frames = FRAMES in named and (output.folder / FRAMES).is_dir()
    names += numbered_frames(output.folder) if has_frames else ()
    names = [name for name in names if (output.folder / name).is_file() and not name.endswith(("-wal", "-shm"))]
    output.back_up(names, copy=True)
    for name in names:
        output.record(name, "" if name in APPENDED_FILES else file_digest(output.folder / name))

    video = UNKNOWN_VIDEO if has_frames else ""
    provenance = Provenance(video=video)
    with contextlib.suppress(OSError, ValueError, KeyError, TypeError):
        summary = json.loads((output.folder / SUMMARY).read_bytes())
        # Results of an unknown video are replaced like those of another build.
        builds = {} if has_frames else {summary["format"]: summary["fingerprint"]}
        provenance = Provenance(summary["model"], dict(summary["settings"]), video, builds)
    output.store.set_provenance(provenance)
    output.store.forget_version_1_outputs()
    if names:
        progress.note(f"Adopting the files of an earlier matchserve in {output.folder}, with a copy in {output.backup}")
    # What this run moves aside later may differ from these copies.
    output.backup = None


def _holds(path: Path, known: Container[bytes]) -> bool:
    """Whether a pair's file has keypoints from the store."""
    try:
        with np.load(path) as arrays:
            return all(keypoints_digest(arrays[f"keypoints{side}"]) in known for side in (0, 1))
    except (OSError, ValueError, KeyError, TypeError, EOFError, zipfile.BadZipFile):
        return False
