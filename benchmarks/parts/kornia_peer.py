"""kornia's DISK and LightGlue in fp32, from two files to matches, with both images in one batch."""

import re
from functools import partial
from itertools import product
from pathlib import Path
from typing import Any

import kornia
import torch

from cases import DRONE, DRONE_VIEW, Case
from part import Part
from parts.threads import thread_counts
from ratios import TORCHVISION
from results import Measure

# kornia's defaults skip layers and keypoints on easy pairs, which the preset never does.
VARIANTS = {
    "all layers and keypoints": {"depth_confidence": -1, "width_confidence": -1},
    "its default early stop and pruning": {},
}


def load_lightglue(path: Path, options: dict[str, int]) -> Any:
    """From a local file, where kornia's own loader would go to the network."""
    model = kornia.feature.LightGlue(None, input_dim=128, **options)
    published = torch.load(path, map_location="cpu", weights_only=True)
    tensors = {re.sub(r"^(\w+_attn)\.(\d)", r"transformers.\2.\1", name): x for name, x in published.items()}
    for name, parameter in model.named_parameters():
        parameter.data = tensors[name]
    return model.eval()


def run(part: Part) -> None:
    disk = kornia.feature.DISK().eval().to(part.device)
    checkpoint = torch.load(next(part.weights.glob("*depth-save.pth")), map_location="cpu", weights_only=True)
    disk.load_state_dict(checkpoint["extractor"])

    def by_kornia(case: Case) -> torch.Tensor:
        photos = map(str, case.photos(part.folder))
        return torch.stack([kornia.io.load_image(x, kornia.io.ImageLoadType.RGB32, part.device) for x in photos])

    def by_torchvision(case: Case) -> torch.Tensor:
        from torchvision import io

        files = [io.read_file(str(photo)) for photo in case.photos(part.folder)]
        return torch.stack(io.decode_jpeg(files, io.ImageReadMode.RGB, device=part.device)) / 255

    @torch.inference_mode()
    def match(lightglue: Any, load: Any, case: Case) -> Any:
        images, seen = load(case), DRONE_VIEW if case == DRONE else case.size
        if seen != case.size:
            images = kornia.geometry.resize(images, seen[::-1], interpolation="area")
        first, second = disk(images, n=case.keypoints, pad_if_not_divisible=True)
        size = torch.tensor([seen], device=part.device)
        inputs = {
            name: {"keypoints": side.keypoints[None], "descriptors": side.descriptors[None], "image_size": size}
            for name, side in (("image0", first), ("image1", second))
        }
        (pairs,) = lightglue(inputs)["matches"]
        ends = torch.cat([first.keypoints[pairs[:, 0]], second.keypoints[pairs[:, 1]]], dim=1).cpu().numpy()
        return (ends + 0.5) * case.width / seen[0] - 0.5

    loaders = {"as documented": by_kornia} | ({f"{TORCHVISION} decoding": by_torchvision} if part.on_gpu else {})
    # It compiles for each new count of keypoints, which would be timed.
    torch.backends.cuda.enable_cudnn_sdp(False)
    part.wait_for_turn()
    for variant, options in VARIANTS.items():
        lightglue = load_lightglue(next(part.weights.glob("disk_lightglue*pth")), options).to(part.device)
        for threads, case, (how, load) in (
            (x, *y) for x in thread_counts(part) for y in product(part.cases, loaders.items())
        ):
            detail = f"{kornia.__version__}, {how}, {variant}, {threads}"
            part.time(
                Measure.FILES, partial(match, lightglue, load, case), lambda found: found, case=case, detail=detail
            )
