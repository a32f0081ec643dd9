"""Refuses a checkpoint whose biases vLLM's loader would drop, or gives an EAGLE head its own."""

import functools
from collections.abc import Iterable, Iterator
from typing import Any

from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from .base import OWN_PLATFORMS, Patch

# They ask about a tensor without reading it.
QUERIES = {"__get__", "__len__", "dim", "element_size", "numel", "size", "untyped_storage"}


class _Reads(TorchFunctionMode):
    """Notes which of a checkpoint's tensors a model reads. Each model has a loader of its own."""

    def __init__(self) -> None:
        super().__init__()
        self.biases: dict[str, Tensor] = {}
        self.read: set[str] = set()

    def watching(self, weights: Iterable[tuple[str, Tensor]]) -> Iterator[tuple[str, Tensor]]:
        for name, tensor in weights:
            vars(tensor)["stored_name"] = name
            if name.endswith(".bias"):
                self.biases[name] = tensor
            yield name, tensor

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if getattr(func, "__name__", "") not in QUERIES:
            given = (it for arg in args for it in (arg if isinstance(arg, list | tuple) else [arg]))
            self.read |= {vars(it).get("stored_name", "") for it in given if isinstance(it, Tensor)}
        return func(*args, **kwargs or {})

    def dropped(self) -> dict[str, Tensor]:
        """A layer whose weight went unread too is another rank's, or a part that is switched off.

        Some quantization tools write a bias of zeros for every layer.
        """
        return {
            name: bias
            for name, bias in self.biases.items()
            if name not in self.read and f"{name[:-4]}weight" in self.read and bias.any()
        }


def _use_or_refuse(model: Any, name: str, bias: Tensor) -> None:
    layer = getattr(getattr(model, "model", None), "fc", None)
    if name not in ("fc.bias", "model.fc.bias") or getattr(layer, "output_size", 0) != len(bias):
        raise ValueError(
            f"It has the tensor {name}, but its config gives that layer no bias. Set the key that "
            "adds one in config.json, such as attention_bias or mlp_bias, or remove the tensor."
        )
    assert layer is not None
    layer.bias = nn.Parameter(bias.to(layer.weight.device, layer.params_dtype), False)


def _using_every_bias(load: Any) -> Any:
    from ..backends import selection
    from ..backends.base.limits import about

    @functools.wraps(load)
    def load_weights(self: Any, model: Any, model_config: Any) -> None:
        if selection.backend() == "cuda" and model_config.runner != "draft":
            return load(self, model, model_config)  # There the target is vLLM's alone.
        own_load = model.load_weights

        def watched(weights: Iterable[tuple[str, Tensor]]) -> Any:
            with _Reads() as reads:
                loaded = own_load(reads.watching(weights))
            dropped.update(reads.dropped())
            return loaded

        dropped: dict[str, Tensor] = {}
        model.load_weights = watched
        try:
            load(self, model, model_config)
        finally:
            del model.load_weights
        with about(model_config):
            for name, bias in dropped.items():
                _use_or_refuse(model, name, bias)

    return load_weights


PATCH = Patch(
    name="unread_biases",
    target="vllm.model_executor.model_loader.default_loader:DefaultModelLoader.load_weights",
    parameters=("self", "model", "model_config"),
    backends=OWN_PLATFORMS,
    why="vLLM skips any bias that a layer lacks, in case it is one of GPTQ's zero ones.",
    remove_when="It skips only biases of zeros, and its EAGLE head has one.",
    replace=_using_every_bias,
    process="worker",
)
