"""Checkpoints as they are published: each gives the right scores, or is refused with its cause."""

import json
import re
import shlex
import shutil
from functools import partial
from pathlib import Path

import pytest
import torch
from safetensors.torch import save_file
from vllm import EngineArgs

from tests import families, quantized
from tests.e2e.engines import cpu_only, generate, greedy, tiny_engine, tokens_of
from tests.e2e.singlecard.test_damaged import load, rewrite, tensors_in
from tests.e2e.singlecard.test_quantized import PROMPTS, check_scores
from tests.e2e.test_doctor import failures, make
from tests.kernels.builds import ROOT
from tests.models import GLM, TINY, make_tiny
from tests.quantized import DENSE, edit_config, gptq, preset
from vllm_volley import runtime

pytestmark = cpu_only


def scored(model, **arguments):
    with tiny_engine(model, **arguments) as llm:
        return generate(llm, PROMPTS, greedy(12, logprobs=5))


def by_layer(writers, merge):
    """A writer whose layers take the first of `writers` that their names match, or stay floats."""

    def write(layers):
        tensors, configs, left = {}, [], dict(layers)
        for pattern, writer in writers.items():
            own = {name: left.pop(name) for name in list(left) if re.search(pattern, name)}
            if writer is None:
                tensors |= {f"{name}.weight": layer.weight.data for name, layer in own.items()}
            else:
                written, config = writer(own)
                tensors, configs = tensors | written, [*configs, config]
        return tensors, merge(*configs)

    return write


def with_config(writer, **changes):
    return by_layer({"": writer}, lambda config: config | changes)


def groups_by_target(narrow, wide):
    (some,) = narrow["config_groups"].values()
    groups = wide["config_groups"] | {"some": some | {"targets": ["re:.*down_proj"]}}
    return wide | {"config_groups": groups}


GPTQ_RULES = {"-:.*k_proj": {"bits": 16}, ".*1.mlp.up_proj": False, "+:.*down_proj": {"sym": False}}
FLOAT_LAYERS = {"k_proj|1.mlp.up_proj": None}
ASYMMETRIC = partial(gptq, symmetric=False)
CHECKPOINTS = {
    "GPTQ with a rule for each layer, and floats fused with quantized matrices": by_layer(
        FLOAT_LAYERS | {"down_proj": ASYMMETRIC, "": gptq},
        lambda _, config: config | {"dynamic": GPTQ_RULES},
    ),
    "GPTQ that is wrongly called symmetric": with_config(ASYMMETRIC, sym=True),
    "compressed-tensors with a group for each layer": by_layer(
        {"down_proj": preset("W4A16", weights={"group_size": 192}), "": preset("W4A16")},
        groups_by_target,
    ),
    "FP8 with its format in full": with_config(quantized.fp8, fmt="float8_e4m3fn"),
    "compressed-tensors with dense sparsity": with_config(
        preset("W8A16"), sparsity_config={"format": "dense", "sparsity_structure": "2:4"}
    ),
}


@pytest.mark.parametrize("kind", CHECKPOINTS)
def test_each_layer_is_read_by_its_own_rule(kind, tmp_path, monkeypatch):
    monkeypatch.setitem(quantized.WRITERS, kind, CHECKPOINTS[kind])
    model, floats = quantized.make(tmp_path, kind)
    check_scores(floats, scored(model), is_narrow=not re.search("FP8|sparsity", kind))


def test_a_checkpoint_that_quantizes_only_its_kv_cache_has_ordinary_weights(tmp_path):
    cache = {"num_bits": 8, "type": "float", "strategy": "tensor", "dynamic": False}
    config = {"quant_method": "compressed-tensors", "format": "dense", "kv_cache_scheme": cache}
    floats = make_tiny(tmp_path / "floats")
    edit_config(
        model := str(shutil.copytree(floats, tmp_path / "model")), quantization_config=config
    )
    scales = {f"model.layers.0.self_attn.{it}_scale": torch.ones(1) for it in "kv"}
    rewrite(model, tensors_in(model), **scales)
    check_scores(floats, scored(model), is_narrow=False)


MISTRAL_NAMES = {
    "model.embed_tokens": "tok_embeddings",
    "lm_head": "output",
    "model.": "",
    "input_layernorm": "attention_norm",
    "post_attention_layernorm": "ffn_norm",
    **{f"self_attn.{it}_proj": f"attention.w{it}" for it in "qkvo"},
    **{f"mlp.{it}_proj": f"feed_forward.w{i}" for i, it in enumerate(("gate", "down", "up"), 1)},
    "weight_scale": "qscale_weight",
    "input_scale": "qscale_act",
}


