"""Runs the requests of a converted model whose rows are independent as one."""

from collections import defaultdict
from collections.abc import Sequence

import numpy as np

from matchserve_runtime.arrays import Tensors
from matchserve_runtime.engines.program import ProgramRunner
from matchserve_runtime.errors import Failure


def run_joined(runner: ProgramRunner, requests: Sequence[Tensors], *, few_shapes: bool) -> list[Tensors]:
    """The outputs of each request. Together they have no more rows than the model takes.

    With `few_shapes`, a joined batch is filled up to a power of two, for an engine that compiles anew for each shape.
    """
    groups = defaultdict(list)
    for index, request in enumerate(requests):
        groups[tuple(request[spec.name].shape[1:] for spec in runner.program.inputs)].append(index)
    answers: dict[int, Tensors] = {}
    for group in groups.values():
        alike = [requests[index] for index in group]
        found = _run_as_one(runner, alike, few_shapes) if len(alike) > 1 else [runner.run(alike[0])]
        answers.update(zip(group, found, strict=True))
    return [answers[index] for index in range(len(requests))]


def _run_as_one(runner: ProgramRunner, requests: list[Tensors], few_shapes: bool) -> list[Tensors]:
    first = runner.program.inputs[0].name
    ends = np.cumsum([len(request[first]) for request in requests]).tolist()
    rows = min(1 << (ends[-1] - 1).bit_length(), runner.program.shapes[first][-1][0]) if few_shapes else ends[-1]
    joined = {}
    for name, array in requests[0].items():
        filling = np.repeat(array[:1], max(rows - ends[-1], 0), axis=0)
        joined[name] = np.concatenate([*(request[name] for request in requests), filling])
    outputs = runner.run(joined)
    if any(array.shape[:1] != (rows,) for array in outputs.values()):
        raise Failure("a batch did not give one row for each of its own")
    return [{name: array[a:b] for name, array in outputs.items()} for a, b in zip([0, *ends], ends, strict=False)]
