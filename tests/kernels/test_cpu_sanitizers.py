"""The C++ kernels' own tests again, built with AddressSanitizer and UBSan."""

import os
import subprocess
import sys

import pytest

from tests.kernels import builds

KERNEL_TESTS = ["ops", "decoder", "memcpy", "cpu_library"]
# Points the loader at the checked build, then runs the Python in the next argument.
WITH_BUILD = """
import sys
from vllm_volley.ops import cpu
cpu.__path__.insert(0, sys.argv[1])
exec(sys.argv[2])
"""
OVERRUN = """
import torch
cpu.install()
memory = torch.zeros(2, 64, dtype=torch.uint8)
copy = [memory.data_ptr()], [memory[1].data_ptr() + 1], [64]
torch.ops.volley.batch_memcpy(*map(torch.tensor, copy))
"""


@pytest.fixture(scope="module")
def run_checked(tmp_path_factory, pytestconfig):
    folder, root = tmp_path_factory.mktemp("sanitized"), pytestconfig.rootpath
    # The compiler's last -O wins, and setup.py's flags come last.
    wrapper = folder / "cxx"
    wrapper.write_text(f'#!/bin/sh\nexec g++ "$@" {" ".join(builds.SANITIZERS)}\n')
    wrapper.chmod(0o755)
    subprocess.run(
        [sys.executable, "setup.py", "build_ext", "-b", folder, "-t", folder],
        cwd=root,
        env=os.environ | {"CC": str(wrapper), "CXX": str(wrapper), "CUDACXX": ""},
        check=True,
    )
    built = folder / "vllm_volley/ops/cpu"
    return lambda code: builds.python(WITH_BUILD, built, code, **builds.sanitized())


def test_every_kernel_case_passes(run_checked):
    arguments = [f"tests/ut/test_{name}.py" for name in KERNEL_TESTS]
    arguments += ["-q", "-s", "-p", "no:cacheprovider", "-k", "not compile and not gibibytes"]
    result = run_checked(f"import pytest; sys.exit(pytest.main({arguments}))")
    assert result.returncode == 0, result.stdout + result.stderr


def test_an_overrun_of_one_byte_is_caught(run_checked):
    report = run_checked(OVERRUN).stderr
    assert "heap-buffer-overflow" in report
    assert "csrc/cpu/memcpy.cpp" in report
