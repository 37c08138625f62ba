"""Where a request's time goes inside the server, from Triton's statistics before and after a trial."""

from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from matchserve.transport.connection import Connection
from matchserve.transport.retries import Deadline


class Split(NamedTuple):
    queue_ms: float
    compute_ms: float
    mean_batch: float


def totals(server: Connection, model: str, timeout: float) -> NDArray[np.int64]:
    """For the model, or each step of an ensemble: requests, nanoseconds queued and computing, rows and batches."""
    deadline, steps = Deadline(timeout), []
    config = server.ask("ModelConfig", deadline, name=model).config
    for name in [step.model_name for step in config.ensemble_scheduling.step] or [model]:
        of_versions = []
        for version in server.ask("ModelStatistics", deadline, name=name).model_stats:
            times = version.inference_stats
            computing = times.compute_input.ns + times.compute_infer.ns + times.compute_output.ns
            counts = version.inference_count, version.execution_count
            of_versions.append([times.success.count, times.queue.ns, computing, *counts])
        steps.append(np.sum(of_versions, axis=0))
    return np.array(steps, np.int64)


def split(added: NDArray[np.int64]) -> Split:
    """The times are summed over the steps, and the batch is that of the step that computes longest."""
    requests, queued, computing, rows, batches = added.T
    queue_ms, compute_ms = (float((x / np.maximum(requests, 1)).sum() / 1e6) for x in (queued, computing))
    return Split(queue_ms, compute_ms, float((rows / np.maximum(batches, 1))[computing.argmax()]))
