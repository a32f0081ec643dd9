"""Follows names through Python source, without importing it.

Importing would need every device's libraries at once. Types come from annotations and plain
assignments, and a class stands for its instances too.
"""

from __future__ import annotations

import ast
import functools
import importlib.util
import re
from collections.abc import Iterator
from pathlib import Path

FUNCTIONS = ast.FunctionDef, ast.AsyncFunctionDef
SCOPES = *FUNCTIONS, ast.ClassDef
# As in `ClassVar[X]`: the value is an X.
WRAPPERS = {"ClassVar", "Final", "Optional", "SkipValidation", "type"}
# Other packages' types that one of vLLM's objects may go under.
VAGUE = {"Any", "Module"}


class Import(ast.AST):
    """What an import statement binds a name to."""

    def __init__(self, path: str) -> None:
        self.path = path


class Sources:
    """Some packages, given by name and folder."""

    def __init__(self, **folders: Path) -> None:
        self.folders = folders
        self.module = functools.cache(self._parse)

    def _parse(self, name: str) -> Definition | None:
        package, *parts = name.split(".")
        path = self.folders[package].joinpath(*parts)
        for file in (path / "__init__.py", path.with_suffix(".py")):
            if file.is_file():
                return Definition(self, name, ast.parse(file.read_bytes()), None, file)
        return None

    def modules(self, package: str) -> Iterator[Definition]:
        for file in sorted(self.folders[package].rglob("*.py")):
            parts = file.relative_to(self.folders[package]).with_suffix("").parts
            if module := self.module(".".join((package, *parts)).removesuffix(".__init__")):
                yield module

    def find(self, path: str) -> Definition | None:
        """By a dotted path, which may have a colon after the module."""
        package, *names = re.split("[.:]", path)
        if package not in self.folders:
            return None if path.rpartition(".")[2] in VAGUE else FOREIGN
        found = self.module(package)
        # The longest prefix that is a module, since a package may rebind a submodule's name.
        while found and names and (inner := self.module(f"{found.name}.{names[0]}")):
            found, names = inner, names[1:]
        for name in names:
            found = found and found.member(name)
        return found


