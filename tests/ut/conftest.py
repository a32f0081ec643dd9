import itertools

import pytest
from vllm import EngineArgs

from tests import heads
from tests.models import inspect_models_in_this_process, make_tiny
from vllm_volley.ops import cpu
from vllm_volley.ops.cpu import library


@pytest.fixture(params=library.INSTRUCTION_SETS)
def instruction_set(request, monkeypatch):
    """Runs a test on each build of the CPU kernels."""
    if request.param not in library.supported():
        pytest.skip(f"this CPU cannot run the {request.param} build")
    monkeypatch.setenv("VOLLEY_CPU_ISA", request.param)
    library.active.cache_clear()
    cpu.install()
    yield request.param
    library.active.cache_clear()


@pytest.fixture
def configure(tmp_path):
    """Builds an engine's config. `drafter` is a tiny model's settings, or a head's checkpoint."""
    inspect_models_in_this_process()
    folders = (tmp_path / str(index) for index in itertools.count())

    def configure(engine=(), drafter=None, **spec):
        if isinstance(drafter, dict):
            spec = {"method": "volley", "model": make_tiny(next(folders), **drafter)} | spec
        elif drafter:
            spec = {"method": "volley", "model": heads.save(next(folders), *drafter)} | spec
        arguments = {
            "model": make_tiny(next(folders)),
            "skip_tokenizer_init": True,
            "speculative_config": spec or None,
        }
        return EngineArgs(**arguments | dict(engine)).create_engine_config()

    return configure
