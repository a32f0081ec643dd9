"""The platform that vLLM sees. An engine without the volley method is configured as vLLM would."""

from __future__ import annotations

import dataclasses
from typing import TYPE_CHECKING, Any

from vllm.platforms import cuda

from .. import engine

if TYPE_CHECKING:
    from vllm.config import VllmConfig
    from vllm.config.compilation import CUDAGraphCaptureDefaults

WORKER = f"{__package__}.worker.CudaWorker"
# The target's full graphs for each size of batch, on average. It keeps them within three times
# those of an engine that does not speculate, which has nearly as many sizes.
GRAPHS_A_SIZE = 2.75
# The settings by which a user chooses the sizes of piecewise graphs.
GRIDS = (
    "cudagraph_capture_sizes",
    "max_cudagraph_capture_size",
    "prefill_cudagraph_capture_token_sizes",
    "max_prefill_cudagraph_capture_tokens",
)


def _in_use(config: VllmConfig) -> bool:
    # Imported late, here and below: it needs vLLM's platform, whose import brings in this file.
    from ...spec_decode.config import spec

    return spec.in_use(config)


class CudaPlatform(cuda.CudaPlatform):
    speculator_traits = engine.TRAITS

    @classmethod
    def apply_config_platform_defaults(cls, vllm_config: VllmConfig) -> None:
        super().apply_config_platform_defaults(vllm_config)
        if _in_use(vllm_config):
            engine.make_room_for_drafts(vllm_config)
            cls()._keep_the_piecewise_grid(vllm_config)

    def _keep_the_piecewise_grid(self, config: VllmConfig) -> None:
        """An adaptive K has separate limits, with which vLLM would pad mixed steps further."""
        from ...spec_decode.config import spec

        compilation, plain = (
            config.compilation_config,
            super().get_cudagraph_capture_defaults(config),
        )
        is_chosen = plain.max_prefill_tokens or any(
            getattr(compilation, it) is not None for it in GRIDS
        )
        if spec.is_adaptive(config) and not (is_chosen or config.model_config.enforce_eager):
            most = min(plain.legacy_max_tokens, config.scheduler_config.max_num_batched_tokens)
            sizes = [1, 2, 4, *range(8, 256, 8), *range(256, most + 1, 16)]  # Plain decoding's.
            compilation.prefill_cudagraph_capture_token_sizes = [it for it in sizes if it <= most]

    @classmethod
    def check_and_update_config(cls, vllm_config: VllmConfig) -> None:
        if _in_use(vllm_config):
            engine.extend_host(vllm_config, WORKER, "auto")
        super().check_and_update_config(vllm_config)

    def get_cudagraph_capture_defaults(self, vllm_config: VllmConfig) -> CUDAGraphCaptureDefaults:
        """vLLM would pool the sizes of every K, and capture each K at all of them."""
        from ...spec_decode.config import graph_sizes, spec

        defaults = super().get_cudagraph_capture_defaults(vllm_config)
        if not spec.is_adaptive(vllm_config):
            return defaults
        requests = defaults.max_decode_requests or defaults.legacy_max_tokens
        requests = min(requests, vllm_config.scheduler_config.max_num_seqs)
        sizes = self.get_decode_cudagraph_capture_grid(requests)
        tokens = graph_sizes.tokens_within(
            int(GRAPHS_A_SIZE * len(sizes)),
            sizes,
            graph_sizes.query_lens(vllm_config),
            defaults.max_decode_tokens or defaults.legacy_max_tokens,
        )
        return dataclasses.replace(
            defaults,
            max_prefill_tokens=defaults.max_prefill_tokens or defaults.legacy_max_tokens,
            max_decode_requests=requests,
            max_decode_tokens=tokens,
        )

    @classmethod
    def validate_request(cls, processed_inputs: Any, params: Any) -> None:
        engine.validate_request(params)
        super().validate_request(processed_inputs, params)
