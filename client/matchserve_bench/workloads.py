"""The request that is sent again and again, made from real photos and tried first through the client."""

import base64
import json
import struct
import time
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from matchserve import Client, Matches
from matchserve.files import replacing
from matchserve.images import encode
from matchserve.transport.protocol import Tensors
from matchserve.transport.retries import Deadline
from matchserve_runtime.files import digest
from matchserve_runtime.settings import EXTRACTION, MATCHING, NONE
from matchserve_runtime.store.repository import Role

CACHED = "cached"


@dataclass(frozen=True)
class Workload:
    kind: str
    triton_model: str
    # These have no batch axis.
    tensors: Tensors
    parameters: Mapping[str, object]
    # What this request gave through the client, and how long that took.
    matches: Matches | None
    seconds: float
    # Other requests, which take turns with the first.
    further: Sequence[Tensors] = ()
    # How many of them make one request, and the size of its largest output where that may be large.
    rows: int = 1
    output_bytes: int = 0

    @property
    def request_bytes(self) -> int:
        return self.rows * sum(len(_on_the_wire(tensor)) for tensor in self.tensors.values())

    def described(self) -> dict[str, object]:
        request: dict[str, object] = {"triton_model": self.triton_model, "request_bytes": self.request_bytes}
        if self.matches is None:
            return request
        return request | {
            "num_keypoints": [len(self.matches.keypoints0), len(self.matches.keypoints1)],
            "num_matches": len(self.matches),
        }

    def write_input_file(self, folder: Path) -> Path:
        """In the form that perf_analyzer's --input-data reads."""
        steps = [
            {
                name: {"shape": tensor.shape, "b64": base64.b64encode(_on_the_wire(tensor)).decode()}
                for name, tensor in tensors.items()
            }
            for tensors in (self.tensors, *self.further)
        ]
        content = json.dumps({"data": steps}).encode()
        path = folder.absolute() / f"{self.triton_model}.input.json"
        if path.exists() and not (path.is_file() and path.read_bytes() == content):
            # That one is the user's, or a command that was printed earlier still reads it.
            path = path.with_suffix(f".{digest(content)[:16]}.json")
        with replacing(path) as file:
            file.write(content)
        return path


def of_images(client: Client, model: str | None, photos: Sequence[Path], settings: Mapping[str, Any]) -> Workload:
    matches, seconds = _warm(lambda: client.match(photos[0], photos[1], model, **{"rotation": NONE, **settings}))
    tensors = {f"image{side}": np.array([encode(path, str(path))], object) for side, path in enumerate(photos)}
    return Workload("images", Role.MATCH.model_name(matches.model), tensors, settings, matches, seconds)


def of_features(client: Client, model: str | None, photos: Sequence[Path], settings: Mapping[str, Any]) -> Workload:
    extraction = {name: value for name, value in settings.items() if name in EXTRACTION}
    matching = {name: value for name, value in settings.items() if name in MATCHING}
    sides = [client.extract(path, model, **extraction) for path in photos]
    matches, seconds = _warm(lambda: client.match_features(sides[0], sides[1], model, **matching))
    tensors: Tensors = {}
    for side, features in enumerate(sides):
        assert features.view
        tensors |= {
            f"keypoints{side}": features.view.from_image(features.keypoints).astype(np.float32),
            f"scores{side}": features.scores,
            f"descriptors{side}": features.descriptors,
            f"image_size{side}": np.array(features.view.size, np.int32),
        }
    return Workload("features", Role.FEATURES.model_name(matches.model), tensors, matching, matches, seconds)


def of_cached(client: Client, model: str | None, photos: Sequence[Path], settings: Mapping[str, Any]) -> Workload:
    """The features go to the server's cache once, and each request holds only their two keys."""
    features, server = of_features(client, model, photos, settings), client._transport()
    assert features.matches is not None
    cached = Role.CACHED.model_name(features.matches.model)
    parameters = {name: str(x) for name, x in features.parameters.items()}
    batch = {name: tensor[None] for name, tensor in features.tensors.items()}
    keys = server.infer(cached, batch | {"keys": np.array([[b"", b""]], object)}, parameters, Deadline(client._timeout))
    start = time.perf_counter()
    server.infer(cached, {"keys": keys["cached_keys"]}, parameters, Deadline(client._timeout))
    tensors, seconds = {"keys": keys["cached_keys"][0]}, time.perf_counter() - start
    return replace(features, kind=CACHED, triton_model=cached, tensors=tensors, seconds=seconds)


WORKLOADS = {"images": of_images, "features": of_features, CACHED: of_cached}


def _warm(call: Callable[[], Matches]) -> tuple[Matches, float]:
    """The second call is timed, as the first pays for whatever happens once."""
    call()
    start = time.perf_counter()
    return call(), time.perf_counter() - start


def _on_the_wire(tensor: NDArray[Any]) -> bytes:
    """perf_analyzer sends base64 data as it is, so a string must come with its length."""
    if tensor.dtype == object:
        return b"".join(struct.pack("<I", len(string)) + string for string in tensor)
    return tensor.tobytes()
