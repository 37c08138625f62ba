"""Fails the build of an image whose TensorRT is not the one that the Python bindings were made for."""

import ctypes
import sys

import tensorrt

number = ctypes.CDLL("libnvinfer.so.10").getInferLibVersion()
in_image = f"{number // 10000}.{number // 100 % 100}.{number % 100}"
if not tensorrt.__version__.startswith(f"{in_image}."):
    sys.exit(
        f"the image has TensorRT {in_image}, and the bindings are for {tensorrt.__version__}; "
        "change their version in the `container` extra of pyproject.toml"
    )
