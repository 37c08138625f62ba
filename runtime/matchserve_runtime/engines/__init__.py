"""ONNX Runtime, TensorRT and the CUDA driver, and users' own models as programs of their graphs and plans."""
