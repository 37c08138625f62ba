"""Reads an ONNX file, or says what it is instead."""

from pathlib import Path

import onnx
from google.protobuf.message import DecodeError
from onnx import external_data_helper

from matchserve_runtime.errors import BadInput
from matchserve_runtime.store.manifest import TensorSpec

LFS_POINTER = b"version https://git-lfs"
# An ONNX file starts with its format version, as protobuf field 1.
FIRST_BYTE = b"\x08"
# What is often passed instead, by how it starts.
OTHER_FILES = {
    b"PK": "is a zip archive, such as a PyTorch checkpoint, and not ONNX; export the model with torch.onnx.export",
    b"\x80": "is a Python pickle, such as a PyTorch checkpoint, and not ONNX; export the model with torch.onnx.export",
    b"<": "is a web page, and not ONNX; download the raw file",
    LFS_POINTER: "is a Git LFS pointer, not the model; run `git lfs pull` there",
}
NUMERIC = ("bool", "int", "uint", "float16", "float32", "float64")


def read_onnx(path: Path) -> tuple[onnx.ModelProto, list[str]]:
    """The model with its external data read in, and a note on that if it had any."""
    model = _parse(path)
    notes = _read_external_data(model, path)
    # Older exporters list the weights among the inputs too.
    weights = {tensor.name for tensor in model.graph.initializer}
    inputs = [tensor for tensor in model.graph.input if tensor.name not in weights]
    del model.graph.input[:]
    model.graph.input.extend(inputs)
    model.ir_version = max(model.ir_version, 4)
    if not inputs:
        raise BadInput(f"{path} has no inputs, so there is nothing to serve; export it again with inputs")
    for tensor in (*inputs, *model.graph.output):
        kind = tensor.type.WhichOneof("value")
        typed = kind == "tensor_type" and tensor.type.tensor_type.elem_type
        if (typed and not spec_of(tensor).dtype.startswith(NUMERIC)) or (not typed and (tensor in inputs or kind)):
            raise BadInput(
                f"{path} has {tensor.name!r}, which is not a tensor of booleans, integers, float16, float32 or "
                "float64; export the part of the model that works on those"
            )
    return model, notes + _separate_outputs(model.graph)


def _separate_outputs(graph: onnx.GraphProto) -> list[str]:
    """In a plan, every input and output is a tensor of its own, with its own name."""
    outputs, notes = list({tensor.name: tensor for tensor in graph.output}.values()), []
    for tensor in outputs:
        if any(tensor.name == other.name for other in graph.input):
            graph.node.append(onnx.helper.make_node("Identity", [tensor.name], [f"{tensor.name}_out"]))
            notes.append(f"outputs: {tensor.name} is an input too, so it comes back as {tensor.name}_out")
            tensor.name += "_out"
    del graph.output[:]
    graph.output.extend(outputs)
    return notes


def spec_of(tensor: onnx.ValueInfoProto) -> TensorSpec:
    """A dimension that varies has its name, or "?". A tensor that states no shape looks like a scalar."""
    kind = tensor.type.tensor_type
    dtype = onnx.helper.tensor_dtype_to_np_dtype(kind.elem_type).name
    lengths = [axis.dim_value if axis.dim_value > 0 else axis.dim_param or "?" for axis in kind.shape.dim]
    return TensorSpec(tensor.name, dtype, lengths)


def _parse(path: Path) -> onnx.ModelProto:
    if not path.is_file():
        raise BadInput(f"{path} {'is a folder' if path.is_dir() else 'does not exist'}; give an .onnx file")
    try:
        content = path.read_bytes()
    except OSError as error:
        raise BadInput(f"cannot read {path} ({error.strerror}); check its permissions") from error
    if not content:
        raise BadInput(f"{path} is empty; download or export it again")
    for start, problem in OTHER_FILES.items():
        if content[:100].lstrip(b" \r\n\xef\xbb\xbf").startswith(start):
            raise BadInput(f"{path} {problem}")
    try:
        model: onnx.ModelProto = onnx.ModelProto.FromString(content)
    except DecodeError:
        model = onnx.ModelProto()
    if model.graph.output and model.opset_import:
        return model
    if content.startswith(FIRST_BYTE):
        raise BadInput(f"{path} is truncated or damaged, at {len(content):,} bytes; download or export it again")
    raise BadInput(f"{path} is not an ONNX model; export one, for instance with torch.onnx.export")


def _read_external_data(model: onnx.ModelProto, path: Path) -> list[str]:
    tensors = [one for one in external_data_helper._get_all_tensors(model) if one.data_location == one.EXTERNAL]
    files: dict[str, bytes] = {}
    for tensor in tensors:
        fields = {entry.key: entry.value for entry in tensor.external_data}
        location = fields.get("location", "")
        if location not in files:
            files[location] = _read_beside(path, location)
        start, content = int(fields.get("offset") or 0), files[location]
        stop = start + int(fields["length"]) if fields.get("length") else len(content)
        if not start <= stop <= len(content):
            raise BadInput(f"{path.parent / location} is truncated, at {len(content):,} bytes; copy it again")
        tensor.raw_data, tensor.data_location = content[start:stop], tensor.DEFAULT
        del tensor.external_data[:]
    if sum(len(tensor.raw_data) for tensor in tensors) > onnx.checker.MAXIMUM_PROTOBUF:
        raise BadInput(
            f"{path} has over 2 GB of weights, more than matchserve converts; split it, or export it in fp16"
        )
    return [f"external data: read {len(tensors)} tensors from {', '.join(files)}"] if tensors else []


def _read_beside(model: Path, location: str) -> bytes:
    """ONNX's own loader refuses links, which is how a hub snapshot holds every file."""
    if Path(location).is_absolute() or ".." in Path(location).parts:
        raise BadInput(f"{model} names external data outside its folder, {location}; export it with the data beside it")
    file = model.parent / location
    if not file.is_file():
        raise BadInput(f"{model} keeps its weights in external data, and {file} is missing; copy it beside the model")
    content = file.read_bytes()
    if content.startswith(LFS_POINTER):
        raise BadInput(f"{file} {OTHER_FILES[LFS_POINTER]}")
    return content
