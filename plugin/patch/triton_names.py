"""Gives triton-ascend 3.2 the newer names that vLLM imports from Triton.

vLLM imports them before any general plugin loads, so the platform's entry point applies this, not
the ledger. It can go when triton-ascend has Gluon, and a libdevice under the usual name.
"""

import sys
from importlib.util import find_spec
from types import ModuleType


def apply() -> None:
    import triton.language as tl

    if "triton.experimental" in sys.modules or find_spec("triton.experimental"):
        return
    from triton.language.extra.ascend import libdevice

    sys.modules["triton.language.extra.libdevice"] = tl.extra.libdevice = libdevice
    # Only kernels for CUDA use the rest.
    tl.core._aggregate = lambda definition: definition
    parent = "triton"
    for name in ("experimental", "gluon", "language"):
        module = sys.modules[f"{parent}.{name}"] = ModuleType(f"{parent}.{name}")
        setattr(sys.modules[parent], name, module)
        parent = module.__name__
