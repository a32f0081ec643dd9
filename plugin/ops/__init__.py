"""Volley's kernels. This package never imports vLLM.

Each op is defined by a plain torch reference, which runs on any device that has no faster
implementation. Ops write into tensors that the caller owns, and return nothing.
"""

from .adapters import add_low_rank
from .attention import paged_attention, write_kv
from .draft_layout import lay_out_draft
from .linear import grouped_linear, linear
from .memcpy import batch_memcpy
from .pointwise import rms_norm, rotary, silu_and_mul
from .recurrent import causal_conv, gated_delta_rule
from .verify import verify

__all__ = [
    "add_low_rank",
    "batch_memcpy",
    "causal_conv",
    "gated_delta_rule",
    "grouped_linear",
    "lay_out_draft",
    "linear",
    "paged_attention",
    "rms_norm",
    "rotary",
    "silu_and_mul",
    "verify",
    "write_kv",
]
