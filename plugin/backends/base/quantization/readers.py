"""Turns the tensors of one layer in a checkpoint into a `Quantized` matrix.

A reader checks dtypes and shapes at once. It reads values only when the matrix is wanted.
"""

from collections.abc import Callable, Iterator
from typing import NamedTuple, NoReturn

import torch
from torch import Tensor

from ....ops.weight_formats import FLOAT4, FLOAT8, INT4, INT8, Quantized, StaticInput

FLOATS = torch.float32, torch.float16, torch.bfloat16, torch.float8_e8m0fnu
WORDS, INTEGERS = (torch.int32,), (torch.int32, torch.int64)
EXPONENTS = torch.uint8, torch.float8_e8m0fnu
BY_BITS = {4: INT4, 8: INT8}
# The nibble of an AWQ word that holds each of its eight outputs.
AWQ_ORDER = [0, 4, 1, 5, 2, 6, 3, 7]


DAMAGED = "Download the checkpoint again, or correct its config"


def misfit(tensor: str, problem: str, fix: str = DAMAGED) -> ValueError:
    return ValueError(f"Its tensor {tensor} {problem}. {fix}.")


class Matrix(NamedTuple):
    outputs: int
    inputs: int
    read: Callable[[], Quantized]
    # For a format whose bytes can be cut before they are decoded, which is then left to the device:
    # the codes of some outputs and inputs. Those that `read` gives are then `unread`.
    codes: Callable[[slice, slice, str], Tensor] | None = None

    def part(self, outputs: slice, inputs: slice, device: str = "cpu") -> Quantized:
        matrix = self.read().part(outputs, inputs)
        return matrix._replace(codes=self.codes(outputs, inputs, device)) if self.codes else matrix


def unread(outputs: int, inputs: int) -> Tensor:
    return torch.empty(outputs, inputs, dtype=torch.uint8, device="meta")


class Stored:
    """One layer's tensors, by the last part of their names."""

    def __init__(self, layer: str, tensors: dict[str, Tensor]) -> None:
        self.layer, self.tensors, self.unused = layer, tensors, set(tensors)

    def __contains__(self, name: str) -> bool:
        return name in self.tensors

    def refuse(self, name: str, problem: str) -> NoReturn:
        raise misfit(f"{self.layer}.{name}", problem)

    def take(self, name: str, dtypes: tuple[torch.dtype, ...], *shape: int) -> Tensor:
        """With no shape, any matrix. Tools differ in where they leave dimensions of 1."""
        if name not in self:
            self.refuse(name, "is missing")
        tensor = self.tensors[name]
        if tensor.dtype not in dtypes:
            self.refuse(name, f"is {tensor.dtype}, not {dtypes[0]}")
        found, wanted = ([size for size in it if size != 1] for it in (tensor.shape, shape))
        if found != wanted if shape else tensor.ndim != 2:
            expected = list(shape) or "a matrix"
            self.refuse(name, f"has the shape {list(tensor.shape)}, where {expected} would fit")
        self.unused.discard(name)
        return tensor.reshape(shape or tensor.shape)

    def floats(self, name: str, *shape: int) -> Callable[[], Tensor]:
        tensor = self.take(name, FLOATS, *shape)
        return lambda: self.finite(name, tensor.float())

    def finite(self, name: str, values: Tensor) -> Tensor:
        if not values.isfinite().all():
            self.refuse(name, "holds a NaN or an infinity")
        return values

    def groups(self, name: str, inputs: int, size: int, *, required: bool = False) -> Tensor:
        """Each input's group, which activation order gives in the tensor `name`."""
        if name not in self and not required:
            return torch.arange(inputs) // size
        groups, in_order = self.take(name, INTEGERS, inputs).long(), torch.arange(inputs) // size
        if not groups.sort().values.equal(in_order):
            self.refuse(name, f"does not put the inputs in groups of {size}")
        return groups


