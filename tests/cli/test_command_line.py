"""`matchserve match`, as a user runs it."""

import argparse
import json

import numpy as np
import pytest
from PIL import Image

from matchserve import InputError, plot_matches
from matchserve_cli.main import COMMANDS
from matchserve_server.launch.endpoints import free_port
from support.image_files import encoded
from support.running import matchserve


def test_in_an_empty_place_it_builds_sift_and_matches(tmp_path, photos):
    result = matchserve("match", *photos, "--out", "new/matches", "--plot", "new/matches.png", cwd=tmp_path)
    assert result.returncode == 0, result.stderr
    assert "superglue-outdoor" in result.stderr
    assert (tmp_path / "model_repository/sift_features/config.pbtxt").is_file()
    with np.load(tmp_path / "new/matches") as saved:
        assert set(saved) == {"keypoints0", "keypoints1", "matches", "match_confidence"}
        assert saved["matches"].dtype == np.int64
        assert result.stdout.startswith(f"{(saved['matches'] >= 0).sum()} matches between 4096 and 4096 keypoints")
    assert Image.open(tmp_path / "new/matches.png").width == 2000

    again = matchserve("match", *photos, "--json", "--triton", "--out", "served", cwd=tmp_path)
    assert "build" not in again.stderr
    assert ("private Triton" in result.stderr, "private Triton" in again.stderr) == (False, True)
    assert (tmp_path / "served").read_bytes() == (tmp_path / "new/matches").read_bytes()
    assert result.stdout.startswith(f"{json.loads(again.stdout)['num_matches']} matches")


@pytest.mark.parametrize(
    ("typed", "resize"), [(["-1"], -1), (["400"], 400), (["320", "240"], (320, 240)), (["320x240"], (320, 240))]
)
def test_settings_reach_the_server(client, url, photos, typed, resize):
    flags = "--max-keypoints", 600, "--keypoint-threshold", 0.12, "--match-threshold", 0.4
    result = matchserve("match", "--resize", *typed, *photos, "--url", url, "--model", "sift", "--json", *flags)
    expected = client.match(
        *photos, "sift", resize=resize, max_keypoints=600, keypoint_threshold=0.12, match_threshold=0.4
    )
    assert json.loads(result.stdout) == json.loads(json.dumps(expected.to_dict()))


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["missing.jpg"], "missing.jpg does not exist"),
        (["empty.jpg"], "empty.jpg is empty"),
        (["."], ". cannot be read"),
        (["notes.txt", "--model", "sift"], "notes.txt is not an image"),
        (["b.png"], "has sift, superglue-indoor, superglue-outdoor; choose one with --model"),
        (["b.png", "--model", "superglue"], "no model 'superglue' (it has sift, "),
        (["b.png", "--max-keypoints", "9000"], "from 1 to 8192"),
        (["b.png", "--resize", "1", "2", "3"], "resize is"),
        (["b.png", "--plot", "b.png"], "would overwrite"),
        (["b.png", "--plot", "figure.doc"], ".pdf"),
        (["b.png", "--out", "."], "is a folder"),
        (["b.png", "--out", "matches.png"], "use --plot"),
        (["b.png", "--timeout", "0"], "positive number"),
        (["b.png", "--out", "b.png/matches.npz", "--model", "sift"], "cannot write"),
    ],
)
def test_bad_input_gets_one_line_and_status_2(repository, photos, tmp_path, arguments, message):
    (tmp_path / "empty.jpg").touch()
    (tmp_path / "notes.txt").write_text("not a photo")
    (tmp_path / "b.png").write_bytes(photos[1].read_bytes())
    result = matchserve("match", "--repository", repository, photos[0], *arguments, cwd=tmp_path)
    (line,) = result.stderr.splitlines()
    assert (result.returncode, result.stdout) == (2, "")
    assert message in line
    assert (tmp_path / "b.png").read_bytes() == photos[1].read_bytes()


def test_a_models_folder_is_not_taken_for_a_repository(sift_repository, photos):
    result = matchserve("match", *photos, "--repository", sift_repository / "sift")
    assert result.returncode == 2
    assert f"the folder above it, {sift_repository}" in result.stderr


def test_an_unreachable_server_gets_one_line_and_status_1(photos):
    result = matchserve("match", *photos, "--url", f"127.0.0.1:{free_port()}")
    assert result.returncode == 1
    assert result.stderr.startswith("matchserve: cannot reach")
    assert result.stderr.count("\n") == 1


@pytest.mark.parametrize("command", COMMANDS.values(), ids=COMMANDS)
def test_help_shows_every_default_and_outputs_before_tls(command):
    command.add_arguments(parser := argparse.ArgumentParser())
    with_defaults = [x for x in parser._actions if x.nargs != 0 and x.default not in (None, [])]
    assert [action.dest for action in with_defaults if "default" not in action.help] == []
    usage = parser.format_usage()
    assert not any(option in usage.partition("--tls")[2] for option in ("--out", "--plot", "--json"))


def test_a_turned_photo_is_drawn_as_the_upright_one(client, small, tmp_path):
    figures = []
    for image in small[0], encoded(np.rot90(small[0]), "PNG", orientation=6):
        plot_matches(image, small[1], client.match(image, small[1], "sift"), tmp_path / "figure.png")
        figures.append(np.asarray(Image.open(tmp_path / "figure.png"), int))
    assert np.abs(figures[0] - figures[1]).mean() < 0.01


@pytest.mark.parametrize(("name", "start"), [("figure.PDF", b"%PDF"), ("figure.svg", b"<?xml"), ("f.jpg", b"\xff\xd8")])
def test_no_matches_can_be_drawn_in_any_format(client, small, tmp_path, name, start):
    blank = np.zeros((50, 900), np.uint16)
    matches = client.match(small[0], blank, "sift")
    plot_matches(small[0], blank, matches, tmp_path / name)
    assert (tmp_path / name).read_bytes().startswith(start)
    with pytest.raises(InputError, match="not the 320x216 image"):
        plot_matches(blank, small[0], matches, tmp_path / name)
