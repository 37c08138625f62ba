"""Each fused kernel against its ONNX form in ONNX Runtime, in fp32. Outputs and scratch memory start as NaN."""

import math
from itertools import product

import numpy as np
import pytest

from matchserve_builder.families import PRESETS
from matchserve_builder.families.lightglue import graph as lightglue
from matchserve_builder.families.superglue import graph as superglue
from matchserve_builder.families.superglue import sinkhorn
from matchserve_builder.families.superpoint import graph as superpoint
from matchserve_builder.graphs.graph import Graph
from matchserve_builder.graphs.matching import PaddedPair
from matchserve_plugins import kernels
from matchserve_plugins.fused import attention
from matchserve_plugins.fused.assignment import Assignment
from matchserve_plugins.fused.keypoints import Keypoints
from matchserve_plugins.fused.stem import Stem
from matchserve_plugins.fused.transformer import Transformer
from matchserve_runtime.engines.onnx_runtime import Session
from matchserve_runtime.padding import Pair, pad_all
from support import authors
from support.compare import best
from support.gpu import Gpu

pytestmark = pytest.mark.gpu


@pytest.fixture
def gpu():
    return Gpu()


@pytest.fixture(scope="module")
def networks(weights):
    return PRESETS["superglue-outdoor"].load_weights(weights)


def in_onnx(model, inputs):
    given = {tensor.name: inputs[tensor.name] for tensor in model.graph.input}
    return Session(model.SerializeToString()).run(given)


def inputs_like(graph, **arrays):
    return [graph.input(name, x.dtype, [f"{name}{axis}" for axis in range(x.ndim)]) for name, x in arrays.items()]


