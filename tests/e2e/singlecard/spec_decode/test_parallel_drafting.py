"""Drafters that have learned something: some trained here, and the one that is shipped."""

import shutil

import pytest
from transformers import AutoTokenizer

from tests.e2e import counting, oracle, scripted
from tests.e2e.counting import K, prompts_and_answers, speaker
from tests.e2e.drafting import watch
from tests.e2e.engines import (
    acceptance,
    accepted_by_position,
    cpu_only,
    defaults,
    generate_together,
    greedy,
    tiny_engine,
    tokens_of,
    volley,
)
from tests.models import SMOLLM, fetch

REAL_PROMPTS = [
    task.format(subject)
    for task in (
        "Describe {}.",
        "List three facts about {}.",
        "Why does {} matter?",
        "# Notes on {}",
    )
    for subject in ("the ocean", "binary search", "compound interest", "the Silk Road")
]


@pytest.fixture(scope="module")
def trained_target(tmp_path_factory):
    model, folder = speaker(), tmp_path_factory.mktemp("target")
    model.save_pretrained(folder)
    return model, str(folder)


@pytest.fixture(scope="module")
def pard(tmp_path_factory):
    return counting.pard(tmp_path_factory.mktemp("pard"))


@pytest.fixture(scope="module")
def p_eagle(trained_target, tmp_path_factory):
    return counting.p_eagle(tmp_path_factory.mktemp("p_eagle"), trained_target[0])


@pytest.fixture(scope="module")
def mlp(trained_target, tmp_path_factory):
    return counting.mlp(tmp_path_factory.mktemp("mlp"), trained_target[0])


@pytest.fixture(scope="module")
def pard2(pard, tmp_path_factory):
    copy = shutil.copytree(pard, tmp_path_factory.mktemp("pard2"), dirs_exist_ok=True)
    return counting.with_projection(copy)


@pytest.fixture(scope="module")
def sequential(trained_target):
    return trained_target[1]


@pytest.fixture(scope="module")
def n_gram():
    return None


@cpu_only
@pytest.mark.parametrize("drafter", ["sequential", "pard", "pard2", "p_eagle", "mlp", "n_gram"])
def test_each_kind_is_mostly_accepted_under_the_defaults_while_k_changes(
    drafter, trained_target, request, monkeypatch, tmp_path
):
    """Nothing steers the drafts, so a drafter that is fed wrongly shows in its acceptance."""
    scripted.use(monkeypatch, tmp_path)(*scripted.VARIED)
    prompts, answers = prompts_and_answers()
    spec = defaults(request.getfixturevalue(drafter), K)
    with tiny_engine(trained_target[1], speculative_config=spec) as llm:
        assert tokens_of(generate_together(llm, prompts, greedy(28))) == answers
        # An n-gram has nothing to match until the count has been round once.
        assert acceptance(llm) > (0.5 if drafter == "n_gram" else 0.9)


@pytest.mark.parametrize("drafter", ["pard", "p_eagle", "shipped_drafter"])
def test_parallel_drafting_acceptance(drafter, request):
    is_real = drafter == "shipped_drafter"
    if is_real:  # Its base model stands in for the target, which is too slow for a test.
        target, num_drafts, tokenizer = fetch(SMOLLM), 4, AutoTokenizer.from_pretrained(SMOLLM)
        prompts = [tokenizer.encode(f"{it}\n\n") for it in REAL_PROMPTS]
    else:
        target, num_drafts = request.getfixturevalue("trained_target")[1], K
        prompts, answers = prompts_and_answers()
    path = request.getfixturevalue(drafter)
    spec = volley(path, num_drafts, **{"draft_weights": "original"} if is_real else {})
    with tiny_engine(target, speculative_config=spec) as llm:
        results, steps = watch(llm, prompts, greedy(20 if is_real else 28))
        shares = accepted_by_position(llm)
    assert len(shares) == num_drafts
    assert {(passes, updates) for passes, updates, _ in steps} == {(1, 1)}
    if is_real:
        expected = oracle.pard_acceptance(path, prompts, tokens_of(results), num_drafts)
        # Near ties, and each answer's last step: the loop cannot judge drafts past its end.
        assert shares == pytest.approx(expected, abs=0.05)
        assert shares[1] > 0.25
    else:
        assert tokens_of(results) == answers
        assert min(shares) > 0.9, shares
