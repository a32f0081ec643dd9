"""The engine of a `volley` command: its process, its flags and its checks."""

import argparse
import copy
import dataclasses
import os
from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from typing import Any, NoReturn

from ..checkpoints import check_weights
from . import child

# By field of vLLM's EngineArgs: why neither command takes its flag.
REFUSED = {
    "model": "Name the model as TARGET",
    "data_parallel_size": "This command runs one engine",
    "hf_token": "The report repeats the flags, so set HF_TOKEN instead",
    "skip_tokenizer_init": "The prompts need the tokenizer",
}
SPECULATION = ("speculative_config", "spec_method", "spec_model", "spec_tokens")
# The load formats that read a Hugging Face folder's usual files.
FROM_FILES = ("auto", "hf", "safetensors")


def running(generator: str, *arguments: Any) -> AbstractContextManager[Iterator[Any]]:
    """`child.running`, with a quiet engine that runs a step only when it is asked to."""
    # When a run is stopped, Python's resource tracker frees shared memory and calls it a leak.
    quiet = {"VLLM_LOGGING_LEVEL": "ERROR", "PYTHONWARNINGS": "ignore"}
    env = quiet | os.environ | {"VLLM_ENABLE_V1_MULTIPROCESSING": "0"}
    return child.running(generator, *arguments, env=env)


def flags_of(args: argparse.Namespace) -> list[str]:
    """Every engine flag of a command, with those that Volley's own parser took."""
    flags = []
    if args.tensor_parallel_size > 1:
        flags += ["--tensor-parallel-size", str(args.tensor_parallel_size)]
    if getattr(args, "max_model_len", None):
        flags += ["--max-model-len", str(args.max_model_len)]
    return flags + args.engine_flags


def parse(flags: Sequence[str], refused: dict[str, str] = REFUSED) -> dict[str, Any]:
    """The arguments of `vllm.LLM` that these flags of `vllm serve` set."""
    if not flags:
        return {}
    from vllm import EngineArgs
    from vllm.utils.argparse_utils import FlexibleArgumentParser

    class Parser(FlexibleArgumentParser):
        def error(self, message: str) -> NoReturn:
            raise ValueError(f"{message}. The engine's flags apply here, but not the server's.")

    parser = EngineArgs.add_cli_args(Parser(allow_abbrev=False))
    given, defaults = vars(parser.parse_args(list(flags))), vars(parser.parse_args([]))
    arguments = {name: value for name, value in given.items() if value != defaults.get(name)}
    fields = {field.name for field in dataclasses.fields(EngineArgs)}
    for name in arguments:
        if name in refused or name not in fields:
            reason = refused.get(name, "Only a server reads it")
            raise ValueError(f"--{name.replace('_', '-')} cannot be used here. {reason}.")
    return arguments


def configure(target: str, **arguments: Any) -> Any:
    """vLLM's config. This refuses a bad flag, pair of models or weights file, and loads nothing."""
    from vllm import EngineArgs

    config = EngineArgs(target, **copy.deepcopy(arguments)).create_engine_config()
    if config.load_config.load_format in FROM_FILES:
        check_weights("target", target)
        drafter = arguments.get("speculative_config", {}).get("model")
        if drafter and drafter not in ("ngram", "suffix", "mtp"):
            check_weights("drafter", drafter)
    return config


@contextmanager
def plain_errors() -> Iterator[None]:
    """Gives vLLM's refusals as one ValueError, unless the user asked for its debug log."""
    import pydantic
    from vllm.exceptions import VLLMError

    try:
        yield
    except (ValueError, OSError, RuntimeError, VLLMError) as error:
        if os.environ.get("VLLM_LOGGING_LEVEL", "").upper() == "DEBUG":
            raise RuntimeError("vLLM failed, for the reason above") from error
        problem = str(error)
        if isinstance(error, pydantic.ValidationError):
            problem = " ".join(
                ": ".join([*map(str, part["loc"]), part["msg"].removeprefix("Value error, ")])
                for part in error.errors()
            )
        raise ValueError(" ".join(problem.split())) from None
