"""What `gpu_check.py` asks of each engine. Every engine has a process, and these run in it."""

import json
import os
import random
import statistics
import time
from pathlib import Path
from types import SimpleNamespace
from typing import Any, NamedTuple

NUM_DRAFTS, PROMPT_LENGTH = 8, 32
# This process's engine, and the function that sets its K.
own = SimpleNamespace()


class Sizes(NamedTuple):
    target: dict[str, Any]
    drafter: dict[str, Any]
    kv_cache_bytes: int
    concurrencies: tuple[int, ...]
    num_steps: int
    on_gpu: bool


def _qwen3(width: int, inner: int, depth: int, heads: int, **more: Any) -> dict[str, Any]:
    sizes = {"hidden_size": width, "intermediate_size": inner, "num_hidden_layers": depth}
    sizes |= {"num_attention_heads": heads, "num_key_value_heads": 8, "head_dim": 128}
    names = {"architectures": ["Qwen3ForCausalLM"], "model_type": "qwen3", "dtype": "bfloat16"}
    return names | sizes | {"vocab_size": 151936, "max_position_embeddings": 2048} | more


# The shapes of Qwen3-8B and Qwen3-0.6B.
REAL = Sizes(
    _qwen3(4096, 12288, 36, 32),
    _qwen3(1024, 3072, 28, 16, tie_word_embeddings=True),
    kv_cache_bytes=8 << 30,
    concurrencies=(1, 16, 48, 128),  # At K = 8, the last has more tokens than any graph.
    num_steps=20,
    on_gpu=True,
)
SMALL = Sizes(
    _qwen3(64, 128, 8, 8, head_dim=16, vocab_size=512),
    _qwen3(32, 64, 1, 8, head_dim=16, vocab_size=512),
    kv_cache_bytes=1 << 26,
    concurrencies=(1, 4),
    num_steps=3,
    on_gpu=False,
)


def _steering(folder: Path) -> Any:
    from tests.e2e import scripted

    return scripted.use(SimpleNamespace(setattr=setattr), folder)


# A request's tokens, and the log-probability of each.
Answer = tuple[list[int], list[float]]


def save_speaker(folder: Path, sizes: Sizes) -> None:
    """Random weights give a flat distribution, so its samples show the smallest differences."""
    from tests.models import make_tiny

    shape = {key: it for key, it in sizes.drafter.items() if key not in ("architectures", "dtype")}
    small = {"num_hidden_layers": 2, "vocab_size": 512, "initializer_range": 0.03}
    make_tiny(folder / "speaker", **shape | small)


def sample(folder: Path, is_invariant: bool, lengths: tuple[int, ...]) -> list[list[Answer]]:
    """The answers at each K. With none, plain decoding's in one batch and in batches of 3."""
    os.environ["VLLM_BATCH_INVARIANT"] = str(int(is_invariant))
    from vllm import LLM, SamplingParams

    from tests.e2e import engines

    (own_folder := folder / f"{is_invariant}-{lengths}").mkdir()
    model, steer = str(folder / "speaker"), _steering(own_folder)
    spec: dict[str, Any] = {
        "method": "volley",
        "model": model,
        "num_speculative_tokens": max(lengths, default=0),
    }
    spec["speculator_options"] = {"single_tenant": False}  # Or it would copy its earlier answers.
    llm = LLM(
        model,
        speculative_config=spec if lengths else None,
        skip_tokenizer_init=True,
        dtype="bfloat16",
        enable_prefix_caching=False,
        max_num_seqs=12,
        max_num_batched_tokens=256,
        gpu_memory_utilization=0.05,
        kv_cache_memory_bytes=1 << 27,
        disable_log_stats=False,
    )
    prompts = engines.tiny_prompts(range(1, 120, 10))
    params = [SamplingParams(seed=seed, max_tokens=48, logprobs=0) for seed in range(len(prompts))]

    def answers(size: int) -> list[Answer]:
        batches = (slice(start, start + size) for start in range(0, len(prompts), size))
        results = (
            it for part in batches for it in engines.generate(llm, prompts[part], params[part])
        )
        return [
            (
                list(it.token_ids),
                [row[token].logprob for token, row in zip(it.token_ids, it.logprobs, strict=True)],
            )
            for (it,) in (result.outputs for result in results)
        ]

    if not lengths:
        return [answers(len(prompts)), answers(3)]
    found = []
    for k in lengths:
        steer(k)
        found.append(answers(len(prompts)))
    if engines.acceptance(llm) < 0.5:
        raise RuntimeError("Most drafts were rejected, so the texts would prove little.")
    return found


