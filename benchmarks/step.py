"""A plain decoding step against the time to read the weights, and against one that verifies drafts.

    python benchmarks/step.py [--target TARGET | --qwen3-5] [--tokens 6] [--rounds 20]

The three take turns. N-gram drafting fills the further tokens, since it costs next to nothing.
"""

import argparse
import os
import statistics
import tempfile
import time

os.environ |= {"VLLM_HOST_IP": "127.0.0.1", "VLLM_NO_USAGE_STATS": "1"}
os.environ.setdefault("VLLM_LOGGING_LEVEL", "ERROR")

import torch
from transformers import AutoConfig, AutoModelForCausalLM

from vllm_volley.bench.measure import Engine
from vllm_volley.ops.cpu.memory import allocate_together

PROMPT = list(range(1000, 1040))
QWEN3_5_2B = {
    "architectures": ["Qwen3_5ForCausalLM"],
    "dtype": "bfloat16",
    "vocab_size": 248320,
    "tie_word_embeddings": True,
    "hidden_size": 2048,
    "intermediate_size": 6144,
    "num_hidden_layers": 24,
    "full_attention_interval": 4,
    "num_attention_heads": 8,
    "num_key_value_heads": 2,
    "head_dim": 256,
    "linear_num_key_heads": 16,
    "linear_num_value_heads": 16,
    "linear_key_head_dim": 128,
    "linear_value_head_dim": 128,
}


def read_rate(memory: torch.Tensor) -> float:
    """Bytes a second, by the faster of one stream a thread and two."""
    seconds = []
    for read in (memory.sum, lambda: torch.dot(*memory.chunk(2))):
        started = time.perf_counter()
        read()
        seconds.append(time.perf_counter() - started)
    return memory.nbytes / min(seconds)


def weight_bytes(target: str) -> int:
    """In 16 bits. A tied LM head counts once, since a step reads few of the embeddings."""
    with torch.device("meta"):
        return (
            2
            * AutoModelForCausalLM.from_config(AutoConfig.from_pretrained(target)).num_parameters()
        )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--target", default="HuggingFaceTB/SmolLM2-1.7B-Instruct")
    parser.add_argument("--qwen3-5", action="store_true", help="dummy weights of the 2B's shape")
    parser.add_argument("--tokens", type=int, default=6)
    parser.add_argument("--rounds", type=int, default=20)
    args = parser.parse_args()
    spec = {"method": "volley", "speculator_options": {"adaptive": False}}
    spec["num_speculative_tokens"] = args.tokens - 1
    settings: dict[str, object] = {
        "max_model_len": 2048,
        "max_num_seqs": 1,
        "skip_tokenizer_init": True,
    }
    with tempfile.TemporaryDirectory() as folder:
        if args.qwen3_5:
            AutoConfig.for_model("qwen3_5_text", **QWEN3_5_2B).save_pretrained(folder)
            args.target, settings["load_format"] = folder, "dummy"
        engine, size = Engine(args.target, spec, **settings), weight_bytes(args.target)
    memory = allocate_together([(1 << 29,)], torch.float32)[0].uniform_()

    def step_seconds(switch: str) -> float:
        (reply,) = engine.run([PROMPT], 16, switch)
        return (reply.last_seconds - reply.first_seconds) / (reply.num_steps - 1)

    rounds = []
    for _ in range(args.rounds):
        rate, one, several = read_rate(memory), step_seconds("off"), step_seconds("on")
        rounds.append((rate, one, size / rate / one, several / one))
    engine.close()
    rate, one, share, ratio = map(statistics.median, zip(*rounds, strict=True))
    print(f"torch reads {rate / 1e9:.1f} GB/s")
    print(f"a plain step takes {one * 1e3:.0f} ms, and reads the weights at {share:.0%} of that")
    print(f"verifying {args.tokens} tokens takes {ratio:.2f}x as long")


if __name__ == "__main__":
    main()
