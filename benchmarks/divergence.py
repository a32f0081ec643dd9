"""How far quantizing at load moves a model's predictions, beside llama.cpp's formats.

    python benchmarks/divergence.py TEXT_FILE [--target TARGET] [--gguf FILE ...]

The reference is the checkpoint's own weights, computed in float32. Each figure is the mean KL
divergence from it over the same tokens. `--gguf` needs llama-cpp-python.
"""

import argparse
import multiprocessing
import os
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import Any

os.environ |= {"VLLM_HOST_IP": "127.0.0.1", "VLLM_NO_USAGE_STATS": "1"}
os.environ["VLLM_ENABLE_V1_MULTIPROCESSING"] = "0"  # The logits can then be read in this process.
os.environ.setdefault("VLLM_LOGGING_LEVEL", "ERROR")

import numpy as np
import torch
from transformers import AutoTokenizer
from vllm import LLM, SamplingParams

FLAGS: dict[str, dict[str, Any]] = {
    "unquantized": {},
    "int8": {"quantization": "int8_per_channel_weight_only"},
    **{
        name: {"quantization_config": {"linear": name, "moe": name}}
        for name in ("int8_per_group_32", "int4_per_group_32", "int4_per_group_32_asym")
    },
}


def volley(target: str, flags: dict[str, Any], passages: list[list[int]]) -> np.ndarray:
    llm = LLM(target, max_model_len=len(passages[0]) + 1, max_num_seqs=1, **flags)
    model, states = llm.llm_engine.model_executor.driver_worker.get_model(), []
    model.register_forward_hook(lambda _, __, hidden: states.append(hidden.clone()))
    for tokens in passages:
        llm.generate({"prompt_token_ids": tokens}, SamplingParams(max_tokens=1), use_tqdm=False)
    return model.compute_logits(torch.cat(states)).float().numpy()


def llama_cpp(file: str, passages: list[list[int]]) -> np.ndarray:
    from llama_cpp import Llama

    threads = dict.fromkeys(("n_threads", "n_threads_batch"), torch.get_num_threads())
    model, logits = (
        Llama(file, n_ctx=len(passages[0]), logits_all=True, verbose=False, **threads),
        [],
    )
    for tokens in passages:
        model.reset()
        model.eval(tokens)
        logits.append(model.scores[: len(tokens)].copy())
    return np.concatenate(logits)


def log_probabilities(function: Callable[..., np.ndarray], *arguments: Any) -> np.ndarray:
    """In a process of its own, which gives its memory back."""
    with ProcessPoolExecutor(1, multiprocessing.get_context("fork")) as process:
        logits = process.submit(function, *arguments).result()
    # In NumPy, since torch's threads would not survive the next fork.
    logits -= logits.max(1, keepdims=True)
    return logits - np.log(np.exp(logits).sum(1, keepdims=True))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("text", type=Path)
    parser.add_argument("--target", default="HuggingFaceTB/SmolLM2-1.7B-Instruct")
    parser.add_argument("--formats", nargs="*", default=list(FLAGS), choices=FLAGS)
    parser.add_argument("--gguf", nargs="*", default=[])
    parser.add_argument("--passages", type=int, default=8)
    parser.add_argument("--length", type=int, default=256)
    args = parser.parse_args()
    tokens = AutoTokenizer.from_pretrained(args.target).encode(args.text.read_text())
    starts = np.linspace(0, len(tokens) - args.length, args.passages, dtype=int)
    passages = [tokens[start : start + args.length] for start in starts]

    reference = log_probabilities(volley, args.target, {"dtype": "float32"}, passages)
    jobs: dict[str, Any] = {Path(file).name: (llama_cpp, file) for file in args.gguf}
    jobs |= {name: (volley, args.target, FLAGS[name]) for name in args.formats}
    print(f"{len(reference)} tokens. The error is the standard one, over passages.")
    for name, job in jobs.items():
        found = log_probabilities(*job, passages)
        each = (np.exp(reference) * (reference - found)).sum(1).reshape(len(passages), -1).mean(1)
        error, same = each.std(ddof=1) / len(each) ** 0.5, reference.argmax(1) == found.argmax(1)
        print(
            f"{name:24} {each.mean():.5f} ± {error:.5f}, same best token {same.mean():.1%}",
            flush=True,
        )


if __name__ == "__main__":
    main()
