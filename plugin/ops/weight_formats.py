"""The formats that a packed weight matrix can be stored in."""

from typing import NamedTuple

import torch
from torch import Tensor


class WeightFormat(NamedTuple):
    # As in the option `draft_weights`.
    name: str
    # What a weight is stored as. None for the dtype of the activations.
    dtype: torch.dtype | None
    # Whether weights are integers, with a scale for each output and chunk of inputs. Activations
    # are then rounded to 16 bits, so that a chunk is summed in integers.
    is_quantized: bool

    def stored_as(self, activations: torch.dtype) -> torch.dtype:
        return self.dtype or activations


ORIGINAL = WeightFormat("original", None, is_quantized=False)
INT8 = WeightFormat("int8", torch.int8, is_quantized=True)

FORMATS = {it.name: it for it in (ORIGINAL, INT8)}
_BY_DTYPE = {it.dtype: it for it in FORMATS.values()}


def format_of(weights: Tensor) -> WeightFormat:
    """An op takes only tensors, so each format is known by a dtype of its own."""
    return _BY_DTYPE.get(weights.dtype, ORIGINAL)
