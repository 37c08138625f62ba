"""How a request reaches Triton: over gRPC, or through shared memory on the same machine."""
