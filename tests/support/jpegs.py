"""JPEG files through a served model, which may decode them on the GPU."""

from functools import partial

import cv2
import numpy as np

from support.running import all_at_once


def assert_jpegs_are_read_as_libjpeg_does(client, model, photos, mode):
    """A sound file gives the same bits as its pixels, a damaged one its error, and a blank one nothing."""
    for size in (640, 480), (333, 251), (1600, 1200):
        files = [cv2.imencode(".jpg", cv2.resize(cv2.imread(str(photo)), size))[1] for photo in photos]
        expected = client.match(*(cv2.imdecode(file, mode) for file in files), model)
        first, second = (file.tobytes() for file in files)
        blank = cv2.imencode(".jpg", np.full(size[::-1], 99, np.uint8))[1].tobytes()
        others = second, second[:2000] + second[9000:], blank
        found, damaged, empty = all_at_once([partial(client.match, first, other, model) for other in others])
        assert np.array_equal(found.keypoints1, expected.keypoints1)
        assert np.array_equal(found.matching_scores0, expected.matching_scores0)
        assert len(found) > 100
        assert str(damaged).startswith("image1 is truncated")
        assert len(empty.keypoints1) == 0
