"""A process group named "hccl" that runs on gloo, and takes only tensors on the NPU."""

import torch
import torch.distributed as dist
from torch._C._distributed_c10d import _create_work_from_future
from torch.utils._pytree import tree_leaves

from torch_npu import device, graphs


def _done():
    future = torch.futures.Future()
    future.set_result(None)
    return _create_work_from_future(future)


def _collective(name):
    @graphs.as_one_task
    def run(self, *args):
        tensors = [it for it in tree_leaves(args) if isinstance(it, torch.Tensor)]
        assert all(not tensor.is_cpu and tensor.is_contiguous() for tensor in tensors)
        getattr(self.gloo, name)(*device.on_cpu(args)).wait()
        return _done()

    return run


def _between_two(name):
    """It returns at once, or a stage would wait for the next to finish an earlier batch."""

    def run(self, tensors, peer, tag):
        assert all(not tensor.is_cpu and tensor.is_contiguous() for tensor in tensors)
        return getattr(self.gloo, name)(device.on_cpu(tensors), peer, tag)

    return run


class Hccl(dist.ProcessGroup):
    class Options:
        def __init__(self):
            self.hccl_config = {}

    def __init__(self, store, rank, size, timeout):
        super().__init__(rank, size)
        self.gloo = dist.ProcessGroupGloo(store, rank, size, timeout)

    def setGroupName(self, name):
        self.own_name = name

    def getGroupName(self):
        return self.own_name

    def getBackendName(self):
        return "hccl"

    allreduce = _collective("allreduce")
    broadcast = _collective("broadcast")
    send, recv = _between_two("send"), _between_two("recv")
    all_gather_single = _allgather_base = _collective("_allgather_base")
    reduce_scatter_single = _reduce_scatter_base = _collective("_reduce_scatter_base")


dist.Backend.register_backend("hccl", Hccl, devices=["cpu"])
