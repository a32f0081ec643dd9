"""Saving a loaded model, on the CPU and on Ascend: it loads back, or it is refused."""

import contextlib
from collections.abc import Iterator
from typing import Any, ClassVar

import torch.distributed
from vllm.distributed import get_tp_group
from vllm.v1.worker.gpu_worker import Worker

from ...runtime import logger
from .limits import Limits


class SavingWorker(Worker):
    limits: ClassVar[Limits]

    def save_sharded_state(self, *args: Any, **kwargs: Any) -> None:
        with self.failing_once():
            self.check_saving()
            super().save_sharded_state(*args, **kwargs)

    def check_saving(self) -> None:
        if self.model_config.quantization:
            self.limits.refuse("saving quantized weights", "Keep the checkpoint that you loaded")
        if self.model_config.is_moe and self.parallel_config.data_parallel_size > 1:
            self.limits.refuse(
                "saving experts that are split over data-parallel ranks, since vLLM gives those "
                "ranks' files the same name",
                "Save from an engine without --data-parallel-size",
            )

    def save_tensorized_model(self, tensorizer_config: Any) -> None:
        # vLLM's loader of this format needs torch to have an accelerator, and skips the step that
        # prepares experts and latent attention.
        self.refuse_call("saving with tensorizer", "Use save_sharded_state instead")

    def refuse_if_quantized(self, what: str) -> None:
        """Such weights are no longer the model's parameters."""
        if self.model_config.quantization:
            self.refuse_call(f"{what} quantized weights", "Use an unquantized checkpoint")

    def refuse_call(self, what: str, fix: str) -> None:
        with self.failing_once():
            self.limits.refuse(what, fix)

    @contextlib.contextmanager
    def failing_once(self) -> Iterator[None]:
        """For a call that every rank receives: whichever ranks fail, only the last one raises.

        vLLM's multiprocess executor reads the ranks' replies in order, and stops at a failure. Any
        later rank's reply would stay queued, and be taken for its reply to the next call.
        """
        group = get_tp_group()
        if group.world_size == 1 or self.parallel_config.distributed_executor_backend != "mp":
            yield
            return
        problem: str | None = None
        problems = [problem] * group.world_size
        try:
            yield
        except Exception as error:
            logger.exception("The call failed on rank %d.", self.rank)
            problem = str(error) or repr(error)
        torch.distributed.all_gather_object(problems, problem, group=group.cpu_group)
        if group.is_last_rank and any(problems):
            raise RuntimeError(next(filter(None, problems)))
