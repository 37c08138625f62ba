"""Compares a built model with what ONNX Runtime computed in fp32, without padding, on two views of one scene.

The builder runs this before it installs a model. The server runs it again whenever it loads a TensorRT plan, which is
how a plan built on a machine with no GPU gets checked.
"""

import io
import zipfile
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np

from matchserve_runtime.arrays import Array, Tensors
from matchserve_runtime.errors import BadInput, Failure, SetupFailure
from matchserve_runtime.features import Features
from matchserve_runtime.imaging.photos import Photo
from matchserve_runtime.model import Model
from matchserve_runtime.padding import Pair, bucket_for, pad
from matchserve_runtime.pipeline import Pipeline, succeeded
from matchserve_runtime.settings import Settings
from matchserve_runtime.store.manifest import ONNX_RUNTIME, Manifest

FILE_NAME = "reference.npz"
# View 0 fills a canvas and 512 fills a bucket; view 1 and 700 need padding.
CASES = ("unpadded", "padded")
COUNTS = (512, 700)
SETTINGS = Settings(max_keypoints=max(COUNTS), keypoint_threshold=0.0, match_threshold=0.2, resize=(-1,))

KEYPOINT_TOLERANCE = 1.5
DESCRIPTOR_SIMILARITY = 0.98
CONFIDENCE_TOLERANCE = 0.2
REQUIRED = {"fp32": 0.995, "fp16": 0.94}


@dataclass(frozen=True)
class Reference:
    images: list[Array]
    features: list[Features]
    # `matches0` and `matching_scores0` for the best keypoints of both views, at each of COUNTS.
    matches: list[Array]
    confidences: list[Array]

    def to_bytes(self) -> bytes:
        arrays: Tensors = {}
        for index, features in enumerate(self.features):
            arrays[f"image{index}"], arrays[f"matches{index}"] = self.images[index], self.matches[index]
            arrays[f"keypoints{index}"], arrays[f"scores{index}"] = features.keypoints, features.scores
            arrays[f"descriptors{index}"], arrays[f"confidences{index}"] = features.descriptors, self.confidences[index]
        np.savez(stream := io.BytesIO(), **arrays)  # type: ignore[arg-type, unused-ignore]
        return stream.getvalue()

    @classmethod
    def read(cls, manifest: Manifest, folder: Path) -> "Reference":
        try:
            with np.load(folder / FILE_NAME) as stored:
                images, keypoints, scores, descriptors, matches, confidences = (
                    [stored[f"{name}{index}"] for index in (0, 1)]
                    for name in ("image", "keypoints", "scores", "descriptors", "matches", "confidences")
                )
        except (OSError, ValueError, KeyError, EOFError, zipfile.BadZipFile) as error:
            remedy = f"rebuild it with `{manifest.rebuild_command}`"
            raise SetupFailure(f"{folder / FILE_NAME} is missing or damaged", remedy) from error
        sizes = [(image.shape[1], image.shape[0]) for image in images]
        return cls(images, list(map(Features, keypoints, scores, descriptors, sizes)), matches, confidences)


def pair_of(features: list[Features], count: int, fixed_counts: Sequence[int] = ()) -> Pair:
    first, second = fixed_counts or (count, count)
    return Pair(features[0][:first], features[1][:second], SETTINGS.match_threshold)


def cases_of(model: Model) -> list[str]:
    """The cases of whichever networks the model has opened."""
    has_extractor = "extractor" in model.networks or (model.host_detector and "extractor" in model.manifest.networks)
    roles = ["extractor"] * bool(has_extractor) + ["matcher"] * ("matcher" in model.networks)
    return [f"{role}, {case}" for role in roles for case in CASES]


