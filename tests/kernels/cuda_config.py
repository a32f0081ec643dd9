"""Builds engine configs on the CUDA platform. `test_cuda_platform` runs it over a stub driver."""

import dataclasses
import inspect
import sys
from pathlib import Path

import vllm.platforms
from vllm.platforms.interface import DeviceCapability

vllm.platforms.builtin_platform_plugins["cuda"] = lambda: "vllm.platforms.cuda.CudaPlatform"

from vllm.platforms import cuda  # noqa: E402

for name, answer in {
    "get_device_capability": DeviceCapability(9, 0),
    "get_device_name": "NVIDIA H100",
    "get_device_total_memory": 80 << 30,
    "device_count": 1,
    "num_compute_units": 132,
}.items():
    setattr(cuda.CudaPlatform, name, classmethod(lambda *_, answer=answer, **__: answer))

from vllm import EngineArgs  # noqa: E402

from tests.e2e.drafting import KINDS  # noqa: E402
from tests.models import make_tiny  # noqa: E402


def configure(target, **arguments):
    return EngineArgs(target, skip_tokenizer_init=True, **arguments).create_engine_config()


def describe(config):
    parts = "cache", "scheduler", "compilation", "attention", "kernel", "speculative"
    settings = [repr(getattr(config, f"{part}_config")) for part in parts]
    return [*settings, config.parallel_config.worker_cls]


def check_overrides(ours):
    """Each method takes the host's arguments, by the same names or through *args."""
    checked = 0
    for name in vars(ours):
        theirs = getattr(super(ours, ours), name, None)
        if name == "__init__" or not callable(theirs) or name.startswith("__"):
            continue
        mine, wanted = (inspect.signature(f).parameters for f in (getattr(ours, name), theirs))
        assert "args" in mine or list(mine) == list(wanted), (ours, name, list(wanted))
        checked += 1
    return checked


def main(folder):
    target = make_tiny(folder / "target")
    if len(sys.argv) == 2:
        for spec in (None, {"method": "ngram", "num_speculative_tokens": 3}):
            print("config", *describe(configure(target, speculative_config=spec)))
        return

    platform = vllm.platforms.current_platform
    assert type(platform).__module__ == "vllm_volley.backends.cuda.platform"
    assert platform.is_cuda()
    for kind, make in KINDS.items():
        spec = {"method": "volley", "model": make(folder / kind, target).path}
        config = dataclasses.replace(configure(target, speculative_config=spec))
        assert config.parallel_config.worker_cls.endswith("CudaWorker"), kind
        scheduler = config.scheduler_config.get_scheduler_cls()
        assert (scheduler.__module__, scheduler.__name__) == (
            "vllm_volley.spec_decode.scheduler",
            "AsyncScheduler",
        ), kind
        assert config.compilation_config.cudagraph_mode.has_full_cudagraphs(), kind

    from vllm_volley.backends.cuda.worker import CudaWorker, ModelRunner
    from vllm_volley.spec_decode import acceptance, config, options, passes, proposer, scheduler

    assert options.Options.parse(None)[:3] == ("exact", False, "original")
    for ours in (
        type(platform),
        CudaWorker,
        ModelRunner,
        acceptance.ExactAcceptance,
        passes.PassRunner,
        proposer.Proposer,
        scheduler.Scheduler,
        config.VolleyConfig,
        config.NgramConfig,
        config._CheckpointConfig,
    ):
        assert check_overrides(ours), f"{ours} overrides nothing"
    print("all checked")


main(Path(sys.argv[1]))
