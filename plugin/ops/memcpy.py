"""Many copies between raw addresses, in one launch."""

import torch
from torch import Tensor

from .registry import op


def _bytes_at(address: int, size: int, device: torch.device) -> Tensor:
    storage = torch._C._construct_storage_from_data_pointer(address, device, size)
    return torch.empty(0, dtype=torch.uint8, device=device).set_(storage)


# What is written lies behind `destinations`. Naming it keeps a compiler from dropping the op.
@op("destinations")
def batch_memcpy(sources: Tensor, destinations: Tensor, sizes: Tensor) -> None:
    """Copies sizes[i] bytes from address sources[i] to address destinations[i].

    Each is [copies] int64, on the device that holds the memory. Any alignment will do, and the
    addresses of a copy of no bytes are ignored.

    A copy may overlap itself, as in memmove, and copies may share a source. Copies run in no
    order, so none may write what another reads or writes. On the CPU that raises and copies
    nothing, as does a negative size. A GPU cannot raise: it skips the size, and the clash races.
    """
    if (sizes < 0).any():
        raise IndexError("batch_memcpy: a size is negative.")
    sources, destinations, sizes = (x[sizes > 0] for x in (sources, destinations, sizes))
    for starts in (sources, destinations):
        clashes = (starts[:, None] < destinations + sizes) & (
            destinations < (starts + sizes)[:, None]
        )
        if clashes.fill_diagonal_(False).any():
            raise IndexError("batch_memcpy: a copy writes what another reads or writes.")
    for source, destination, size in torch.stack([sources, destinations, sizes], dim=1).tolist():
        data = _bytes_at(source, size, sizes.device)
        overlaps = abs(source - destination) < size
        _bytes_at(destination, size, sizes.device).copy_(data.clone() if overlaps else data)
