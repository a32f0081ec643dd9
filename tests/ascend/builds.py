"""Huawei's real packages, and the simulated NPU, each kept out of the environment."""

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

from tests.cache import cached, version_of
from tests.kernels.builds import ROOT
from vllm_volley.backends.ascend import stack
from vllm_volley.releases import VLLM_ASCEND

HERE = Path(__file__).parent
GOOD = stack.KNOWN_GOOD[0]
CPU_TORCH = f"torch=={GOOD.torch}.0+cpu"
# Each group goes into a folder of its own, for the PYTHONPATH of the processes that need it.
PACKAGES = {
    "npu": [CPU_TORCH, f"torch-npu=={GOOD.torch_npu}.0"],
    # The newest on PyPI. It cannot drive a device on today's CANN, but its compiler needs none.
    "triton": ["triton-ascend==3.2.0", "ascendnpu-ir==1.2.0", "pybind11"],
    # With what its worker imports and vLLM does not bring.
    "vllm-ascend": [
        f"vllm-ascend=={VLLM_ASCEND}",
        "scipy",
        "concurrent-log-handler",
        "portalocker",
    ],
}


def install(name):
    def fill(folder):
        uv = Path(sys.executable).with_name("uv")
        command = [uv, "pip", "install", "--quiet", "--no-deps", "--python", sys.executable]
        with tempfile.TemporaryDirectory() as wheels:
            if CPU_TORCH in PACKAGES[name]:
                _download_cpu_torch(wheels)
                shutil.copy(HERE / "without_cuda.py", folder / "sitecustomize.py")
            command += ["--find-links", wheels, "--target", folder]
            subprocess.run([*command, *PACKAGES[name]], check=True)

    return cached(name, fill, PACKAGES[name], HERE / "without_cuda.py")


def _download_cpu_torch(folder):
    """PyPI has only CUDA builds, so this takes whatever other source pip is configured with."""
    command = [sys.executable, "-m", "pip", "download", "--no-deps", "--dest", folder, CPU_TORCH]
    if subprocess.run(command, capture_output=True).returncode:
        stop = pytest.fail if os.environ.get("CI") else pytest.skip
        stop(f"pip cannot find {CPU_TORCH}. Set PIP_EXTRA_INDEX_URL to PyTorch's CPU index.")


def _device(folder, real):
    includes = "torch/include", "torch_npu/include", "torch_npu/include/third_party/acl/inc"
    command = ["g++", "-std=c++20", "-shared", "-fPIC", "-Wl,-soname,libtorch_npu.so"]
    command += [*(f"-isystem{real}/{path}" for path in includes), HERE / "simulated_npu/device.cpp"]
    links = f"-L{real}/torch/lib", "-lc10", "-ltorch_cpu"
    subprocess.run([*command, "-o", folder / "libtorch_npu.so", *links], check=True)


def _ascend_c(folder, real):
    """As `pip install` builds it: the binding is compiled and linked against the real torch_npu."""
    with mock.patch.object(sys, "path", [str(real), *sys.path]):
        build = runpy.run_path(str(ROOT / "csrc/ascend/build.py"))["build"]
        build(str(HERE / "emulation/bisheng"), folder / "_kernels.so")


def simulated_npu(folder, real):
    """Puts it in `folder`, and returns the variables of a process that has it for torch_npu."""

    def fill(built):
        _ascend_c(built, real)
        _device(built, real)

    sources = ROOT / "csrc", HERE / "emulation", HERE / "simulated_npu/device.cpp"
    built = cached("simulated-npu", fill, *sources, str(real), version_of("g++"))
    shutil.copytree(built, folder, dirs_exist_ok=True)
    return {
        "VOLLEY_BACKEND": "ascend",
        "PYTHONPATH": f"{HERE}/simulated_npu:{real}",
        "TORCH_DEVICE_BACKEND_AUTOLOAD": "0",
        "TRITON_INTERPRET": "1",
        "SIMULATED_NPU_BUILD": str(folder),
        "SIMULATED_NPU_SCHEMAS": f"{real}/torch_npu/csrc/aten/npu_native_functions_by_codegen.yaml",
    }


