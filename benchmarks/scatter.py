"""The ScatterND kernel beside a device-to-device copy and PyTorch's `index_put`, on one GPU in one run."""

import statistics
import time
from collections.abc import Callable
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


def beside_a_copy(width: int) -> None:
    data = torch.rand(VALUES // width, width, device="cuda")
    rows = torch.randperm(len(data), device="cuda")[: len(data) // 100].clone()
    updates, target = torch.rand(len(rows), width, device="cuda"), torch.empty_like(data)
    call = ours(data, rows, updates, "none")
    torch.testing.assert_close(call(), data.index_put((rows,), updates), rtol=0, atol=0)
    copy, (kernel, host) = microseconds(lambda: target.copy_(data)).device, microseconds(call)
    case = f"256 MB, 1% replaced, in rows of {width}"
    print(f"| {case} | {kernel:.0f} | copy, {copy:.0f} | {copy / kernel:.0%} of its bandwidth | {host:.0f} |")


def beside_index_put(length: int) -> None:
    data, updates = torch.rand(length, device="cuda"), torch.rand(1_000_000, device="cuda")
    rows = torch.randint(length, updates.shape, device="cuda")
    call = ours(data, rows, updates, "add")
    torch.testing.assert_close(call(), data.index_put((rows,), updates, accumulate=True), rtol=1e-4, atol=0)
    theirs = microseconds(lambda: data.index_put((rows,), updates, accumulate=True)).device
    kernel, host = microseconds(call)
    case = f"1,000,000 added into {length:,} values"
    print(f"| {case} | {kernel:.0f} | `index_put`, {theirs:.0f} | {theirs / kernel:.1f} times as fast | {host:.0f} |")


def main() -> None:
    if not torch.cuda.is_available():
        raise SystemExit("this benchmark needs a GPU, and a PyTorch built for CUDA")
    torch.manual_seed(0)
    print(f"\n{torch.cuda.get_device_name()}, PyTorch {torch.__version__}, fp32, median of {REPEATS}\n")
    print("| Case | Ours, µs | Peer, µs | | Ours, µs for the host to queue it |\n|---|---|---|---|---|")
    for width in 256, 16, 1:
        beside_a_copy(width)
    for length in 1_000_000, 10_000:
        beside_index_put(length)


if __name__ == "__main__":
    main()
