"""Huawei's real packages, and the stand-in for the device, each kept out of the environment."""

import os
import pickle
import re
import runpy
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path
from unittest import mock

import pytest

from tests.kernels.builds import ROOT

HERE = Path(__file__).parent
CPU_TORCH = "torch==2.13.0+cpu"
# Each group goes into a folder of its own, for the PYTHONPATH of the processes that need it.
PACKAGES = {
    "npu": [CPU_TORCH, "torch-npu==2.13.0"],
    "triton": ["triton-ascend==3.2.0", "ascendnpu-ir==1.2.0", "pybind11"],
}


def install(name, folder):
    uv = Path(sys.executable).with_name("uv")
    command = [uv, "pip", "install", "--quiet", "--no-deps", "--python", sys.executable]
    with tempfile.TemporaryDirectory() as wheels:
        if CPU_TORCH in PACKAGES[name]:
            _download_cpu_torch(wheels)
        command += ["--find-links", wheels, "--target", folder / name]
        subprocess.run([*command, *PACKAGES[name]], check=True)
    if CPU_TORCH in PACKAGES[name]:
        shutil.copy(HERE / "without_cuda.py", folder / name / "sitecustomize.py")
    return folder / name


def _download_cpu_torch(folder):
    """PyPI has only CUDA builds, so this takes whatever other source pip is configured with."""
    command = [sys.executable, "-m", "pip", "download", "--no-deps", "--dest", folder, CPU_TORCH]
    if subprocess.run(command, capture_output=True).returncode:
        stop = pytest.fail if os.environ.get("CI") else pytest.skip
        stop(f"pip cannot find {CPU_TORCH}. Set PIP_EXTRA_INDEX_URL to PyTorch's CPU index.")


def _against_torch(real, source, library, *flags):
    command = ["g++", "-std=c++20", "-shared", "-fPIC", f"-isystem{real}/torch/include", *flags]
    links = f"-L{real}/torch/lib", "-lc10", "-ltorch_cpu"
    subprocess.run([*command, source, "-o", library, *links], check=True)


def stand_in(folder, real):
    """Builds it in `folder`, and returns the variables of a process that has it for torch_npu."""
    headers = [f"-isystem{real}/torch_npu/include{path}" for path in ("", "/third_party/acl/inc")]
    library = folder / "libtorch_npu.so"
    flags = f"-Wl,-soname,{library.name}", *headers
    _against_torch(real, HERE / "stand_in/device.cpp", library, *flags)
    return {
        "VOLLEY_BACKEND": "ascend",
        "PYTHONPATH": f"{HERE}/stand_in:{real}",
        "TORCH_DEVICE_BACKEND_AUTOLOAD": "0",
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
    _against_torch(real, HERE / "forget_cuda.cpp", folder / "libforget_cuda.so")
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
