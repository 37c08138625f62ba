"""Kernels that stand in for the parts of a network that TensorRT runs slowly. They multiply in fp16 and add in fp32.

Each part names the tensors that it needs beside its inputs and outputs, and is enqueued with the address of each.
"""
