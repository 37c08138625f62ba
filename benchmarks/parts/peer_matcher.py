"""Times a peer's matcher on one pair, with PyTorch's memory, stream and CUDA graphs."""

from collections.abc import Callable
from typing import Any

import torch

from cases import MAIN
from part import Part, matched_ends
from ratios import GRAPH
from results import Measure

Tensors = dict[str, torch.Tensor]
DESCRIPTOR_WIDTH = 256


def input_shapes() -> dict[str, tuple[int, ...]]:
    """By the names that the authors use."""
    count = MAIN.keypoints
    shapes = {"keypoints": (1, count, 2), "scores": (1, count), "descriptors": (1, DESCRIPTOR_WIDTH, count)}
    return {f"{name}{side}": shape for side in (0, 1) for name, shape in shapes.items()}


def device_inputs() -> Tensors:
    """This also leaves the default stream, which cannot be captured and on which TensorRT synchronises."""
    torch.cuda.set_stream(torch.cuda.Stream())
    return {name: torch.rand(shape, device="cuda") for name, shape in input_shapes().items()}


def time_matcher(part: Part, inputs: Tensors, launch: Callable[[], Tensors], name: str) -> None:
    """`launch` queues the work that reads `inputs`, and returns the tensors that it will fill."""
    for _ in range(3):
        outputs = launch()
    staged, fetched = (
        {name: torch.empty(tensor.shape, dtype=tensor.dtype, pin_memory=True) for name, tensor in tensors.items()}
        for tensors in (inputs, outputs)
    )
    torch.cuda.synchronize()
    part.wait_for_turn()
    arrays = MAIN.reference(part.folder)
    stream = torch.cuda.current_stream()

    def ends(matched: Any) -> Any:
        matches0 = torch.as_tensor(matched["matches0"]).cpu().numpy()[0]
        return matched_ends([arrays["keypoints0"], arrays["keypoints1"]], matches0)

    def time_both_ways(start: Callable[[], Tensors], detail: str) -> None:
        def on_device() -> Tensors:
            matched = start()
            stream.synchronize()
            return matched

        def from_host() -> dict[str, Any]:
            for name in staged:
                staged[name].numpy()[0] = arrays[name]
                inputs[name].copy_(staged[name], non_blocking=True)
            for name, tensor in start().items():
                fetched[name].copy_(tensor, non_blocking=True)
            stream.synchronize()
            return {name: tensor.numpy().copy() for name, tensor in fetched.items()}

        # The first leaves the real features on the device for the second.
        part.time(Measure.FROM_HOST, from_host, ends, detail=detail)
        part.time(Measure.ON_DEVICE, on_device, ends, detail=detail)

    time_both_ways(launch, name)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph, stream=stream, capture_error_mode="thread_local"):
        captured = launch()

    def replay() -> Tensors:
        graph.replay()
        return captured

    # An empty recording must not pass for a correct one.
    captured["matches0"].fill_(-1)
    time_both_ways(replay, f"{name}, {GRAPH}")