def _count(size: int, each: int) -> int:
    return -(-size // each)


def codes_in(packed: Tensor, bits: int) -> Tensor:
    """Unpacks the last dimension, lowest bits first."""
    data = packed.contiguous().view(torch.uint8)
    return data if bits == 8 else torch.stack([data & 15, data >> 4], -1).flatten(-2)


def gptq(
    stored: Stored, *, bits: int, group_size: int, symmetric: bool, ordered: bool, is_v1: bool
) -> Matrix:
    words = stored.take("qweight", WORDS)
    outputs, inputs = words.shape[1], len(words) * 32 // bits
    count = _count(inputs, size := group_size or inputs)
    scales = stored.floats("scales", count, outputs)
    zeros = stored.take("qzeros", WORDS, count, outputs * bits // 32)
    groups = stored.groups("g_idx", inputs, size, required=ordered)

    def read() -> Quantized:
        # The first version of the format stores each zero point less one.
        ones = {4: 0x11111111, 8: 0x01010101}[bits] * is_v1
        points: Tensor | None = codes_in(zeros + ones, bits).T.float()
        # Tools disagree on what to store for a symmetric layer, but each stores one value. Points
        # that vary were used in rounding, whatever the config says.
        if symmetric and zeros.min() == zeros.max():
            points = None
        return Quantized(BY_BITS[bits], codes_in(words.T, bits), scales().T, points, groups)

    return Matrix(outputs, inputs, read)


def awq(stored: Stored, *, group_size: int) -> Matrix:
    words = stored.take("qweight", WORDS)
    outputs, inputs = 8 * words.shape[1], len(words)
    count = _count(inputs, size := group_size or inputs)
    scales = stored.floats("scales", count, outputs)
    zeros = stored.take("qzeros", WORDS, count, outputs // 8)

    def unpacked(packed: Tensor) -> Tensor:
        rows = packed.T.contiguous()
        return torch.stack([(rows >> 4 * it).byte() & 15 for it in AWQ_ORDER], 1).flatten(0, 1)

    def read() -> Quantized:
        groups = torch.arange(inputs) // size
        return Quantized(INT4, unpacked(words), scales().T, unpacked(zeros).float(), groups)

    return Matrix(outputs, inputs, read)


def packed_integers(
    stored: Stored, *, bits: int, group_size: int, symmetric: bool, ordered: bool
) -> Matrix:
    """The `pack-quantized` format of compressed-tensors."""
    outputs, inputs = stored.take("weight_shape", INTEGERS, 2).tolist()
    words = stored.take("weight_packed", WORDS, outputs, _count(inputs * bits, 32))
    count = _count(inputs, size := group_size or inputs)
    scales = stored.floats("weight_scale", outputs, count)
    groups = stored.groups("weight_g_idx", inputs, size, required=ordered)
    shape = _count(outputs * bits, 32), count
    zeros = None if symmetric else stored.take("weight_zero_point", WORDS, *shape)

    def read() -> Quantized:
        points = None if zeros is None else codes_in(zeros.T, bits).T[:outputs].float()
        return Quantized(BY_BITS[bits], codes_in(words, bits)[:, :inputs], scales(), points, groups)

    return Matrix(outputs, inputs, read)


def bytes_in_blocks(
    stored: Stored, *, dtype: torch.dtype, block: tuple[int, int], is_static: bool = False
) -> Matrix:
    """int8 or FP8. block: the outputs and the inputs that share a scale, where 0 is all."""
    weight = stored.take("weight", (dtype,))
    outputs, inputs = weight.shape
    height, width = block[0] or outputs, block[1] or inputs
    name = "weight_scale_inv" if "weight_scale_inv" in stored else "weight_scale"
    scales = stored.floats(name, _count(outputs, height), _count(inputs, width))
    rounding = static_input(stored, "input_zero_point") if is_static else None

    def read() -> Quantized:
        codes, groups = weight.view(torch.uint8), torch.arange(inputs) // width
        each = scales()[torch.arange(outputs) // height]
        if dtype == torch.int8:
            return Quantized(INT8, unread(outputs, inputs), each, None, groups, rounding)
        if (codes & 127).max() == 127:
            stored.refuse("weight", "holds a NaN")
        return Quantized(FLOAT8, codes, each, None, groups)

    def integers(rows: slice, columns: slice, device: str) -> Tensor:
        return weight[rows, columns].to(device).view(torch.uint8) ^ 128

    return Matrix(outputs, inputs, read, integers if dtype == torch.int8 else None)


def static_input(stored: Stored, offset: str) -> StaticInput:
    if (scale := float(stored.floats("input_scale", 1)())) <= 0:
        stored.refuse("input_scale", "is not above 0")
    dtypes = torch.int8, *INTEGERS, *FLOATS
    return StaticInput(scale, int(stored.take(offset, dtypes, 1)) if offset in stored else 0)


def mxfp4(stored: Stored) -> Matrix:
    packed = stored.take("weight_packed", (torch.uint8,))
    exponents = stored.take("weight_scale", EXPONENTS, len(packed), _count(packed.shape[1], 16))
    return _from_mxfp4(stored, "weight_scale", packed, exponents)


def nvfp4(stored: Stored) -> Matrix:
    """Groups of 16 have FP8 scales. ModelOpt multiplies those by one more, and others divide."""
    divides = "weight_packed" in stored
    packed = stored.take("weight_packed" if divides else "weight", (torch.uint8,))
    outputs, inputs = len(packed), 2 * packed.shape[1]
    scales = stored.take("weight_scale", (torch.float8_e4m3fn,), outputs, _count(inputs, 16))
    overall = stored.floats("weight_global_scale" if divides else "weight_scale_2", 1)

    def read() -> Quantized:
        each = scales.float() / overall() if divides else scales.float() * overall()
        each, groups = stored.finite("weight_scale", each), torch.arange(inputs) // 16
        return Quantized(FLOAT4, codes_in(packed, 4), each, None, groups)

    return Matrix(outputs, inputs, read)


def stacked_mxfp4(stored: Stored, name: str) -> Iterator[tuple[Matrix, Tensor]]:
    """Each expert's matrix and bias, as gpt-oss stores them."""
    blocks, scales = f"{name}_blocks", f"{name}_scales"
    sizes = (*stored.tensors[blocks].shape, 0, 0, 0)[:3] if blocks in stored else (0, 0, 0)
    for packed, exponents, bias in zip(
        stored.take(blocks, (torch.uint8,), *sizes, 16),
        stored.take(scales, EXPONENTS, *sizes),
        stored.take(f"{name}_bias", FLOATS, *sizes[:2]),
        strict=True,
    ):
        yield _from_mxfp4(stored, scales, packed.flatten(1), exponents), bias


def _from_mxfp4(stored: Stored, name: str, packed: Tensor, exponents: Tensor) -> Matrix:
    outputs, inputs = len(packed), 2 * packed.shape[1]

    def read() -> Quantized:
        scales = stored.finite(name, exponents.view(torch.float8_e8m0fnu).float())
        return Quantized(FLOAT4, codes_in(packed, 4), scales, None, torch.arange(inputs) // 32)

    return Matrix(outputs, inputs, read)


class Scheme(NamedTuple):
    """One way in which a config says that layers are stored."""

    # As in messages, and in a backend's `Limits.schemes`.
    name: str
    bits: int = 16
    reader: Callable[[Stored], Matrix] | None = None
    # Whether it has a calibrated rounding of the inputs.
    is_static: bool = False
    # Whether the config gives it to the layer of this name. The first scheme that claims a layer
    # is the only one tried. Those without a rule are for the layers that none claims.
    claims: Callable[[str], object] | None = None
