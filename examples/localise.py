"""Find where new photos were taken in a reconstruction. Options that are not listed here go to `matchserve pairs`."""

import argparse
import json
import subprocess
import sys
from pathlib import Path

import numpy as np
import pycolmap

# A pose with fewer inliers may be chance.
FEWEST_INLIERS = 30

parser = argparse.ArgumentParser(description=__doc__, allow_abbrev=False)
parser.add_argument("photos", type=Path, help="the photos that were reconstructed")
parser.add_argument("queries", type=Path, help="the new photos")
parser.add_argument("scene", type=Path, help="the folder with their database.db")
parser.add_argument("--reconstruction", type=Path, help="default: SCENE/sparse/0")
options, others = parser.parse_known_args()
reconstruction = pycolmap.Reconstruction(options.reconstruction or options.scene / "sparse" / "0")

matching = [sys.executable, "-m", "matchserve_cli", "pairs", options.photos, "--queries", options.queries]
if status := subprocess.call([*matching, "--similar", "10", "--format", "colmap", "--out", options.scene, *others]):
    raise SystemExit(status)


def localise(database: pycolmap.Database, name: str) -> dict | None:
    query = database.read_image_with_name(name)
    # Each match with a keypoint that the reconstruction has triangulated ties a keypoint of the query to a 3D point.
    ties = set()
    for image in reconstruction.images.values():
        if database.exists_matches(query.image_id, image.image_id):
            for own, other in database.read_matches(query.image_id, image.image_id).tolist():
                if (point := image.point2D(other)).has_point3D():
                    ties.add((own, point.point3D_id))
    if len(ties) < FEWEST_INLIERS:
        return None
    indices, point_ids = zip(*sorted(ties), strict=True)
    points2d = database.read_keypoints(query.image_id)[list(indices), :2]
    points3d = np.array([reconstruction.point3D(point_id).xyz for point_id in point_ids])

    # The mapper has calibrated the cameras that it used. Another one's focal length may be only a guess.
    is_calibrated = reconstruction.exists_camera(query.camera_id)
    camera = reconstruction.camera(query.camera_id) if is_calibrated else database.read_camera(query.camera_id)
    is_guess = not (is_calibrated or camera.has_prior_focal_length)
    pose = pycolmap.estimate_and_refine_absolute_pose(
        points2d, points3d, camera, {"estimate_focal_length": is_guess}, {"refine_focal_length": is_guess}
    )
    return pose if pose and pose["num_inliers"] >= FEWEST_INLIERS else None


lines = []
with pycolmap.Database.open(options.scene / "database.db") as database:
    for name in json.loads((options.scene / "run.json").read_text())["queries"]:
        if (pose := localise(database, name)) is None:
            print(f"{name}: not localised")
            continue
        camera_from_world = pose["cam_from_world"]
        print(f"{name}: {pose['num_inliers']} inliers, at {camera_from_world.inverse().translation.round(3)}")
        x, y, z, w = camera_from_world.rotation.quat
        lines.append(" ".join(map(str, [name, w, x, y, z, *camera_from_world.translation])) + "\n")
(options.scene / "poses.txt").write_text("".join(lines), "utf-8")
print(f"Saved {options.scene / 'poses.txt'}: NAME QW QX QY QZ TX TY TZ, from the world to the camera")
