"""What the user's arguments become, and which are refused, before any engine starts."""

from pathlib import Path
from unittest import mock

import pytest
import torch
from safetensors.torch import load_file
from vllm import EngineArgs
from vllm.config import CUDAGraphMode, KVTransferConfig, SpeculativeConfig

from tests import families, heads, wrapped_heads
from tests.models import DEEPSEEK, GLM, SMOLLM, TINY, TINY_VOCAB, add_tokenizer, make_tiny
from vllm_volley.backends.base.limits import Limits
from vllm_volley.backends.engine import TRAITS
from vllm_volley.spec_decode import traits
from vllm_volley.spec_decode.config import spec as draft_spec
from vllm_volley.spec_decode.config.spec import in_use, is_adaptive, k_values
from vllm_volley.spec_decode.worker import startup

TP2 = {"tensor_parallel_size": 2}
NINE_HEADS = {"num_attention_heads": 9, "num_key_value_heads": 3}


def changed(checkpoint, changes):
    """An ellipsis removes the key."""
    config, weights = checkpoint
    return {key: value for key, value in (config | changes).items() if value is not ...}, weights


def p_eagle(speculators=False, **changes):
    return changed(heads.PEagle().checkpoint(speculators), changes)


def eagle3(**changes):
    return p_eagle(ptd_token_id=..., eagle_aux_hidden_state_layer_ids=[0, 1, 2])[0] | changes, {}


def dflash(architecture="DFlashDraftModel", **changes):
    own = {"dflash_config": {"mask_token_id": 7, "target_layer_ids": [0, 1]}, "block_size": 16}
    return heads.layer_config("qwen3", 1) | {"architectures": [architecture]} | own | changes, {}


def mlp(**changes):
    return changed(heads.Mlp().checkpoint(), changes)


def typical(**settings):
    return {"speculator_options": {"acceptance": "typical"} | settings}


def test_a_drafter_needs_no_other_setting(configure):
    spec = configure(drafter={}).speculative_config
    assert spec.num_speculative_tokens == 15
    assert spec.max_num_new_slots_for_drafting == 1
    assert draft_spec.of(spec).options.model_dump() == {
        "acceptance": "exact",
        "adaptive": True,
        "draft_weights": "int8",
        "posterior_threshold": 0.09,
        "posterior_alpha": 0.3,
        "copy_repeats": True,
        "target_features": True,
        "single_tenant": None,
    }


@pytest.mark.parametrize(("given", "meant"), [("false", False), ("True", True), (0, False)])
def test_a_switch_may_be_written_as_a_shell_leaves_it(given, meant, configure):
    assert is_adaptive(configure(drafter={}, speculator_options={"adaptive": given})) is meant


@pytest.mark.parametrize(
    ("spec", "graphs", "lengths"),
    [
        ({}, "NONE", list(range(16))),
        ({"num_speculative_tokens": 8}, "FULL_DECODE_ONLY", [0, 2, 4, 8]),
        ({"speculator_options": {"adaptive": False}}, "FULL_DECODE_ONLY", [5]),
        ({"speculator_options": {"acceptance": "rejection"}}, "NONE", [5]),
        (typical(adaptive=True), "FULL_DECODE_ONLY", [0, 2, 3, 5]),
    ],
)
def test_each_length_that_may_be_chosen_has_graphs(spec, graphs, lengths, configure):
    config = configure(drafter={}, **spec)
    config.compilation_config.cudagraph_mode = CUDAGraphMode[graphs]
    assert k_values(config) == lengths
    rows = config.get_decode_cudagraph_query_lens(config.uniform_decode_query_len)
    assert list(rows) == [1 + k for k in lengths]


