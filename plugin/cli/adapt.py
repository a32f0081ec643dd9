"""`volley adapt`: checks its inputs, quickest first, and says how to go on if it is stopped."""

import argparse
import errno
import functools
import os
from collections.abc import Iterator
from importlib.util import find_spec
from typing import Any

from .. import conversations
from ..adapt import answers
from ..adapt.job import Job
from ..checkpoints import check_weights
from . import engine

# The engine's arguments that also decide how prompts are tokenized and how long they may be.
TARGET_SETTINGS = (
    "revision",
    "tokenizer",
    "tokenizer_revision",
    "trust_remote_code",
    "max_model_len",
)
FULL_DISK = errno.ENOSPC, errno.EDQUOT, errno.EFBIG


def run(args: argparse.Namespace) -> int:
    given = args.draft, args.target, args.data, args.out, args.minutes, args.num_drafts
    job = Job(*given, args.max_tokens, engine.flags_of(args), is_sequential=args.sequential)
    job.check_folder()
    data = conversations.load(job.data)
    if missing := [name for name in ("transformers", "peft", "accelerate") if not find_spec(name)]:
        raise ValueError(
            f"This needs {' and '.join(missing)}. In Volley's source, run: pip install '.[adapt]'"
        )
    check_weights("drafter", job.draft)
    if args.engine_flags:
        with engine.running(f"{__name__}:read_flags", job.engine_flags) as results:
            (settings,) = results
        job = job._replace(target_settings=settings)
    from ..adapt.run import run as adapt

    try:
        adapt(job, data, functools.partial(engine.running, f"{__name__}:answer", job))
    except ValueError:
        raise
    except BaseException as error:
        # safetensors and tokenizers report a full disk in exceptions of their own.
        if cause := next((it for it in map(os.strerror, FULL_DISK) if it in str(error)), None):
            raise ValueError(
                f"Cannot write to {job.out}: {cause}. Make room, and the same command resumes."
            ) from None
        if job.has_progress:
            error.add_note("The same command resumes.")
        raise
    return 0


def read_flags(flags: list[str]) -> Iterator[dict[str, Any]]:
    """Runs in a child, so that the process that trains need not import vLLM."""
    with engine.plain_errors():
        arguments = engine.parse(flags)
    yield {name: arguments[name] for name in TARGET_SETTINGS if name in arguments}


def answer(job: Job, requests: list[answers.Request]) -> Iterator[list[answers.Update]]:
    """Runs in a child, so that training has all the memory afterwards."""
    with engine.plain_errors():
        needed = max(len(request.tokens) + request.max_tokens for request in requests)
        arguments = {"max_model_len": needed} | engine.parse(job.engine_flags)
        engine.configure(job.target, **arguments)
        yield from answers.generate(job.target, arguments, requests)
