"""Each rule's output, against probabilities worked out in transformers."""

import itertools

import numpy as np
import pytest
import torch
from vllm import SamplingParams
from vllm.sampling_params import StructuredOutputsParams

from tests import heads
from tests.e2e import oracle
from tests.e2e.drafting import KINDS, PARD, language_model, watch
from tests.e2e.engines import counter, engine, generate, greedy, tiny_prompts, tokens_of, volley
from tests.models import CHARACTERS, add_tokenizer, make_tiny

VOCAB, PROMPT, K, NUM_SAMPLES = 5, [1, 3], 3, 1500
LENGTH = K + 2  # The prompt's own token, K drafts and the token after them.
WIDE = {"max_num_seqs": 128, "max_num_batched_tokens": 1024}
SETTINGS = [
    {"temperature": 0.7},
    {"temperature": 1.4, "top_k": 3},
    {"temperature": 1.0, "top_p": 0.8},
]


@torch.no_grad()
def next_probabilities(model, texts, temperature, top_k=None, top_p=1.0, allowed=None):
    logits = oracle.load(model)(torch.tensor(texts)).logits[:, -1, allowed or slice(None)].double()
    ranked, order = (logits / temperature).softmax(1).sort(descending=True)
    ranked[:, top_k or len(order.T) :] = 0
    ranked /= ranked.sum(1, keepdim=True)
    ranked[ranked.cumsum(1) - ranked >= top_p] = 0
    return torch.zeros_like(ranked).scatter(1, order, ranked / ranked.sum(1, keepdim=True))


def worst_misfit(model, answers, tokens=range(VOCAB), **setting):
    """Chi-squared of each position's token given the one before, in standard deviations."""
    tokens, joint, misfits = list(tokens), np.ones(()), []
    answers = np.searchsorted(tokens, answers)
    for position in range(LENGTH):
        texts = [PROMPT + list(text) for text in itertools.product(tokens, repeat=position)]
        following = next_probabilities(model, texts, allowed=tokens, **setting).numpy()
        joint = joint[..., None] * following.reshape(*joint.shape, -1)
        expected = len(answers) * joint.sum(axis=tuple(range(max(0, position - 1))))
        seen = np.zeros_like(expected)
        np.add.at(seen, tuple(answers[:, max(0, position - 1) : position + 1].T), 1)
        assert not seen[expected == 0].any(), "a token that the options forbid was sampled"
        cells = expected > 5
        chi_squared = ((seen - expected)[cells] ** 2 / expected[cells]).sum()
        misfits.append((chi_squared - cells.sum()) / (2 * cells.sum()) ** 0.5)
    return max(misfits)


def sample(llm, count=NUM_SAMPLES, **setting):
    params = [SamplingParams(seed=seed, max_tokens=LENGTH, **setting) for seed in range(count)]
    return tokens_of(generate(llm, [PROMPT] * count, params))


@pytest.fixture(scope="module")
def small(tmp_path_factory):
    folder = tmp_path_factory.mktemp("small")
    return add_tokenizer(make_tiny(folder, vocab_size=VOCAB), list("abcde"))


@pytest.fixture(
    scope="module",
    params=[
        ("exact", {}),
        ("rejection", {}),
        ("rejection", PARD | {"pard_token": 0}),
        ("rejection", None),
    ],
    ids=["exact", "rejection", "rejection of pard, with a token fewer", "rejection of n-grams"],
)
def faithful(request, small, tmp_path_factory):
    (rule, config), drafter = request.param, None
    if config is not None:
        folder, size = tmp_path_factory.mktemp("drafter"), VOCAB - bool(config)
        drafter = make_tiny(folder, noise=0.05, vocab_size=size, **config)
        add_tokenizer(folder, list("abcde")[:size])
    with engine(small, speculative_config=volley(drafter, K, acceptance=rule), **WIDE) as llm:
        yield llm


@pytest.mark.parametrize("setting", SETTINGS, ids=str)
def test_output_follows_the_targets_distribution_at_every_position(setting, faithful, small):
    assert worst_misfit(small, sample(faithful, **setting), **setting) < 4
    assert counter(faithful, "spec_decode_num_accepted_tokens") > 100


def test_a_sampler_biased_on_purpose_is_caught(faithful, small):
    faithful.collective_rpc("bias_towards_drafts", args=(0.5,))
    answers = sample(faithful, **SETTINGS[0])
    faithful.collective_rpc("bias_towards_drafts", args=(0.0,))
    assert worst_misfit(small, answers, **SETTINGS[0]) > 4


