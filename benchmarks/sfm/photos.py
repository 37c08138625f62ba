"""The folders of photos that the benchmark makes for itself."""

import shutil
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
from PIL import Image, JpegImagePlugin

# The share of a side that may be cut from each edge.
LARGEST_MARGIN = 0.08


def put_together(sets: Sequence[Path], folder: Path) -> None:
    for one in sets:
        shutil.copytree(one / "images", folder / one.name, copy_function=shutil.copyfile)
        (folder / one.name).chmod(0o700)


def make_camera_files(sources: Sequence[Path], count: int, folder: Path) -> None:
    """Different crops at the full size, with the camera's own quantisation, sampling and EXIF."""

    def make(index: int) -> None:
        with Image.open(sources[index % len(sources)]) as source:
            margins = np.random.default_rng(index).uniform(0, LARGEST_MARGIN) * np.array(source.size) * 2
            corner = np.random.default_rng([index, 1]).uniform(0, margins)
            crop = source.resize(source.size, box=(*corner, *(corner + source.size - margins)))
            coding = {"qtables": source.quantization, "subsampling": JpegImagePlugin.get_sampling(source)}
            crop.save(folder / f"{index:04}.jpg", exif=source.info.get("exif", b""), restart_marker_rows=1, **coding)

    folder.mkdir()
    with ThreadPoolExecutor() as pool:
        list(pool.map(make, range(count)))
