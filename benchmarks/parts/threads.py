"""PyTorch's default of a thread a core can slow the small steps on the host, so a peer on a GPU also gets fewer."""

from collections.abc import Iterator

import torch

from part import Part

FEWER = (4, 1)


def thread_counts(part: Part) -> Iterator[str]:
    """Sets each count in turn, and names it."""
    default = torch.get_num_threads()
    for count in default, *(count for count in FEWER if part.on_gpu and count < default):
        torch.set_num_threads(count)
        yield f"threads: {count}"
    torch.set_num_threads(default)
