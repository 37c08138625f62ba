"""What is asked of pycolmap itself: its camera models, and its verification of a pair."""

import signal
import threading
from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from matchserve.extras import needing
from matchserve.interop.colmap_database import Camera

with needing("colmap", "writing a COLMAP database"):
    import pycolmap

__all__ = ["pycolmap"]

# Importing pycolmap hands SIGTERM to its logger, which would end the program without letting it clear up.
if threading.current_thread() is threading.main_thread():
    signal.signal(signal.SIGTERM, signal.getsignal(signal.SIGTERM) or signal.SIG_DFL)

# Each model's parameters stand between commas.
MODELS = {
    name: pycolmap.Camera(model=name).params_info for name in pycolmap.CameraModelId.__members__ if name != "INVALID"
}
DEFAULT_MODEL = "SIMPLE_RADIAL"
# Without a focal length, COLMAP starts from this many times the long side.
FOCAL_FACTOR = 1.2

# COLMAP accepts a match within this many pixels of the pair's geometry.
COLMAP_PIXELS: float = pycolmap.TwoViewGeometryOptions().ransac.max_error
# It draws this many samples even if the first few leave no doubt.
COLMAP_FEWEST_TRIALS: int = pycolmap.TwoViewGeometryOptions().ransac.min_num_trials


def known_camera(model: str, size: tuple[int, int], params: Sequence[float]) -> Camera:
    return Camera(int(pycolmap.CameraModelId.__members__[model]), *size, np.asarray(params, "<f8").tobytes(), 1)


def guessed_camera(model: str, size: tuple[int, int], focal: float = 0.0) -> Camera:
    """With the principal point in the middle and no distortion. A `focal` of 0 is unknown."""
    # pycolmap 4 renamed this.
    create = getattr(pycolmap.Camera, "create_from_model_id", None) or pycolmap.Camera.create
    model_id = pycolmap.CameraModelId.__members__[model]
    params = create(1, model_id, focal or FOCAL_FACTOR * max(size), *size).params
    return Camera(int(model_id), *size, np.asarray(params, "<f8").tobytes(), int(focal > 0))


def for_pycolmap(camera_id: int, camera: Camera) -> pycolmap.Camera:
    return pycolmap.Camera(
        camera_id=camera_id,
        model=pycolmap.CameraModelId(camera.model),
        width=camera.width,
        height=camera.height,
        params=np.frombuffer(camera.params, "<f8"),
        has_prior_focal_length=bool(camera.prior_focal_length),
    )


def two_view_geometry(
    cameras: Sequence[pycolmap.Camera],
    keypoints: Sequence[NDArray[Any]],
    matches: NDArray[Any],
    pixels: float = COLMAP_PIXELS,
    fewest_trials: int = COLMAP_FEWEST_TRIALS,
) -> pycolmap.TwoViewGeometry:
    """As COLMAP's own matcher verifies a pair. The keypoints are in COLMAP's coordinates."""
    options = pycolmap.TwoViewGeometryOptions()
    # With a seed, a resumed run writes the same database as an unbroken one.
    options.ransac.random_seed, options.ransac.max_error, options.ransac.min_num_trials = 0, pixels, fewest_trials
    return pycolmap.estimate_two_view_geometry(
        cameras[0], keypoints[0], cameras[1], keypoints[1], matches.astype(np.uint32), options
    )
