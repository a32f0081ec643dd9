"""`volley adapt`, from a data file to a checkpoint."""

import json
import shlex
import shutil
from typing import Any

import torch
from accelerate import PartialState
from transformers import AutoConfig, AutoTokenizer
from transformers.utils import logging

from ..conversations import Conversation
from ..spec_decode import vocabulary
from . import answers, checkpoint, examples, training
from .examples import Example
from .job import Job
from .student import Student


def run(job: Job, conversations: list[Conversation]) -> None:
    logging.disable_progress_bar()
    tokenizer = AutoTokenizer.from_pretrained(job.target)
    vocabulary.compare(tokenizer, AutoTokenizer.from_pretrained(job.draft))
    draft = AutoConfig.from_pretrained(job.draft).get_text_config()
    given, open_prompts = examples.split(conversations, tokenizer)

    with job.claimed():
        collected, seconds = _collect(job, open_prompts)
        train_set, held_out = examples.hold_out(
            *(_fitted(group, job, draft) for group in (collected, given))
        )
        mask_token = getattr(draft, "pard_token", None)
        if mask_token is None:
            mask_token = examples.choose_mask_token(tokenizer, draft.vocab_size, given + collected)
        torch.manual_seed(0)
        student = Student(job.draft, mask_token, job.num_drafts).to(PartialState().device)
        print(f"{len(train_set)} answers to train on, and {len(held_out)} held out.", flush=True)
        before = student.acceptance(held_out)
        budget = 60 * job.minutes - min(seconds, job.collecting_budget)
        training.train(student, train_set, budget, job.work / "training.pt")
        after = student.acceptance(held_out)
        checkpoint.save_delta(student, job.out / "delta")
        checkpoint.merge(job.out / "delta", job.out)
        shutil.rmtree(job.work)
    _report(job, before, after)


def _context_len(config: Any) -> int:
    return getattr(config, "max_position_embeddings", None) or 4096


def _collect(job: Job, open_prompts: list[list[int]]) -> tuple[list[Example], float]:
    limit = _context_len(AutoConfig.from_pretrained(job.target).get_text_config())
    prompts = {number: prompt for number, prompt in enumerate(open_prompts) if len(prompt) < limit}
    if too_long := len(open_prompts) - len(prompts):
        print(f"Leaving out {too_long} prompts that fill the target's {limit} positions.")
    is_training = (job.work / "training.pt").exists()  # The examples must then stay as they are.
    found = answers.load(job) if is_training else answers.collect(job, prompts, limit)
    return [Example(prompts[n], found.answers[n]) for n in sorted(found.answers)], found.seconds


def _fitted(group: list[Example], job: Job, draft: Any) -> list[Example]:
    """Without those that hold a token of the target's that the drafter lacks."""
    return [
        example.clipped(job.max_tokens, _context_len(draft))
        for example in group
        if max(example.prompt + example.answer) < draft.vocab_size
    ]


def _report(job: Job, before: list[float], after: list[float]) -> None:
    numbers = "".join(f"{number + 1:6}" for number in range(job.num_drafts))
    print(f"\n{'Held-out acceptance of draft':<28}{numbers}   Tokens a step")
    for name, shares in (("Before", before), ("After", after)):
        print(f"{name:<28}{''.join(f'{share:6.0%}' for share in shares)}{1 + sum(shares):16.2f}")
    config = {
        "method": "volley",
        "model": str(job.out.resolve()),
        "num_speculative_tokens": job.num_drafts,
    }
    command = ["vllm", "serve", job.target, "--speculative-config", json.dumps(config)]
    print(f"\nServe it with:\n  {shlex.join(command)}")
