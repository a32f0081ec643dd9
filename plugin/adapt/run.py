"""`volley adapt`, from a data file to a checkpoint."""

import shutil
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from accelerate import PartialState
from rich.console import Console
from rich.table import Column, Table
from transformers import AutoConfig, AutoModelForCausalLM, AutoTokenizer
from transformers.utils import logging

from ..advice import serve_command
from ..conversations import Contents
from ..spec_decode.config import vocabulary
from ..spec_decode.config.own_tokens import suits_own_tokens
from ..spec_decode.config.token_map import ADDED_TOKENS, Vocabulary
from . import answers, checkpoint, examples, training, translation
from .examples import Example
from .job import Job
from .student import Student, heeds_attention_mask
from .translation import AddedRow

# For a model whose config states no limit.
DEFAULT_CONTEXT_LEN = 4096


def run(job: Job, data: Contents, start_target: answers.StartTarget) -> None:
    logging.disable_progress_bar()
    with _reading("target", job.target):
        tokenizer, vocab_size, target_context_len = _read_target(job)
    with _reading("drafter", job.draft):
        draft = AutoConfig.from_pretrained(job.draft).get_text_config()
        draft_tokenizer = AutoTokenizer.from_pretrained(job.draft)
    mask_token = getattr(draft, "pard_token", None)
    if job.is_sequential and mask_token is not None:
        raise ValueError(f"The drafter {job.draft} is a parallel one. Drop --sequential.")
    given, open_prompts = examples.split(data.conversations, tokenizer)
    prompts = {n: it for n, it in enumerate(open_prompts) if 0 < len(it) < target_context_len}
    if left_out := len(open_prompts) - len(prompts):
        print(f"Leaving out {left_out} prompts that fill the {target_context_len} positions.")
    examples.check_enough([*prompts.values(), *(example.prompt for example in given)])
    checkpoint_bytes = _check_drafter(job.draft, draft)

    with job.claimed(data):
        _check_room(job, checkpoint_bytes)
        # Once training has begun, its examples must stay as they are.
        is_settled = job.training_file.exists() and job.answers_file.exists()
        found = answers.collect(
            job, {} if is_settled else prompts, target_context_len, start_target
        )
        collected = [Example(open_prompts[n], found.answers[n]) for n in sorted(found.answers)]
        differs = vocabulary.difference(tokenizer, draft_tokenizer)
        limit = vocab_size if differs else draft.vocab_size
        train_set, held_out = examples.hold_out(
            *(_fitted(group, job, draft, limit) for group in (collected, given))
        )
        used, added = given + collected, list[AddedRow]()
        if differs:
            target = Vocabulary(tokenizer, vocab_size)
            added, translate = _translator(job, target, draft, draft_tokenizer, train_set)
            train_set, held_out = translate(train_set), translate(held_out)
            used = train_set + held_out
        if mask_token is None and not job.is_sequential:
            size = draft.vocab_size - len(getattr(draft, ADDED_TOKENS, ()))
            mask_token = examples.choose_mask_token(draft_tokenizer, size, used)
        torch.manual_seed(0)
        student = Student(job.draft, mask_token, job.num_drafts, added).to(PartialState().device)
        print(f"{len(train_set)} answers to train on, and {len(held_out)} held out.", flush=True)
        before = student.acceptance(held_out)
        budget = 60 * job.minutes - min(found.seconds, job.collecting_budget)
        training.train(student, train_set, budget, job.training_file)
        after = student.acceptance(held_out)
        if job.is_sequential and sum(after) <= sum(before):
            job.training_file.unlink(missing_ok=True)
            _report(job, before, after, held_out)
            raise ValueError(
                f"Acceptance did not rise, so no drafter was written. Serve {job.draft} as it is, "
                "or try more prompts or --minutes. The same command keeps the answers so far."
            )
        checkpoint.save_delta(student, job.out / "delta")
        checkpoint.merge(job.out / "delta", job.out)
        shutil.rmtree(job.work)
    _report(job, before, after, held_out)
    config = {
        "method": "volley",
        "model": str(job.out.resolve()),
        "num_speculative_tokens": job.num_drafts,
    }
    if job.is_sequential:  # Any K suits it.
        del config["num_speculative_tokens"]
    print(f"\nServe it with:\n  {serve_command(job.target, job.engine_flags, config)}")


