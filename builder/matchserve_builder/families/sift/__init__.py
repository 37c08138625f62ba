"""RootSIFT with a ratio test."""

from matchserve_builder.families.preset import Preset
from matchserve_builder.graphs.ratio_test import ratio_test_graph
from matchserve_runtime.extractors.sift import BY_AREA, DESCRIPTOR_WIDTH
from matchserve_runtime.settings import Settings

SIFT = Preset(
    name="sift",
    summary="RootSIFT with the ratio test. It needs no weights, and no turn troubles it",
    licence="No weights, and no limits on use.",
    commercial=True,
    detector=BY_AREA,
    descriptor_width=DESCRIPTOR_WIDTH,
    # Half of COLMAP's contrast threshold, so that bare fields fill the count. Elsewhere faint points rank low.
    defaults=Settings(max_keypoints=4096, keypoint_threshold=0.01, match_threshold=0.2),
    graphs=lambda *_: {"matcher": ratio_test_graph(DESCRIPTOR_WIDTH)},
    needs_fp32="the ratio test compares distances that fp16 cannot tell apart",
)
PRESETS = [SIFT]
