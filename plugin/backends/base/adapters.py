"""LoRA on `ops.add_low_rank`, and the check that an adapter fits its model."""

import dataclasses
import itertools
from collections.abc import Sequence
from typing import Any, NamedTuple

from torch import Tensor
from vllm.lora.layers import LogitsProcessorWithLoRA, VocabParallelEmbeddingWithLoRA
from vllm.lora.punica_wrapper.punica_cpu import PunicaWrapperCPU
from vllm.lora.request import LoRARequest
from vllm.model_executor.layers.linear import QKVParallelLinear

from ... import ops


def factors(stacked: Sequence[Tensor]) -> list[Tensor]:
    """From vLLM's [slots, 1, outputs, inputs] to views of [slots, inputs, outputs]."""
    return [it[:, 0].mT for it in stacked]


class Adapters(PunicaWrapperCPU):
    """vLLM's own version copies an adapter for each token, and reads lengths from the device."""

    def update_metadata(self, mapping: Any, *args: Any, **kwargs: Any) -> None:
        super().update_metadata(dataclasses.replace(mapping, is_prefill=False), *args, **kwargs)
        self.no_lora = not any(mapping.index_mapping)
        # The rows that pad a graph.
        self._token_lora_indices[len(mapping.index_mapping) :] = -1

    def slots(self, num_rows: int) -> Tensor | None:
        """Each token's adapter, or None if none has any."""
        return None if self.no_lora else self._token_lora_indices[:num_rows]

    def add_lora_linear(
        self,
        y: Tensor,
        x: Tensor,
        lora_a_stacked: Sequence[Tensor],
        lora_b_stacked: Sequence[Tensor],
        scale: float,
        output_slices: Sequence[int],
        **kwargs: Any,
    ) -> None:
        """vLLM has folded the scale into the factors."""
        if (slots := self.slots(len(x))) is not None:
            ops.add_low_rank(y, x, slots, factors(lora_a_stacked), factors(lora_b_stacked))

    def add_lora_embedding(
        self, y: Tensor, x: Tensor, lora_b_stacked: Tensor, add_inputs: bool = True, **kwargs: Any
    ) -> None:
        if (slots := self.slots(len(x))) is not None:
            ops.add_low_rank(y, x, slots, [], factors([lora_b_stacked]))

    def add_lora_logits(
        self,
        y: Tensor,
        x: Tensor,
        lora_a_stacked: Tensor,
        lora_b_stacked: Tensor,
        scale: float,
        **kwargs: Any,
    ) -> None:
        # A dummy run may have more rows than its mapping.
        if not self.no_lora and (count := min(len(x), len(self.sampler_indices))):
            down, up = factors([lora_a_stacked, lora_b_stacked])
            out = y[:count, : up.shape[2]]
            ops.add_low_rank(out, x[:count], self.sampler_indices[:count], [down], [up])


class Finding(NamedTuple):
    """What one worker makes of an adapter's files."""

    problem: str
    # How many of this worker's layers it changes.
    num_layers: int
    # Whether an adapter of that id is in memory, so that a request would not read the files.
    is_loaded: bool


def examine(manager: Any, request: LoRARequest) -> Finding:
    """vLLM reads an adapter within a step, where a fault ends the engine. It pads a short one."""
    is_loaded, layers = request.lora_int_id in manager.list_adapters(), manager._adapter_manager
    try:
        adapter, count = manager._load_adapter(request), 0
        for name, layer in layers.modules.items():
            parts = layers.packed_modules.get(name, [name])
            for index, part in enumerate(parts):
                if weights := layers._get_lora_layer_weights(adapter, part):
                    sizes = _sizes(layer, index, len(parts))
                    _check(part, weights, *sizes, manager.lora_config.max_lora_rank)
                    count += 1
    except Exception as error:  # Its readers raise many types.
        return Finding(str(error) or repr(error), 0, is_loaded)
    return Finding("", count, is_loaded)


def _sizes(layer: Any, index: int, num_parts: int) -> tuple[int, list[int]]:
    """Over all ranks: the inputs of one part of a layer, and the outputs that it may have."""
    base = layer.base_layer
    if isinstance(layer, LogitsProcessorWithLoRA):
        return layer.hidden_size, [base.vocab_size]
    if isinstance(layer, VocabParallelEmbeddingWithLoRA):
        return base.org_vocab_size, [base.embedding_dim]
    sizes = getattr(base, "output_sizes", None) or [base.output_size]
    if isinstance(base, QKVParallelLinear):  # Those count each copy of a KV head.
        heads = base.total_num_heads, base.total_num_kv_heads, base.total_num_kv_heads
        sizes = [count * base.head_size for count in heads]
    if num_parts == len(sizes):
        return base.input_size, [sizes[index]]
    # A part covers several, as Qwen3.5's does q, k and v.
    ends = itertools.accumulate(sizes, initial=0)
    return base.input_size, [end - start for start, end in itertools.combinations(ends, 2)]


def _check(name: str, weights: Any, inputs: int, outputs: list[int], most_rank: int) -> None:
    down, up = weights.lora_a, weights.lora_b
    if down is None or up is None:
        raise ValueError(f"It has only one of the two factors of {name}")
    rank, shapes = min(len(down), most_rank), [list(down.shape), list(up.shape)]
    if shapes not in ([[rank, inputs], [it, rank]] for it in outputs):
        raise ValueError(
            f"Its factors of {name} have the shapes {shapes}, where the layer has {inputs} inputs "
            f"and {outputs[0]} outputs, and --max-lora-rank is {most_rank}"
        )
    if not (down.isfinite().all() and up.isfinite().all()):
        raise ValueError(f"Its factors of {name} hold a NaN or an infinity")
