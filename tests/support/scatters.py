"""Scatter cases with their right answers, for the kernels on a GPU and for their stand-in on the CPU.

`python tests/support/scatters.py` runs the random ones on the GPU, for compute-sanitizer to watch.
"""

import contextlib
import itertools
import warnings
from functools import cache
from typing import NamedTuple

import numpy as np

from matchserve_plugins import ScatterError
from matchserve_plugins.operators import OPERATORS, REDUCTIONS, VALUE_TYPES

KINDS = [kind for kind in itertools.product(OPERATORS, REDUCTIONS, VALUE_TYPES) if kind[1:] != ("mean", "bool")]
POISON = 0xA5


class Case(NamedTuple):
    data: np.ndarray
    indices: np.ndarray
    updates: np.ndarray
    # Operator, reduction and axis.
    fields: dict


@cache
def node_tests():
    """ONNX's own, by name."""
    from onnx.backend.test.case.node import collect_testcases

    from matchserve_builder.convert.scatters import fields_of

    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        tests = [test for test in collect_testcases(None) if test.model.graph.node[0].op_type in OPERATORS]
    return {
        test.name: (Case(*inputs, fields_of(test.model.graph.node[0])), expected)
        for test in tests
        for inputs, (expected,) in test.data_sets
        if len(test.model.graph.node) == 1
    }


def random_case(seed, operator, reduction, dtype):
    """Any rank and depth, with negative and repeated indices, and sometimes no update at all."""
    random = np.random.default_rng(seed)
    rank = int(random.integers(1, 9))
    shape = tuple(random.integers(1, {1: 2000, 2: 60, 3: 12}.get(rank, 4), rank))
    axis = 0
    if operator == "ScatterND":
        depth = int(random.integers(0 if seed % 7 == 6 else 1, rank + 1))
        batch = tuple(random.integers(1, 12, random.integers(0, 3))) if seed % 5 != 4 else (0,)
        batch = batch[: 8 - rank + depth]
        lengths = np.array(shape[:depth], int)
        indices = random.integers(-lengths, lengths, (*batch, depth))
        updates_shape = batch + shape[depth:]
    else:
        axis = int(random.integers(-rank, rank))
        updates_shape = [int(random.integers(1, length + 1)) for length in shape]
        updates_shape[axis] = int(random.integers(1, 40)) if seed % 5 != 4 else 0
        indices = random.integers(-shape[axis], shape[axis], updates_shape)

    def values(size):
        # Sums and products of these are exact in any order, even in fp16.
        if reduction == "mul" and dtype != "bool":
            return random.choice([-1, 1, 1, 1, 0, 2], size, p=[0.3, 0.2, 0.2, 0.24, 0.02, 0.04]).astype(dtype)
        if dtype.startswith("int"):
            return random.integers(np.iinfo(dtype).min, np.iinfo(dtype).max, size, dtype)
        return np.asarray(random.integers(0 if dtype == "bool" else -9, 2 if dtype == "bool" else 9, size), dtype)

    index_type = np.int32 if (seed + len(reduction)) % 2 else np.int64
    fields = {"operator": operator, "reduction": reduction, "axis": axis}
    return Case(values(shape), indices.astype(index_type), np.asarray(values(tuple(updates_shape))), fields)


def one_at_a_time(case):
    """The specification's own loop."""
    data, indices, updates, fields = case
    if fields["operator"] == "ScatterND":
        steps = [(tuple(indices[at]), updates[at]) for at in np.ndindex(indices.shape[:-1])]
    else:
        axis = fields["axis"] % data.ndim
        steps = [((*at[:axis], indices[at], *at[axis + 1 :]), updates[at]) for at in np.ndindex(indices.shape)]
    if fields["reduction"] == "mean":
        totals, counts = data.astype(object), np.ones(data.shape, object)
        for target, update in steps:
            totals[target] += np.asarray(update).astype(object)
            counts[target] += 1
        return (totals / counts if data.dtype.kind == "f" else totals // counts).astype(data.dtype)
    combine = {"add": np.add, "mul": np.multiply, "min": np.minimum, "max": np.maximum}.get(fields["reduction"])
    result = data.copy()
    with np.errstate(over="ignore"):
        for target, update in steps:
            result[target] = combine(result[target], update) if combine else update
    return result


class OnGpu:
    """Calls a plugin's `enqueue` as TensorRT would, with exactly as much memory as it asks for."""

    def __init__(self):
        from matchserve_plugins.plugin import plugin_class
        from matchserve_runtime.engines import cuda, tensorrt_library

        cuda.use_device(0)
        self.cuda, self.stream = cuda, cuda.Stream()
        self.trt = tensorrt_library.load("tensorrt-rtx").api
        self.plugin_class = plugin_class(self.trt)

    def upload(self, array):
        memory = self.cuda.DeviceMemory(array.nbytes)
        self.stream.upload(memory.address, np.ascontiguousarray(array).ctypes.data, array.nbytes)
        self.stream.wait()
        return memory

    def download(self, memory, like):
        array = np.empty(like.shape, like.dtype)
        self.stream.download(array.ctypes.data, memory.address, array.nbytes)
        self.stream.wait()
        return array

    def describe(self, array):
        description = self.trt.PluginTensorDesc()
        description.dims, description.type = self.trt.Dims(array.shape), getattr(self.trt, array.dtype.name)
        return description

    def prepare(self, case):
        """The plugin, a call of its `enqueue`, and the output's memory."""
        plugin, arrays = self.plugin_class(**case.fields), case[:3]
        inputs = [self.upload(np.array(array, order="C")) for array in arrays]
        sizes = case.data.nbytes, plugin.scatter.workspace_bytes(case.indices.shape, case.updates.shape)
        output, workspace = (self.upload(np.full(size, POISON, np.uint8)) for size in sizes)
        described = list(map(self.describe, arrays))

        def enqueue():
            addresses = [memory.address for memory in inputs]
            plugin.enqueue(described, described[:1], addresses, [output.address], workspace.address, self.stream.handle)

        return plugin, enqueue, output

    def __call__(self, case):
        _, enqueue, output = self.prepare(case)
        enqueue()
        return self.download(output, case.data)


def out_of_range(case, seed):
    """One index is moved just outside its axis, or very far outside."""
    indices, limits = case.indices.copy(), np.iinfo(case.indices.dtype)
    is_nd = case.fields["operator"] == "ScatterND"
    length = case.data.shape[indices.shape[-1] - 1 if is_nd else case.fields["axis"]]
    indices.flat[-1] = (length, -length - 1, limits.max, limits.min)[seed % 4]
    return case._replace(indices=indices)


if __name__ == "__main__":
    gpu = OnGpu()
    for number, kind in enumerate(KINDS):
        for seed in number, number + 2 * len(KINDS):
            case = random_case(seed, *kind)
            np.testing.assert_array_equal(gpu(case), one_at_a_time(case))
            if case.indices.size:
                with contextlib.suppress(ScatterError):
                    gpu(out_of_range(case, seed))
    print(f"ran {len(KINDS)} kinds")
