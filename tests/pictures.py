"""Tiny models that see, each with its processor, and what transformers makes of a picture."""

import functools
import string

import numpy as np
import torch
import transformers as hf
from PIL import Image
from safetensors.torch import load_file, save_file
from tokenizers import Tokenizer
from tokenizers.models import BPE

from tests import families
from tests.models import TINY

LINES = ["\n" * count for count in (1, 2, 3, 4)]
TEXTS = [*string.ascii_lowercase, " ", *LINES]
QWEN = "<|image_pad|>", "<|video_pad|>", "<|vision_start|>", "<|vision_end|>"
GEMMA = "<image_soft_token>", "<start_of_image>", "<end_of_image>"
MISTRAL = "[IMG]", "[IMG_BREAK]", "[IMG_END]"
FIRST = len(TEXTS)


def _tokenizer(special, names):
    merges = [("\n", "\n"), ("\n\n", "\n\n"), ("\n\n", "\n")]
    model = Tokenizer(BPE({text: index for index, text in enumerate(TEXTS)}, merges))
    model.add_special_tokens([*special, "<pad>"])
    named = dict(zip(names, special, strict=False))
    return hf.PreTrainedTokenizerFast(
        tokenizer_object=model, extra_special_tokens=named, pad_token="<pad>"
    )


def _qwen(model_type, text, eyes):
    sizes = {"patch_size": 4, "merge_size": 2, "temporal_patch_size": 2}
    sizes["size"] = {"shortest_edge": 64, "longest_edge": 2048}
    processor = hf.Qwen3VLProcessor(
        hf.Qwen2VLImageProcessor(**sizes),
        _tokenizer(QWEN, ("image_token", "video_token")),
        hf.Qwen3VLVideoProcessor(**sizes),
    )
    names = "image", "video", "vision_start", "vision_end"
    config = {f"{name}_token_id": FIRST + index for index, name in enumerate(names)}
    config |= {"text_config": text, "vision_config": families.QWEN_EYES | {"patch_size": 4} | eyes}
    return model_type, config, processor, QWEN[2] + QWEN[0] + QWEN[3]


def _gemma():
    tokenizer = _tokenizer(GEMMA, ("image_token", "boi_token", "eoi_token"))
    images = hf.Gemma3ImageProcessor(size={"height": 32, "width": 32})
    names = "image", "boi", "eoi"
    config = {f"{name}_token_index": FIRST + index for index, name in enumerate(names)}
    config |= {"text_config": families.GEMMA3, "mm_tokens_per_image": 16}
    config["vision_config"] = families.EYES | {"patch_size": 4, "vision_use_head": False}
    return "gemma3", config, hf.Gemma3Processor(images, tokenizer, image_seq_length=16), GEMMA[1]


def _mistral():
    images = hf.PixtralImageProcessor(
        size={"longest_edge": 32}, patch_size={"height": 4, "width": 4}
    )
    processor = hf.PixtralProcessor(images, _tokenizer(MISTRAL, ()), 4, spatial_merge_size=2)
    config = {"image_token_index": FIRST, "tie_word_embeddings": False}
    config["text_config"] = {"model_type": "mistral", "sliding_window": None}
    config["vision_config"] = families.EYES | {"patch_size": 4}
    return "mistral3", config, processor, MISTRAL[0]


AXES = families.M_ROPE | {"partial_rotary_factor": 1.0, "mrope_section": [6, 5, 5]}
# In 16 bits a router's near tie may swap an expert, so each row takes them all.
ALL_EXPERTS = families.EXPERTS | {"num_experts_per_tok": 4}
SIGHTED = {
    "Qwen3-VL": lambda: _qwen(
        "qwen3_vl",
        {"head_dim": 32, "rope_parameters": AXES},
        {"depth": 2, "deepstack_visual_indexes": [0]},
    ),
    "Qwen3.5": lambda: _qwen("qwen3_5", families.QWEN3_5, {}),
    "Qwen3.5 with experts": lambda: _qwen("qwen3_5_moe", families.QWEN3_5 | ALL_EXPERTS, {}),
    "Gemma 3": _gemma,
    "Mistral 3": _mistral,
}


def make(folder, family):
    """Returns the checkpoint, and what stands for a picture in its prompts."""
    model_type, config, processor, placeholder = SIGHTED[family]()
    config["text_config"] = TINY | config["text_config"]
    torch.manual_seed(0)
    model = hf.AutoModelForImageTextToText.from_config(
        hf.AutoConfig.for_model(model_type, **config)
    )
    with torch.no_grad():
        for name, weight in model.named_parameters():
            if weight.ndim == 1 or "vis" in name or "projector" in name:
                weight += 0.1 * torch.randn_like(weight)
    model.save_pretrained(folder)
    processor.save_pretrained(folder)
    if family == "Gemma 3":  # As it is published. transformers now saves it without this level.
        tensors = load_file(file := f"{folder}/model.safetensors")
        names = (it.replace("vision_tower.", "vision_tower.vision_model.") for it in tensors)
        save_file(dict(zip(names, tensors.values(), strict=True)), file, {"format": "pt"})
    return str(folder), placeholder


def picture(seed, width=32, height=24):
    return Image.fromarray(
        np.random.default_rng(seed).integers(256, size=(height, width, 3), dtype="B")
    )


def prompts(placeholder):
    """The first two differ only in their pictures."""
    texts = [f"what is in {placeholder} and where was it taken"] * 2
    texts += [f"{placeholder} or {placeholder} which", "no picture at all is in this prompt"]
    shown = [picture(0)], [picture(1)], [picture(2, 16, 32), picture(0)], []
    return [
        {"prompt": text} | ({"multi_modal_data": {"image": images}} if images else {})
        for text, images in zip(texts, shown, strict=True)
    ]


@functools.lru_cache(maxsize=1)
def _load(model):
    loaded = hf.AutoModelForImageTextToText.from_pretrained(
        model, dtype=torch.float32, attn_implementation="eager"
    )
    return loaded.eval(), hf.AutoProcessor.from_pretrained(model)


@torch.no_grad()
def score_errors(model, prompts, results, **settings):
    """How far each log-probability in results with `logprobs` is from transformers'."""
    (loaded, processor), errors = _load(model), []
    for prompt, result in zip(prompts, results, strict=True):
        images = prompt.get("multi_modal_data", {}).get("image")
        inputs = processor(text=prompt["prompt"], images=images, return_tensors="pt", **settings)
        (output,), known = result.outputs, inputs["input_ids"].shape[1]
        assert inputs["input_ids"][0].tolist() == result.prompt_token_ids
        tokens = output.token_ids
        forced = loaded.generate(
            **inputs,
            do_sample=False,
            max_new_tokens=len(tokens),
            prefix_allowed_tokens_fn=lambda _, text: [tokens[len(text) - known]],  # noqa: B023
            eos_token_id=None,
            output_logits=True,
            return_dict_in_generate=True,
        )
        for logits, scores in zip(forced.logits, output.logprobs, strict=True):
            expected = logits[0].log_softmax(-1)
            errors += [abs(float(expected[token]) - it.logprob) for token, it in scores.items()]
    return torch.tensor(errors)
