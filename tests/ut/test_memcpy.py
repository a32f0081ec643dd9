"""`batch_memcpy`, and the KV block copies that are routed through it."""

import mmap
import random

import pytest
import torch

from vllm_volley import ops
from vllm_volley.ops import cpu
from vllm_volley.patch.kv_block_copies import copy_blocks

MIB = 1 << 20


@pytest.fixture(params=["reference", "cpu"])
def memcpy(request):
    """Runs (source, destination, size) copies, given as offsets into `memory`."""
    cpu.install()
    op = ops.batch_memcpy if request.param == "cpu" else ops.batch_memcpy.reference

    def memcpy(memory, copies):
        sources, destinations, sizes = torch.tensor(copies, dtype=torch.int64).view(-1, 3).T
        op(memory.data_ptr() + sources, memory.data_ptr() + destinations, sizes.contiguous())

    return memcpy


def noise(size):
    return torch.randint(256, (size,), dtype=torch.uint8, generator=torch.Generator())


def check(memcpy, size, copies):
    before = noise(size)
    actual, expected = before.clone(), before.clone()
    for source, destination, count in copies:
        expected[destination : destination + count] = before[source : source + count]
    memcpy(actual, copies)
    assert torch.equal(actual, expected)


@pytest.mark.parametrize("seed", range(10))
def test_any_alignment_and_size_is_copied_and_nothing_else(seed, memcpy):
    rng, copies, end = random.Random(seed), [], 4 * MIB
    for _ in range(seed * 4):
        size = rng.choice([0, 1, 7, 63, 64, 65, 4097, rng.randrange(3 * MIB)])
        end += rng.choice([0, 1, 3, 64])
        copies.append((rng.randrange(MIB), end, size))  # The sources overlap one another.
        end += size
    rng.shuffle(copies)
    check(memcpy, end + 256, copies)


@pytest.mark.parametrize("size", [100, 5 * MIB + 3])
@pytest.mark.parametrize("distance", [-97, -1, 0, 1, 97])
def test_a_copy_may_shift_bytes_onto_themselves(size, distance, memcpy):
    check(memcpy, size + 400, [(200, 200 + distance, size), (0, 10, 5)])


def test_the_addresses_of_an_empty_copy_are_ignored(memcpy):
    check(memcpy, 64, [(0, 32, 16), (-(2**45), 40, 0), (33, 2**45, 0)])


@pytest.mark.parametrize(
    ("copies", "message"),
    [
        ([(0, 32, 8), (8, 39, 8)], "writes what another"),
        ([(0, 16, 8), (23, 40, 8)], "writes what another"),
        ([(0, 16, 8), (9, 40, 8)], "writes what another"),
        ([(0, 4, 8), (30, 3, 1)], "writes what another"),
        ([(0, 16, 8), (0, 16, 8)], "writes what another"),
        ([(0, 16, 8), (0, 32, -1)], "negative"),
    ],
)
def test_copies_whose_order_would_matter_are_refused_before_any_is_made(copies, message, memcpy):
    memory = noise(64)
    with pytest.raises(IndexError, match=message):
        memcpy(memory, copies)
    assert torch.equal(memory, noise(64))


def test_a_copy_may_pass_two_gibibytes(memcpy):
    size, destination = 2**31 + 77, 2**31 + 131
    # Pages take memory only once written, and the source is nearly all zeros.
    region = mmap.mmap(-1, destination + size + 1, flags=mmap.MAP_PRIVATE)
    memory = torch.frombuffer(region, dtype=torch.uint8)
    marks = torch.tensor([*range(0, size, 64 * MIB - 1), 2**31 - 1, 2**31, size - 1])
    memory[1 + marks], memory[size + 1] = noise(len(marks)) | 1, 255
    memcpy(memory, [(1, destination, size)])
    assert torch.equal(memory[destination + marks], memory[1 + marks])
    assert memory[destination - 1] == memory[-1] == 0


def test_a_compiled_graph_keeps_the_copy():
    def copy(*arguments):
        ops.batch_memcpy(*arguments)

    memory = noise(8)
    arguments = [torch.tensor([x]) for x in (memory.data_ptr(), memory.data_ptr() + 4, 4)]
    torch.compile(copy, backend="aot_eager", fullgraph=True)(*arguments)
    assert torch.equal(memory[4:], memory[:4])


LAYOUTS = {
    "layers outermost": lambda pool: list(pool.view(3, 6, 2, 16, 4)),
    "blocks outermost": lambda pool: pool.view(6, 3, 2, 16, 4).unbind(1),
    "heads outermost": lambda pool: [pool.view(2, 6, 48, 4).transpose(0, 1)],
    "tokens before heads": lambda pool: [pool.view(6, 48, 2, 4).transpose(1, 2)],
    "kernel blocks": lambda pool: [pool.view(18, 2, 16, 4)],
    "padded pages": lambda pool: [pool.view(18, 128)[:, :100]],
    "groups laid over each other": lambda pool: [
        *pool.view(6, 3, 128).unbind(1)[:2],
        pool.view(torch.uint8).view(6, -1)[:, 100:700],
    ],
}


@pytest.mark.parametrize("layout", LAYOUTS)
def test_kv_blocks_are_copied_in_every_layout(layout):
    actual = torch.randn(3 * 6 * 128)
    expected, before = actual.clone(), actual.clone()
    for cache, old in zip(LAYOUTS[layout](expected), LAYOUTS[layout](before), strict=True):
        cache.unflatten(0, (6, -1))[[0, 3, 5]] = old.unflatten(0, (6, -1))[[4, 4, 1]]
    copy_blocks(LAYOUTS[layout](actual), 6, [(4, 0), (4, 3), (1, 5)])
    assert torch.equal(actual, expected)