@pytest.mark.skipif(
    not hasattr(SpeculativeConfig, "draft_temperature_scale"), reason="they came with vLLM 0.36"
)
@pytest.mark.parametrize("drafter", [{}, eagle3()], ids=["ours", "a head"])
def test_a_draft_temperature_is_refused_and_skipped_verification_fixes_k(drafter, configure):
    sampled = {"draft_sample_method": "probabilistic"} if drafter else {}
    with pytest.raises(ValueError, match="draft_temperature_scale"):
        configure((), drafter, draft_temperature_scale=0.5, **sampled)
    if drafter:
        producer = KVTransferConfig(kv_connector="ExampleConnector", kv_role="kv_producer")
        with mock.patch.object(Limits, "of_engine", return_value=()):
            engine = {"kv_transfer_config": producer}
            config = configure(engine, drafter, prefill_skip_draft_verification=True)
        assert not is_adaptive(config)


def test_the_default_k_fits_a_small_step(configure):
    config = configure({"max_num_batched_tokens": 8, "max_num_seqs": 1}, drafter={})
    assert config.num_speculative_tokens == config.speculative_config.num_speculative_tokens == 5
    assert config.num_lookahead_tokens < 8


def test_a_table_of_lengths_is_followed_unless_adaptive_is_asked_for_too(configure):
    table = {"drafter": {}, "num_speculative_tokens_per_batch_size": [(1, 8, 3)]}
    assert not is_adaptive(configure(**table))
    with pytest.raises(ValueError, match="cannot be true with num_speculative_tokens_per_batch"):
        configure(**table, speculator_options={"adaptive": True})


@pytest.mark.parametrize(
    ("drafter", "spelling", "method", "extra_rows"),
    [
        ({"pard_token": 0}, {}, "volley_model", 4),
        (
            {"pard_token": 0},
            {"method": "draft_model", "parallel_drafting": True},
            "volley_model",
            4,
        ),
        ({"pard_token": 0}, {"method": None, "parallel-drafting": True}, "volley_model", 4),
        (p_eagle(), {"method": "eagle3", "parallel_drafting": True}, "volley_eagle", 3),
        (p_eagle(architectures=["LlamaForCausalLMEagle3"]), {}, "volley_eagle", 3),
        (p_eagle(speculators=True), {"method": None}, "volley_eagle", 3),
        (mlp(), {"method": "mlp_speculator", "draft_tensor_parallel_size": 1}, "volley_mlp", 0),
        (mlp(architectures=...), {"method": None}, "volley_mlp", 0),
        (None, {"method": "volley"}, "volley_ngram", 0),
    ],
)
def test_every_spelling_reaches_volley_with_its_options_and_room_for_its_masks(
    drafter, spelling, method, extra_rows, configure
):
    given = {"draft_weights": "original"}
    config = configure((), drafter, num_speculative_tokens=4, speculator_options=given, **spelling)
    spec = config.speculative_config
    assert (spec.custom_method, spec.max_num_new_slots_for_drafting) == (method, extra_rows)
    assert spec.speculator_options == given


@pytest.mark.parametrize(
    ("drafter", "spec", "limit"),
    [
        ({"max_position_embeddings": 50}, {}, 50),
        ({}, {"max_model_len": 70}, 70),
        ({}, {}, None),
        (p_eagle(max_position_embeddings=50), {}, None),  # Its rotary table is made longer.
    ],
)
def test_a_short_drafter_limits_only_its_own_context(drafter, spec, limit, configure):
    config = configure((), drafter, **spec)
    assert config.model_config.max_model_len == 256
    assert config.speculative_config.speculator_config.draft_context_len == limit


@pytest.mark.parametrize(
    ("drafter", "spec", "size", "said"),
    [
        ({}, {}, 2, None),
        ({}, {"draft_tensor_parallel_size": 1}, 1, None),
        ({"num_key_value_heads": 1}, {}, 2, None),
        (NINE_HEADS, {}, 1, "9 attention heads"),
        ({"num_key_value_heads": 3}, {}, 1, "3 KV heads"),
        ({"intermediate_size": 135}, {}, 1, "an MLP size of 135"),
        (mlp(), {}, 1, None),
    ],
)
def test_a_drafter_that_cannot_be_split_is_whole_on_each_rank(drafter, spec, size, said, configure):
    with mock.patch("vllm_volley.spec_decode.config.ranks.logger") as logger:
        config = configure(TP2, drafter, **spec)
    assert config.speculative_config.draft_parallel_config.tensor_parallel_size == size
    assert said in str(logger.info.call_args) if said else not logger.info.called


