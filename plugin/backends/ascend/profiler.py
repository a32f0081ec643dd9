"""`--profiler-config` on torch_npu's profiler, which traces the device beside the host."""

from typing import Any

from torch_npu import profiler
from vllm.config import ProfilerConfig
from vllm.profiler.wrapper import WorkerProfiler


class NpuProfiler(WorkerProfiler):
    trace: Any

    def __init__(self, config: ProfilerConfig) -> None:
        super().__init__(config)
        self.config, self.name = config, ""

    def set_output_name(self, worker_name: str) -> None:
        self.name = worker_name

    def _start(self) -> None:
        config = self.config
        self.trace = profiler.profile(
            activities=[profiler.ProfilerActivity.CPU, profiler.ProfilerActivity.NPU],
            on_trace_ready=profiler.tensorboard_trace_handler(config.torch_profiler_dir, self.name),
            record_shapes=config.torch_profiler_record_shapes,
            profile_memory=config.torch_profiler_with_memory,
            # As in vllm-ascend, this setting records modules, and not Python's stacks.
            with_modules=config.torch_profiler_with_stack,
            with_flops=config.torch_profiler_with_flops,
        )
        self.trace.start()

    def _stop(self) -> None:
        self.trace.stop()
