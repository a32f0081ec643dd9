"""Volley's two vLLM entry points. Every vLLM process imports this, so it imports nothing heavy."""


def register_platform() -> str | None:
    """Names the platform class that vLLM should use, or leaves the choice to vLLM."""
    from . import runtime
    from .backends import selection

    try:
        backend = selection.backend()
    except (ValueError, RuntimeError) as error:
        # vLLM would carry on if this raised. `register` raises it again, but a broken Ascend stack
        # can fail one of vLLM's imports before that.
        if _mend_triton_ascend():
            runtime.logger.error("%s", error)
        return None
    if backend is not None:
        _mend_triton_ascend()
    return selection.PLATFORMS.get(backend)


def _mend_triton_ascend() -> bool:
    """Returns whether it is installed. If so, vLLM imports it whatever the backend."""
    import contextlib
    from importlib.metadata import distributions

    if is_installed := any(distributions(name="triton-ascend")):
        from .patch import triton_ascend

        with contextlib.suppress(ImportError):  # Another Triton has overwritten it.
            triton_ascend.apply()
    return is_installed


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
    elif backend == "ascend":
        from .backends import ascend

        ascend.register()
