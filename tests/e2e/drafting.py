"""Checking an engine's drafts against an independent version of its drafter."""

from functools import partial
from typing import Any, NamedTuple

from tests import families, heads, wrapped_heads
from tests.e2e import oracle
from tests.e2e.engines import SMALL, generate
from tests.models import make_tiny

K = 4
PARD = {"pard_token": heads.MASK, "spd_type": "pard"}
MIXED_LAYERS = {
    "model_type": "ministral",
    "sliding_window": 20,
    "layer_types": ["sliding_attention", "full_attention", "sliding_attention"],
}


class Drafter(NamedTuple):
    path: str
    # From a context and a count to the drafts expected.
    drafts: Any
    passes: int


def language_model(folder, target=None, **config):
    """A perturbed copy of the tiny target, unless `config` changes its shape."""
    path = make_tiny(folder, noise=0.005, **config)
    if "pard_token" in config:
        return Drafter(path, partial(oracle.pard_drafts, path), 1)
    return Drafter(path, partial(oracle.greedy_tokens, path), K)


def p_eagle(folder, target, speculators=False, **settings):
    head = heads.PEagle(**settings)
    path = heads.save(folder, *head.checkpoint(speculators))
    return Drafter(path, partial(head.drafts, oracle.load(target)), 1)


def pard2(folder, target, with_features=True, **settings):
    head = heads.Pard2(**settings)
    path = head.add_to(make_tiny(folder, noise=0.005))
    if not with_features:
        return Drafter(path, partial(oracle.pard_drafts, path), 1)
    return Drafter(path, partial(head.drafts, oracle.load(path), oracle.load(target)), 1)


def mlp(folder, target, prefix="", **settings):
    head = heads.Mlp(**settings)
    path = heads.save(folder, *head.checkpoint(prefix))
    return Drafter(path, partial(head.drafts, oracle.load(target)), K)


KINDS = {
    "sequential": language_model,
    "pard": partial(language_model, **PARD),
    "p-eagle": p_eagle,
    "mlp": mlp,
    "n-gram": lambda folder, target: Drafter(None, None, 0),
    "pard-2": pard2,
}


def hybrid(folder, target, family="LFM2", **config):
    _, path, _ = families.make(folder, family, **config)
    if "pard_token" in config:
        return Drafter(path, partial(oracle.pard_drafts, path), 2)
    return Drafter(path, partial(oracle.greedy_tokens, path), K)


def _head(make, *arguments):
    return lambda folder, target: Drafter(make().save(folder, *arguments), None, 0)


def _mtp(folder, target):
    """It needs a target of a family that has one, and adds itself to that."""
    model = oracle.load(target)
    return Drafter(wrapped_heads.Mtp(model).add_to(target, model), None, 0)


# For tests of the text, and not of the drafts.
EVERY_KIND = KINDS | {
    "suffix": lambda folder, target: Drafter("suffix", None, 0),
    "hybrid": hybrid,
    "hybrid pard": partial(hybrid, **PARD),
    "eagle": _head(wrapped_heads.Eagle),
    "eagle-3": _head(wrapped_heads.Eagle3),
    **{
        name: _head(partial(wrapped_heads.DFlash, 10), name)
        for name in ("dflash", "dflash2", "dspark")
    },
    "mtp": _mtp,
}


def watch(llm, prompts, params, answers=(), all_right=False):
    """Generates, and returns the results and the steps. See `DraftSpy.watch_drafts`."""
    texts = [prompt + answer for prompt, answer in zip(prompts, answers, strict=False)]
    llm.collective_rpc("watch_drafts", args=(texts, all_right))
    results = generate(llm, prompts, params)
    steps, *_ = llm.collective_rpc("watched_drafts")
    llm.collective_rpc("stop_watching")
    return results, steps


def wrong_drafts(drafter, steps, limit=SMALL["max_model_len"]):
    """Drafts for positions from `limit` on are not checked."""
    guesses = [guess for _, _, guesses in steps for guess in guesses]
    assert guesses
    return [
        (context, drafts)
        for context, drafts in guesses
        if (usable := min(len(drafts), limit - len(context))) > 0
        and drafts[:usable] != drafter.drafts(context, usable)
    ]