def _translator(
    job: Job, target: Vocabulary, draft: Any, tokenizer: Any, train_set: list[Example]
) -> tuple[list[AddedRow], Callable[[list[Example]], list[Example]]]:
    """The rows to add, and what turns examples into the tokens that the drafter will be served."""
    earlier = getattr(draft, ADDED_TOKENS, [])
    own, added = Vocabulary(tokenizer, draft.vocab_size, earlier), list[AddedRow]()
    if job.is_sequential and PartialState().device.type == "cpu" and suits_own_tokens(draft):
        translate = translation.in_own_tokens
        print("The drafter has another tokenizer. It is trained and measured in its own tokens.")
    else:
        translate, added = translation.one_for_one, translation.choose_rows(target, own, train_set)
        texts = [*earlier, *(row.text.hex() for row in added)]
        own = Vocabulary(tokenizer, draft.vocab_size + len(added), texts)
        print(f"The drafter has another tokenizer. It gets {len(added)} of the target's tokens.")
    length = _context_len(draft)
    return added, lambda group: [it.clipped(length, length) for it in translate(target, own, group)]


@contextmanager
def _reading(role: str, model: str) -> Iterator[None]:
    """transformers raises errors of many types, and they do not say which model they mean."""
    try:
        yield
    except Exception as error:
        problem = " ".join(str(error).split())
        raise ValueError(f"Cannot load the {role} {model}: {problem}") from None


def _read_target(job: Job) -> tuple[Any, int, int]:
    """The tokenizer, the number of tokens and the context length that its engine will have."""
    setting = job.target_settings.get
    access = {"trust_remote_code": setting("trust_remote_code")}
    config = AutoConfig.from_pretrained(job.target, revision=setting("revision"), **access)
    tokenizer = AutoTokenizer.from_pretrained(
        setting("tokenizer", job.target),
        revision=setting("tokenizer_revision", setting("revision")),
        **access,
    )
    given = setting("max_model_len", -1)  # vLLM takes -1 to mean whatever fits.
    text = config.get_text_config()
    return tokenizer, text.vocab_size, given if given > 0 else _context_len(text)


def _context_len(config: Any) -> int:
    return getattr(config, "max_position_embeddings", None) or DEFAULT_CONTEXT_LEN


def _check_drafter(draft: str, config: Any) -> int:
    """Tries it once before answers are collected for it. Returns the size of its weights."""
    if getattr(config, "quantization_config", None):
        raise ValueError(f"The drafter {draft} is quantized. Adapt the model that it came from.")
    verbosity = logging.get_verbosity()
    logging.set_verbosity_error()  # Its report of faults is given in one line below.
    try:
        with _reading("drafter", draft):
            model, loading = AutoModelForCausalLM.from_pretrained(
                draft, dtype="auto", output_loading_info=True, ignore_mismatched_sizes=True
            )
    finally:
        logging.set_verbosity(verbosity)
    # transformers would fill these with random numbers.
    if faulty := sorted([*loading["missing_keys"], *(it[0] for it in loading["mismatched_keys"])]):
        raise ValueError(
            f"In the drafter {draft}, {len(faulty)} weights are missing or of the wrong shape, "
            f"such as {faulty[0]}. Download it again, or correct its config.json."
        )
    size = sum(weight.nbytes for weight in model.parameters())
    if not heeds_attention_mask(model.float()):
        raise ValueError(
            f"The drafter {draft} does not follow the attention mask that training needs. Choose "
            "one without recurrent layers or ALiBi."
        )
    return size


def _check_room(job: Job, needed: int) -> None:
    if (free := shutil.disk_usage(job.out).free) < needed:
        raise ValueError(
            f"The checkpoint will take {needed / 1e6:.1f} MB, and the disk of {job.out} has "
            f"{free / 1e6:.1f} MB free. Make room, or choose another --out."
        )


def _fitted(group: list[Example], job: Job, draft: Any, vocab_size: int) -> list[Example]:
    """Clips examples to the drafter's context, and drops any with a token that it lacks."""
    return [
        example.clipped(job.max_tokens, _context_len(draft))
        for example in group
        if max(example.prompt + example.answer, default=0) < vocab_size
    ]


def _report(job: Job, before: list[float], after: list[float], held_out: list[Example]) -> None:
    names = *(f"Draft {number + 1}" for number in range(job.num_drafts)), "Tokens a step"
    columns = (Column(name, justify="right") for name in names)
    table = Table("", *columns, box=None, pad_edge=False)
    for name, shares in (("Before", before), ("After", after)):
        table.add_row(name, *(f"{share:.0%}" for share in shares), f"{1 + sum(shares):.2f}")
    num_tokens = sum(len(example.answer) for example in held_out)
    print(f"\nAcceptance on {len(held_out)} held-out answers, of {num_tokens} tokens in all:")
    Console(width=40 + 12 * job.num_drafts, color_system=None).print(table)
    if len(held_out) < examples.MAX_HELD_OUT:
        print(
            "That is too few answers to rely on these figures. "
            f"{examples.MAX_HELD_OUT * examples.HELD_OUT_ONE_IN} or more in all give steadier "
            "ones, and `volley bench` measures the drafter itself."
        )
