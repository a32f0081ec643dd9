"""The `volley` command, as a user runs it."""

import json
import os
import re
import subprocess
import sys
from argparse import Namespace
from pathlib import Path

import pytest
import torch
from vllm import EngineArgs

from tests.e2e.drafting import KINDS
from tests.e2e.engines import cpu_only, engine
from tests.e2e.singlecard.spec_decode.test_heads import HEADS
from tests.models import DEEPSEEK, add_tokenizer, make_tiny
from vllm_volley import ops
from vllm_volley.patch import ledger

VOLLEY = Path(sys.executable).with_name("volley")


def volley(*arguments, **variables):
    command, env = [VOLLEY, *arguments], os.environ | variables
    return subprocess.run(command, env=env, capture_output=True, text=True)


def test_a_sound_install_and_pair_pass_every_check_with_no_weights_there(tmp_path):
    target = add_tokenizer(make_tiny(tmp_path / "target"))
    drafter = add_tokenizer(make_tiny(tmp_path / "drafter", pard_token=3))
    for weights in tmp_path.glob("*/*.safetensors"):
        weights.unlink()
    result = volley("doctor", target, "--draft", drafter, "--json")
    report = json.loads(result.stdout)
    found = {(it["section"], it["name"]): it["detail"] for it in report["findings"]}
    assert (result.returncode, report["ok"], report["format"]) == (0, True, 1), result.stdout
    assert "because VOLLEY_BACKEND is" in found["backend", "choice"]
    assert "matches its reference" in found["ops", ops.batch_memcpy.name]
    assert {name for section, name in found if section == "patches"} == {
        patch.name for patch in ledger.PATCHES
    }
    assert found["patches", "draft_block_size"] == "applied"
    assert found["models", "drafter"].startswith("PARD")
    assert found["models", "target's weights"].startswith("not checked")


def findings(target, draft=None, tensor_parallel_size=1, data_parallel_size=1, flags=()):
    from vllm_volley.cli import fit  # It imports vLLM's runner, which must follow the stubs.

    sizes = {"tensor_parallel_size": tensor_parallel_size, "data_parallel_size": data_parallel_size}
    given = {"target": target, "draft": draft, "max_model_len": None, "engine_flags": [*flags]}
    return list(fit.check(Namespace(**given, **sizes)))


def failures(*arguments, **sizes):
    return [finding.detail for finding in findings(*arguments, **sizes) if not finding.ok]


def make(folder, **config):
    return add_tokenizer(make_tiny(folder, **config))


@cpu_only
@pytest.mark.parametrize(
    ("role", "config", "what"),
    [
        ("drafter", {"model_type": "bloom"}, "ALiBi attention"),
        ("target", {"model_type": "bloom"}, "ALiBi attention"),
        ("target", {"model_type": "llama4_text", "intermediate_size_mlp": 64}, "experts with"),
    ],
)
def test_a_layer_that_the_engine_refuses_fails_in_the_same_words(
    role, config, what, tmp_path, capfd
):
    # A drafter with experts needs a target with some.
    paths = {"target": make(tmp_path / "target", **DEEPSEEK), "drafter": None}
    paths[role] = make(tmp_path / "odd", **config)
    (problem,) = failures(*paths.values())
    assert problem.startswith(f"The {role} {paths[role]} cannot run.")
    assert f"does not support {what}" in problem
    spec = {"method": "volley", "model": paths["drafter"]}
    refusals = RuntimeError, ValueError  # From the worker, and from the config.
    with pytest.raises(refusals) as error, engine(paths["target"], speculative_config=spec):
        pass
    assert problem in "".join([*capfd.readouterr(), str(error.value)])


@cpu_only
@pytest.mark.parametrize(
    ("config", "kind"),
    [*(({}, kind) for kind in KINDS), (DEEPSEEK, "sequential"), ({"model_type": "qwen2"}, "pard")],
)
def test_what_the_engine_runs_passes_with_nothing_left_unchecked(config, kind, tmp_path):
    target = make(tmp_path / "target", **config)
    drafter = KINDS[kind](tmp_path / "drafter", target).path
    for size in (1, 2):
        found = findings(target, drafter, size, size)
        assert [it for it in found if not it.ok or "not checked" in it.detail] == []
        assert found[-1].name == "memory"


@cpu_only
@pytest.mark.parametrize("kind", HEADS)
def test_a_head_passes_with_nothing_left_unchecked(kind, tmp_path):
    make_head, config, _ = HEADS[kind]
    target = make(tmp_path / "target", **config)
    found = findings(target, make_head(tmp_path / "drafter", target).path)
    assert [it for it in found if not it.ok or "not checked" in it.detail] == []
    assert "drafter's weights" in [it.name for it in found]


