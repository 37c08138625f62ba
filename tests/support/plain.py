"""Requests through plain `tritonclient`, and the processes that answer them."""

import contextlib

import numpy as np
import psutil
import tritonclient.grpc as triton
from tritonclient.utils import np_to_triton_dtype

from matchserve import Client


class PublicClient(Client):
    """It calls NAME, NAME_extract and NAME_features, as if the server had no NAME~direct."""

    def _transport(self):
        remote = super()._transport()
        remote._direct_signature = lambda *_: {}
        return remote


class RemoteClient(Client):
    """It sends everything through gRPC, as a client on another machine does."""

    def _transport(self):
        remote = super()._transport()
        remote._handoff.close()
        return remote


def file_tensor(content):
    return np.array([[content]], object)


def inputs_of(tensors):
    return [
        triton.InferInput(name, array.shape, np_to_triton_dtype(array.dtype)).set_data_from_numpy(array)
        for name, array in tensors.items()
    ]


def descendants(process=None):
    return set(psutil.Process(process and process.pid).children(recursive=True))


def descendants_named(start, process=None):
    """Parents come first. While a model loads, Triton runs shells that may be gone before they are asked."""
    found = []
    for child in psutil.Process(process and process.pid).children(recursive=True):
        with contextlib.suppress(psutil.NoSuchProcess):
            if child.name().startswith(start):
                found.append(child)
    return found
