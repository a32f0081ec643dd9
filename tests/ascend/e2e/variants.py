"""Which variants of the operators other processes called on the simulated NPU."""

import contextlib
import pickle
from pathlib import Path

import torch
from torch.utils._pytree import tree_leaves

from tests.ascend.e2e.conftest import SIMULATED_NPU


def _variant(name, args, kwargs):
    """A call, less its dtypes and all that grows with the batch or the cache."""
    tensors = [it for it in tree_leaves(args) if isinstance(it, torch.Tensor) and it.ndim > 1]
    widths = [tensor.shape[-1] for tensor in tensors]
    if name == "npu_mrope":  # Any number of heads. Their size is a scalar.
        widths = widths[-1:]
    scalars = [it for it in args if isinstance(it, int)]
    scalars += [
        (key, it) for key, it in kwargs.items() if isinstance(it, int | str) and key != "active_num"
    ]
    return name, *widths, *scalars


@contextlib.contextmanager
def recorded():
    """Yields a set, which it fills on leaving. On an NPU that stays empty."""

    def files():
        return set(Path(SIMULATED_NPU).glob("call-*.record")) if SIMULATED_NPU else set()

    found, earlier = set(), files()
    yield found
    for path in files() - earlier:
        with path.open("rb") as file:
            while file.peek(1):
                (name, *_), (args, kwargs, _) = pickle.load(file)
                found.add(_variant(name, args, kwargs))
