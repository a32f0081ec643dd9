"""Volley's proposers on the vendor's attention metadata, input buffers and graphs."""

import copy
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from vllm.config import CompilationMode, CUDAGraphMode, VllmConfig
from vllm.utils.import_utils import resolve_obj_by_qualname
from vllm.v1.worker.gpu.states import RequestState
from vllm_ascend.ascend_config import draft_config_context
from vllm_ascend.compilation.updatable_graph import ContextSource
from vllm_ascend.worker.v2.aclgraph_utils import AscendGraphManagerMixin, model_capture_wrapper
from vllm_ascend.worker.v2.input_batch import AscendInputBuffers
from vllm_ascend.worker.v2.spec_decode import _UPSTREAM_TO_ASCEND_SPECULATOR
from vllm_ascend.worker.v2.spec_decode.standalone_ar.speculator import AscendStandaloneARSpeculator
from vllm_ascend.worker.v2.utils import communicator_switch

from ...spec_decode.config import heads, spec
from ...spec_decode.worker import head_proposer
from ...spec_decode.worker.passes.graphs import DraftGraphs, Shape
from ...spec_decode.worker.proposer import ModelProposer, Proposer, TextProposer


def build(config: VllmConfig, device: torch.device, req_states: RequestState) -> Proposer:
    settings = config.speculative_config
    if settings.enforce_eager:  # The target may still be compiled.
        config = copy.copy(config)
        config.compilation_config = copy.copy(config.compilation_config)
        config.compilation_config.mode = CompilationMode.NONE
    if heads.is_adopted(settings):
        vllms = settings.speculator_config.speculator_class
        base = resolve_obj_by_qualname(_UPSTREAM_TO_ASCEND_SPECULATOR[vllms])
        return head_proposer.extend(base)(config, device, req_states)
    proposer = VendorProposer if spec.of(settings).has_weights else TextProposer
    return proposer(config, device, req_states)


class VendorGraphs(AscendGraphManagerMixin, DraftGraphs):
    """A replay stops at each attention call, until the host has given it the step's lengths."""

    update_stream: Any

    def replay(self, shape: Shape, attn_metadata: Any) -> None:
        graph = self.graphs[shape]
        calls = graph.resolve_tasks(ContextSource(attn_metadata))
        # The update must not reach a replay of this graph that is still queued.
        self.update_stream.wait_stream(torch.accelerator.current_stream())
        super().replay(shape, attn_metadata)
        graph.update(self.update_stream, calls)


class VendorProposer(ModelProposer, AscendStandaloneARSpeculator):
    graphs_class = VendorGraphs
    # The vendor's runner sets it.
    update_stream: Any

    def __init__(
        self, vllm_config: VllmConfig, device: torch.device, req_states: RequestState
    ) -> None:
        super().__init__(vllm_config, device, req_states)
        self.input_buffers = AscendInputBuffers(self.max_num_reqs, self.max_num_tokens, device)

    def load_draft_model(
        self, target_model: nn.Module, target_attn_layer_names: set[str]
    ) -> nn.Module:
        with draft_config_context():  # The target's --additional-config need not suit a drafter.
            return super().load_draft_model(target_model, target_attn_layer_names)

    def set_attn(self, *args: Any, **kwargs: Any) -> None:
        super().set_attn(*args, **kwargs)
        # The vendor's cache takes slots in 32 bits. They are narrowed before each pass, so a
        # graph cannot hold several passes.
        self.narrow_slots = self.expanded_slot_mappings.int()
        self.supports_decode_metadata_update = False

    def slots_for_attention(self, num_tokens: int | None = None) -> Tensor:
        return self.narrow_slots[:, :num_tokens].copy_(super().slots_for_attention(num_tokens))

    def init_cudagraph_manager(self, cudagraph_mode: CUDAGraphMode) -> None:
        """Only full graphs: each piece of a piecewise one takes one of the device's few streams."""
        # The vendor's short convolution reads its indices on the host, which no graph can hold.
        is_eager = self.speculative_config.enforce_eager or self.parts.spec.needs.recurrent
        is_full = cudagraph_mode.has_full_cudagraphs() and not is_eager
        super().init_cudagraph_manager(
            CUDAGraphMode.FULL_DECODE_ONLY if is_full else CUDAGraphMode.NONE
        )
        if isinstance(graphs := getattr(self, "prefill_cudagraph_manager", None), VendorGraphs):
            graphs.update_stream = self.update_stream

    def capture(self) -> None:
        with communicator_switch(), model_capture_wrapper(self, False):
            super().capture()

    def _build_attn_metadata(
        self,
        num_reqs: int,
        batch_desc: Any,
        query_start_loc_np: np.ndarray,
        seq_lens_cpu_upper_bound: Tensor,
        *args: Any,
        **kwargs: Any,
    ) -> Any:
        """In a graph, a request that only pads it keeps its tokens, and has no keys."""
        if batch_desc.is_full_graph:
            spare, num_reqs = batch_desc.num_reqs - num_reqs, batch_desc.num_reqs
            query_start_loc_np = np.arange(num_reqs + 1, dtype=np.int32) * query_start_loc_np[1]
            seq_lens_cpu_upper_bound = nn.functional.pad(seq_lens_cpu_upper_bound, (0, spare))
        batch = num_reqs, batch_desc, query_start_loc_np, seq_lens_cpu_upper_bound
        return super()._build_attn_metadata(*batch, *args, **kwargs)
