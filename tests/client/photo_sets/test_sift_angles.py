"""The angles that SIFT measures where previews give none."""

import numpy as np
import pytest
from PIL import Image

from matchserve.photo_sets.inputs.photo_set import PhotoSet
from matchserve.photo_sets.rotation.angles import wrapped
from matchserve.photo_sets.rotation.sift_angles import FREE_TRIES, SiftAngles
from matchserve.results import View
from support.sets import save_aerial

SIZE = 288, 224
AS_STORED = View(SIZE, np.eye(2, 3))


def angles_in(folder, pairs, views=None, masks=None):
    names = list({name: None for pair in pairs for name in pair})
    views = dict.fromkeys(names, AS_STORED) | (views or {})
    return dict(SiftAngles(PhotoSet(folder, names, masks=masks or {})).between(pairs, views))


@pytest.fixture
def ground(tmp_path, greys):
    Image.fromarray(greys[0]).crop((200, 100, 488, 324)).save(tmp_path / "a.png")
    return Image.open(tmp_path / "a.png")


@pytest.mark.parametrize("degrees", np.random.default_rng(0).integers(-180, 180, 6).tolist())
def test_any_angle_is_found_in_one_try(tmp_path, ground, degrees):
    ground.rotate(degrees, Image.Resampling.BICUBIC).save(tmp_path / "b.png")
    (angle,) = angles_in(tmp_path, [("a.png", "b.png")]).values()
    assert angle.is_sure
    assert abs(wrapped(angle.degrees - degrees)) < 2


def test_the_angle_is_between_the_views_also_of_a_large_photo(tmp_path, ground):
    ground.resize((6 * SIZE[0], 6 * SIZE[1])).rotate(180).save(tmp_path / "b.png")
    upside_down = View(SIZE, np.array([[-6.0, 0, 6 * SIZE[0]], [0, -6, 6 * SIZE[1]]]))
    (angle,) = angles_in(tmp_path, [("a.png", "b.png")], {"b.png": upside_down}).values()
    assert angle.is_sure
    assert abs(angle.degrees) < 2


def test_a_masked_part_has_no_say(tmp_path, ground):
    """Two thirds of the second photo stay in place, as a car's bonnet does."""
    turned = ground.rotate(180)
    turned.paste(ground.crop((0, 0, 192, SIZE[1])))
    turned.save(tmp_path / "b.png")
    Image.fromarray(np.tile(np.arange(SIZE[0]) >= 192, (SIZE[1], 1))).save(tmp_path / "mask.png")
    pair = "a.png", "b.png"
    assert abs(angles_in(tmp_path, [pair])[pair].degrees) < 2
    assert abs(angles_in(tmp_path, [pair], masks={"b.png": tmp_path / "mask.png"})[pair].degrees) > 178


def test_a_blank_photo_and_an_unreadable_one_have_no_angle(tmp_path, ground):
    Image.new("L", SIZE).save(tmp_path / "blank.png")
    (tmp_path / "text.png").write_text("no picture")
    found = angles_in(tmp_path, [("a.png", "blank.png"), ("text.png", "a.png")])
    assert [angle.support for angle in found.values()] == [0, 0]


def test_it_gives_up_only_where_pairs_fail(tmp_path, greys):
    for index in range(12):
        save_aerial(tmp_path / f"{index}.jpg", greys[0], (300, 210), 30 * index, SIZE)
        Image.new("L", SIZE).save(tmp_path / f"{index}.png")
    good, bad = ([(f"{a}.{kind}", f"{b}.{kind}") for a in range(12) for b in range(a)] for kind in ("jpg", "png"))
    assert len(angles_in(tmp_path, good)) == len(good) == 66
    assert FREE_TRIES <= len(angles_in(tmp_path, bad)) < 50
