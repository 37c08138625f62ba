"""kornia's DISK and LightGlue in fp32, from two files to matches, with both images in one batch."""

import re
from functools import partial
from pathlib import Path
from typing import Any

import kornia
import torch

from cases import MAIN
from part import Part
from parts.threads import thread_counts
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

    @torch.inference_mode()
    def match(lightglue: Any) -> Any:
        photos = MAIN.photos(part.folder)
        images = [kornia.io.load_image(str(photo), kornia.io.ImageLoadType.RGB32, part.device) for photo in photos]
        first, second = disk(torch.stack(images), n=MAIN.keypoints, pad_if_not_divisible=True)
        size = torch.tensor([MAIN.size], device=part.device)
        inputs = {
            name: {"keypoints": side.keypoints[None], "descriptors": side.descriptors[None], "image_size": size}
            for name, side in (("image0", first), ("image1", second))
        }
        (pairs,) = lightglue(inputs)["matches"]
        return torch.cat([first.keypoints[pairs[:, 0]], second.keypoints[pairs[:, 1]]], dim=1).cpu().numpy()

    part.wait_for_turn()
    for variant, options in VARIANTS.items():
        lightglue = load_lightglue(next(part.weights.glob("disk_lightglue*pth")), options).to(part.device)
        for threads in thread_counts(part):
            detail = f"{kornia.__version__}, {variant}, {threads}"
            part.time(Measure.FILES, partial(match, lightglue), lambda found: found, detail=detail)
