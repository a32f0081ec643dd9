"""The `volley` command, as a user runs it."""

import json
import os
import subprocess
import sys
from pathlib import Path

from tests.models import add_tokenizer, make_tiny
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


def test_a_torch_that_ends_its_process_is_reported_without_the_secret_it_prints(tmp_path):
    (tmp_path / "torch.py").write_text(
        "import os\n"
        "os.write(2, f'https://me:hunter2@hub.invalid {os.environ[\"HF_TOKEN\"]}'.encode())\n"
        "os.abort()"
    )
    result = volley("doctor", PYTHONPATH=str(tmp_path), HF_TOKEN="correct-horse")
    assert result.returncode == 1
    assert "(supported: 0.35.x)" in result.stdout
    assert "stopped with status -6. https://***@hub.invalid ***\n" in result.stdout


def test_help_imports_neither_torch_nor_vllm():
    result = volley("--help", PYTHONPROFILEIMPORTTIME="1")
    imported = {line.split("|")[-1].strip() for line in result.stderr.splitlines()}
    assert "doctor" in result.stdout
    assert "vllm_volley.cli" in imported
    assert not imported & {"torch", "vllm", "numpy"}
