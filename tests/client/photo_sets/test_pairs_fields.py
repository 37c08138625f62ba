"""Fields are hard: bare ones are faint, and over rows of crops small previews give false angles."""

import shutil

import numpy as np
import pytest
from PIL import Image, ImageEnhance

from matchserve.photo_sets.rotation.angles import wrapped
from support.in_process import matchserve_here
from support.sets import index_of, summary_of

MODEL = "lightglue-aliked"


# Its pairs of 4,096 keypoints take three minutes of two cores, which other tests share.
@pytest.mark.timeout(1200)
def test_a_photo_with_no_sure_angle_gets_one_at_full_size(builds, data, out, tmp_path):
    """The aircraft turned by 130 degrees between the second and third, which overlap only at an edge."""
    names = [f"IMG_{number:04}.jpg" for number in (450, 455, 456, 457, 458)]
    (folder := tmp_path / "photos").mkdir()
    for name in names:
        shutil.copyfile(data / "sets/seneca/images" / name, folder / name)
    which = f"--model={MODEL}", "--repository", builds.of(MODEL).repository
    result = matchserve_here("pairs", folder, "--similar=1", "--out", out, *which)
    assert result.returncode == 0, result.stderr
    angles = summary_of(out)["angles"]
    assert abs(wrapped(angles[names[2]] - angles[names[1]] - 130)) <= 15


def test_faint_ground_fills_the_count_of_keypoints(builds, data, out, tmp_path):
    """One small part has contrast, since with no keypoint over its threshold ALIKED would lower that itself."""
    (folder := tmp_path / "photos").mkdir()
    with Image.open(data / "sets/seneca/images/IMG_0447.jpg") as photo:
        faint = ImageEnhance.Contrast(photo).enhance(0.05)
        faint.paste(photo.crop((300, 300, 340, 340)), (300, 300))
    for name, left in ("a.png", 0), ("b.png", 200):
        faint.crop((left, 0, left + 640, 480)).save(folder / name)
    which = f"--model={MODEL}", "--repository", builds.of(MODEL).repository, "--max-keypoints=512", "--rotation=none"

    def matches(output, *options):
        result = matchserve_here("pairs", folder, "--exhaustive", "--out", output, *which, *options)
        assert result.returncode == 0, result.stderr
        with np.load(index_of(output)["a.png", "b.png"]) as pair:
            return len(pair["keypoints0"]), summary_of(output)["matches"]

    (count, ours), (authors_count, authors) = matches(out), matches(tmp_path / "authors", "--keypoint-threshold=0.2")
    assert (count, authors_count < 256) == (512, True)
    assert ours > 2 * authors
