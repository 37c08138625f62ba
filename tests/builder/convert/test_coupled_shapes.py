"""Axes whose lengths depend on one another, and those that one sample would pin."""

import re
import shlex

import numpy as np
import pytest

from matchserve_builder.convert.convert import convert
from matchserve_builder.convert.profiles import find_profile
from matchserve_runtime.errors import BadInput
from support.graphs import model_of, saved

CACHE = """g (float[1, %s] new, float[1, past] keys, float[1, past] values, float[1, %s] mask) => (float[1, t] y) {
    all_keys = Concat <axis = 1> (keys, new)  all_values = Concat <axis = 1> (values, new)
    mixed = Mul(all_keys, all_values)  y = Add(mixed, mask)
}"""


def converted(folder, text, engine="onnxruntime", **options):
    lines = []
    result = convert(saved(folder / "m.onnx", text), folder / "models", engine=engine, report=lines.append, **options)
    return result.program.shapes, "\n".join(lines)


@pytest.mark.parametrize(
    ("new", "flags", "lengths", "formula"),
    [
        ("n", ["new:1x1:1x4:1x16", "mask:1x1:1x12:1x64"], [3, 12, 79], "axis 1 of new + axis 1 of keys"),
        ("n", ["new:1x1:1x4:1x16", "mask:1x1:1x64:1x512"], [3, 12, 79], "axis 1 of new + axis 1 of keys"),
        ("1", ["mask:1x1:1x9:1x512"], [3, 9, 64], "axis 1 of keys + 1"),
    ],
)
def test_a_mask_over_past_and_new_tokens(tmp_path, new, flags, lengths, formula):
    shapes, report = converted(tmp_path, CACHE % (new, "total"), "tensorrt-rtx", shapes=["keys:1x2:1x8:1x63", *flags])
    assert [length for _, length in shapes["mask"]] == lengths
    assert f"axis 1 of mask = {formula}, so it now goes from {lengths[0]} to {lengths[2]}" in report


def test_a_length_that_is_named_by_its_formula_needs_no_flag():
    model = model_of(CACHE % ("n", "total"))
    model.graph.input[3].type.tensor_type.shape.dim[1].dim_param = "n + past"
    profile = find_profile(model, ["new:1x1:1x4:1x16", "keys:1x0:1x8:1x63"], [], [])
    assert profile.shapes["mask"] == [[1, 1], [1, 12], [1, 79]]


def test_a_refusal_does_not_ask_for_the_samples_that_it_has(tmp_path):
    np.savez(sample := tmp_path / "a.npz", x=np.ones(6))
    text = "g (float[n] x) => (float[1] y) { at = Constant <value_ints = [5]> ()  y = Gather(x, at) }"
    with pytest.raises(BadInput, match=r"x \[1\] .* change --shape .* or add a sample of just those shapes$"):
        converted(tmp_path, text, inputs=[sample], shapes=["x:1:6:9"])


def test_one_sample_says_what_it_pins_and_the_flag_frees_it(tmp_path):
    text = "g (float[n, 4] x, float[n, 1] gain) => (float[n, 4] y) { y = Mul(x, gain) }"
    np.savez(sample := tmp_path / "a.npz", x=np.ones((3, 4)), gain=np.ones((3, 1)))
    shapes, report = converted(tmp_path, text, inputs=[sample])
    assert shapes["x"] == [[3, 4]] * 3
    flags = shlex.split(re.search("Pinned: .* `(.*)`", report)[1])[1::2]
    # The second input follows the first, whose axis has the same name.
    shapes, report = converted(tmp_path, text, inputs=[sample], shapes=flags[:1])
    assert shapes == {"x": [[1, 4], [3, 4], [512, 4]], "gain": [[1, 1], [3, 1], [512, 1]]}
    assert "Pinned" not in report
