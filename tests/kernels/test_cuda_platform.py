"""The CUDA platform's configs, over a driver library that does nothing."""

import re
import subprocess
from importlib.util import find_spec

import pytest

from tests.kernels import builds


@pytest.fixture(scope="module")
def on_cuda(tmp_path_factory):
    folder = tmp_path_factory.mktemp("driver")
    wanted = subprocess.check_output(["nm", "-Du", find_spec("vllm._C_stable_libtorch").origin])
    names = re.findall(r"U (cu[A-Z]\w+)", wanted.decode())
    source = "".join(f"int {name}() {{ return 34; }}\n" for name in names)  # "a stub library"
    command = ["g++", "-shared", "-x", "c", "-", "-o", folder / "libcuda.so.1"]
    subprocess.run(command, input=source, text=True, check=True)

    def on_cuda(backend, *arguments):
        variables = {"VOLLEY_BACKEND": backend, "LD_LIBRARY_PATH": str(folder)}
        result = builds.python("import tests.kernels.cuda_config", folder, *arguments, **variables)
        assert result.returncode == 0, result.stderr
        return result.stdout

    return on_cuda


def test_drafters_configure_and_ranks_8_to_15_take_devices_0_to_7(on_cuda):
    assert "all checked" in on_cuda("auto", "drafters")


def test_an_engine_without_the_volley_method_is_configured_as_if_volley_were_off(on_cuda):
    ours, plain = (re.findall("^config .*", on_cuda(name), re.M) for name in ("cuda", "off"))
    assert len(ours) == 2
    assert ours == plain
