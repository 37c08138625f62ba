"""Arrays to Triton's inference messages and back, in a fraction of the time that tritonclient's wrappers take."""

import math
import struct
from collections.abc import Iterator
from functools import cache
from typing import Any

import numpy as np
from tritonclient.grpc import service_pb2
from tritonclient.utils import np_to_triton_dtype, triton_to_np_dtype

from matchserve.transport.protocol import Joined, Parameters, Tensors

# Each string of a BYTES tensor follows its length.
LENGTH = struct.Struct("<I")
# This is how protobuf tags a field of bytes.
RAW_INPUT_TAG = service_pb2.ModelInferRequest.RAW_INPUT_CONTENTS_FIELD_NUMBER << 3 | 2

triton_type, numpy_type = cache(np_to_triton_dtype), cache(triton_to_np_dtype)


def encode(
    model: str, inputs: Tensors, parameters: Parameters, request_id: str = "", queue_seconds: float = 0
) -> bytes:
    """Triton turns the request away once it has waited for `queue_seconds`."""
    request = service_pb2.ModelInferRequest(model_name=model, id=request_id)
    if queue_seconds:
        request.parameters["timeout"].int64_param = math.ceil(queue_seconds * 1e6)
    for name, text in parameters.items():
        request.parameters[name].string_param = text
    # A message's fields may be appended to it. That copies the contents once, and protobuf would three times.
    contents: list[Any] = []
    for name, array in inputs.items():
        request.inputs.add(name=name, datatype=triton_type(array.dtype), shape=array.shape)
        if array.dtype.hasobject:
            pieces = [piece for item in array.flat for piece in _string(item)]
            contents += _field_header(sum(map(len, pieces))), *pieces
        else:
            contents += _field_header(array.nbytes), np.ascontiguousarray(array)
    return b"".join([request.SerializeToString(), *contents])


def _string(item: object) -> tuple[bytes | memoryview, ...]:
    parts = item.parts if isinstance(item, Joined) else [item if isinstance(item, bytes) else str(item).encode()]
    return LENGTH.pack(sum(map(len, parts))), *parts


def _field_header(length: int) -> bytearray:
    header = bytearray([RAW_INPUT_TAG])
    while length > 0x7F:
        header.append(length & 0x7F | 0x80)
        length >>= 7
    header.append(length)
    return header


def decode(message: bytes) -> Tensors:
    """Arrays of numbers are read-only, so results can keep them without another copy."""
    response = service_pb2.ModelInferResponse.FromString(message)
    outputs = {}
    for output, content in zip(response.outputs, response.raw_output_contents, strict=True):
        shape, kind = output.shape[:], output.datatype
        if kind == "BYTES":
            outputs[output.name] = np.array(list(_strings(content)), object).reshape(shape)
        else:
            outputs[output.name] = np.ndarray(shape, numpy_type(kind), content)
    return outputs


def _strings(content: bytes) -> Iterator[bytes]:
    end = 0
    while end < len(content):
        start = end + LENGTH.size
        end = start + LENGTH.unpack_from(content, end)[0]
        yield content[start:end]
