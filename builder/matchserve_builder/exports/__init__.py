"""A user's own ONNX extractor and matcher, as the same Triton models that a preset gives."""
