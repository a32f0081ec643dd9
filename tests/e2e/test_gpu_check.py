"""`make gpu-check`, with its engines on the CPU."""

import re
import subprocess
import sys

import pytest

from tests.e2e.engines import cpu_only
from tests.kernels.builds import ROOT

pytestmark = cpu_only


def gpu_check(folder, *flags):
    results = folder / "results.txt"
    command = [sys.executable, ROOT / "benchmarks/gpu_check.py", "--results", results, "--small"]
    run = subprocess.run([*command, *flags], capture_output=True, text=True)
    assert results.exists(), run.stderr
    return run.returncode, results.read_text()


@pytest.mark.long
def test_it_checks_engines_and_races_them(tmp_path):
    code, results = gpu_check(tmp_path, "--kinds", "sequential,mlp")
    assert code == 0, results
    assert re.findall(r"s  (.*): 0 wrong answers", results) == [
        "sequential",
        "mlp",
        "sequential, sizing its own cache",
    ]
    assert len(re.findall(r" / .*: \d+\.\d\d$", results, re.M)) == 7


def test_a_run_that_is_cut_short_fails_and_says_what_is_missing(tmp_path):
    code, results = gpu_check(tmp_path, "--kinds", "pard", "--seconds", "0")
    assert code == 1
    assert "FAILED: pard: out of time" in results
    assert "FAILED: parallel start-up / plain start-up: not measured" in results
