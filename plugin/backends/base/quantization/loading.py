"""Loads a model whose matrices are deferred, by watching where vLLM's loader copies each tensor."""

import contextlib
import importlib
import itertools
from collections import Counter
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode
from vllm.config import ModelConfig
from vllm.model_executor.layers.linear import LinearBase, QKVParallelLinear
from vllm.model_executor.model_loader.default_loader import DefaultModelLoader
from vllm.platforms import current_platform

from ....ops.weight_formats import Quantized, joined
from ....runtime import logger
from . import modelslim
from .checkpoint import Checkpoint, Source, placeholder, source_of
from .config import Deferred, Quantization
from .products import QuantizedLinear
from .readers import Matrix, misfit


def is_needed(model: nn.Module, config: ModelConfig) -> bool:
    """A head may be built with its target's quantization, and have a checkpoint with none."""
    return bool(Quantization.of(config)) or any(
        hasattr(it, "deferred") for it in model.parameters()
    )


def load(loader: DefaultModelLoader, model: Any, config: ModelConfig) -> None:
    _, files, is_safetensors, _ = loader._prepare_weights(
        config.model, None, config.revision, True, None
    )
    role = "drafter" if config.runner == "draft" else "target"
    schemes = quantization.schemes if (quantization := Quantization.of(config)) else []
    checkpoint = Checkpoint(files, is_safetensors, schemes, role)
    shifts_norms = config.quantization == "ascend"
    with (
        modelslim.taking_norm_biases(model) if shifts_norms else contextlib.nullcontext(),
        _Copies(model, checkpoint) as copies,
    ):
        try:
            loaded = model.load_weights(checkpoint.weights(config.dtype))
        except (AssertionError, IndexError, RuntimeError) as error:
            raise misfit(checkpoint.latest, f"does not fit the model ({error!r})") from error
    for slot in copies.slots:
        slot.finish()
    loader.track_weights_loading(model, loaded)

    counts = ", ".join(f"{count} {kind}" for kind, count in sorted(copies.counts.items()))
    logger.info("The %s's layers have these quantized matrices: %s.", role, counts or "none")
    if checkpoint.left_out:
        logger.info(
            "Its calibrated %s go unused: inputs are rounded no more coarsely than those would "
            "round them, and the KV cache is not quantized.",
            ", ".join(sorted(checkpoint.left_out)),
        )


class _Copies(TorchFunctionMode):
    """Takes over each copy into a deferred parameter, or out of a placeholder."""

    def __init__(self, model: nn.Module, checkpoint: Checkpoint) -> None:
        super().__init__()
        self.checkpoint = checkpoint
        self.counts: Counter[str] = Counter()
        # `volley doctor` builds a model with no memory at all, and checks only shapes.
        self.is_dry = all(it.is_meta for it in model.parameters())
        self.slots = [
            _Slot(layer, prefix, name)
            for prefix, layer in model.named_modules()
            for name, parameter in layer.named_parameters(recurse=False)
            if hasattr(parameter, "deferred")
        ]

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is Tensor.contiguous and source_of(args[0]):
            return args[0]
        if func is Tensor.reshape and source_of(args[0]):
            return _reshaped(args[0], func(*args, **kwargs or {}))
        if func is not Tensor.copy_ or not (args[0].is_meta or args[1].is_meta):
            return func(*args, **kwargs or {})
        to, values = args[:2]
        name, source = self.checkpoint.latest, source_of(values)
        if values.is_meta and not (source and values.stride()[-2:] == (source.matrix.inputs, 1)):
            raise ValueError(
                f"vLLM rearranges {name} as it loads this model, which cannot be done to "
                "quantized weights. Use an unquantized checkpoint."
            )
        if to.shape != values.shape:
            raise misfit(name, f"gives {list(values.shape)} where {list(to.shape)} would fit")
        if slot := getattr(to.untyped_storage(), "slot", None):
            slot.receive(to, _Piece(name, values, source))
            if slot.is_whole and not self.is_dry:
                self.counts.update(slot.fill())
        elif source and not self.is_dry:
            to.copy_(_Piece(name, values, source).stored().values())
            self.counts[f"widened to {to.dtype}".replace("torch.", "")] += 1
        return to


