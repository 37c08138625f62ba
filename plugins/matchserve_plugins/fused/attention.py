"""Attention with four heads, within each image or across each pair.

projected  float16 (images, bucket, 768)   each token's query, key and value; logits are in units of log 2
counts     int32 (images,)
messages   float16 (images, bucket, 256)   the result, for the tokens that count
"""

from typing import NamedTuple

from matchserve_plugins import kernels
from matchserve_plugins.fused.operands import GROUP_THREADS, HALF, SKEW, SWIZZLE_BYTES, WIDTH, Addresses, kernel

# A test holds these to the constants of attention.cu and attention_hopper.cu.
HEAD_WIDTH, QUERIES, CHUNK, THREADS = 64, 64, 128, 256
STAGES = 3
HEADS = WIDTH // HEAD_WIDTH
# Four groups share the keys that they load, which pays once their blocks occupy this share of the GPU.
MOST_GROUPS, BUSY_SHARE = 4, 0.75


class Attention(NamedTuple):
    kernel: kernels.Kernel
    # Of one block.
    queries: int

    def enqueue(self, at: Addresses, images: int, bucket: int, stream: int, *, across: int) -> None:
        arguments = at["projected"], at["messages"], at["counts"], bucket, across
        self.kernel.launch((bucket // self.queries, HEADS, images), stream, *arguments, early=True)


def fastest_attention(images: int, bucket: int) -> Attention:
    """Only the GPU's kind decides the bits of the result."""
    if kernels.compute_capability() != kernels.HOPPER:
        return portable_attention()
    blocks = images * HEADS * bucket // (MOST_GROUPS * QUERIES)
    return hopper_attention(MOST_GROUPS if blocks >= BUSY_SHARE * kernels.multiprocessor_count() else 1)


def portable_attention() -> Attention:
    return Attention(kernel("attention.cu", "attend", THREADS, 4 * CHUNK * (HEAD_WIDTH + SKEW) * HALF), QUERIES)


def hopper_attention(groups: int) -> Attention:
    # Lone groups take smaller chunks, so that two fit on a processor.
    queries, chunk = groups * QUERIES, CHUNK if groups == 1 else 2 * CHUNK
    shared_bytes = SWIZZLE_BYTES + STAGES * 2 * chunk * HEAD_WIDTH * HALF
    one = kernel("attention_hopper.cu", "attend", groups * GROUP_THREADS, shared_bytes, GROUPS=groups, CHUNK=chunk)
    return Attention(one, queries)
