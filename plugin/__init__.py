"""Volley's two vLLM entry points. Every vLLM process imports this, so it imports nothing heavy."""


def register_platform() -> str | None:
    """Names the platform class that vLLM should use, or leaves the choice to vLLM."""
    from .backends import selection

    try:
        backend = selection.backend()
    except (ValueError, RuntimeError):
        return None  # vLLM would log this and carry on. `register` raises it again.
    if backend == "ascend":
        from .patch import triton_ascend

        triton_ascend.apply()
    return selection.PLATFORMS.get(backend)


def register() -> None:
    """Adds the `volley` method, and whatever the selected backend needs."""
    from . import envs
    from .backends import selection

    if envs.VOLLEY_BACKEND.read() == "off":
        return
    backend = selection.backend()

    from . import runtime, spec_decode
    from .patch import ledger

    patches = backend if backend in ("cpu", "ascend") else "other"
    ledger.apply(patches)
    runtime.worker_hooks.append(lambda: ledger.apply(patches, worker=True))
    spec_decode.register()
    if backend == "cpu":
        from .backends import cpu

        cpu.register()