def _reshaped(view: Tensor, result: Tensor) -> Tensor:
    """Follows a reshape that copies whole rows in another order, as for Mistral's q and k."""
    source = source_of(view)
    assert source
    (outputs, inputs, *_), whole = source.matrix, slice(None)
    if source_of(result) or not (
        view.stride(-1) == 1 and inputs == view.shape[-1] == result.shape[-1]
    ):
        return result
    strides, first = (
        [it // inputs for it in view.stride()[:-1]],
        int(view.storage_offset()) // inputs,
    )
    rows = torch.arange(outputs, device="cpu").as_strided(view.shape[:-1], strides, first).flatten()
    matrix = Matrix(len(rows), inputs, lambda: source.matrix.part(whole, whole).part(rows, whole))
    return placeholder(source._replace(matrix=matrix), view.dtype).view(result.shape)


class _Piece(NamedTuple):
    """Rows of a parameter: floats, or a view of a placeholder."""

    name: str
    values: Tensor
    source: Source | None

    def stored(self, device: str = "cpu") -> Quantized:
        assert self.source is not None
        top, left = divmod(int(self.values.storage_offset()), self.source.matrix.inputs)
        height, width = self.values.shape[-2:]
        return self.source.matrix.part(slice(top, top + height), slice(left, left + width), device)


class _Slot:
    """A deferred parameter: one matrix, or one for each expert."""

    def __init__(self, layer: Any, prefix: str, name: str) -> None:
        self.layer, self.prefix, self.name = layer, prefix, name
        self.parameter = getattr(layer, name)
        self.mark: Deferred = self.parameter.deferred
        # By their first row, counting through the experts.
        self.pieces: dict[int, _Piece] = {}
        self.rows_left = self.parameter.shape[:-1].numel()
        vars(self.parameter.untyped_storage())["slot"] = self
        # What takes the parameter's place once the whole checkpoint is read. Until then vLLM's
        # loader may still ask the parameter about other ranks' experts.
        self.data: Tensor | None = None

    @property
    def is_whole(self) -> bool:
        return not self.rows_left

    def receive(self, to: Tensor, piece: _Piece) -> None:
        if to.ndim == 3:
            for expert, values in zip(to, piece.values, strict=True):
                self.receive(expert, piece._replace(values=values))
            return
        width = self.parameter.shape[-1]
        top = int(to.storage_offset()) // width
        if to.shape[1] != width:
            raise misfit(piece.name, f"gives {to.shape[1]} inputs where {width} would fit")
        if self.is_whole or top in self.pieces:
            raise misfit(piece.name, "gives weights that another tensor has given")
        self.pieces[top] = piece
        self.rows_left -= len(to)
        if self.is_whole and isinstance(self.layer, LinearBase):
            self._check_nothing_trimmed()
        elif self.is_whole and not self.mark.rounding:
            self._check_all_or_none_quantized()

    def finish(self) -> None:
        if not self.is_whole:
            found = sorted({piece.name for piece in self.pieces.values()})
            beside = f" whole, having {len(found)} such as {found[0]}" if found else ""
            raise ValueError(
                f"It has no tensors for {self.prefix}.{self.name}{beside}. Download the "
                "checkpoint again, or correct its config."
            )
        if self.data is not None:
            setattr(self.layer, self.name, nn.Parameter(self.data, requires_grad=False))

    def _check_all_or_none_quantized(self) -> None:
        plain = [piece for piece in self.pieces.values() if not piece.source]
        if 0 < len(plain) < len(self.pieces):
            fix = "Choose a checkpoint that quantizes all of a layer's experts, or none"
            raise misfit(plain[0].name, "holds floats, though other experts are quantized", fix)

    def _check_nothing_trimmed(self) -> None:
        """vLLM takes what it needs from a matrix that is too large."""
        layer, sources = self.layer, [piece.source for piece in self.pieces.values()]
        if not all(sources):
            return
        shapes = {it.name: it.matrix[:2] for it in sources if it}
        outputs = layer.output_size
        if isinstance(layer, QKVParallelLinear):  # That size counts each copy of a KV head.
            outputs = layer.total_num_heads * layer.head_size
            outputs += layer.total_num_kv_heads * (layer.head_size + layer.v_head_size)
        heights, widths = zip(*shapes.values(), strict=True)
        if sum(heights) != outputs or set(widths) != {layer.input_size}:
            problem = f"is too large for a layer of {layer.input_size} inputs and {outputs} outputs"
            raise misfit(" or ".join(shapes), problem)

    def fill(self) -> list[str]:
        """Gives the layer its weights, and returns the format of each quantized piece."""
        pieces, self.pieces = sorted(self.pieces.items()), {}
        shape, like = self.parameter.shape, {"dtype": self.parameter.dtype}
        like["device"] = current_platform.device_type
        formats: list[str] = []
        if self.mark.rounding or any(piece.source for _, piece in pieces):
            self._make_products(pieces, formats.append)
            self.data = torch.empty(*shape[:-1], 0, **like)
        else:
            self.data = torch.empty(shape, **like)
            for top, piece in pieces:
                self.data.view(-1, shape[-1])[top : top + len(piece.values)] = piece.values
        return formats

    def _make_products(self, pieces: list[tuple[int, _Piece]], note: Callable[[str], None]) -> None:
        backend, dtype = importlib.import_module(current_platform.products), self.parameter.dtype

        def quantized(piece: _Piece) -> Quantized:
            if piece.source:
                matrix = piece.stored(current_platform.device_type)
            else:
                matrix = backend.quantize(piece.values, self.mark.rounding)
                if not matrix.scales.isfinite().all():
                    raise misfit(piece.name, "holds a NaN or an infinity")
            note(f"in {matrix.format.name}")
            return matrix

        def experts() -> Iterator[list[Quantized]]:
            """One at a time, since a code takes a byte until it is packed."""
            height = self.parameter.shape[-2]
            for _, own in itertools.groupby(pieces, lambda it: it[0] // height):
                yield joined(quantized(piece) for _, piece in own)

        if not isinstance(self.layer, LinearBase):
            self.layer.quant_method.stacks[self.name] = backend.stack(experts(), dtype)
            return
        products = []
        # A fused layer may have floats between quantized parts, such as a k_proj that was skipped.
        parts = (piece for _, piece in pieces)
        for is_quantized, run in itertools.groupby(
            parts, lambda it: bool(it.source or self.mark.rounding)
        ):
            if is_quantized:
                products += [backend.linear(it, dtype) for it in joined(map(quantized, run))]
            else:
                products += [backend.plain(piece.values.to(dtype)) for piece in run]
        self.layer.quant_method = QuantizedLinear(products)
