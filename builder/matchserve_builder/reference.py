"""What a build is checked against: two views of a real scene, through the fp32 graphs in ONNX Runtime, unpadded."""

import importlib.util
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path

import cv2
import numpy as np
import onnx

from matchserve_builder.graphs.ratio_test import ratio_test_graph
from matchserve_builder.plans import networks
from matchserve_runtime.arrays import Array
from matchserve_runtime.checks import agreement
from matchserve_runtime.errors import BadInput, Failure
from matchserve_runtime.features import Features
from matchserve_runtime.imaging.decoding import open_image
from matchserve_runtime.imaging.photos import Photo
from matchserve_runtime.model import model_from, takes_colour
from matchserve_runtime.pipeline import Pipeline, succeeded
from matchserve_runtime.settings import Settings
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
    left, right = (open_image(path.read_bytes()).decode(colour) for path in sample_photos())
    turn = cv2.getRotationMatrix2D((300, 220), 12, 0.9)
    return [np.ascontiguousarray(left[:480, :640]), cv2.warpAffine(right, turn, (603, 437))]


class InFp32:
    """A model of fp32 graphs, given by role, that runs in ONNX Runtime without padding. It is an `Extractor` too."""

    def __init__(self, detector: str | None, descriptor_width: int, graphs: Mapping[str, onnx.ModelProto]) -> None:
        contents = {role: graph.SerializeToString() for role, graph in graphs.items()}
        # The pipeline takes the type of its descriptors from a matcher, whether or not it runs one.
        described = {"matcher": networks.describe("matcher", ratio_test_graph(descriptor_width), b"")}
        described |= {role: networks.describe(role, graph, contents[role]) for role, graph in graphs.items()}
        manifest = Manifest(
            name="reference",
            preset="",
            licence="",
            detector=detector,
            descriptor_width=descriptor_width,
            defaults=agreement.SETTINGS,
            buckets=networks.BUCKETS,
            canvases=[],
            networks=described,
            sources={},
            engine=ONNX_RUNTIME,
            engine_version=None,
            precision="fp32",
            gpu=None,
            check=None,
            fingerprint="",
        )
        self.pipeline = Pipeline(
            model_from(manifest, lambda file, _: contents[Path(file).stem], {"extractor", *graphs})
        )

    def extract(self, image: Array, settings: Settings, mask: Array | None = None) -> Features:
        photo = replace(Photo.of_pixels(image), mask=mask)
        return succeeded(self.pipeline.extract([(photo, settings)]).result()[0])


def compute_reference(plain: InFp32) -> agreement.Reference:
    images = views(takes_colour(plain.pipeline.model.manifest))
    features = [plain.extract(image, agreement.SETTINGS) for image in images]
    jobs = [(features[0][:count], features[1][:count], agreement.SETTINGS) for count in agreement.COUNTS]
    matched = [succeeded(result)[0] for result in plain.pipeline.match(jobs).result()]
    matches, confidences = [side.matches for side in matched], [side.matching_scores for side in matched]
    fewest = min(np.count_nonzero(partners >= 0) for partners in matches)
    if fewest < FEWEST_MATCHES:
        raise BadInput(f"these weights find only {fewest} matches between two views of one scene; give trained ones")
    return agreement.Reference(images, features, matches, confidences)
