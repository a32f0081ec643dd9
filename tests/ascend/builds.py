"""Huawei's real packages, and the stand-in for the device, each kept out of the environment."""

import pickle
import re
import runpy
import subprocess
import sys
from pathlib import Path
from unittest import mock

import torch

from tests.kernels.builds import ROOT

HERE = Path(__file__).parent
# triton-ascend would overwrite Triton, and torch_npu would stop torch importing without CANN.
PACKAGES = {
    "npu": ["torch-npu==2.14.0"],
    "triton": ["triton-ascend==3.2.0", "ascendnpu-ir==1.2.0", "pybind11"],
}


def install(name, folder):
    uv = Path(sys.executable).with_name("uv")
    command = [uv, "pip", "install", "--quiet", "--no-deps", "--python", sys.executable]
    subprocess.run([*command, "--target", folder / name, *PACKAGES[name]], check=True)
    return folder / name


def _against_torch(source, library, *flags):
    home = Path(torch.__file__).parent
    command = ["g++", "-std=c++20", "-shared", "-fPIC", f"-isystem{home}/include", *flags]
    links = f"-L{home}/lib", "-lc10", "-ltorch_cpu"
    subprocess.run([*command, source, "-o", library, *links], check=True)


def stand_in(folder, real):
    """Builds it in `folder`, and returns the variables of a process that has it for torch_npu."""
    headers = [f"-isystem{real}/torch_npu/include{path}" for path in ("", "/third_party/acl/inc")]
    library = folder / "libtorch_npu.so"
    _against_torch(HERE / "stand_in/device.cpp", library, f"-Wl,-soname,{library.name}", *headers)
    return {
        "VOLLEY_BACKEND": "ascend",
        "PYTHONPATH": str(HERE / "stand_in"),
        "TRITON_INTERPRET": "1",
        "STAND_IN_BUILD": str(folder),
        "STAND_IN_SCHEMAS": f"{real}/torch_npu/csrc/aten/npu_native_functions_by_codegen.yaml",
    }


def ascend_c(folder, real):
    """As `pip install` builds it: the binding is compiled and linked against the real torch_npu."""
    with mock.patch.object(sys, "path", [str(real), *sys.path]):
        build = runpy.run_path(str(ROOT / "csrc/ascend/build.py"))["build"]
        build(str(HERE / "emulation/bisheng"), folder / "_kernels.so")


def without_cann(folder, real):
    """The variables of a process that imports the real torch_npu, where each call to CANN fails."""
    libraries = [*real.glob("torch_npu/lib/*.so"), *real.glob("torch_npu/_C*.so")]
    symbols = subprocess.check_output(["nm", "-D", *libraries], text=True)
    wanted = set(re.findall(r" U ((?:acl|rt[A-Z]|Msprof|Hccl|_ZN3atb)\w*)", symbols))
    wanted -= set(re.findall(r" [TW] (\w+)", symbols))
    # Those that return a string give null.
    answers = {name: 0 if name.endswith(("ErrMsg", "SocName")) else 100000 for name in wanted}
    source = "".join(f"long {name}() {{ return {it}; }}\n" for name, it in answers.items())
    command = ["gcc", "-shared", "-fPIC", "-x", "c", "-", "-o"]
    subprocess.run([*command, folder / "libascendcl.so"], input=source, text=True, check=True)
    for name in ("hccl", "acl_op_compiler", "ge_runner", "graph", "acl_tdt_channel", "atb"):
        subprocess.run([*command, folder / f"lib{name}.so"], input="", text=True, check=True)
    _against_torch(HERE / "forget_cuda.cpp", folder / "libforget_cuda.so")
    return {
        "PYTHONPATH": str(real),
        "LD_LIBRARY_PATH": str(folder),
        "TORCH_DEVICE_BACKEND_AUTOLOAD": "0",
    }


def records(folder, kind):
    """What the stand-in recorded, from all of its processes."""
    found = {}
    for path in Path(folder).glob(f"{kind}-*.record"):
        with path.open("rb") as file:
            while file.peek(1):
                found.update([pickle.load(file)])
    return found
