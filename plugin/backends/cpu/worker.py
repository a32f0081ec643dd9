"""The worker: threads, memory and loading."""

from typing import Any

import psutil
import torch
from vllm.v1.core.kv_cache_config_builder import get_kv_cache_config_builder

from ...ops import cpu
from ...runtime import logger
from ...spec_decode import in_use
from ...spec_decode.options import Options
from ...spec_decode.startup import announce
from ..worker import BaseWorker
from . import layers, memory, sharing
from .limits import limits
from .linear import pack_model


class CpuWorker(BaseWorker):
    limits = limits

    def open_device(self) -> None:
        self.device = torch.device("cpu")
        cpu.install()
        layers.install()
        if self.parallel_config.world_size_across_dp > 1:
            sharing.stop_preempting()

    def load_model(self, *, load_dummy_weights: bool = False) -> None:
        super().load_model(load_dummy_weights=load_dummy_weights)
        # The host has just dropped to one thread, expecting a device to do the work.
        torch.set_num_threads(sharing.thread_count(sharing.workers(self.vllm_config)))
        layers.isolate_rows(self.get_model())
        pack_model(self.get_model(), self.model_config)
        if (drafter := self.get_draft_model()) is not None:
            spec = self.speculative_config
            int8 = in_use(self.vllm_config) and Options.of(spec).draft_weights == "int8"
            pack_model(drafter, spec.draft_model_config, int8=int8)
        kernels = f"{cpu.library.chosen()} kernels on {torch.get_num_threads()} threads"
        announce(self.vllm_config, "CPU", kernels)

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
        # The host sets one block aside.
        plan = builder.get_kv_cache_config_from_groups(config, groups, blocks + 1)
        return plan.kv_cache_tensors[0].size

    def reload_weights(self, *args: Any, **kwargs: Any) -> None:
        limits.refuse("reloading weights, which it has packed", "Restart the engine instead")

    def _validate_triton(self) -> None:
        """`host_kernels` stands in for Triton."""
