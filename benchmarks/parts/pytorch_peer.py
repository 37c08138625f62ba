"""C: SuperGlue in PyTorch, in fp16 with fused attention, and with Sinkhorn in fp32."""

import math
from pathlib import Path

import torch
from torch import Tensor
from torch.nn import functional

from cases import MAIN
from part import Part
from parts.peer_matcher import Tensors, device_inputs, time_matcher

HEADS, LAYERS, ITERATIONS, MATCH_THRESHOLD = 4, 18, 20, 0.2
BATCH_NORM_EPSILON = 1e-5
Linear = tuple[Tensor, Tensor]


class FusedSuperGlue:
    """Both sides go through each layer as one batch, so they need equal counts. Nothing in a call waits for the GPU."""

    def __init__(self, weights: Path, size: tuple[int, int], device: str, dtype: torch.dtype) -> None:
        self._stored = torch.load(weights / "superglue_outdoor.pth", map_location=device, weights_only=True)
        self._dtype = dtype
        self._centre, self._scale = torch.tensor(size, device=device) / 2, 0.7 * max(size)
        self._encoder = self._perceptron("kenc.encoder", 5)
        self._layers = [self._layer(f"gnn.layers.{index}") for index in range(LAYERS)]
        self._final = self._linear("final_proj")
        self._dustbin = float(self._stored["bin_score"])

    def _linear(self, name: str, norm: str = "") -> Linear:
        weight, bias = self._stored[f"{name}.weight"][:, :, 0], self._stored[f"{name}.bias"]
        if f"{norm}.weight" in self._stored:
            gain, shift, mean, variance = (
                self._stored[f"{norm}.{part}"] for part in ("weight", "bias", "running_mean", "running_var")
            )
            gain = gain / (variance + BATCH_NORM_EPSILON).sqrt()
            weight, bias = weight * gain[:, None], (bias - mean) * gain + shift
        return weight.to(self._dtype), bias.to(self._dtype)

    def _perceptron(self, name: str, depth: int) -> list[Linear]:
        return [self._linear(f"{name}.{3 * index}", f"{name}.{3 * index + 1}") for index in range(depth)]

    def _layer(self, name: str) -> tuple[Linear, Linear, list[Linear]]:
        weight, bias = self._linear(f"{name}.attn.merge")
        # The authors interleave the heads' channels.
        by_head = torch.arange(len(bias), device=bias.device).view(-1, HEADS).T.flatten()
        weights, biases = zip(*(self._linear(f"{name}.attn.proj.{index}") for index in range(3)), strict=True)
        projection = torch.cat([one[by_head] for one in weights]), torch.cat([one[by_head] for one in biases])
        return projection, (weight[:, by_head].contiguous(), bias), self._perceptron(f"{name}.mlp", 2)

    def __call__(self, inputs: Tensors) -> Tensors:
        keypoints, scores, descriptors = (
            torch.cat([inputs[f"{name}0"], inputs[f"{name}1"]]) for name in ("keypoints", "scores", "descriptors")
        )
        places = torch.cat([(keypoints - self._centre) / self._scale, scores[..., None]], dim=2).to(self._dtype)
        state = _through(self._encoder, places) + descriptors.mT.to(self._dtype).contiguous()
        for index, (projection, merge, perceptron) in enumerate(self._layers):
            heads = functional.linear(state, *projection).unflatten(2, (3, HEADS, -1)).permute(2, 0, 3, 1, 4)
            keys, values = heads[1:].flip(1) if index % 2 else heads[1:]
            message = functional.scaled_dot_product_attention(heads[0], keys, values).transpose(1, 2).flatten(2)
            state = state + _through(perceptron, torch.cat([state, functional.linear(message, *merge)], dim=2))
        first, second = functional.linear(state, *self._final).float()
        return _mutual(_sinkhorn(first @ second.T / math.sqrt(first.shape[1]), self._dustbin))


def _through(layers: list[Linear], state: Tensor) -> Tensor:
    for layer in layers[:-1]:
        state = functional.linear(state, *layer).relu_()
    return functional.linear(state, *layers[-1])


def _sinkhorn(scores: Tensor, dustbin: float) -> Tensor:
    """The logarithm of the assignment, without its dustbins."""
    count = len(scores)
    couplings = functional.pad(scores, (0, 1, 0, 1), value=dustbin)
    mass = functional.pad(scores.new_zeros(count), (0, 1), value=math.log(count))
    columns = torch.zeros_like(mass)
    for _ in range(ITERATIONS):
        rows = mass - (couplings + columns).logsumexp(1)
        columns = mass - (couplings + rows[:, None]).logsumexp(0)
    return scores + rows[:-1, None] + columns[:-1]


def _mutual(assignment: Tensor) -> Tensors:
    best = assignment.max(1), assignment.max(0)
    own, matched = torch.arange(len(assignment), device=assignment.device), {}
    for side, (values, partners) in enumerate(best):
        confidence = values.exp() * (best[1 - side].indices[partners] == own)
        kept = confidence > MATCH_THRESHOLD
        matched |= {f"matches{side}": partners.masked_fill(~kept, -1)[None], f"matching_scores{side}": confidence[None]}
    return matched


@torch.no_grad()
def run(part: Part) -> None:
    inputs = device_inputs()
    network = FusedSuperGlue(part.weights, MAIN.size, "cuda", torch.float16)
    time_matcher(part, inputs, lambda: network(inputs), f"PyTorch {torch.__version__}, fp16")
