"""Decoding and drafting in plain transformers, in float32."""

import functools

import torch
from transformers import AutoModelForCausalLM, DynamicCache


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


@torch.no_grad()
def pard_drafts(model, context, count):
    masks = [load(model).config.pard_token] * (count - 1)
    return load(model)(torch.tensor([context + masks])).logits[0, -count:].argmax(-1).tolist()
