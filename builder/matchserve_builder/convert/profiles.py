"""The shapes that a model must accept, from `--shape` or from sample inputs."""

import math
import re
import shlex
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

import numpy as np
import onnx

from matchserve_builder.convert.reading import spec_of
from matchserve_runtime.arrays import Tensors
from matchserve_runtime.errors import BadInput
from matchserve_runtime.store.manifest import TensorSpec
from matchserve_runtime.store.program import Range

MAX_ELEMENTS = 2**31


@dataclass(frozen=True)
class Profile:
    shapes: dict[str, Range]
    # The ranges of the integer inputs whose values the user gave.
    values: dict[str, Range]
    # By input, a flag that would free the axes which the model leaves open and the samples give only one length.
    pinned: dict[str, str] = field(default_factory=dict)


def find_profile(
    model: onnx.ModelProto, shapes: Sequence[str], values: Sequence[str], samples: Sequence[Tensors]
) -> Profile:
    specs = {tensor.name: spec_of(tensor) for tensor in model.graph.input}
    rankless = {tensor.name for tensor in model.graph.input if not tensor.type.tensor_type.HasField("shape")}
    found = {name: range_of([list(sample[name].shape) for sample in samples]) for name in specs if samples}
    stated = dict(_parse("--shape", text, specs) for text in shapes)
    found |= stated
    for name, limits in found.items():
        if name not in rankless:
            _require_declared(specs[name], limits)
    for sample in samples:
        for name, (low, _, high) in found.items():
            if range_of([low, list(sample[name].shape), high])[::2] != [low, high]:
                raise BadInput(f"the sample's {name} has shape {sample[name].shape}, outside its --shape; widen that")
    sampled = [spec for spec in specs.values() if samples and spec.name not in stated.keys() | rankless]
    for spec in sampled:
        _widen_by_name(found[spec.name], spec, [(specs[name], limits) for name, limits in stated.items()], samples)
    pinned = {spec.name: flag for spec in sampled if (flag := _freeing_flag(spec, found[spec.name]))}
    _complete(found, specs, rankless)
    for name, (_, _, high) in found.items():
        if math.prod(high) >= MAX_ELEMENTS:
            raise BadInput(f"{name} could have {math.prod(high):,} elements, too many for a plan; lower its --shape")

    small = [name for name, spec in specs.items() if "int" in spec.dtype and _is_vector(found[name])]
    known = {name: range_of([sample[name].ravel().tolist() for sample in samples]) for name in small if samples}
    for name, limits in (_parse("--values", text, specs) for text in values):
        if name not in small or len(limits[0]) != int(np.prod(found[name][0])):
            raise BadInput(f"--values takes an integer scalar or short vector, with a value for each entry: not {name}")
        known[name] = limits
    return Profile({name: found[name] for name in specs}, known, pinned)


def has_end(profile: Profile, end: int, samples: Sequence[Tensors]) -> bool:
    """Whether a sample has the profile's smallest (0) or largest (2) shapes."""
    return any(all(list(one[name].shape) == limits[end] for name, limits in profile.shapes.items()) for one in samples)


def range_of(rows: Sequence[list[int]], name: str = "an input") -> Range:
    """The smallest, the usual and the largest of some shapes or values. The first row is the usual one."""
    if len({len(row) for row in rows}) > 1:
        raise BadInput(
            f"{name} has the shapes {', '.join(map(str, rows))}, and a plan needs one rank; "
            "choose input shapes that keep it, or export the model with explicit axes"
        )
    return [[min(one) for one in zip(*rows, strict=True)], rows[0], [max(one) for one in zip(*rows, strict=True)]]


def _is_vector(limits: Range) -> bool:
    """Whether a tensor has a fixed length, and is short enough to be a shape."""
    return limits[0] == limits[2] and len(limits[0]) <= 1 and sum(limits[0]) <= 8


