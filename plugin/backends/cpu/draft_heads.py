"""A cheaper LM head for a drafter: all tokens are scored in 4 bits, and the likely ones again."""

import copy
from typing import Any

from torch import Tensor, nn

from ...ops.cpu import library
from ...ops.cpu.packing import pack_quantized, quantize
from ...ops.linear import Packed, unpack
from ...ops.weight_formats import FORMATS, INT4, Rounding, joined
from .linear import PackedLinearMethod, move_together
from .products import Product

# How many panels of tokens are scored again. The best token is all but always among the best 8.
LIKELY_PANELS = 16
# A smaller vocabulary costs little, and those panels would be much of it.
FEWEST_TOKENS = 8192
# The head is converted so many panels at a time, which bounds the memory that it takes.
PANELS_AT_ONCE = 128


class RoughFirst(Product):
    """Its logits are those of `exact` for the likeliest tokens, and near them for the rest."""

    def __init__(self, exact: Product, inputs: int) -> None:
        super().__init__(exact.packed, exact.outputs)
        parts = (
            quantize(_rows(exact.packed, first)[:, :inputs], Rounding(INT4, 32))
            for first in range(0, exact.packed.weights.shape[1], PANELS_AT_ONCE)
        )
        self.rough = Product(pack_quantized(*joined(parts)), exact.outputs)
        move_together([self.rough])

    def __call__(self, rows: Tensor, bias: Tensor | None, in_float32: bool = True) -> Tensor:
        out = self.rough(rows, bias, in_float32=True)
        library.call("refine", *self.arguments(out, rows, bias), LIKELY_PANELS)
        return out


def _rows(packed: Packed, first_panel: int) -> Tensor:
    part = slice(first_panel, first_panel + PANELS_AT_ONCE)
    scales = None if packed.scales is None else packed.scales[part]
    return unpack(packed._replace(weights=packed.weights[:, part], scales=scales))


def score_roughly_first(drafter: nn.Module, target: nn.Module) -> None:
    """Each head is replaced by a copy, since the target may share it."""
    shared, copies = set(target.modules()), dict[nn.Module, nn.Module]()
    for parent in [it for it in drafter.modules() if it not in shared]:
        for name, head in list(parent._modules.items()):
            if head is not None and _would_gain(head):
                if head not in copies:
                    copies[head] = _with_rough_scores(head)
                setattr(parent, name, copies[head])


def _would_gain(layer: nn.Module) -> bool:
    method = getattr(layer, "quant_method", None)
    if not (isinstance(method, PackedLinearMethod) and method.gives_logits):
        return False
    packed = method.product.packed
    is_wide = FORMATS[packed.weight_format].bits != 4 and packed.order is None
    return is_wide and method.product.outputs >= FEWEST_TOKENS


def _with_rough_scores(head: Any) -> nn.Module:
    own, product = copy.copy(head), RoughFirst(head.quant_method.product, head.embedding_dim)
    own.quant_method = PackedLinearMethod(product, gives_logits=True)
    return own
