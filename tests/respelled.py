"""Tiny models whose tokenizers have the same texts, in other orders and spellings."""

import json
import random
from pathlib import Path

import torch
from safetensors.torch import load_file, save_file
from tokenizers import Tokenizer, decoders, pre_tokenizers
from tokenizers.models import BPE
from transformers import PreTrainedTokenizerFast
from transformers.convert_slow_tokenizer import bytes_to_unicode

from tests.models import TINY_VOCAB, make_tiny

BYTE_LEVEL, SENTENCEPIECE = "byte-level", "SentencePiece"
ENDS = {BYTE_LEVEL: "<|im_end|>", SENTENCEPIECE: "</s>"}
# Other scripts, an emoji, and bytes that are not valid UTF-8. The last token is special.
TEXTS = [*map(str.encode, [" ", "\n", " the", "я", " 世界", "😀"]), b"\xff", b"\xf0", b"\x9f"]
TEXTS += [bytes([ord("A") + it]) for it in range(TINY_VOCAB - 1 - len(TEXTS))]

# Another tokenizer's, whose last tokens take several of those.
LONGER = [*TEXTS[:-4], b"AB", b"CDE", b"FF", b"GH"]


def spell(text, style):
    if style == BYTE_LEVEL:
        return "".join(map(bytes_to_unicode().get, text))
    return (
        f"<0x{text[0]:02X}>"
        if text[0] > 127 and len(text) == 1
        else text.decode().replace(" ", "▁")
    )


def make_tokenizer(names, style, **special):
    tokenizer = Tokenizer(BPE({name: it for it, name in enumerate(names)}, []))
    if style == BYTE_LEVEL:
        tokenizer.pre_tokenizer, tokenizer.decoder = (
            pre_tokenizers.ByteLevel(),
            decoders.ByteLevel(),
        )
    else:
        steps = decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse()
        tokenizer.decoder = decoders.Sequence(list(steps))
    return PreTrainedTokenizerFast(tokenizer_object=tokenizer, **special)


def add_tokenizer(folder, style=BYTE_LEVEL, order=range(TINY_VOCAB), texts=TEXTS):
    names = [*(spell(it, style) for it in texts), ENDS[style]]
    make_tokenizer([names[it] for it in order], style, eos_token=ENDS[style]).save_pretrained(
        folder
    )
    return str(folder)


def shuffled(source, folder, style=SENTENCEPIECE):
    """The same function of the text as `source`, with every token under another id."""
    order = random.Random(0).sample(range(TINY_VOCAB), TINY_VOCAB)
    Path(folder).mkdir(parents=True)
    weights = load_file(Path(source, "model.safetensors"))
    for name in weights:
        if "embed_tokens" in name or "lm_head" in name:
            weights[name] = weights[name][torch.tensor(order)]
    save_file(weights, Path(folder, "model.safetensors"), {"format": "pt"})
    config = json.loads(Path(source, "config.json").read_text())
    if "pard_token" in config:
        config["pard_token"] = order.index(config["pard_token"])
    Path(folder, "config.json").write_text(json.dumps(config))
    return add_tokenizer(folder, style, order)


def pair(folder, make_drafter):
    """A tiny target, a drafter with its tokenizer, and the path of the same with another."""
    target = add_tokenizer(make_tiny(folder / "target"))
    drafter = make_drafter(folder / "same", target)
    return target, drafter, shuffled(drafter.path, folder / "other")
