"""What holds a built model to ONNX Runtime in fp32: at its build, and again whenever a plan is loaded."""