@pytest.mark.parametrize("kind", ["FP8 by tensor", "FP8 by channel"])
def test_mistrals_own_fp8_layout_loads_with_its_rotary_pairs_reordered(kind, tmp_path):
    sizes = DENSE | {"model_type": "mistral", "attention_bias": False, "sliding_window": None}
    source, floats = quantized.make(tmp_path, kind, sizes)
    tensors = {}
    for name, tensor in tensors_in(source).items():
        if (
            re.search("[qk]_proj.weight", name) and len(tensor) > 1
        ):  # Mistral interleaves the pairs.
            tensor = tensor.unflatten(0, (-1, 2, 16)).transpose(1, 2).flatten(0, 2)
        for ours, theirs in MISTRAL_NAMES.items():
            name = name.replace(ours, theirs)
        tensors[name] = tensor.contiguous()
    (model := tmp_path / "mistral").mkdir()
    save_file(tensors, model / "consolidated.safetensors")
    params = {"dim": 128, "hidden_dim": 384, "n_layers": 2, "head_dim": 32, "n_heads": 4}
    params |= {"n_kv_heads": 2, "vocab_size": TINY["vocab_size"], "norm_eps": 1e-6}
    params |= {"rope_theta": 1e4, "max_position_embeddings": 256}
    params["quantization"] = {"qformat_weight": "fp8_e4m3", "qscheme_act": "TENSOR"}
    (model / "params.json").write_text(json.dumps(params))
    check_scores(floats, scored(str(model)), is_narrow=False)


def test_experts_that_are_only_partly_quantized_are_refused_by_the_doctor_too(tmp_path):
    source = make(tmp_path / "source", **quantized.EXPERTS)
    model, _ = quantized.quantize(source, tmp_path, "W8A16", only="experts.0.")
    with pytest.raises(ValueError, match="though other experts are quantized") as error:
        load(model)
    assert failures(model) == [str(error.value)]


@pytest.mark.parametrize("is_quantized", [False, True])
def test_a_bias_that_the_config_lacks_is_refused_unless_it_is_zero(is_quantized, tmp_path):
    model, name = make(tmp_path / "source", **DENSE), "model.layers.1.mlp.up_proj.bias"
    if is_quantized:
        model, _ = quantized.quantize(model, tmp_path, "GPTQ")
    rewrite(model, tensors_in(model), **{name: torch.zeros(384)})
    load(model)
    rewrite(model, tensors_in(model), **{name: torch.ones(384)})
    with pytest.raises(
        ValueError, match=f"{name}, but its config gives that layer no bias"
    ) as error:
        load(model)
    assert failures(model) == [str(error.value)]


def test_a_float32_checkpoint_stays_in_float32_by_default(tmp_path):
    check_scores(model := make_tiny(tmp_path), scored(model, dtype="auto"), is_narrow=False)


@pytest.mark.parametrize("flags", [{}, {"quantization": "int8_per_channel_weight_only"}])
def test_logits_are_float32_in_a_16_bit_model(flags, tmp_path):
    settings = {"dtype": "bfloat16", "logprobs_mode": "raw_logits"} | flags
    results = scored(make_tiny(tmp_path, tie_word_embeddings=True), **settings)
    logits = torch.tensor(
        [it.logprob for row in results[0].outputs[0].logprobs for it in row.values()]
    )
    assert (logits != logits.bfloat16()).float().mean() > 0.9


def scale_in_place_of(model):
    for name, parameter in model.named_parameters():
        if re.search("norm|conv1d|A_log|bias|embed_tokens", name):
            parameter.data = parameter.data * 1.5


@pytest.mark.parametrize("family", ["Llama", "Qwen3-Next", "tied and quantized"])
def test_parameters_that_apply_model_replaces_take_effect(family, tmp_path, monkeypatch):
    monkeypatch.setenv("VLLM_ALLOW_INSECURE_SERIALIZATION", "1")
    flags = {"enable_prefix_caching": False}
    if family == "Qwen3-Next":
        model, *_ = families.make(tmp_path / "model", family)
    else:
        model = make_tiny(
            tmp_path / "model", attention_bias=True, tie_word_embeddings="tied" in family
        )
    if "quantized" in family:
        flags["quantization"] = "int8_per_channel_weight_only"
    changed = shutil.copytree(model, tmp_path / "changed")
    pattern = "norm|conv1d|A_log|bias|embed_tokens"
    scaled = {k: it * 1.5 for k, it in tensors_in(model).items() if re.search(pattern, k)}
    rewrite(changed, tensors_in(model), **scaled)
    with tiny_engine(str(changed), **flags) as llm:
        expected = generate(llm, PROMPTS, greedy(12, logprobs=0))
    with tiny_engine(model, **flags) as llm:
        assert tokens_of(generate(llm, PROMPTS, greedy(12))) != tokens_of(expected)
        llm.apply_model(scale_in_place_of)
        if "quantized" in family:
            with pytest.raises(Exception, match="writing to quantized weights"):
                llm.apply_model(
                    lambda it: setattr(
                        it.model.layers[0].mlp.down_proj.weight, "data", torch.ones(9)
                    )
                )
        actual = generate(llm, PROMPTS, greedy(12, logprobs=0))
    assert [it.outputs[0].logprobs for it in actual] == [it.outputs[0].logprobs for it in expected]


