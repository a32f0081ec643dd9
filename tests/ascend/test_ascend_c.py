"""The Ascend C source on its emulation, without the binding."""

import shutil
import subprocess

import pytest

from tests.ascend.builds import HERE
from tests.kernels import builds, cases

CHOSEN = [case for case in cases.CASES if case.func in cases.IN_ASCEND_C]
EMULATE = """
import ctypes, sys, types
from functools import partial
from tests.kernels import cases
from vllm_volley.ops import arguments
library = ctypes.CDLL(sys.argv[1])
def launch(name, *args, **kwargs):
    fields = getattr(arguments, name)(*args, **kwargs).values()
    job = [field if type(field) is int else field.data_ptr() for field in fields]
    getattr(library, f"volley_{name}")((ctypes.c_int64 * len(job))(*job), None)
names = "batch_memcpy", "lay_out_draft"
implementations = types.SimpleNamespace(**{name: partial(launch, name) for name in names})
chosen = [case for case in cases.CASES if case.func in cases.IN_ASCEND_C]
# A request with more rows than the staging buffer holds, and more requests than there are cores.
cases.check([*chosen, partial(cases.layout, 45, 40000, 3, 1, 512), *cases.LARGE], implementations)
"""


def emulate(folder, *flags, before="", after="", **variables):
    source = shutil.copytree(builds.ROOT / "csrc", folder / "csrc") / "ascend/kernels.asc"
    assert before in source.read_text()
    source.write_text(source.read_text().replace(before, after, 1))
    command = [HERE / "emulation/bisheng", "-shared", "-fPIC", *flags, source]
    subprocess.run([*command, "-o", folder / "kernels.so"], check=True)
    return builds.python(EMULATE, folder / "kernels.so", **variables)


def test_it_passes_every_case_under_sanitizers(tmp_path):
    result = emulate(tmp_path, *builds.SANITIZERS, **builds.sanitized())
    assert f"{len(CHOSEN) + 2} cases passed" in result.stdout, result.stderr


@pytest.mark.parametrize(
    ("before", "after", "message"),
    [
        ("AscendC::PipeBarrier<PIPE_ALL>();", "", "AssertionError: copying"),
        ("64 << 10", "193 << 10", "a core has 192 KiB"),
    ],
)
def test_the_emulation_catches_a_broken_rule(before, after, message, tmp_path):
    assert message in emulate(tmp_path, before=before, after=after).stderr
