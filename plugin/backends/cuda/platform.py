"""The platform that vLLM sees. An engine without the volley method is configured as vLLM would."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

from vllm.platforms import cuda

from ... import spec_decode
from .. import engine

if TYPE_CHECKING:
    from vllm.config import VllmConfig

WORKER = f"{__package__}.worker.CudaWorker"


class CudaPlatform(cuda.CudaPlatform):
    speculator_traits = engine.TRAITS

    @classmethod
    def apply_config_platform_defaults(cls, vllm_config: VllmConfig) -> None:
        super().apply_config_platform_defaults(vllm_config)
        if spec_decode.in_use(vllm_config):
            engine.make_room_for_drafts(vllm_config)

    @classmethod
    def check_and_update_config(cls, vllm_config: VllmConfig) -> None:
        if spec_decode.in_use(vllm_config):
            parallel = vllm_config.parallel_config
            if parallel.worker_cls not in ("auto", WORKER):
                raise ValueError(
                    "The volley method has a worker of its own, so it cannot use "
                    f"{parallel.worker_cls}. Use --worker-extension-cls instead of --worker-cls."
                )
            parallel.worker_cls = WORKER
            engine.install_scheduler(vllm_config)
        super().check_and_update_config(vllm_config)

    @classmethod
    def validate_request(cls, processed_inputs: Any, params: Any) -> None:
        engine.validate_request(params)
        super().validate_request(processed_inputs, params)
