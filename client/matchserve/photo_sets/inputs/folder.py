"""Finds the photos under a folder. A photo's name is its path from there, with forward slashes."""

import os
from collections import Counter
from pathlib import Path

from matchserve.errors import InputError
from matchserve.photo_sets.inputs.frames import saved_frames
from matchserve.photo_sets.inputs.name_order import in_natural_order
from matchserve.photo_sets.progress import Progress

USUAL_SUFFIXES = (".jpg", ".jpeg", ".jpe", ".jfif", ".png", ".tif", ".tiff", ".webp", ".bmp", ".pgm", ".ppm", ".pnm")
SUFFIXES = (*USUAL_SUFFIXES, ".mpo", ".heic", ".heif", ".hif")
# Besides hidden files, these hold what looks like photos: macOS's metadata in a zip file, and Synology's thumbnails.
CLUTTER = ("__MACOSX", "@eaDir")


def find_photos(folder: Path, progress: Progress) -> list[str]:
    """In the order that a person would put them, with frame2 before frame10."""
    names, others = [], Counter[str]()
    visited = {folder.resolve()}

    def unreadable(error: OSError) -> None:
        progress.skip(Path(error.filename).relative_to(folder).as_posix(), f"cannot be listed ({error.strerror})")

    for place, folders, files in os.walk(folder, onerror=unreadable, followlinks=True):
        wanted = sorted(filter(_is_wanted, folders))
        folders.clear()
        for name in wanted:
            # A link may lead back up the tree.
            if (target := Path(place, name).resolve()) not in visited:
                visited.add(target)
                folders.append(name)
        # Frames that are asked for by their own folder are wanted.
        if frames := saved_frames(Path(place)) if Path(place) != folder else set():
            progress.note(f"Ignoring the {len(frames)} frames that matchserve saved in {place}")
        for path in (Path(place, name) for name in filter(_is_wanted, files) if name not in frames):
            if path.suffix.lower() in SUFFIXES:
                names.append(path.relative_to(folder).as_posix())
            else:
                others[path.suffix.lower() or "no suffix"] += 1

    ignored = ", ".join(f"{count} with {suffix}" for suffix, count in others.most_common(5))
    if len(names) < 2:
        raise InputError(
            f"{folder} holds {'one photo' if names else 'no photos'}{f' (other files: {ignored})' if others else ''}; "
            "give a folder with at least two JPEG, PNG, TIFF, WebP, HEIC, BMP or PGM/PPM files"
        )
    if others:
        progress.note(f"Ignoring files that are not photos in a format that matchserve reads: {ignored}")
    return in_natural_order(names)


def _is_wanted(name: str) -> bool:
    return not name.startswith(".") and name not in CLUTTER
