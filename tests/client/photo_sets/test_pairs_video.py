"""`matchserve pairs` on videos that are cut short, that only seem so, and that share a folder."""

import json
import shutil
import struct

import cv2
import pytest
from PIL import Image

from matchserve.photo_sets.inputs.truncation import is_truncated
from support.sets import files_in, run_pairs

FRAMES = 40
OPTIONS = "--sequential=1", "--every=10", "--max-keypoints=32"


@pytest.fixture
def film(tmp_path, greys):
    def save(name, codec="MJPG", top=100):
        writer = cv2.VideoWriter(str(tmp_path / name), cv2.VideoWriter.fourcc(*codec), 10, (160, 120), isColor=False)
        for number in range(FRAMES):
            writer.write(greys[0][top:, 100 + 2 * number :][:120, :160].copy())
        writer.release()
        return tmp_path / name

    return save


@pytest.mark.parametrize(
    ("name", "codec", "share"),
    [("clip.avi", "MJPG", 0.6), ("clip.mkv", "MJPG", 0.97), ("clip.ts", "mpg2", 0.97), ("clip.wmv", "WMV2", 0.8)],
)
def test_a_video_that_is_cut_short(url, film, tmp_path, name, codec, share):
    video = film(name, codec)
    assert is_truncated(video) is False
    video.write_bytes(video.read_bytes()[: int(share * video.stat().st_size) | 1])
    result = run_pairs(url, video, tmp_path / "out", *OPTIONS, status=2)
    assert f"{name} is cut short after" in result.stderr.splitlines()[-1]
    summary = json.loads((tmp_path / "out/run.json").read_text())
    assert summary["skipped"][name].startswith("is cut short after")
    assert summary["pairs"] >= 1


def test_a_download_that_left_zeros(url, film, tmp_path):
    video = film("clip.avi")
    content = video.read_bytes()
    video.write_bytes(content[: len(content) // 2].ljust(len(content), b"\0"))
    assert f"of {FRAMES}; copy it again" in run_pairs(url, video, tmp_path / "out", *OPTIONS, status=2).stderr


def test_reading_goes_on_after_damage(url, film, tmp_path):
    video = film("clip.mp4", "mp4v")
    content, size = video.read_bytes(), video.stat().st_size
    video.write_bytes(content[: size // 3].ljust(size // 2, b"\0") + content[size // 2 :])
    assert "clip.mp4 is damaged" in run_pairs(url, video, tmp_path / "out", *OPTIONS, status=2).stderr
    assert (tmp_path / "out/frames/000030.jpg").exists()


def test_an_mp4_that_lost_its_index(url, film, tmp_path):
    video = film("clip.mp4", "mp4v")
    video.write_bytes(video.read_bytes()[: video.stat().st_size // 2])
    assert "is cut short, before any frame" in run_pairs(url, video, tmp_path / "out", *OPTIONS, status=2).stderr


def test_a_trimmed_clip_is_whole_though_it_shows_fewer_frames_than_it_counts(url, film, tmp_path):
    video = film("clip.mp4", "mp4v")
    content = bytearray(video.read_bytes())
    # The length of the edit list's first entry, which is how phones trim a clip.
    at = content.rindex(b"elst") + 12
    struct.pack_into(">I", content, at, struct.unpack_from(">I", content, at)[0] * 6 // 10)
    video.write_bytes(content)
    assert "in 2 pairs of 3 photos" in run_pairs(url, video, tmp_path / "out", *OPTIONS).stdout


def test_a_folder_holds_one_video(url, film, tmp_path):
    first, second, out = film("first.avi"), film("second.avi", top=300), tmp_path / "out"
    run_pairs(url, first, out, *OPTIONS)
    before = files_in(out)
    for source, options, message in [
        (second, OPTIONS, "holds results of another video"),
        (first, [*OPTIONS, "--every=15"], "holds results of another --every, such as frames/000010.jpg"),
        (out / "frames", ["--exhaustive", "--overwrite"], "is a frame that a run into"),
        (shutil.copytree(out / "frames", tmp_path / "photos"), ["--exhaustive"], "holds results of a video"),
    ]:
        assert message in run_pairs(url, source, out, *options, status=2).stderr
        assert files_in(out) == before
    assert "4 photos and 0 pairs were done" in run_pairs(url, first, out, *OPTIONS, "--every=5").stdout

    for folder in out, tmp_path / "fresh":
        run_pairs(url, second, folder, *OPTIONS, "--every=15", "--overwrite")
    assert files_in(out) == files_in(tmp_path / "fresh")


def test_the_users_own_frames_are_refused(url, film, tmp_path):
    (tmp_path / "out/frames").mkdir(parents=True)
    (tmp_path / "out/frames/000010.jpg").write_text("mine")
    assert "000010.jpg exists" in run_pairs(url, film("clip.avi"), tmp_path / "out", *OPTIONS, status=2).stderr
    assert files_in(tmp_path / "out") == {"frames/000010.jpg": b"mine"}


def test_saved_frames_are_never_taken_for_photos(url, film, tmp_path, small):
    folder = tmp_path / "photos"
    (folder / "frames").mkdir(parents=True)
    for name, pixels in zip(("a.png", "frames/000000.jpg"), small, strict=True):
        Image.fromarray(pixels).save(folder / name)
    run_pairs(url, film("clip.avi"), folder / "walk", *OPTIONS)
    # The second run finds a store beside the user's own folder of that name.
    for _ in range(2):
        assert "in 1 pair of 2 photos" in run_pairs(url, folder, folder, "--exhaustive").stdout
    assert "of 4 photos" in run_pairs(url, folder / "walk/frames", tmp_path / "out", "--sequential=1").stdout
