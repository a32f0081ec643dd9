"""The CPU backend."""


def register() -> None:
    from vllm import ModelRegistry

    from ...ops.cpu import library

    library.active()  # A missing kernel stops start-up here, before any model is fetched.
    ModelRegistry.register_model("LlamaForCausalLM", f"{__name__}.llama:LlamaForCausalLM")
