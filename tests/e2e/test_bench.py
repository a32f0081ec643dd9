import json
import signal
import subprocess
from contextlib import closing

import psutil
import pytest

from tests.commands import STORED, VOLLEY, is_alive
from tests.e2e import counting
from tests.e2e.engines import SMALL, require_devices, volley
from tests.models import ON_CPU, add_tokenizer, make_tiny
from vllm_volley.bench import measure


def layout(value):
    """Every path to a value in a report, with its type. A null stands for a float."""
    if isinstance(value, dict):
        return {(key, *rest) for key, item in value.items() for rest in layout(item)}
    if isinstance(value, list):
        return {("[]", *rest) for item in value for rest in layout(item)}
    return {("float" if value is None else type(value).__name__,)}


def test_a_stopped_run_reports_what_it_finished_and_leaves_no_process(tmp_path):
    require_devices({"tensor_parallel_size": 2})
    model = add_tokenizer(make_tiny(tmp_path / "model"))
    (tmp_path / "prompts.csv").write_text("prompt\nw1 w2 w3\nw4 w5\nw6\n")
    command = [VOLLEY, "bench", model, "--draft", model, "--drafts", "3", "-tp", "2"]
    command += ["--prompts", "prompts.csv", "--limit", "2", "--concurrency", "1,2" + ",3" * 99]
    command += ["--max-tokens", "32", "--json", "report.json", "--dtype", "float32"]
    command += [] if ON_CPU else ["--gpu-memory-utilization", "0.15"]
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}

    with subprocess.Popen(command, cwd=tmp_path, **pipes) as run:
        started, num_begun = "", 0
        while num_begun < 4:  # By the fourth, the command has long had the second's report.
            started += (line := run.stderr.readline())
            assert line, started
            num_begun += line.startswith("Measuring 2 prompts")
        processes = psutil.Process(run.pid).children(recursive=True)
        assert sum("Worker_TP" in " ".join(it.cmdline()) for it in processes) == 2
        run.terminate()
        table, errors = run.communicate()
    assert run.returncode == 128 + signal.SIGTERM
    assert errors.endswith("volley bench: stopped by SIGTERM.\n")
    assert "Traceback" not in started + errors
    assert not any(map(is_alive, processes))

    report = json.loads((tmp_path / "report.json").read_text())
    assert (report["num_prompts"], report["complete"]) == (2, False)
    assert [load["concurrency"] for load in report["loads"][:2]] == [1, 2]
    for load in report["loads"]:
        assert (load["same_text"], load["off"]["tokens_per_step"]) == (1, 1)
        assert len(load["acceptance"]) == 3
        assert f"{load['gain']:.2f}x (95% interval" in table
    first_release = json.loads((STORED / "bench.json").read_text())
    assert layout(first_release | {"recommended": report["recommended"]}) <= layout(report)


@pytest.mark.long
def test_several_drafters_are_measured_in_one_report(tmp_path):
    model = add_tokenizer(make_tiny(tmp_path / "model"))
    (tmp_path / "prompts.csv").write_text("prompt\nw1 w2 w3\nw4 w5\n")
    command = [VOLLEY, "bench", model, "--draft", model, "--draft", "auto", "--concurrency", "1"]
    command += ["--prompts", "prompts.csv", "--max-tokens", "32", "--json", "report.json"]
    run = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)
    assert run.returncode == 0, run.stderr
    best = json.loads((tmp_path / "report.json").read_text())
    reports = {it["speculative_config"]["model"]: it for it in [best, *best["others"]]}
    assert {name: it["complete"] for name, it in reports.items()} == {model: True, "auto": True}
    assert f"  1. {best['speculative_config']['model']}: " in run.stdout


def test_only_the_on_side_drafts_and_its_drafts_are_counted(tmp_path):
    """K is fixed here, so that the counts do not depend on the clock."""
    model = make_tiny(tmp_path)
    arguments = {name: value for name, value in SMALL.items() if name != "worker_extension_cls"}
    spec = volley(model, 3, draft_weights="original")
    with closing(measure.Engine(model, spec, skip_tokenizer_init=True, **arguments)) as engine:
        load = measure.compare(engine, [[1, 2, 3]], concurrency=1, max_tokens=13)
    assert (load["off"]["tokens_per_step"], load["on"]["tokens_per_step"]) == (1, 4)
    assert (load["acceptance"], load["same_text"]) == ([1, 1, 1], 1)
    assert load["drafts_scored"] == 4 * 3 * 3  # Rounds, steps after the first, and K.


@pytest.mark.parametrize("kind", ["mtp", pytest.param("dflash", marks=pytest.mark.long)])
def test_a_head_is_measured_like_any_drafter(kind, tmp_path):
    target, spec = counting.make(kind, tmp_path)
    spec["speculator_options"] = {"adaptive": False}
    arguments = {name: value for name, value in SMALL.items() if name != "worker_extension_cls"}
    prompts, _ = counting.prompts_and_answers()
    with closing(measure.Engine(target, spec, skip_tokenizer_init=True, **arguments)) as engine:
        load = measure.compare(engine, prompts[:2], concurrency=1, max_tokens=28)
    assert (load["same_text"], load["off"]["tokens_per_step"]) == (1, 1)
    assert load["on"]["tokens_per_step"] > 3
    assert 0 < load["step_split"]["draft"] < 1
