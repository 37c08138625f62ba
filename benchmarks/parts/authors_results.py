"""What every result is compared with: the authors' own code, in fp32 on the CPU. It is kept, and is not timed."""

import cv2
import numpy as np

from cases import DRONE, DRONE_VIEW, FEATURE_ARRAYS, Case
from part import Part
from support import authors
from support.compare import rescaled


def run(part: Part) -> None:
    for case in part.cases:
        if not case.reference_file(part.folder).exists():
            with part.attempt():
                _save(part, case)


def _save(part: Part, case: Case) -> None:
    extract, match, colours = {
        "superglue-outdoor": (authors.superpoint, authors.superglue, cv2.IMREAD_GRAYSCALE),
        "lightglue-disk": (authors.disk, authors.lightglue, cv2.IMREAD_COLOR_RGB),
    }[part.model]
    images = [cv2.imread(str(photo), colours) for photo in case.photos(part.folder)]
    seen = DRONE_VIEW if case == DRONE else case.size
    sides = [extract(cv2.resize(image, seen, interpolation=cv2.INTER_AREA), **case.settings) for image in images]
    if {len(side) for side in sides} != {case.keypoints}:
        raise RuntimeError(f"the photos hold too few keypoints for {case}")
    arrays = {f"{name}{index}": getattr(side, name) for index, side in enumerate(sides) for name in FEATURE_ARRAYS}
    arrays |= {f"keypoints{n}": rescaled(side.keypoints, seen, case.size).astype("f4") for n, side in enumerate(sides)}
    unfinished = part.folder / "unfinished.npz"
    np.savez(unfinished, matches0=match(*sides)["matches0"], **arrays)
    unfinished.replace(case.reference_file(part.folder))
