"""SuperPoint with SuperGlue."""

from functools import partial

from matchserve_builder.families import Graphs, Preset, Weights
from matchserve_builder.graphs import superglue, superpoint
from matchserve_builder.weights.hub import HubModel
from matchserve_builder.weights.superglue import load_superglue
from matchserve_builder.weights.superpoint import PUBLISHED_DIGEST, TERMS
from matchserve_runtime.settings import Settings


def _graphs(weights: Weights, dtype: str, padded_images: bool) -> Graphs:
    return {
        "extractor": superpoint.superpoint_graph(weights["extractor"], dtype, padded=padded_images),
        "matcher": superglue.superglue_graph(weights["matcher"], dtype),
    }


def _preset(variant: str, revision: str, matcher_digest: str) -> Preset:
    source = HubModel(f"magic-leap-community/superglue_{variant}", revision)
    return Preset(
        licence=f"SuperPoint's and SuperGlue's weights are {TERMS}",
        detector="superpoint",
        descriptor_width=superpoint.DESCRIPTOR_WIDTH,
        defaults=Settings(max_keypoints=1024, keypoint_threshold=0.005, match_threshold=0.2),
        graphs=_graphs,
        fused={"extractor": superpoint.fused_superpoint, "matcher": superglue.fused_superglue},
        load_weights=partial(load_superglue, variant, source=source),
        published={"extractor": PUBLISHED_DIGEST, "matcher": matcher_digest},
    )


OUTDOOR = _preset(
    "outdoor",
    revision="f4041f88aa6789c46558efaafc98316c6b58a382",
    matcher_digest="cabe8b30b51ca8629280aa3393cf3f1f90e729282644f3f72f53d1971eff702b",
)
INDOOR = _preset(
    "indoor",
    revision="413dc1d8a2b02aabea6ea6e24c62d9dcf1857705",
    matcher_digest="aff4e69f1c8eb9e2372da2b9e9995c4a3b2b38d43f78c2bba0cf5991ce5c7729",
)
