"""Small PyTorch models of the kinds that TensorRT refuses, and their files from either exporter."""

import contextlib
import tempfile
import warnings
from collections.abc import Callable
from dataclasses import dataclass
from importlib.metadata import version
from pathlib import Path

import numpy as np
import torch
from torch import nn

from matchserve_runtime.files import digest

EXPORTERS = ("torchscript", "dynamo")


class YoloHead(nn.Module):
    """As YOLOv5 decodes its boxes: in place, through slices."""

    def __init__(self):
        super().__init__()
        self.conv = nn.Conv2d(8, 3 * 7, 1)
        self.register_buffer("anchors", torch.tensor([[10.0, 13], [16, 30], [33, 23]]).view(1, 3, 1, 1, 2))

    def forward(self, x):
        batch, _, rows, columns = x.shape
        y = self.conv(x).view(batch, 3, 7, rows, columns).permute(0, 1, 3, 4, 2).contiguous().sigmoid()
        ys, xs = torch.meshgrid(torch.arange(rows), torch.arange(columns), indexing="ij")
        y[..., 0:2] = (y[..., 0:2] * 2 - 0.5 + torch.stack((xs, ys), 2).float()) * 8
        y[..., 2:4] = (y[..., 2:4] * 2) ** 2 * self.anchors
        return y.view(batch, -1, 7)


class IndexAdd(nn.Module):
    def forward(self, table, index, rows):
        return table.index_add(0, index, rows * 2)


class GraphNetwork(nn.Module):
    def __init__(self):
        super().__init__()
        self.message, self.update = nn.Linear(8, 8), nn.Linear(16, 8)

    def forward(self, nodes, edges):
        messages = self.message(nodes[edges[0]])
        targets = edges[1][:, None].expand_as(messages)
        total = torch.zeros_like(nodes).scatter_add(0, targets, messages)
        largest = torch.full_like(nodes, -9).scatter_reduce(0, targets, messages, "amax")
        return self.update(torch.cat([total, largest], 1))


class PillarScatter(nn.Module):
    """PointPillars puts each cloud's pillars on its own canvas. A row of `cells` is the cloud, y and x."""

    def forward(self, pillars, cells):
        canvases = []
        for cloud in range(2):
            canvas = torch.zeros(4, 8 * 8)
            mask = cells[:, 0] == cloud
            own = cells[mask, :]
            canvas[:, own[:, 1] * 8 + own[:, 2]] = pillars[mask, :].t()
            canvases.append(canvas)
        return torch.stack(canvases).view(2, 4, 8, 8)


class CachedAttention(nn.Module):
    """One step of a decoder. The mask covers the past tokens and the new ones."""

    def __init__(self):
        super().__init__()
        self.project = nn.Linear(8, 24)

    def forward(self, x, past, mask):
        query, key, value = self.project(x).chunk(3, 2)
        present = torch.cat([past, torch.stack([key, value], 1)], 2)
        logits = query @ present[:, 0].transpose(1, 2) + (1 - mask[:, None]) * -1e4
        return logits.softmax(2) @ present[:, 1], present


class MaskedAssignment(nn.Module):
    def forward(self, x, mask, v):
        y = x * 2
        y[mask] = v
        return y


def _floats(random, *shape):
    return random.standard_normal(shape, np.float32)


def _pillars(random, count):
    # With few pillars the second cloud has none.
    cells = random.permutation(128 if count > 3 else 64)[:count]
    return _floats(random, count, 4), np.stack(np.unravel_index(cells, (2, 8, 8)), 1)


def _masked(random, rows, count):
    mask = random.permutation(rows * 4).reshape(rows, 4) < count
    return _floats(random, rows, 4), mask, _floats(random, count)


def _cached(random, new, past):
    mask = (np.arange(new + past)[None] % 5 != 1).astype(np.float32)
    return _floats(random, 1, new, 8), _floats(random, 1, 2, past, 8), mask


