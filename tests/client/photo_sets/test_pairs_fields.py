"""Over rows of crops, small previews give false angles as readily as true ones."""

import shutil

import pytest

from matchserve.photo_sets.rotation.angles import wrapped
from support.in_process import matchserve_here
from support.sets import summary_of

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
