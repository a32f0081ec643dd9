"""Decoding and drafting in plain transformers, in float32."""

import functools
from importlib.metadata import version

import torch
from transformers import AutoModelForCausalLM, DynamicCache

from tests.cache import cached


@functools.lru_cache(maxsize=3)
def load(model):
    return AutoModelForCausalLM.from_pretrained(
        model, dtype=torch.float32, attn_implementation="eager"
    ).eval()


@torch.no_grad()
def greedy_tokens(model, prompt, count):
    tokens, new, cache = [], prompt, DynamicCache(config=load(model).config)
    for _ in range(count):
        output = load(model)(torch.tensor([new]), cache=cache, use_cache=True)
        new = [int(output.logits[0, -1].argmax())]
        tokens += new
    return tokens


def greedy_batch(model, prompts, count):
    """The same for several prompts at once, which is faster for a real model."""
    width = max(map(len, prompts))
    padded = torch.tensor([[-1] * (width - len(prompt)) + prompt for prompt in prompts])
    settings = {"max_new_tokens": count, "do_sample": False, "eos_token_id": None}
    texts = load(model).generate(
        padded.clamp(min=0), attention_mask=(padded >= 0).long(), **settings
    )
    return texts[:, width:].tolist()


@torch.no_grad()
def pard_drafts(model, context, count):
    masks = [load(model).config.pard_token] * (count - 1)
    return load(model)(torch.tensor([context + masks])).logits[0, -count:].argmax(-1).tolist()


def published_answers(name, prompts, count):
    """`greedy_batch` of a model on the hub, which takes long enough to be worth keeping."""

    def fill(folder):
        torch.save(greedy_batch(name, prompts, count), folder / "answers.pt")

    inputs = name, prompts, count, version("transformers"), version("torch")
    return torch.load(cached("answers", fill, *inputs) / "answers.pt")


def pard_acceptance(model, prompts, answers, count):
    """The share of steps that accept each draft, where the target gives these answers."""
    runs = []
    for prompt, answer in zip(prompts, answers, strict=True):
        known = 1
        while known < len(answer):
            drafts, run = pard_drafts(model, prompt + answer[:known], count), 0
            while run < count and answer[known + run : known + run + 1] == [drafts[run]]:
                run += 1
            runs.append(run)
            known += run + 1
    return [sum(run > position for run in runs) / len(runs) for position in range(count)]


def repeat(text, count, shortest):
    """What followed the longest and then latest match of the text's end, over and over."""
    for length in range(8, shortest - 1, -1):
        for end in range(len(text) - 1, length - 1, -1):
            if text[end - length : end] == text[-length:]:
                return (text[end:] * count)[:count]
    return None


@torch.no_grad()
def score_errors(model, results):
    """How far each log-probability in results with `logprobs` is from this model's."""
    errors = []
    for result in results:
        (output,), known = result.outputs, len(result.prompt_token_ids)
        text = torch.tensor([[*result.prompt_token_ids, *output.token_ids]])
        expected = load(model)(text).logits[0, known - 1 : -1].log_softmax(-1)
        for row, scores in zip(expected, output.logprobs, strict=True):
            errors += [abs(float(row[token]) - it.logprob) for token, it in scores.items()]
    return torch.tensor(errors)
