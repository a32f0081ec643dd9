"""An engine with data-parallel ranks, which `LLM` cannot start."""

import asyncio
import contextlib
import gc
import uuid

from vllm import AsyncEngineArgs, AsyncLLMEngine, TokensPrompt

from tests.e2e.engines import SMALL, require_devices, tokens_of


@contextlib.contextmanager
def cluster(model, layout, **arguments):
    """Yields a function that runs (prompt, params, rank) requests together.

    layout: the data-parallel size, the tensor-parallel size, and whether experts are whole.
    """
    names = "data_parallel_size", "tensor_parallel_size", "enable_expert_parallel"
    arguments = SMALL | dict(zip(names, layout, strict=True)) | arguments
    require_devices(arguments)
    gc.freeze()
    llm = AsyncLLMEngine.from_engine_args(
        AsyncEngineArgs(model, skip_tokenizer_init=True, **arguments)
    )

    async def one(prompt, params, rank):
        prompt, name = TokensPrompt(prompt_token_ids=prompt), uuid.uuid4().hex
        stream = llm.generate(prompt, params, name, data_parallel_rank=rank % layout[0])
        return [result async for result in stream][-1]

    async def together(requests):
        return tokens_of(await asyncio.gather(*(one(*request) for request in requests)))

    with asyncio.Runner() as runner:
        try:
            yield lambda *requests: runner.run(together(requests))
        finally:
            llm.shutdown()
