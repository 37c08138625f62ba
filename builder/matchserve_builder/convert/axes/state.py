"""What is known of the followed axis so far."""

from dataclasses import dataclass, field

import onnx_ir as ir

from matchserve_builder.convert.rewriting import Declined, constant_of

# Entries of a shape: the number of items, and a multiple of it. Others are a number, a tensor and the axis whose
# length they are, or None if that is not known.
COUNT, MULTIPLE = "count", "multiple"
Entry = int | str | tuple[ir.Value, int] | None


@dataclass
class Followed:
    graph: ir.Graph
    # Where the axis lies in each tensor that has it.
    axes: dict[ir.Value, int]
    # Those tensors in which an item may take several consecutive entries of the axis, as after a reshape.
    in_blocks: set[ir.Value] = field(default_factory=set)
    # The shapes and scalars that hold its length.
    lengths: dict[ir.Value, list[Entry]] = field(default_factory=dict)
    # The shapes and scalars that hold only other lengths of its tensors.
    other_lengths: dict[ir.Value, list[Entry]] = field(default_factory=dict)

    def shape_entries(self, value: ir.Value) -> list[Entry]:
        entries: list[Entry] = [(value, at) if length is None else length for at, length in enumerate(shape_of(value))]
        entries[self.axes[value]] = MULTIPLE if value in self.in_blocks else COUNT
        return entries

    def reaches(self, node: ir.Node) -> bool:
        return any(value in self.axes or value in self.lengths for value in node.inputs)

    def axis(self, value: ir.Value | None) -> int | None:
        return None if value is None else self.axes.get(value)

    def entries(self, value: ir.Value | None) -> list[Entry]:
        """The entries of a shape, or of an integer scalar."""
        if value in self.lengths:
            return list(self.lengths[value])
        if value in self.other_lengths:
            return list(self.other_lengths[value])
        if (known := constant_of(value)) is not None:
            return list(known.ravel().tolist())
        shape = shape_of(value)
        if len(shape) > 1 or None in shape or value in self.axes:
            raise Declined("takes a shape that the graph does not state")
        return [None] * (shape[0] or 0) if shape else [None]


def shape_of(value: ir.Value | None) -> list[int | None]:
    if value is None or value.shape is None:
        raise Declined("takes a tensor of unknown rank")
    return [length if isinstance(length, int) else None for length in value.shape]
