"""The fused kernels as ops, around the small plan that is left of a network."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass

from matchserve_plugins.fused.assignment import Assignment
from matchserve_plugins.fused.keypoints import Keypoints
from matchserve_plugins.fused.operands import WIDTH, Addresses, Sizes
from matchserve_plugins.fused.stem import Stem
from matchserve_plugins.fused.transformer import Transformer
from matchserve_runtime.arrays import Tensors
from matchserve_runtime.devices import SCRATCH, Lengths, OnDevice, Op, Spec, laid_out
from matchserve_runtime.devices.gpu import GpuDevice
from matchserve_runtime.exports.dense import NMS_RADIUS, NMS_RECOVERY_ROUNDS


@dataclass(frozen=True)
class KernelOp:
    launch: Callable[[Lengths, Addresses], None]
    # What other ops or the pipeline use too, and the bytes of each tensor that only these kernels do.
    shared: Callable[[Lengths], Mapping[str, Spec]]
    private: Callable[[Lengths], Sizes] = lambda _: {}

    def tensors(self, lengths: Lengths) -> dict[str, Spec]:
        return {**self.shared(lengths), SCRATCH: Spec((laid_out(_bytes(self.private(lengths)))[1],), "uint8")}

    def enqueue(self, lengths: Lengths, at: OnDevice) -> None:
        offsets, _ = laid_out(_bytes(self.private(lengths)))
        private = {name: at[SCRATCH].address + offset for name, offset in offsets.items()}
        self.launch(lengths, {name: tensor.address for name, tensor in at.items()} | private)


def around_extractor(device: GpuDevice, plan: Op, weights: Tensors, slots: int) -> list[Op]:
    """SuperPoint: kernels run the large convolutions, the plan the small ones, and kernels choose the keypoints."""
    stem, keypoints = Stem(weights, device.hold), Keypoints(NMS_RADIUS, NMS_RECOVERY_ROUNDS, slots)
    stream = device.compute.stream.handle

    def shape(lengths: Lengths) -> tuple[int, int, int]:
        return lengths["batch"], lengths["height"], lengths["width"]

    def outputs(lengths: Lengths) -> dict[str, Spec]:
        return {
            "keypoints": Spec((lengths["batch"], slots, 2), "float32"),
            "scores": Spec((lengths["batch"], slots), "float32"),
            "descriptors": Spec((lengths["batch"], WIDTH, slots), "float16"),
        }

    before = KernelOp(
        lambda lengths, at: stem.enqueue(at, *shape(lengths), stream),
        lambda lengths: {"tile": Spec(shape(lengths), "uint8")},
        lambda lengths: stem.sizes(*shape(lengths)),
    )
    after = KernelOp(
        lambda lengths, at: keypoints.enqueue(at, *shape(lengths), stream),
        outputs,
        lambda lengths: keypoints.sizes(*shape(lengths)),
    )
    return [before, plan, after]


def around_matcher(device: GpuDevice, plan: Op, weights: Tensors) -> list[Op]:
    """SuperGlue or LightGlue: the plan embeds the keypoints, and kernels run the layers and the assignment."""
    layers, assignment = Transformer(weights, device.hold), Assignment(weights)
    stream = device.compute.stream.handle

    def outputs(lengths: Lengths) -> dict[str, Spec]:
        shape = lengths["batch"], 2, lengths["bucket"]
        return {"matches": Spec(shape, "int32"), "matching_scores": Spec(shape, "float32")}

    def match(lengths: Lengths, at: Addresses) -> None:
        layers.enqueue(at, 2 * lengths["batch"], lengths["bucket"], stream)
        assignment.enqueue(at, lengths["batch"], lengths["bucket"], stream)

    before = KernelOp(
        lambda lengths, at: assignment.prepare(at, lengths["batch"], lengths["bucket"], stream),
        lambda lengths: _bytes(assignment.sizes(lengths["batch"], lengths["bucket"])),
    )
    return [
        before,
        plan,
        KernelOp(match, outputs, lambda lengths: layers.sizes(2 * lengths["batch"], lengths["bucket"])),
    ]


def _bytes(sizes: Sizes) -> dict[str, Spec]:
    return {name: Spec((size,), "uint8") for name, size in sizes.items()}