def agreement(expected: list[Answer], found: list[Answer]) -> tuple[int, float]:
    """How many texts are equal, and the largest difference in log-probability before any parts."""
    num_same, error = 0, 0.0
    for (tokens, scores), (other_tokens, other_scores) in zip(expected, found, strict=True):
        num_same += tokens == other_tokens
        for a, b, score, other in zip(tokens, other_tokens, scores, other_scores, strict=False):
            if a != b:
                break
            error = max(error, abs(score - other))
    return num_same, error


def train(kind: str, folder: Path) -> None:
    """Teaches a tiny target and its drafter to count, so that the right answers are known."""
    import torch

    from tests.e2e import counting
    from tests.models import add_characters

    torch.set_num_threads(1)
    target, spec = counting.make(kind, folder)
    add_characters(target)
    (folder / "spec.json").write_text(json.dumps(spec))


def count(folder: Path, sizes: Sizes, *, alone: bool = False) -> tuple[int, float, int]:
    """The wrong answers, the share of drafts accepted while K changes, and the longest step."""
    os.environ["VLLM_GPU_SYNC_CHECK"] = "error"
    from vllm import LLM, SamplingParams

    from tests.e2e import counting, engines, known_text, scripted

    # Each length for long enough to replay its own graphs, and then a change in every step.
    _steering(folder)(*[NUM_DRAFTS] * 3, 4, 4, 4, 2, 2, 2, *scripted.VARIED)
    spec = json.loads((folder / "spec.json").read_text())
    spec.setdefault("speculator_options", {})["single_tenant"] = False
    llm = LLM(
        str(folder / "target"),
        speculative_config=spec,
        dtype="bfloat16",
        max_num_seqs=12,
        max_num_batched_tokens=256,
        gpu_memory_utilization=0.05,
        kv_cache_memory_bytes=None if alone and sizes.on_gpu else 1 << 26,
        disable_log_stats=False,
    )
    config = llm.llm_engine.vllm_config
    compilation, scheduling = config.compilation_config, config.scheduler_config
    if sizes.on_gpu and not (
        compilation.mode and compilation.cudagraph_mode and scheduling.async_scheduling
    ):
        raise RuntimeError("vLLM has turned off torch.compile, graphs or async scheduling.")
    prompts, answers = counting.prompts_and_answers()
    # The target is so sure that sampling this cold gives the same text, by another path.
    params = [
        SamplingParams(
            temperature=0.05 * (index % 2),
            max_tokens=len(answer),
            extra_args={"volley": "on" if index % 8 else "off"},
        )
        for index, answer in enumerate(answers)
    ]
    found = engines.tokens_of(engines.generate(llm, prompts, params))
    accepted, verified = (engines.by_source(llm, it) for it in ("accepted", "verified"))
    source = "drafter" if verified["drafter"] else "repeats"
    num_wrong = sum(a != b for a, b in zip(found, answers, strict=True))
    return num_wrong, accepted[source] / verified[source], known_text.check(llm)


