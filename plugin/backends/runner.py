"""vLLM's model runner with Volley's acceptance rule."""

from typing import Any

from vllm.v1.worker.gpu.model_runner import GPUModelRunner

from ..spec_decode import acceptance


class ModelRunner(GPUModelRunner):
    rejection_sampler: Any

    def load_model(self, *args: Any, **kwargs: Any) -> None:
        super().load_model(*args, **kwargs)
        if self.rejection_sampler is not None:
            self.rejection_sampler = acceptance.choose(
                self.rejection_sampler, self.speculative_config, self.device
            )
