"""The CUDA kernels and their Triton kernels, as far as each can be checked on this machine."""

import re
import runpy
import shutil
import subprocess
import sysconfig
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
from torch._subclasses import FakeTensorMode

from tests.cache import cached, version_of
from tests.kernels import builds, cases
from vllm_volley import ops
from vllm_volley.ops import cuda
from vllm_volley.ops.arguments import BLOCKS_AN_SM
from vllm_volley.ops.cuda.native import Library

NO_GPU = not torch.cuda.is_available()
EMULATE = """
import sys
from tests.kernels import cases
from vllm_volley.ops.cuda.native import Library
cases.check(eval(sys.argv[2], vars(cases)), Library(sys.argv[1]))
"""
INTERPRET = """
from tests.kernels import cases
from tests.triton_interpreter import patch_the_language_once_a_launch
from vllm_volley.ops import triton_kernels
patch_the_language_once_a_launch()
cases.check(cases.CASES, triton_kernels)
"""
REHEARSE = """
import runpy, sys, types
sys.modules["vllm"] = None
gpu = types.SimpleNamespace(**runpy.run_path("benchmarks/gpu.py"))
gpu.import_checkout()
from made_drafter import MadeDrafter
from vllm_volley.ops.cuda.native import Library
def once(jobs):
    for job in jobs.values():
        job()
    return dict.fromkeys(jobs, 1)
where, shape = (Library(sys.argv[1]), once, "cpu"), dict(depth=1, width=256, vocab_size=50)
figures = gpu.copies(*where, 2**20), gpu.verification(*where, 2, 9), gpu.drafting(*where, **shape)
drafter = MadeDrafter(where[0], 2, "cpu", **shape)
print(*map(len, figures), list(drafter.in_parallel().shape), list(drafter.in_sequence().shape))
gpu.main()
"""


@pytest.fixture(scope="module")
def compiled():
    """With the nvcc of the toolkit that the pinned torch installs."""
    major = torch.version.cuda.split(".")[0]
    nvcc = Path(sysconfig.get_path("purelib")) / f"nvidia/cu{major}/bin/nvcc"

    def fill(folder):
        build = runpy.run_path(str(builds.ROOT / "csrc/cuda/build.py"))["build"]
        build(str(nvcc), folder / "kernels.so")

    return str(cached("nvcc", fill, builds.ROOT / "csrc", version_of(nvcc)) / "kernels.so")


def test_the_cuda_source_passes_every_case_in_emulation_under_sanitizers():
    library = builds.emulated_cuda(*builds.SANITIZERS)
    result = builds.python(EMULATE, library, "CASES + LARGE", **builds.sanitized())
    assert f"{len(cases.CASES + cases.LARGE)} cases passed" in result.stdout, result.stderr


def test_the_emulation_catches_a_missing_barrier(tmp_path):
    sources = shutil.copytree(builds.ROOT / "csrc", tmp_path / "csrc") / "cuda"
    text = (sources / "memcpy.cu").read_text()
    (sources / "memcpy.cu").write_text(text.replace("if (copy.overlaps()) __syncthreads();", ""))
    library = Library(builds.emulated_cuda("-O0", sources=sources))
    with pytest.raises(AssertionError, match="shifts onto themselves"):
        cases.check(cases.CASES[: len(cases.COPIES)], library)


def test_the_triton_kernels_pass_every_case_in_the_interpreter():
    result = builds.python(INTERPRET, TRITON_INTERPRET="1", CUDA_VISIBLE_DEVICES="")
    assert f"{len(cases.CASES)} cases passed" in result.stdout, result.stderr


def test_each_triton_variant_compiles_for_a_gpu(monkeypatch):
    import triton
    from triton.backends.compiler import GPUTarget
    from triton.runtime.jit import mangle_type

    from vllm_volley.ops import triton_kernels

    built = []

    def compile_only(kernel, *, grid, warmup, num_warps=4, **given):
        constants = {
            name: value for name, value in given.items() if name.isupper() or value is None
        }
        types = {
            name: "constexpr" if name in constants else mangle_type(given[name])
            for name in kernel.arg_names
        }
        source = triton.compiler.ASTSource(kernel, types, constants)
        built.append(triton.compile(source, GPUTarget("cuda", 80, 32), {"num_warps": num_warps}))

    monkeypatch.setattr(triton.JITFunction, "run", compile_only)
    triton_kernels.batch_memcpy(*torch.zeros(3, 2, dtype=torch.int64))
    triton_kernels.lay_out_draft(**cases.layout_arguments(2, 3, 2, 0, 16))
    for rule in cases.RULES:
        triton_kernels.verify(**cases.verify_arguments(40000, torch.bfloat16, [2, 3], rule))
    assert len(built) == 9
    assert all(kernel.asm["cubin"] for kernel in built)
    assert "ld.global.v4" in built[0].asm["ptx"], "the copies are not vectorised"


