"""Volley's two vLLM entry points. Every vLLM process imports this, so it imports nothing heavy."""


def register_platform() -> str | None:
    """Names the platform class that vLLM should use, or leaves the choice to vLLM."""
    from . import runtime
    from .backends import selection

    try:
        if _stands_aside():
            return None
        backend = selection.backend()
    except (ValueError, RuntimeError) as error:
        # vLLM would carry on if this raised. `register` raises it again, but a broken Ascend stack
        # can fail one of vLLM's imports before that.
        if _mend_triton_ascend():
            runtime.logger.error("%s", error)
        return None
    if backend in selection.PLATFORMS:
        _mend_triton_ascend()
    return selection.PLATFORMS.get(backend or "")


def _stands_aside() -> bool:
    """Whether vLLM's release is untested, and the user has not named a backend."""
    from . import envs, releases, standing_aside
    from .backends import selection

    try:
        selection.backend()
    except releases.Untested as error:
        if envs.VOLLEY_BACKEND.read() != "auto":
            raise
        standing_aside.announce(str(error))
        return True
    return False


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
    from . import envs, standing_aside
    from .backends import selection

    if envs.VOLLEY_BACKEND.read() == "off":
        return
    if _stands_aside():
        return standing_aside.refuse_the_method()
    backend = selection.backend()
    for limit in envs.LIMITS:
        limit.read()  # A wrong value stops start-up, and not a later request.

    from . import runtime
    from .patch import ledger
    from .spec_decode.config import registration

    ledger.apply(backend or "other")
    runtime.start_hooks.append(lambda process: ledger.apply(backend or "other", process=process))
    registration.register()
    if backend == "cpu":
        from .backends import cpu

        cpu.register()
    elif backend == "ascend":
        from .backends import ascend

        ascend.register()
