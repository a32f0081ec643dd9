"""The worker's memory profile, its warm-up and its profiler."""

import itertools
from unittest import mock

import pytest
import torch

from tests import families
from tests.ascend.e2e.conftest import simulated_npu_only
from tests.ascend.e2e.test_engines import npu_engine
from tests.e2e.engines import generate, greedy, tiny_prompts, tokens_of, volley
from tests.models import make_tiny
from vllm_volley.backends.ascend import worker

pytestmark = pytest.mark.timeout(300)


@pytest.mark.parametrize("step", ["a hybrid's prompt", "a verification"])
def test_no_step_takes_more_memory_than_was_profiled(step, tmp_path):
    if step == "a verification":
        path, arguments = (
            make_tiny(tmp_path, vocab_size=8192),
            {"speculative_config": volley(None, 7)},
        )
        prompts, params = tiny_prompts([3] * 6), greedy(3, repetition_penalty=1.1)
    else:
        path, _, arguments = families.make(tmp_path, "Qwen3.5", linear_num_value_heads=32)
        arguments["max_num_batched_tokens"] = 200
        prompts, params = tiny_prompts([200]), greedy(1)
    with npu_engine(path, enforce_eager=True, enable_prefix_caching=False, **arguments) as llm:
        llm.collective_rpc("step_memory")
        generate(llm, prompts, params)
        ((taken, profiled),) = llm.collective_rpc("step_memory")
    assert 0.3 * profiled < taken <= 1.05 * profiled


@simulated_npu_only
def test_warm_up_shrinks_to_the_free_memory_and_survives_running_out(tmp_path, check, monkeypatch):
    calls, sample = itertools.count(), worker.AscendWorker.sample_tokens

    def run_out_once(self, *args):
        if not next(calls):
            (tmp_path / "requests").write_text(
                str(len(self.model_runner.req_states.req_id_to_index))
            )
            raise torch.OutOfMemoryError
        return sample(self, *args)

    def short_of_memory(self, compile_kernels=worker.AscendWorker._compile_kernels):
        with mock.patch(
            "torch.accelerator.get_memory_info", return_value=(self.step_bytes // 2, 0)
        ):
            compile_kernels(self)

    monkeypatch.setattr(worker.AscendWorker, "sample_tokens", run_out_once)
    monkeypatch.setattr(worker.AscendWorker, "_compile_kernels", short_of_memory)
    path, prompts = make_tiny(tmp_path / "target"), tiny_prompts([3] * 6)
    with npu_engine(path, speculative_config=volley(None, 7), enforce_eager=True) as llm:
        check(path, prompts, tokens_of(generate(llm, prompts, greedy(6))))
    assert (tmp_path / "requests").read_text() == "3"  # Half of 64 tokens, and 9 for each.


def test_the_profiler_writes_a_trace(tmp_path):
    settings = {"profiler": "torch", "torch_profiler_dir": str(tmp_path / "traces")}
    with npu_engine(make_tiny(tmp_path), profiler_config=settings, enforce_eager=True) as llm:
        llm.start_profile("mine")
        generate(llm, [[1, 2]], greedy(2))
        llm.stop_profile()
    assert list((tmp_path / "traces").glob("mine*"))
