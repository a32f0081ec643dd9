"""The C++ kernels' own tests again, cross-compiled for aarch64 and run under qemu-user."""

import platform
import re
import runpy
import shutil
from unittest import mock

import pytest

from tests.kernels import builds
from vllm_volley.ops.cpu import library

COMPILER = "aarch64-linux-gnu-g++"
KERNEL_TESTS = ["ops", "same_bits", "recording", "memcpy", "cpu_library"]
# These are about torch.compile, this machine or x86, or need more memory than the two sides share.
LEFT_OUT = ["compile", "best_instruction", "missing_kernels", "gibibytes", "avx", "amx"]
LEFT_OUT += ["share_memory"]  # The emulator keeps each tensor that it has seen.

pytestmark = [
    pytest.mark.skipif(platform.machine() == "aarch64", reason="tests/ut runs them natively"),
    pytest.mark.skipif(
        not (shutil.which(COMPILER) and shutil.which("qemu-aarch64")),
        reason="install g++-aarch64-linux-gnu and qemu-user",
    ),
]


def build():
    """With the sources and flags that setup.py would use on an Arm machine."""
    with mock.patch("platform.machine", return_value="aarch64"), mock.patch("setuptools.setup"):
        (kernels,) = runpy.run_path("setup.py")["cpu_libraries"]()
    flags = [*kernels.extra_compile_args, *kernels.extra_link_args, "-shared", "-fPIC"]
    server = [COMPILER, "tests/kernels/emulation/call_server.cpp", "-ldl"]
    return {
        "ARM_KERNELS": builds.compiled("arm.so", [COMPILER, *flags, *kernels.sources]),
        "ARM_SERVER": builds.compiled("arm_server", server),
    }


def test_every_kernel_case_passes_on_aarch64(monkeypatch):
    monkeypatch.chdir(builds.ROOT)
    arguments = [f"tests/ut/test_{name}.py" for name in KERNEL_TESTS]
    arguments += ["-q", "--pairs", "-p", "no:cacheprovider", "-p", "tests.kernels.on_arm"]
    arguments += ["-k", f"not ({' or '.join(LEFT_OUT)})"]
    code = f"import sys, pytest; sys.exit(pytest.main({arguments}))"
    result = builds.python(code, **build())
    assert result.returncode == 0, result.stdout + result.stderr
    assert "skipped" not in result.stdout
    ran = set(re.search("ran on Arm: (.*)", result.stdout)[1].split())
    # The first computes nothing, and the second is called only by a replay.
    assert set(library._SIGNATURES) - ran == {"hold_idle_threads", "elementwise"}
