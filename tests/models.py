"""Checkpoints for tests: the real ones by name, and tiny ones made on the spot."""

import functools
import os

import torch
from tokenizers import Tokenizer, decoders, pre_tokenizers
from tokenizers.models import BPE, WordLevel
from transformers import AutoConfig, AutoModelForCausalLM, AutoTokenizer, PreTrainedTokenizerFast

SMOLLM = "HuggingFaceTB/SmolLM2-135M-Instruct"
GPT2 = "openai-community/gpt2"
DISTILGPT2 = "distilbert/distilgpt2"
GRANITE = "ibm-granite/granite-3.1-1b-a400m-instruct"

ON_CPU = os.environ.get("VOLLEY_BACKEND") not in ("cuda", "ascend", "vllm-ascend")
TINY_VOCAB = 40
TINY = {
    "vocab_size": TINY_VOCAB,
    "hidden_size": 72,
    "intermediate_size": 136,
    "num_hidden_layers": 3,
    "num_attention_heads": 6,
    "num_key_value_heads": 2,
    "head_dim": 24 if ON_CPU else 32,  # A GPU's attention kernels take no smaller.
    "max_position_embeddings": 256,
    "initializer_range": 0.1,
    "bos_token_id": None,
    "eos_token_id": None,
    "pad_token_id": None,
}

# A dense layer, then two with routed and shared experts. Accelerators take only these MLA sizes.
DEEPSEEK = {
    "model_type": "deepseek_v2",
    "num_attention_heads": 4,
    "num_key_value_heads": 4,
    "first_k_dense_replace": 1,
    "moe_intermediate_size": 64,
    "n_routed_experts": 8,
    "n_shared_experts": 2,
    "num_experts_per_tok": 3,
    "topk_method": "group_limited_greedy",
    "n_group": 4,
    "topk_group": 2,
    "routed_scaling_factor": 1.5,
    "q_lora_rank": 32,
    **dict(
        zip(
            ("kv_lora_rank", "qk_rope_head_dim", "head_dim", "qk_nope_head_dim", "v_head_dim"),
            (40, 8, 8, 16, 24) if ON_CPU else (512, 64, 64, 128, 128),
            strict=True,
        )
    ),
}
# GLM-4.5: ordinary attention, and the same experts.
GLM = {
    "model_type": "glm4_moe",
    "first_k_dense_replace": 1,
    "moe_intermediate_size": 64,
    "n_routed_experts": 4,
    "num_experts_per_tok": 2,
}


def inspect_models_in_this_process():
    """For fear of starting CUDA, vLLM spends ten seconds on a process for each model class."""
    from vllm.model_executor.models import registry

    registry._run_in_subprocess = lambda inspect: inspect()


@functools.cache
def fetch(name):
    """Downloads a model file by file. vLLM asks for a listing, which some mirrors do not give."""
    AutoTokenizer.from_pretrained(name)
    AutoModelForCausalLM.from_pretrained(name)
    return name


def make_tiny(folder, model_type="llama", noise=0.0, **config):
    """Saves a random model and returns its path. With noise, it is the same model, perturbed."""
    torch.manual_seed(0)
    model = AutoModelForCausalLM.from_config(AutoConfig.for_model(model_type, **TINY | config))
    with torch.no_grad():
        for name, weight in model.named_parameters():
            if weight.ndim == 1:  # Norms start at one and biases at zero, which would hide faults.
                weight += 0.1 * torch.randn_like(weight)
            elif "layers" in name:
                weight += noise * torch.randn_like(weight)
    model.save_pretrained(folder)
    return str(folder)


def add_tokenizer(folder, words=None, special=()):
    words = words or [f"w{i}" for i in range(TINY_VOCAB - 4)]
    vocabulary = WordLevel({word: i for i, word in enumerate(words)}, unk_token=words[0])
    splitter = Tokenizer(vocabulary)
    splitter.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    tokenizer = PreTrainedTokenizerFast(tokenizer_object=splitter)
    tokenizer.add_tokens(list(special), special_tokens=True)
    tokenizer.save_pretrained(folder)
    return folder


# A token for each character, where Ġ is a space. The one that is left ends the text.
CHARACTERS = 'ĠHWabcdefghilnorstuw0123456789{}[]":,.-'
END = len(CHARACTERS)


def add_characters(folder):
    """A tokenizer that can spell words and JSON."""
    tokenizer = Tokenizer(BPE({character: i for i, character in enumerate(CHARACTERS)}, []))
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    PreTrainedTokenizerFast(tokenizer_object=tokenizer, eos_token="<end>").save_pretrained(folder)
    return folder


def make_speaking(folder, **config):
    return make_tiny(add_characters(folder), eos_token_id=END, **config)
