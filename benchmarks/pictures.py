"""Times SmolVLM's first token for a picture, against transformers in float32.

    python benchmarks/pictures.py [--edge 1024]

Each side's time includes its processor. A picture is cut into tiles of 512 pixels, and each round
has a new one, so nothing is cached.
"""

import argparse
import os
import statistics
import time

os.environ |= {"VLLM_HOST_IP": "127.0.0.1", "VLLM_NO_USAGE_STATS": "1"}
os.environ.setdefault("VLLM_LOGGING_LEVEL", "ERROR")

import numpy as np
import torch
from PIL import Image
from transformers import AutoModelForImageTextToText, AutoProcessor
from vllm import LLM, SamplingParams

MODEL = "HuggingFaceTB/SmolVLM-256M-Instruct"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--edge", type=int, default=1024, help="a picture's longest, in pixels")
    parser.add_argument("--rounds", type=int, default=3)
    args = parser.parse_args()
    settings = {"size": {"longest_edge": args.edge}}
    llm = LLM(MODEL, max_model_len=2048, max_num_seqs=1, mm_processor_kwargs=settings)
    # On CPUs without bfloat16 instructions, torch is far faster in float32.
    peer = AutoModelForImageTextToText.from_pretrained(MODEL, dtype=torch.float32)
    processor = AutoProcessor.from_pretrained(MODEL)
    content = [{"type": "image"}, {"type": "text", "text": "What is this?"}]
    message = {"role": "user", "content": content}
    text = processor.apply_chat_template([message], add_generation_prompt=True)

    def by_volley(picture: Image.Image) -> None:
        prompt = {"prompt": text, "multi_modal_data": {"image": picture}}
        llm.generate(prompt, SamplingParams(temperature=0, max_tokens=1), use_tqdm=False)

    def by_transformers(picture: Image.Image) -> None:
        inputs = processor(text=text, images=[picture], return_tensors="pt", **settings)
        peer.generate(**inputs, max_new_tokens=1, do_sample=False)

    times: dict[object, list[float]] = {by_volley: [], by_transformers: []}
    for seed in range(args.rounds):
        pixels = np.random.default_rng(seed).integers(256, size=(480, 640, 3), dtype=np.uint8)
        for read in (by_volley, by_transformers):
            started = time.perf_counter()
            read(Image.fromarray(pixels))
            times[read].append(time.perf_counter() - started)
    ours, theirs = map(statistics.median, times.values())
    print(f"Volley {ours:.2f} s, transformers {theirs:.2f} s: {theirs / ours:.2f} times as fast")


if __name__ == "__main__":
    main()
