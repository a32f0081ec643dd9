"""Each kind of failure that `volley doctor` finds."""

import json
import multiprocessing
import os
import re
import subprocess
import time
from argparse import Namespace

import pytest
import torch

from tests.models import add_tokenizer, make_tiny
from vllm_volley import cli, ops
from vllm_volley.backends.cpu import memory
from vllm_volley.cli import checks, doctor, fit
from vllm_volley.cli.doctor import Finding
from vllm_volley.ops.cpu import twins
from vllm_volley.ops.self_tests import SELF_TESTS

CPU = torch.device("cpu")


def failures(findings):
    return [f"{finding.detail} {finding.fix}" for finding in findings if not finding.ok]


def arguments(target=None, **changes):
    sizes = {"tensor_parallel_size": 1, "data_parallel_size": 1, "max_model_len": None}
    return Namespace(target=target, **sizes | {"draft": None, "engine_flags": []} | changes)


@pytest.mark.parametrize("name", ops.__all__)
def test_each_op_has_a_self_test_that_passes_its_twin_and_fails_one_that_does_nothing(name):
    assert SELF_TESTS[name](getattr(twins, name, getattr(ops, name)), CPU)
    assert not SELF_TESTS[name](lambda *_: None, CPU)


def test_a_kernel_that_is_wrong_or_raises_is_named(monkeypatch):
    monkeypatch.setitem(SELF_TESTS, "rotary", lambda *_: False)
    monkeypatch.setitem(SELF_TESTS, "linear", lambda *_: 1 / 0)
    raised, wrong = failures(checks.check(arguments()))
    assert "raised ZeroDivisionError" in raised
    assert "differs from its reference Send this report" in wrong


def test_a_failed_build_is_reported_with_its_place_and_what_the_compiler_printed():
    def build():
        try:
            subprocess.run("echo no rt.h >&2; false", shell=True, check=True, capture_output=True)
        except subprocess.CalledProcessError as error:
            raise RuntimeError("the launcher did not build") from error

    (problem,) = failures(checks._self_test("triton", "a kernel", build))
    assert re.search(r"RuntimeError at test_doctor.py:\d+ .* did not build .* no rt.h", problem)


@pytest.mark.parametrize("ending", ["crash", "hang"])
def test_the_report_names_the_check_in_which_the_process_ended(ending, tmp_path):
    def findings():
        yield from checks._self_test("first", "a longer description " * 20, lambda: True)
        checks.TIME_LIMIT = 0.1 if ending == "hang" else 600
        end = (lambda: time.sleep(600)) if ending == "hang" else (lambda: os._exit(1))
        yield from checks._self_test("second", "heads=6", end)

    def child():
        with open(tmp_path / "found", "w") as file:
            checks.write(findings(), file)

    process = multiprocessing.get_context("fork").Process(target=child)
    process.start()
    process.join()
    lines = (tmp_path / "found").read_text().splitlines()
    first, second = (Finding(*json.loads(line)) for line in lines)
    assert (first.ok, second.ok, second.name) == (True, False, "second")
    assert second.detail.startswith("heads=6; the process crashed here, or hung")


@pytest.mark.parametrize(
    ("drafter", "changes", "free", "message"),
    [
        (
            {"vocab_size": 50},
            {},
            2**30,
            "Choose a drafter that was made for the target's tokenizer",
        ),
        (None, {"tensor_parallel_size": 4}, 2**30, "divisible by tensor parallel size"),
        (None, {"draft": "/no/such/folder"}, 2**30, "/no/such/folder"),
        # The weights take 0.7 MB, and a full request's cache 0.3 MB.
        (None, {}, 400_000, "Choose a smaller model"),
        (None, {}, 900_000, "Lower --max-model-len"),
        (None, {"max_model_len": 100}, 900_000, None),
        ({}, {"max_model_len": 100}, 900_000, "Choose a smaller model"),
    ],
)
def test_models_that_do_not_fit_get_the_fix(drafter, changes, free, message, tmp_path, monkeypatch):
    monkeypatch.setattr(memory, "measure", lambda: memory.Memory(2**30, free))
    if drafter is not None:
        changes = changes | {"draft": make_tiny(tmp_path / "drafter", **drafter)}
    found = failures(fit.check(arguments(add_tokenizer(make_tiny(tmp_path / "target")), **changes)))
    assert message in "".join(found) if message else not found


def test_the_report_leads_with_the_verdict_and_lists_patches_only_on_request(monkeypatch, capsys):
    def report(*flags, ok=True):
        found = [
            Finding("patches", "a" * 40, "applied"),
            Finding("models", "layers", "Why.", ok, "Fix"),
        ]
        monkeypatch.setattr(doctor, "_in_a_child", lambda _: found)
        assert cli.main(["doctor", "model", *flags]) == (not ok)
        return capsys.readouterr().out

    assert report().startswith("Every check passed. An engine for model should start.\n\nModels")
    assert re.match(r"1 of \d+ checks failed:\n  layers: Why. Fix.\n", report(ok=False))
    assert "applied" not in report()
    assert f"{'a' * 40}  applied" in report("--patches")


@pytest.mark.parametrize("method", ["volley", "draft_model", "ngram"])
def test_the_speculative_config_of_a_serve_command_is_checked(method, tmp_path):
    model = add_tokenizer(make_tiny(tmp_path))
    spec = {"method": method, "num_speculative_tokens": 3} | (
        {} if method == "ngram" else {"model": model}
    )
    flags = ["--speculative-config", json.dumps(spec)]
    found = list(fit.check(arguments(model, engine_flags=flags)))
    assert (failures(found), "drafter" in [it.name for it in found]) == ([], True)
    assert "not both" in failures(fit.check(arguments(model, engine_flags=flags, draft=model)))[0]
