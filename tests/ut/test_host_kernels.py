"""Each implementation against the kernel it replaces, which runs in Triton's interpreter."""

import os
import subprocess
import sys

import pytest
import torch
from vllm.platforms import current_platform
from vllm.plugins import load_general_plugins
from vllm.triton_utils import dispatcher
from vllm.v1.sample.ops import topk_topp_sampler
from vllm.v1.worker.gpu.sample import logprob

from tests.ut import host_kernel_cases as cases
from vllm_volley.backends.base.host_kernels.implementation import (
    IMPLEMENTATIONS,
    Implementation,
    register,
)


@pytest.fixture(scope="module")
def originals(tmp_path_factory, pytestconfig):
    path = tmp_path_factory.mktemp("host_kernels") / "originals.pt"
    subprocess.run(
        [sys.executable, "-m", cases.__name__, path],
        cwd=pytestconfig.rootpath,
        env=os.environ | {"TRITON_INTERPRET": "1", "CUDA_VISIBLE_DEVICES": ""},
        check=True,
    )
    return torch.load(path)


@pytest.fixture(scope="module", autouse=True)
def _implementations_installed():
    load_general_plugins()
    current_platform.register_triton_kernel_overrides()


@pytest.mark.parametrize("seed", cases.SEEDS)
@pytest.mark.parametrize("name", cases.CASES)
def test_implementations_give_what_the_originals_give(name, seed, originals):
    torch.testing.assert_close(cases.run(name, seed), originals[name, seed], atol=1e-5, rtol=1e-5)


def test_the_cases_launch_every_implementation(monkeypatch):
    launched = set()

    def recording(kernel, function):
        def launch(*args, **constants):
            launched.add(kernel)
            return function(*args, **constants)

        return launch

    for kernel, implementation in IMPLEMENTATIONS.items():
        monkeypatch.setattr(implementation, "function", recording(kernel, implementation.function))
    for name in cases.CASES:
        cases.run(name, 0)
    assert launched == set(IMPLEMENTATIONS)


def test_top_p_keeps_only_as_many_tied_tokens_as_it_needs():
    logits = torch.tensor([[0.1, 0.1, 0.4, 0.1, 0.1, 0.1, 0.1]]).log()
    kept = topk_topp_sampler.apply_top_k_top_p(logits, None, torch.tensor([0.55])).isfinite()
    assert kept.nonzero()[:, 1].tolist() == [2, 5, 6]


@pytest.mark.parametrize("count", [1, 3, 20])
def test_tied_log_probabilities_come_lowest_id_first_however_many_are_asked_for(count):
    logits = (torch.arange(2000) % 7 == 3).float()[None]
    top = logprob.compute_topk_scores(logits, count, torch.tensor([0])).logprob_token_ids
    assert top[0, 1:].tolist() == list(range(3, 7 * count, 7))


NUM_NANS = "vllm.v1.worker.gpu.metrics.logits._num_nans_kernel"


def fitted_to(kernel, monkeypatch):
    """The implementation, where vLLM's kernel has the parameters of `kernel`."""
    monkeypatch.setitem(dispatcher._registry, NUM_NANS, (kernel, None))
    monkeypatch.setattr(dispatcher, "register_kernels", lambda _: None)
    implementation = Implementation(
        NUM_NANS, IMPLEMENTATIONS[NUM_NANS].function, in_torch=False, ignores="vocab_size"
    )
    register({NUM_NANS: implementation})
    return implementation


def test_an_implementation_follows_parameters_that_have_moved(monkeypatch):
    implementation = fitted_to(lambda num_nans_ptr, other_stride, logits_ptr: None, monkeypatch)
    implementation[(1,)](
        out := torch.zeros(1, dtype=torch.int32), 7, logits_ptr=torch.tensor([[torch.nan, 0]])
    )
    assert out.tolist() == [1]


@pytest.mark.parametrize(
    ("kernel", "name"),
    [
        (lambda logits_ptr, num_nans_ptr, COUNTS_INF: 0, "COUNTS_INF"),
        (lambda logits_ptr: 0, "num_nans"),
    ],
)
def test_a_worker_stops_at_a_parameter_that_only_one_side_has(kernel, name, monkeypatch):
    with pytest.raises(RuntimeError, match=f"_num_nans_kernel .* only one of them takes {name}"):
        fitted_to(kernel, monkeypatch)


def test_a_worker_stops_if_a_function_that_takes_its_arguments_by_position_differs(monkeypatch):
    monkeypatch.setitem(dispatcher._registry, NUM_NANS, (lambda a, b: None, None))
    with pytest.raises(RuntimeError, match=r"takes \['a', 'b'\] instead of \['b', 'a'\]"):
        register({NUM_NANS: lambda b, a: None})
