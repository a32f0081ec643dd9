"""The CUDA platform's configs, over a driver library that does nothing."""

import json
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

    def on_cuda(backend, *arguments, module="cuda_config"):
        variables = {"VOLLEY_BACKEND": backend, "LD_LIBRARY_PATH": str(folder)}
        result = builds.python(f"import tests.kernels.{module}", folder, *arguments, **variables)
        assert result.returncode == 0, result.stderr
        return result.stdout

    return on_cuda


def test_drafters_configure_and_ranks_8_to_15_take_devices_0_to_7(on_cuda):
    output = on_cuda("auto", "drafters")
    assert "all checked" in output
    assert output.count("K is fixed, because VLLM_BATCH_INVARIANT is set") == 1


def test_an_engine_without_the_volley_method_is_configured_as_if_volley_were_off(on_cuda):
    ours, plain = (re.findall("^config .*", on_cuda(name), re.M) for name in ("cuda", "off"))
    assert len(ours) == 2
    assert ours == plain


@pytest.fixture(scope="module")
def plans(on_cuda):
    """What each drafter comes to at each K, under each GPU's default limits."""
    lines = on_cuda("cuda", module="cuda_graphs").splitlines()
    plans = [json.loads(line) for line in lines if line.startswith("{")]
    assert {plan["k"] for plan in plans} == set(range(1, 17))
    return plans


def test_graphs_are_at_most_three_times_those_of_plain_decoding(plans):
    assert {plan["plain graphs"] for plan in plans if plan["gpu"] == "H100"} == {51}
    for plan in plans:
        assert plan["plain graphs"] < plan["target graphs"] <= 3 * plan["plain graphs"], plan
        assert 0 < plan["draft graphs"] <= 3 * plan["plain graphs"], plan
        assert plan["most requests"] == plan["plain most requests"], plan


def test_no_dummy_run_or_graph_passes_the_range_that_the_drafter_is_compiled_for(plans):
    for plan in plans:
        assert max(plan["dummy rows"], plan["graph rows"]) <= plan["compiled rows"], plan
    assert any(plan["dummy rows"] > 0.99 * plan["compiled rows"] for plan in plans)


def test_attention_has_graph_buffers_for_every_draft_graph(plans):
    for plan in plans:
        assert plan["graph rows"] <= plan["attention rows"], plan


def test_a_parallel_drafter_has_a_higher_ceiling_and_its_text_on_the_device(plans):
    defaults = {(it["kind"], it["k"], it["text on device"]) for it in plans if it["is default"]}
    assert defaults == {("sequential", 5, False), ("pard", 8, True), ("p-eagle", 8, True)}
