"""What a build is checked against: two views of a real scene, through the fp32 graphs in ONNX Runtime, unpadded."""

import dataclasses
import importlib.util
from pathlib import Path

import cv2
import numpy as np

from matchserve_builder import networks
from matchserve_builder.presets import Graphs
from matchserve_runtime import check
from matchserve_runtime.arrays import Array
from matchserve_runtime.engines.onnx_runtime import OnnxRunner
from matchserve_runtime.errors import BadInput, Failure
from matchserve_runtime.extractors.table import DETECTORS, takes_colour
from matchserve_runtime.imaging.images import load_view
from matchserve_runtime.matcher import Matcher
from matchserve_runtime.store.manifest import ONNX_RUNTIME, Manifest

# Agreeing on fewer matches than this would show little.
FEWEST_MATCHES = 50


def sample_photos() -> tuple[Path, Path]:
    """The stereo pair that scikit-image ships, from the Middlebury 2014 data set (Scharstein et al.)."""
    package = importlib.util.find_spec("skimage")
    if package is None or package.origin is None:
        raise Failure("the sample photos come with scikit-image; run `pip install scikit-image`")
    folder = Path(package.origin).parent / "data"
    return folder / "motorcycle_left.png", folder / "motorcycle_right.png"


def views(colour: bool = False) -> list[Array]:
    """The second is turned and cut to odd sides, so that neither position nor padding can stand in for appearance."""
    left, right = (load_view(path.read_bytes(), (-1,), str(path), colour).pixels for path in sample_photos())
    turn = cv2.getRotationMatrix2D((300, 220), 12, 0.9)
    return [np.ascontiguousarray(left[:480, :640]), cv2.warpAffine(right, turn, (603, 437))]


def compute_reference(manifest: Manifest, fp32_graphs: Graphs) -> check.Reference:
    plain = dataclasses.replace(manifest, engine=ONNX_RUNTIME, canvases=[])
    runners = {}
    for role, model in fp32_graphs.items():
        content = model.SerializeToString()
        runners[role] = OnnxRunner(networks.describe(role, model, content), content)
    extractor = DETECTORS[str(manifest.detector)](plain, lambda: runners["extractor"])

    images = views(takes_colour(manifest))
    features = extractor.extract([(image, check.SETTINGS) for image in images])
    matched = Matcher(plain, runners["matcher"]).match([check.pair_of(features, count) for count in check.COUNTS])
    matches, confidences = ([result[name][0] for result in matched] for name in ("matches0", "matching_scores0"))
    fewest = min(np.count_nonzero(partners >= 0) for partners in matches)
    if fewest < FEWEST_MATCHES:
        raise BadInput(f"these weights find only {fewest} matches between two views of one scene; give trained ones")
    return check.Reference(images, features, matches, confidences)
