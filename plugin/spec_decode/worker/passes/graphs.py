"""A drafter's graphs: full ones for decoding steps, and piecewise ones for the rest."""

import dataclasses
from typing import Any

import numpy as np
import torch
from vllm.config import CUDAGraphMode, VllmConfig
from vllm.v1.worker.gpu.cudagraph_utils import BatchExecutionDescriptor, CudaGraphManager

from ...config.graph_sizes import DraftGraphSizes


@dataclasses.dataclass(frozen=True)
class Shape(BatchExecutionDescriptor):
    """The size of a pass, with any padding for its graph."""

    # The drafts to make for each request. With 0 the pass only writes KV.
    num_drafts: int = 0

    @property
    def is_full_graph(self) -> bool:
        return self.cg_mode == CUDAGraphMode.FULL


class DraftGraphs(CudaGraphManager):
    def __init__(
        self, config: VllmConfig, device: torch.device, full: DraftGraphSizes, *, piecewise: bool
    ) -> None:
        mode = CUDAGraphMode.FULL_DECODE_ONLY if full else CUDAGraphMode.NONE
        if piecewise:
            mode = CUDAGraphMode.FULL_AND_PIECEWISE
        # vLLM lists the piecewise graphs. Its full ones would not tell numbers of drafts apart.
        super().__init__(config, device, mode, {1: 1}, decode_request_sizes=[])
        self.full = {
            (rows, count): [
                Shape(CUDAGraphMode.FULL, n * rows, n, rows, num_drafts=count) for n in sizes
            ]
            for (rows, count), sizes in full.items()
        }
        if shapes := [shape for shapes in self.full.values() for shape in shapes]:
            # Largest first, so that the others fit in its memory.
            self._capture_descs[CUDAGraphMode.FULL] = sorted(shapes, key=lambda it: -it.num_tokens)

    def replay(self, shape: Shape, attn_metadata: Any) -> None:
        """Building the metadata has refreshed the buffers that the graph reads."""
        self.run_fullgraph(shape)

    def find_full(self, num_rows: np.ndarray, num_drafts: int) -> Shape | None:
        """The smallest full graph for requests with so many tokens each, if there is one."""
        shapes = self.full.get((int(num_rows[0]), num_drafts))
        if not (shapes and self._graphs_captured) or np.ptp(num_rows):
            return None
        return next((shape for shape in shapes if shape.num_reqs >= len(num_rows)), None)

    def choose(self, num_rows: np.ndarray, num_drafts: int) -> Shape:
        if shape := self.find_full(num_rows, num_drafts):
            return shape
        other = self.dispatch(len(num_rows), int(num_rows.sum()), None, 0)
        return Shape(other.cg_mode, other.num_tokens, len(num_rows), num_drafts=num_drafts)