@pytest.mark.parametrize(("size", "trims", "k"), [(None, False, 5), (1, True, 15)])
def test_only_a_drafter_that_trims_gets_the_long_default_k(size, trims, k, configure):
    spec = configure(TP2, {}, draft_tensor_parallel_size=size).speculative_config
    assert (draft_spec.of(spec).trims, spec.num_speculative_tokens) == (trims, k)


def test_pard_2_on_a_hybrid_runs_only_without_the_targets_features(configure):
    drafter = families.LFM2 | {"model_type": "lfm2", "spd_type": "pard2", "pard_token": 0}
    with pytest.raises(ValueError, match=r'recurrent layers.*"target_features": false'):
        configure(drafter=drafter)
    options = {"target_features": False}
    config = configure(drafter=drafter, speculator_options=options, num_speculative_tokens=5)
    assert draft_spec.of(config.speculative_config).needs.recurrent
    assert config.speculative_config.max_num_new_slots_for_drafting == 5


@pytest.mark.parametrize("is_pickle", [False, True])
def test_eagle_is_told_from_a_one_layer_model_by_its_weights(is_pickle, configure, tmp_path):
    folder = Path(wrapped_heads.Eagle().save(tmp_path / "0123abcd"))
    if is_pickle:  # As its authors publish it.
        torch.save(load_file(folder / "model.safetensors"), folder / "pytorch_model.bin")
        (folder / "model.safetensors").unlink()
    model = make_tiny(tmp_path / "not-an-eagle", num_hidden_layers=1)
    found = [configure(method="volley", model=str(it)).speculative_config for it in (folder, model)]
    assert [draft_spec.of(it).name for it in found] == ["EAGLE", "sequential"]


def test_only_a_dense_drafter_may_serve_data_parallel_experts(configure, tmp_path):
    target = make_tiny(tmp_path / "experts", **DEEPSEEK)
    engine = {"model": target, "data_parallel_size": 2, "enable_expert_parallel": True}
    parallel = configure(engine, {}).speculative_config.draft_parallel_config
    assert (parallel.data_parallel_size, parallel.enable_expert_parallel) == (1, False)
    with pytest.raises(ValueError, match="Choose a dense drafter"):
        configure(engine, DEEPSEEK)


def test_the_method_may_come_from_its_own_flag(configure, tmp_path):
    flags = {"spec_method": "draft_model", "spec_model": make_tiny(tmp_path / "pard", pard_token=0)}
    spec = configure(flags, parallel_drafting=True).speculative_config
    assert spec.custom_method == "volley_model"


@pytest.mark.parametrize("spec", [None, {"method": "volley"}])
def test_a_speculators_checkpoint_may_stand_in_for_its_target(spec, tmp_path):
    config, weights = p_eagle(speculators=True, target_hidden_size=576)
    config["transformer_layer_config"]["vocab_size"] = 49152
    path = heads.save(tmp_path, config, weights)
    engine = EngineArgs(path, speculative_config=spec).create_engine_config()
    assert engine.model_config.model == SMOLLM
    assert engine.speculative_config.custom_method == "volley_eagle"
    assert engine.speculative_config.num_speculative_tokens == 3


@pytest.mark.parametrize("method", ["draft_model", None])
def test_a_config_that_vllm_serves_is_left_to_it(method, configure):
    config = configure(drafter={"pard_token": 0}, method=method, num_speculative_tokens=2)
    assert config.speculative_config.custom_method is None


def test_an_mlp_drafts_with_every_stage_and_does_not_shorten_the_context(configure, tmp_path):
    target = make_tiny(tmp_path / "long", max_position_embeddings=9000)
    config = configure({"model": target}, heads.Mlp(n_predict=3).checkpoint())
    assert config.speculative_config.num_speculative_tokens == 3
    assert config.model_config.max_model_len == 9000


