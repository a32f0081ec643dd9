"""The declaration is found from the source. This compares it with what a worker really replaces."""

from vllm.platforms import current_platform
from vllm.plugins import load_general_plugins
from vllm.triton_utils import dispatcher

from tests.ascend.e2e.conftest import in_a_child
from tools import contract
from vllm_volley.releases import SUPPORTED


def replace_and_compare():
    load_general_plugins()
    current_platform.register_triton_kernel_overrides()
    entries = contract.read(SUPPORTED["ascend"][-1])
    declared = {name.replace(":", ".") for name, it in entries.items() if "replaces (" in it}
    assert dispatcher._registry
    assert not dispatcher._registry.keys() - declared, f"Run: {contract.UPDATE}"


def test_every_kernel_that_the_backend_replaces_is_declared():
    in_a_child(replace_and_compare)
