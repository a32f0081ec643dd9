"""The Ascend backend, for Atlas A2 and A3.

"Docs" in this package are the torch_npu API reference (Ascend/op-plugin, docs/zh/custom_APIs).
"""


def register() -> None:
    from vllm.model_executor.layers.quantization import register_quantization_config

    from ..base.quantization.config import Quantization

    register_quantization_config("ascend")(Quantization)
