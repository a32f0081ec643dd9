"""Loads the build of the C++ kernels that suits this CPU, and mirrors `csrc/cpu/api.h`."""

import contextlib
import ctypes
import functools
from collections.abc import Callable, Iterator, Sequence
from contextvars import ContextVar
from ctypes import POINTER, Array, Structure, c_char_p, c_double, c_int64, c_void_p
from importlib.util import find_spec
from typing import Any

import torch

from ... import envs

# In the order of `volley_instruction_level`.
INSTRUCTION_SETS = ("portable", "avx2", "avx512", "avx512_vnni", "avx512_amd", "amx")
DTYPES = {torch.float32: 0, torch.bfloat16: 1, torch.float16: 2}


def _fields(kind: type, names: str) -> list[tuple[str, type]]:
    return [(name, kind) for name in names.split()]


class Rows(Structure):
    _fields_ = _fields(c_void_p, "data") + _fields(c_int64, "dtype count width stride")


class Linear(Structure):
    _fields_ = (
        *_fields(c_void_p, "weights bias"),
        *_fields(c_int64, "format outputs streams"),
        *_fields(c_void_p, "scales order"),
        *_fields(c_int64, "blocks group_blocks has_zeros"),
    )


class LowRank(Structure):
    _fields_ = _fields(c_void_p, "down up") + _fields(
        c_int64, "num_slots rank first_output outputs"
    )


class Cache(Structure):
    _fields_ = _fields(c_void_p, "data") + _fields(
        c_int64, "num_blocks num_heads block_size head_size block_stride"
    )


class Batch(Structure):
    _fields_ = _fields(c_void_p, "query_start_loc seq_lens block_table") + _fields(
        c_int64, "num_reqs table_width table_stride"
    )


class Scoring(Structure):
    _fields_ = (
        *_fields(c_double, "scale soft_cap"),
        *_fields(c_int64, "window causal"),
        ("sinks", c_void_p),
    )


class StateBatch(Structure):
    _fields_ = _fields(c_void_p, "query_start_loc blocks resumes num_saved") + _fields(
        c_int64, "num_reqs width"
    )


class DeltaLayer(Structure):
    _fields_ = (
        *_fields(c_void_p, "log_rate step_bias norm_weight"),
        *_fields(c_int64, "key_size value_size"),
        ("epsilon", c_double),
    )


class Operand(Structure):
    _fields_ = ("data", c_void_p), ("dtype", c_int64), ("strides", c_int64 * 3)


class Elementwise(Structure):
    _fields_ = ("operation", c_int64), ("shape", c_int64 * 4), *_fields(Operand, "out a b")


class Call(Structure):
    _fields_ = ("kernel", c_int64), ("arguments", c_int64 * 8)