def test_tokens_are_mapped_unless_only_special_ones_differ_or_a_head_drafts(configure, tmp_path):
    words = [f"w{i}" for i in range(30)]
    target = add_tokenizer(make_tiny(tmp_path / "target"), words, special=["<end>"])

    def token_map(drafter, *tokenizer):
        engine = {"model": target, "skip_tokenizer_init": False}
        config = configure(engine, method="volley", model=add_tokenizer(drafter, *tokenizer))
        with mock.patch.object(startup.logger, "info") as log:
            startup.announce(config, "CPU", "any kernels")
        found = draft_spec.of(config.speculative_config).format.token_map
        assert bool(found) == ("shares 30 tokens: 75% of the target's" in str(log.call_args_list))
        return found

    swapped = ["w0", "w2", "w1", *words[3:]]
    assert not token_map(make_tiny(tmp_path / "same"), words, ["<stop>", "<think>"])
    assert token_map(make_tiny(tmp_path / "other"), swapped).inputs[:4].tolist() == [0, 2, 1, 3]
    with pytest.raises(ValueError, match=r"another tokenizer: 2 tokens.* 1, which is 'w2' to it"):
        token_map(heads.save(tmp_path / "head", *mlp()), swapped)


def test_another_platform_gets_only_what_vllm_can_do(monkeypatch, configure):
    monkeypatch.setattr(traits, "of_platform", traits.DeviceTraits)
    chosen = draft_spec.of(configure(drafter={}).speculative_config).options
    assert (chosen.acceptance, chosen.adaptive) == ("rejection", False)
    assert chosen.draft_weights == "original"
    with pytest.raises(ValueError, match="cannot be 'int8' on this backend"):
        configure(drafter={}, speculator_options={"draft_weights": "int8"})


def llama_named(*architectures, **config):
    return TINY | {"model_type": "llama", "architectures": architectures} | config, {}


@pytest.mark.parametrize(
    ("drafter", "message"),
    [
        (llama_named("MedusaModel"), "for Medusa,.*Choose another"),
        (llama_named("LlamaForCausalLM", medusa_num_heads=4), "for Medusa,"),
        (
            llama_named("LlamaForSequenceClassification"),
            "LlamaForSequenceClassification.*no format",
        ),
        (llama_named("LlamaModel"), "LlamaModel.*no format"),
    ],
)
def test_a_checkpoint_of_no_known_format_is_refused_by_name(drafter, message, configure):
    with pytest.raises(ValueError, match=message):
        configure(drafter=drafter)


DSPARK = {"dflash_config": None, "mask_token_id": 7, "target_layer_ids": [0], "markov_rank": 8}


@pytest.mark.parametrize(
    ("drafter", "method", "name", "num_drafts"),
    [
        (llama_named("EagleLlamaForCausalLM"), "eagle", "EAGLE", 3),
        (eagle3(), "eagle3", "EAGLE-3", 5),
        (dflash(), "dflash", "DFlash", 15),
        (dflash("Qwen3DSparkModel", block_size=7, **DSPARK), "dspark", "DSpark", 7),
    ],
)
def test_a_head_runs_through_volley_by_either_name(drafter, method, name, num_drafts, configure):
    for spelling in ({}, {"method": method, "num_speculative_tokens": num_drafts}):
        config = configure(drafter=drafter, **spelling)
        spec = config.speculative_config
        assert (spec.method, spec.num_speculative_tokens) == (method, num_drafts)
        assert draft_spec.of(spec).name == name
        assert draft_spec.of(spec).options.acceptance == "exact"
        assert is_adaptive(config)


def test_a_heads_config_that_asks_for_vllms_own_rule_gets_it(configure):
    spec = {"method": "eagle3", "num_speculative_tokens": 2, "draft_sample_method": "probabilistic"}
    with mock.patch.object(Limits, "of_speculation", return_value=()):  # As on CUDA.
        config = configure(drafter=eagle3(), **spec)
    assert draft_spec.of(config.speculative_config).options.acceptance == "rejection"


