"""A worker extension that counts what each step asks of the simulated NPU."""

from unittest import mock

import torch_npu
from vllm.v1.worker.gpu.model_runner import GPUModelRunner

from tests.e2e.spy import DraftSpy


class NpuSpy(DraftSpy):
    def count_steps(self):
        runner, self.steps = self.model_runner, []

        def totals():
            return torch_npu.device.waits.value, torch_npu.graphs.num_updates

        def execute_model(*args, **kwargs):
            self.before = totals()
            return type(runner).execute_model(runner, *args, **kwargs)

        def sample_tokens(*args):
            is_decoding = not runner.execute_model_state.input_batch.has_prefill
            output = type(runner).sample_tokens(runner, *args)
            counts = [now - before for now, before in zip(totals(), self.before, strict=True)]
            self.steps.append((is_decoding, *counts))
            return output

        runner.execute_model, runner.sample_tokens = execute_model, sample_tokens

    def counted_steps(self):
        """For each: whether it only decodes, its waits for the device, and its graph updates."""
        del self.model_runner.execute_model, self.model_runner.sample_tokens
        return self.steps

    def spoil_graphs(self, fault):
        """Until it is called again."""
        mock.patch.stopall()
        if fault == "missed update":
            update = torch_npu.npu.NPUGraph.update
            stale = lambda graph, _: update(graph, [{}])  # noqa: E731
            mock.patch.object(torch_npu.npu.NPUGraph, "update", stale).start()
        elif fault == "stale pointer":
            builder = self.model_runner.attn_groups[0][0].get_metadata_builder()
            mock.patch.object(builder, "slots", builder.slots.clone()).start()
        elif fault == "the scheduler's lengths":
            vllms = GPUModelRunner.update_requests
            mock.patch.object(type(self.model_runner), "update_requests", vllms).start()

    def graphs_captured_and_planned(self):
        from vllm_volley.backends.ascend import graph_budget

        return len(torch_npu.graphs.streams), graph_budget.planned(self.vllm_config)

    def step_memory(self):
        """The most bytes that a step has taken since the last call, and that profiling found."""
        taken = torch_npu.npu.max_memory_allocated() - torch_npu.npu.memory_allocated()
        torch_npu.npu.reset_peak_memory_stats()
        return taken, self.step_bytes

    def kernel_problems(self):
        from vllm_volley.ops import ascend

        return sorted(ascend.install(self.device))
