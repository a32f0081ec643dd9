"""Gives the runner the NPU's streams and graphs where it names CUDA's."""

from typing import Any

from .base import Patch


def _on_the_npu(name: str) -> Any:
    from torch_npu import npu

    from ..backends.ascend import graphs

    return {
        "Stream": npu.Stream,
        "stream": npu.stream,
        "current_stream": npu.current_stream,
        "CUDAGraph": graphs.Graph,
        "graph": graphs.capture,
        "graph_capture": graphs.on_capture_stream,
    }[name]


def _patch(target: str, parameters: tuple[str, ...] | None = None) -> Patch:
    name = target.partition(":")[2]
    return Patch(
        name=f"npu_for_cuda.{name}",
        target=target,
        parameters=parameters,
        backends=("ascend",),
        why="The runner names torch.cuda, and capture accepts only vLLM's own communicators.",
        remove_when="The runner uses torch.accelerator throughout.",
        replace=lambda _: _on_the_npu(name),
        process="worker",
    )


STREAM = _patch("torch.cuda:Stream")
USE_STREAM = _patch("torch.cuda:stream")
CURRENT_STREAM = _patch("torch.cuda:current_stream")
GRAPH = _patch("torch.cuda:CUDAGraph")
CAPTURE = _patch("torch.cuda:graph")
CAPTURE_STREAM = _patch("vllm.v1.worker.gpu.cudagraph_utils:graph_capture", ("device", "stream"))
