"""vLLM's model runner with Volley's acceptance rule."""

from typing import Any

from torch import Tensor
from vllm.utils.torch_utils import async_tensor_h2d
from vllm.v1.worker.gpu.input_batch import InputBatch
from vllm.v1.worker.gpu.model_runner import GPUModelRunner

from ..spec_decode.acceptance import ExactAcceptance


class ModelRunner(GPUModelRunner):
    def load_model(self, *args: Any, **kwargs: Any) -> None:
        super().load_model(*args, **kwargs)
        if self.speculator is not None:
            self.rejection_sampler = ExactAcceptance(
                self.sampler, self.speculative_config, self.device
            )

    def _get_num_drafted_and_verified(self, input_batch: InputBatch) -> tuple[Tensor | None, ...]:
        """The scheduler may pad a prompt's last token with K rows. Those are not missed drafts."""
        counts = super()._get_num_drafted_and_verified(input_batch)
        if counts[0] is None or not input_batch.has_prefill:
            return counts
        decoding = async_tensor_h2d(~input_batch.is_prefilling_np, device=self.device)
        return tuple(count * decoding for count in counts)
