"""Each form of the perceptron that the GPU can run, beside NumPy in float64."""

import math

import numpy as np
import pytest

from matchserve_plugins.fused.perceptron import PortablePerceptron, fastest_perceptron
from support.gpu import Gpu

pytestmark = pytest.mark.gpu

# These leave a cluster of blocks with one that has only padding, and with nothing else.
COUNTS, BUCKET = np.int32([512, 1, 65, 129, 0, 0, 449, 256]), 512


def turned(projected, turns):
    """Queries and keys turn as complex numbers, and values stay."""
    factors = np.tile(turns.astype(float).view(complex), 8)
    return np.hstack([(projected[:, :512].copy().view(complex) * factors).view(float), projected[:, 512:]])


def activated(x, norms):
    if not norms:
        return np.maximum(x, 0)
    x = (x - x.mean(1, keepdims=True)) / np.sqrt(x.var(1, keepdims=True) + 1e-5) * norms[0] + norms[1]
    return x * (1 + np.vectorize(math.erf)(x / math.sqrt(2))) / 2


def worst_error(found, expected):
    return (np.linalg.norm(found - expected, axis=1) / np.linalg.norm(expected, axis=1)).max()


@pytest.mark.parametrize("normalised", [False, True], ids=["superglue", "lightglue"])
@pytest.mark.parametrize("choose", [PortablePerceptron, fastest_perceptron], ids=["portable", "fastest"])
def test_the_first_projections_and_one_update(choose, normalised):
    gpu, random = Gpu(), np.random.default_rng(5)
    form, is_real = choose(), np.arange(BUCKET) < COUNTS[:, None]
    tokens, messages, turns = (random.normal(size=(*is_real.shape, n)).astype("f4") for n in (256, 256, 64))
    tokens[~is_real] = messages[~is_real] = np.nan
    messages = messages.astype("f2")
    hidden, output, projection = (random.normal(0, 0.06, x).astype("f2") for x in ((512, 512), (512, 256), (256, 768)))
    vectors = [random.normal(size=n).astype("f4") for n in (512, 256, 768, *[512, 512] * normalised)]

    def projected_from(x):
        projected = x @ projection.astype(float) + vectors[2]
        return turned(projected, turns[is_real]) if normalised else projected

    before = tokens[is_real].astype(float)
    inner = activated(np.hstack([before, messages[is_real]]) @ hidden.astype(float) + vectors[0], vectors[3:])
    after = before + inner @ output.astype(float) + vectors[1]

    gpu.give(tokens=tokens, messages=messages, turns=turns, counts=COUNTS)
    gpu.reserve(projected=is_real.size * 768 * 2)
    begin, update, rows = form.kernels_for(is_real.size, normalised=normalised)
    at, launch = gpu.at, ((BUCKET // rows, len(COUNTS)), gpu.stream.handle)
    ending = at["turns"] * normalised, at["projected"], at["counts"], BUCKET

    def read(name, width, dtype):
        return gpu.read(name, (*is_real.shape, width), dtype)[is_real]

    begin.launch(*launch, at["tokens"], gpu.upload(form.laid_out([], projection)), gpu.upload(vectors[2]), *ending)
    assert worst_error(read("projected", 768, "f2"), projected_from(before)) < 1e-3
    weights = gpu.upload(form.laid_out([hidden, output], projection)), gpu.upload(np.concatenate(vectors))
    update.launch(*launch, at["tokens"], at["messages"], *weights, *ending, early=True)
    assert worst_error(read("tokens", 256, "f4"), after) < 1e-3
    assert worst_error(read("projected", 768, "f2"), projected_from(after)) < 1e-3
