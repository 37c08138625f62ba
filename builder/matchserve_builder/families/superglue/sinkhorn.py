"""Optimal transport with dustbins, on padded scores, with the marginals of the true counts."""

import numpy as np

from matchserve_builder.graphs.graph import Value
from matchserve_builder.graphs.matching import NEVER, PaddedPair

# The dustbin and seven masked entries, which keep rows aligned in memory.
BORDER = 8
# An iteration rescales a row by at most the number of keypoints, so four cannot leave fp32's range.
ITERATIONS_PER_EXPONENTIAL = 4


def assign(pair: PaddedPair, similarity: Value, dustbin_score: float, iterations: int) -> None:
    """Write the pair's outputs from fp32 similarities of shape (batch, bucket, bucket).

    These are the iterates of log-domain Sinkhorn. They are computed as matrix-vector products, which read the matrix
    once and take no exponential; the scale factors are folded into the logarithms before they can overflow.
    """
    dustbin = similarity.graph.constant(np.eye(1, BORDER)[None], np.float32)
    # Each keypoint holds one unit of mass, and a dustbin one for each keypoint of the other image.
    other_counts = pair.counts.take(1, [1, 0]).cast(np.float32).unsqueeze(2)
    mass = pair.present.cast(np.float32).concat(2, dustbin * other_counts)
    used = mass > 0
    # Unused entries divide 1 by 1, and so keep a factor of 1.
    unused = (~used).cast(np.float32)
    row_mass, row_unused = (x.take(1, 0).unsqueeze(2) for x in (mass + unused, unused))
    column_mass, column_unused = (x.take(1, 1).unsqueeze(1) for x in (mass + unused, unused))

    scores = similarity.append([0, BORDER, BORDER], dustbin_score)
    scores = scores.where(used.take(1, 0).unsqueeze(2) & used.take(1, 1).unsqueeze(1), NEVER)
    log_rows = scores.max(2, keep=True).op("Neg").where(used.take(1, 0).unsqueeze(2), 0)
    log_columns = column_unused.op("Min", 0)
    for done in range(0, iterations, ITERATIONS_PER_EXPONENTIAL):
        kernel = (scores + log_rows + log_columns).op("Exp")
        weighted = kernel
        for _ in range(min(ITERATIONS_PER_EXPONENTIAL, iterations - done)):
            # TensorRT fuses a product and its sum into one kernel, which beats its MatMul with a single column.
            rows = row_mass / (weighted.sum(2, keep=True) + row_unused)
            columns = column_mass / ((rows * kernel).sum(1, keep=True) + column_unused)
            weighted = kernel * columns
        log_rows, log_columns = log_rows + rows.op("Log"), log_columns + columns.op("Log")

    bucket = similarity.size(1)
    scores = scores.slice(1, 0, bucket).slice(2, 0, bucket)
    log_rows, log_columns = log_rows.slice(1, 0, bucket), log_columns.slice(2, 0, bucket)
    by_row = scores + log_columns
    confidence = (by_row.max(2) + log_rows.squeeze(2)).op("Exp")
    pair.keep_mutual(by_row.argmax(2), (scores + log_rows).argmax(1), confidence)
