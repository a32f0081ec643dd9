"""Which of a drafter's tokens stands for which of the target's."""

import random
from importlib.resources import files

import pytest
import torch
from transformers import AutoTokenizer
from vllm.tokenizers import get_tokenizer

from tests.models import GPT2, SMOLLM
from tests.respelled import BYTE_LEVEL, SENTENCEPIECE, make_tokenizer
from vllm_volley.spec_decode.config.own_tokens import FOR_DRAFTS, OwnText, num_positions
from vllm_volley.spec_decode.config.token_map import NONE, TokenMap, Vocabulary
from vllm_volley.spec_decode.worker.passes.translation import OtherTokens

TARGETS = ["Ċ", "a", "b", "Ġ", "Ġa", "bĠa", "ÿ", "z", "<|eot_id|>", "<|tool|>", "<|both|>"]
DRAFTS = ["<s>", "</s>", "<|both|>", "a", "<0x61>", "<0xFF>", "<0x0A>", "▁a", "▁ab", "b", "q"]


@pytest.fixture(scope="module")
def token_map():
    target = make_tokenizer(TARGETS, BYTE_LEVEL, extra_special_tokens=TARGETS[-3:])
    special = {"bos_token": "<s>", "eos_token": "</s>", "extra_special_tokens": ["<|both|>"]}
    draft = make_tokenizer(DRAFTS, SENTENCEPIECE, **special)
    # Each embedding has a row of padding.
    return TokenMap.between(Vocabulary(target, 12), Vocabulary(draft, 12))


@pytest.mark.parametrize(
    ("token", "read_as", "is_shared"),
    [
        ("Ġa", "▁a", True),
        ("a", "a", True),  # Not its spare byte.
        ("ÿ", "<0xFF>", True),
        ("bĠa", "▁a", False),
        ("z", "<0x0A>", False),
        ("<|eot_id|>", "</s>", True),
        ("<|both|>", "<|both|>", True),
        ("<|tool|>", "<0x0A>", False),
    ],
)
def test_tokens_match_by_their_bytes_or_their_role(token, read_as, is_shared, token_map):
    token, match = TARGETS.index(token), DRAFTS.index(read_as)
    assert token_map.inputs[token] == match
    assert token_map.outputs[token] == (match if is_shared else NONE)


@pytest.mark.parametrize(
    ("likeliest", "drafted"), [("▁a", "Ġa"), ("▁ab", "Ġa"), ("</s>", "<|eot_id|>"), ("q", "b")]
)
def test_the_draft_is_what_the_likeliest_token_starts_with(likeliest, drafted, token_map):
    logits = torch.zeros(1, 12)
    logits[0, DRAFTS.index("b")], logits[0, DRAFTS.index(likeliest)] = 1, 2
    translated = OtherTokens(0, token_map, torch.zeros(4, dtype=torch.int32)).logits(logits)
    assert translated.shape == (1, 12)
    assert TARGETS[translated.argmax()] == drafted


def test_a_mask_and_ids_beyond_the_targets_have_an_embedding(token_map):
    translation = OtherTokens(2, token_map, torch.zeros(4, dtype=torch.int32))
    tokens = torch.tensor([translation.mask, 11, 99999], dtype=torch.int32)
    assert translation.inputs(tokens).tolist() == [2, DRAFTS.index("<0x0A>"), 2]


@pytest.mark.parametrize(
    ("source", "name"),
    [
        ("tokenizer.model.v1", "tokenizer.model.v1"),
        ("tekken_240911.json", "tekken.json"),
        (GPT2, ""),
    ],
)
def test_published_tokenizers_share_words_and_bytes(source, name, tmp_path):
    if name:
        (tmp_path / name).write_bytes((files("mistral_common") / "data" / source).read_bytes())
    target = get_tokenizer(
        str(tmp_path) if name else source, tokenizer_mode="mistral" if name else "hf"
    )
    draft = AutoTokenizer.from_pretrained(SMOLLM)
    vocabularies = [Vocabulary(it, len(it)) for it in (target, draft)]
    token_map = TokenMap.between(*vocabularies)
    text = " the cat is on a table 🦔"
    tokens = target.encode(f"So{text}", add_special_tokens=False)[1:]
    assert draft.decode(token_map.inputs[tokens]).startswith(text[:-2])
    assert token_map.outputs[target.eos_token_id] == draft.eos_token_id
    assert (token_map.outputs != NONE).sum() > 15000
    for ours, theirs in (vocabularies, vocabularies[::-1]):
        check_own_text(ours, theirs)


def check_own_text(target, draft):
    token_map, rng = TokenMap.between(target, draft), random.Random(0)
    text = "def f(x):\n    return 12345  # Привет, 世界 🦔\n\nHamburgers.".encode()
    tokens = [*target.split(text), target.ids[b"\x9f"]]
    own = OwnText(target, draft, token_map).read(tokens)
    assert b"".join(map(draft.texts.get, own)) == text + b"\x9f"

    # A position never changes once the target has passed its number, and there is always room.
    tokens += rng.choices(range(target.size), k=400)
    whole, growing = (OwnText(target, draft, token_map) for _ in range(2))
    whole.read(tokens)
    for count, token in enumerate(tokens, 1):
        assert growing.read([token])[:count] == whole.tokens[:count]
        assert count <= len(growing.tokens) <= num_positions(count) - FOR_DRAFTS


def test_the_drafters_tokens_are_joined_and_split_as_the_target_would():
    tokenizers = map(AutoTokenizer.from_pretrained, (GPT2, SMOLLM))
    target, draft = (Vocabulary(it, len(it)) for it in tokenizers)
    own, made = OwnText(target, draft, TokenMap.between(target, draft)), []
    for token in draft.split(text := b"In 2019:\n    def __init__"):
        made[-1:] = own.in_targets_tokens(made[-1] if made else None, token)
    assert target.tokenizer.decode(made).encode() == text
    assert made[:3] == list(target.split(b"In 2019:"))
