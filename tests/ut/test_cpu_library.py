from pathlib import Path

import pytest
import torch

from tests.ut import op_cases
from vllm_volley import ops
from vllm_volley.ops import cpu
from vllm_volley.ops.cpu import library

F32 = torch.float32
VALID = {
    ops.linear: lambda: op_cases.linear(F32, "int8", 3, 200, 130),
    ops.add_low_rank: lambda: op_cases.add_low_rank(F32, 3, 8, 4, (5, 6)),
    ops.rms_norm: lambda: op_cases.rms_norm(F32, 3, 8, True, False),
    ops.rotary: lambda: op_cases.rotary(F32, 3, 2, 8, 8),
    ops.write_kv: lambda: op_cases.write_kv(F32, 3, 2, 8, 16),
    ops.paged_attention: lambda: op_cases.paged_attention(F32, 4, 2, 8, 16, 0, 0.0),
}


@pytest.mark.parametrize(
    ("op", "name", "spoil", "message"),
    [
        (ops.linear, "x", lambda x: x[:, :100], "weights must be"),
        (ops.linear, "x", lambda x: x.T.contiguous().T, "contiguous rows"),
        (ops.linear, "out", lambda out: out[:2], "out must be"),
        (ops.linear, "scales", lambda _: None, "int8 weights need scales"),
        (ops.linear, "weight_format", lambda _: "original", "original weights take no scales"),
        (ops.linear, "weight_format", lambda _: "int4", "weights must be"),
        (ops.linear, "group_size", lambda _: 64, "scales must be"),
        (ops.linear, "bias", lambda bias: bias.half(), "bias must be"),
        (ops.add_low_rank, "slots", lambda slots: slots + 4, "outside the slots"),
        (ops.add_low_rank, "out", lambda out: out[:, :10], "must fill the outputs"),
        (ops.rms_norm, "x", lambda x: x.double(), "float32, bfloat16 or float16"),
        (ops.rotary, "positions", lambda positions: positions + 50, "outside the rotary table"),
        (ops.rotary, "positions", lambda positions: positions.int(), "positions must be"),
        (ops.rotary, "head_size", lambda _: 4, "does not fit an attention head"),
        (ops.write_kv, "slot_mapping", lambda slots: slots + 999, "outside the cache"),
        (ops.write_kv, "cache", lambda cache: cache[:, :, :8], "must divide by 16"),
        (ops.paged_attention, "block_table", lambda table: table + 999, "outside the cache"),
        (ops.paged_attention, "block_table", lambda table: table - 999, "outside the cache"),
        (ops.paged_attention, "block_table", lambda table: table[:, :2], "longer than its block"),
        (ops.paged_attention, "seq_lens", lambda lens: lens - 1, "shorter than its query"),
        (ops.paged_attention, "query_start_loc", lambda starts: starts + 1, "outside the queries"),
    ],
)
def test_a_bad_argument_is_refused_before_anything_is_written(op, name, spoil, message):
    cpu.install()
    arguments = VALID[op]()
    arguments[name] = spoil(arguments[name])
    before = arguments[op.writes[0]].clone()
    with pytest.raises((ValueError, IndexError), match=message):
        op(**arguments)
    assert torch.equal(arguments[op.writes[0]], before)


def test_the_best_instruction_set_is_the_one_torch_finds(monkeypatch):
    monkeypatch.delenv("VOLLEY_CPU_ISA", raising=False)
    expected = {"AVX512": "avx512", "AVX2": "avx2"}.get(torch.backends.cpu.get_cpu_capability())
    if "avx512_vnni" in (words := {*Path("/proc/cpuinfo").read_text().split()}):
        expected = "avx512_amd" if {"AuthenticAMD", "avx512_bf16"} <= words else "avx512_vnni"
        expected = "amx" if {"amx_bf16", "avx512_bf16"} <= words else expected
    assert library.chosen() == (expected or "portable")


def test_an_instruction_set_that_the_cpu_lacks_is_refused(monkeypatch):
    monkeypatch.setattr(library, "supported", lambda: ("portable", "avx2"))
    monkeypatch.setenv("VOLLEY_CPU_ISA", "avx512")
    with pytest.raises(ValueError, match=r"cannot run.*auto, portable, avx2"):
        library.chosen()


def test_missing_kernels_are_reported_with_the_fix():
    with pytest.raises(RuntimeError, match=r"not built.*Reinstall"):
        library._load("absent")
