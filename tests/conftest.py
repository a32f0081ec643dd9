import os

# Without these, vLLM probes an outside address and reports usage.
os.environ["VLLM_HOST_IP"] = "127.0.0.1"
os.environ["VLLM_NO_USAGE_STATS"] = "1"
os.environ.setdefault("VOLLEY_BACKEND", "cpu")
# On a GPU, float32 attention would otherwise keep only ten bits.
os.environ["TRITON_F32_DEFAULT"] = "ieee"


def pytest_addoption(parser):
    parser.addoption("--seeds", type=int, default=10, help="engines in the differential test")
