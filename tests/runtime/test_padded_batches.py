"""Pairs of different counts in one batch."""

import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from matchserve_runtime import padding
from matchserve_runtime.features import Features


@given(st.lists(st.tuples(st.integers(0, 40), st.integers(0, 40)), min_size=1, max_size=6), st.integers(0, 2**32 - 1))
def test_a_batch_pads_and_unpads_as_its_pairs_do_alone(counts, seed):
    random = np.random.default_rng(seed)

    def side(n):
        return Features(*(random.random(shape, np.float32) + 1 for shape in ((n, 2), n, (3, n))), (5 + n, 4))

    pairs = [padding.Pair(*map(side, both), random.random()) for both in counts]
    padded = padding.pad_all(pairs, 64)
    for pair, row in zip(pairs, padding.unstack(padded), strict=True):
        np.testing.assert_equal(row, padding.pad(pair, 64))

    # Whatever a matcher leaves in the padding must not come back.
    matched = {"matches": random.integers(0, 9, (len(pairs), 2, 64), np.int32), "matching_scores": padded["scores"]}
    matched["matching_scores"][padded["scores"] == 0] = np.nan
    together = padding.unpad(matched, padded["counts"])
    np.testing.assert_equal(together, padding.pack(list(map(padding.unpad, padding.unstack(matched), counts))))
    assert (together["matches1"].dtype, together["matching_scores1"].dtype) == (np.int32, np.float32)
    for row, (pair, (_, count)) in enumerate(zip(pairs, counts, strict=True)):
        spare = max(second for _, second in counts) - count
        assert together["matches1"][row].tolist() == matched["matches"][row, 1, :count].tolist() + [-1] * spare
        assert together["matching_scores1"][row].tolist() == pair.second.scores.tolist() + [0] * spare
