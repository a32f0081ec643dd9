import os

# Without these, vLLM probes an outside address and reports usage.
os.environ["VLLM_HOST_IP"] = "127.0.0.1"
os.environ["VLLM_NO_USAGE_STATS"] = "1"
os.environ.setdefault("VOLLEY_BACKEND", "cpu")
# On a GPU, float32 attention would otherwise keep only ten bits.
os.environ["TRITON_F32_DEFAULT"] = "ieee"
# Whether the tests marked `long` run too. A variable reaches the suites that tests start.
LONG = bool(os.environ.get("LONG_TESTS"))


def pytest_addoption(parser):
    parser.addoption("--seeds", type=int, default=10, help="engines in the differential test")


def pytest_collection_modifyitems(config, items):
    if not LONG:
        config.hook.pytest_deselected(items=[it for it in items if it.get_closest_marker("long")])
        items[:] = [it for it in items if not it.get_closest_marker("long")]