def test_on_cuda_vllms_name_for_a_head_stays_vllms_unless_it_has_options(configure, monkeypatch):
    monkeypatch.setattr(traits, "of_platform", lambda: TRAITS)
    spec = {"drafter": eagle3(), "method": "eagle3", "num_speculative_tokens": 2}
    assert not in_use(configure(**spec))
    assert in_use(configure(**spec, speculator_options={}))
    assert in_use(configure(**spec | {"method": "volley"}))


def test_an_mtp_head_is_mentioned_but_drafts_only_when_asked_for(configure, tmp_path):
    engine = {"model": make_tiny(tmp_path / "target", **GLM, num_nextn_predict_layers=1)}
    config = configure(engine, method="volley")
    assert draft_spec.of(config.speculative_config).name == "n-gram"
    with mock.patch.object(startup.logger, "info") as log:
        startup.announce(config, "CPU", "any kernels")
    assert 'set "model" to "mtp"' in log.call_args_list[0].args[0]
    for spec in (
        {"method": "volley", "model": "mtp"},
        {"method": "mtp", "num_speculative_tokens": 1},
    ):
        assert draft_spec.of(configure(engine, **spec).speculative_config).name == "MTP"


def test_a_drafter_with_no_tokenizer_may_differ_by_padding(configure, tmp_path):
    engine = {"model": make_tiny(tmp_path / "target", vocab_size=15206)}
    assert in_use(configure(engine, {"vocab_size": 15194}))
    with pytest.raises(ValueError, match="another tokenizer"):
        configure(engine, {"vocab_size": 15100})


@pytest.mark.parametrize("model_type", ["deepseek_v3", "glm4_moe"])
def test_a_model_with_an_mtp_layer_drafts_as_itself(model_type, configure, tmp_path):
    settings = DEEPSEEK | {"model_type": model_type, "num_nextn_predict_layers": 1}
    engine = {"model": make_tiny(tmp_path / "target", **settings)}
    draft = configure(engine, settings).speculative_config.draft_model_config
    assert (draft.hf_config.model_type, draft.get_total_num_hidden_layers()) == (model_type, 3)
    assert draft.architecture.endswith("ForCausalLM")


