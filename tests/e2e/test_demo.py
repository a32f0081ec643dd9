import os
import re
import runpy
import subprocess
import sys
from unittest import mock

from tests.models import SMOLLM, fetch


def test_demo_streams_three_answers_and_compares_them(pytestconfig, shipped_drafter):
    demo = [sys.executable, pytestconfig.rootpath / "examples/demo.py", "Name France's capital."]
    demo += ["--target", fetch(SMOLLM), "--parallel-drafter", shipped_drafter]
    demo += ["--max-tokens", "24"]
    output = subprocess.check_output(demo, text=True, stderr=subprocess.STDOUT)
    assert re.findall(r"--- (\d) of 3.*\n(?s:.*?)Ready in", output) == list("123")
    assert "warn" not in output.lower()
    assert output.count("Paris") >= 3
    assert re.search(r"^Plain +[\d.]+ +1\.00x +1\.00 +yes *$", output, re.M)
    for name in ("Sequential", "Parallel"):
        row = rf"^{name} +[\d.]+ +(?:[\d.]+x|unclear) +[\d.]+ +yes +\d+% \((\d+)/\d+\) *$"
        assert int(re.search(row, output, re.M)[1]) > 0


def test_demo_prints_no_gain_that_drafts_cannot_explain(pytestconfig, capsys):
    with mock.patch.dict(os.environ):
        demo = runpy.run_path(str(pytestconfig.rootpath / "examples/demo.py"))
    speeds = {
        "Plain": (1, 1, 40),
        "Busy": (15.9, 2.45, 16, 16, 40, 24),
        "Idle": (1, 1.02, 39, 2, 2, 1),
    }
    demo["compare"]({name: demo["Answer"]("", *it) for name, it in speeds.items()})
    output = capsys.readouterr().out
    assert re.search(r"Busy +15.9 +unclear +2.45 +yes +60% \(24/40\)", output)
    assert "Idle: Volley chose not to draft in 37 of 39 steps" in output
