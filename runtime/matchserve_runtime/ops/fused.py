"""The fused kernels as ops, around the small plan that is left of a network."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass

from matchserve_plugins.fused.assignment import Assignment
from matchserve_plugins.fused.keypoints import Keypoints
from matchserve_plugins.fused.operands import WIDTH, Addresses
from matchserve_plugins.fused.stem import Stem
from matchserve_plugins.fused.transformer import Transformer
from matchserve_runtime.arrays import Tensors
from matchserve_runtime.devices import Lengths, OnDevice, Op, Spec
from matchserve_runtime.devices.gpu import GpuDevice
from matchserve_runtime.own.dense import NMS_RADIUS, NMS_RECOVERY_ROUNDS
from matchserve_runtime.settings import MAX_KEYPOINTS


@dataclass(frozen=True)
class Kernels:
    tensors: Callable[[Lengths], Mapping[str, Spec]]
    launch: Callable[[Lengths, Addresses], None]

    def enqueue(self, lengths: Lengths, at: OnDevice) -> None:
        self.launch(lengths, {name: tensor.address for name, tensor in at.items()})


def around_extractor(device: GpuDevice, plan: Op, weights: Tensors) -> list[Op]:
    """SuperPoint: kernels run the large convolutions, the plan the small ones, and kernels choose the keypoints."""
    stem, keypoints = Stem(weights, device.hold), Keypoints(NMS_RADIUS, NMS_RECOVERY_ROUNDS, MAX_KEYPOINTS)
    stream = device.compute.stream.handle

    def shape(lengths: Lengths) -> tuple[int, int, int]:
        return lengths["batch"], lengths["height"], lengths["width"]

    def outputs(lengths: Lengths) -> dict[str, Spec]:
        return _scratch(keypoints.sizes(*shape(lengths))) | {
            "keypoints": Spec((lengths["batch"], MAX_KEYPOINTS, 2), "float32"),
            "scores": Spec((lengths["batch"], MAX_KEYPOINTS), "float32"),
            "descriptors": Spec((lengths["batch"], WIDTH, MAX_KEYPOINTS), "float16"),
        }

    return [
        Kernels(
            lambda lengths: {"tile": Spec(shape(lengths), "uint8")} | _scratch(stem.sizes(*shape(lengths))),
            lambda lengths, at: stem.enqueue(at, *shape(lengths), stream),
        ),
        plan,
        Kernels(outputs, lambda lengths, at: keypoints.enqueue(at, *shape(lengths), stream)),
    ]


def around_matcher(device: GpuDevice, plan: Op, weights: Tensors) -> list[Op]:
    """SuperGlue or LightGlue: the plan embeds the keypoints, and kernels run the layers and the assignment."""
    layers, assignment = Transformer(weights, device.hold), Assignment(weights)
    stream = device.compute.stream.handle

    def outputs(lengths: Lengths) -> dict[str, Spec]:
        pairs, bucket = lengths["batch"], lengths["bucket"]
        return _scratch(layers.sizes(2 * pairs, bucket)) | {
            "matches": Spec((pairs, 2, bucket), "int32"),
            "matching_scores": Spec((pairs, 2, bucket), "float32"),
        }

    def match(lengths: Lengths, at: Addresses) -> None:
        layers.enqueue(at, 2 * lengths["batch"], lengths["bucket"], stream)
        assignment.enqueue(at, lengths["batch"], lengths["bucket"], stream)

    return [
        Kernels(
            lambda lengths: _scratch(assignment.sizes(lengths["batch"], lengths["bucket"])),
            lambda lengths, at: assignment.prepare(at, lengths["batch"], lengths["bucket"], stream),
        ),
        plan,
        Kernels(outputs, match),
    ]


def _scratch(sizes: Mapping[str, int]) -> dict[str, Spec]:
    return {name: Spec((size,), "uint8") for name, size in sizes.items()}
