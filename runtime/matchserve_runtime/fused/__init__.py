"""Networks that run as our own kernels around a smaller plan, and hand descriptors on without leaving the GPU."""
