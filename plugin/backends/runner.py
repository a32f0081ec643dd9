"""vLLM's model runner with Volley's acceptance rule, and its scheduler's plans."""

from typing import Any

from vllm.v1.worker.gpu.model_runner import GPUModelRunner

from ..spec_decode import acceptance, transport
from ..spec_decode.proposer import Proposer


class ModelRunner(GPUModelRunner):
    rejection_sampler: Any

    def load_model(self, *args: Any, **kwargs: Any) -> None:
        super().load_model(*args, **kwargs)
        if self.rejection_sampler is not None:
            self.rejection_sampler = acceptance.choose(
                self.rejection_sampler, self.speculative_config, self.device
            )

    def execute_model(self, scheduler_output: Any, *args: Any, **kwargs: Any) -> Any:
        if isinstance(self.speculator, Proposer):
            plan, _ = transport.plan_of(scheduler_output)
            self.speculator.receive(plan)
        return super().execute_model(scheduler_output, *args, **kwargs)
