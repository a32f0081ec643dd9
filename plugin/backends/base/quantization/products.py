"""What a backend makes of quantized matrices.

The module that its platform names as `products` has these, where `parts` are side by side:

    linear(matrix: Quantized, dtype) -> Product
    plain(weight: Tensor) -> Product, for floats that are fused with quantized matrices
    stack(experts: Iterable[parts], dtype) -> whatever its `Experts.mix` calls
    quantize(weight: Tensor, rounding: Rounding) -> Quantized, if it quantizes at load
"""

from collections.abc import Sequence
from typing import Any, Protocol

import torch
from torch import Tensor, nn
from vllm.model_executor.layers.linear import LinearMethodBase


class Product(Protocol):
    outputs: int

    def __call__(self, rows: Tensor, bias: Tensor | None) -> Tensor: ...


class QuantizedLinear(LinearMethodBase):
    """A fused layer has several products if its matrices treat their inputs differently."""

    def __init__(self, products: Sequence[Product]) -> None:
        self.products = products

    def create_weights(self, *args: Any, **kwargs: Any) -> None:
        raise NotImplementedError("A layer gets this method once it is loaded.")

    def apply(self, layer: nn.Module | None, x: Tensor, bias: Tensor | None = None) -> Tensor:
        rows, sizes = x.reshape(-1, x.shape[-1]).contiguous(), [it.outputs for it in self.products]
        biases = [None] * len(sizes) if bias is None else bias.split(sizes)
        parts = [product(rows, it) for product, it in zip(self.products, biases, strict=True)]
        return (torch.cat(parts, 1) if parts[1:] else parts[0]).view(*x.shape[:-1], sum(sizes))
