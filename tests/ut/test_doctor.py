"""Each kind of failure that `volley doctor` finds."""

import json
import os
import re
import subprocess
from argparse import Namespace

import pytest
import torch

from tests.models import add_tokenizer, make_tiny
from vllm_volley import cli, ops
from vllm_volley.backends.cpu import memory
from vllm_volley.cli import checks, doctor, fit, op_checks
from vllm_volley.cli.doctor import Finding
from vllm_volley.ops.cpu import kernels
from vllm_volley.ops.self_tests import SELF_TESTS

CPU = torch.device("cpu")


def failures(findings):
    return [f"{finding.detail} {finding.fix}" for finding in findings if not finding.ok]


def arguments(target=None, **changes):
    sizes = {"tensor_parallel_size": 1, "data_parallel_size": 1, "max_model_len": None}
    return Namespace(target=target, **sizes | {"draft": None, "engine_flags": []} | changes)


@pytest.mark.parametrize("name", ops.__all__)
def test_each_op_has_a_self_test_that_passes_its_implementation_and_fails_one_that_does_nothing(
    name,
):
    assert SELF_TESTS[name](getattr(kernels, name, getattr(ops, name)), CPU)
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

    (problem,) = failures(op_checks.self_test("triton", "a kernel", build))
    assert re.search(r"RuntimeError at test_doctor.py:\d+ .* did not build .* no rt.h", problem)


ENDING_CHECKS = """
import os, time
from vllm_volley.cli import checks, op_checks

def check(ending):
    yield from op_checks.self_test("first", "a kernel", lambda: True)
    if ending == "error":
        raise OSError("libdriver.so is missing")
    checks.TIME_LIMIT = 0.1 if ending == "hang" else 600
    end = (lambda: time.sleep(600)) if ending == "hang" else (lambda: os._exit(1))
    yield from op_checks.self_test("second", "heads=6", end)

checks.check, run = check, checks.run
"""


@pytest.fixture
def ended_by(tmp_path, monkeypatch):
    (tmp_path / "ending_checks.py").write_text(ENDING_CHECKS)
    monkeypatch.setenv("PYTHONPATH", str(tmp_path), prepend=os.pathsep)
    monkeypatch.setattr(doctor, "CHECKS", "ending_checks:run")
    return doctor._in_a_child


@pytest.mark.parametrize("ending", ["crash", "hang"])
def test_the_report_names_the_check_in_which_the_process_ended(ending, ended_by):
    first, second, last = ended_by(ending)
    assert (first.ok, second.ok, second.name, last.ok) == (True, False, "second", False)
    assert second.detail.startswith("heads=6; the process crashed here, or hung")
    assert last.detail.startswith("The checks stopped with status 1.")


def test_an_error_between_checks_is_reported_after_what_was_found(ended_by):
    first, last = ended_by("error")
    assert (first.ok, last.ok) == (True, False)
    assert last.detail.endswith("libdriver.so is missing")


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


def test_the_verdict_promises_no_start_when_something_was_not_checked(monkeypatch, capsys):
    found = [Finding("models", "layers", "not checked: it reads a weight")]
    monkeypatch.setattr(doctor, "_in_a_child", lambda _: found)
    assert cli.main(["doctor", "model"]) == 0
    assert capsys.readouterr().out.startswith("No check failed. Not checked: layers.\n")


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
