"""Each "Yes" in the manual's table of families has a test."""

import re
from pathlib import Path

from tests import families

ROOT = Path(__file__).parents[2]
# Ascend's test_engines.py runs these without naming them.
IN_ENGINE_TESTS = {"Llama", "DeepSeek-V2"}


def test_the_table_says_yes_to_just_the_families_that_are_tested():
    rows = re.findall(
        r"\| (.+?) \| (Yes|No) \| (Yes|No) \|", (ROOT / "docs/reference/models.md").read_text()
    )
    decoders = {name.split(",")[0] for name in families.DECODERS} - {"Mistral"}
    on_ascend = {name.split(",")[0] for name in families.DECODERS_ON_ASCEND} | IN_ENGINE_TESTS
    assert {name for name, cpu, _ in rows if cpu == "Yes"} == {*families.FAMILIES, *decoders}
    assert {name for name, _, npu in rows if npu == "Yes"} == {*families.ON_ASCEND, *on_ascend}
