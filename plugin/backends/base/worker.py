"""What the CPU and Ascend workers share."""

import sys
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from typing import Any, ClassVar

from torch import nn
from vllm.lora.request import LoRARequest
from vllm.platforms import current_platform
from vllm.utils.gc_utils import freeze_gc_heap
from vllm.utils.torch_utils import set_random_seed
from vllm.v1.worker.gpu_worker import Worker, init_worker_distributed_environment
from vllm.v1.worker.worker_base import CompilationTimes

from ...spec_decode.worker.runner import ModelRunner
from . import experts
from .limits import Limits


class BaseWorker(Worker):
    limits: ClassVar[Limits]

    def open_device(self) -> None:
        """Sets `device`, and installs its kernels and layers."""
        raise NotImplementedError

    def warm_up(self) -> None:
        pass

    def init_device(self) -> None:
        self.open_device()
        init_worker_distributed_environment(
            self.vllm_config,
            self.rank,
            self.distributed_init_method,
            self.local_rank,
            current_platform.dist_backend,
        )
        set_random_seed(self.model_config.seed)
        self._init_workspace_and_model_runner()

    def load_model(self, *, load_dummy_weights: bool = False) -> None:
        super().load_model(load_dummy_weights=load_dummy_weights)
        for model in filter(None, (self.get_model(), self.get_draft_model())):
            experts.prepare(model, self.limits)
        # Its encoder calls a Triton kernel wherever Triton can be imported, and torch otherwise.
        if qwen := sys.modules.get("vllm.model_executor.models.qwen3_vl"):
            vars(qwen)["HAS_TRITON"] = False

    def examine_adapter(self, name: str, number: int, path: str) -> tuple[Any, ...]:
        """For `guards.adapters`. It never raises, since the ranks may disagree."""
        from .adapters import examine

        return tuple(examine(self.model_runner.lora_manager, LoRARequest(name, number, path)))

    def apply_model(self, fn: Callable[[nn.Module], Any]) -> Any:
        """A quantized matrix shows as an empty parameter, which nothing reads."""
        empty = [name for name, it in self.get_model().named_parameters() if not it.numel()]
        result = super().apply_model(fn)
        written = [it for it in empty if self.get_model().get_parameter(it).numel()]
        if written and self.model_config.quantization:
            for name in written:
                parameter = self.get_model().get_parameter(name)
                parameter.data = parameter.new_empty(0)
            what = f"writing to quantized weights, such as {written[0]}"
            self.limits.refuse(what, "Use an unquantized checkpoint")
        return result

    def compile_or_warm_up_model(self) -> CompilationTimes:
        self.warm_up()
        # Data-parallel ranks must not give their unseeded requests the same noise.
        set_random_seed(self.model_config.seed, self.parallel_config.data_parallel_index)
        freeze_gc_heap()
        return CompilationTimes(language_model=0.0, encoder=0.0)

    def _make_model_runner(self) -> ModelRunner:
        return ModelRunner(self.vllm_config, self.device)

    def _maybe_get_memory_pool_context(self, tag: str) -> AbstractContextManager[None]:
        return nullcontext()
