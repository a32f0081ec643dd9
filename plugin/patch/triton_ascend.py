"""Gives triton-ascend the names and syntax that vLLM takes from a newer Triton.

vLLM imports them before any general plugin loads, so the platform's entry point applies this, not
the ledger. Every release needs the first shim, and 3.2.x needs them all. Each tests for its own
gap, since on aarch64 a release is installed over a newer Triton, whose leftover files exist but do
not import.
"""

import ast
import functools
import importlib
import inspect
import sys
from importlib.util import find_spec
from types import ModuleType
from typing import Any


def apply() -> None:
    _use_ascends_libdevice()
    _add_aggregate()
    _add_gluon()
    _allow_chained_conditions()


def _use_ascends_libdevice() -> None:
    """The common `libdevice` has only empty functions, which this backend does not fill in."""
    from triton.language import extra

    package = f"{extra.__name__}.cann"
    if package in sys.modules or find_spec(package):
        libdevice = importlib.import_module(f"{package}.libdevice")
        sys.modules[f"{extra.__name__}.libdevice"] = extra.libdevice = libdevice


def _add_aggregate() -> None:
    """Only kernels for CUDA use it."""
    from triton.language import core

    if not hasattr(core, "_aggregate"):
        core._aggregate = lambda definition: definition


def _add_gluon() -> None:
    """Only kernels for CUDA use it."""
    parent = importlib.import_module("triton")
    for name in ("experimental", "gluon", "language"):
        path = f"{parent.__name__}.{name}"
        try:
            module = importlib.import_module(path)
        except Exception:  # Leftover files fail in any way.
            module = sys.modules[path] = ModuleType(path)
        setattr(parent, name, module)
        parent = module


def _allow_chained_conditions() -> None:
    """Reads `a and b and c` as `(a and b) and c`."""
    from triton.compiler.code_generator import CodeGenerator

    visit_pair = CodeGenerator.visit_BoolOp
    if "chained boolean operators" not in inspect.getsource(visit_pair):  # Its error message.
        return

    def visit(self: Any, node: ast.BoolOp) -> Any:
        def pair(left: ast.expr, right: ast.expr) -> ast.expr:
            return ast.copy_location(ast.BoolOp(node.op, [left, right]), node)

        return visit_pair(self, functools.reduce(pair, node.values))

    CodeGenerator.visit_BoolOp = visit