def with_triton_ascend(variables, triton):
    """The simulated NPU's variables, with the real triton-ascend in place of Triton's interpreter.

    The simulated NPU stays first on the path, so start-up sees the release that its metadata names.
    """
    first, rest = variables["PYTHONPATH"].split(":", 1)
    return variables | {"PYTHONPATH": f"{first}:{triton}:{rest}", "TRITON_INTERPRET": "0"}


def with_vllm_ascend(variables, vendor, home):
    """The simulated NPU's variables, with the real vllm-ascend installed and chosen.

    home: takes the logs and settings that vllm-ascend writes as it starts.
    """
    path = f"{variables['PYTHONPATH']}:{vendor}"
    return variables | {"PYTHONPATH": path, "VOLLEY_BACKEND": "vllm-ascend", "HOME": str(home)}


def _stubs(library, answers):
    source = "".join(f"long {name}() {{ return {it}; }}\n" for name, it in answers.items())
    command = ["gcc", "-shared", "-fPIC", "-x", "c", "-", "-o", library]
    subprocess.run(command, input=source, text=True, check=True)


def without_cann(folder, real):
    """The variables of a process that imports the real torch_npu, where each call to CANN fails."""
    libraries = [*real.glob("torch_npu/lib/*.so"), *real.glob("torch_npu/_C*.so")]
    symbols = subprocess.check_output(["nm", "-D", *libraries], text=True)
    wanted = set(re.findall(r" U ((?:acl|rt[A-Z]|Msprof|Hccl|_ZN3atb)\w*)", symbols))
    wanted -= set(re.findall(r" [TW] (\w+)", symbols))
    # Those that return a string give null.
    answers = {name: 0 if name.endswith(("ErrMsg", "SocName")) else 100000 for name in wanted}
    _stubs(folder / "libascendcl.so", answers)
    for name in ("hccl", "acl_op_compiler", "ge_runner", "graph", "acl_tdt_channel", "atb"):
        _stubs(folder / f"lib{name}.so", {})
    return {
        "PYTHONPATH": str(real),
        "LD_LIBRARY_PATH": str(folder),
        "TORCH_DEVICE_BACKEND_AUTOLOAD": "0",
    }


def cann_home(folder, real):
    """Puts in `folder` as much of CANN as a Triton launcher needs, and returns as `without_cann`.

    torch_npu ships all of those headers but one.
    """
    headers = real / "torch_npu/include/third_party/acl/inc"
    shutil.copytree(headers, folder / "include")
    runtime = folder / "include/runtime/runtime"
    runtime.mkdir(parents=True)
    shutil.copy(HERE / "emulation/rt.h", runtime)
    (folder / "lib64").mkdir()
    variables = without_cann(folder / "lib64", real)
    names = "rtKernelLaunch", "rtGetC2cCtrlAddr", "MsprofRegisterCallback", "MsprofSysCycleTime"
    names += "MsprofGetHashId", "MsprofReportApi", "MsprofReportCompactInfo"
    _stubs(folder / "lib64/libruntime.so", dict.fromkeys((*names, "MsprofReportAdditionalInfo"), 0))
    return variables


def records(folder, kind):
    """What the simulated NPU recorded, from all of its processes."""
    found = {}
    for path in Path(folder).glob(f"{kind}-*.record"):
        with path.open("rb") as file:
            while file.peek(1):
                found.update([pickle.load(file)])
    return found


def run_suite(name, variables):
    command = [sys.executable, "-m", "pytest", "-q", "--tb=short", HERE / name]
    variables = os.environ | variables
    return subprocess.run(command, cwd=ROOT, env=variables, capture_output=True, text=True)


def check_all_passed(suite):
    all_passed = r"\d+ passed(, \d+ deselected)?(, \d+ warnings?)? in"
    assert re.match(all_passed, suite.stdout.splitlines()[-1]), suite.stdout
