import itertools
import os
import random

import pytest

# Without these, vLLM probes an outside address and reports usage.
os.environ["VLLM_HOST_IP"] = "127.0.0.1"
os.environ["VLLM_NO_USAGE_STATS"] = "1"
os.environ.setdefault("VOLLEY_BACKEND", "cpu")
# On a GPU, float32 attention would otherwise keep only ten bits.
os.environ["TRITON_F32_DEFAULT"] = "ieee"
# Whether the tests marked `long` run too. A variable reaches the suites that tests start.
LONG = bool(os.environ.get("LONG_TESTS"))


def pytest_addoption(parser):
    parser.addoption("--seeds", type=int, default=15, help="engines in the differential test")
    parser.addoption("--pairs", action="store_true", help="cover each matrix of cases by pairs")


def covering_pairs(items):
    """Enough cases that any two values which meet in a test's matrix still meet in one."""
    kept, met = set(), set()
    for item in random.Random(0).sample(items, len(items)):
        test, _, case = item.nodeid.partition("[")
        values = itertools.combinations_with_replacement(enumerate(case.split("-")), 2)
        if new := {(test, pair) for pair in values} - met:
            kept.add(item)
            met |= new
    return kept


@pytest.hookimpl(trylast=True)  # After -k.
def pytest_collection_modifyitems(config, items):
    if not LONG:
        kept = {it for it in items if not it.get_closest_marker("long")}
        if config.getoption("pairs"):
            kept = covering_pairs([it for it in items if it in kept])
        config.hook.pytest_deselected(items=[it for it in items if it not in kept])
        items[:] = [it for it in items if it in kept]
