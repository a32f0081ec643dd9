"""Runs a model's short passes from recordings, one for each shape of pass, in place of Python."""

import copy
import dataclasses
import functools
import gc
from collections import Counter
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from vllm.distributed.kv_transfer import get_kv_transfer_group, has_kv_transfer_group
from vllm.forward_context import get_forward_context, override_forward_context
from vllm.model_executor.layers.attention import Attention, MLAAttention

from ...ops.cpu.pool import Pool
from ...ops.cpu.recording import Recording
from ...ops.recurrent import StateBatch
from ...runtime import logger
from ...spec_decode.worker.runner import ModelRunner
from .attention import PagedBatch

# Beyond so many tokens, Python is a small share of a pass.
MOST_TOKENS = 64
# A recording costs as much as about five replays save, and long passes seldom recur. So a shape
# first runs in Python once for each so many of its tokens.
TOKENS_A_WAIT = 8
# The calls in all of a model's recordings. Each holds about a kilobyte.
MOST_CALLS = 100_000
# What layers read from vLLM's context of a pass.
CONTEXT = "attn_metadata", "slot_mapping", "is_padding"


class _Recorded(NamedTuple):
    inputs: list[Tensor]
    recording: Recording
    result: Any


class Replaying:
    """Takes the place of `forward` in the runner's model, or in its drafter."""

    def __init__(self, model: nn.Module, runner: ModelRunner) -> None:
        self.model, self.forward, self.runner = model, model.forward, runner
        self.is_target = model is runner.get_model()
        # A `base.adapters.Adapters`, or None without LoRA.
        wrappers = (vars(it).get("punica_wrapper") for it in model.modules())
        self.adapters = next(filter(None, wrappers), None)
        self.forget()
        model.forward = functools.update_wrapper(self, self.forward, updated=())

    def forget(self, obstacle: str = "") -> None:
        """Recordings hold the addresses of parameters, so they must go when those may move."""
        self.recorded: dict[tuple[Any, ...], _Recorded] = {}
        self.num_seen = Counter[int]()  # By the hash of a key.
        self.pool, self.obstacle = Pool(), obstacle
        self.has_run = False

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        positions = kwargs.get("positions")
        if positions is None or not (context := get_forward_context()).attn_metadata:
            return self.forward(*args, **kwargs)
        # In their first pass, layers make what they keep.
        has_run, self.has_run = self.has_run, True
        is_short = positions.shape[-1] <= MOST_TOKENS
        # For a prompt, a target may keep state in Python, such as a picture's features.
        has_prompt = self.is_target and self.runner.has_prefill
        if self.obstacle or has_prompt or not (has_run and is_short):
            return self.forward(*args, **kwargs)

        given = args, kwargs, [getattr(context, name) for name in CONTEXT]
        inputs = _Walk(lambda it: it)
        inputs(given)
        key = self.adapters and self.adapters.no_lora, *inputs.outline
        if recorded := self.recorded.get(key):
            return self._replay(recorded, inputs.tensors, context.attn_metadata)
        num_calls = sum(it.recording.size for it in self.recorded.values())
        self.num_seen[hash(key)] += 1
        is_rare = self.num_seen[hash(key)] * TOKENS_A_WAIT < positions.shape[-1]
        if is_rare or num_calls > MOST_CALLS or inputs.has_unknown:
            return self.forward(*args, **kwargs)
        return self._record(key, given)

    def _replay(self, recorded: _Recorded, inputs: list[Tensor], batches: dict[str, Any]) -> Any:
        torch._foreach_copy_(recorded.inputs, inputs)
        # A KV connector may move a layer at a time.
        connector: Any = has_kv_transfer_group() and get_kv_transfer_group()
        moved = self.attention_layers if connector and connector.has_connector_metadata() else ()
        for layer in moved:
            connector.wait_for_layer_load(layer.layer_name)
        recorded.recording.replay()
        for layer in moved:
            connector.save_kv_layer(layer.layer_name, layer.kv_cache, batches[layer.layer_name])
        return _Walk(torch.clone)(recorded.result)

    @functools.cached_property
    def attention_layers(self) -> list[Any]:
        return [it for it in self.model.modules() if isinstance(it, (Attention, MLAAttention))]

    def _record(self, key: tuple[Any, ...], given: Any) -> Any:
        self.runner.warms_up = True
        recorded = self._run_in_pool(given)
        result, obstacle = _Walk(torch.clone)(recorded.result), recorded.recording.obstacle
        if not obstacle and self.pool.is_in_use:
            gc.collect()
            obstacle = "it keeps a tensor from one pass to the next" * self.pool.is_in_use
        if obstacle:
            name = "target" if self.is_target else "drafter"
            logger.info("The %s's layers run one by one, since %s.", name, obstacle)
            self.forget(obstacle)
        else:
            self.recorded[key] = recorded
        return result

    def _run_in_pool(self, given: Any) -> _Recorded:
        pool, context = self.pool, copy.copy(get_forward_context())
        inputs = _Walk(lambda it: pool.empty_like(it.contiguous()).copy_(it))
        args, kwargs, parts = inputs(given)
        vars(context).update(zip(CONTEXT, parts, strict=True))
        recording = Recording(pool)
        with override_forward_context(context), recording.running():
            result = self.forward(*args, **kwargs)
        aliases = [pool.alias(it) for it in inputs.tensors]
        return _Recorded(aliases, recording, _Walk(pool.alias)(result))


