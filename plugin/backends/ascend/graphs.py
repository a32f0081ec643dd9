"""ACL graphs, in the shape that vLLM expects of CUDA's."""

import contextlib
from collections.abc import Iterator
from contextvars import ContextVar
from types import SimpleNamespace
from typing import Any

import torch
from torch_npu import npu

from .limits import FEWER_GRAPHS

# ACL_ERROR_RT_NO_STREAM_RESOURCE, in CANN's rt_error_codes.h.
NO_STREAMS_LEFT = "207008"


class Graph(npu.NPUGraph):
    """Attention's lengths are no tensor, so a replay reissues each attention call with new ones."""

    def __init__(self) -> None:
        super().__init__()
        # For each captured attention call, in order: the argument that takes its lengths, and the
        # list that holds the current ones.
        self.lengths: list[tuple[str, list[int]]] = []

    def replay(self) -> None:
        # The update must not reach a replay of this graph that is still queued.
        self.graph_dispatch_mode.update_stream.wait_stream(npu.current_stream())
        # Replay first: the graph runs up to each attention call, and waits there for its update.
        super().replay()
        self.update([{name: lengths} for name, lengths in self.lengths])


_being_captured: ContextVar[Graph | None] = ContextVar("being_captured", default=None)


def follow_lengths(name: str, lengths: list[int]) -> None:
    """In a capture, makes the next attention call read this list anew at every replay."""
    if (graph := _being_captured.get()) is not None:
        graph.lengths.append((name, lengths))


@contextlib.contextmanager
def capture(graph: Graph, pool: Any = None, stream: Any = None) -> Iterator[None]:
    token = _being_captured.set(graph)
    try:
        # With this flag, torch_npu makes each attention call a task that can be updated.
        with npu.graph(graph, pool, stream, auto_dispatch_capture=True):
            yield
    except RuntimeError as error:
        if NO_STREAMS_LEFT not in str(error):
            raise
        raise RuntimeError(f"The NPU has no stream for another graph. {FEWER_GRAPHS}.") from error
    finally:
        _being_captured.reset(token)


@contextlib.contextmanager
def on_capture_stream(device: torch.device, stream: Any = None) -> Iterator[Any]:
    stream = stream or npu.Stream(device)
    stream.wait_stream(npu.current_stream())
    with npu.stream(stream):
        yield SimpleNamespace(stream=stream)
    npu.current_stream().wait_stream(stream)
