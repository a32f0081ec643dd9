"""Gives triton-ascend 3.2 the newer names and syntax that vLLM takes from Triton.

vLLM imports them before any general plugin loads, so the platform's entry point applies this, not
the ledger. It can go when triton-ascend follows a Triton that has Gluon.
"""

import ast
import functools
import sys
from importlib.util import find_spec
from types import ModuleType
from typing import Any


def apply() -> None:
    if "triton.experimental" not in sys.modules and not find_spec("triton.experimental"):
        _add_names()
        _allow_chained_conditions()


def _allow_chained_conditions() -> None:
    """Reads `a and b and c` as `(a and b) and c`."""
    from triton.compiler.code_generator import CodeGenerator

    visit_pair = CodeGenerator.visit_BoolOp

    def visit(self: Any, node: ast.BoolOp) -> Any:
        def pair(left: ast.expr, right: ast.expr) -> ast.expr:
            return ast.copy_location(ast.BoolOp(node.op, [left, right]), node)

        return visit_pair(self, functools.reduce(pair, node.values))

    CodeGenerator.visit_BoolOp = visit


def _add_names() -> None:
    import triton.language as tl
    from triton.language.extra.ascend import libdevice

    sys.modules["triton.language.extra.libdevice"] = tl.extra.libdevice = libdevice
    # Only kernels for CUDA use the rest.
    tl.core._aggregate = lambda definition: definition
    parent = "triton"
    for name in ("experimental", "gluon", "language"):
        module = sys.modules[f"{parent}.{name}"] = ModuleType(f"{parent}.{name}")
        setattr(sys.modules[parent], name, module)
        parent = module.__name__
