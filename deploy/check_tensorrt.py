"""Fails the build of an image whose TensorRT is not the one that the Python bindings were made for."""

import ctypes
import sys

import tensorrt

# The bindings cannot be imported without a library of their own major version.
number = ctypes.CDLL(f"libnvinfer.so.{tensorrt.__version__.partition('.')[0]}").getInferLibVersion()
in_image = f"{number // 10000}.{number // 100 % 100}.{number % 100}"
if not tensorrt.__version__.startswith(f"{in_image}."):
    sys.exit(
        f"the image has TensorRT {in_image}, and the bindings are for {tensorrt.__version__}; "
        "change their version in the `container` and `gpu` extras of pyproject.toml"
    )
