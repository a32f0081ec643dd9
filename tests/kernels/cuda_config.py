"""Builds engine configs on the CUDA platform. `test_cuda_platform` runs it over a stub driver."""

import contextlib
import dataclasses
import os
import sys
from pathlib import Path
from unittest import mock

from tests.kernels.stub_gpu import become, configure  # isort: skip

import torch
import vllm.platforms

from tests.e2e.drafting import KINDS
from tests.e2e.singlecard.spec_decode.test_heads import HEADS
from tests.models import make_tiny


def describe(config):
    parts = "cache", "scheduler", "compilation", "attention", "kernel", "speculative"
    settings = [repr(getattr(config, f"{part}_config")) for part in parts]
    return [*settings, config.parallel_config.worker_cls]


def device_of(worker_class, config, rank):
    """The device that the worker opens, given the ranks that vLLM's executor gives it."""
    worker = worker_class.__new__(worker_class)
    worker.device_config, worker.parallel_config = config.device_config, config.parallel_config
    worker.rank, worker.local_rank = rank, rank % config.parallel_config.local_world_size
    opening = {
        "device_count": lambda: 8,
        "set_device_index": mock.Mock(side_effect=InterruptedError),
    }
    with mock.patch.multiple(torch.accelerator, **opening), contextlib.suppress(InterruptedError):
        worker.init_device()
    return str(opening["set_device_index"].call_args.args[0])


def check_features(target, folder):
    """Speculation beside those features of vLLM's that only CUDA has."""
    from vllm.usage.usage_lib import UsageContext

    from vllm_volley.spec_decode.config.spec import k_values

    pard = {"method": "volley", "model": str(folder / "pard")}
    assert k_values(configure(target, speculative_config=pard, pipeline_parallel_size=2)) == [5]
    for gpu in ("A100", "H100"):
        become(gpu)
        config = configure(
            target, UsageContext.OPENAI_API_SERVER, speculative_config=pard, enable_lora=True
        )
        assert k_values(config)[-1] == 7
    for spec, kept in (pard, ["draft.*"]), (pard | {"model": target}, ["draft.*"]), (None, []):
        with mock.patch.object(vllm.platforms.current_platform, "is_cumem_allocator_available"):
            config = configure(target, speculative_config=spec, enable_sleep_mode=True)
        assert config.model_config.sleep_preserve_parameter_names == kept
    plain, ours = (configure(target, speculative_config=it) for it in (None, pard))
    sizes = plain.compilation_config.cudagraph_capture_sizes
    piecewise = ours.compilation_config.prefill_cudagraph_capture_token_sizes
    assert set(sizes) <= set(piecewise), (sizes, piecewise)
    assert ours.speculative_config.speculator_config.parallel_drafting


def main(folder):
    target = make_tiny(folder / "target")
    if len(sys.argv) == 2:
        for spec in (None, {"method": "ngram", "num_speculative_tokens": 3}):
            print("config", *describe(configure(target, speculative_config=spec)))
        return

    platform = vllm.platforms.current_platform
    assert type(platform).__module__ == "vllm_volley.backends.cuda.platform"
    assert platform.is_cuda()
    from vllm_volley.spec_decode.config import spec as draft_spec
    from vllm_volley.spec_decode.config.spec import k_values

    for kind, make in KINDS.items():
        spec = {"method": "volley", "model": make(folder / kind, target).path}
        config = dataclasses.replace(configure(target, speculative_config=spec))
        assert config.parallel_config.worker_cls.endswith("CudaWorker"), kind
        scheduler = config.scheduler_config.get_scheduler_cls()
        assert (scheduler.__module__, scheduler.__name__) == (
            "vllm_volley.spec_decode.scheduling.scheduler",
            "build",
        ), kind
        assert config.scheduler_config.async_scheduling, kind
        assert config.compilation_config.cudagraph_mode.has_full_cudagraphs(), kind
        chosen = draft_spec.of(config.speculative_config).options
        assert (chosen.acceptance, chosen.adaptive) == ("exact", True)
        assert chosen.draft_weights == "original"

    for kind, method in {"eagle": "eagle", "eagle-3": "eagle3", "dflash": "dflash"}.items():
        own = {"method": method, "model": HEADS[kind][0](folder / kind, target).path}
        own["num_speculative_tokens"] = 3
        for more in ({}, {"method": "volley"}, {"speculator_options": {}}):
            config = configure(target, speculative_config=own | more)
            assert config.speculative_config.method == method
            assert config.parallel_config.worker_cls.endswith("CudaWorker") == bool(more), kind

    for given in ({}, {"adaptive": True}):
        spec = {"method": "volley", "model": target, "speculator_options": given}
        with mock.patch.dict(os.environ, VLLM_BATCH_INVARIANT="1"):
            assert k_values(configure(target, speculative_config=spec)) == [5]

    check_features(target, folder)

    from vllm_volley.backends.cuda.worker import CudaWorker

    wide = make_tiny(
        folder / "wide", num_attention_heads=16, num_key_value_heads=16, hidden_size=64
    )
    layout = {"tensor_parallel_size": 16, "nnodes": 2, "node_rank": 1}
    second = configure(wide, speculative_config={"method": "volley"}, **layout)
    devices = [device_of(CudaWorker, second, rank) for rank in range(8, 16)]
    assert devices == [f"cuda:{index}" for index in range(8)]
    print("all checked")


main(Path(sys.argv[1]))
