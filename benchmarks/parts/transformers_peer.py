"""A: `transformers`' SuperGlue in fp32, used as its documentation shows, and its model alone on batches."""

from functools import partial
from typing import Any

import torch
import transformers
from PIL import Image

from cases import DRONE, MAIN, Case
from hub_snapshot import transformers_superglue
from part import Part
from parts.threads import thread_counts
from results import Measure

BATCH_SIZES = (4, 8, 16, 32)


@torch.inference_mode()
def run(part: Part) -> None:
    model = transformers_superglue(part.weights, "outdoor").to(part.device)
    # The default processor is the faster one, and needs torchvision.
    has_torchvision = transformers.utils.is_torchvision_available()
    processor = (transformers.SuperGlueImageProcessor if has_torchvision else transformers.SuperGlueImageProcessorPil)()

    def prepared(case: Case = MAIN) -> torch.Tensor:
        images = [Image.open(photo) for photo in case.photos(part.folder)]
        return processor(images, return_tensors="pt").to(part.device)["pixel_values"]

    def ends(outputs: Any) -> Any:
        sizes = [[(MAIN.height, MAIN.width)] * 2] * len(outputs.matches)
        matches = processor.post_process_keypoint_matching(outputs, sizes, threshold=0.2)[0]
        return torch.cat([matches["keypoints0"], matches["keypoints1"]], dim=1).cpu().numpy()

    def alone(pixels: torch.Tensor) -> Any:
        outputs = model(pixels)
        torch.cuda.synchronize()
        return outputs

    # On a GPU, the first call at each size loads and chooses kernels.
    batches = [prepared().repeat(size, 1, 1, 1, 1) for size in BATCH_SIZES if part.on_gpu]
    for pixels in batches:
        with part.attempt(Measure.MODEL):
            ends(alone(pixels))
    part.wait_for_turn()
    for threads in thread_counts(part):
        detail = f"transformers {transformers.__version__}, {threads}"
        part.time(Measure.FILES, lambda: ends(model(prepared())), lambda found: found, detail=detail)
        if DRONE in part.cases:
            # Its processor shrinks every photo to 640x480, so these are other matches than the authors' at 1600.
            part.time(Measure.FILES, lambda: ends(model(prepared(DRONE))), case=DRONE, detail=f"{detail}, at 640x480")
    for pixels in batches:
        part.time(Measure.MODEL, partial(alone, pixels), ends, len(pixels), detail=f"{len(pixels)} pairs a call")