def test_the_targets_overrides_leave_a_drafters_rotary_settings_right(configure):
    yarn = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 256}
    overrides = {"rope_parameters": yarn | {"rope_theta": 5e5}, "max_position_embeddings": 1024}
    engine = {"hf_overrides": overrides, "max_model_len": 1024}

    spec = configure(engine, {}).speculative_config
    own = {"rope_type": "default", "rope_theta": 1e4}
    assert spec.draft_model_config.hf_config.rope_parameters == own
    assert spec.speculator_config.draft_context_len == 256

    # A head runs at the target's positions, so it takes their scaling.
    spec = configure(engine, p_eagle()).speculative_config
    assert spec.draft_model_config.hf_config.rope_parameters == yarn | {"rope_theta": 1e4}
    assert spec.speculator_config.draft_context_len is None


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"method": "mlp_speculator"}, 'Add "model"'),
        ({"drafter": DEEPSEEK}, "mixture-of-experts drafter for a dense target"),
        ({"drafter": {}, "method": "draft_model", "parallel_drafting": True}, "PARD or P-EAGLE"),
        ({"drafter": {"vocab_size": 50}}, "50 tokens.*another tokenizer"),
        ({"drafter": p_eagle(ptd_token_id=TINY_VOCAB)}, "ptd_token_id is 40.*0 to 39"),
        ({"drafter": p_eagle(speculators=True, mask_token_id=None)}, "mask_token_id is None"),
        ({"drafter": eagle3(hidden_size=96)}, "EAGLE-3 .* hidden size of 96, but .* has 72"),
        ({"drafter": eagle3(eagle_aux_hidden_state_layer_ids=[1, 2, 9])}, "from 0 to 3"),
        ({"drafter": dflash(block_size=None)}, "no block_size. Set num_speculative_tokens"),
        ({"drafter": dflash(target_hidden_size=64)}, "DFlash .* hidden size of 64"),
        ({"method": "volley", "model": "mtp"}, "has no MTP head"),
        ({"drafter": p_eagle(target_hidden_size=64)}, "hidden size of 64, but .* has 72"),
        ({"drafter": p_eagle(eagle_aux_hidden_state_layer_ids=[1, 2, 9])}, "from 0 to 3"),
        ({"drafter": mlp(emb_dim=64)}, "hidden size of 64, but .* has 72"),
        ({"drafter": mlp(), "num_speculative_tokens": 10}, "is 10.*only 5 stages"),
        ({"drafter": mlp(vocab_size=32000)}, "another tokenizer"),
        ({"method": "volley", "speculator_options": {"aceptance": 1}}, "mean 'acceptance'"),
        ({"drafter": {"pard_token": TINY_VOCAB}}, "pard_token is 40.*0 to 39"),
        ({"drafter": {"pard_token": -1}}, "pard_token is -1"),
        ({"drafter": {"pard_token": "3"}}, "pard_token is '3'"),
        ({"drafter": {"spd_type": "pard"}}, "pard_token is None"),
        (
            {"drafter": mlp(), "speculator_options": {"target_features": False}},
            "cannot run without",
        ),
        ({"drafter": {}, "speculator_options": {"adaptive": "maybe"}}, "'maybe'.*valid boolean"),
        ({"drafter": {}, "speculator_options": {"draft_weight": 1}}, "mean 'draft_weights'"),
        ({"drafter": {}, "speculator_options": {"draft_weights": "int4"}}, '"int8", "original"'),
        ({"drafter": {}, "draft_sample_method": "probabilistic"}, "draft_sample_method. Remove"),
        ({"drafter": {}, "rejection_sample_method": "block"}, "not to exact acceptance. Remove"),
        (
            {"method": "ngram", "num_speculative_tokens": 3, "rejection_sample_method": "block"},
            "rejection_sample_method='block'",
        ),
        ({"drafter": {}, "acceptance_method": "rejection_sampler"}, "acceptance_method"),
        (
            {"method": "ngram_gpu", "num_speculative_tokens": 3, **typical()},
            "leaves ngram_gpu to vLLM",
        ),
        ({"drafter": {}, **typical(posterior_alpha=-1)}, "be -1. .*greater than or equal to 0"),
        ({"drafter": {}, **typical(posterior_threshold="0.1")}, "be '0.1'. .*valid number"),
        ({"drafter": {}, **typical(acceptance="exact", posterior_alpha=1)}, "belongs to typical"),
        ({"engine": {"decode_context_parallel_size": 2, **TP2}}, "context.parallel"),
        (
            {"drafter": NINE_HEADS, "draft_tensor_parallel_size": 2, "engine": TP2},
            "9 attention heads, which 2 devices cannot share. Set draft_tensor_parallel_size to 1",
        ),
        (
            {"drafter": {}, "engine": {"kv_transfer_config": KVTransferConfig()}},
            "Use FolderConnector",
        ),
        (
            {
                "engine": {
                    "kv_transfer_config": KVTransferConfig("FolderConnector", kv_role="kv_both")
                }
            },
            "Set shared_storage_path",
        ),
        ({"drafter": {}, "engine": {"runner": "pooling"}}, "pooling model.*Drop --speculative"),
        ({"engine": {"block_size": 8}}, "--block-size to a multiple of 16"),
        ({"engine": {"all2all_backend": "deepep_low_latency"}}, "Drop --all2all-backend"),
        ({"engine": {"enable_lora": True, "lora_dtype": "float16"}}, "Drop --lora-dtype"),
        ({"engine": {"enable_lora": True, "fully_sharded_loras": True}}, "--fully-sharded-loras"),
        ({"engine": {"quantization": "fp8"}}, "fp8 at load.*--quantization int8_per"),
        ({"engine": {"enable_prompt_embeds": True}}, "--enable-prompt-embeds"),
    ],
)
def test_what_cannot_run_is_refused_with_the_fix(arguments, message, configure):
    with pytest.raises(ValueError, match=message):
        configure(**arguments)
