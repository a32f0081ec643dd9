"""Lists equally likely tokens lowest id first in a request's top log-probabilities."""

import functools
import sys
from typing import Any

import torch
from torch.overrides import TorchFunctionMode

from .base import Patch


class _LowestIdFirst(TorchFunctionMode):
    """Within it, `torch.topk` breaks ties by index."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **kwargs or {})
        if func is torch.topk:
            for row, top, ids in zip(args[0], result.values, result.indices, strict=True):
                (rivals,) = (~(row < top[-1])).nonzero(as_tuple=True)  # Unlike >=, it keeps NaN.
                ids[:] = rivals[row[rivals].argsort(descending=True, stable=True)[: len(ids)]]
        return result


def _with_stable_ties(compute: Any) -> Any:
    @functools.wraps(compute)
    def compute_topk_scores(*args: Any, **kwargs: Any) -> Any:
        with _LowestIdFirst():
            return compute(*args, **kwargs)

    for name, module in list(sys.modules.items()):  # The samplers have imported it by name.
        if name.startswith("vllm.") and vars(module).get("compute_topk_scores") is compute:
            vars(module)["compute_topk_scores"] = compute_topk_scores
    return compute_topk_scores


PATCH = Patch(
    name="tied_logprobs",
    target="vllm.v1.worker.gpu.sample.logprob:compute_topk_scores",
    parameters=None,  # They are passed on as they come.
    backends=("cpu",),
    why="torch.topk breaks ties differently for each k, and k is the most that the batch asks for.",
    remove_when="vLLM breaks ties in a fixed order.",
    replace=_with_stable_ties,
    process="worker",
)
