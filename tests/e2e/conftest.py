import gc
import pkgutil
import tempfile

import pytest
from vllm import EngineArgs
from vllm.platforms import current_platform
from vllm.utils import system_utils

from tests.models import inspect_models_in_this_process, make_tiny


@pytest.fixture(scope="session")
def shipped_drafter(tmp_path_factory, pytestconfig):
    from vllm_volley.adapt import checkpoint

    folder = tmp_path_factory.mktemp("shipped")
    checkpoint.merge(pytestconfig.rootpath / "drafters/SmolLM2-135M-PARD", folder)
    return str(folder)


def start_engines_quickly():
    """Engines fork from this process, so each starts in a third of the time."""
    if not current_platform.is_cuda():
        # Having looked for a GPU, torch would make engines spawn their workers.
        system_utils.cuda_is_in_bad_fork = lambda: False
        inspect_models_in_this_process()
        # An engine would take as long as a whole start to collect, as it stops, what it inherited.
        gc.unfreeze = lambda: None
    with tempfile.TemporaryDirectory() as folder:
        config = EngineArgs(make_tiny(folder), skip_tokenizer_init=True).create_engine_config()
    current_platform.register_triton_kernel_overrides()
    pkgutil.resolve_name(config.parallel_config.worker_cls)
    for name in ("llama", "llama_eagle3", "deepseek_v2", "qwen3_5", "gpt_oss"):
        pkgutil.resolve_name(f"vllm.model_executor.models.{name}")


@pytest.fixture(scope="session", autouse=True)
def _worker_imported():
    start_engines_quickly()