def test_the_stem(gpu, networks):
    shape = 3, 72, 104
    tile = np.random.default_rng(0).integers(0, 256, shape, np.uint8)
    arrays = {"tile": tile, "extent": np.int32([(104, 72), (99, 53), (17, 16)])}
    graph = Graph("stem")
    pixels, extent = inputs_like(graph, **arrays)
    graph.output("stem", superpoint.stem(pixels.cast(np.float32), networks["extractor"], extent), list("nchw"))
    expected = in_onnx(graph.model(), arrays)["stem"].transpose(0, 2, 3, 1)

    stem = Stem(superpoint.fused_superpoint(networks["extractor"]).weights, gpu.upload)
    gpu.give(**arrays)
    gpu.reserve(stem=2 * expected.size, **stem.sizes(*shape))
    stem.enqueue(gpu.at, *shape, gpu.stream.handle)
    found = gpu.read("stem", expected.shape, np.float16)
    for own, theirs in zip(found, expected, strict=True):
        assert np.linalg.norm(own - theirs) < 3e-3 * np.linalg.norm(theirs)
    assert not found[1, 53 // 4 :].any()
    assert not found[1, :, 99 // 4 :].any()


@pytest.mark.parametrize("levels", [2**24, 50], ids=["distinct", "tied"])
def test_keypoints_and_their_descriptors(gpu, levels):
    random, (images, height, width), slots = np.random.default_rng(1), (3, 408, 488), 4096
    arrays = {
        "heat": (random.integers(0, levels, (images, 1, height, width)) / levels).astype(np.float32),
        "descriptor_map": random.normal(size=(images, 256, height // 8, width // 8)).astype("f2").astype("f4"),
        # The second is a tile from the middle of a larger image.
        "window": np.int32([(4, 4, 484, 404), (64, 64, 200, 120), (4, 4, 92, 44)]),
        "placement": np.int32([(0, 0, 488, 408), (160, 80, 1001, 777), (0, 0, 99, 53)]),
        "extent": np.int32([(488, 408), (264, 184), (99, 53)]),
    }
    limits, thresholds = np.int32([1500, 4096, 4096]), np.float32([0, 0.9, 0])
    graph = Graph("features")
    superpoint.write_features(*inputs_like(graph, **arrays), graph.integers([slots]))
    arrays["mask"] = (random.random((images, height, width)) > 0.2).astype(np.uint8)
    expected = in_onnx(graph.model(), arrays)

    keypoints = Keypoints(superpoint.NMS_RADIUS, superpoint.NMS_RECOVERY_ROUNDS, slots)
    gpu.give(**arrays | {"descriptor_map": arrays["descriptor_map"].transpose(0, 2, 3, 1).astype(np.float16)})
    gpu.reserve(keypoints=images * slots * 8, scores=images * slots * 4, descriptors=images * 256 * slots * 2)
    gpu.reserve(**keypoints.sizes(images, height, width))
    gpu.give(max_keypoints=limits, keypoint_threshold=thresholds)
    keypoints.enqueue(gpu.at, images, height, width, gpu.stream.handle)
    found = {name: gpu.read(name, x.shape, "f2" if name == "descriptors" else "f4") for name, x in expected.items()}

    for image, count in enumerate(np.count_nonzero(found["scores"], axis=1)):
        assert count == min(limits[image], (expected["scores"][image] > thresholds[image]).sum()) > 20
        assert np.array_equal(found["scores"][image, :count], expected["scores"][image, :count])
        # Equal scores may come in any order, and the limit may fall among them.
        theirs = {tuple(point): slot for slot, point in enumerate(expected["keypoints"][image])}
        above = np.flatnonzero(found["scores"][image, :count] > expected["scores"][image, -1])
        twins = [theirs[tuple(point)] for point in found["keypoints"][image, above]]
        assert len(set(twins)) == len(twins) > 20
        exact = expected["descriptors"][image][:, twins]
        # They are stored in fp16, which rounds by up to one part in 2048.
        assert (abs(found["descriptors"][image][:, above] - exact) < 1e-4 + abs(exact) / 2048).all()


def assigned(gpu, weights, pairs, bucket):
    assignment, shape = Assignment(weights), (pairs, 2, bucket)
    gpu.reserve(matches=4 * math.prod(shape), matching_scores=4 * math.prod(shape), **assignment.sizes(pairs, bucket))
    assignment.prepare(gpu.at, pairs, bucket, gpu.stream.handle)
    assignment.enqueue(gpu.at, pairs, bucket, gpu.stream.handle)
    return gpu.read("matches", shape, np.int32), gpu.read("matching_scores", shape, np.float32)


@pytest.mark.parametrize(("iterations", "bucket"), [*product([None, 1, 20, 100], [256, 2048]), (None, 8192), (3, 8192)])
def test_the_assignment(gpu, iterations, bucket):
    random, counts = np.random.default_rng(3), np.int32([(bucket, bucket), (bucket - 57, 129), (1, 2), (0, 0)])
    # Four matrices of the largest bucket would take the oracle 10 GB.
    counts = np.int32([(bucket, bucket - 57)]) if bucket > 2048 else counts
    projected = random.normal(0, 0.3, (len(counts), 2, bucket, 768)).astype(np.float16)
    projected[:, 1, ::2, :256] = projected[:, 0, random.permutation(bucket)[::2], :256]
    projected[..., 256] *= 10
    queries = projected[..., :256].astype(np.float32)
    arrays = {"similarity": queries[:, 0] @ queries[:, 1].swapaxes(1, 2), "logits": projected[..., 256].astype("f4")}
    given = {"counts": counts, "match_threshold": np.full((len(counts), 1), 0.2, np.float32)}
    graph = Graph("assignment")
    pair, (similarity, logits) = PaddedPair(graph, 256), inputs_like(graph, **arrays)
    if iterations:
        sinkhorn.assign(pair, similarity, 2.3, iterations)
    else:
        lightglue.dual_softmax(pair, similarity, logits)
    expected = in_onnx(graph.model(prune_inputs=True), arrays | given | {"scores": arrays["logits"]})

    projected[np.arange(bucket) >= counts[..., None]] = np.nan
    gpu.give(projected=projected, **given)
    weights = {"dustbin_score": np.float32(2.3), "iterations": np.int64(iterations)} if iterations else {}
    matches, scores = assigned(gpu, weights, len(counts), bucket)
    assert abs(scores - expected["matching_scores"]).max() < 1e-3
    assert np.array_equal(matches, expected["matches"])
    # Half have a twin, and LightGlue finds half of those unmatchable.
    assert (matches[0] >= 0).sum() > bucket // 4


@pytest.mark.parametrize("across", [0, 1])
@pytest.mark.parametrize("spread", [0.3, 3], ids=["flat", "peaked"])
def test_each_attention_that_the_gpu_can_run_beside_numpy(gpu, across, spread):
    counts, bucket = np.int32([1024, 1, 65, 449, 0, 0, 256, 769]), 1024
    projected = np.random.default_rng(4).normal(0, spread, (len(counts), bucket, 768)).astype(np.float16)
    is_real = np.arange(bucket) < counts[:, None]
    projected[~is_real] = np.nan
    heads = [
        x[:count].astype(float).reshape(count, 3, 4, 64).transpose(1, 2, 0, 3)
        for x, count in zip(projected, counts, strict=True)
    ]
    expected = []
    for image in np.flatnonzero(counts):
        queries, (_, keys, values) = heads[image][0], heads[image ^ across]
        logits = queries @ keys.swapaxes(1, 2)
        weights = 2 ** (logits - logits.max(2, keepdims=True))
        expected.append(np.hstack(weights @ values / weights.sum(2, keepdims=True)))
    expected = np.vstack(expected)

    def messages_of(chosen):
        gpu.give(projected=projected, counts=counts)
        gpu.reserve(messages=len(counts) * bucket * 256 * 2)
        chosen.enqueue(gpu.at, len(counts), bucket, gpu.stream.handle, across=across)
        return gpu.read("messages", (len(counts), bucket, 256), np.float16)[is_real]

    found = [messages_of(attention.portable_attention())]
    if kernels.compute_capability() == kernels.HOPPER:
        found += [messages_of(attention.hopper_attention(groups)) for groups in (1, attention.MOST_GROUPS)]
        assert np.array_equal(found[1], found[2])
    for messages in found:
        assert (np.linalg.norm(messages - expected, axis=1) < 1e-3 * np.linalg.norm(expected, axis=1)).all()


@pytest.mark.parametrize("family", ["superglue", "lightglue"])
def test_the_layers_alone_and_in_a_batch(gpu, networks, greys, family):
    if family == "superglue":
        weights, sides = networks["matcher"], [authors.superpoint(grey, 512) for grey in greys]
        whole, fused = superglue.superglue_graph(weights, "float32"), superglue.fused_superglue(weights)
    else:
        weights = PRESETS["lightglue-disk"].load_weights(authors.disk_weights())["matcher"]
        sides = [authors.disk(np.dstack([grey] * 3), 512) for grey in greys]
        whole, fused = lightglue.lightglue_graph(weights, "float32"), lightglue.fused_lightglue(weights)
    pairs = [Pair(best(sides[0], a), best(sides[1], b), 0.2) for a, b in ((512, 512), (385, 64), (65, 449), (1, 2))]
    padded = pad_all(pairs, 512)
    expected = in_onnx(whole, padded)
    embedded = in_onnx(fused.graph, padded | {"descriptors": padded["descriptors"].astype(np.float16)})
    embedded["tokens"][np.arange(512) >= padded["counts"][..., None]] = np.nan
    transformer = Transformer(fused.weights, gpu.upload)

    def match(rows):
        gpu.give(**{name: array[rows] for name, array in (padded | embedded).items()})
        gpu.reserve(**transformer.sizes(2 * len(rows), 512))
        transformer.enqueue(gpu.at, 2 * len(rows), 512, gpu.stream.handle)
        return assigned(gpu, fused.weights, len(rows), 512)

    matches, scores = match([0, 1, 2, 3] * 4)
    real = expected["matches"] >= 0
    assert (matches[:4] != expected["matches"]).sum() <= 0.01 * real.sum()
    assert np.quantile(abs(scores[:4] - expected["matching_scores"])[real], 0.99) < 0.03
    assert real.sum() > 500
    for row in range(4):
        assert np.array_equal(match([row])[1][0], scores[row])
