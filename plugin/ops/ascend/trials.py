"""Whether a twin gives on the device what its reference gives on the CPU."""

from collections.abc import Callable

import torch
from torch import Tensor, int32, int64

from ... import ops

Twin = Callable[..., None]


def _copies(twin: Twin, device: torch.device) -> bool:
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

    def run(function: Twin, where: torch.device) -> Tensor:
        memory = (torch.arange(600_000) % 251).to(torch.uint8).to(where)
        addresses = offsets[:2] + memory.data_ptr()
        function(*(x.contiguous().to(where) for x in (*addresses, offsets[2])))
        return memory.cpu()

    return torch.equal(run(twin, device), run(ops.batch_memcpy.reference, torch.device("cpu")))


def _layout(twin: Twin, device: torch.device) -> bool:
    count, num_drafts = 50, 3  # More requests than cores, with rows that share cache lines.
    requests = torch.arange(count)
    starts = torch.cat([requests[:1], (requests % 7 * 5 + 2).cumsum(0)]).int()
    rows = int(starts[-1])

    def run(function: Twin, where: torch.device, shift: int) -> list[list[int]]:
        outputs = [torch.zeros(rows, dtype=kind) for kind in (int32, int64, int32, int64)]
        outputs += [torch.zeros(count, dtype=int32), torch.zeros(count, num_drafts, dtype=int64)]
        kept = (starts.diff() - requests % 2).int()
        inputs = starts, requests * 9, torch.arange(rows).int(), starts[:-1], kept, requests + 7000
        table = torch.arange(count * 4, dtype=int32).flip(0).view(count, 4)
        *tensors, table = (tensor.to(where) for tensor in (*outputs, *inputs, table))
        function(*tensors, 9999, shift, table, 128)
        return [tensor.tolist() for tensor in tensors]

    reference, cpu = ops.lay_out_draft.reference, torch.device("cpu")
    return all(run(twin, device, shift) == run(reference, cpu, shift) for shift in (0, 1))


TRIALS = {"batch_memcpy": _copies, "lay_out_draft": _layout}
