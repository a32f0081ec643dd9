"""A drafter's checkpoint is checked before anything is loaded."""

from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
from safetensors.torch import load_file, save_file

from tests import heads
from vllm_volley.spec_decode.config import formats
from vllm_volley.spec_decode.worker import weights
from vllm_volley.spec_decode.worker.models.p_eagle import _take_mask

DRAFTERS = {
    "llama": {"num_hidden_layers": 1},
    "tied pard": {"num_hidden_layers": 1, "pard_token": 1, "tie_word_embeddings": True},
    "p-eagle": heads.PEagle(draft_vocab=25, norm_before_fc=True).checkpoint(),
    "qwen3 p-eagle": heads.PEagle(2, "qwen3", [0, 2], 25, fc_norm=True).checkpoint(True),
    "mlp": heads.Mlp(n_predict=2).checkpoint(),
    "tied mlp": heads.Mlp(inner_dim=50, tie_weights=True).checkpoint("speculator."),
}


def check(config):
    draft = config.speculative_config.draft_model_config
    weights.check(formats.recognise(draft.hf_config), config)


def file_of(config):
    return Path(config.speculative_config.model, "model.safetensors")


def stored_in(file):
    return {name: weight.clone() for name, weight in load_file(file).items()}


@pytest.mark.parametrize("name", DRAFTERS)
def test_each_weight_is_named_when_missing_too_small_or_too_large(name, configure):
    config = configure(drafter=DRAFTERS[name])
    check(config)
    stored = stored_in(file_of(config))
    stored.pop("t2d", None)  # Only training reads it.
    for key, weight in stored.items():
        shown = key.removeprefix("speculator.").replace("midlayer.", "layers.0.")
        for wrong, message in (
            ({}, f"lacks {shown}. "),
            ({key: weight[..., 1:].contiguous()}, f"{shown} has the shape"),
            ({key: torch.cat([weight, weight])}, f"{shown} has the shape"),
        ):
            save_file({k: w for k, w in stored.items() if k != key} | wrong, file_of(config))
            with pytest.raises(ValueError, match=message):
                check(config)


def test_a_checkpoint_with_names_of_its_own_is_left_to_vllm(configure):
    config = configure(drafter={})
    stored = stored_in(file_of(config))
    save_file({name.replace("mlp", "ffn"): w for name, w in stored.items()}, file_of(config))
    drafter = formats.recognise(config.speculative_config.draft_model_config.hf_config)
    assert drafter.weight_shapes(stored)
    assert not drafter.weight_shapes(stored_in(file_of(config)))


def test_an_eagle_head_is_not_taken_for_the_llama_that_its_config_describes(configure):
    config = configure(drafter={"num_hidden_layers": 1})
    save_file(stored_in(file_of(config)) | {"fc.weight": torch.zeros(72, 144)}, file_of(config))
    with pytest.raises(ValueError, match=r'head for EAGLE.*Set "method" to "eagle"'):
        check(config)


@pytest.mark.parametrize("name", ["model.safetensors", "pytorch_model.bin"])
def test_a_damaged_file_is_named_with_its_cause(name, configure):
    config = configure(drafter={})
    stored, file = stored_in(file_of(config)), file_of(config).with_name(name)
    file_of(config).unlink()
    (torch.save if name.endswith(".bin") else save_file)(stored, file)
    whole = file.read_bytes()
    for content, cause in (
        (whole[: len(whole) // 2], "cut short or damaged"),
        (b"", "empty"),
        (
            b"version https://git-lfs.github.com/spec/v1\noid sha256:ab\nsize 9\n",
            "a Git LFS pointer",
        ),
    ):
        file.write_bytes(content)
        with pytest.raises(ValueError, match=f"The drafter's weights file {file} is {cause}"):
            check(config)


def test_a_drafter_in_another_format_than_the_target_is_told_its_own_setting(configure):
    def pickled(**spec):
        config = configure({"load_format": "safetensors"}, {}, **spec)
        torch.save(stored_in(file_of(config)), file_of(config).with_name("pytorch_model.bin"))
        file_of(config).unlink()
        return config

    with pytest.raises(ValueError, match=r'"draft_load_config": ."load_format": "auto"'):
        check(pickled())
    check(pickled(draft_load_config={"load_format": "auto"}))


class LeavesAFile:
    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return Path.touch, (self.path,)


def test_a_pickle_of_tensors_is_read_and_one_with_code_is_not_run(configure, tmp_path):
    config = configure(drafter=DRAFTERS["mlp"])
    stored, pickled = stored_in(file_of(config)), file_of(config).with_name("pytorch_model.bin")
    file_of(config).unlink()
    torch.save(stored, pickled)
    check(config)

    torch.save(stored | {"extra": LeavesAFile(tmp_path / "ran")}, pickled)
    with pytest.raises(ValueError, match=r"more than tensors.*safetensors"):
        check(config)
    assert not (tmp_path / "ran").exists()


@pytest.mark.parametrize("offsets", [[-1, 0], [0, 39]])
def test_a_reduced_vocabulary_must_map_inside_the_targets(offsets):
    head = SimpleNamespace(config=SimpleNamespace(vocab_size=40))
    with pytest.raises(ValueError, match="d2t maps tokens outside"):
        list(_take_mask(head, [("d2t", torch.tensor(offsets))]))
