"""The worker: its device, its kernels and its warm-up. Memory profiling is vLLM's."""

from typing import Any

import torch
from torch_npu import npu
from vllm.distributed import get_world_group
from vllm.platforms import current_platform
from vllm.platforms.interface import set_assigned_physical_gpu_ids
from vllm.utils.mem_utils import MemorySnapshot
from vllm.v1.core.sched.output import SchedulerOutput
from vllm.v1.worker.gpu.warmup import warmup_kernels
from vllm.v1.worker.utils import request_memory

from ...ops import ascend
from ...runtime import logger
from ...spec_decode.worker.startup import announce
from ..base.saving import SavingWorker
from ..base.worker import BaseWorker
from . import cores, environment, layers
from .limits import limits
from .profiler import NpuProfiler
from .runner import AscendRunner, ExactLengthsRunner

LESS_MEMORY = "Lower --gpu-memory-utilization, or --max-num-batched-tokens"


class AscendWorker(BaseWorker, SavingWorker):
    limits = limits
    step_bytes = 0

    def open_device(self) -> None:
        environment.set_defaults()  # Under Ray, a worker inherits nothing from the engine.
        self.device = choose_device(self.parallel_config.assigned_physical_gpu_ids, self.local_rank)
        self.local_rank: int = self.device.index  # vLLM's groups take their device from this.
        npu.set_device(self.device)
        limits.enforce(limits.of_chip(npu.get_device_name(self.device.index)))
        layers.install()
        for name, problem in (problems := ascend.install(self.device)).items():
            logger.warning(
                "Volley Ascend backend: %s runs in Triton, because %s. For the Ascend C kernel, "
                "source CANN's set_env.sh and reinstall vllm-volley from source.",
                name,
                problem,
            )
        announce(self.vllm_config, "Ascend", "Triton kernels" if problems else "Ascend C kernels")

    def _init_workspace_and_model_runner(self) -> None:
        npu.empty_cache()
        self.init_snapshot = MemorySnapshot(device=self.device)
        self.requested_memory = request_memory(self.init_snapshot, self.cache_config)
        super()._init_workspace_and_model_runner()

    def _make_model_runner(self) -> Any:
        runs_ahead = self.speculative_config and self.scheduler_config.async_scheduling
        # In a pipeline, the scheduler holds a request back until it knows its length.
        counts = runs_ahead and self.parallel_config.pipeline_parallel_size == 1
        return (ExactLengthsRunner if counts else AscendRunner)(self.vllm_config, self.device)

    def determine_available_memory(self) -> int:
        torch.accelerator.reset_peak_memory_stats()
        available = super().determine_available_memory()
        # What the largest step takes while it runs.
        self.step_bytes = npu.max_memory_allocated() - npu.memory_allocated()
        return available

    def _validate_profiler_config(self) -> None:
        """`limits` has done so. vLLM knows no profiler for an NPU."""

    def profile(self, *args: Any, **kwargs: Any) -> None:
        if self.profiler is None and self.profiler_config.profiler:
            self.profiler: Any = NpuProfiler(self.profiler_config)
        super().profile(*args, **kwargs)

    def compute_weight_checksums(self) -> dict[str, str]:
        self.refuse_if_quantized("checksums of")
        return super().compute_weight_checksums()

    def reload_weights(self, *args: Any, **kwargs: Any) -> None:
        self.refuse_if_quantized("reloading")
        super().reload_weights(*args, **kwargs)

    def start_weight_update(self, *args: Any, **kwargs: Any) -> None:
        self.refuse_if_quantized("updating")
        super().start_weight_update(*args, **kwargs)

    def warm_up(self) -> None:
        self._compile_kernels()
        if self.model_runner.needs_cudagraph_capture():
            self.model_runner.capture_model()
        if self.vllm_config.additional_config.get(cores.SWITCH, True):
            cores.bind(current_platform.visible_device_id_to_physical_device_id(self.device.index))

    def _compile_kernels(self) -> None:
        """Runs made-up requests: fewer if memory is short, and the same number on every rank."""
        runner, world = self.model_runner, get_world_group()
        npu.empty_cache()
        share = torch.tensor(torch.accelerator.get_memory_info()[0] / max(self.step_bytes, 1))
        torch.distributed.all_reduce(share, torch.distributed.ReduceOp.MIN, world.cpu_group)
        # One request has a prompt a little longer than a verification, and as much for its drafter.
        most, fewest = runner.max_num_tokens, 2 * (runner.decode_query_len + 1)
        runner.max_num_tokens = min(max(int(most * share), fewest), most)
        try:
            warmup_kernels(runner, self.execute_model, self.sample_tokens)
        except torch.OutOfMemoryError as error:
            if world.world_size > 1:  # The others would wait for this one in their next collective.
                raise ValueError(f"Warm-up ran out of memory. {LESS_MEMORY}.") from error
            logger.warning("Warm-up ran out of memory, and a large step may too. %s.", LESS_MEMORY)
            ended = SchedulerOutput.make_empty()
            ended.finished_req_ids = set(runner.req_states.req_id_to_index)
            self.execute_model(ended)
        finally:
            runner.max_num_tokens = most


def choose_device(assigned: list[int] | None, local_rank: int) -> torch.device:
    """torch_npu numbers the devices in ASCEND_RT_VISIBLE_DEVICES from 0.

    assigned: this engine's share of the machine's devices, under data parallelism or --device-ids.
    """
    if assigned is not None:
        set_assigned_physical_gpu_ids(assigned)
    count = len(assigned) if assigned else npu.device_count()
    if local_rank < count:
        index = current_platform.logical_device_id_to_visible_device_id(local_rank)
        if index < npu.device_count():
            return torch.device("npu", index)
    raise ValueError(
        f"This layout needs more NPUs than the {npu.device_count()} that are visible. Lower the "
        "parallel sizes, or list more in ASCEND_RT_VISIBLE_DEVICES."
    )
