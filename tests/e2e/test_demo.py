import re
import subprocess
import sys

from tests.models import SMOLLM


def test_demo_streams_both_answers_and_compares_them(pytestconfig):
    demo = [sys.executable, pytestconfig.rootpath / "examples/demo.py", "Name France's capital."]
    output = subprocess.check_output([*demo, "--target", SMOLLM, "--max-tokens", "24"], text=True)
    assert output.count("Paris") >= 2
    assert len(re.findall(r"[\d.]+ tokens/s", output)) == 2
    assert re.search(r"Accepted by position +(\d+% ?){5}\n", output)
    assert re.search("Texts match +yes", output)
