"""Measures a model that `matchserve convert` made."""

import contextlib
import json
import time
import zipfile
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from matchserve import Client, InputError, Tls
from matchserve.tensors import as_inputs
from matchserve.transport.connection import Connection
from matchserve.transport.protocol import Tensors
from matchserve.transport.retries import Deadline
from matchserve_bench.benchmark import Series
from matchserve_bench.perf_analyzer import PerfAnalyzer
from matchserve_bench.workloads import Workload
from matchserve_runtime.errors import BadInput
from matchserve_runtime.store.conversion import USUAL_REQUEST_PARAMETER
from matchserve_runtime.store.repository import CONVERTED

GIVE_SAMPLE = "give a request with --sample F.npz"


class ConvertedBenchmark(Series):
    """Sends one request to a converted model again and again. Making it tries that request through a `Client`.

    Args:
        url: The HOST:PORT of one server.
        model: The model's name.
        sample: An array for each input. By default they are random, of the usual shapes with the fewest rows.
        concurrencies: The numbers of requests in flight. By default, up to 4 on a CPU and 64 on a GPU.
        rates: In place of those, requests a second. They arrive at random, answered or not.
        tls: As for `Client`, without a server's name.
        shared_memory: Whether to measure without it (False), with it (True) or both.
        seconds: Roughly how long to measure each row for.
        timeout: The seconds that one request may take.
        analyzer: By default, what `find_perf_analyzer` finds.
    """

    unit = "requests"

    def __init__(
        self,
        url: str,
        model: str,
        sample: Mapping[str, ArrayLike] | None = None,
        *,
        concurrencies: Sequence[int] | None = None,
        shared_memory: Sequence[bool] = (False,),
        seconds: float = 6,
        timeout: float = 600,
        analyzer: PerfAnalyzer | None = None,
        rates: Sequence[float] = (),
        tls: bool | Tls = False,
    ) -> None:
        with contextlib.closing(Connection(url, tls=tls, reconnect_seconds=0)) as server:
            config = server.ask("ModelConfig", Deadline(timeout), model, name=model).config
            types = {name: one.dtype for name, one in server.inputs(model, Deadline(timeout)).items()}
        usual = json.loads(config.parameters[USUAL_REQUEST_PARAMETER].string_value or "{}")
        if sample is None and not usual:
            raise BadInput(f"an earlier matchserve converted {model}, so its usual shapes are not known; {GIVE_SAMPLE}")
        request = as_inputs(_made_up(usual, types) if sample is None else sample, types, model)
        with Client(url, timeout=timeout, tls=tls) as client:
            try:
                client.infer(model, request)
            except InputError as error:
                raise BadInput(
                    f"{model} refuses {'the sample' if sample else 'random inputs'} ({error}); {GIVE_SAMPLE}"
                ) from error
            start = time.perf_counter()
            outputs = client.infer(model, request)
        took, rows = time.perf_counter() - start, len(next(iter(request.values()))) if config.max_batch_size else 1
        # perf_analyzer takes a batch row by row.
        steps = (
            [{name: x[row] for name, x in request.items()} for row in range(rows)]
            if config.max_batch_size
            else [request]
        )
        largest = max(array.nbytes for array in outputs.values())
        workload = Workload("tensors", model, steps[0], {}, None, took, steps[1:], rows, largest)

        computed_by = usual.get("computed_by", config.backend or config.platform)
        on_cpu = any(group.kind == group.KIND_CPU for group in config.instance_group)
        super().__init__(url, [workload], on_cpu, concurrencies, shared_memory, seconds, timeout, analyzer, rates, tls)
        shapes = {name: list(array.shape) for name, array in request.items()}
        batching = f"batched up to {config.max_batch_size} rows" if config.max_batch_size else "not batched"
        described = ", ".join(f"{name} {'x'.join(map(str, shape))}" for name, shape in shapes.items())
        self.title = f"{model} ({computed_by}, {batching}): {described}"
        self.facts = {
            "model": model,
            "computed_by": computed_by,
            "shapes": shapes,
            "max_batch_size": config.max_batch_size,
        }


def served_converted(url: str, timeout: float, tls: bool | Tls = False) -> tuple[list[str], list[str]]:
    """The server's converted models, and those that match images."""
    with contextlib.closing(Connection(url, tls=tls, reconnect_seconds=0)) as server:
        return server.models_with_role(CONVERTED, Deadline(timeout)), server.models_with_role(
            "match", Deadline(timeout)
        )


def read_sample(path: Path) -> Tensors:
    try:
        with np.load(path) as stored:
            return dict(stored)
    except (OSError, ValueError, TypeError, EOFError, zipfile.BadZipFile) as error:
        raise BadInput(f"cannot read {path} ({error}); save an array for each input with numpy.savez") from error


def _made_up(usual: dict[str, Any], types: Mapping[str, np.dtype[Any]]) -> dict[str, ArrayLike]:
    """Integers are often indices, and 0 is the likeliest to be valid."""
    random, arrays = np.random.default_rng(0), dict[str, ArrayLike]()
    for name, shape in usual["shapes"].items():
        filling = random.random(shape) if types[name].kind == "f" else np.full(shape, types[name].kind == "b")
        arrays[name] = np.reshape(usual["values"].get(name, filling), shape)
    return arrays
