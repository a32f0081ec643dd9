"""A stand-in for CUDA graphs, so that the CPU backend can run the code that captures and replays.

A replay calls what was captured again. As on a GPU, that has only the tensors it had at capture.
"""

import contextlib
from types import SimpleNamespace
from unittest import mock

import torch
from vllm.config import CUDAGraphMode
from vllm.v1.attention.backend import AttentionCGSupport
from vllm.v1.worker.gpu.cudagraph_utils import CudaGraphManager

from vllm_volley import ops
from vllm_volley.backends import engine
from vllm_volley.ops.cuda.native import Library


class Replays(CudaGraphManager):
    def capture(self, create_forward_fn, description):
        for shape in self._capture_descs[CUDAGraphMode.FULL]:
            forward = create_forward_fn(shape)
            forward(CUDAGraphMode.FULL)
            self.graphs[shape] = SimpleNamespace(replay=lambda forward=forward: forward(None))
        self._graphs_captured = True


@torch.inference_mode()
def imitate_a_gpu(proposer, emulated_kernels):
    """With the CUDA kernels' own source, graphs of 2 and 6 requests, and no reading of results."""
    kernels = Library(emulated_kernels)
    ops.lay_out_draft, ops.verify = kernels.lay_out_draft, kernels.verify
    proposer.drafter.traits = proposer.traits._replace(is_synchronous=False)
    proposer.attn_cg_support = SimpleNamespace(min_cg_support=AttentionCGSupport.UNIFORM_BATCH)
    config = proposer.vllm_config.compilation_config
    config.decode_cudagraph_capture_request_sizes, config.max_cudagraph_capture_size = [2, 6], 64
    with contextlib.ExitStack() as patches:
        patches.enter_context(mock.patch.object(config, "cudagraph_mode", CUDAGraphMode.FULL))
        patches.enter_context(
            mock.patch("vllm_volley.spec_decode.drafters.passes.CudaGraphManager", Replays)
        )
        patches.enter_context(mock.patch("vllm.v1.worker.gpu.cudagraph_utils.current_platform"))
        proposer.init_cudagraph_manager(CUDAGraphMode.FULL_AND_PIECEWISE)
    proposer.capture()


def allow_async_scheduling(monkeypatch):
    """A GPU engine schedules each step before it knows how many drafts the last one kept."""
    install = engine.install_scheduler

    def install_async(config):
        config.scheduler_config.async_scheduling = True
        install(config)

    monkeypatch.setattr(engine, "install_scheduler", install_async)
