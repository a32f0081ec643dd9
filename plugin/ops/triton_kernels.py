"""The kernels of `csrc/cuda/` by the same methods in Triton, for installs without nvcc.

Ascend runs the layout and verification too. It ignores the mask of a gather, so those clamp.
"""

from typing import Any

import torch
import triton
import triton.language as tl

from . import arguments

FLOOR = tl.constexpr(-1e30)
INF = tl.constexpr(float("inf"))


@triton.jit
def _within(index, size):
    return tl.maximum(tl.minimum(index, size - 1), 0)


@triton.jit
def _move_bytes(source, destination, size, STEP: tl.constexpr):
    old, new = source.to(tl.pointer_type(tl.int8)), destination.to(tl.pointer_type(tl.int8))
    steps = tl.cdiv(size, STEP)
    for step in range(steps):
        at = tl.where(destination > source, steps - 1 - step, step) * STEP + tl.arange(0, STEP)
        held = tl.load(old + at, mask=at < size)
        tl.debug_barrier()  # The copy may overlap itself.
        tl.store(new + at, held, mask=at < size)


@triton.jit
def _move_tile(source, destination, size, TILE: tl.constexpr):
    head = tl.where((source ^ destination) & 15 == 0, tl.minimum(-destination & 15, size), size)
    body = (size - head) // 16 * 16
    old = tl.multiple_of((source + head).to(tl.pointer_type(tl.int32)), 16)
    new = tl.multiple_of((destination + head).to(tl.pointer_type(tl.int32)), 16)
    words = tl.arange(0, TILE // 4)
    whole = words < (size - head) // 16 * 4
    tl.store(new + words, tl.load(old + words, mask=whole), mask=whole)
    _move_bytes(source, destination, head, TILE // 16)
    _move_bytes(source + head + body, destination + head + body, size - head - body, 16)


@triton.jit(do_not_specialize=["count"])
def _batch_memcpy(
    sources, destinations, sizes, count, num_blocks, BATCH: tl.constexpr, TILE: tl.constexpr
):
    tile = tl.program_id(0).to(tl.int64)
    for first in range(0, count, BATCH):
        batch = tl.minimum(first + tl.arange(0, BATCH), count - 1)
        lengths = tl.where(first + tl.arange(0, BATCH) < count, tl.load(sizes + batch), 0)
        gaps = tl.abs(tl.load(sources + batch) - tl.load(destinations + batch))
        tiles = tl.where(gaps < lengths, 1, tl.cdiv(tl.maximum(lengths, 0), TILE))
        ends, total = tl.cumsum(tiles, 0), tl.sum(tiles, 0)
        while tile < total:
            owner = first + tl.sum((ends <= tile).to(tl.int32), 0)
            source, destination = tl.load(sources + owner), tl.load(destinations + owner)
            size = tl.load(sizes + owner)
            if tl.abs(source - destination) < size:
                _move_bytes(source, destination, size, TILE // 16)
            else:
                at = (tile - tl.sum(tl.where(ends <= tile, tiles, 0), 0)) * TILE
                _move_tile(source + at, destination + at, tl.minimum(size - at, TILE), TILE)
            tile += num_blocks
        tile -= total


@triton.jit(do_not_specialize=["num_rows", "num_sources", "num_drafts"])
def _lay_out_draft(
    input_ids,
    positions,
    source_rows,
    slot_mapping,
    seq_lens,
    sample_indices,
    query_start_loc,
    first_positions,
    source_ids,
    source_starts,
    num_kept,
    next_tokens,
    block_table,
    num_rows,
    num_sources,
    num_drafts,
    mask_token_id,
    shift,
    block_size,
    table_width,
    table_stride,
    STEP: tl.constexpr,
):
    request = tl.program_id(0).to(tl.int64)
    start = tl.load(query_start_loc + request)
    count = tl.minimum(tl.load(query_start_loc + request + 1), num_rows) - start
    first, kept = tl.load(first_positions + request), tl.load(num_kept + request)
    for done in range(0, count, STEP):
        offset = done + tl.arange(0, STEP)
        real, row = (offset < count) & (start >= 0), start + offset
        source = tl.load(source_starts + request) + offset
        new = tl.where(offset == kept - shift, tl.load(next_tokens + request), mask_token_id)
        is_old = (offset < kept - shift) & (source >= 0) & (source + shift < num_sources)
        old = tl.load(source_ids + _within(source + shift, num_sources))
        position = first + offset
        stored = real & (position >= 0) & (position // block_size < table_width)
        column = _within(position // block_size, table_width)
        block = tl.load(block_table + request * table_stride + column)
        slot = block.to(tl.int64) * block_size + position % block_size
        tl.store(input_ids + row, tl.where(is_old, old, new), mask=real)
        tl.store(positions + row, position, mask=real)
        tl.store(source_rows + row, tl.where(offset < kept, source, -1), mask=real)
        tl.store(slot_mapping + row, tl.where(stored, slot, -1), mask=real)
    for depth in range(num_drafts):
        chosen = start + tl.minimum(kept - shift + depth, count - 1)
        tl.store(sample_indices + request * num_drafts + depth, chosen)
    tl.store(seq_lens + request, first + count)


@triton.jit
def _summarise(
    logits, summaries, vocab_size, stride, num_chunks, ENTROPY: tl.constexpr, STEP: tl.constexpr
):
    row, chunk = tl.program_id(0).to(tl.int64), tl.program_id(1)
    length = tl.cdiv(tl.cdiv(vocab_size, num_chunks), STEP) * STEP
    # Each lane keeps a summary of its own until the end.
    tops, tokens = tl.full([STEP], -INF, tl.float32), chunk * length + tl.arange(0, STEP)
    mass, moment = tl.zeros([STEP], tl.float32), tl.zeros([STEP], tl.float32)
    for done in range(0, length, STEP):
        ids = chunk * length + done + tl.arange(0, STEP)
        x = tl.load(logits + row * stride + ids, mask=ids < vocab_size).to(tl.float32)
        x = tl.where(ids < vocab_size, tl.where(x == x, x, INF), -INF)
        if ENTROPY:
            gap = tl.abs(tl.maximum(x, FLOOR) - tl.maximum(tops, FLOOR))
            scale = tl.exp(-gap)
            moment = tl.where(x > tops, (moment - mass * gap) * scale, moment - gap * scale)
            mass = tl.where(x > tops, mass * scale + 1, mass + scale)
        tokens, tops = tl.where(x > tops, ids, tokens), tl.maximum(x, tops)
    top = tl.max(tops, 0)
    token = tl.min(tl.where(tops == top, tokens, 2**31 - 1), 0)
    drop = tl.maximum(tops, FLOOR) - tl.maximum(top, FLOOR)
    out = summaries + (row * num_chunks + chunk) * 4
    tl.store(out, top)
    tl.store(out + 1, token.to(tl.float32))  # Exact up to 2 ** 24.
    tl.store(out + 2, tl.sum(mass * tl.exp(drop), 0))
    tl.store(out + 3, tl.sum((moment + mass * drop) * tl.exp(drop), 0))


@triton.jit(do_not_specialize=["num_rows"])
def _decide(
    sampled,
    num_sampled,
    logits,
    inputs,
    cu_num_logits,
    samples,
    typical,
    summaries,
    num_rows,
    width,
    vocab_size,
    stride,
    num_chunks,
    threshold,
    alpha,
    WIDTH: tl.constexpr,
    CHUNKS: tl.constexpr,
):
    request, depth = tl.program_id(0), tl.arange(0, WIDTH)
    start = tl.load(cu_num_logits + request)
    end = tl.minimum(tl.load(cu_num_logits + request + 1), num_rows)
    count = tl.where(start < 0, 0, tl.minimum(end - start, width))
    rows, real = (start + depth).to(tl.int64), depth < count
    drafts = tl.load(inputs + rows + 1, mask=depth + 1 < count, other=-1).to(tl.int64)
    if samples is not None:
        chosen = tl.load(samples + rows, mask=real)
    if samples is None or typical is not None:
        chunks = tl.arange(0, CHUNKS)[None, :]
        parts = summaries + (rows[:, None] * num_chunks + chunks) * 4
        present = real[:, None] & (chunks < num_chunks)
        tops = tl.load(parts, mask=present, other=-INF)
        top = tl.max(tops, 1)
    if samples is None:
        tokens = tl.load(parts + 1, mask=present, other=2.0**30)
        chosen = tl.min(tl.where(tops == top[:, None], tokens, 2.0**30), 1).to(tl.int64)
    if typical is not None:
        drop = tl.maximum(tops, FLOOR) - tl.maximum(top, FLOOR)[:, None]
        masses = tl.load(parts + 2, mask=present, other=0.0)
        moments = tl.load(parts + 3, mask=present, other=0.0) + masses * drop
        mass, moment = tl.sum(masses * tl.exp(drop), 1), tl.sum(moments * tl.exp(drop), 1)
        loose = (drafts >= 0) & (drafts < vocab_size) & (top > FLOOR) & (top < INF)
        loose &= tl.load(typical + request) != 0
        at = _within(rows, num_rows) * stride + _within(drafts, vocab_size)
        logit = tl.load(logits + at).to(tl.float32)
        required = tl.minimum(threshold * mass, alpha * tl.exp(moment / mass))
        chosen = tl.where(loose & (tl.exp(logit - top) > required), drafts, chosen)
    kept = tl.minimum(tl.min(tl.where(chosen != drafts, depth + 1, width), 0), tl.maximum(count, 0))
    tl.store(num_sampled + request, kept)
    tl.store(sampled + request * width + depth, tl.where(depth < kept, chosen, -1), depth < width)


def _launch(kernel: Any, grid: tuple[int, ...], fields: arguments.Fields, **more: Any) -> None:
    wanted = {name: field for name, field in fields.items() if name in kernel.arg_names}
    with torch.cuda.device_of(next(iter(fields.values()))):
        kernel[grid](**wanted, **more)


def batch_memcpy(*args: Any, **kwargs: Any) -> None:
    job = arguments.batch_memcpy(*args, **kwargs)
    _launch(_batch_memcpy, (job["num_blocks"],), job, BATCH=512, TILE=32768, num_warps=16)


def lay_out_draft(*args: Any, **kwargs: Any) -> None:
    job = arguments.lay_out_draft(*args, **kwargs)
    _launch(_lay_out_draft, (job["num_reqs"],), job, STEP=128)


def verify(*args: Any, **kwargs: Any) -> None:
    job = arguments.verify(*args, **kwargs)
    entropy, num_chunks = job["typical"] is not None, job["num_chunks"]
    if entropy or job["samples"] is None:
        grid = job["num_rows"], num_chunks
        _launch(_summarise, grid, job, ENTROPY=entropy, STEP=2048, num_warps=8)
    width, chunks = map(triton.next_power_of_2, (job["width"], num_chunks))
    _launch(_decide, (job["num_reqs"],), job, WIDTH=width, CHUNKS=chunks, num_warps=1)