def _parse(flag: str, text: str, specs: Mapping[str, TensorSpec]) -> tuple[str, Range]:
    # A name may hold colons itself, as TensorFlow's do.
    text = text.strip()
    names = [name for name in specs if text.startswith(f"{name}:")]
    if not names:
        raise BadInput(f"{flag} {text} names no input of the model; its inputs are {', '.join(specs)}")
    names.sort(key=lambda name: (text.count(":", len(name)) in (1, 3), len(name)))
    name, parts = names[-1], text[len(names[-1]) + 1 :].split(":")
    words = [[word for word in re.split(r"[xX\u00d7,\s]+", part.strip("[]() ")) if word] for part in parts]
    number = r"\d{1,18}" if flag == "--shape" else r"-?\d{1,18}"
    if len(parts) not in (1, 3) or not all(re.fullmatch(number, word) for part in words for word in part):
        raise BadInput(f"cannot read {flag} {text}; write {name}:MIN:OPT:MAX or {name}:ONLY, each like 1x3x480x640")
    low, usual, high = ([[int(word) for word in part] for part in words] * 3)[:3]
    if range_of([usual, low, high]) != [low, usual, high]:
        raise BadInput(f"{flag} {text} is out of order; on every axis, give MIN <= OPT <= MAX")
    return name, [low, usual, high]


def _require_declared(spec: TensorSpec, limits: Range) -> None:
    for shape in limits:
        pairs = zip(spec.shape, shape, strict=False)
        if len(shape) != len(spec.shape) or any(isinstance(fixed, int) and fixed != length for fixed, length in pairs):
            declared = "x".join(map(str, spec.shape)) or "a scalar"
            raise BadInput(f"the model takes {spec.name} as {declared}, which {shape} does not fit; change that shape")


def _widen_by_name(
    limits: Range, spec: TensorSpec, stated: Sequence[tuple[TensorSpec, Range]], samples: Sequence[Tensors]
) -> None:
    """An axis takes the range that --shape gave one of the same name, if no sample tells the two apart."""
    for axis, name in enumerate(spec.shape):
        for other, its_limits in stated:
            if isinstance(name, str) and name != "?" and name in other.shape:
                at = other.shape.index(name)
                if all(sample[spec.name].shape[axis] == sample[other.name].shape[at] for sample in samples):
                    limits[:] = [[*a[:axis], b[at], *a[axis + 1 :]] for a, b in zip(limits, its_limits, strict=True)]


def _freeing_flag(spec: TensorSpec, limits: Range) -> str | None:
    low, usual, high = map(list, limits)
    for axis, name in enumerate(spec.shape):
        if isinstance(name, str) and low[axis] == high[axis]:
            least, _, most = _suggestion(spec, axis)
            low[axis], high[axis] = min(least, usual[axis]), max(most, usual[axis] * (1 if least == most else 2))
    text = ":".join("x".join(map(str, shape)) for shape in (low, usual, high))
    return None if [low, usual, high] == limits else f"--shape {shlex.quote(f'{spec.name}:{text}')}"


def _complete(found: dict[str, Range], specs: Mapping[str, TensorSpec], rankless: set[str]) -> None:
    """A dimension takes the range of another of the same name."""
    by_name = {
        length: [shape[axis] for shape in limits]
        for name, limits in found.items()
        for axis, length in enumerate(specs[name].shape)
        if isinstance(length, str) and length != "?"
    }
    for length in {length for spec in specs.values() for length in spec.shape if isinstance(length, str)}:
        # The dynamo exporter names a length by its formula.
        terms = [[int(term)] * 3 if term.isdecimal() else by_name.get(term) for term in length.split(" + ")]
        if length not in by_name and len(terms) > 1 and all(terms):
            by_name[length] = np.sum([term for term in terms if term], axis=0).tolist()
    flags = []
    for name, spec in specs.items():
        if name in found:
            continue
        axes = [[length] * 3 if isinstance(length, int) else by_name.get(length) for length in spec.shape]
        filled = [known or _suggestion(spec, axis) for axis, known in enumerate(axes)]
        found[name] = [[axis[which] for axis in filled] for which in range(3)]
        if name in rankless or None in axes:
            text = "MIN:OPT:MAX" if name in rankless else ":".join("x".join(map(str, one)) for one in found[name])
            flags.append(f"--shape {shlex.quote(f'{name}:{text}')}")
    if flags:
        raise BadInput(
            f"the model has no shape specified for {len(flags)} of its inputs, and a plan needs the smallest, the "
            f"usual and the largest; add `{' '.join(flags)}`, with sizes that suit you, or --inputs SAMPLE.npz"
        )


def _suggestion(spec: TensorSpec, axis: int) -> list[int]:
    name = str(spec.shape[axis]).lower()
    if "batch" in name or (axis == 0 and len(spec.shape) > 2):
        return [1, 1, 4]
    if len(spec.shape) == 4:
        return [3, 3, 3] if "channel" in name else [64, 256, 512]
    return [1, 64, 512]
