"""Beside a release of vLLM that Volley does not know: the installed one, under a later number."""

import pytest

from tests.kernels.builds import python
from tests.models import make_tiny

BUILD_ARGUMENTS = """
import sys
from vllm import EngineArgs
from vllm.platforms import current_platform
from vllm.utils.argparse_utils import FlexibleArgumentParser

parser = EngineArgs.add_cli_args(FlexibleArgumentParser())
flags = ["--model", sys.argv[1], "--skip-tokenizer-init"]
arguments = EngineArgs.from_cli_args(parser.parse_args(flags))
options = [(it.option_strings, sorted(map(str, it.choices or ()))) for it in parser._actions]
arguments.mm_shm_cache_buffer_name = "otherwise random"
is_patched = "vllm_volley.patch" in sys.modules
print("found", type(current_platform).__name__, is_patched, options, arguments)

try:
    arguments.speculative_config = {"method": "volley"}
    arguments.create_engine_config()
except ValueError as error:
    print("refused", repr(str(error)))
"""
REASON = "is tested on vLLM 0.35 and 0.36, but 0.99.0 is installed"


@pytest.fixture
def start(tmp_path):
    (tmp_path / "vllm-0.99.0.dist-info").mkdir()
    (tmp_path / "vllm-0.99.0.dist-info/METADATA").write_text("Name: vllm\nVersion: 0.99.0\n")
    model = make_tiny(tmp_path / "model")

    def start(**variables):
        variables = {"PYTHONPATH": tmp_path, "VOLLEY_BACKEND": "auto"} | variables
        result = python(BUILD_ARGUMENTS, model, **variables)
        assert result.returncode == 0, result.stderr
        return (result.stdout + result.stderr).splitlines()

    return start


def starting(word, lines):
    return [line for line in lines if line.startswith(word)]


def test_vllm_is_as_without_volley_and_only_the_volley_method_is_refused(start):
    # vLLM needs a device of its own here.
    ours, absent = (start(VLLM_TARGET_DEVICE="cpu", **it) for it in ({}, {"VLLM_PLUGINS": ""}))
    assert starting("found", ours) == starting("found", absent) != []
    (refusal,) = starting("refused", ours)
    (logged,) = (line for line in ours if "Volley" in line and line != refusal)
    assert "Volley is off" in logged
    assert REASON in logged
    assert REASON in refusal


def test_one_variable_lets_a_user_try_it(start):
    lines = start(VOLLEY_ALLOW_UNTESTED_VLLM="1")
    assert starting("found", lines)[0].split()[2] == "True"
    assert not starting("refused", lines)
