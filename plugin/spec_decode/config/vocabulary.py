"""Checks that a token id means the same to the drafter as to the target."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from vllm.config import ModelConfig

TOKENIZER_FILES = ("tokenizer.json", "tokenizer.model", "vocab.json", "tekken.json")
# With no tokenizer to compare, tables that differ by up to this share are taken to differ only in
# padding, as Qwen2.5's 151,936 and 152,064 rows do.
MOST_PADDING = 0.002
FIX = "Choose a drafter that was made for the target's tokenizer"


def check(target: ModelConfig, draft: ModelConfig) -> None:
    from vllm.tokenizers import cached_tokenizer_from_config, get_tokenizer
    from vllm.transformers_utils.repo_utils import file_or_path_exists

    if target.skip_tokenizer_init or not any(
        file_or_path_exists(draft.model, name, draft.revision) for name in TOKENIZER_FILES
    ):
        ours, theirs = target.get_vocab_size(), draft.get_vocab_size()
        if abs(ours - theirs) > MOST_PADDING * ours:
            raise ValueError(
                f"The drafter has {theirs} tokens and the target has {ours}, so it seems to use "
                f"another tokenizer. {FIX}. If the difference is only padding, give both models "
                "their tokenizer files."
            )
        return

    theirs = get_tokenizer(
        draft.model,
        tokenizer_mode=target.tokenizer_mode,
        trust_remote_code=target.trust_remote_code,
        revision=draft.revision,
    )
    compare(cached_tokenizer_from_config(target), theirs)


def compare(target_tokenizer: Any, draft_tokenizer: Any) -> None:
    ours, theirs = _ordinary_tokens(target_tokenizer), _ordinary_tokens(draft_tokenizer)
    if differing := [i for i in sorted(ours.keys() & theirs.keys()) if ours[i] != theirs[i]]:
        first = differing[0]
        raise ValueError(
            f"The drafter uses another tokenizer: {len(differing)} tokens differ, such as {first}, "
            f"which is {theirs[first]!r} to it and {ours[first]!r} to the target. {FIX}."
        )


def _ordinary_tokens(tokenizer: Any) -> dict[int, str]:
    """Models of one family often rename the special ones, at little cost in acceptance."""
    special = {*tokenizer.get_added_vocab().values(), *tokenizer.all_special_ids}
    return {i: token for token, i in tokenizer.get_vocab().items() if i not in special}
