"""Turns conversations into token sequences to learn from."""

import random
from collections.abc import Iterable
from typing import Any, NamedTuple

from ..conversations import Conversation, tokenize

# A longer prompt gives more context, but a pass's memory grows with the square of its length.
MAX_PROMPT = 1024
# Holding out more answers steadies the reported acceptance, and leaves fewer to train on.
MAX_HELD_OUT, HELD_OUT_ONE_IN = 16, 10
TOO_FEW = (
    "There are too few answers to learn from: it takes two different prompts, each with an answer "
    "of three tokens or more"
)


class Example(NamedTuple):
    prompt: list[int]
    answer: list[int]
    # The places in the answer whose token only stands in for one that the drafter cannot give.
    stand_ins: frozenset[int] = frozenset()

    def clipped(self, max_tokens: int, context_len: int) -> "Example":
        """The end of the prompt, and the start of the answer."""
        answer = self.answer[: min(max_tokens, context_len // 2)]
        prompt = self.prompt[-min(MAX_PROMPT, context_len - len(answer)) :]
        return self._replace(prompt=prompt, answer=answer)


def split(
    conversations: Iterable[Conversation], tokenizer: Any
) -> tuple[list[Example], list[list[int]]]:
    """Every answer that the data holds, and the prompts that still need one."""
    answered, open_prompts = [], []
    for messages in conversations:
        for turn, message in enumerate(messages):
            if turn and message["role"] == "assistant":
                answer = tokenizer.encode(message["content"], add_special_tokens=False)
                answered.append(Example(tokenize(tokenizer, messages[:turn]), answer))
        if messages[-1]["role"] != "assistant":
            open_prompts.append(tokenize(tokenizer, messages))
    return answered, open_prompts


def check_enough(prompts: list[list[int]]) -> None:
    if all(prompt == prompts[0] for prompt in prompts):
        raise ValueError(f"{TOO_FEW}. Add prompts.")


def hold_out(collected: list[Example], given: list[Example]) -> tuple[list[Example], list[Example]]:
    """Returns the training and held-out sets. The target's own answers are held out first."""
    rng = random.Random(0)
    ordered = [
        example
        for group in (collected, given)
        for example in rng.sample(group, len(group))
        if len(example.answer) > 2  # Anything shorter has no place for a mask.
    ]
    held_out = ordered[: min(MAX_HELD_OUT, max(1, len(ordered) // HELD_OUT_ONE_IN))]
    seen = {tuple(example.prompt) for example in held_out}
    training = [example for example in ordered if tuple(example.prompt) not in seen]
    if not training:
        raise ValueError(f"{TOO_FEW}. Raise --minutes, or start again with more prompts.")
    return training, held_out


def choose_mask_token(tokenizer: Any, vocab_size: int, examples: Iterable[Example]) -> int:
    """A token that the text does not use: padding in the table if possible, else a special one."""
    used = {token for example in examples for token in (*example.prompt, *example.answer)}
    used |= {tokenizer.bos_token_id, tokenizer.eos_token_id, tokenizer.pad_token_id}
    added = sorted(tokenizer.get_added_vocab().values(), reverse=True)
    for token in (*range(len(tokenizer), vocab_size), *added, *reversed(range(vocab_size))):
        if token < vocab_size and token not in used:
            return token
    raise ValueError("The data uses every token, which leaves none for the mask. Use less of it.")
