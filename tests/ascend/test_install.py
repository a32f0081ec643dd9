"""From the packages that Huawei runs vLLM on to a start-up that either works or gives the fix."""

import itertools
import json
import re
import shutil
import subprocess
import sys
import zipfile
from importlib.util import find_spec
from pathlib import Path

import pytest

from tests.ascend import builds
from tests.kernels.builds import ROOT, python
from vllm_volley.backends.ascend import stack

MANUAL = (ROOT / "docs/hardware/ascend-install.md").read_text()
# The pins of vllm-ascend 0.35.0rc1. The first three are on Huawei's and PyTorch's indexes alone.
OFF_PYPI = {
    "torch": "2.13.0+cpu",
    "torch-npu": "2.13.0.post1+dev20261216",
    "triton-ascend": "3.6.0+dev20261215",
}
VENDOR = OFF_PYPI | {"torchvision": "0.28.0", "transformers": "5.19.0"}
VENDOR_STACK = stack.Stack("3.12.12", "9.2.1", "2.13.0+cpu", "0.28.0", *list(OFF_PYPI.values())[1:])
MACHINES = list(itertools.product(("3.11", "3.12"), ("x86_64", "aarch64")))


def metadata(name, version):
    folder = f"{name.replace('-', '_')}-{version}.dist-info"
    return folder, f"Metadata-Version: 2.1\nName: {name}\nVersion: {version}\n"


def resolve(folder, requirements, python_version, machine):
    """Each package's version. Wheels with metadata alone stand for those that PyPI lacks."""
    for name, version in OFF_PYPI.items():
        info, text = metadata(name, version)
        with zipfile.ZipFile(
            folder / info.replace(".dist-info", "-py3-none-any.whl"), "w"
        ) as wheel:
            wheel.writestr(f"{info}/METADATA", text)
    command = [Path(sys.executable).with_name("uv"), "pip", "compile", "-", "--find-links", folder]
    command += ["--python-version", python_version, "--no-python-downloads"]
    command += ["--python-platform", f"{machine}-manylinux_2_34"]
    result = subprocess.run(command, input="\n".join(requirements), capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
    return dict(re.findall(r"^(\S+)==(\S+)", result.stdout, re.M))


@pytest.mark.parametrize(("python_version", "machine"), MACHINES)
def test_it_resolves_beside_the_vendors_stack_and_replaces_none_of_it(
    python_version, machine, tmp_path
):
    pins = [f"{name}=={version}" for name, version in VENDOR.items()]
    resolved = resolve(tmp_path, [*pins, f"{ROOT}[ascend,adapt]"], python_version, machine)
    assert resolved.items() >= VENDOR.items()
    assert not resolved.keys() & {"vllm", "triton"}  # Either would write over the vendor's.


@pytest.mark.parametrize(("python_version", "machine"), MACHINES)
def test_the_extra_adds_the_known_good_torch_npu_beside_a_cpu_torch(
    python_version, machine, tmp_path
):
    wanted = [f"torch=={OFF_PYPI['torch']}", f"torch-npu!={OFF_PYPI['torch-npu']}"]
    resolved = resolve(tmp_path, [*wanted, f"{ROOT}[ascend]"], python_version, machine)
    assert resolved["torch-npu"].startswith(f"{builds.GOOD.torch_npu}.")


def test_a_real_launcher_compiles_and_loads_against_torch_and_torch_npu(
    real, triton_ascend, tmp_path
):
    variables = builds.cann_home(tmp_path, real)
    variables |= {"PYTHONPATH": f"{triton_ascend}:{real}", "TRITON_CACHE_DIR": f"{tmp_path}/cache"}
    result = python("import tests.ascend.build_launcher", tmp_path, **variables)
    assert "<built-in function launch>" in result.stdout, result.stderr


@pytest.fixture
def cpu_torch(monkeypatch):
    monkeypatch.setattr(stack, "cuda_problem", lambda: None)


def test_the_vendors_set_starts_in_silence(cpu_torch):
    assert (stack.fault(VENDOR_STACK), stack.doubt(VENDOR_STACK)) == (None, None)


@pytest.mark.parametrize(
    "changes",
    [
        {"cann": "10.0.RC1"},
        {"triton_ascend": "3.10.0"},
        {"torch": "2.14.0+cpu", "torch_npu": "2.14.0"},
        {"cann": "9.1.0", "triton_ascend": "3.2.2"},
    ],
)
def test_an_unknown_set_gets_a_warning_that_names_a_good_one(changes, cpu_torch):
    found = VENDOR_STACK._replace(**changes)
    assert stack.fault(found) is None
    assert re.match(f"{re.escape(stack.describe(found))}.*install CANN 9.2", stack.doubt(found))


@pytest.mark.parametrize(
    ("changes", "cause", "command"),
    [
        ({"torch_npu": ""}, "torch_npu is not installed", stack.GET_TORCH_NPU),
        ({"torch_npu": "2.10.0.post4"}, "does not fit torch 2.13", stack.GET_TORCH_NPU),
        ({"cann": "8.3.RC1"}, "CANN is 8.3.RC1", stack.SET_ENV),
        ({"triton_ascend": ""}, "triton-ascend is not installed", stack.GET_TRITON[-1]),
        ({"triton_ascend": "3.2.0"}, "cannot build its driver", stack.GET_TRITON[-1]),
        ({"triton_ascend": "3.2.0rc4"}, "cannot build its driver", stack.GET_TRITON[-1]),
        (
            {"torch": "2.14.0+cpu", "torch_npu": "2.14.0", "triton_ascend": "3.2.2"},
            "need C++20",
            stack.GET_TORCH,
        ),
    ],
)
def test_a_broken_set_is_refused_with_the_commands(changes, cause, command, cpu_torch):
    message = stack.fault(VENDOR_STACK._replace(**changes))
    assert cause in message
    assert command in message


@pytest.fixture
def beside_cuda_torch(tmp_path):
    """What `pip install vllm torch-npu` leaves. This torch_npu aborts, as the real one does."""
    assert stack.cuda_problem(), "the tests' own torch must be PyPI's, which is a CUDA build"
    folder, text = metadata("torch-npu", "2.14.0")
    files = {
        f"{folder}/METADATA": text,
        f"{folder}/entry_points.txt": "[torch.backends]\ntorch_npu = torch_npu:_autoload\n",
        "torch_npu/__init__.py": "import os; os.abort()",
        "x86_64-linux/ascend_all_cann_install.info": "innerversion=V100\nVersion=9.2.1\n",
    }
    for name, text in files.items():
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).write_text(text)
    return {"PYTHONPATH": str(tmp_path), "ASCEND_HOME_PATH": str(tmp_path), "VOLLEY_BACKEND": ""}


