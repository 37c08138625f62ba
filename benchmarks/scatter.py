"""The ScatterND kernel beside a device-to-device copy and PyTorch's own scatters, on one GPU in one run."""

import statistics
import time
from collections.abc import Callable
from functools import partial
from itertools import pairwise
from typing import NamedTuple

import numpy as np
import torch

from matchserve_plugins.scatter import DeviceTensor, Scatter

REPEATS = 100
VALUES = 256_000_000 // 4
HEAD_START_CYCLES = 2 * 10**8


class Microseconds(NamedTuple):
    device: float
    host: float


def microseconds(call: Callable[[], object]) -> Microseconds:
    """A call's median time on the device, queued behind others as inside a plan, and the host's mean to queue it."""
    for _ in range(5):
        call()
    events = [torch.cuda.Event(enable_timing=True) for _ in range(REPEATS + 1)]
    # Without a head start for the host, the events would time how fast Python launches short kernels.
    torch.cuda._sleep(HEAD_START_CYCLES)
    events[0].record()
    began = time.perf_counter()
    for event in events[1:]:
        call()
        event.record()
    host = (time.perf_counter() - began) / REPEATS * 1e6
    torch.cuda.synchronize()
    return Microseconds(statistics.median(start.elapsed_time(end) * 1000 for start, end in pairwise(events)), host)


def ours(data: torch.Tensor, rows: torch.Tensor, updates: torch.Tensor, reduction: str) -> Callable[[], torch.Tensor]:
    scatter, output = Scatter("ScatterND", reduction), torch.empty_like(data)
    types = np.float32, np.int64, np.float32
    tensors = [
        DeviceTensor(tensor.data_ptr(), tuple(tensor.shape), np.dtype(dtype))
        for tensor, dtype in zip((data, rows[:, None], updates), types, strict=True)
    ]
    workspace = torch.empty(scatter.workspace_bytes(tensors[1].shape, updates.shape), dtype=torch.uint8, device="cuda")

    def call() -> torch.Tensor:
        scatter.launch(*tensors, output.data_ptr(), workspace.data_ptr(), torch.cuda.current_stream().cuda_stream)
        return output

    return call


def report(case: str, kernel: Microseconds, name: str, peer: Microseconds) -> None:
    devices = f"{kernel.device:.0f} | {name}, {peer.device:.0f} | {peer.device / kernel.device:.2f}"
    print(f"| {case} | {devices} | {kernel.host:.0f} and {peer.host:.0f} |")


def beside_a_copy(width: int) -> None:
    data = torch.rand(VALUES // width, width, device="cuda")
    rows = torch.randperm(len(data), device="cuda")[: len(data) // 100].clone()
    updates, target = torch.rand(len(rows), width, device="cuda"), torch.empty_like(data)
    call = ours(data, rows, updates, "none")
    torch.testing.assert_close(call(), data.index_put((rows,), updates), rtol=0, atol=0)
    copy = microseconds(partial(target.copy_, data))
    report(f"256 MB, 1% replaced, in rows of {width}", microseconds(call), "a copy", copy)


def beside_pytorch(length: int) -> None:
    data, updates = torch.rand(length, device="cuda"), torch.rand(1_000_000, device="cuda")
    rows = torch.randint(length, updates.shape, device="cuda")
    call = ours(data, rows, updates, "add")
    # `index_put` is what exports as ScatterND, but it sorts. `index_add` uses atomics, and is the faster peer.
    peers = {
        "`index_put`": partial(data.index_put, (rows,), updates, accumulate=True),
        "`index_add`": partial(data.index_add, 0, rows, updates),
    }
    kernel = microseconds(call)
    for name, peer in peers.items():
        torch.testing.assert_close(call(), peer(), rtol=1e-4, atol=0)
        report(f"1,000,000 added into {length:,} values", kernel, name, microseconds(peer))


def main() -> None:
    if not torch.cuda.is_available():
        raise SystemExit("this benchmark needs a GPU, and a PyTorch built for CUDA")
    torch.manual_seed(0)
    print(f"\n{torch.cuda.get_device_name()}, PyTorch {torch.__version__}, fp32, median of {REPEATS}\n")
    print("| Case | Ours, µs | Peer, µs | Times as fast | The host's µs to queue each |\n|---|---|---|---|---|")
    for width in 256, 16, 1:
        beside_a_copy(width)
    for length in 1_000_000, 10_000:
        beside_pytorch(length)


if __name__ == "__main__":
    main()