@cpu_only
def test_a_drafter_with_no_weights_is_named(tmp_path):
    found = {it.name: it.detail for it in findings(make(tmp_path), "suffix") if it.ok}
    assert found["drafter"] == "suffix, K up to 8"


@cpu_only
def test_a_target_without_a_tokenizer_fails(tmp_path):
    assert [it.name for it in findings(make_tiny(tmp_path)) if not it.ok] == ["target's tokenizer"]


@cpu_only
def test_a_target_that_cannot_be_split_as_asked_fails(tmp_path):
    target = make(tmp_path, intermediate_size=135)
    assert not failures(target)
    assert re.search("tp_size.*the target", *failures(target, tensor_parallel_size=2))


@cpu_only
@pytest.mark.parametrize("role", ["target", "drafter"])
@pytest.mark.parametrize("fault", ["cut short", "another model's"])
def test_weights_that_would_not_load_fail(role, fault, tmp_path):
    paths = [make(tmp_path / name) for name in ("target", "drafter")]
    file = tmp_path / role / "model.safetensors"
    other = Path(make(tmp_path / "other", hidden_size=48), file.name)
    file.write_bytes(file.read_bytes()[:-100] if fault == "cut short" else other.read_bytes())
    assert [it.name for it in findings(*paths) if not it.ok] == [f"{role}'s weights"]


@cpu_only
def test_a_layer_that_reads_its_weights_as_it_is_built_is_reported_as_unchecked(
    tmp_path, monkeypatch
):
    from vllm.model_executor.models import llama

    monkeypatch.setattr(llama.LlamaMLP, "__init__", lambda *_, **__: torch.ones(1).item())
    last = findings(make(tmp_path))[-1]
    assert (last.name, last.ok, last.detail[:12]) == ("layers", True, "not checked:")


def refuses_meta_tensors():
    raise RuntimeError("This layer refuses meta tensors, and any others")


@cpu_only
@pytest.mark.parametrize("fault", [refuses_meta_tensors, lambda: torch.ones(2).item()])
def test_a_layer_that_would_fail_with_its_weights_too_fails_whatever_its_error_says(
    fault, tmp_path, monkeypatch
):
    from vllm.model_executor.models import llama

    monkeypatch.setattr(llama.LlamaMLP, "__init__", lambda *_, **__: fault())
    last = findings(make(tmp_path))[-1]
    assert (last.name, last.ok) == ("layers", False)


@cpu_only
def test_a_loader_that_reads_a_blank_weight_is_reported_as_unchecked(tmp_path, monkeypatch):
    from vllm.model_executor.models import llama

    monkeypatch.setattr(llama.LlamaModel, "load_weights", lambda it, _: it.norm.weight.tolist())
    (found,) = (it for it in findings(make(tmp_path)) if it.name == "target's weights")
    assert (found.ok, found.detail[:12]) == (True, "not checked:")


@cpu_only
def test_an_accelerator_needs_the_share_of_its_memory_that_vllm_takes(tmp_path, monkeypatch):
    from vllm_volley.cli import fit

    config = EngineArgs(make(tmp_path)).create_engine_config()
    monkeypatch.setattr(fit, "current_platform", Namespace(device_type="", device_count=lambda: 1))

    def fix(free, weights, cache):
        monkeypatch.setattr(torch.accelerator, "get_memory_info", lambda: (free, 100))
        return fit._memory(config, weights, cache).fix

    assert fix(99, 40, 40) == ""
    assert "--gpu-memory-utilization" in fix(85, 40, 40)
    assert "--max-model-len" in fix(99, 40, 58)
    assert "smaller model" in fix(99, 98, 1)


def test_a_torch_that_ends_its_process_is_reported_without_the_secret_it_prints(tmp_path):
    (tmp_path / "torch.py").write_text(
        "import os\n"
        "os.write(2, f'https://me:hunter2@hub.invalid {os.environ[\"HF_TOKEN\"]}'.encode())\n"
        "os.abort()"
    )
    result = volley("doctor", PYTHONPATH=str(tmp_path), HF_TOKEN="correct-horse")
    assert result.returncode == 1
    assert "(supported: 0.35 and 0.36; on Ascend, 0.35)" in result.stdout
    assert "stopped with status -6. https://***@hub.invalid ***\n" in result.stdout


def test_help_imports_neither_torch_nor_vllm():
    result = volley("--help", PYTHONPROFILEIMPORTTIME="1")
    imported = {line.split("|")[-1].strip() for line in result.stderr.splitlines()}
    assert "doctor" in result.stdout
    assert "vllm_volley.cli" in imported
    assert not imported & {"torch", "vllm", "numpy"}
