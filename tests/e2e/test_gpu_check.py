"""`make gpu-check`, with its engines on the CPU."""

import re
import sys

from tests.e2e.engines import cpu_only
from tests.forks import run_script
from tests.kernels.builds import ROOT

pytestmark = cpu_only


def gpu_check(folder, *flags):
    results = folder / "results.txt"
    code, _ = run_script(ROOT / "benchmarks/gpu_check.py", "--results", results, "--small", *flags)
    return code, results.read_text()


def test_it_compares_seeded_text_first_then_times_engines_and_checks_drafters(tmp_path):
    code, results = gpu_check(tmp_path, "--kinds", "mlp")
    assert code == 0, results
    assert re.findall("Part: (.*)", results)[:3] == ["same_text", "sequential", "eagle3"]
    assert re.findall(r"K = (\d): 12 of 12 answers are the same", results) == list("148")
    assert re.findall(r"s  (.*): 0 wrong answers", results) == ["mlp", "mlp, sizing its own cache"]
    assert len(re.findall(r" / .*: \d+\.\d\d$", results, re.M)) == 9


def test_a_part_that_is_cut_short_fails_and_says_what_is_missing(tmp_path):
    code, results = gpu_check(tmp_path, "--parts", "same_text,plain", "--seconds", "0")
    assert code == 1
    assert "FAILED: same_text: out of time" in results
    assert "FAILED: parallel start-up / plain start-up: not measured" in results


def test_answers_that_part_are_compared_only_as_far_as_they_agree(monkeypatch):
    monkeypatch.setattr(sys, "path", [str(ROOT / "benchmarks"), *sys.path])
    from gpu_engines import agreement

    expected = [([1, 2], [-1, -1]), ([1, 2], [-1, -1])]
    assert agreement(expected, [([1, 2], [-1, -1.25]), ([1, 3], [-1.5, -9])]) == (1, 0.5)
