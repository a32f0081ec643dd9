"""The collectives that an engine uses, over HCCL, with a process for each device."""

import faulthandler
import tempfile

import torch
import torch.distributed as dist
from torch_npu import npu

from ....ops.self_tests import expect
from .. import graphs

# A collective that lacks a peer never returns, so a rank ends itself after this many seconds.
TIME_LIMIT = 240


def run_on(count: int) -> None:
    """On the first `count` devices. It raises with the traceback of the rank that failed first."""
    with tempfile.TemporaryDirectory() as folder:
        torch.multiprocessing.spawn(_rank, (count, f"file://{folder}/store"), count)


def _rank(rank: int, count: int, store: str) -> None:
    faulthandler.dump_traceback_later(TIME_LIMIT, exit=True)
    npu.set_device(device := torch.device("npu", rank))
    dist.init_process_group("hccl", store, world_size=count, rank=rank)
    # Row r is rank r's share. Every sum is a small whole number, which bfloat16 holds exactly.
    shares = (torch.arange(count)[:, None] + torch.arange(64 * count)).remainder(5).bfloat16()
    total = shares.sum(0)

    def own() -> torch.Tensor:
        return shares[rank].to(device)

    dist.all_reduce(reduced := own())
    expect(reduced, total)
    dist.all_gather_into_tensor(gathered := reduced.new_empty(shares.numel()), own())
    expect(gathered, shares.flatten())
    dist.reduce_scatter_tensor(scattered := reduced.new_empty(64), own())
    expect(scattered, total.chunk(count)[rank])
    dist.broadcast(tokens := own().long(), 0)
    expect(tokens, shares[0])

    with graphs.capture(graph := graphs.Graph()):
        dist.all_reduce(reduced)
    reduced.copy_(own())
    graph.replay()
    expect(reduced, total)
    dist.destroy_process_group()
