"""Copies KV blocks after a partial prefix hit with one `batch_memcpy`."""

from collections.abc import Iterable, Iterator, Sequence

import numpy as np
from torch import Tensor

from .. import ops
from .base import Patch


def _blocks(caches: Sequence[Tensor], num_blocks: int) -> Iterator[tuple[int, int, int]]:
    """The address of block 0, the stride to the next, and the size of each run of bytes."""
    for cache in caches:
        # A cache may be viewed in smaller kernel blocks.
        blocks = cache.unflatten(0, (num_blocks, -1))
        stride, *strides = (step * cache.element_size() for step in blocks.stride())
        starts, size = [cache.data_ptr()], cache.element_size()
        for step, length in sorted(zip(strides, blocks.shape[1:], strict=True)):
            if step == size:
                size *= length
            else:
                starts = [start + index * step for index in range(length) for start in starts]
        yield from ((start, stride, size) for start in starts)


def copy_blocks(
    kv_caches: Iterable[Tensor], num_blocks: int, kv_cache_block_copies: Sequence[tuple[int, int]]
) -> None:
    from vllm.utils.torch_utils import async_tensor_h2d

    caches = list(kv_caches)
    if not caches or not kv_cache_block_copies:
        return
    # Layers of different cache groups share the same memory, which must be copied once.
    runs: list[list[int]] = []
    for start, stride, size in sorted(_blocks(caches, num_blocks)):
        if runs and stride == runs[-1][1] and start <= runs[-1][0] + runs[-1][2]:
            runs[-1][2] = max(runs[-1][2], start + size - runs[-1][0])
        else:
            runs.append([start, stride, size])
    starts, strides, sizes = np.array(runs, dtype=np.int64).T
    blocks = np.array(kv_cache_block_copies, dtype=np.int64).T
    copies = np.stack(np.broadcast_arrays(*(starts + blocks[..., None] * strides), sizes))
    ops.batch_memcpy(*async_tensor_h2d(copies.reshape(3, -1), device=caches[0].device))


PATCH = Patch(
    name="kv_block_copies",
    target="vllm.v1.worker.gpu.model_runner:copy_kv_cache_blocks_inplace",
    parameters=("kv_caches", "num_blocks", "kv_cache_block_copies"),
    backends=("cpu", "ascend"),
    why="Off CUDA, vLLM gathers and scatters each layer's cache, through a temporary.",
    remove_when="A platform can supply the block copy.",
    replace=lambda _: copy_blocks,
    process="worker",
)
