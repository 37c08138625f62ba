"""Saves a video's frames as photos, since hloc and COLMAP want a file for each."""

from collections.abc import Iterator
from pathlib import Path

from matchserve.errors import InputError
from matchserve.extras import needing
from matchserve.photo_sets.inputs.frames import FRAMES, frame_name
from matchserve.photo_sets.inputs.truncation import is_truncated
from matchserve.photo_sets.output.folder import OutputFolder
from matchserve.photo_sets.progress import Progress

with needing("opencv", "reading a video"):
    import cv2

JPEG_QUALITY = 95
# Where the container cannot tell whether a file is whole, its count of frames must, which is often an estimate.
EXPECTED_SHARE = 0.95
# OpenCV reports a frame that it cannot decode as the end, so the end is this many in a row.
MOST_LOST_IN_A_ROW = 1000


def open_video(video: Path) -> cv2.VideoCapture:
    if not video.is_file():
        raise InputError(f"{video} is not a regular file; save the video first")
    # Given an absolute path, FFmpeg takes no part of a name for a protocol.
    path = str(video.absolute())
    if path != path.encode(errors="replace").decode():
        raise InputError(f"the path {path!r} is not UTF-8, as OpenCV needs it to be; rename it")
    capture = cv2.VideoCapture(path, cv2.CAP_FFMPEG)
    if not capture.isOpened():
        if is_truncated(video):
            raise InputError(f"{video} is cut short, before any frame can be read; copy it again")
        raise InputError(f"{video} is not a video that OpenCV reads; give a folder of photos, or a video file")
    return capture


def save_frames(video: Path, every: int, output: OutputFolder, progress: Progress) -> list[str]:
    """The names of the saved frames. If some of the video is missing, `progress.skipped` says so under its name."""
    capture = open_video(video)
    try:
        capture.set(cv2.CAP_PROP_ORIENTATION_AUTO, 1)
        promised = max(int(capture.get(cv2.CAP_PROP_FRAME_COUNT)), 0)
        (output.folder / FRAMES).mkdir(exist_ok=True)
        names, first, number, read, seconds = [], None, -1, 0, 0.0
        for number in progress.bar(_grab(capture), "Reading", promised or None, "frame"):
            first, read = number if first is None else first, read + 1
            seconds = max(seconds, capture.get(cv2.CAP_PROP_POS_MSEC) / 1000)
            if number % every == 0:
                name, (decoded, pixels) = frame_name(number), capture.retrieve()
                if not decoded:
                    progress.skip(name, f"cannot be decoded from {video}")
                    continue
                encoded = cv2.imencode(".jpg", pixels, [cv2.IMWRITE_JPEG_QUALITY, JPEG_QUALITY])[1]
                output.write(f"{FRAMES}/{name}", encoded.tobytes())
                names.append(name)
        # At a varying rate, the count in the header is the length in time, in frames.
        reached = max(read, seconds * capture.get(cv2.CAP_PROP_FPS) + 1)
    finally:
        capture.release()

    fault, truncated = None, is_truncated(video)
    if truncated or (truncated is None and reached < EXPECTED_SHARE * promised):
        fault = f"is cut short after {read} frames{f' of {promised}' if promised > read else ''}"
    # A recording may start between key frames, and nothing is wrong with it.
    elif first is not None and (lost := number + 1 - first - read):
        fault = f"is damaged: {lost} of its frames cannot be decoded"
    if len(names) < 2 and fault:
        raise InputError(f"{video} {fault}, which leaves no pair; copy it again")
    if len(names) < 2:
        remedy = "give a smaller --every" if number >= 1 else "give a folder of photos, or a video file"
        raise InputError(f"{video} gave {'one frame' if names else 'no frames'}, and a pair takes two; {remedy}")
    if fault:
        progress.skipped[video.name] = f"{fault}; copy it again, then add --overwrite"
    return names


def _grab(capture: cv2.VideoCapture) -> Iterator[int]:
    """The number of each frame that can be read."""
    number = last = -1
    while (number := number + 1) - last <= MOST_LOST_IN_A_ROW:
        if capture.grab():
            yield (last := number)