class Definition:
    """A module, class, function or variable. A variable's node is its annotation or its value."""

    def __init__(
        self, sources: Sources, name: str, node: ast.AST, parent: Definition | None, file: Path
    ) -> None:
        self.sources, self.name, self.node, self.file = sources, name, node, file
        self.parent = parent
        self.module: Definition = parent.module if parent else self
        self.line: int = getattr(node, "lineno", 0)
        self.is_class = isinstance(node, ast.ClassDef)
        self.is_function = isinstance(node, FUNCTIONS)
        self.decorators = {_last_name(it) for it in getattr(node, "decorator_list", ())}
        self._evaluating = False

    def path(self, name: str) -> str:
        return f"{self.name}{'.' if self.parent else ':'}{name}"

    def child(self, name: str, node: ast.AST) -> Definition:
        return Definition(self.sources, self.path(name), node, self, self.file)

    def imported(self, node: ast.ImportFrom) -> str:
        """The full name of the module that `node` imports from."""
        name = self.module.name
        package = name if self.file.stem == "__init__" else name.rpartition(".")[0]
        return importlib.util.resolve_name("." * node.level + (node.module or ""), package)

    @functools.cached_property
    def names(self) -> dict[str, Definition]:
        """What this scope binds. For a class, that includes what its methods assign to `self`."""
        found: dict[str, Definition] = {}
        bindings = [(self, *pair) for pair in self._bindings()]
        if self.is_class:
            methods = [self.child(it.name, it) for *_, it in bindings if isinstance(it, FUNCTIONS)]
            bindings += [(it, *pair) for it in methods for pair in it._assigned_to_self()]
        # The first binding gives the type, unless it is only a placeholder such as None.
        for scope, name, node in sorted(bindings, key=lambda it: isinstance(it[2], ast.Constant)):
            if name not in found:
                found[name] = Definition(self.sources, self.path(name), node, scope, self.file)
        return found

    def _bindings(self) -> Iterator[tuple[str, ast.AST]]:
        for node in within(self.node):
            yield from self._declared(node)
            yield from ((it.id, value) for it, value in _assigned(node) if isinstance(it, ast.Name))

    def _assigned_to_self(self) -> Iterator[tuple[str, ast.AST]]:
        for node in within(self.node):
            for target, value in _assigned(node):
                if isinstance(target, ast.Attribute) and _last_name(target.value) == "self":
                    yield target.attr, value

    def _declared(self, node: ast.AST) -> Iterator[tuple[str, ast.AST]]:
        match node:
            case ast.FunctionDef() | ast.AsyncFunctionDef() | ast.ClassDef():
                if "overload" not in map(_last_name, node.decorator_list):
                    yield node.name, node
            case ast.arg():
                yield node.arg, _annotation(node.annotation)
            case ast.Import():
                for alias in node.names:
                    path = alias.name if alias.asname else alias.name.partition(".")[0]
                    yield alias.asname or path, Import(path)
            case ast.ImportFrom():
                for alias in node.names:
                    path = f"{self.imported(node)}.{alias.name}"
                    yield alias.asname or alias.name.replace("*", path), Import(path)

    @functools.cached_property
    def bases(self) -> list[Definition]:
        written = getattr(self.node, "bases", ())
        plain = (it.value if isinstance(it, ast.Subscript) else it for it in written)
        found = (self.parent and self.parent.evaluate(it) for it in plain)
        return [base for base in found if base and base.is_class and base is not self]

    @functools.cached_property
    def lineage(self) -> list[Definition]:
        """A class and its ancestors, each before its own bases."""
        chain = [self, *(it for base in self.bases for it in base.lineage)]
        return list(dict.fromkeys(reversed(chain)))[::-1]

    def member(self, name: str) -> Definition | None:
        """An attribute of a class or a module. Imports are followed to their source."""
        if self.is_class:
            return next((it.names[name] for it in self.lineage if name in it.names), None)
        if self.parent:
            return None
        if found := self.names.get(name):
            return found.type() if isinstance(found.node, Import) else found
        stars = (self.sources.find(it[:-2]) for it in self.names if it.endswith(".*"))
        starred = (module.member(name) for module in stars if module and module is not FOREIGN)
        return self.sources.module(f"{self.name}.{name}") or next(filter(None, starred), None)

    def type(self) -> Definition | None:
        """The module, class or function that reading this gives, FOREIGN, or None if unknown."""
        if self._evaluating:  # It is defined in terms of itself, as in `x = x.y`.
            return None
        if self.decorators & {"property", "cached_property"}:
            return self._result()
        if not self.parent or self.is_class or self.is_function:
            return self
        self._evaluating = True
        try:
            if isinstance(self.node, Import):
                return self.sources.find(self.node.path)
            return self.parent.evaluate(self.node)
        finally:
            self._evaluating = False

    def _result(self) -> Definition | None:
        returns = getattr(self.node, "returns", None)
        return self.parent and self.parent.evaluate(_annotation(returns))

    def enclosing_class(self) -> Definition | None:
        return self if self.is_class else self.parent and self.parent.enclosing_class()

    def look_up(self, name: str) -> Definition | None:
        if name in ("self", "cls") and (owner := self.enclosing_class()):
            return owner
        if not self.is_class and name in self.names:
            found = self.names[name]
            return found.type() if isinstance(found.node, Import) else found
        return self.parent and self.parent.look_up(name)

    def evaluate(self, node: ast.AST) -> Definition | None:
        """The type of an expression or an annotation that is written in this scope."""
        found = None
        match node:
            case ast.Name():
                found = self.look_up(node.id)
            case ast.Attribute():
                owner = self.evaluate(node.value)
                if owner is FOREIGN:
                    return None if node.attr in VAGUE else FOREIGN
                found = owner and owner.member(node.attr)
            case ast.Call(func=ast.Name(id="super")):
                return self.enclosing_class()
            case ast.Call():
                callee = self.evaluate(node.func)
                return callee and (callee if callee.is_class else callee._result())
            case ast.BinOp(op=ast.BitOr(), left=first) | ast.IfExp(body=first):
                return self.evaluate(first)
            case ast.NamedExpr():
                return self.evaluate(node.value)
            case ast.Subscript() if _last_name(node.value) in WRAPPERS:
                return self.evaluate(_annotation(node.slice))
        return found and found.type()


# Anything from a package that is not among the sources, such as a tensor.
FOREIGN = Definition(Sources(), "", ast.Module([], []), None, Path())
UNKNOWN = ast.Constant(None)


def within(scope: ast.AST) -> Iterator[ast.AST]:
    """A scope's nodes in order. Nested functions and classes are listed, but not entered."""
    for node in ast.iter_child_nodes(scope):
        yield node
        if not isinstance(node, SCOPES):
            yield from within(node)


def _assigned(node: ast.AST) -> Iterator[tuple[ast.AST, ast.AST]]:
    """Each target that a node assigns to, with its annotation or value."""
    match node:
        case ast.AnnAssign():
            yield node.target, _annotation(node.annotation)
        case ast.NamedExpr():
            yield node.target, node.value
        case ast.Assign(targets=[ast.Tuple() as targets], value=ast.Tuple() as values):
            yield from zip(targets.elts, values.elts, strict=False)
        case ast.Assign():
            yield from ((target, node.value) for target in node.targets)
        case ast.Name(ctx=ast.Store()) | ast.Attribute(ctx=ast.Store()):
            yield node, UNKNOWN


def _annotation(node: ast.AST | None) -> ast.AST:
    if isinstance(node, ast.Constant) and isinstance(node.value, str):
        return ast.parse(node.value, mode="eval").body
    return node or UNKNOWN


def _last_name(node: ast.AST) -> str:
    """`b` for `b`, `a.b` and `a.b(c)`."""
    node = getattr(node, "func", node)
    return getattr(node, "attr", getattr(node, "id", ""))
