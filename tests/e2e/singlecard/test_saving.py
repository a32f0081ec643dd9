"""A loaded model saves to a checkpoint that loads back, or the engine refuses and carries on."""

import re
from unittest import mock

import pytest
from safetensors.torch import load_file, save_file

from tests.e2e import oracle, saving
from tests.e2e.engines import (
    cpu_only,
    details,
    generate,
    greedy,
    tiny_engine,
    tiny_prompts,
    tokens_of,
)
from tests.models import DEEPSEEK, make_tiny
from vllm_volley.backends.base.saving import SavingWorker
from vllm_volley.backends.cpu import memory
from vllm_volley.backends.cpu.limits import limits

pytestmark = cpu_only

PROMPTS = tiny_prompts([3, 40])
# Dense layers, experts and latent attention, with every kind of parameter that is packed.
MIXED = DEEPSEEK | {"topk_method": "greedy", "n_group": 1, "topk_group": 1}
ROUTED_DOWN = r"\.experts\..*down_proj"


def answers(llm):
    return details(generate(llm, PROMPTS, greedy(6, logprobs=2)))


@pytest.fixture(scope="module")
def running(tmp_path_factory):
    model = make_tiny(tmp_path_factory.mktemp("mixed"), **MIXED)
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("VLLM_ALLOW_INSECURE_SERIALIZATION", "1")  # `apply_model` sends a function.
        with tiny_engine(model, tensor_parallel_size=2, enable_prefix_caching=False) as llm:
            yield llm, model


def test_a_speculating_engine_saves_a_tied_model_that_loads_back(tmp_path):
    model = make_tiny(tmp_path / "model", tie_word_embeddings=True)
    spec = {"method": "volley", "model": model}
    with tiny_engine(model, dtype="bfloat16", speculative_config=spec) as llm:
        expected, saved = answers(llm), saving.save(llm, model, tmp_path / "saved")
    with tiny_engine(**saved, dtype="bfloat16") as llm:
        assert answers(llm) == expected


def test_experts_and_latent_attention_on_two_ranks_load_back(running, tmp_path):
    llm, model = running
    expected, saved = answers(llm), saving.save(llm, model, tmp_path / "saved")
    assert answers(llm) == expected
    with tiny_engine(**saved, tensor_parallel_size=2) as loaded:
        assert answers(loaded) == expected


def test_apply_model_sees_every_weight_and_what_it_writes_takes_effect(running, tmp_path):
    llm, model = running
    assert all(all(sums.values()) for sums in llm.apply_model(saving.parameter_sums))
    make_tiny(tmp_path, **MIXED)
    stored = load_file(tmp_path / "model.safetensors")
    for name, weight in stored.items():
        if name.endswith(("o_proj.weight", "kv_b_proj.weight")) or re.search(ROUTED_DOWN, name):
            stored[name] = -weight
    save_file(stored, tmp_path / "model.safetensors")

    before = llm.collective_rpc("compute_weight_checksums")[0]
    for negated in (str(tmp_path), model):
        llm.apply_model(saving.negate_outputs)
        expected = [oracle.greedy_tokens(negated, prompt, 6) for prompt in PROMPTS]
        assert tokens_of(generate(llm, PROMPTS, greedy(6))) == expected
        assert (llm.collective_rpc("compute_weight_checksums")[0] == before) == (negated == model)


@pytest.mark.parametrize(
    ("method", "arguments", "message"),
    [
        ("save_tensorized_model", ({},), "Use save_sharded_state"),
        ("save_sharded_state", ("no/such/folder",), "No such file"),
        ("reload_weights", (), "Restart the engine"),
        ("reset_weights", (), "Restart the engine"),
        ("start_weight_update", (), "Restart the engine"),
    ],
)
def test_after_a_refusal_every_rank_answers_the_next_call(running, method, arguments, message):
    llm, _ = running
    expected = answers(llm)
    with pytest.raises(Exception, match=message):
        llm.collective_rpc(method, args=arguments)
    assert llm.collective_rpc(lambda worker: worker.rank) == [0, 1]
    assert answers(llm) == expected


def test_saving_is_refused_if_one_rank_lacks_the_memory_to_unpack(running, tmp_path):
    def starve(worker):
        if worker.rank == 0:
            mock.patch.object(memory, "measure", return_value=memory.Memory(4096, 1024)).start()

    llm, model = running
    llm.collective_rpc(starve)
    try:
        with pytest.raises(Exception, match="Free some memory"):
            saving.save(llm, model, tmp_path / "saved")
    finally:
        assert llm.collective_rpc(lambda _: mock.patch.stopall()) == [None, None]
    assert not list((tmp_path / "saved").iterdir())


def test_experts_over_data_parallel_ranks_are_not_saved_over_one_another():
    worker = mock.Mock(limits=limits)
    worker.model_config.quantization = None
    worker.parallel_config.data_parallel_size, worker.model_config.is_moe = 2, False
    SavingWorker.check_saving(worker)
    worker.model_config.is_moe = True
    with pytest.raises(ValueError, match="without --data-parallel-size"):
        SavingWorker.check_saving(worker)
