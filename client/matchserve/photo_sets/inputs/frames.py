"""The names of a video's frames in an output folder, and how to tell them from photos."""

import re
from pathlib import Path

from matchserve.photo_sets.output.store import STORE, has_frames

FRAMES = "frames"
FRAME_NAME = re.compile(r"(\d{6,})\.jpg")


def frame_name(number: int) -> str:
    return f"{number:06}.jpg"


def numbered_frames(out: Path) -> dict[str, int]:
    """The number of each file that is named like a frame, whoever wrote it, by its path from `out`."""
    found = (FRAME_NAME.fullmatch(path.name) for path in (out / FRAMES).glob("*.jpg"))
    return {f"{FRAMES}/{name[0]}": int(name[1]) for name in found if name}


def saved_frames(folder: Path) -> set[str]:
    """The files that a run saved there, if this is the frames folder of any run."""
    folder = folder.resolve()
    recorded = folder.name == FRAMES and has_frames(folder.parent / STORE)
    return {Path(name).name for name in numbered_frames(folder.parent)} if recorded else set()
