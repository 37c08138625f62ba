"""Masks, given turns and a model's description, by every route to a real server."""

import io

import cv2
import numpy as np
import pytest
import tritonclient.grpc
from PIL import Image

from matchserve import InputError
from matchserve.errors import BadImage
from matchserve_builder.families import PRESETS
from support.image_files import encoded
from support.plain import RemoteClient, file_tensor, inputs_of


@pytest.fixture(scope="module")
def disc(small):
    return cv2.circle(np.zeros_like(small[0]), (190, 100), 70, 1, cv2.FILLED)


def saved(image, kind="PNG", **options):
    (Image.fromarray(image) if isinstance(image, np.ndarray) else image).save(file := io.BytesIO(), kind, **options)
    return file.getvalue()


def inside(mask, keypoints):
    x, y = np.rint(keypoints).astype(int).T
    return mask[y, x] > 0


def test_every_form_of_a_mask_gives_the_same_keypoints(client, url, small, disc, tmp_path):
    white, zeros = disc * 255, disc * 0
    palette = Image.fromarray(1 - disc)
    palette.putpalette([255, 255, 255, 0, 0, 0])
    (path := tmp_path / "mask.png").write_bytes(saved(white))
    forms = {
        "booleans": disc > 0,
        "floats with a batch axis": disc[None, None] * 0.01,
        "path": path,
        "one bit": saved(disc > 0),
        "small labels in 16 bits": saved(disc * np.arange(1, 64001, 200, dtype=np.uint16)),
        "faint blue in 16 bits": cv2.imencode(".png", np.dstack([disc, zeros, zeros]).astype(np.uint16))[1].tobytes(),
        "palette": saved(palette),
        "Pillow's palette": palette,
        "opaque": saved(np.dstack([white, white, white, zeros + 255])),
        "white on transparent white": saved(np.dstack([zeros + 255, white])),
        "JPEG": saved(white, "JPEG"),
        "float TIFF": saved(disc * np.float32(1e-3), "TIFF"),
        "with EXIF": encoded(white, "PNG", orientation=3),
    }
    expected = client.extract(small[0], "sift", mask=disc, max_keypoints=40).keypoints
    assert len(expected) == 40
    assert inside(disc, expected).all()
    assert not inside(disc, client.extract(small[0], "sift", max_keypoints=40).keypoints).all()
    for name, mask in forms.items():
        assert np.array_equal(client.extract(small[0], "sift", mask=mask, max_keypoints=40).keypoints, expected), name
    with RemoteClient(url) as remote:
        assert np.array_equal(remote.extract(small[0], "sift", mask=path, max_keypoints=40).keypoints, expected)
    with tritonclient.grpc.InferenceServerClient(url) as plain:
        inputs = inputs_of({"image": file_tensor(saved(small[0])), "mask": file_tensor(saved(white))})
        answer = plain.infer("sift~direct", inputs, parameters={"max_keypoints": 40, "turns": 0})
    assert np.array_equal(answer.as_numpy("keypoints")[0], expected)


def test_each_image_of_a_pair_has_its_own_mask(client, small, disc):
    matches = client.match(*small, "superglue-outdoor", max_keypoints=64, mask0=disc, mask1=1 - disc, rotation="none")
    assert (len(matches.keypoints0), len(matches.keypoints1)) == (64, 64)
    assert inside(disc, matches.keypoints0).all()
    assert not inside(disc, matches.keypoints1).any()


def test_a_bad_mask_is_named(client, small, disc, tmp_path):
    (path := tmp_path / "cut.png").write_bytes(saved(small[0])[:2000])
    faults = [
        (b"junk", "mask1", "is not an image"),
        (path, str(path), "is truncated"),
        (tmp_path / "none.png", str(tmp_path / "none.png"), "does not exist"),
        (disc.T, "mask1", "is 216x320, and its image is stored as 320x216.*EXIF"),
        (disc * np.nan, "mask1", "has NaN"),
        (disc[0], "mask1", r"has shape \(320,\)"),
        (saved(np.dstack([disc * 0, disc * 255])), "mask1", "could mean either part"),
        (5, "mask1", "has type int"),
    ]
    for mask, label, problem in faults:
        with pytest.raises(BadImage, match=problem) as caught:
            client.match(*small, "sift", mask0=disc, mask1=mask)
        assert caught.value.image == label


@pytest.mark.parametrize("resize", [None, (200, 120)])
def test_turns_give_the_features_of_the_turned_pixels(client, small, disc, resize):
    settings = {"model": "sift", "max_keypoints": 50, "resize": resize, "resize_filter": "linear"}
    expected = client.extract(np.rot90(small[0]), mask=np.rot90(disc), **settings)
    tagged = encoded(small[0], "PNG", orientation=3)
    for image, turning in (small[0], {"turns": 1}), (tagged, {"turns": 3}), (tagged, {"turns": 1, "ignore_exif": True}):
        found = client.extract(image, mask=disc, **turning, **settings)
        assert (found.image_size, found.view.size) == ((320, 216), expected.view.size)
        assert np.array_equal(found.descriptors, expected.descriptors)
        np.testing.assert_allclose(found.keypoints, expected.keypoints[:, ::-1] * (-1, 1) + (319, 0), atol=1e-3)
    with pytest.raises(InputError, match="turns is '90'; give the number of quarter turns"):
        client.extract(small[0], "sift", turns=90)


def test_a_model_describes_itself(client, small):
    sift, superglue = client.describe("sift"), client.describe("superglue-indoor")
    assert (sift.extractor, sift.descriptor_width, sift.needs_turning, sift.reads_scores) == ("sift", 128, False, False)
    assert (superglue.extractor, superglue.needs_turning, superglue.reads_scores) == ("superpoint", True, True)
    assert (sift.keypoint_limit, sift.max_keypoints) == (8192, PRESETS["sift"].defaults.max_keypoints)
    assert (sift.name, sift.fingerprint) == client.identify("sift")
    assert superglue.takes_masks
