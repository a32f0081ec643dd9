"""Whether an implementation gives on the device what its reference gives on the CPU."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, int32, int64
from torch.utils._pytree import tree_map_only

from .. import ops
from .cpu.packing import pack

Implementation = Callable[..., None]
# How far results may differ, as a number and as a share, for the rounding of bfloat16.
ROUNDING = 0.03


class Mismatch(Exception):
    """A result differs from its reference."""


def _copies(implementation: Implementation, device: torch.device) -> bool:
    # Sources, destinations and sizes: unaligned, empty, of several tiles, and onto themselves.
    offsets = torch.tensor(
        [
            (1, 200_003, 37),
            (5, 9, 0),
            (64, 200_041, 150_001),
            (400_000, 400_007, 70_001),
            (500_009, 500_000, 70_001),
        ]
    ).T

    def run(function: Implementation, where: torch.device) -> Tensor:
        memory = (torch.arange(600_000) % 251).to(torch.uint8).to(where)
        addresses = offsets[:2] + memory.data_ptr()
        function(*(x.contiguous().to(where) for x in (*addresses, offsets[2])))
        return memory.cpu()

    return torch.equal(
        run(implementation, device), run(ops.batch_memcpy.reference, torch.device("cpu"))
    )


def _layout(implementation: Implementation, device: torch.device) -> bool:
    count, num_drafts = 50, 3  # More requests than cores, with rows that share cache lines.
    requests = torch.arange(count)
    starts = torch.cat([requests[:1], (requests % 7 * 5 + 2).cumsum(0)]).int()
    rows = int(starts[-1])

    def run(function: Implementation, where: torch.device, shift: int) -> list[list[int]]:
        outputs = [torch.zeros(rows, dtype=kind) for kind in (int32, int64, int32, int64)]
        outputs += [torch.zeros(count, dtype=int32), torch.zeros(count, num_drafts, dtype=int64)]
        num_accepted = (starts.diff() - requests % 2).int()
        inputs = (
            starts,
            requests * 9,
            torch.arange(rows).int(),
            starts[:-1],
            num_accepted,
            requests + 7000,
        )
        table = torch.arange(count * 4, dtype=int32).flip(0).view(count, 4)
        *tensors, table = (tensor.to(where) for tensor in (*outputs, *inputs, table))
        function(*tensors, 9999, shift, table, 128)
        return [tensor.tolist() for tensor in tensors]

    reference, cpu = ops.lay_out_draft.reference, torch.device("cpu")
    return all(run(implementation, device, shift) == run(reference, cpu, shift) for shift in (0, 1))


def noise(*shape: int) -> Tensor:
    seeded = torch.Generator().manual_seed(sum(shape))
    return torch.randn(shape, generator=seeded).bfloat16()


def close(actual: Tensor, expected: Tensor) -> bool:
    return torch.allclose(actual.cpu().float(), expected.float(), atol=ROUNDING, rtol=ROUNDING)


def expect(actual: Tensor, expected: Tensor) -> None:
    """As `close`, but it raises, and says how many values differ, by how much and where."""
    actual, expected = actual.cpu().float(), expected.float()
    try:
        torch.testing.assert_close(actual, expected, atol=ROUNDING, rtol=ROUNDING)
    except AssertionError as error:
        raise Mismatch(str(error)) from None


def _on(
    op: Any, make: Callable[[], tuple[Any, ...]]
) -> Callable[[Implementation, torch.device], bool]:
    def self_test(implementation: Implementation, device: torch.device) -> bool:
        expected = make()
        actual = tree_map_only(Tensor, lambda it: it.to(device), make())
        op.reference(*expected)
        implementation(*actual)
        return all(
            close(ours, theirs) if theirs.is_floating_point() else torch.equal(ours.cpu(), theirs)
            for ours, theirs in zip(actual, expected, strict=True)
            if isinstance(theirs, Tensor)
        )

    return self_test


def _verification() -> tuple[Any, ...]:
    logits = noise(7, 50_000)
    logits[range(7), [5, 49_999, 7, 8, 40_000, 10, 11]] = 30
    # The first request has all its drafts accepted, and the second has one.
    inputs, starts = torch.tensor([0, 5, 49_999, 0, 8, 9, 10]).int(), torch.tensor([0, 3, 7]).int()
    outputs = torch.zeros(2, 4, dtype=int64), torch.zeros(2, dtype=int32)
    return *outputs, logits, inputs, starts, None, torch.tensor([False, True]), 0.09, 0.3


def _matrix(outputs: int) -> Tensor:
    return pack(noise(outputs, 200) / 14).weights


def _groups() -> tuple[Any, ...]:
    matrices = torch.stack([_matrix(outputs) for outputs in (70, 71, 72)])
    return noise(9, 70), noise(9, 200), torch.tensor([0, 7, 7, 9]), matrices


def _adapters() -> tuple[Any, ...]:
    downs, ups = list(noise(2, 2, 70, 8) / 8), [noise(2, 8, 50), noise(2, 8, 20)]
    return noise(4, 70), noise(4, 70).flip(0), torch.tensor([1, 1, -1, 0]), downs, ups


def _attention() -> tuple[Any, ...]:
    batch = torch.tensor([0, 5, 6]), torch.tensor([20, 17]), torch.tensor([[3, 1], [0, 2]])
    rows = noise(6, 256).zero_(), noise(6, 256)
    return *rows, noise(4, 2, 16, 128), *(it.int() for it in batch), 0.125, 0.0, 0


def _state_batch() -> list[Tensor]:
    """A prompt, and a request that verifies two drafts."""
    parts = [0, 4, 7], [[2, 0, 0], [3, 1, 4]], [-1, 1], [1, 3]
    return [torch.tensor(part, dtype=int32) for part in parts]


def _convolution() -> tuple[Any, ...]:
    return *noise(2, 7, 70), noise(4, 70), noise(70), True, noise(5, 5, 70), *_state_batch()


def _delta_rule() -> tuple[Any, ...]:
    rows = noise(7, 40), noise(7, 72), noise(7, 40) / 2, *noise(2, 7, 2)
    return (
        *rows,
        *noise(2, 2).float(),
        noise(20),
        1e-6,
        noise(5, 2, 16, 20).float(),
        *_state_batch(),
    )


_ARGUMENTS: dict[str, Callable[[], tuple[Any, ...]]] = {
    "verify": _verification,
    "linear": lambda: (noise(7, 70), noise(7, 200), noise(70), _matrix(70)),
    "grouped_linear": _groups,
    "add_low_rank": _adapters,
    "rms_norm": lambda: (noise(3, 70), noise(3, 70), noise(3, 70).flip(0), noise(70), 1e-5),
    "silu_and_mul": lambda: (noise(3, 70), noise(3, 140)),
    "rotary": lambda: (noise(3, 128), torch.tensor([4, 0, 2]), noise(5, 64), 64),
    "write_kv": lambda: (noise(2, 2, 16, 16), *noise(2, 3, 16), torch.tensor([17, -1, 3])),
    "paged_attention": _attention,
    "causal_conv": _convolution,
    "gated_delta_rule": _delta_rule,
}
# By the op's name.
SELF_TESTS = {"batch_memcpy": _copies, "lay_out_draft": _layout} | {
    name: _on(getattr(ops, name), make) for name, make in _ARGUMENTS.items()
}
