"""The C++ twins of the ops, from `csrc/cpu/`."""

import functools

from ... import ops
from . import library, twins


@functools.cache
def install() -> None:
    """Makes the ops run natively on CPU tensors."""
    library.active()
    ops.linear.add_twin("CPU", twins.linear)
    ops.grouped_linear.add_twin("CPU", twins.grouped_linear)
    ops.rms_norm.add_twin("CPU", twins.rms_norm)
    ops.silu_and_mul.add_twin("CPU", twins.silu_and_mul)
    ops.rotary.add_twin("CPU", twins.rotary)
    ops.write_kv.add_twin("CPU", twins.write_kv)
    ops.paged_attention.add_twin("CPU", twins.paged_attention)
    ops.causal_conv.add_twin("CPU", twins.causal_conv)
    ops.gated_delta_rule.add_twin("CPU", twins.gated_delta_rule)
    ops.verify.add_twin("CPU", twins.verify)
    ops.batch_memcpy.add_twin("CPU", twins.batch_memcpy)
