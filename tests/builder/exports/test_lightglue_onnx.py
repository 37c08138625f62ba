"""Files in LightGlue-ONNX's forms become matching models that give what ONNX Runtime gives for the files."""

import numpy as np
import onnx
import pytest
import torch

from matchserve_builder import reference
from matchserve_builder.convert.dataflow import DataFlow
from matchserve_builder.exports.build import build_exports
from matchserve_builder.exports.keypoint_limit import keypoint_limit
from matchserve_runtime.errors import BadInput
from matchserve_runtime.features import Features
from matchserve_runtime.imaging.photos import Photo
from matchserve_runtime.model import open_model
from matchserve_runtime.pipeline import Pipeline, succeeded
from matchserve_runtime.store.repository import Role, version_folder
from support import lightglue_onnx
from support.graphs import model_of, outputs_of

SIZE = np.array([600, 432])


@pytest.fixture(scope="module")
def views():
    return [np.ascontiguousarray(view[: SIZE[1], : SIZE[0]]) for view in reference.views()]


def built(folder, role, **options):
    lines = []
    manifest = build_exports(folder, name="m", precision="fp32", report=lines.append, **options)
    return manifest, Pipeline(open_model(manifest, version_folder(folder, "m", role))), "\n".join(lines)


def assert_matches(pipeline, features, expected):
    """`expected` has both ends of a match in each row."""
    partners = succeeded(pipeline.match([(*features, pipeline.model.manifest.defaults)]).result()[0])[0].matches
    found = np.hstack([features[0].keypoints[partners >= 0], features[1].keypoints[partners[partners >= 0]]])
    shared = set(map(tuple, found.tolist())) & set(map(tuple, expected.tolist()))
    assert len(shared) >= max(len(found), len(expected)) - 2 > 40


@pytest.mark.parametrize(
    ("form", "option", "lifts"),
    [
        ("pipeline-1", "extractor", False),
        ("pipeline-2", "matcher", True),
        ("pipeline-2-of-one-pair", "extractor", False),
    ],
)
def test_a_whole_pipeline(tmp_path, views, engine, form, option, lifts):
    file = lightglue_onnx.export(tmp_path / "p.onnx", form, lightglue=lifts)
    manifest, pipeline, report = built(tmp_path, Role.DIRECT, engine=engine, **{option: file})
    assert ("LightGlue, lifted" in report) == lifts
    assert (manifest.defaults.max_keypoints, manifest.defaults.match_threshold) == (512, 0.1)

    images = np.stack(views)[:, None] / np.float32(255)
    given = {"image0": images[:1], "image1": images[1:]} if form == "pipeline-1" else {"images": images}
    *points, pairs, _ = outputs_of(onnx.load(file), **given).values()
    first, second = np.concatenate(points)
    jobs = [(Photo.of_pixels(view), manifest.defaults) for view in views]
    features = list(map(succeeded, pipeline.extract(jobs).result()))
    assert_matches(pipeline, features, np.hstack([first[pairs[:, -2]], second[pairs[:, -1]]]))


@pytest.mark.parametrize(("form", "lifts"), [("matcher-1", True), ("matcher-2", True), ("matcher-2", False)])
def test_a_matcher_alone(tmp_path, views, engine, form, lifts):
    file = lightglue_onnx.export(tmp_path / "m.onnx", form, lightglue=lifts)
    frame = None if lifts else "lightglue"
    _, pipeline, report = built(tmp_path, Role.MATCHER, matcher=file, engine=engine, keypoint_frame=frame)
    assert ("LightGlue, lifted" in report) == lifts

    def features_and_expected(counts):
        with torch.no_grad():
            sides = [
                lightglue_onnx.corners(torch.tensor(view / np.float32(255))[None, None], count)
                for view, count in zip(views, counts, strict=True)
            ]
            points, rows = zip(*sides, strict=True)
            normalised = [(one - torch.tensor(SIZE) / 2) / (SIZE.max() / 2) for one in points]
            assign = lightglue_onnx.LightGlue() if lifts else lightglue_onnx.nearest
            pairs = lightglue_onnx.matcher_1(assign, *normalised, *rows)[0].numpy()
        features = [
            Features(xy[0].float().numpy(), np.ones(xy.shape[1]), one[0].numpy().T, tuple(SIZE)) for xy, one in sides
        ]
        return features, np.hstack([features[side].keypoints[pairs[:, side]] for side in (0, 1)])

    equal, unequal = features_and_expected((300, 300)), features_and_expected((400, 290))
    assert_matches(pipeline, *equal)
    if lifts:
        assert_matches(pipeline, *unequal)
        return
    with pytest.raises(BadInput, match=r"290 and 400 keypoints, and this matcher takes both in one tensor"):
        assert_matches(pipeline, *unequal)
    with pytest.raises(BadInput, match="5000 keypoints, and a matcher that runs as exported takes 4096"):
        assert_matches(pipeline, [side[np.arange(5000) % 300] for side in equal[0]], None)


@pytest.mark.parametrize(
    "body",
    [
        "best, at = TopK(x, limit)",
        "n = Shape(x)  k = Min(limit, n)  best, at = TopK(x, k)",
        """n = Shape(x)  few = Less(n, limit)  best = If(few) <
            then_branch = a () => (float[m] p) { p = Identity(x) },
            else_branch = b () => (float[m] q) { k = Reshape(limit, one)  q, at = TopK(x, k) }>""",
    ],
)
def test_a_keypoint_limit_is_found_however_it_is_applied(body):
    model = model_of(f"g (float[n] x) => (float[m] best) {{ {body} }}", limit=[512], one=[1])
    assert keypoint_limit(DataFlow(model.graph)) == 512
