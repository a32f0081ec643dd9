"""ACL graphs, in the shape that vLLM expects of CUDA's."""

import contextlib
import functools
from collections.abc import Iterator
from types import SimpleNamespace
from typing import Any, ClassVar

import torch
from torch_npu import npu


class Graph(npu.NPUGraph):
    """Attention's lengths are no tensor, so a replay reissues each attention call with new ones."""

    # Set by the attention builder, which runs before each replay.
    seq_lens: ClassVar[list[int]] = []

    def replay(self) -> None:
        # The update must not reach a replay of this graph that is still queued.
        self.graph_dispatch_mode.update_stream.wait_stream(npu.current_stream())
        # Replay first: the graph runs up to each attention call, and waits there for its update.
        super().replay()
        self.update([{"actual_seq_lengths_kv": self.seq_lens}])


# With this flag, torch_npu makes each attention call a task group with a workspace and an event.
capture = functools.partial(npu.graph, auto_dispatch_capture=True)


@contextlib.contextmanager
def on_capture_stream(device: torch.device, stream: Any = None) -> Iterator[Any]:
    stream = stream or npu.Stream(device)
    stream.wait_stream(npu.current_stream())
    with npu.stream(stream):
        yield SimpleNamespace(stream=stream)
    npu.current_stream().wait_stream(stream)
