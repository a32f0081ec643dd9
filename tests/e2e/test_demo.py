import re
import subprocess
import sys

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
        shares = r"(\d+% *){8}"
        assert re.search(rf"^{name} +[\d.]+ +[\d.]+x +[\d.]+ +yes +{shares}$", output, re.M)
