"""Which way in is chosen, what is refused, and the `volley` command."""

from argparse import Namespace
from contextlib import closing

import pytest
from vllm import EngineArgs

from tests.ascend.e2e.conftest import in_a_child
from tests.ascend.on_vllm_ascend.test_engines import ON_VENDOR, PROMPTS, speculation
from tests.e2e import counting
from tests.e2e.engines import defaults
from tests.kernels.builds import python
from tests.models import add_tokenizer, make_tiny
from tools.contract import __main__ as contract
from vllm_volley.backends import selection
from vllm_volley.bench import measure, run
from vllm_volley.cli import checks
from vllm_volley.spec_decode.config import graph_sizes


def configure(folder, **arguments):
    path = make_tiny(folder, "qwen3")
    return EngineArgs(path, skip_tokenizer_init=True, **arguments).create_engine_config()


def test_with_both_installed_volley_runs_on_vllm_ascend_unless_its_own_backend_is_named():
    assert selection.choose("auto", selection.inspect_machine()) == "vllm-ascend"
    program = """
import sys
from vllm_volley.backends.ascend import guard
guard.install()  # As where CANN's set_env.sh has been sourced.
from vllm import platforms, plugins
plugins.load_general_plugins()
print(type(platforms.current_platform).__name__, "vllm_ascend" in sys.modules)
"""
    result = python(program, VOLLEY_BACKEND="ascend")
    assert result.stdout.endswith("AscendPlatform False\n"), result.stderr


def test_every_name_of_the_vendors_that_volley_uses_is_as_declared(capsys):
    assert not contract.main(["--vllm-ascend"]), capsys.readouterr().out


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"speculative_config": defaults(None, 16)}, "num_speculative_tokens to 15 or less"),
        ({"speculative_config": defaults(None), "worker_cls": "my.Worker"}, "cannot use my.Worker"),
    ],
)
def test_what_the_vendor_cannot_run_is_refused_from_the_config(arguments, message, tmp_path):
    with pytest.raises(ValueError, match=message):
        configure(tmp_path, **arguments)


@pytest.mark.parametrize(
    ("requests", "graphs", "most"),
    [
        (8, {}, 8),
        (256, {}, 256),
        (256, {"max_cudagraph_capture_size": 128}, 128),
        (256, {"cudagraph_capture_sizes": [9, 18, 36, 72]}, 72),
        (256, {"prefill_cudagraph_capture_token_sizes": [8, 16]}, 256),
    ],
)
def test_an_adaptive_k_has_few_graphs_at_every_length(requests, graphs, most, tmp_path):
    steps = {"max_num_seqs": requests, "max_num_batched_tokens": 8192}
    spec = defaults(None, 8)
    config = configure(tmp_path, speculative_config=spec, compilation_config=graphs, **steps)
    shapes = graph_sizes.of_target(config)
    assert {tokens for _, tokens in shapes} == {1, 3, 5, 9}
    assert max(count for count, _ in shapes) == most
    assert len(shapes) <= 64
    assert len(config.compilation_config.prefill_cudagraph_capture_token_sizes) <= 51


def examine(target, drafter):
    sizes = {"tensor_parallel_size": 1, "data_parallel_size": 1, "max_model_len": None}
    findings = list(checks.check(Namespace(target=target, draft=drafter, engine_flags=[], **sizes)))
    assert [it for it in findings if not it.ok] == []
    found = {it.name: it.detail for it in findings}
    assert found["choice"].startswith("vllm-ascend")
    assert found["verify"].endswith("matches its reference")
    assert found["on_vllm_ascend.proposers"] == "applied"
    assert found["target's weights"] == found["drafter's weights"] == "fit its config"


def test_the_doctor_checks_volleys_kernels_and_the_models(tmp_path):
    target = add_tokenizer(make_tiny(tmp_path / "target", "qwen3"))
    in_a_child(examine, target, add_tokenizer(make_tiny(tmp_path / "drafter", pard_token=3)))


def test_bench_compares_drafting_with_plain_decoding(tmp_path):
    run.check_platform()
    spec = speculation("sequential", tmp_path, adaptive=False)
    counting.speaker().save_pretrained(target := str(tmp_path / "target"))
    arguments = ON_VENDOR | {"skip_tokenizer_init": True}
    del arguments["worker_extension_cls"]
    with closing(measure.Engine(target, spec, **arguments)) as engine:
        load = measure.compare(engine, PROMPTS[:1], concurrency=1, max_tokens=6)
    assert (load["same_text"], load["off"]["tokens_per_step"]) == (1, 1)
    assert load["on"]["tokens_per_step"] == 5
