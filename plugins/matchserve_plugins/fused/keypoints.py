"""SuperPoint's keypoints and descriptors, from its two maps.

heat                float32 (images, height, width)
descriptor_map      float16 (images, height / 8, width / 8, 256)
mask, extent, window, placement   as in the ONNX form
keypoint_threshold  float32 (images,)
max_keypoints       int32 (images,)           at most `slots`
keypoints, scores   float32 (images, slots, 2) and (images, slots), by falling score. An empty slot scores 0
descriptors         float16 (images, 256, slots)
"""

from dataclasses import dataclass

from matchserve_plugins import kernels
from matchserve_plugins.fused.operands import SINGLE, Addresses, Sizes, kernel

# A test holds these to the constants of keypoints.cu.
CELL, BLOCK, TILE, WARPS = 8, 4, 32, 8
KEY_BYTES = 8


@dataclass(frozen=True)
class Keypoints:
    nms_radius: int
    recovery_rounds: int
    slots: int

    def sizes(self, images: int, height: int, width: int) -> Sizes:
        pixels = images * height * width
        kept = self.recovery_rounds * pixels
        tallies = dict.fromkeys(("totals", "counts"), images * SINGLE)
        return {"kept": kept, "candidates": pixels // BLOCK**2 * KEY_BYTES, **tallies}

    def enqueue(self, at: Addresses, images: int, height: int, width: int, stream: int) -> None:
        suppress, rank, sample = (
            kernel("keypoints.cu", name, RADIUS=self.nms_radius, SLOTS=self.slots)
            for name in ("suppress", "rank_candidates", "sample")
        )
        kernels.clear(at["totals"], images * SINGLE, stream)
        kernels.clear(at["scores"], images * self.slots * SINGLE, stream)
        grid, before = (-(-width // TILE), -(-height // TILE), images), 0
        listing = at["window"], at["keypoint_threshold"], at["candidates"], at["totals"]
        for kept in *(at["kept"] + done * images * height * width for done in range(self.recovery_rounds)), 0:
            rounds = at["heat"], before, kept, at["extent"], at["mask"]
            suppress.launch(grid, stream, *rounds, *listing, height, width, early=before != 0)
            before = kept

        listed = at["candidates"], height * width // BLOCK**2, at["totals"], at["max_keypoints"], at["placement"]
        blocks = 2 * kernels.multiprocessor_count()
        rank.launch((blocks, images), stream, *listed, at["keypoints"], at["scores"], at["counts"], early=True)
        sampled = at["descriptor_map"], at["keypoints"], at["counts"], at["placement"], at["descriptors"]
        sample.launch((self.slots // WARPS, images), stream, *sampled, height // CELL, width // CELL, early=True)
