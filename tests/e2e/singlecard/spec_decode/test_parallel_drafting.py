"""Drafters trained here, on a language in which two tokens decide all that follow."""

import pytest
import torch
import torch.nn.functional as F
from transformers import AutoConfig, AutoModelForCausalLM

from tests import heads
from tests.e2e.drafting import PARD, watch
from tests.e2e.engines import accepted_by_position, generate, greedy, tiny_engine, tokens_of, volley
from tests.models import TINY

K = 8
LENGTH = 48
# A text counts up or down round these tokens, so the newest token alone does not tell the next.
FIRST, PERIOD = 10, 13


def texts(count):
    starts, steps = torch.randint(PERIOD, (count, 1)), 2 * torch.randint(2, (count, 1)) - 1
    return FIRST + (starts + steps * torch.arange(LENGTH + K)) % PERIOD


def train(model, logits_and_labels, steps):
    optimizer = torch.optim.AdamW(model.parameters(), lr=3e-3)
    schedule = torch.optim.lr_scheduler.OneCycleLR(optimizer, 3e-3, total_steps=steps)
    for _ in range(steps):
        logits, labels = logits_and_labels(texts(16), int(torch.randint(3, LENGTH, ())))
        F.cross_entropy(logits.flatten(0, 1), labels.flatten()).backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1)
        optimizer.step()
        optimizer.zero_grad()
        schedule.step()
    return model.eval()


def llama(**config):
    torch.manual_seed(0)
    config = AutoConfig.for_model("llama", **TINY | {"initializer_range": 0.05} | config)
    return AutoModelForCausalLM.from_config(config)


@pytest.fixture(scope="module")
def trained_target(tmp_path_factory):
    model, folder = llama(), tmp_path_factory.mktemp("target")
    train(model, lambda text, _: (model(text[:, :-1]).logits[:, 1:], text[:, 2:]), 120)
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


def prompts_and_answers():
    torch.manual_seed(1)
    cut = [(text, 4 + i % 12) for i, text in enumerate(texts(24).tolist())]
    return [text[:known] for text, known in cut], [text[known : known + 28] for text, known in cut]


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
