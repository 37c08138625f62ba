"""From hloc's two files to a verified database, with the settings of its reconstruction.py."""

from pathlib import Path

import h5py
import numpy as np
import pycolmap

from sfm.worker import Message, serve

VERIFICATION = {"ransac": {"max_num_trials": 20000, "min_inlier_ratio": 0.1}}


def do(job: Message) -> Message:
    out = Path(job["out"])
    path = out / "database.db"
    pycolmap.Database.open(path).close()
    pycolmap.import_images(path, job["images"], pycolmap.CameraMode.AUTO, job["names"])
    with (
        pycolmap.Database.open(path) as database,
        h5py.File(out / "features.h5") as features,
        h5py.File(out / "matches.h5") as matches,
    ):
        ids = {image.name: image.image_id for image in database.read_all_images()}
        for name, image_id in ids.items():
            database.write_keypoints(image_id, features[name]["keypoints"][()].astype(np.float32) + 0.5)
        for pair in job["pairs"]:
            partners = matches["/".join(name.replace("/", "-") for name in pair)]["matches0"][()]
            matched = np.flatnonzero(partners >= 0)
            database.write_matches(*map(ids.get, pair), np.column_stack([matched, partners[matched]]).astype(np.uint32))
    (out / "pairs.txt").write_text("".join(f"{first} {second}\n" for first, second in job["pairs"]))
    pycolmap.verify_matches(path, out / "pairs.txt", VERIFICATION)
    return {}


if __name__ == "__main__":
    serve(do)
