"""The C++ kernels' own tests again, built with AddressSanitizer and UBSan."""

import contextlib
import runpy
from unittest import mock

import pytest

from tests.kernels import builds
from vllm_volley.ops.cpu import library

KERNEL_TESTS = ["ops", "recording", "memcpy", "cpu_library"]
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
def run_checked():
    """Only the build that this CPU would choose, since each takes a minute or two."""
    with contextlib.chdir(builds.ROOT), mock.patch("setuptools.setup"):
        libraries = runpy.run_path("setup.py")["cpu_libraries"]()
    (kernels,) = (it for it in libraries if it.name.endswith(f"._{library.chosen()}"))
    flags = [*kernels.extra_compile_args, *builds.SANITIZERS, "-shared", "-fPIC"]
    folder = builds.compiled(f"_{library.chosen()}.so", ["g++", *flags, *kernels.sources]).parent
    return lambda code: builds.python(WITH_BUILD, folder, code, **builds.sanitized())


def test_every_kernel_case_passes(run_checked):
    arguments = [f"tests/ut/test_{name}.py" for name in KERNEL_TESTS]
    others = [f"{it}-" for it in library.supported() if it != library.chosen()]
    left_out = " or ".join(["compile", "gibibytes", *others])
    arguments += ["-q", "-s", "-p", "no:cacheprovider", "-k", f"not ({left_out})"]
    result = run_checked(f"import pytest; sys.exit(pytest.main({arguments}))")
    assert result.returncode == 0, result.stdout + result.stderr


def test_an_overrun_of_one_byte_is_caught(run_checked):
    report = run_checked(OVERRUN).stderr
    assert "heap-buffer-overflow" in report
    assert "csrc/cpu/memcpy.cpp" in report