def start(name: str, folder: Path, sizes: Sizes) -> tuple[float, int | None]:
    """Starts on dummy weights, with nothing compiled yet. Returns its seconds and graph memory."""
    import torch
    from vllm import LLM, EngineArgs
    from vllm.v1.worker.gpu.model_runner import GPUModelRunner

    drafter: dict[str, Any] = sizes.drafter | ({"pard_token": 0} if name == "parallel" else {})
    if "eagle3" in name:  # One of the target's layers, as its authors publish it.
        drafter = sizes.target | {
            "architectures": ["LlamaForCausalLMEagle3"],
            "model_type": "llama",
        }
        drafter |= {"num_hidden_layers": 1, "draft_vocab_size": min(drafter["vocab_size"], 32000)}
    for model, config in (("target", sizes.target), ("drafter", drafter)):
        (folder / model).mkdir(parents=True)
        (folder / model / "config.json").write_text(json.dumps(config))
    spec = {"model": str(folder / "drafter"), "num_speculative_tokens": NUM_DRAFTS}
    spec["method"] = {"draft_model": "draft_model", "vllm_eagle3": "eagle3"}.get(name, "volley")
    own.sizes, own.steer, graph_bytes = sizes, _steering(folder), []
    capture = GPUModelRunner.capture_model

    def measured(*args: Any, **kwargs: Any) -> Any:
        """vLLM's own figure is the device's, on which another engine is starting."""
        torch.cuda.empty_cache()
        before = torch.cuda.memory_reserved()
        result = capture(*args, **kwargs)
        graph_bytes.append(torch.cuda.memory_reserved() - before)
        return result

    GPUModelRunner.capture_model = measured
    # vLLM inspects a model's class only once on a machine, so that stays out of the time.
    EngineArgs(str(folder / "target"), skip_tokenizer_init=True).create_model_config()
    os.environ["VLLM_CACHE_ROOT"] = str(folder / "cache")
    started = time.perf_counter()
    own.llm = LLM(
        str(folder / "target"),
        speculative_config=None if name == "plain" else spec,
        load_format="dummy",
        skip_tokenizer_init=True,
        gpu_memory_utilization=0.3,
        kv_cache_memory_bytes=sizes.kv_cache_bytes,
        worker_extension_cls="drafting.DraftTimer",
    )
    return time.perf_counter() - started, graph_bytes[-1] if graph_bytes else None


def _queue(load: int, num_tokens: int) -> list[str]:
    from vllm import SamplingParams

    # Without the penalty dummy weights repeat themselves, which would be easy to draft.
    params = SamplingParams(
        temperature=0, presence_penalty=2, max_tokens=num_tokens, ignore_eos=True
    )
    for index in range(load):
        prompt = random.choices(range(own.sizes.target["vocab_size"]), k=PROMPT_LENGTH)
        own.llm.llm_engine.add_request(str(index), {"prompt_token_ids": prompt}, params)
    return [str(index) for index in range(load)]


def time_tokens(load: int) -> dict[str, float]:
    """Seconds a token for a whole batch, at the planner's own K. Dummy weights draft badly."""
    from tests.e2e import scripted

    own.steer(scripted.CLOCK)
    core, num_tokens = own.llm.llm_engine, 6 * own.sizes.num_steps
    _queue(load, num_tokens)
    started = time.perf_counter()
    while core.has_unfinished_requests():
        core.step()
    return {"token": (time.perf_counter() - started) / (load * num_tokens)}


def time_steps(load: int) -> dict[str, float]:
    """Seconds for a step of NUM_DRAFTS drafts, and for its drafting alone."""
    llm, core = own.llm, own.llm.llm_engine

    def seconds_a_step() -> float:
        started = time.perf_counter()
        for _ in range(own.sizes.num_steps):
            core.step()
        return (time.perf_counter() - started) / own.sizes.num_steps

    own.steer(NUM_DRAFTS)
    names = _queue(load, 1024)
    seconds_a_step()  # The prompts.
    times = {"step": seconds_a_step()}
    if core.vllm_config.speculative_config:  # Apart from the steps, since it waits for the device.
        llm.collective_rpc("take_draft_times")
        seconds_a_step()
        times["draft"] = statistics.median(llm.collective_rpc("take_draft_times")[0])
        llm.collective_rpc("stop_timing_drafts")
    core.abort_request(names)
    return times
