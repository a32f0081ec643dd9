"""Sends a server mixed requests from many clients, a tenth cancelled and a tenth invalid.

    python benchmarks/soak.py [--requests 2000] [--clients 32]

It fails unless every valid request completes, every invalid one gets a 4xx that names the cause,
all KV blocks are free afterwards, and memory stays within 2% of where warm-up left it.
"""

import argparse
import collections
import contextlib
import random
import re
import time
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from typing import Any

import openai
from server import Server

CONTEXT = 256
OPENINGS = ["Once upon a time", "def area(radius):", "The three causes were", "Dear Sam, thank you"]
OPTIONS: dict[str, Any] = {
    "top_p": 0.9,
    "top_k": 20,
    "min_p": 0.05,
    "n": 2,
    "logprobs": 2,
    "echo": True,
    "seed": 1,
    "stop": [".", "\n\n"],
    "repetition_penalty": 1.2,
    "frequency_penalty": 0.5,
    "bad_words": ["the"],
    "structured_outputs": {"regex": "[a-z ]{5,40}"},
    "vllm_xargs": {"volley": "off"},
}
# Each fault, and what its message must mention.
FAULTS: list[tuple[dict[str, Any], str]] = [
    ({"prompt": ""}, "empty|at least one"),
    ({"prompt": []}, "empty|at least one|prompt"),
    ({"prompt": "word " * CONTEXT}, "context length|too long"),
    ({"prompt": [5, 10**7]}, "vocab"),
    ({"prompt": [5, -3]}, "prompt|vocab"),
    ({"allowed_token_ids": [10**7]}, "allowed_token_ids"),
    ({"logit_bias": {"10000000": 1}}, "logit_bias"),
    ({"stop_token_ids": [10**7], "min_tokens": 2}, "stop_token_ids"),
    ({"temperature": -1}, "temperature"),
    ({"top_p": 2}, "top_p"),
    ({"max_tokens": -1}, "max_tokens"),
    ({"logprobs": 1000}, "logprobs"),
    ({"structured_outputs": {"regex": "(["}}, "regex"),
    ({"vllm_xargs": {"volley": "maybe"}}, "volley"),
]


def send(client: openai.OpenAI, model: str, index: int) -> str:
    """Returns the outcome. One that is not as it should be starts with "wrong"."""
    rng = random.Random(index)
    prompt = " ".join(rng.choices(OPENINGS, k=rng.choice([1, 1, 2, 6])))
    body = {name: value for name, value in OPTIONS.items() if rng.random() < 0.12}
    is_sampled = "n" in body or rng.random() < 0.5
    body |= {"temperature": 0.8 * is_sampled, "max_tokens": rng.randint(1, 16)}
    create: Any = partial(client.completions.create, model=model, prompt=prompt)
    fault, cause = rng.choice(FAULTS) if index % 10 == 3 else ({}, "")
    try:
        if fault:
            create(extra_body=fault)
            return f"wrong: accepted {fault}"
        if index % 10 == 7:
            with create(stream=True, extra_body=body | {"max_tokens": 150}) as stream:
                next(stream)
            return "cancelled"
        if index % 2:
            choices = [c for chunk in create(stream=True, extra_body=body) for c in chunk.choices]
        else:
            choices = create(extra_body=body).choices
        ended = {choice.index for choice in choices if choice.finish_reason in ("stop", "length")}
        return "completed" if len(ended) == body.get("n", 1) else f"wrong: unfinished {body}"
    except openai.APIError as error:
        is_refusal = isinstance(error, openai.APIStatusError) and 400 <= error.status_code < 500
        if fault and is_refusal and re.search(cause, error.message, re.I):
            return "refused"
        return f"wrong: {error.message[:300]} for {str(fault or body)[:100]}"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--target", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--drafter", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--requests", type=int, default=2000)
    parser.add_argument("--clients", type=int, default=32)
    args = parser.parse_args()
    spec = {"method": "volley", "model": args.drafter, "num_speculative_tokens": 3}
    # A cache this small is soon all touched, and makes requests wait for blocks.
    flags = f"--max-model-len {CONTEXT} --block-size 16 --num-gpu-blocks-override 40"

    outcomes: collections.Counter[str] = collections.Counter()
    memory = []
    with contextlib.closing(Server(args.target, spec, *flags.split())) as server:
        server.wait()
        client = openai.OpenAI(base_url=f"{server.url}/v1", api_key="unused", max_retries=0)
        with ThreadPoolExecutor(args.clients) as pool:
            for outcome in pool.map(partial(send, client, args.target), range(args.requests)):
                outcomes[outcome] += 1
                memory.append(server.resident_bytes() / 2**20)
        deadline = time.monotonic() + 10  # The last cancellations may be on their way.
        while (in_use := server.metric("kv_cache_usage_perc")) and time.monotonic() < deadline:
            time.sleep(0.2)
        preemptions = server.metric("num_preemptions_total")

    quarter = len(memory) // 4
    peaks = [max(memory[i * quarter :][:quarter]) for i in range(4)]
    for outcome, count in sorted(outcomes.items()):
        print(f"{count:6} {outcome}")
    print(f"{preemptions:.0f} preemptions; {in_use:.0%} of the KV cache is in use at the end")
    print("peak MiB in each quarter, the first being warm-up:", *(f"{p:.0f}" for p in peaks))
    if in_use or max(peaks) > 1.02 * peaks[0] or any("wrong" in outcome for outcome in outcomes):
        raise SystemExit("The soak failed.")


if __name__ == "__main__":
    main()
