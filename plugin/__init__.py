"""Volley's two vLLM entry points. Every vLLM process imports this, so it imports nothing heavy."""


def register_platform() -> str | None:
    """Names the platform class that vLLM should use, or leaves the choice to vLLM."""
    from .backends import selection

    try:
        return selection.platform_class()
    except (ValueError, RuntimeError):
        return None  # vLLM would log this and carry on. `register` raises it again.


def register() -> None:
    """Adds the `volley` method, and whatever the selected backend needs."""
    from . import envs
    from .backends import selection

    if envs.VOLLEY_BACKEND.read() == "off":
        return
    on_cpu = selection.platform_class() == selection.PLATFORMS["cpu"]

    from . import spec_decode
    from .patch import ledger

    ledger.apply("cpu" if on_cpu else "other")
    spec_decode.register()
    if on_cpu:
        from .backends import cpu

        cpu.register()
