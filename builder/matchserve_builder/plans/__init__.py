"""What a graph is built for and with: the engine, the shapes that it takes, fused kernels, and TensorRT itself."""