def test_importing_vllm_gives_the_commands_where_it_would_abort(beside_cuda_torch):
    result = python("import vllm", **beside_cuda_torch)
    assert result.returncode == 1
    assert result.stderr.splitlines()[-1] == f"Volley: {stack.cuda_problem()}."


def test_the_guard_lets_a_program_ask_whether_torch_npu_exists(beside_cuda_torch):
    code = "import importlib.util as it; assert it.find_spec('torch_npu')"
    assert python(code, **beside_cuda_torch).returncode == 0


def test_the_doctor_reports_such_a_stack_with_the_commands(beside_cuda_torch):
    code = "import sys, vllm_volley.cli as it; sys.exit(it.main(['doctor', '--json']))"
    result = python(code, **beside_cuda_torch)
    findings = {it["name"]: it for it in json.loads(result.stdout)["findings"]}
    assert result.returncode == 1
    assert findings["CANN"]["detail"].startswith("9.2.1 ")
    assert not findings["Ascend stack"]["ok"]
    assert stack.GET_TORCH in findings["Ascend stack"]["detail"]


def test_a_broken_triton_is_named_before_vllm_imports_it(simulated_npu, triton_ascend):
    variables = simulated_npu | {"PYTHONPATH": f"{triton_ascend}:{simulated_npu['PYTHONPATH']}"}
    result = python("import vllm.triton_utils", **variables | {"TRITON_INTERPRET": "0"})
    assert result.returncode == 0, result.stderr
    assert "triton-ascend 3.2.0 cannot build its driver" in result.stdout + result.stderr


def test_the_manual_has_the_codes_table_and_commands():
    def row(cells):
        return f"| {' | '.join(cells)} |\n"

    header = row(stack.name_of(part) for part in stack.Stack._fields)
    table = header + "|---" * len(stack.Stack._fields) + "|\n" + "".join(map(row, stack.KNOWN_GOOD))
    assert f"\n\n{table}\n" in MANUAL
    # triton-ascend comes last of the stack, and the kernels build only once torch_npu is there.
    steps = stack.SET_ENV, stack.GET_TORCH, stack.GET_TORCH_NPU, stack.GET_VLLM, *stack.GET_TRITON
    lines = MANUAL.splitlines()
    places = [lines.index(step) for step in (*steps, 'pip install ".[ascend]"')]
    assert places == sorted(places)


SHIMS = """
import sys
from vllm_volley.patch import triton_ascend
import triton
if "cann" in sys.argv:
    del sys.modules["triton.language.extra.ascend"]
    triton.language.extra.__path__[:] = [sys.argv[-1]]
triton_ascend.apply()
triton_ascend.apply()

import triton.language.extra.libdevice as libdevice
from triton.experimental import gluon
from triton.experimental.gluon import language
from triton.language.core import _aggregate
from triton.compiler.code_generator import CodeGenerator
shimmed = CodeGenerator.visit_BoolOp, _aggregate
print(libdevice.__name__, hasattr(gluon, "jit"), *(it.__module__.split(".")[0] for it in shimmed))
"""


@pytest.mark.parametrize("over_a_newer_triton", [False, True])
def test_the_shims_supply_every_name_to_3_2_1(over_a_newer_triton, triton_ascend, tmp_path):
    """3.2.1 is not on PyPI. It has the gaps of 3.2.0, whose folder `ascend` it calls `cann`."""
    subprocess.run(["cp", "-rs", triton_ascend / "triton", tmp_path], check=True)
    if over_a_newer_triton:  # As on aarch64, where that one's `experimental` remains.
        newer = Path(find_spec("triton").origin).parent
        shutil.copytree(newer / "experimental", tmp_path / "triton/experimental")
    shutil.copytree(triton_ascend / "triton/language/extra/ascend", tmp_path / "extra/cann")
    result = python(SHIMS, "cann", tmp_path / "extra", PYTHONPATH=f"{tmp_path}:{triton_ascend}")
    expected = "triton.language.extra.cann.libdevice False vllm_volley vllm_volley\n"
    assert result.stdout == expected, result.stderr


def test_the_shims_leave_a_triton_alone_that_has_the_names():
    result = python(SHIMS)
    assert result.stdout == "triton.language.extra.libdevice True triton triton\n", result.stderr
