"""Finds out whether a token id means the same to the drafter as to the target."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

from .token_map import ADDED_TOKENS, TokenMap, Vocabulary

if TYPE_CHECKING:
    from vllm.config import ModelConfig

TOKENIZER_FILES = ("tokenizer.json", "tokenizer.model", "vocab.json", "tekken.json")
# With no tokenizer to compare, tables that differ by up to this share are taken to differ only in
# padding, as Qwen2.5's 151,936 and 152,064 rows do.
MOST_PADDING = 0.002
FIX = "Choose a drafter that was made for the target's tokenizer"


def match(target: ModelConfig, draft: ModelConfig, *, may_differ: bool) -> TokenMap | None:
    """None if the two have one tokenizer."""
    if target.skip_tokenizer_init or not any(_has(draft, it) for it in TOKENIZER_FILES):
        ours, theirs = target.get_vocab_size(), draft.get_vocab_size()
        if abs(ours - theirs) > MOST_PADDING * ours:
            raise ValueError(
                f"The drafter has {theirs} tokens and the target has {ours}, so it seems to use "
                f"another tokenizer. {FIX}. Or, so that their tokens can be compared, give both "
                "models their tokenizer files, and drop any --skip-tokenizer-init."
            )
        return None

    tokenizers = _tokenizers(target, draft)
    if not (differing := difference(*tokenizers)):
        return None
    if not may_differ:
        raise ValueError(f"The drafter uses another tokenizer: {differing}. {FIX}.")
    return TokenMap.between(*of_both(target, draft, tokenizers))


def of_both(
    target: ModelConfig, draft: ModelConfig, tokenizers: tuple[Any, Any] | None = None
) -> tuple[Vocabulary, Vocabulary]:
    ours, theirs = tokenizers or _tokenizers(target, draft)
    added_rows = getattr(draft.hf_config, ADDED_TOKENS, ())
    return (
        Vocabulary(ours, target.get_vocab_size()),
        Vocabulary(theirs, draft.get_vocab_size(), added_rows),
    )


def _has(model: ModelConfig, name: str) -> bool:
    from vllm.transformers_utils.repo_utils import file_or_path_exists

    return file_or_path_exists(model.model, name, model.revision)


def _tokenizers(target: ModelConfig, draft: ModelConfig) -> tuple[Any, Any]:
    from vllm.tokenizers import cached_tokenizer_from_config, get_tokenizer

    return cached_tokenizer_from_config(target), get_tokenizer(
        draft.model,
        # Mistral's two formats spell the same tokens differently.
        tokenizer_mode=target.tokenizer_mode if _has(draft, "tekken.json") else "auto",
        trust_remote_code=target.trust_remote_code,
        revision=draft.revision,
    )


def difference(target_tokenizer: Any, draft_tokenizer: Any) -> str | None:
    ours, theirs = _ordinary_tokens(target_tokenizer), _ordinary_tokens(draft_tokenizer)
    if not (differing := [i for i in sorted(ours.keys() & theirs.keys()) if ours[i] != theirs[i]]):
        return None
    first = differing[0]
    return (
        f"{len(differing)} tokens differ, such as {first}, which is {theirs[first]!r} to it and "
        f"{ours[first]!r} to the target"
    )


def _ordinary_tokens(tokenizer: Any) -> dict[int, str]:
    """Models of one family often rename the special ones, at little cost in acceptance."""
    special = {*tokenizer.get_added_vocab().values(), *tokenizer.all_special_ids}
    return {i: token for token, i in tokenizer.get_vocab().items() if i not in special}
