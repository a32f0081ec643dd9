"""Imitations of CUDA graphs, so that the CPU backend can run the code that captures and replays.

A replay calls what was captured again. As on a GPU, that has only the tensors it had at capture.
"""

import collections
import contextlib
from types import SimpleNamespace
from unittest import mock

import torch
from torch.utils._python_dispatch import TorchDispatchMode, _disable_current_modes
from vllm.config import CUDAGraphMode
from vllm.forward_context import get_forward_context
from vllm.v1.attention.backend import AttentionCGSupport
from vllm.v1.worker.gpu.cudagraph_utils import CudaGraphManager

from tests.models import ON_CPU
from vllm_volley import ops
from vllm_volley.backends import engine
from vllm_volley.ops.cuda.native import Library
from vllm_volley.spec_decode.worker.passes.graphs import DraftGraphs

# Graphs of 2 and 6 requests, and piecewise ones for whatever a step of 64 tokens may hold.
SIZES = {
    "decode_cudagraph_capture_request_sizes": [2, 6],
    "prefill_cudagraph_capture_token_sizes": [8, 24, 64],
}


class Replays(DraftGraphs):
    def capture(self, create_forward_fn, description):
        self.pieces = {}
        for mode in (CUDAGraphMode.PIECEWISE, CUDAGraphMode.FULL):
            for shape in self._capture_descs.get(mode, ()):
                forward = create_forward_fn(shape)
                forward(mode)
                if mode == CUDAGraphMode.FULL:
                    self.graphs[shape] = SimpleNamespace(replay=lambda run=forward: run(None))
        self._graphs_captured = True

    def run_pw_graph(self, model, inputs):
        key = get_forward_context().batch_descriptor
        if not self._graphs_captured:
            self.pieces[key] = inputs
        return model(**self.pieces[key])


class Launches(TorchDispatchMode):
    """Lists the torch operators that would each launch work on a device."""

    def __init__(self):
        super().__init__()
        self.names = []

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        name = function.overloadpacket.__name__
        # torch returns at once from copying a tensor onto itself.
        is_idle = name == "copy_" and args[0].data_ptr() == args[1].data_ptr()
        if not (function.is_view or is_idle or "empty" in name or "lift_fresh" in name):
            self.names.append(name)
        return function(*args, **kwargs or {})


@contextlib.contextmanager
def counting_work(proposer):
    """Counts a draft step's replays, attention updates, and launches other than theirs."""
    counts, launches = collections.Counter(), Launches()

    def as_one(owner, method, name):
        original = getattr(owner, method)

        def counted(*args, **kwargs):
            counts[name] += 1
            with _disable_current_modes():
                return original(*args, **kwargs)

        return mock.patch.object(owner, method, counted)

    graphs = proposer.drafter.passes.graphs
    with (
        as_one(graphs, "run_fullgraph", "full"),
        as_one(graphs, "run_pw_graph", "piecewise"),
        as_one(proposer, "_build_attn_metadata", "updates"),
        launches,
    ):
        yield counts
    counts["launches"] = len(launches.names)


def as_on_a_gpu(config):
    """The CPU backend turns graphs off. This gives its config the sizes of SIZES."""
    compilation = config.compilation_config
    vars(compilation).update(SIZES, max_cudagraph_capture_size=64)
    return mock.patch.object(compilation, "cudagraph_mode", CUDAGraphMode.FULL_AND_PIECEWISE)


@torch.inference_mode()
def imitate_a_gpu(proposer, emulated_kernels, joins_passes):
    """With the CUDA kernels' own source, graphs, and no reading of results."""
    kernels = Library(emulated_kernels)
    ops.lay_out_draft.add_implementation("CPU", kernels.lay_out_draft)
    ops.verify = kernels.verify
    proposer.drafter.traits = proposer.parts.traits._replace(is_synchronous=False)
    proposer.attn_cg_support = SimpleNamespace(min_cg_support=AttentionCGSupport.UNIFORM_BATCH)
    # The CPU's attention reads its lengths from the buffers, so there is nothing to update.
    proposer.supports_decode_metadata_update = joins_passes
    proposer._update_draft_decode_metadata = lambda *_: None
    with (
        as_on_a_gpu(proposer.vllm_config),
        mock.patch.object(proposer, "graphs_class", Replays),
        mock.patch(f"{CudaGraphManager.__module__}.current_platform"),
    ):
        proposer.init_cudagraph_manager(CUDAGraphMode.FULL_AND_PIECEWISE)
    proposer.capture()


def schedule_as_on_a_gpu(monkeypatch):
    """It plans for graphs, and schedules a step before it knows how many drafts the last kept."""
    from vllm_volley.spec_decode.scheduling.scheduler import Scheduler

    install, make_planner = engine.install_scheduler, Scheduler._make_planner

    def install_async(config):
        config.scheduler_config.async_scheduling = True
        install(config)

    def plan_for_graphs(scheduler):
        with as_on_a_gpu(scheduler.vllm_config):
            return make_planner(scheduler)

    monkeypatch.setattr(engine, "install_scheduler", install_async)
    if ON_CPU:
        monkeypatch.setattr(Scheduler, "_make_planner", plan_for_graphs)