def test_the_nvcc_build_loads_and_is_used_only_where_it_can_run(compiled, monkeypatch):
    monkeypatch.setattr(cuda, "find_spec", lambda _: SimpleNamespace(origin=compiled))
    implementations, problem = cuda.load()
    if NO_GPU:
        assert "cannot run here (probe: CUDA driver" in problem
        assert implementations.__name__.endswith("triton_kernels")
        with pytest.raises(RuntimeError, match="verify: CUDA driver"):
            Library(compiled).verify(**cases.verify_arguments(9, torch.float16, [2], "greedy"))
    else:
        assert (type(implementations), problem) == (Library, None)
    monkeypatch.setattr(cuda, "find_spec", lambda _: None)
    assert "without a working nvcc" in cuda.load()[1]


def inspected(library, *flags):
    """cuobjdump's report, with the copy of it that Triton carries."""
    tools = Path(sysconfig.get_path("purelib")) / "triton/backends/nvidia/bin"
    command = [tools / "cuobjdump", *flags, library]
    return subprocess.check_output(command, text=True, env={"PATH": str(tools)})


def test_all_the_blocks_that_batch_memcpy_launches_run_at_once(compiled):
    usage = re.findall(r"batch_memcpy.*\n *REG:(\d+)", inspected(compiled, "-res-usage"))
    assert len(usage) == 3
    assert max(map(int, usage)) * 512 * BLOCKS_AN_SM <= 65536  # An SM's registers.


def test_typical_verification_takes_at_most_12_instructions_a_logit(compiled):
    """An H100 can issue about 20 in the time that it takes to read one."""
    code = inspected(compiled, "-sass", "-arch", "sm_90")
    (kernel,) = (it for it in code.split("Function : ") if re.match(r"\S*BFloat16ELb1", it))
    loops = re.findall(r"/\*(\w{4})\*/.* BRA 0x(\w+)", kernel)
    # The longest loop takes 32 logits a turn, and an instruction has 16 bytes.
    longest = max(int(end, 16) - int(start, 16) for end, start in loops) / 16
    assert 4 < longest / 32 <= 12


@pytest.mark.parametrize(
    ("op", "arguments"),
    [
        (
            ops.batch_memcpy,
            dict.fromkeys(["sources", "destinations", "sizes"], torch.zeros(2).long()),
        ),
        (ops.lay_out_draft, cases.layout_arguments(2, 3, 2, 0, 16)),
        (ops.verify, cases.verify_arguments(9, torch.float16, [2, 3], "sampled typical")),
    ],
    ids=lambda value: getattr(value, "name", ""),
)
def test_each_op_has_a_cuda_kernel_a_schema_of_its_writes_and_a_fake_kernel(op, arguments):
    cuda.install()
    assert torch._C._dispatch_has_kernel_for_dispatch_key(f"volley::{op.name}", "CUDA")
    schema = op.overload._schema.arguments
    assert [argument.name for argument in schema] == list(arguments)
    assert tuple(argument.name for argument in schema if argument.is_write) == op.writes
    with FakeTensorMode():
        fakes = {
            name: torch.empty(value.shape, dtype=value.dtype, device="cuda")
            for name, value in arguments.items()
            if isinstance(value, torch.Tensor)
        }
        assert op.overload(**arguments | fakes) is None


@pytest.mark.parametrize(
    ("name", "spoil"),
    [
        ("logits", lambda logits: logits.double()),
        ("logits", lambda logits: logits[:, ::2]),
        ("inputs", lambda inputs: inputs.long()),
        ("samples", lambda samples: samples[1:]),
        ("typical", lambda typical: typical.to("meta")),
    ],
)
def test_a_bad_argument_is_refused_before_any_launch(name, spoil, compiled):
    arguments = cases.verify_arguments(9, torch.float16, [2, 3], "sampled typical")
    with pytest.raises(ValueError, match=f"{name} must be"):
        Library(compiled).verify(**arguments | {name: spoil(arguments[name])})


@pytest.mark.skipif(NO_GPU, reason="this machine has no NVIDIA GPU")
@pytest.mark.parametrize("kind", ["compiled", "triton"])
def test_every_case_passes_on_the_gpu_and_in_a_graph(kind, compiled):
    from vllm_volley.ops import triton_kernels

    implementations = Library(compiled) if kind == "compiled" else triton_kernels
    cases.check(cases.CASES + cases.LARGE, implementations, "cuda")
    cases.check(cases.CASES + cases.LARGE, implementations, "cuda", cases.in_a_graph)


def test_the_gpu_command_needs_no_vllm_and_each_of_its_jobs_runs():
    result = builds.python(REHEARSE, builds.emulated_cuda(), CUDA_VISIBLE_DEVICES="")
    assert result.stdout.split() == ["4", "4", "2", "[2,", "8]", "[2,", "8]"], result.stderr
    assert result.stderr.splitlines()[-1] == "This needs an NVIDIA GPU, and torch finds none."