@dataclass(frozen=True)
class Case:
    module: type[nn.Module]
    # The names of each input's axes that vary.
    axes: dict[str, dict[int, str]]
    make: Callable
    # The arguments of `make` for the samples that it is converted with, and for requests of other sizes.
    samples: list[tuple[int, ...]]
    requests: list[tuple[int, ...]]

    def model(self):
        torch.manual_seed(0)
        return self.module().eval()

    def inputs(self, size):
        return dict(zip(self.axes, self.make(np.random.default_rng(size), *size), strict=True))

    def expected(self, inputs):
        with torch.no_grad():
            found = self.model()(*map(torch.tensor, inputs.values()))
        return [tensor.numpy() for tensor in (found if isinstance(found, tuple) else [found])]


def exported(name, exporter):
    """A case's ONNX file and its samples. Exporting takes seconds, so they are kept until their source changes."""
    case, key = (
        CASES[name],
        digest(Path(__file__).read_bytes() + f"{torch.__version__} {version('onnxscript')}".encode()),
    )
    folder = Path.home() / ".cache" / "matchserve-tests" / "torch-models" / f"{name}-{exporter}-{key[:16]}"
    if not folder.exists():
        folder.parent.mkdir(parents=True, exist_ok=True)
        unfinished = Path(tempfile.mkdtemp(dir=folder.parent))
        export(case.model(), case.inputs(case.samples[0]), case.axes, unfinished / "model.onnx", exporter)
        for number, size in enumerate(case.samples):
            np.savez(unfinished / f"{number}.npz", **case.inputs(size))
        # Another process may have been quicker.
        with contextlib.suppress(OSError):
            unfinished.rename(folder)
    return folder / "model.onnx", sorted(folder.glob("*.npz"))


def export(model, inputs, axes, path, exporter):
    if exporter == "dynamo":
        options = {"dynamic_shapes": [dict.fromkeys(one, torch.export.Dim.DYNAMIC) for one in axes.values()]}
    else:
        options = {"dynamic_axes": axes}
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        example = tuple(map(torch.tensor, inputs.values()))
        options |= {"opset_version": 18, "dynamo": exporter == "dynamo", "verbose": False}
        torch.onnx.export(model, example, path, input_names=list(inputs), **options)
    return path


CASES = {
    "yolo": Case(
        YoloHead,
        {"x": {0: "batch", 2: "rows", 3: "columns"}},
        lambda random, batch, rows, columns: [_floats(random, batch, 8, rows, columns)],
        [(2, 5, 6), (1, 2, 2), (4, 20, 20)],
        [(1, 3, 4), (3, 10, 7), (4, 20, 19)],
    ),
    "index-add": Case(
        IndexAdd,
        {"table": {0: "n"}, "index": {0: "k"}, "rows": {0: "k"}},
        lambda random, n, k: [_floats(random, n, 4), random.integers(0, n, k), _floats(random, k, 4)],
        [(5, 9), (2, 1), (40, 300)],
        [(2, 7), (17, 3), (39, 299)],
    ),
    "graph": Case(
        GraphNetwork,
        {"nodes": {0: "n"}, "edges": {1: "e"}},
        lambda random, n, e: [_floats(random, n, 8), random.integers(0, n, (2, e))],
        [(6, 11), (2, 1), (50, 400)],
        [(3, 9), (20, 5), (49, 400)],
    ),
    "pillars": Case(
        PillarScatter,
        {"pillars": {0: "n"}, "cells": {0: "n"}},
        _pillars,
        [(20,), (1,), (128,)],
        [(3,), (50,), (127,)],
    ),
    "cache": Case(
        CachedAttention,
        {"x": {1: "new"}, "past": {2: "past"}, "mask": {1: "total"}},
        _cached,
        # No sample has both the smallest lengths, or both the largest.
        [(3, 5), (16, 0), (1, 63)],
        [(1, 0), (7, 20), (16, 63)],
    ),
    "masked": Case(
        MaskedAssignment,
        {"x": {0: "n"}, "mask": {0: "n"}, "v": {0: "k"}},
        _masked,
        [(5, 7), (1, 0), (30, 100)],
        [(2, 0), (9, 1), (25, 100)],
    ),
}
