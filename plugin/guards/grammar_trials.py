"""Compiles each new grammar once in a helper process, before the engine gets it.

The engine compiles in a thread, which nothing can stop, and a schema of a few kilobytes can keep it
busy for minutes. A helper is forked, so it has the tokenizer already, and it can be killed.
"""

import gc
import hashlib
import os
import signal
import threading
import weakref
from collections import OrderedDict
from concurrent.futures import Future, ThreadPoolExecutor
from multiprocessing.connection import Connection, Pipe
from typing import Any, NoReturn

from vllm.config import VllmConfig
from vllm.sampling_params import SamplingParams, StructuredOutputsParams
from vllm.v1.structured_output import StructuredOutputManager
from vllm.v1.structured_output.request import get_structured_output_key
from vllm.v1.structured_output.utils import allocate_token_bitmask

from .. import envs
from . import RequestRefused
from .grammar_meter import time_limit

MAX_CHARACTERS = 1 << 21
# So many trials run at once, and so many grammars that passed are remembered.
MAX_HELPERS, REMEMBERED = 4, 4096
# A trial is limited in processor time, which a busy machine does not change. This many times that
# on the clock is allowed, in case the helper is stuck without computing.
PATIENCE = 12
# The requests that are running come first.
NICENESS = 10


class GrammarTrials:
    def __init__(self, config: VllmConfig) -> None:
        self.config, self.threads = config, ThreadPoolExecutor(MAX_HELPERS, "volley-grammar")
        self.seconds = time_limit(config)
        # Each thread has a helper of its own.
        self.local, self.lock = threading.local(), threading.Lock()
        self.trials: OrderedDict[bytes, Future[None]] = OrderedDict()

    def start(self, params: Any) -> Future[None] | None:
        """The trial of a request's grammar, if it needs one. Its result raises any refusal."""
        grammar = getattr(params, "structured_outputs", None)
        if not grammar or grammar.all_constraints_none():
            return None
        try:
            kind, text = get_structured_output_key(grammar)
            digest = hashlib.sha256(f"{kind} {text}".encode()).digest()
        except (ValueError, TypeError, RecursionError):
            return None  # It is malformed, and the checks that follow say how.
        if len(text) > MAX_CHARACTERS:
            raise _refusal(f"has {len(text)} characters, and the limit is {MAX_CHARACTERS}")
        if not self.seconds:
            return None
        with self.lock:
            trial = self.trials.pop(digest, None)
            # One that failed is tried again, since its helper may have been killed from outside.
            if trial is None or (trial.done() and trial.exception()):
                trial = self.threads.submit(self._run, grammar)
            self.trials[digest] = trial
            if len(self.trials) > REMEMBERED:
                self.trials.popitem(last=False)
        return trial

    def _run(self, grammar: StructuredOutputsParams) -> None:
        helper = vars(self.local).pop("helper", None)
        if helper is None or helper.connection.poll():  # An idle one is readable only once dead.
            helper = _Helper(self.config, self.seconds)
        problem = helper.try_out(grammar)
        self.local.helper = helper
        if problem:
            raise RequestRefused(problem, parameter="structured_outputs")


def _refusal(problem: str) -> RequestRefused:
    return RequestRefused(f"The grammar {problem}. Simplify it.", parameter="structured_outputs")


class _Helper:
    def __init__(self, config: VllmConfig, seconds: int) -> None:
        self.connection, theirs = Pipe()
        self.seconds = seconds
        if not (pid := os.fork()):
            _serve(theirs, config, seconds)
        theirs.close()
        self.end = weakref.finalize(self, _end, pid, os.getpid())

    def try_out(self, grammar: StructuredOutputsParams) -> str | None:
        """Returns what is wrong with the grammar. Raises if the helper did not outlive it."""
        try:
            self.connection.send(grammar)
            if self.connection.poll(PATIENCE * self.seconds):
                return self.connection.recv()
        except (EOFError, ConnectionError):
            if self.end() != -signal.SIGPROF:
                raise _refusal("crashed its compiler, or used up its memory") from None
        self.end()
        raise _refusal(
            f"takes more than {self.seconds} s of processor time to compile, which is this "
            f"engine's {envs.VOLLEY_MAX_GRAMMAR_SECONDS.name}"
        )


def _end(pid: int, parent: int) -> int | None:
    """Returns the helper's exit status. A fork of its parent leaves it alone."""
    if os.getpid() != parent:
        return None
    os.kill(pid, signal.SIGKILL)
    return os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1])


def _serve(connection: Connection, config: VllmConfig, seconds: int) -> NoReturn:
    try:
        # It must not keep the server's sockets open, nor run the server's finalizers or handlers.
        gc.freeze()
        os.closerange(3, connection.fileno())
        os.closerange(connection.fileno() + 1, os.sysconf("SC_OPEN_MAX"))
        signal.set_wakeup_fd(-1)
        for number in (signal.SIGINT, signal.SIGTERM, signal.SIGPROF):
            signal.signal(number, signal.SIG_DFL)
        os.nice(NICENESS)
        manager = (
            None if config.model_config.skip_tokenizer_init else StructuredOutputManager(config)
        )
        while True:
            grammar = connection.recv()
            connection.send(manager and _problem(grammar, manager, seconds))
    finally:
        os._exit(0)


def _problem(grammar: StructuredOutputsParams, manager: Any, seconds: int) -> str | None:
    """Takes the engine's own steps, as far as the first token's mask."""
    config, params = manager.vllm_config, SamplingParams(structured_outputs=grammar)
    try:
        signal.setitimer(signal.ITIMER_PROF, seconds)
        params._validate_structured_outputs(
            config.model_config, config.structured_outputs_config, manager.tokenizer
        )
        left, _ = signal.setitimer(signal.ITIMER_PROF, 0)  # Reading the vocabulary does not count.
        backend = manager._get_backend(grammar._backend)
        signal.setitimer(signal.ITIMER_PROF, left)
        compiled = backend.compile_grammar(*get_structured_output_key(grammar))
        mask = allocate_token_bitmask(1, config.model_config.get_vocab_size())
        compiled.fill_bitmask(mask, 0)
        if not mask.numpy().any():
            return (
                "The grammar allows no first token. Check it for a rule that only refers to itself."
            )
        return None
    except Exception as error:  # Each backend has its own types.
        return f"The grammar cannot be used: {error}"
    finally:
        signal.setitimer(signal.ITIMER_PROF, 0)
