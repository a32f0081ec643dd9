"""Drafters trained here, on a language in which two tokens decide all that follow."""

import pytest
import torch.nn.functional as F

from tests import heads
from tests.e2e.counting import K, llama, prompts_and_answers, speaker, train
from tests.e2e.drafting import PARD, watch
from tests.e2e.engines import accepted_by_position, generate, greedy, tiny_engine, tokens_of, volley


@pytest.fixture(scope="module")
def trained_target(tmp_path_factory):
    model, folder = speaker(), tmp_path_factory.mktemp("target")
    model.save_pretrained(folder)
    return model, str(folder)


@pytest.fixture(scope="module")
def pard(tmp_path_factory):
    model, folder = llama(num_hidden_layers=8, **PARD), tmp_path_factory.mktemp("pard")

    def logits_and_labels(text, known):
        masked = F.pad(text[:, :known], (0, K - 1), value=heads.MASK)
        return model(masked).logits[:, -K:], text[:, known : known + K]

    train(model, logits_and_labels, 400).save_pretrained(folder)
    return str(folder)


@pytest.fixture(scope="module")
def p_eagle(trained_target, tmp_path_factory):
    head = heads.PEagle(num_layers=4)

    def logits_and_labels(text, known):
        return head(trained_target[0], text[:, :known], K)[:, -K:], text[:, known : known + K]

    train(head, logits_and_labels, 500)
    return heads.save(tmp_path_factory.mktemp("p_eagle"), *head.checkpoint())


@pytest.mark.parametrize("drafter", ["pard", "p_eagle"])
def test_parallel_drafting_acceptance(drafter, trained_target, request):
    prompts, answers = prompts_and_answers()
    spec = volley(request.getfixturevalue(drafter), K)
    with tiny_engine(trained_target[1], speculative_config=spec) as llm:
        results, steps = watch(llm, prompts, greedy(28))
        shares = accepted_by_position(llm)
    assert tokens_of(results) == answers
    assert len(shares) == K
    assert min(shares) > 0.9, shares
    assert {(passes, updates) for passes, updates, _ in steps} == {(1, 1)}


def test_the_hosts_eagle3_runs_the_same_head_in_sequence(trained_target, p_eagle):
    prompts, answers = prompts_and_answers()
    spec = {"method": "eagle3", "model": p_eagle, "num_speculative_tokens": 3}
    with tiny_engine(trained_target[1], speculative_config=spec) as llm:
        assert tokens_of(generate(llm, prompts, greedy(28))) == answers
        # It never learned to go on from its own states, so only its first draft is good.
        assert accepted_by_position(llm)[0] > 0.9