def test_an_mtp_head_that_was_saved_without_its_tensors_is_named(tmp_path, capfd):
    model = make(tmp_path, **GLM)
    edit_config(model, num_nextn_predict_layers=1)
    (problem,) = failures(model, "mtp")
    assert "names an MTP head, but its weights were saved without it" in problem
    with pytest.raises(RuntimeError):
        scored(model, speculative_config={"method": "volley", "model": "mtp"})
    assert problem in "".join(capfd.readouterr())


MODEL_OPT = {"quant_method": "modelopt", "quant_algo": "FP8_PB_WO"}


@pytest.mark.parametrize(
    ("changes", "cause"),
    [
        ({"index_topk": 8}, "sparse attention"),
        ({"v_head_dim": 16}, "values differ in size from its keys"),
        (
            {"quantization_config": MODEL_OPT},
            "ModelOpt's FP8_PB_WO.*Choose a checkpoint that is unquantized",
        ),
        (
            {
                "quantization_config": {
                    "quant_method": "gptq",
                    "bits": 4,
                    "group_size": 32,
                    "adapter": {"rank": 8},
                }
            },
            "GPTQ with its adapter",
        ),
    ],
)
def test_what_the_backend_cannot_run_is_refused_from_the_config(changes, cause, tmp_path):
    edit_config(model := make(tmp_path), **changes)
    Path(model, "model.safetensors").unlink()
    with pytest.raises(ValueError, match=cause) as error:
        EngineArgs(model).create_engine_config()
    (problem,) = failures(model)
    assert problem in str(error.value)


def test_a_layer_that_picks_its_own_attention_is_refused(tmp_path, monkeypatch):
    from vllm.model_executor.models import llama
    from vllm.v1.attention.backends.triton_attn import TritonAttentionBackend

    def with_triton(self, *args, init=llama.LlamaAttention.__init__, **kwargs):
        init(self, *args, **kwargs)
        self.attn.attn_backend = TritonAttentionBackend

    monkeypatch.setattr(llama.LlamaAttention, "__init__", with_triton)
    assert (
        "TritonAttentionBackend, the attention that this model chooses"
        in failures(make(tmp_path))[0]
    )


@pytest.mark.parametrize(
    "flags",
    [
        "--quantization fp8",
        "--kv-cache-dtype fp8",
        """--weight-transfer-config '{"backend": "nccl"}'""",
    ],
)
def test_a_flag_is_refused_from_the_config_with_fixes_that_work_when_typed(flags, tmp_path):
    model = make(tmp_path, **DENSE)
    (problem,) = failures(model, flags=shlex.split(flags))
    assert "does not support" in problem
    fixes = re.findall(r"give only (--\S+ (?:'.*?'|\w+))", problem)
    fixes += [" ".join(it) for it in re.findall(r"Set (--\S+) to (\w+)", problem)]
    assert len(fixes) == {"--quantization": 2, "--kv-cache-dtype": 1}.get(flags.split()[0], 0)
    for fix in fixes:
        assert not failures(model, flags=shlex.split(fix))


def test_the_doctor_takes_the_flag_that_it_asks_for(tmp_path):
    model, *_ = families.make(tmp_path, "Gemma 4")
    flags = ["--skip-tokenizer-init"]
    assert "Add --language-model-only" in failures(model, flags=flags)[0]
    assert not failures(model, flags=[*flags, "--language-model-only"])


def test_a_path_that_is_no_model_is_named_for_what_it_is(tmp_path):
    (gguf := tmp_path / "model.gguf").write_bytes(b"GGUF")
    model, delta = make(tmp_path / "model"), ROOT / "drafters/SmolLM2-135M-PARD"
    assert "is in the GGUF format" in failures(str(gguf))[0]
    assert "is in the GGUF format" in failures(model, str(gguf))[0]
    assert f"Name its folder, {model}," in failures(f"{model}/config.json")[0]
    assert f"python -m vllm_volley.adapt.checkpoint {delta} " in failures(model, str(delta))[0]


def test_a_long_load_shows_progress_and_names_the_format_of_the_lm_head(
    tmp_path, monkeypatch, capfd
):
    monkeypatch.setattr(runtime, "PROGRESS_SECONDS", 0)
    scored(make_tiny(tmp_path), quantization="int8_per_channel_weight_only")
    log = "".join(capfd.readouterr())
    assert re.search(r"Loading the target's weights: \d+ of \d+ layers", log)
    assert re.search(r"The LM head of \S+ is in int8", log)
    assert "unquantized" not in log.lower()
