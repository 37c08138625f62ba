"""Mutual matches from the transformer's last projections, whose queries are what gets compared.

    projected        float16 (pairs, 2, bucket, 768)
    counts           int32 (pairs, 2)
    match_threshold  float32 (pairs,)
    matches, matching_scores   int32 and float32 (pairs, 2, bucket)

Weights with `dustbin_score` and `iterations` ask for SuperGlue's Sinkhorn. Others get LightGlue's dual softmax.
"""

from collections.abc import Mapping
from itertools import count

from matchserve_plugins import kernels
from matchserve_plugins.fused.operands import HALF, SINGLE, SKEW, Addresses, Array, Sizes, kernel

# A test holds these to the constants of assignment.cu.
THREADS, TILE, PART = 256, 128, 128
KEY_BYTES = 8


def _rows(bucket: int) -> int:
    """The rows that a block takes. A thread keeps its part of them in registers, which have room for 128 entries."""
    return min(8, 128 * THREADS // bucket)


class Assignment:
    def __init__(self, weights: Mapping[str, Array]) -> None:
        self._dustbin = float(weights["dustbin_score"].item()) if "dustbin_score" in weights else None
        self._iterations = 1 if self._dustbin is None else int(weights["iterations"].item())

    def sizes(self, pairs: int, bucket: int) -> Sizes:
        entries = pairs * (bucket + _rows(bucket))
        return {
            "similarities": pairs * bucket * bucket * SINGLE,
            "logarithms": 3 * entries * SINGLE,
            # All that atomics write to, so that it can be cleared at once.
            "pooled": (4 + self._iterations) * entries * KEY_BYTES,
        }

    def prepare(self, at: Addresses, pairs: int, bucket: int, stream: int) -> None:
        """Apart from `enqueue`, so that nothing but kernels need follow the transformer's."""
        kernels.clear(at["pooled"], self.sizes(pairs, bucket)["pooled"], stream)

    def enqueue(self, at: Addresses, pairs: int, bucket: int, stream: int) -> None:
        defined = {"BUCKET": bucket, "ROWS": _rows(bucket)}

        def launch(name: str, blocks: int, *arguments: object, early: bool = True) -> None:
            one = kernel("assignment.cu", name, THREADS, 0, **defined)
            one.launch((blocks, pairs), stream, *arguments, early=early)

        scores, counts, projected = at["similarities"], at["counts"], at["projected"]
        entries, bands, spans = pairs * (bucket + _rows(bucket)), bucket // _rows(bucket) + 1, bucket // THREADS
        log_rows, log_columns, old_columns = (at["logarithms"] + index * entries * SINGLE for index in range(3))
        cleared = count(at["pooled"], entries * KEY_BYTES)

        product = kernel("assignment.cu", "similarities", THREADS, 2 * TILE * (PART + SKEW) * HALF, **defined)
        row_best, column_best, tiles = next(cleared), next(cleared), (bucket // TILE, bucket // TILE, pairs)
        product.launch(tiles, stream, projected, scores, counts, row_best, column_best, early=True)
        if self._dustbin is None:
            gain, sums = 2.0, next(cleared)
            launch("softmax_sums", bands, scores, counts, row_best, column_best, log_rows, sums)
            launch("finish_softmax", spans, projected, counts, column_best, sums, log_rows, log_columns)
        else:
            gain, sums = 1.0, 0
            for _ in range(self._iterations):
                old_columns, old_sums, log_columns, sums = log_columns, sums, old_columns, next(cleared)
                state = row_best, log_rows, old_columns, old_sums, log_columns, sums
                launch("sinkhorn", bands, scores, counts, self._dustbin, *state, early=bool(old_sums))
            launch("finish_sinkhorn", spans, counts, log_columns, sums)
        best = next(cleared), next(cleared)
        launch("find_best", bands, scores, counts, gain, log_rows, log_columns, *best)
        launch("keep_mutual", spans, counts, at["match_threshold"], *best, at["matches"], at["matching_scores"])
