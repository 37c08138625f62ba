"""A matcher that takes both images' features in one batch, as LightGlue-ONNX's does from version 2.0."""

import onnx
from onnx import helper

from matchserve_builder.convert.dataflow import with_graph
from matchserve_builder.exports.source import Source


def is_interleaved(source: Source) -> bool:
    """Whether it takes one tensor of descriptors, (2B, N, D), and at most one of keypoints."""
    shapes = [spec.shape for spec in source.original.inputs]
    in_pairs = all(len(shape) == 3 and (isinstance(shape[0], str) or shape[0] == 2) for shape in shapes)
    return in_pairs and len(shapes) <= 2 and sum(shape[-1] != 2 for shape in shapes) == 1


def with_sides_apart(source: Source) -> Source:
    """The same matcher with inputs for each image, which must then have the same count."""
    model, inputs, joining, roles = source.model, list[onnx.ValueInfoProto](), [], dict[str, str]()
    for tensor, spec in zip(model.graph.input, source.original.inputs, strict=True):
        names = [f"{spec.name}[{side}]" for side in (0, 1)]
        kind = "keypoints" if spec.shape[-1] == 2 else "descriptor_rows"
        roles |= {name: f"{kind}{side}" for side, name in enumerate(names)}
        dtype = tensor.type.tensor_type.elem_type
        inputs += [helper.make_tensor_value_info(name, dtype, [1, *spec.shape[1:]]) for name in names]
        joining.append(helper.make_node("Concat", names, [spec.name], axis=0))
    return source.part(
        "matcher", with_graph(model, [*joining, *model.graph.node], inputs, [*model.graph.output]), roles
    )
