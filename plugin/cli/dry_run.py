"""Builds an engine's models as its first worker would, but with no weights and no peers.

Layers refuse what their backend cannot run as they are built, so this meets the same refusals.
"""

import contextlib
import importlib
from collections.abc import Iterator
from typing import Any
from unittest import mock

import torch
from torch import Tensor, nn
from torch.distributed import HashStore, ProcessGroup
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_any_only, tree_map_only
from vllm.config import ModelConfig, VllmConfig, replace, set_current_vllm_config
from vllm.distributed import parallel_state
from vllm.model_executor.model_loader import get_model_loader
from vllm.utils.torch_utils import set_default_torch_dtype

from .. import backends
from ..backends import selection
from ..spec_decode.config import spec as draft_spec


class NeedsData(RuntimeError):
    """An operation failed only because the dry run's weights hold no values."""


class _Group(parallel_state.GroupCoordinator):
    """The first rank's view of a group. Building a layer needs only its size."""

    def __init__(self, size: int) -> None:
        self.rank = self.local_rank = self.rank_in_group = 0
        self.world_size, self.ranks = size, list(range(size))
        self.device, self.unique_name = torch.device("meta"), "dry_run"
        self.cpu_group = self.device_group = ProcessGroup(HashStore(), 0, size)
        self.device_communicator = None


class _WeightsOnMeta(TorchFunctionMode):
    """Weights start as blank tensors. Others keep their data, since a layer may read them."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        on_meta = {"device": "meta"} if func in (torch.empty, torch.zeros, torch.ones) else {}
        return func(*args, **(kwargs or {}) | on_meta)


class DetectMissingData(TorchFunctionMode):
    """Raises `NeedsData` for an operation that fails on blank weights, but runs on real zeros.

    Any other error, such as a wrong shape, would stop an engine too, and is raised as it is.
    """

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        try:
            return func(*args, **(kwargs or {}))
        except Exception as error:
            if _runs_on_zeros(func, (args, kwargs or {})):
                raise NeedsData(str(error)) from error
            raise


def _runs_on_zeros(func: Any, arguments: Any) -> bool:
    def filled(x: Tensor) -> Tensor:
        if not x.is_meta:
            return x
        return torch.zeros_like(x, device="cpu", requires_grad=x.requires_grad)

    if not tree_any_only(Tensor, lambda x: x.is_meta, arguments):
        return False
    try:
        args, kwargs = tree_map_only(Tensor, filled, arguments)
        func(*args, **kwargs)
    except Exception:
        return False
    return True


@contextlib.contextmanager
def first_worker(config: VllmConfig) -> Iterator[None]:
    """Sets what layers read from globals, as they are built and as they take their weights."""
    if (backend := selection.backend()) in ("cpu", "ascend"):
        importlib.import_module(f"{backends.__name__}.{backend}.layers").install()
    parallel = config.parallel_config
    tensor, data = parallel.tensor_parallel_size, parallel.data_parallel_size
    sizes = {"_WORLD": tensor * data, "_TP": tensor, "_ETP": tensor, "_DP": data}
    sizes |= {"_PP": 1, "_PCP": 1, "_DCP": 1}
    if config.model_config.is_moe:
        sizes["_EP"] = tensor * data
    with (
        mock.patch.multiple(parallel_state, **{name: _Group(n) for name, n in sizes.items()}),
        set_current_vllm_config(config),
    ):
        yield


def build_target(config: VllmConfig) -> nn.Module:
    return _build(config, config.model_config, prefix="")


def has_drafter(config: VllmConfig) -> bool:
    """Whether it has one with weights."""
    spec = config.speculative_config
    return spec is not None and spec.method not in ("ngram", "ngram_gpu", "suffix")


def build_drafter(config: VllmConfig) -> nn.Module:
    spec = config.speculative_config
    model, parallel = spec.draft_model_config, spec.draft_parallel_config
    # A language model is built from a config of its own, and a head from the target's.
    found = draft_spec.find(spec)
    if spec.method == "draft_model" and (found is None or found.needs.kv_cache):
        config = replace(config, model_config=model, parallel_config=parallel, quant_config=None)
    with mock.patch.object(parallel_state, "_TP", _Group(parallel.tensor_parallel_size)):
        return _build(config, model, prefix="draft_model")


def _build(config: VllmConfig, model: ModelConfig, prefix: str) -> nn.Module:
    with set_default_torch_dtype(model.dtype), DetectMissingData(), _WeightsOnMeta():
        return get_model_loader(config.load_config).create_model(config, model, prefix)
