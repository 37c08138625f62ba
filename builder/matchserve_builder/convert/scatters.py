"""Decides which scatter nodes the engine's own layer gets exactly right, and which need our kernels."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

import onnx

from matchserve_builder.convert import distinct, reductions
from matchserve_builder.convert.dataflow import DataFlow, attributes_of, inputs_of, label, with_outputs
from matchserve_builder.convert.distinct import Verdict
from matchserve_builder.convert.original import open_session
from matchserve_builder.convert.profiles import Profile
from matchserve_plugins.operators import OPERATORS
from matchserve_runtime.arrays import Tensors
from matchserve_runtime.errors import BadInput
from matchserve_runtime.store.manifest import ONNX_RUNTIME

MODES = ("auto", "plugin", "native")
# The values of some operand of these can decide the shape of their output, whichever it is or from the second on.
SHAPED_BY_ANY = ("Compress", "ConstantOfShape", "If", "Loop", "NonMaxSuppression", "NonZero", "Range", "Unique")
SHAPED_BY_LATER = ("Expand", "OneHot", "Pad", "Reshape", "Resize", "Slice", "Split", "Tile", "TopK")


@dataclass
class Choice:
    """Which scatters run where. Nodes are named by their outputs."""

    # Those that go to our kernels.
    ours: set[str] = field(default_factory=set)
    # Those that stay native, though an index may repeat.
    racing: set[str] = field(default_factory=set)
    notes: list[str] = field(default_factory=list)


@dataclass(frozen=True)
class Trials:
    profile: Profile
    # Samples that take in both ends of the profile. They can be slow to make.
    inputs: Callable[[], Sequence[Tensors]]


def fields_of(node: onnx.NodeProto) -> dict[str, Any]:
    attributes = attributes_of(node)
    return {
        "operator": node.op_type,
        "reduction": attributes.get("reduction", "none"),
        "axis": attributes.get("axis", 0),
    }


def require_unambiguous(model: onnx.ModelProto, trials: Trials) -> None:
    """Refuse a scatter that may have lost its sum. Call this before folding constants, which can remove one."""
    for flow, node in reductions.possible_sums(model):
        if not _verdict(model, flow, node, trials).is_distinct:
            raise reductions.refusal_of_sum(node)


def choose(model: onnx.ModelProto, mode: str, trials: Trials, ours: str, *, on_cpu: bool) -> Choice:
    """Decide for each scatter. `ours` is what the notes call our kernels."""
    choice = Choice()
    for flow in DataFlow(model.graph).nested():
        for node in (node for node in flow.graph.node if node.op_type in OPERATORS):
            verdict, reduction = _verdict(model, flow, node, trials), fields_of(node)["reduction"]
            if mode == "native" and reduction != "none":
                raise BadInput(
                    f"{label(node)} reduces with {reduction}, which needs the plugin; drop --scatternd native"
                )
            if not flow.is_body and (mode == "plugin" or (mode == "auto" and not verdict.is_distinct)):
                choice.ours.add(node.output[0])
                how = f"{ours}, " + ("as asked" if mode == "plugin" else f"because {verdict.reason}")
            elif verdict.is_distinct:
                how = f"native, because {verdict.reason}"
            elif on_cpu:
                choice.racing.add(node.output[0])
                how = f"native, in a graph that runs on one thread because {verdict.reason}"
            elif mode == "native":
                how = f"native, as asked, though {verdict.reason} and then the result is undefined"
            else:
                raise BadInput(
                    f"{label(node)} needs our kernel because {verdict.reason}, and that cannot run inside an If, a "
                    f"Loop or a Scan; move the scatter out of it, or serve the model with --engine {ONNX_RUNTIME}"
                )
            choice.notes.append(f"{label(node)}: {how}")
    return choice


def _verdict(model: onnx.ModelProto, flow: DataFlow, node: onnx.NodeProto, trials: Trials) -> Verdict:
    if (reduction := fields_of(node)["reduction"]) != "none":
        return Verdict(False, f"it reduces with {reduction}")
    verdict, (data, indices, _) = distinct.from_structure(flow, node), node.input
    if verdict.is_distinct or flow.is_body or indices in flow.from_values:
        return verdict
    session = open_session(with_outputs(model, [data, indices]))
    operands = [(found[data].shape, found[indices]) for found in map(session.run, trials.inputs())]
    return distinct.from_trials(node, operands, is_constant=_is_constant(flow, indices, trials.profile))


def _is_constant(flow: DataFlow, name: str, profile: Profile) -> bool:
    """Whether a tensor that follows from shapes is the same for every input in the profile."""
    varying = {tensor for tensor, (low, _, high) in profile.shapes.items() if low != high}
    for node in flow.needed_for([name]):
        operands = inputs_of(node)
        deciding = operands if node.op_type in SHAPED_BY_ANY else operands[1:] * (node.op_type in SHAPED_BY_LATER)
        if varying.intersection(operands) or flow.from_values.intersection(deciding):
            return False
    return True
