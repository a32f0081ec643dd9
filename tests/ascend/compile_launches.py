"""Puts each recorded launch through triton-ascend and `bishengir-compile`, for an Ascend 910B.

It runs with triton-ascend in place of Triton, and loads vLLM and the backend as a worker does.
"""

import importlib
import os
import pkgutil
import subprocess
import sys
import tempfile
from pathlib import Path

import ascendnpuir
import torch
import torch_npu  # noqa: F401
import triton
import triton.language as tl
from triton._C.libtriton import ir
from triton.backends.ascend import compiler
from triton.backends.compiler import GPUTarget

from tests.ascend import builds

TARGET = GPUTarget("npu", "Ascend910B3", 0)
BISHENGIR = Path(ascendnpuir.__file__).parent / "bin/bishengir-compile"
# What triton-ascend passes it, under TRITON_ALL_BLOCKS_PARALLEL.
FLAGS = ["auto-multi-buffer", "auto-bind-sub-block", "auto-blockify-loop"]
FLAGS += ["hfusion-compile", "hivm-compile", "triton-kernel-compile"]
# Tiny models give these constants small values. These are for 262,144 tokens and 15 drafts.
LARGEST = {
    "PADDED_NUM_BLOCKS": 256,
    "PADDED_RESAMPLE_NUM_BLOCKS": 256,
    "PADDED_VOCAB_NUM_BLOCKS": 32,
    "TOPK_BLOCK_SIZE": 32,
    "CHUNKS": 8,
    "WIDTH": 16,
    "BLOCK_L": 1024,
    "N_BLOCKS_PO2": 256,
}


def compile_only(source, target, options):
    """Every step but the last, `hivmc`, which only CANN has."""
    backend, context = compiler.AscendBackend(target), ir.context()
    ir.load_dialects(context)
    parsed = backend.parse_options(options)
    hooks = backend.get_codegen_implementation(), backend.get_module_map()
    metadata = dict(vars(parsed))
    module = compiler.make_ttir(source.make_ir(parsed, *hooks, context), metadata, parsed)
    linalg = compiler.ttir_to_linalg(module, metadata, parsed, named_ops=True)
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "kernel.mlir").write_text(compiler._parse_linalg_metadata(linalg, metadata)[0])
        command = [BISHENGIR, "kernel.mlir", f"--target={target.arch}", f"--save-temps={folder}"]
        command += [f"--enable-{flag}=true" for flag in FLAGS]
        result = subprocess.run([*command, "-o", "out"], cwd=folder, capture_output=True, text=True)
        errors = [it for it in result.stderr.splitlines() if "error:" in it and "hivmc" not in it]
        if errors or not Path(folder, "module.hivm.opt.mlir").exists():
            raise RuntimeError(errors or result.stderr)
    return source


def check(kernel, arguments):
    while not isinstance(kernel, triton.JITFunction):
        kernel = kernel.fn

    def given(value):
        if isinstance(value, torch.dtype):
            return triton.MockTensor(value)
        return tl.dtype(value) if isinstance(value, str) else value

    if kernel.binder is None:
        kernel.create_binder(compiler.AscendBackend(TARGET))
    kernel.compile = compile_only
    kernel.run(grid=(1,), warmup=True, **{name: given(it) for name, it in arguments.items()})


def enlarged(variant):
    """As a real vocabulary gives it. Its counts of blocks are not 1, which Triton would fold in."""
    if not LARGEST.keys() & dict(variant).keys():
        return variant
    return tuple(
        (key, 17 if key.islower() and value == 1 else LARGEST.get(key, value))
        for key, value in variant
    )


def main():
    from vllm.platforms import current_platform
    from vllm.plugins import load_general_plugins

    driver = triton.runtime.driver.active
    driver.get_current_target = lambda: TARGET
    driver.get_current_device = driver.get_current_stream = lambda *_: 0
    load_general_plugins()
    current_platform.register_triton_kernel_overrides()
    for name in builds.records(os.environ["STAND_IN_BUILD"], "module"):
        if ".third_party." not in name:  # The host copes without those.
            importlib.import_module(name)

    launches = set(builds.records(os.environ["STAND_IN_BUILD"], "launch"))
    launches |= {(name, enlarged(variant)) for name, variant in launches}
    for name, variant in sorted(launches, key=str):
        try:
            check(pkgutil.resolve_name(name), dict(variant))
            print("passed", name)
        except Exception as error:
            print("refused", name, dict(variant), repr(getattr(error, "stderr", error))[-600:])

    # The check can fail: at its usual size, this kernel overflows the on-chip buffer.
    name, variant = next(launch for launch in launches if "_penalties_" in launch[0])
    try:
        check(pkgutil.resolve_name(name), dict(variant) | {"BLOCK_SIZE": 8192})
    except RuntimeError as error:
        print("oversized:", error, file=sys.stderr)


main()
