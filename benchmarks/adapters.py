"""Times plain decoding with a LoRA adapter on every layer, against the same engine without it.

python benchmarks/adapters.py [--target MODEL] [--rank 16] [--quantization NAME]
"""

import argparse
import os
import statistics
import tempfile
import time

os.environ |= {"VLLM_HOST_IP": "127.0.0.1", "VLLM_NO_USAGE_STATS": "1"}
os.environ.setdefault("VLLM_LOGGING_LEVEL", "ERROR")

import torch
from peft import LoraConfig, get_peft_model
from safetensors.torch import save_file
from transformers import AutoConfig, AutoModelForCausalLM
from vllm import LLM, SamplingParams
from vllm.lora.request import LoRARequest

ROUNDS, NUM_TOKENS = 5, 16


def save_random_adapter(target: str, rank: int, folder: str) -> None:
    with torch.device("meta"):
        model = AutoModelForCausalLM.from_config(AutoConfig.from_pretrained(target))
        model = get_peft_model(model, LoraConfig(r=rank, target_modules="all-linear"))
    model.active_peft_config.save_pretrained(folder)
    factors = {name: it.shape for name, it in model.named_parameters() if "lora_" in name}
    tensors = {name.replace(".default", ""): torch.randn(it) / 100 for name, it in factors.items()}
    save_file(tensors, f"{folder}/adapter_model.safetensors")


def seconds_a_step(llm: LLM, adapter: LoRARequest | None, count: int) -> float:
    core, times = llm.llm_engine, []
    params = SamplingParams(temperature=0, max_tokens=NUM_TOKENS, ignore_eos=True)
    for index in range(count):
        core.add_request(str(index), {"prompt_token_ids": [9 + index] * 8}, params, None, adapter)
    while core.has_unfinished_requests():
        core.step()
        times.append(time.perf_counter())
    return (times[-1] - times[1]) / (len(times) - 2)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--target", default="HuggingFaceTB/SmolLM2-1.7B-Instruct")
    parser.add_argument("--rank", type=int, default=16)
    parser.add_argument("--quantization", help="as vLLM takes it")
    args = parser.parse_args()
    settings = {"max_model_len": 256, "max_num_seqs": 4, "quantization": args.quantization}
    llm = LLM(args.target, enable_lora=True, max_lora_rank=args.rank, **settings)
    with tempfile.TemporaryDirectory() as folder:
        save_random_adapter(args.target, args.rank, folder)
        sides = None, LoRARequest("random", 1, folder)
        for count in (1, 4):
            rounds = [[seconds_a_step(llm, it, count) for it in sides] for _ in range(ROUNDS)]
            plain, adapted = map(statistics.median, zip(*rounds, strict=True))
            print(
                f"{count} at once: a step takes {1e3 * plain:.1f} ms, and {1e3 * adapted:.1f} ms "
                f"with the adapter, which keeps {plain / adapted:.1%} of the speed"
            )


if __name__ == "__main__":
    main()
