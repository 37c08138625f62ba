"""Finds the photos under a folder."""

import os
from collections import Counter
from collections.abc import Iterable
from pathlib import Path

from matchserve.errors import InputError
from matchserve.photo_sets.inputs.frames import saved_frames
from matchserve.photo_sets.inputs.name_order import in_natural_order
from matchserve.photo_sets.progress import Progress

USUAL_SUFFIXES = (".jpg", ".jpeg", ".jpe", ".jfif", ".png", ".tif", ".tiff", ".webp", ".bmp", ".pgm", ".ppm", ".pnm")
SUFFIXES = (*USUAL_SUFFIXES, ".mpo", ".heic", ".heif", ".hif")
# Besides hidden files, these hold what looks like photos: macOS's metadata in a zip file, and Synology's thumbnails.
CLUTTER = ("__MACOSX", "@eaDir")


def find_photos(folder: Path, progress: Progress, leaving_out: Iterable[Path] = (), fewest: int = 2) -> list[str]:
    """Their names in the order that a person would put them. `leaving_out` has files and folders that hold none."""
    names, others = [], Counter[str]()
    visited = {folder.resolve(), *(path.resolve() for path in leaving_out)}
    left_out_names = {path.name for path in visited}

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
            if path.name in left_out_names and path.resolve() in visited:
                continue
            if path.suffix.lower() in SUFFIXES:
                names.append(path.relative_to(folder).as_posix())
            else:
                others[path.suffix.lower() or "no suffix"] += 1

    ignored = ", ".join(f"{count} with {suffix}" for suffix, count in others.most_common(5))
    if len(names) < fewest:
        raise InputError(
            f"{folder} holds {'one photo' if names else 'no photos'}{f' (other files: {ignored})' if others else ''}; "
            f"give a folder with {fewest} or more JPEG, PNG, TIFF, WebP, HEIC, BMP or PGM/PPM files"
        )
    if others:
        progress.note(f"Ignoring files that are not photos in a format that matchserve reads: {ignored}")
    return in_natural_order(names)


def find_queries(folder: Path, set_folder: Path, progress: Progress, leaving_out: Iterable[Path]) -> dict[str, Path]:
    """Each query's file. One outside the set's folder is named as if its own folder were in there."""
    if not folder.is_dir():
        raise InputError(f"{folder} is not a folder; give --queries the one that holds the new photos")
    if folder.resolve() == set_folder.resolve():
        raise InputError(f"{folder} is the set's own folder; give --queries another one, which may be inside it")
    prefix = Path(os.path.relpath(folder, set_folder))
    if prefix.parts[0] == os.pardir:
        prefix = Path(Path(os.path.abspath(folder)).name)  # noqa: PTH100 - a link keeps its own name
    names = find_photos(folder, progress, [set_folder, *leaving_out], fewest=1)
    return {(prefix / name).as_posix(): folder / name for name in names}


def _is_wanted(name: str) -> bool:
    return not name.startswith(".") and name not in CLUTTER
