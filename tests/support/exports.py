"""ONNX files as people really have them, traced from the authors' modules."""

import warnings
from functools import partial

import torch

from support import authors

MATCHER_OUTPUTS = ["matches0", "matches1", "matching_scores0", "matching_scores1"]


class _Traced(torch.nn.Module):
    def __init__(self, inner, call):
        super().__init__()
        self.inner, self.call = inner, call

    def forward(self, *tensors):
        return self.call(self.inner, *tensors)


@authors.without_denormals
def export(path, inner, call, inputs, outputs, opset, dynamic=None, **options):
    with warnings.catch_warnings(), torch.no_grad():
        warnings.simplefilter("ignore")
        torch.onnx.export(
            _Traced(inner, call).eval(),
            tuple(inputs.values()),
            path,
            input_names=list(inputs),
            output_names=outputs,
            opset_version=opset,
            dynamic_axes=dynamic,
            dynamo=False,
            **options,
        )
    return path


class Shaped:
    """The authors' SuperGlue takes images, and reads only their shape."""

    def __init__(self, shape):
        self.shape = shape


def superglue(path, count=None, size_type=torch.float32, **config):
    """With the image shapes as inputs, and no masks. A `count` fixes the number of keypoints."""
    model = authors.module("superglue").SuperGlue({"weights": "outdoor", "sinkhorn_iterations": 20} | config)
    inputs, dynamic = {}, {}
    for side in 0, 1:
        n = count or 40 + side
        inputs[f"image{side}_shape"] = torch.tensor([1, 1, 480, 640], dtype=size_type)
        for name, shape in ("scores", (1, n)), ("keypoints", (1, n, 2)), ("descriptors", (1, 256, n)):
            inputs[f"{name}{side}"] = torch.rand(shape)
            dynamic[f"{name}{side}"] = {0: "batch_size", shape.index(n): f"num_keypoints{side}"}

    def call(model, *tensors):
        data = dict(zip(inputs, tensors, strict=True))
        matched = model(data | {f"image{side}": Shaped(data[f"image{side}_shape"]) for side in (0, 1)})
        return tuple(matched[name] for name in MATCHER_OUTPUTS)

    return export(path, model, call, inputs, MATCHER_OUTPUTS, 12, None if count else dynamic)


def _superpoint(**config):
    return authors.module("superpoint").SuperPoint({"device": "cpu"} | config)


def superpoint_maps(net, x, activation=torch.relu):
    for stage in "1234":
        x = x if stage == "1" else net.pool(x)
        x = activation(getattr(net, f"conv{stage}b")(activation(getattr(net, f"conv{stage}a")(x))))
    descriptors = net.convDb(activation(net.convDa(x)))
    return net.convPb(activation(net.convPa(x))), descriptors / descriptors.norm(dim=1).unsqueeze(1)


def dense_superpoint(path, activation=torch.relu):
    """The two heads' maps, under names that say nothing. Another activation makes it another network."""
    call = partial(superpoint_maps, activation=activation)
    dynamic = {"input": {0: "batch_size", 2: "height", 3: "width"}, "output": {0: "batch_size"}}
    return export(path, _superpoint(), call, {"input": torch.rand(1, 1, 16, 16)}, ["output"], 10, dynamic)


def whole_superpoint(path, grey, activation=None, **config):
    """The whole module, traced on one image. It has a 3-D MaxPool, and that image's size baked in."""
    model = _superpoint(**{"max_keypoints": 1024} | config)
    model.relu = activation or model.relu
    outputs = ["keypoints", "scores", "descriptors"]

    def call(net, image):
        found = net({"image": image})
        return tuple(found[name][0] for name in outputs)

    image = torch.tensor(grey / 255, dtype=torch.float32)[None, None]
    dynamic = {"image": {2: "height", 3: "width"}, "keypoints": {0: "n"}, "scores": {0: "n"}, "descriptors": {1: "n"}}
    return export(path, model, call, {"image": image}, outputs, 16, dynamic)


def lightglue(path, model):
    """At opset 16, where each slice assignment becomes a ScatterND."""
    inputs, dynamic = {}, {}
    for side, n in enumerate((40, 41)):
        inputs |= {f"kpts{side}": torch.rand(1, n, 2), f"desc{side}": torch.rand(1, n, model.conf.input_dim)}
        inputs[f"size{side}"] = torch.tensor([[640.0, 480.0]])
        dynamic |= {f"{name}{side}": {1: f"n{side}"} for name in ("kpts", "desc")}

    def call(model, *tensors):
        names = "keypoints", "descriptors", "image_size"
        matched = model({f"image{side}": dict(zip(names, tensors[3 * side :], strict=False)) for side in (0, 1)})
        return tuple(matched[name] for name in MATCHER_OUTPUTS)

    repeat = torch.Tensor.repeat_interleave
    # The exporter mistakes a negative axis here.
    torch.Tensor.repeat_interleave = lambda x, times, dim: repeat(x, times, dim=dim % x.dim())
    try:
        return export(path, model, call, inputs, ["matches0", "matches1", "mscores0", "mscores1"], 16, dynamic)
    finally:
        del torch.Tensor.repeat_interleave
