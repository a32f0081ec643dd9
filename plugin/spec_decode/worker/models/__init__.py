"""The draft models that vLLM has no class for."""
