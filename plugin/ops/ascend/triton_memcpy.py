"""`batch_memcpy` for Ascend's Triton, which cannot make a pointer of an address inside a loop."""

from typing import Any

import triton
import triton.language as tl

from .. import arguments

# Programs that share one copy.
SHARES = 8


@triton.jit
def _batch_memcpy(sources, destinations, sizes, STEP: tl.constexpr, SHARES: tl.constexpr):
    copy, share = tl.program_id(0), tl.program_id(1)
    source, destination = tl.load(sources + copy), tl.load(destinations + copy)
    old, new = source.to(tl.pointer_type(tl.int8)), destination.to(tl.pointer_type(tl.int8))
    size = tl.load(sizes + copy)
    steps = tl.cdiv(tl.maximum(size, 0), STEP).to(tl.int32)
    # The first program takes all of a copy that overlaps itself, since it must move in order.
    overlaps = (source < destination + size) & (destination < source + size)
    each = tl.where(overlaps, steps, tl.cdiv(steps, SHARES))
    for step in range(share * each, tl.minimum((share + 1) * each, steps)):
        start = tl.where(destination > source, steps - 1 - step, step).to(tl.int64) * STEP
        at = tl.arange(0, STEP)
        real = at < tl.minimum(size - start, STEP).to(tl.int32)
        tl.store(new + start + at, tl.load(old + start + at, mask=real), mask=real)


def batch_memcpy(*args: Any, **kwargs: Any) -> None:
    job = arguments.batch_memcpy(*args, **kwargs)
    if job["count"]:
        tensors = job["sources"], job["destinations"], job["sizes"]
        _batch_memcpy[job["count"], SHARES](*tensors, STEP=32768, SHARES=SHARES)