def check_networks(pipeline: Pipeline, reference: Reference, cases: Sequence[str] | None = None) -> dict[str, float]:
    """The agreement in each of the `cases`, which by default are all of the model's. Too little is a failure."""
    manifest, shares = pipeline.model.manifest, {}
    cases = cases_of(pipeline.model) if cases is None else cases
    if any(case.startswith("extractor") for case in cases):
        settings = replace(SETTINGS, max_keypoints=max(map(len, reference.features)))
        found = pipeline.extract([(Photo.of_pixels(image), settings) for image in reference.images]).result()
        for case, features, expected in zip(CASES, found, reference.features, strict=True):
            shares[f"extractor, {case}"] = _shared_keypoints(succeeded(features), expected)
    for case, count, *theirs in zip(CASES, COUNTS, reference.matches, reference.confidences, strict=True):
        if f"matcher, {case}" in cases:
            pair = pair_of(reference.features, count, manifest.fixed_counts)
            try:
                matched = _with_decoys(pipeline, pair) if case == "padded" else _as_served(pipeline, pair)
                shares[f"matcher, {case}"] = _shared_matches(*matched, *theirs)
            except BadInput:
                shares[f"matcher, {case}"] = 0.0
    return _require(manifest, shares)


def _as_served(pipeline: Pipeline, pair: Pair) -> tuple[Array, Array]:
    first, _ = succeeded(pipeline.match([(pair.first, pair.second, SETTINGS)]).result()[0])
    return first.matches, first.matching_scores


def _with_decoys(pipeline: Pipeline, pair: Pair) -> tuple[Array, Array]:
    """Copies of real keypoints fill the padding: behind a broken mask they halve scores that zeros barely move."""
    device, network = pipeline.model.device, pipeline.model.networks["matcher"]
    size = bucket_for(pair.longest, pipeline.model.manifest.buckets)
    first, second = (side[np.arange(size) % len(side)] for side in (pair.first, pair.second))
    padded = pad(Pair(first, second, pair.match_threshold), size) | {"counts": [[len(pair.first), len(pair.second)]]}
    at = device.tensors(network, lengths := {"batch": 1, "bucket": size})
    for name, array in padded.items():
        device.compute.upload(at[name].memory, at[name].offset, np.asarray(array, at[name].spec.dtype))
    device.run(network, lengths, at)
    found = device.compute.download({name: at[name] for name in ("matches", "matching_scores")}).result()
    return found["matches"][0, 0, : len(pair.first)], found["matching_scores"][0, 0, : len(pair.first)]


def _shared_keypoints(found: Features, expected: Features) -> float:
    near = np.linalg.norm(expected.keypoints[:, None] - found.keypoints[None], axis=2) <= KEYPOINT_TOLERANCE
    alike = expected.descriptors.T @ found.descriptors >= DESCRIPTOR_SIMILARITY
    return int((near & alike).any(axis=1).sum()) / max(len(expected), len(found), 1)


def _shared_matches(found: Array, found_confidence: Array, expected: Array, confidence: Array) -> float:
    """Out of the longer list, so that matches lost and matches added both count."""
    as_confident = abs(found_confidence - confidence) <= CONFIDENCE_TOLERANCE
    shared = np.count_nonzero((found == expected) & (expected >= 0) & as_confident)
    return int(shared) / max(int(np.count_nonzero(expected >= 0)), int(np.count_nonzero(found >= 0)), 1)


def _require(manifest: Manifest, shares: Mapping[str, float]) -> dict[str, float]:
    required = REQUIRED["fp16" if manifest.allows_tf32 else manifest.precision]
    for case, share in shares.items():
        if share < required:
            remedy = manifest.rebuild_with(
                engine=None if manifest.precision == "fp16" else ONNX_RUNTIME, precision="fp32"
            )
            raise Failure(
                f"{manifest.name} failed its check ({case}): {manifest.computed_by} agrees with ONNX Runtime fp32 "
                f"on {share:.1%}, and {required:.1%} is required; try `{remedy}`"
            )
    return {case: round(share, 4) for case, share in shares.items()}
