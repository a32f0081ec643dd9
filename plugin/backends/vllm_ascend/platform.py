"""The vendor's platform. An engine without the volley method is configured as the vendor would."""

from typing import Any

from vllm.config import VllmConfig
from vllm_ascend.platform import NPUPlatform

from ...spec_decode.config import graph_sizes, spec
from .. import engine

WORKER, VENDORS_WORKER = f"{__package__}.worker.VendorWorker", "vllm_ascend.worker.worker.NPUWorker"
# The vendor's attention verifies at most 16 tokens of a request.
MAX_DRAFTS = 15
MAX_GRAPH_TOKENS = 512


def _bound_the_graphs(config: VllmConfig) -> None:
    """vLLM would capture each K at the sizes of every K, and a device has streams for far fewer.

    A user's limit on tokens is kept. Without one, the limits are the vendor's.
    """
    compilation, requests = config.compilation_config, config.scheduler_config.max_num_seqs
    is_chosen = compilation.decode_cudagraph_capture_request_sizes is not None
    if is_chosen or config.model_config.enforce_eager or not spec.is_adaptive(config):
        return
    sizes = compilation.cudagraph_capture_sizes
    tokens = compilation.max_cudagraph_capture_size or max(sizes or [0])
    tokens = tokens or min(requests * (1 + config.num_speculative_tokens), MAX_GRAPH_TOKENS)
    most = min(requests, compilation.max_decode_cudagraph_capture_requests or tokens)
    compilation.decode_cudagraph_capture_request_sizes = graph_sizes.request_counts(most)
    compilation.cudagraph_capture_sizes = compilation.max_cudagraph_capture_size = None
    for name, value in (
        ("max_decode_cudagraph_capture_tokens", tokens),
        ("max_prefill_cudagraph_capture_tokens", tokens),
        ("prefill_cudagraph_capture_token_sizes", sizes),
    ):
        setattr(compilation, name, getattr(compilation, name) or value)


class VendorPlatform(NPUPlatform):
    speculator_traits = engine.TRAITS._replace(needs_host_lengths=True, has_own_heads=True)

    @classmethod
    def apply_config_platform_defaults(cls, vllm_config: VllmConfig) -> None:
        if spec.in_use(vllm_config):
            if (k := vllm_config.num_speculative_tokens) > MAX_DRAFTS:
                raise ValueError(
                    f"vllm-ascend cannot verify {k} drafts a step. Set num_speculative_tokens to "
                    f"{MAX_DRAFTS} or less."
                )
            engine.make_room_for_drafts(vllm_config)
            _bound_the_graphs(vllm_config)
        super().apply_config_platform_defaults(vllm_config)

    @classmethod
    def check_and_update_config(cls, vllm_config: VllmConfig) -> None:
        if not spec.in_use(vllm_config):
            return super().check_and_update_config(vllm_config)
        with engine.showing_base_scheduler(vllm_config):  # The vendor checks it, or chooses one.
            super().check_and_update_config(vllm_config)
        engine.extend_host(vllm_config, WORKER, VENDORS_WORKER)

    @classmethod
    def validate_request(cls, processed_inputs: Any, params: Any) -> None:
        engine.validate_request(params)
        super().validate_request(processed_inputs, params)
