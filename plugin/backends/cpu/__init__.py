"""The CPU backend."""


def register() -> None:
    from vllm import ModelRegistry

    from ...ops.cpu import library

    library.active()  # A missing kernel stops start-up here, before any model is fetched.
    # vLLM would run transformers' Llama. Its own has fewer ops between kernels.
    own = "vllm.model_executor.models.llama:LlamaForCausalLM"
    ModelRegistry.register_model("LlamaForCausalLM", own)
