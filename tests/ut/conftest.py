import pytest

from vllm_volley.ops import cpu
from vllm_volley.ops.cpu import library


@pytest.fixture(params=library.INSTRUCTION_SETS)
def instruction_set(request, monkeypatch):
    """Runs a test on each build of the CPU kernels."""
    if request.param not in library.supported():
        pytest.skip(f"this CPU has no {request.param}")
    monkeypatch.setenv("VOLLEY_CPU_ISA", request.param)
    library.active.cache_clear()
    cpu.install()
    yield request.param
    library.active.cache_clear()