def test_rejection_stays_faithful_when_the_grammar_forbids_half_of_the_drafts(target, tmp_path):
    config, weights = heads.Mlp(tie_weights=True).checkpoint()
    for name, weight in weights.items():  # It always drafts "a" or "0", with equal chances.
        weight.fill_(name.endswith("bias"))
        if name.startswith("head"):
            weight[[CHARACTERS.index("a"), CHARACTERS.index("0")]] = 1
    spec = volley(heads.save(tmp_path, config, weights), K, acceptance="rejection")
    letters = sorted("abcde", key=CHARACTERS.index)
    shape = StructuredOutputsParams(regex=f"[{''.join(letters)}]{{9}}")
    with engine(target, speculative_config=spec, **WIDE) as llm:
        answers = sample(llm, temperature=1.0, structured_outputs=shape)
    assert worst_misfit(target, answers, map(CHARACTERS.index, letters), temperature=1.0) < 4


@pytest.mark.parametrize("kind", ["sequential", "p-eagle", "mlp"])
def test_rejection_gives_greedy_text_and_survives_a_broken_drafter(kind, target, plain, tmp_path):
    spec = volley(KINDS[kind](tmp_path, target).path, K, acceptance="rejection")
    prompts = tiny_prompts()
    answers = tokens_of(generate(plain, prompts, greedy(20)))
    with engine(target, speculative_config=spec, **WIDE) as llm:
        assert tokens_of(watch(llm, prompts, greedy(20), answers)[0]) == answers
        for fault in (None, "nan"):
            llm.collective_rpc("spoil_drafter", args=(fault,))
            texts = sample(llm, 600, temperature=0.7, allowed_token_ids=list(range(VOCAB)))
            assert worst_misfit(target, texts, temperature=0.7) < 4


def test_exact_yields_nine_tenths_of_rejections_tokens_a_step(target, tmp_path):
    drafter, prompts = make_tiny(tmp_path, noise=0.01), tiny_prompts([5] * 64)
    params = [
        SamplingParams(temperature=0.7, seed=i, max_tokens=60, ignore_eos=True) for i in range(64)
    ]

    def tokens_a_step(rule):
        with engine(target, speculative_config=volley(drafter, acceptance=rule), **WIDE) as llm:
            generate(llm, prompts, params)
            steps = counter(llm, "spec_decode_num_drafts")
            return 1 + counter(llm, "spec_decode_num_accepted_tokens") / steps

    classic = tokens_a_step("rejection")
    assert 2 < classic < 4.5
    assert tokens_a_step("exact") >= 0.9 * classic


def test_typical_keeps_a_draft_if_it_is_likely_enough_and_else_samples(
    target, plain, tmp_path, capfd
):
    drafter, prompts = language_model(tmp_path, **PARD), tiny_prompts([4, 9, 17, 30] * 2)
    spec = {
        "method": "draft_model",
        "model": drafter.path,
        "num_speculative_tokens": K,
        "speculator_options": {
            "acceptance": "typical",
            "posterior_threshold": 0.04,
            "posterior_alpha": 0.8,
        },
    }
    params = SamplingParams(temperature=0.7, seed=3, max_tokens=40, ignore_eos=True)
    off = SamplingParams(temperature=0.7, seed=3, max_tokens=9, extra_args={"volley": "off"})
    with engine(target, speculative_config=spec) as llm:
        results, steps = watch(llm, prompts, params)
        for unaffected in (greedy(20), off):
            assert tokens_of(generate(llm, prompts, unaffected)) == tokens_of(
                generate(plain, prompts, unaffected)
            )
    assert "Typical acceptance changes the distribution" in "".join(capfd.readouterr())

    texts = [prompt + answer for prompt, answer in zip(prompts, tokens_of(results), strict=True)]
    kept, refused = 0, []
    for context, drafts in (guess for step in steps for guess in step[2]):
        text = next((text for text in texts if text[: len(context)] == context), [])
        for at, draft in zip(range(len(context), len(text)), drafts, strict=False):
            (p,) = next_probabilities(target, [text[:at]], 0.7)
            if p[draft] > min(0.04, 0.8 * torch.exp((p * p.log()).sum())):
                assert text[at] == draft
                kept += 1
            else:
                refused.append(text[: at + 1])
                if text[at] != draft:
                    break
    assert min(kept, len(refused)) > 10
    params.max_tokens = 1
    samples = tokens_of(generate(plain, [text[:-1] for text in refused], params))
    assert samples == [text[-1:] for text in refused]