class _Walk:
    """Copies nested values with each tensor changed, and outlines all but the tensors' contents.

    What is shared stays shared, as a batch is by many layers.
    """

    def __init__(self, change: Callable[[Tensor], Tensor]) -> None:
        self.change, self.has_unknown = change, False
        self.tensors: list[Tensor] = []
        self.outline: list[Any] = []
        # By id: its place in the outline, its copy, and itself, so that no other takes the id.
        self.seen: dict[int, tuple[int, Any, Any]] = {}

    def __call__(self, value: Any) -> Any:
        if value is None or isinstance(value, (int, float, str)):
            self.outline.append(value)
            return value
        if id(value) not in self.seen:
            self.seen[id(value)] = len(self.outline), self._copy(value), value
        place, copied, _ = self.seen[id(value)]
        self.outline.append(place)
        return copied

    def _copy(self, value: Any) -> Any:
        self.outline.append(type(value))
        if isinstance(value, Tensor):
            self.outline += value.shape, value.dtype
            self.tensors.append(self.change(value))
            return self.tensors[-1]
        if isinstance(value, (PagedBatch, StateBatch)):
            value = _padded(value)
        if isinstance(value, dict):
            self.outline += value
            return {name: self(it) for name, it in value.items()}
        if isinstance(value, (list, tuple)):
            return getattr(value, "_make", type(value))([self(it) for it in value])
        if dataclasses.is_dataclass(value) and not isinstance(value, type):
            return type(value)(**{name: self(it) for name, it in vars(value).items()})
        self.has_unknown = True
        return value


def _padded(batch: Any) -> Any:
    """With requests of no tokens up to a power of four, so that few shapes need recording."""
    starts = batch.query_start_loc
    count = len(starts) - 1
    if not (spare := 4 ** -(-(count - 1).bit_length() // 2) - count):
        return batch
    is_paged = isinstance(batch, PagedBatch)
    fields = {"query_start_loc": torch.cat([starts, starts[-1:].expand(spare)])}
    for name in ("seq_lens", "block_table") if is_paged else StateBatch._fields[1:]:
        tensor = getattr(batch, name)
        fields[name] = F.pad(tensor, (0, 0) * (tensor.ndim - 1) + (0, spare))
    return dataclasses.replace(batch, **fields) if is_paged else StateBatch(**fields)
