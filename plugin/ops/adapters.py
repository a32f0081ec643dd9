"""LoRA: each row of a batch may have an adapter of its own."""

from collections.abc import Sequence

import torch
from torch import Tensor

from .registry import op


@op("out")
def add_low_rank(
    out: Tensor, x: Tensor, slots: Tensor, downs: Sequence[Tensor], ups: Sequence[Tensor]
) -> None:
    """out[r] += x[r] @ down[slots[r]] @ up[slots[r]], for each row whose slot is not -1.

    It reads no value on the host, so a graph can hold it.

    out: in the dtype of the others, or in float32.
    downs: each [slots, inputs, rank]. With none, x has been through one already.
    ups: each [slots, rank, outputs]. Their outputs lie side by side, as q, k and v do.
    """
    for index, part in enumerate(out.split([up.shape[2] for up in ups], 1)):
        for slot, up in enumerate(ups[index]):
            narrow = x.float() @ downs[index][slot].float() if downs else x.float()
            part.copy_(torch.where(slots[:, None] == slot, part + narrow @ up.float(), part))
