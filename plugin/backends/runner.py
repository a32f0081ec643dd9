"""vLLM's model runner with Volley's acceptance rule."""

from typing import Any

from vllm.v1.worker.gpu.model_runner import GPUModelRunner

from ..spec_decode.acceptance import ExactAcceptance


class ModelRunner(GPUModelRunner):
    def load_model(self, *args: Any, **kwargs: Any) -> None:
        super().load_model(*args, **kwargs)
        if self.speculator is not None:
            self.rejection_sampler = ExactAcceptance(
                self.sampler, self.speculative_config, self.device
            )