_ROWS, _CACHE, _STATES = POINTER(Rows), POINTER(Cache), POINTER(StateBatch)
_SIGNATURES: dict[str, tuple[type | None, list[type]]] = {
    "instruction_level": (c_int64, []),
    "best_streams": (c_int64, []),
    "panel_width": (c_int64, []),
    "inputs_together": (c_int64, [c_int64]),
    "set_threads": (None, [c_int64]),
    "hold_idle_threads": (None, [c_int64]),
    "pack": (None, [c_void_p, _ROWS, c_int64]),
    "quantize": (None, [c_void_p, c_void_p, c_void_p, _ROWS, c_int64, c_int64]),
    "linear": (None, [_ROWS, _ROWS, POINTER(Linear)]),
    "refine": (None, [_ROWS, _ROWS, POINTER(Linear), c_int64]),
    "grouped_linear": (c_char_p, [_ROWS, _ROWS, POINTER(Linear), c_void_p, c_int64]),
    "add_low_rank": (c_char_p, [_ROWS, _ROWS, POINTER(LowRank), c_int64, c_void_p]),
    "rms_norm": (None, [_ROWS, _ROWS, _ROWS, c_void_p, c_double, c_int64]),
    "silu_and_mul": (None, [_ROWS, _ROWS]),
    "rotary": (c_char_p, [_ROWS, c_void_p, _ROWS, c_int64]),
    "write_kv": (c_char_p, [_CACHE, _ROWS, _ROWS, c_void_p]),
    "paged_attention": (c_char_p, [_ROWS, _ROWS, _CACHE, POINTER(Batch), POINTER(Scoring)]),
    "causal_conv": (c_char_p, [_ROWS, _ROWS, _ROWS, c_void_p, c_int64, _ROWS, _STATES]),
    "gated_delta_rule": (c_char_p, [*[_ROWS] * 5, POINTER(DeltaLayer), _ROWS, _STATES]),
    "batch_memcpy": (c_char_p, [c_void_p, c_void_p, c_void_p, c_int64]),
    "elementwise": (None, [POINTER(Elementwise)]),
    "replay": (c_char_p, [POINTER(Call), c_int64]),
}
# In the order of `kKernels` in csrc/cpu/replay.cpp.
REPLAYED = (
    *("linear", "grouped_linear", "add_low_rank", "rms_norm", "silu_and_mul", "rotary", "write_kv"),
    *("paged_attention", "causal_conv", "gated_delta_rule", "elementwise", "refine"),
)

Listener = Callable[[str, Sequence[Any]], None]
_listener: ContextVar[Listener | None] = ContextVar("listener", default=None)


@functools.cache
def _load(instruction_set: str) -> ctypes.CDLL:
    spec = find_spec(f"{__package__}._{instruction_set}")
    try:
        if spec is None:
            raise OSError("they were not built")
        library = ctypes.CDLL(spec.origin)
    except OSError as error:
        raise RuntimeError(
            f"Volley's {instruction_set} CPU kernels cannot be loaded: {error}. Reinstall "
            "vllm-volley from source on this machine, with a C++ compiler present."
        ) from None
    for name, (returns, takes) in _SIGNATURES.items():
        function = getattr(library, f"volley_{name}")
        function.restype, function.argtypes = returns, takes
    return library


def supported() -> tuple[str, ...]:
    """The instruction sets that this CPU runs, best last."""
    return INSTRUCTION_SETS[: _load("portable").volley_instruction_level() + 1]


def chosen() -> str:
    wanted, choices = envs.VOLLEY_CPU_ISA.read(), supported()
    if wanted != "auto" and wanted not in choices:
        raise ValueError(
            f"VOLLEY_CPU_ISA is {wanted}, which this CPU cannot run. "
            f"Set it to one of: auto, {', '.join(choices)}."
        )
    return choices[-1] if wanted == "auto" else wanted


@functools.cache
def active() -> ctypes.CDLL:
    return _load(chosen())


@functools.cache
def num_streams() -> int:
    """How many runs of memory a product of unquantized weights reads at once: 1 or 4."""
    return _load("portable").volley_best_streams()


def call(name: str, *args: object) -> None:
    """Runs a kernel on as many threads as torch uses."""
    library = active()
    library.volley_set_threads(torch.get_num_threads())
    if error := getattr(library, f"volley_{name}")(*args):
        raise IndexError(f"{name}: {error.decode()}.")
    if listener := _listener.get():
        listener(name, args)


@contextlib.contextmanager
def listening(listener: Listener) -> Iterator[None]:
    """Within it, `listener` is told of each call."""
    token = _listener.set(listener)
    try:
        yield
    finally:
        _listener.reset(token)


def encode(name: str, args: Sequence[Any]) -> Call:
    """For "replay". The caller keeps the structures in `args` alive."""

    def word(kind: type, value: Any) -> int:
        if isinstance(value, (Structure, Array)):
            return ctypes.addressof(value)
        return c_int64.from_buffer(c_double(value)).value if kind is c_double else value or 0

    return Call(REPLAYED.index(name), tuple(map(word, _SIGNATURES[name][1], args)))
