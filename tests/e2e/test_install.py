"""`pip install`, away from the checkout, into an environment that has vLLM already."""

import os
import re
import runpy
import shutil
import subprocess
import sys
import sysconfig
import tomllib
import venv

import pytest

from tests.cache import CACHE
from tests.e2e import oracle
from tests.kernels.builds import ROOT
from tests.models import make_tiny

VERSION = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["version"]
SERVE = """
import sys, vllm_volley
from vllm import LLM, SamplingParams
assert vllm_volley.__file__.startswith(sys.prefix)
spec = {"method": "volley", "model": sys.argv[1]}
llm = LLM(sys.argv[1], skip_tokenizer_init=True, disable_log_stats=False, speculative_config=spec)
(result,) = llm.generate({"prompt_token_ids": [1, 2]}, SamplingParams(temperature=0, max_tokens=40))
print("tokens", list(result.outputs[0].token_ids))
assert any(it.value for it in llm.get_metrics() if it.name.endswith("num_accepted_tokens"))
"""

WHEN_OFF = """
import sys
from vllm.platforms import current_platform
from vllm.plugins import load_general_plugins
from vllm.v1.worker.gpu.spec_decode.speculator_config import registered_speculative_methods
load_general_plugins()
assert "vllm_volley" in sys.modules
assert "vllm_volley.patch" not in sys.modules
assert not current_platform.is_out_of_tree()
assert not registered_speculative_methods()
"""


def run(*command, cwd, **variables):
    # No variable that the installed Volley reads is set unless a test sets it.
    env = {key: it for key, it in os.environ.items() if not key.startswith(("VOLLEY_", "OMP_"))}
    # It goes by the sources that arrive, so a file left out of a package still fails the build.
    env["VOLLEY_BUILD_CACHE"] = str(CACHE)
    return subprocess.run(
        command, cwd=cwd, env=env | variables, check=True, stdout=subprocess.PIPE, text=True
    ).stdout


@pytest.fixture
def source(tmp_path, pytestconfig):
    """The project as a fresh clone would have it."""
    ignored = shutil.ignore_patterns(".*", "*.so", "*.egg-info", "__pycache__", "build", "dist")
    return shutil.copytree(pytestconfig.rootpath, tmp_path / "source", ignore=ignored)


def wheel(source):
    run(sys.executable, "-m", "build", cwd=source)  # It builds the wheel from the sdist.
    return next(source.glob("dist/*.whl"))


def git_url(source):
    git = "git", "-c", "user.name=test", "-c", "user.email=test@example.invalid"
    for command in (["init", "-q"], ["add", "."], ["commit", "-qm", "Snapshot"]):
        run(*git, *command, cwd=source)
    return f"git+{source.as_uri()}"


@pytest.mark.parametrize("package", [wheel, pytest.param(git_url, marks=pytest.mark.long)])
def test_install_adds_only_volley_and_serves_with_speculation(package, source, tmp_path):
    home = tmp_path / "env"
    venv.create(home, with_pip=True)
    python, site = home / "bin/python", next(home.glob("lib/python*/site-packages"))
    (site / "host.pth").write_text(sysconfig.get_path("purelib"))
    before = set(os.listdir(site))

    # A wheel is built already. The other build meets device compilers that fail, and must go on.
    (home / "bin/bisheng").symlink_to(shutil.which("false"))
    pip = python, "-m", "pip", "install", "--force-reinstall"
    run(*pip, package(source), cwd=home, CUDACXX="false", ASCEND_HOME_PATH=home)
    shutil.rmtree(source)

    assert {name.split("-")[0] for name in set(os.listdir(site)) ^ before} == {"vllm_volley"}
    has_nvcc = runpy.run_path(str(ROOT / "csrc/cuda/build.py"))["find_compiler"]() is not None
    assert any(site.glob("vllm_volley/ops/cuda/_kernels*")) == (has_nvcc and package is wheel)
    assert run(home / "bin/volley", "--version", cwd=home).split()[:2] == ["volley", VERSION]
    model = make_tiny(tmp_path / "model")
    output = run(python, "-c", SERVE, model, cwd=home)
    assert f"tokens {oracle.greedy_tokens(model, [1, 2], 40)}" in output
    line = (
        r"Volley: \w+ backend, \w+ kernels.*, sequential drafter.*, K up to 1?5, exact acceptance"
    )
    assert len(re.findall(line, output)) == 1

    run(python, "-m", "pip", "uninstall", "--yes", "vllm-volley", cwd=home)
    assert set(os.listdir(site)) == before


def test_a_missing_compiler_is_named(source):
    result = subprocess.run(
        [sys.executable, "setup.py", "build_ext"],
        cwd=source,
        env=os.environ | {"CC": "absent-cc", "CXX": "absent-c++", "CUDACXX": ""},
        capture_output=True,
        text=True,
    )
    assert result.returncode != 0
    assert "install g++" in result.stderr.splitlines()[-1]


def test_off_leaves_vllm_as_it_was(tmp_path):
    run(sys.executable, "-c", WHEN_OFF, cwd=tmp_path, VOLLEY_BACKEND="off")
