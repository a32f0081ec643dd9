"""Gives the runner the NPU's streams and graphs where it names CUDA's."""

from typing import Any

import torch

from .base import Patch


def _capture_on_the_npu(_: Any) -> Any:
    from torch_npu import npu

    from ..backends.ascend import graphs

    vars(torch.cuda).update(Stream=npu.Stream, stream=npu.stream, current_stream=npu.current_stream)
    vars(torch.cuda).update(CUDAGraph=graphs.Graph, graph=graphs.capture)
    return graphs.on_capture_stream


PATCH = Patch(
    name="npu_for_cuda",
    target="vllm.v1.worker.gpu.cudagraph_utils:graph_capture",
    parameters=("device", "stream"),
    backends=("ascend",),
    why="The runner names torch.cuda, and capture accepts only the host's own communicators.",
    remove_when="The runner uses torch.accelerator throughout.",
    replace=_capture_on_the_npu,
    worker_only=True,
)
