"""Plans graphs and dummy runs as a worker would, for `test_cuda_platform`."""

import contextlib
import inspect
import itertools
import json
import sys
from pathlib import Path
from types import SimpleNamespace
from unittest import mock

from tests.kernels.stub_gpu import GPUS, become, configure  # isort: skip

import torch
from vllm.config import CUDAGraphMode
from vllm.usage.usage_lib import UsageContext
from vllm.v1.worker.gpu import cudagraph_utils
from vllm.v1.worker.gpu.input_batch import InputBatch, InputBuffers
from vllm.v1.worker.gpu.model_runner import GPUModelRunner

from tests.e2e.drafting import KINDS
from tests.models import make_tiny
from vllm_volley.spec_decode import traits
from vllm_volley.spec_decode.config import graph_sizes
from vllm_volley.spec_decode.config import spec as draft_spec
from vllm_volley.spec_decode.values import DraftPlan
from vllm_volley.spec_decode.worker.passes.graphs import DraftGraphs
from vllm_volley.spec_decode.worker.proposer import MODEL_DRAFTERS, ModelProposer

CPU = torch.device("cpu")
SERVER, OFFLINE = UsageContext.OPENAI_API_SERVER, UsageContext.LLM_CLASS
# PARD adds the most rows, so it takes every K. None is the default.
LENGTHS = {"pard": (None, *range(1, 17)), "p-eagle": (None, 16), "sequential": (None, 3, 16)}


def target_graphs(config):
    mode, lens = config.compilation_config.cudagraph_mode, graph_sizes.query_lens(config)
    manager = cudagraph_utils.CudaGraphManager(config, CPU, mode, lens)
    manager._graphs_captured = True
    return manager, manager._capture_descs[CUDAGraphMode.FULL]


def rows_of_the_last_dummy_run(config, manager):
    """vLLM sizes the run and pads it to a graph, and the drafter then adds its rows."""
    limits, k = config.scheduler_config, config.num_speculative_tokens
    runner = mock.MagicMock(
        max_num_reqs=limits.max_num_seqs,
        max_num_tokens=limits.max_num_batched_tokens,
        max_model_len=config.model_config.max_model_len,
        speculative_config=config.speculative_config,
        speculator=SimpleNamespace(num_query_per_req=ModelProposer.num_query_per_req),
        execute_model=mock.Mock(side_effect=InterruptedError),
    )
    runner.maybe_dummy_run_with_lora.return_value = contextlib.nullcontext()
    with contextlib.suppress(InterruptedError):
        inspect.unwrap(GPUModelRunner._dummy_run)(runner, limits.max_num_seqs)
    rows = list(runner.execute_model.call_args.args[0].num_scheduled_tokens.values())
    shape = manager.dispatch(len(rows), sum(rows), rows[0] if len(set(rows)) == 1 else None, 0)
    buffers = InputBuffers(runner.max_num_reqs, runner.max_num_tokens, CPU)
    batch = InputBatch.make_dummy(shape.num_reqs or len(rows), shape.num_tokens, buffers)

    found = draft_spec.of(config.speculative_config)
    kind = MODEL_DRAFTERS[found.drafter]
    drafter, ones = kind.__new__(kind), torch.ones(batch.num_reqs, dtype=torch.int32)
    drafter.loaded, drafter.needs, drafter.traits = runner, found.needs, traits.of_platform()
    context = SimpleNamespace(batch=batch, num_kept=ones, next_tokens=ones)
    return int(drafter.first_rows(context, DraftPlan(), k).num_rows.sum())


def attention_rows(config):
    """The most rows for which both FlashAttention and FlashInfer keep buffers for graphs."""
    proposer = ModelProposer.__new__(ModelProposer)
    proposer.vllm_config, proposer.speculative_config = config, config.speculative_config
    seen = proposer.attn_vllm_config
    flashinfer = (1 + seen.num_speculative_tokens) * seen.scheduler_config.max_num_seqs
    return min(flashinfer, seen.compilation_config.max_cudagraph_capture_size)


def describe(config, plain):
    manager, of_target = target_graphs(config)
    sizes = graph_sizes.of_drafter(config, joins_passes=True)
    of_drafter = DraftGraphs(config, CPU, sizes, piecewise=True)._capture_descs[CUDAGraphMode.FULL]
    return {
        "k": config.num_speculative_tokens,
        "text on device": config.speculative_config.speculator_config.prefer_dense_token_history,
        "plain graphs": len(plain),
        "target graphs": len(of_target),
        "draft graphs": len(of_drafter),
        "plain most requests": max(it.num_reqs for it in plain),
        "most requests": max(it.num_reqs for it in of_target),
        "graph rows": max(it.num_tokens for it in of_drafter),
        "attention rows": attention_rows(config),
        "dummy rows": rows_of_the_last_dummy_run(config, manager),
        "compiled rows": config.compilation_config.get_compile_ranges()[-1].end,
    }


def main(folder):
    target = make_tiny(folder / "target")
    drafters = {kind: KINDS[kind](folder / kind, target).path for kind in LENGTHS}
    engines = [(gpu, {"usage": usage}) for gpu in GPUS for usage in (SERVER, OFFLINE)]
    # A B200's two are the same. This takes the place of one: a request limit that people raise.
    engines[-1] = "A100", {"max_num_batched_tokens": 2048, "max_num_seqs": 1024}
    for (gpu, limits), kind in itertools.product(engines, LENGTHS):
        become(gpu)
        _, plain = target_graphs(configure(target, **limits))
        for k in LENGTHS[kind]:
            spec = {"method": "volley", "model": drafters[kind]}
            spec |= {"num_speculative_tokens": k} if k else {}
            plan = describe(configure(target, speculative_config=spec, **limits), plain)
            print(json.dumps(plan | {"gpu": gpu, "kind": kind, "is default": k is None}))


with mock.patch.multiple(cudagraph_utils, get_pp_group=mock.Mock(), current_platform=mock.Mock()):
    main(Path(sys.argv[1]))
