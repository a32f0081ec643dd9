"""triton-ascend with no device. This module imports only where that is the process's Triton."""

import functools
import signal
import subprocess
import tempfile
from pathlib import Path
from types import SimpleNamespace

import ascendnpuir
import torch
import triton
from triton._C.libtriton import ir
from triton.backends.ascend import compiler
from triton.backends.compiler import GPUTarget

from tests.ascend.lowered import interpreter, mlir

TARGET = GPUTarget("npu", "Ascend910B3", 0)
BISHENGIR = Path(ascendnpuir.__file__).parent / "bin/bishengir-compile"
# What triton-ascend passes it, under TRITON_ALL_BLOCKS_PARALLEL.
FLAGS = ["auto-multi-buffer", "auto-bind-sub-block", "auto-blockify-loop"]
FLAGS += ["hfusion-compile", "hivm-compile", "triton-kernel-compile"]
# This release reads freed memory while it lowers some kernels, and crashes about one time in ten.
ATTEMPTS = 6


def lower(kernel, *args, **kwargs):
    """The variant of `kernel` that these arguments select: its source, metadata and linalg."""
    driver = triton.runtime.driver.active
    driver.get_current_target = lambda: TARGET
    driver.get_current_device = driver.get_current_stream = lambda *_: 0
    kwargs.pop("has_auto_blockify_blacklist_op", None)  # An option of later releases.
    if kernel.binder is None:
        kernel.create_binder(compiler.AscendBackend(TARGET))
    kernel.compile = _to_linalg
    return _compile(kernel, *args, grid=(1,), warmup=True, **kwargs)


_compile = triton.JITFunction.run


def _to_linalg(source, target, options):
    backend, context = compiler.AscendBackend(target), ir.context()
    ir.load_dialects(context)
    parsed = backend.parse_options(options)
    hooks = backend.get_codegen_implementation(), backend.get_module_map()
    metadata = dict(vars(parsed))
    module = compiler.make_ttir(source.make_ir(parsed, *hooks, context), metadata, parsed)
    for attempts_left in reversed(range(ATTEMPTS)):
        try:
            linalg = compiler.ttir_to_linalg(module, metadata, parsed, named_ops=True)
            break
        except subprocess.CalledProcessError as error:
            if error.returncode != -signal.SIGSEGV or not attempts_left:
                raise
    linalg = compiler._parse_linalg_metadata(linalg, metadata)[0]
    return SimpleNamespace(source=source, metadata=metadata, linalg=linalg)


@functools.cache
def errors(linalg):
    """From every later step but the last, `hivmc`, which only CANN has."""
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "kernel.mlir").write_text(linalg)
        command = [BISHENGIR, "kernel.mlir", f"--target={TARGET.arch}", f"--save-temps={folder}"]
        command += [f"--enable-{flag}=true" for flag in FLAGS]
        result = subprocess.run([*command, "-o", "out"], cwd=folder, capture_output=True, text=True)
        found = [it for it in result.stderr.splitlines() if "error:" in it and "hivmc" not in it]
        finished = Path(folder, "module.hivm.opt.mlir").exists()
    return found or ([] if finished else [result.stderr])


@functools.cache
def _parse(linalg):
    command = [compiler._get_triton_adapter_opt_path(), "--mlir-print-op-generic"]
    command += ["--mlir-print-local-scope"]
    return mlir.parse(subprocess.check_output(command, input=linalg, text=True))


def interpret_launches():
    """From now on a launch runs its lowered code. Returns what has run, as a set that grows."""
    launched, addressed = set(), []

    def data_ptr(tensor):
        addressed.append(tensor)
        return torch._C.TensorBase.data_ptr(tensor)

    def run(kernel, *args, grid, warmup, **kwargs):
        count = len(addressed)
        lowered = lower(kernel, *args, **kwargs)
        del addressed[count:]  # Triton takes each argument's address, to see how it is aligned.
        launched.add((f"{kernel.module}.{kernel.__name__}", lowered.linalg))
        given = dict(zip(kernel.arg_names, args, strict=False)) | kwargs
        source = lowered.source
        arguments = {it: given[it] for it in source.signature if it not in source.constants}
        grid = grid(given) if callable(grid) else grid
        try:
            interpreter.launch(_parse(lowered.linalg), grid, arguments, addressed)
        except AssertionError as error:
            raise type(error)(f"{kernel.__name__}: {error}") from None

    torch.Tensor.data_ptr, triton.JITFunction.run = data_ptr, run
    return launched
