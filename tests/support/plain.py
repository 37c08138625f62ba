"""Requests through plain `tritonclient`, and the processes that answer them."""

import numpy as np
import psutil
import tritonclient.grpc as triton
from tritonclient.utils import np_to_triton_dtype


def file_tensor(content):
    return np.array([[content]], object)


def inputs_of(tensors):
    return [
        triton.InferInput(name, array.shape, np_to_triton_dtype(array.dtype)).set_data_from_numpy(array)
        for name, array in tensors.items()
    ]


def descendants():
    return set(psutil.Process().children(recursive=True))
