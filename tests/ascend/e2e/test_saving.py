"""On the Ascend backend, a loaded model saves to a checkpoint that loads back, or is refused."""

import pytest

from tests.ascend.e2e.test_engines import npu_engine
from tests.e2e import saving
from tests.e2e.engines import generate, greedy, tiny_prompts, tokens_of
from tests.models import DEEPSEEK, make_tiny


def state(llm):
    answers = tokens_of(generate(llm, tiny_prompts([9]), greedy(3)))
    return answers, llm.collective_rpc("compute_weight_checksums")


def test_dense_layers_experts_and_latent_attention_load_back(tmp_path):
    model = make_tiny(tmp_path / "model", **DEEPSEEK | {"num_hidden_layers": 2})
    with npu_engine(model, enforce_eager=True) as llm:
        with pytest.raises(Exception, match="Use save_sharded_state"):
            llm.collective_rpc("save_tensorized_model", args=({},))
        expected, saved = state(llm), saving.save(llm, model, tmp_path / "saved")
    with npu_engine(**saved, enforce_eager=True) as llm:
        assert state(llm) == expected
