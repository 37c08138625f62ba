"""SuperPoint with SuperGlue."""

from functools import partial

from matchserve_builder.families.preset import Graphs, Preset, Weights
from matchserve_builder.families.superglue.graph import fused_superglue, superglue_graph
from matchserve_builder.families.superglue.weights import load_superglue
from matchserve_builder.families.superpoint.graph import DESCRIPTOR_WIDTH, fused_superpoint, superpoint_graph
from matchserve_builder.families.superpoint.weights import PUBLISHED_DIGEST, TERMS
from matchserve_builder.weights.hub import HubModel
from matchserve_runtime.model import SUPERPOINT
from matchserve_runtime.settings import Settings


def _graphs(weights: Weights, dtype: str, padded_images: bool) -> Graphs:
    return {
        "extractor": superpoint_graph(weights["extractor"], dtype, padded=padded_images),
        "matcher": superglue_graph(weights["matcher"], dtype),
    }


def _preset(variant: str, revision: str, matcher_digest: str) -> Preset:
    source = HubModel(f"magic-leap-community/superglue_{variant}", revision)
    return Preset(
        name=f"superglue-{variant}",
        summary=f"SuperPoint with SuperGlue, trained on {variant} scenes",
        licence=f"SuperPoint's and SuperGlue's weights are {TERMS}",
        commercial=False,
        detector=SUPERPOINT,
        descriptor_width=DESCRIPTOR_WIDTH,
        defaults=Settings(max_keypoints=1024, keypoint_threshold=0.005, match_threshold=0.2),
        graphs=_graphs,
        fused={"extractor": fused_superpoint, "matcher": fused_superglue},
        load_weights=partial(load_superglue, variant, source=source),
        published={"extractor": PUBLISHED_DIGEST, "matcher": matcher_digest},
    )


PRESETS = [
    _preset(
        "outdoor",
        revision="f4041f88aa6789c46558efaafc98316c6b58a382",
        matcher_digest="cabe8b30b51ca8629280aa3393cf3f1f90e729282644f3f72f53d1971eff702b",
    ),
    _preset(
        "indoor",
        revision="413dc1d8a2b02aabea6ea6e24c62d9dcf1857705",
        matcher_digest="aff4e69f1c8eb9e2372da2b9e9995c4a3b2b38d43f78c2bba0cf5991ce5c7729",
    ),
]
