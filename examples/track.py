"""Track a flat keyframe through a video file or a webcam, and print where its centre lies in each frame."""

import argparse
import contextlib
from collections import deque
from collections.abc import Iterator
from typing import Any

import cv2
import numpy as np

import matchserve

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("video", help="a file, or a webcam's number such as 0")
parser.add_argument("--keyframe", help="a photo of what to track (default: the first frame)")
parser.add_argument("--out", metavar="F.mp4", help="save the video with the keyframe's outline drawn in")
parser.add_argument("--url", help="a running server (default: run the model in this process)")
parser.add_argument("--model", default="sift", help="default: sift")
options = parser.parse_args()

capture = cv2.VideoCapture(int(options.video) if options.video.isdecimal() else options.video)
is_read, first = capture.read()
if not is_read:
    raise SystemExit(f"Cannot read a frame from {options.video}; give a video file, or the number of a webcam")
rate, size = max(capture.get(cv2.CAP_PROP_FPS), 0) or 30, first.shape[1::-1]
writer = cv2.VideoWriter(options.out, cv2.VideoWriter.fourcc(*"mp4v"), rate, size) if options.out else None
if writer and not writer.isOpened():
    raise SystemExit(f"Cannot write {options.out}; give an .mp4 file in a folder that exists")

# Results come in order, so each one's frame is the oldest of these.
waiting: deque[Any] = deque()


def pairs_with(keyframe: matchserve.Features) -> Iterator[tuple[matchserve.Features, Any]]:
    is_read, frame = True, first
    while is_read:
        waiting.append(frame)
        yield keyframe, cv2.cvtColor(frame, cv2.COLOR_BGR2RGB)
        is_read, frame = capture.read()


matcher = matchserve.Client(options.url) if options.url else matchserve.load(options.model)
with matcher, contextlib.suppress(KeyboardInterrupt):
    keyframe = matcher.extract(options.keyframe or cv2.cvtColor(first, cv2.COLOR_BGR2RGB), options.model)
    marks = np.array([[(0.5, 0.5), (0, 0), (1, 0), (1, 1), (0, 1)]]) * np.subtract(keyframe.image_size, 1)
    # With few frames in flight, a model that is slower than the camera does not fall far behind it.
    for number, matches in enumerate(matcher.match_many(pairs_with(keyframe), options.model, in_flight=2)):
        frame, geometry = waiting.popleft(), matches.verify("homography")
        if geometry.matrix is None:
            print(number, "lost", flush=True)
        else:
            (x, y), *corners = cv2.perspectiveTransform(marks, geometry.matrix)[0]
            print(number, f"{x:.1f} {y:.1f}", flush=True)
            cv2.polylines(frame, [np.rint(corners).astype(np.int32)], True, (0, 255, 0), 2, cv2.LINE_AA)
        if writer:
            writer.write(frame)

capture.release()
if writer:
    writer.release()
