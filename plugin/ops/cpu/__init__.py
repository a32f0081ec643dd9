"""The C++ implementations of the ops, from `csrc/cpu/`."""

import functools

from ... import ops
from . import kernels, library


@functools.cache
def install() -> None:
    """Makes the ops run natively on CPU tensors."""
    library.active()
    ops.linear.add_implementation("CPU", kernels.linear)
    ops.grouped_linear.add_implementation("CPU", kernels.grouped_linear)
    ops.add_low_rank.add_implementation("CPU", kernels.add_low_rank)
    ops.rms_norm.add_implementation("CPU", kernels.rms_norm)
    ops.silu_and_mul.add_implementation("CPU", kernels.silu_and_mul)
    ops.rotary.add_implementation("CPU", kernels.rotary)
    ops.write_kv.add_implementation("CPU", kernels.write_kv)
    ops.paged_attention.add_implementation("CPU", kernels.paged_attention)
    ops.causal_conv.add_implementation("CPU", kernels.causal_conv)
    ops.gated_delta_rule.add_implementation("CPU", kernels.gated_delta_rule)
    ops.verify.add_implementation("CPU", kernels.verify)
    ops.batch_memcpy.add_implementation("CPU", kernels.batch_memcpy)
