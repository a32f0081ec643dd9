"""Checkpoints from ModelSlim, Huawei's quantization tool."""

import contextlib
from collections import defaultdict
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor, nn

from ....ops.weight_formats import INT4, INT8, Quantized
from . import readers
from .readers import Matrix, Scheme, Stored


def _static(stored: Stored) -> Matrix:
    weight = stored.take("weight", (torch.int8,))
    outputs, inputs = weight.shape
    stored.take("input_offset", (torch.int8, *readers.FLOATS), 1)
    rounding = readers.static_input(stored, "input_offset")
    products = stored.take("deq_scale", (torch.float32, torch.int64), outputs)
    folded = stored.take("quant_bias", readers.WORDS, outputs)
    stored.unused -= {"weight_scale", "weight_offset"}  # Older releases also write these.
    if "bias" in stored:  # quant_bias includes it.
        stored.tensors["bias"] = torch.zeros_like(stored.tensors["bias"])

    def read() -> Quantized:
        # For float16 models, a scale's bits are stored as an integer.
        both = products.int().view(torch.float32) if products.dtype == torch.int64 else products
        bias = (folded + rounding.offset * weight.sum(1)) * stored.finite("deq_scale", both)
        codes, scales = weight.view(torch.uint8) ^ 128, both[:, None] / rounding.scale
        return Quantized(INT8, codes, scales, None, torch.zeros(inputs).long(), rounding, bias)

    return Matrix(outputs, inputs, read)


def _check_symmetric(stored: Stored, outputs: int) -> None:
    if "weight_offset" in stored and stored.floats("weight_offset", outputs)().any():
        stored.refuse("weight_offset", "is not 0, as the NPU's products need it to be")


def _dynamic(stored: Stored) -> Matrix:
    matrix = readers.bytes_in_blocks(stored, dtype=torch.int8, block=(1, 0))
    _check_symmetric(stored, matrix.outputs)
    stored.unused -= {"input_offset", "deq_scale", "quant_bias"}  # The static half of W8A8_MIX.
    return matrix


def _four_bits(stored: Stored) -> Matrix:
    """A byte holds the signed weights of two outputs."""
    pairs = stored.take("weight", (torch.int8,)).view(torch.uint8)
    outputs, inputs = 2 * len(pairs), pairs.shape[1]
    scales = stored.floats("weight_scale", outputs, 1)
    _check_symmetric(stored, outputs)
    stored.unused.discard("scale_bias")  # It suits only some splits, so each rank sums its own.

    def read() -> Quantized:
        unread = readers.unread(outputs, inputs)
        return Quantized(INT4, unread, scales(), None, torch.zeros(inputs).long())

    def codes(rows: slice, columns: slice, device: str) -> Tensor:
        first, end, _ = rows.indices(outputs)
        own = pairs[first // 2 : (end + 1) // 2, columns].to(device)
        both = torch.stack([own & 15, own // 16], 1).flatten(0, 1) ^ 8
        return both[first % 2 :][: end - first]

    return Matrix(outputs, inputs, read, codes)


READERS = {"W8A8": _static, "W8A8_DYNAMIC": _dynamic, "W8A8_MIX": _dynamic}
READERS["W4A8_DYNAMIC"] = _four_bits


def schemes(description: dict[str, Any]) -> Iterator[Scheme]:
    layers = defaultdict(set)
    for name, kind in description.items():
        # Others describe the KV cache, which stays in 16 bits.
        if name.endswith(".weight") and kind != "FLOAT":
            layers[kind].add(name.rpartition(".")[0])
    for kind, names in layers.items():
        is_narrow = kind.startswith("W4")
        name = f"ModelSlim {kind}" + " by group" * bool(is_narrow and description.get("group_size"))
        bits = 4 if is_narrow else 8
        yield Scheme(name, bits, READERS.get(kind), kind == "W8A8", names.__contains__)
    if (description.get("metadata") or {}).get("quarot"):
        yield Scheme("ModelSlim rotations at run time")


@contextlib.contextmanager
def taking_norm_biases(model: nn.Module) -> Iterator[None]:
    """ModelSlim may shift outliers into a bias of an RMS norm, which vLLM's loader would drop."""
    from vllm.model_executor.layers.layernorm import RMSNorm

    norms = [it for it in model.modules() if isinstance(it, RMSNorm)]
    for norm in norms:
        norm.bias = nn.Parameter(torch.zeros_like(norm.weight), requires_grad=False)
    yield
    for norm in norms:
        if not norm.bias.is_meta and norm.bias.any():
            norm.register_forward_hook(_add_bias)
        else:
            del norm.bias


def _add_bias(norm: Any, _: Any, out: Tensor | tuple[Tensor, Tensor]) -> Any:
    return (out[0] + norm.bias, out[1]) if isinstance(out, tuple) else out + norm.bias
