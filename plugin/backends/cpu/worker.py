"""The worker: threads, memory and loading."""

from collections.abc import Callable
from typing import Any

import psutil
import torch
from vllm.distributed import get_tp_group
from vllm.v1.core.kv_cache_config_builder import get_kv_cache_config_builder

from ...ops import cpu
from ...ops.weight_formats import FOR_DRAFTERS
from ...runtime import logger
from ...spec_decode.config import spec
from ...spec_decode.worker.startup import announce
from ..base.saving import SavingWorker
from ..base.worker import BaseWorker
from . import layers, memory, neighbours, sharing
from .draft_heads import score_roughly_first
from .limits import limits
from .linear import lay_out_adapters, pack_model, quantize_tied_heads_again
from .parameters import forget_derived, packed_parameters, unpacked
from .replay import Replaying
from .vision import encode_one_at_a_time


class CpuWorker(BaseWorker, SavingWorker):
    limits = limits

    def open_device(self) -> None:
        self.device = torch.device("cpu")
        cpu.install()
        layers.install()
        if self.parallel_config.world_size_across_dp > 1:
            sharing.stop_preempting()

    def load_model(self, *, load_dummy_weights: bool = False) -> None:
        super().load_model(load_dummy_weights=load_dummy_weights)
        # vLLM has just dropped to one thread, expecting a device to do the work.
        torch.set_num_threads(sharing.thread_count(sharing.workers(self.vllm_config)))
        if torch.get_num_threads() > 1:
            neighbours.watch()
        pack_model(self.get_model(), self.model_config)
        lay_out_adapters(self.get_model())
        if self.model_runner.encoder_cache is not None:  # Only a first stage has the encoder.
            encode_one_at_a_time(self.model_runner.model_state.encoder_runner)
        if (drafter := self.get_draft_model()) is not None:
            found = spec.find(self.speculative_config)
            scheme = FOR_DRAFTERS if found and found.options.draft_weights == "int8" else None
            pack_model(drafter, self.speculative_config.draft_model_config, scheme)
            if scheme:
                score_roughly_first(drafter, self.get_model())
        self.replaying = self._replay_passes()
        kernels = f"{cpu.library.chosen()} kernels on {torch.get_num_threads()} threads"
        announce(self.vllm_config, "CPU", kernels)

    def _replay_passes(self) -> list[Replaying]:
        if self.model_config.enforce_eager or self.model_config.runner_type == "pooling":
            return []
        drafter = self.get_draft_model()
        if drafter is None or self.speculative_config.enforce_eager:
            return [Replaying(self.get_model(), self.model_runner)]
        return [Replaying(it, self.model_runner) for it in (self.get_model(), drafter)]

    def determine_available_memory(self) -> int:
        available = memory.measure().share(sharing.workers(self.vllm_config))
        size = memory.kv_cache_bytes(
            available,
            requested=self.cache_config.kv_cache_memory_bytes,
            utilization=self.cache_config.gpu_memory_utilization,
            in_use=psutil.Process().memory_info().rss,
            one_request=self._kv_bytes_for_longest_request(),
            max_requests=self.scheduler_config.max_num_seqs,
        )
        logger.info(
            "The KV cache takes %.2f GiB of the %.2f GiB free to this worker. Set "
            "--kv-cache-memory-bytes to change that.",
            size / memory.GIB,
            available.free / memory.GIB,
        )
        return size

    def _kv_bytes_for_longest_request(self) -> int:
        config = self.vllm_config
        builder = get_kv_cache_config_builder(config)
        groups = builder.get_kv_cache_groups(config, self.get_kv_cache_layer_configs())
        blocks = sum(group.max_allocated_blocks_per_request(config) for group in groups)
        # vLLM reserves one block as the null block.
        plan = builder.get_kv_cache_config_from_groups(config, groups, blocks + 1)
        return plan.kv_cache_tensors[0].size

    def check_saving(self) -> None:
        super().check_saving()
        self._check_room_to_unpack()

    def apply_model(self, fn: Callable[[torch.nn.Module], Any]) -> Any:
        with self.failing_once():
            self._check_room_to_unpack()
            try:
                with unpacked(self.get_model()):
                    return super().apply_model(fn)
            finally:
                quantize_tied_heads_again(self.get_model())
                forget_derived(self.get_model())
                for model in self.replaying:  # A head shares layers with its target.
                    model.forget()

    def compute_weight_checksums(self) -> dict[str, str]:
        self.refuse_if_quantized("checksums of")
        checksums = super().compute_weight_checksums
        return self.apply_model(lambda _: checksums())

    def _check_room_to_unpack(self) -> None:
        """Running out of memory would end the engine."""
        sizes = [parameter.freed_bytes for parameter in packed_parameters(self.get_model())]
        # Each matrix passes through a temporary copy.
        needed = sum(sizes) + max(sizes, default=0)
        free = memory.measure().share(sharing.workers(self.vllm_config)).free
        # The ranks decide together, so that none writes its part of a checkpoint that is refused.
        free = int(get_tp_group().all_gather(torch.tensor([free])).min())
        if needed > free:
            raise MemoryError(
                f"Volley's CPU backend needs {needed / memory.GIB:.1f} GiB to unpack the weights "
                f"for this call, and {free / memory.GIB:.1f} GiB is free to each worker. Free some "
                "memory, or restart with a lower --kv-cache-memory-bytes."
            )

    def reload_weights(self, *args: Any, **kwargs: Any) -> None:
        self.refuse_call("reloading weights, which it has packed", "Restart the engine instead")

    # vLLM's other ways to replace weights would miss the packed ones, and so corrupt the model.
    reset_weights = start_weight_update = start_draft_weight_update = reload_weights

    def _validate_triton(self) -> None:
        """`host_kernels` stands in for Triton."""
