"""ALIKED and LightGlue in PyTorch, from photos to hloc's two files, the way that hloc runs them.

The settings are its `aliked-n16` and `aliked+lightglue`: fp32, one photo or pair at a time, early stopping and pruning,
one process that reads photos and five that read features. The modules are kornia's, with the authors' weights, since
theirs need torchvision. kornia's ALIKED keeps strict maxima only, which by its own account gives up to a tenth fewer
keypoints, at 0.8 times the authors' speed on a GPU. This needs torch, kornia, OpenCV and h5py.
"""

import sys
import time
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import cv2
import h5py
import kornia
import numpy as np
import torch

from parts.kornia_peer import load_lightglue
from sfm.worker import Message, serve

LONG_SIDE, MAX_KEYPOINTS = 1024, 20000
PHOTO_READERS, FEATURE_READERS = 1, 5
DEVICE = "cuda" if torch.cuda.is_available() else "cpu"


class Loaded(torch.utils.data.Dataset):
    """What `read` makes of each item, in other processes. The clock starts once they have delivered the first."""

    def __init__(self, read: Callable[[Any], Any], items: Sequence[Any], readers: int) -> None:
        self._read, self._items, self._readers = read, items, readers

    def __len__(self) -> int:
        return len(self._items)

    def __getitem__(self, index: int) -> Any:
        return self._read(self._items[index])

    def each(self) -> Iterator[tuple[Any, Any]]:
        loader = torch.utils.data.DataLoader(
            self, num_workers=self._readers, pin_memory=DEVICE == "cuda", multiprocessing_context="fork"
        )
        for index, batch in enumerate(loader):
            if not index:
                self.start = time.perf_counter()
            yield self._items[index], batch


@torch.no_grad()
def extract(aliked: Any, job: Message, path: Path) -> float:
    def read(name: str) -> tuple[Any, Any]:
        image = cv2.imread(str(Path(job["images"], name)), cv2.IMREAD_COLOR | cv2.IMREAD_IGNORE_ORIENTATION)
        image, size = image[..., ::-1].astype(np.float32), np.array(image.shape[1::-1])
        if (scale := job.get("long_side", LONG_SIDE) / size.max()) < 1:
            image = cv2.resize(image, np.rint(size * scale).astype(int).tolist(), interpolation=cv2.INTER_AREA)
        return image.transpose(2, 0, 1) / 255, size

    aliked.dkd.n_limit = job.get("max_keypoints", MAX_KEYPOINTS)
    photos = Loaded(read, job["names"], PHOTO_READERS)
    for name, (image, size) in photos.each():
        (found,), size = aliked(image.to(DEVICE, non_blocking=True)), size[0].numpy()
        keypoints = (found.keypoints.cpu().numpy() + 0.5) * size / tuple(image.shape[:1:-1]) - 0.5
        with h5py.File(path, "a", libver="latest") as file:
            file[f"{name}/image_size"] = size
            file[f"{name}/keypoints"] = keypoints.astype(np.float16)
            file[f"{name}/keypoint_scores"] = found.keypoint_scores.half().cpu().numpy()
            file[f"{name}/descriptors"] = found.descriptors.T.half().cpu().numpy()
    return time.perf_counter() - photos.start


@torch.no_grad()
def match(lightglue: Any, job: Message, features: Path, path: Path) -> float:
    def side(group: Any) -> dict[str, Any]:
        arrays = {name: group[name][()].astype(np.float32) for name in ("keypoints", "descriptors", "image_size")}
        return arrays | {"descriptors": arrays["descriptors"].T}

    def read(pair: list[str]) -> list[dict[str, Any]]:
        with h5py.File(features, "r") as file:
            return [side(file[name]) for name in pair]

    def write(pair: list[str], found: dict[str, Any]) -> None:
        with h5py.File(path, "a", libver="latest") as file:
            group = file.create_group("/".join(name.replace("/", "-") for name in pair))
            group["matches0"] = found["matches0"][0].short().cpu().numpy()
            group["matching_scores0"] = found["matching_scores0"][0].half().cpu().numpy()

    pairs, written = Loaded(read, job["pairs"], FEATURE_READERS), []
    with ThreadPoolExecutor(1) as writer:
        for pair, sides in pairs.each():
            inputs = {
                f"image{index}": {name: tensor.to(DEVICE, non_blocking=True) for name, tensor in tensors.items()}
                for index, tensors in enumerate(sides)
            }
            written.append(writer.submit(write, pair, lightglue(inputs)))
    for one in written:
        one.result()
    return time.perf_counter() - pairs.start


def run(weights: Path) -> None:
    # It compiles for each new count of keypoints, which would be timed.
    torch.backends.cuda.enable_cudnn_sdp(False)
    aliked = kornia.feature.ALIKED("aliked-n16")
    aliked.load_state_dict(torch.load(weights / "aliked-n16.pth", map_location="cpu", weights_only=True))
    aliked, lightglue = aliked.eval().to(DEVICE), load_lightglue(weights / "aliked_lightglue.pth", {}).to(DEVICE)
    with torch.no_grad():
        (found,) = aliked(torch.rand(1, 3, 128, 128, device=DEVICE))
        side = {"keypoints": found.keypoints[None], "descriptors": found.descriptors[None]}
        side["image_size"] = torch.tensor([[128, 128]], device=DEVICE)
        lightglue({"image0": side, "image1": side})

    def do(job: Message) -> Message:
        features, matches = Path(job["out"], "features.h5"), Path(job["out"], "matches.h5")
        features.parent.mkdir()
        extracting = extract(aliked, job, features) * job.get("photos_scale", 1)
        matching = match(lightglue, job, features, matches) * job.get("pairs_scale", 1)
        note = f"kornia {kornia.__version__} on {DEVICE}, {extracting:.1f} s to extract and {matching:.1f} s to match"
        return {"seconds": extracting + matching, "note": note}

    serve(do)


if __name__ == "__main__":
    run(Path(sys.argv[1]))
