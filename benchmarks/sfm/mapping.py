"""`python -m sfm.mapping DATABASE CAMERAS SEED` runs pycolmap's mapper on one thread, and prints figures as JSON."""

import json
import math
import shutil
import sys
import tempfile
from itertools import combinations
from pathlib import Path

import numpy as np
import pycolmap

from matchserve.photo_sets.evaluation.metrics import pose_auc

AUC_DEGREES = (1, 3, 5)
# Each photo's camera_from_world, as a 4x4 matrix.
Poses = dict[str, np.ndarray]


def read_cameras(path: Path) -> tuple[dict[str, np.ndarray], Poses]:
    """Each photo's 3x3 intrinsics, and its pose. A line holds a name and then both."""
    lines = [line.split() for line in path.read_text().splitlines() if line.strip() and not line.startswith("#")]
    intrinsics = {name: np.array(numbers[:9], float).reshape(3, 3) for name, *numbers in lines}
    return intrinsics, {name: np.array(numbers[9:], float).reshape(4, 4) for name, *numbers in lines}


def calibrate(path: str, intrinsics: dict[str, np.ndarray]) -> None:
    """The mapper never moves a principal point, and a guessed one would cost more accuracy than any matcher does."""
    with pycolmap.Database.open(path) as database:
        for image in database.read_all_images():
            (fx, _, cx), (_, fy, cy), _ = intrinsics[image.name]
            camera = database.read_camera(image.camera_id)
            camera.model, camera.has_prior_focal_length = pycolmap.CameraModelId.PINHOLE, True
            # COLMAP puts (0, 0) at the corner of the first pixel.
            camera.params = [fx, fy, cx + 0.5, cy + 0.5]
            database.update_camera(camera)


def pose_errors(found: Poses, truth: Poses) -> list[float]:
    """For every pair, the worse of its rotation and direction of travel in degrees. Infinite if a photo is missing."""

    def error(first: str, second: str) -> float:
        if first not in found or second not in found:
            return math.inf
        ours, true = (poses[second] @ np.linalg.inv(poses[first]) for poses in (found, truth))
        turn = ours[:3, :3].T @ true[:3, :3]
        # Sines as well as cosines, since near zero an arccosine magnifies the rounding in the true poses.
        rotation = math.atan2(np.linalg.norm(turn - turn.T) / math.sqrt(2), np.trace(turn) - 1)
        travel = math.atan2(np.linalg.norm(np.cross(ours[:3, 3], true[:3, 3])), ours[:3, 3] @ true[:3, 3])
        return math.degrees(max(rotation, travel))

    return [error(*pair) for pair in combinations(truth, 2)]


def reconstruct(database: Path, cameras: Path, seed: int) -> dict[str, float]:
    """All but `in_any_model` describe the largest model."""
    pycolmap.set_random_seed(seed)
    options = {"num_threads": 1, "random_seed": seed, "extract_colors": False}
    intrinsics, truth = read_cameras(cameras) if cameras.is_file() else ({}, {})
    with tempfile.TemporaryDirectory() as scratch:
        # COLMAP writes to a database that it opens, and other seeds are reading this one.
        copy = shutil.copy(database, scratch)
        if intrinsics:
            calibrate(copy, intrinsics)
            options |= {"ba_refine_focal_length": False, "mapper": {"abs_pose_refine_focal_length": False}}
        models = pycolmap.incremental_mapping(copy, scratch, scratch, options).values()
    largest = max(models, key=lambda model: model.num_reg_images(), default=pycolmap.Reconstruction())
    figures = {
        "registered": largest.num_reg_images(),
        "in_any_model": len({image_id for model in models for image_id in model.reg_image_ids()}),
        "points": largest.num_points3D(),
        "track_length": largest.compute_mean_track_length(),
    }
    if truth:
        images = map(largest.image, largest.reg_image_ids())
        found = {image.name: np.vstack([image.cam_from_world().matrix(), [0, 0, 0, 1]]) for image in images}
        errors = pose_errors(found, truth)
        figures |= {f"auc_{limit}": 100 * pose_auc(errors, limit) for limit in AUC_DEGREES}
    return figures


if __name__ == "__main__":
    print(json.dumps(reconstruct(Path(sys.argv[1]), Path(sys.argv[2]), int(sys.argv[3]))))
