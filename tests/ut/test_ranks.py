"""What must hold of one rank, whatever others there are."""

from types import SimpleNamespace
from unittest import mock

import numpy as np
import psutil
import pytest
import torch
from vllm.distributed.device_communicators.shm_broadcast import SpinCondition
from vllm.platforms import current_platform
from vllm.plugins import load_general_plugins
from vllm.utils import torch_utils

from vllm_volley.backends.cpu import sharing
from vllm_volley.spec_decode.worker import acceptance


@pytest.mark.parametrize(
    ("layout", "threads"),
    [({}, 12), ({"tensor_parallel_size": 2, "data_parallel_size": 2}, 3)],
)
def test_the_workers_on_a_machine_divide_its_cores(layout, threads, configure, monkeypatch):
    monkeypatch.setattr(torch_utils, "available_cpu_count", lambda: 24)
    monkeypatch.setattr(psutil, "cpu_count", lambda logical: 12)
    config = configure(layout)
    config.parallel_config.reconfigure_for_independent_dp_rank()
    config.__post_init__()

    monkeypatch.setenv("OMP_NUM_THREADS", "5")
    assert sharing.thread_count(sharing.workers(config)) == 5
    monkeypatch.setenv(torch_utils.OMP_NUM_THREADS_SET_BY_VLLM, "1")
    assert sharing.thread_count(sharing.workers(config)) == threads
    assert sharing.thread_count(50) == 1


@pytest.mark.parametrize(("seconds_since_message", "sleep_ms"), [(1e-4, 1), (0.1, 100), (9, 5000)])
def test_a_reader_sleeps_and_looks_again_soon_after_a_message(seconds_since_message, sleep_ms):
    load_general_plugins()
    with mock.patch("zmq.Poller"):
        reader = SpinCondition(True, mock.Mock(), "inproc://queue")
    reader.last_read = 100 - seconds_since_message
    reader.poller.poll.return_value = []
    with mock.patch("time.monotonic", return_value=100):
        reader.wait(5000)
    reader.poller.poll.assert_called_once_with(timeout=sleep_ms)


@pytest.mark.parametrize("rule", ["exact", "typical"])
def test_acceptance_needs_no_process_group(rule, configure):
    spec = configure(drafter={}, speculator_options={"acceptance": rule}).speculative_config
    current_platform.register_triton_kernel_overrides()
    temperature = SimpleNamespace(np=np.ones(1), gpu=torch.ones(1))
    sampler = SimpleNamespace(
        apply_sampling_params=lambda logits, *_: logits,
        sampling_states=SimpleNamespace(
            temperature=temperature, seeds=SimpleNamespace(gpu=torch.tensor([7]))
        ),
        use_fp64_gumbel=False,
    )
    verifier = acceptance.choose(SimpleNamespace(sampler=sampler), spec, torch.device("cpu"))
    logits, rows = torch.eye(9)[[4, 5, 6]] * 99, torch.arange(3)
    inputs, starts = torch.tensor([0, 4, 8]).int(), torch.tensor([0, 3]).int()
    request = torch.tensor([0]), np.array([0]), rows * 0, rows, np.array([3])

    _, sampled, count = verifier._verify(logits, None, inputs, rows, starts, *request)
    assert not torch.distributed.is_initialized()
    assert sampled[0, : count[0]].tolist() == [4, 5]
