"""Finds each name in vLLM that Volley's source relies on, and how."""

import ast
import builtins
import functools
import re
from collections import defaultdict
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from pathlib import Path

from vllm_volley.patch.base import Patch

from . import signatures
from .sources import FOREIGN, SCOPES, Definition, Sources, within

# A name that is used in several ways is declared under the first.
ROLES = "patches", "replaces", "overrides", "subclasses", "sets", "calls", "reads", "fields"
# Stands for the owner of an attribute where the source does not say which class that is.
UNTYPED = "*"
# The ways in which a class's text shows an attribute.
ATTRIBUTES = r"self\.(\w+)", r"\n    (?:def |async def )?(\w+)(?:\(|:| =)"

# One of ROLES, or the call itself.
Role = str | ast.Call


@dataclass
class Use:
    found: Definition | None = None  # None if vLLM lacks it.
    places: dict[str, str] = field(default_factory=dict)  # For each role, the first "file:line".
    calls: list[ast.Call] = field(default_factory=list)

    @property
    def role(self) -> str:
        return min(self.places, key=ROLES.index)

    @property
    def place(self) -> str:
        return self.places[self.role]

    def describe(self) -> str:
        assert self.found
        detail = ""
        if self.role in ("replaces", "patches", "overrides"):
            detail = signatures.with_body(self.found, with_helpers=self.role == "replaces")
        elif self.role == "fields":
            detail = signatures.fields(self.found)
        elif self.role == "subclasses":
            detail = signatures.abstract_methods(self.found)
        elif self.calls:
            detail = signatures.as_called(self.found, self.calls)
        return f"{self.role} {detail}".strip()


class Scan:
    """Reads the packages in the given folders. The host is vllm-ascend if given, and else vLLM.

    uses: by "module:name". It includes names that vLLM lacks, such as those of our own methods,
        so that a declared name that has gone can be traced to its place.
    misfits: imports and patches that cannot work, and overrides that vLLM cannot call.
    """

    def __init__(
        self, volley: Path, vllm: Path, patches: Iterable[Patch], vllm_ascend: Path | None = None
    ) -> None:
        self.host = "vllm_ascend" if vllm_ascend else "vllm"
        hosts = {"vllm": vllm, self.host: vllm_ascend or vllm}
        self.sources = Sources(vllm_volley=volley, **hosts)
        self.uses: dict[str, Use] = defaultdict(Use)
        self.misfits: list[str] = []
        self._patched: dict[Path, list[Definition]] = defaultdict(list)
        for patch in patches:
            self._patch(patch, volley / "patch" / f"{patch.name.partition('.')[0]}.py")
        for module in self.sources.modules("vllm_volley"):
            if not vllm_ascend or "vllm_ascend" in module.name:
                self._scope(module)

    def _in_host(self, name: str) -> bool:
        return re.match(rf"{self.host}\b", name) is not None

    def _host_bases(self, owner: Definition) -> list[Definition]:
        """The host's classes that one of ours is built on. For anything of the host's, itself."""
        if self._in_host(owner.name):
            return [] if owner.is_function else [owner]
        return list(dict.fromkeys(it for base in owner.bases for it in self._host_bases(base)))

    def _imported_as(self, scope: Definition | None, name: str) -> str | None:
        """The "module:name" in the host that a name was imported from."""
        while scope and name not in scope.names:
            scope = scope.parent
        path = getattr(scope and scope.names[name].node, "path", "")
        return ":".join(path.rsplit(".", 1)) if self._in_host(path) else None

    def _add(self, name: str, found: Definition | None, role: Role, place: str) -> None:
        use = self.uses[name]
        use.found = found
        if isinstance(role, ast.Call):
            use.calls.append(role)
        use.places.setdefault(role if isinstance(role, str) else "calls", place)

    def _require(self, name: str, role: str, place: str) -> None:
        self._add(name, found := self.sources.find(name), role, place)
        if not found and not self._is_compiled(name):
            self.misfits.append(f"{name} does not exist ({place})")

    def _is_compiled(self, name: str) -> bool:
        *folders, stem = re.split("[.:]", name)[1:] or [""]
        return any(self.sources.folders[self.host].joinpath(*folders).glob(f"{stem}.*so"))

    def _patch(self, patch: Patch, file: Path) -> None:
        if self._in_host(patch.target):
            self._require(patch.target, "patches", f"patch/{file.name}")
            owner = self.sources.find(patch.target.rpartition(".")[0])
            if owner and owner.is_class:
                self._patched[file].append(owner)

    def _scope(self, scope: Definition) -> None:
        nodes = list(within(scope.node))
        calls: dict[ast.AST, Role] = {it.func: it for it in nodes if isinstance(it, ast.Call)}
        pieces = {it for node in nodes if isinstance(node, ast.JoinedStr) for it in node.values}
        file = scope.file.relative_to(self.sources.folders["vllm_volley"])
        for node in nodes:
            place = f"{file}:{getattr(node, 'lineno', 0)}"
            role = calls.get(node) or ("sets" if _is_written(node) else "reads")
            match node:
                case ast.Import():
                    for alias in filter(lambda it: self._in_host(it.name), node.names):
                        self._require(alias.name, "reads", place)
                case ast.ImportFrom() if self._in_host(module := scope.imported(node)):
                    for alias in node.names:
                        self._require(f"{module}:{alias.name}", "reads", place)
                case ast.Name() if node in calls and (name := self._imported_as(scope, node.id)):
                    self._add(name, self.sources.find(name), role, place)
                case ast.Attribute():
                    self._attribute(scope, node.value, node.attr, role, place)
                case ast.Call(
                    func=ast.Name(id="getattr" | "hasattr" | "setattr" as function),
                    args=[first, ast.Constant(value=str(attribute)), *_],
                ):
                    role = "sets" if function == "setattr" else "reads"
                    self._attribute(scope, first, attribute, role, place)
                case ast.Call(func=ast.Name(id="replaces"), args=[kernel]):
                    # `host_kernels.implementation.replaces` names most kernels from this package.
                    self._named(f"vllm.v1.worker.{_text(scope, kernel)}", place)
                case ast.Call(args=[first, *others]) if owner := scope.evaluate(first):
                    # As in `flags(config, "enable_dbo")`, which reads that attribute.
                    for word in filter(str.isidentifier, (_text(scope, it) for it in others)):
                        self._member(self._host_bases(owner), word, "reads", place)
                case ast.Constant() | ast.JoinedStr() if node not in pieces:
                    self._named(_text(scope, node), place)
            if isinstance(node, SCOPES):
                inner = scope.child(node.name, node)
                if inner.is_class:
                    self._class(inner, str(file))
                self._scope(inner)

    def _named(self, path: str, place: str) -> None:
        """A dotted path in a string. vLLM's hook for replacing a kernel takes one."""
        if re.fullmatch(rf"{self.host}(\.\w+)+", path):
            found, name = self.sources.find(path), ":".join(path.rsplit(".", 1))
            is_kernel = not found or found.is_function
            self._add(name, found, "replaces" if is_kernel else "reads", place)

    def _class(self, ours: Definition, file: str) -> None:
        for base in self._host_bases(ours):
            self._add(base.name, base, "subclasses", f"{file}:{ours.line}")
            for name, mine in ours.names.items():
                if mine.parent is not ours:  # A method assigns it to `self`.
                    continue
                theirs, place = base.member(name), f"{file}:{mine.line}"
                self._add(base.path(name), theirs, "overrides", place)
                if not (theirs and theirs.is_function and mine.is_function) or name == "__init__":
                    continue
                if not signatures.accepts(mine, theirs, functools.partial(self._is_keyword, name)):
                    self.misfits.append(
                        f"{base.path(name)} takes {signatures.whole(theirs)}, but its override "
                        f"takes {signatures.whole(mine)} ({place})"
                    )

    def _attribute(
        self, scope: Definition, value: ast.AST, name: str, role: Role, place: str
    ) -> None:
        owner = scope.evaluate(value)
        is_builtin = not owner and isinstance(value, ast.Name) and hasattr(builtins, value.id)
        if owner is FOREIGN or is_builtin or (name.startswith("__") and name != "__init__"):
            return
        # An object of unknown type in a patch's file is likely to be of the class that it patches.
        owners = self._host_bases(owner) if owner else self._patched[scope.file]
        if self._member(owners, name, role, place) or (owner and not self._in_host(owner.name)):
            return
        # A name of one word, such as `shape`, is too common to be taken for vLLM's.
        if "_" in name and (name.startswith("_") or name not in self._our_attributes):
            found = FOREIGN if name in self._vllm_attributes else None
            self._add(f"{UNTYPED}.{name}", found, "sets" if role == "sets" else "reads", place)

    def _member(self, owners: list[Definition], name: str, role: Role, place: str) -> bool:
        for owner in owners:
            self._add(owner.path(name), owner.member(name), role, place)
            # A new setting may need following or refusing, though nothing of ours names it yet.
            if owner.is_class and owner.name.startswith("vllm.config"):
                self._add(owner.path("*"), owner, "fields", place)
        return any(owner.member(name) for owner in owners)

    @functools.cached_property
    def _vllm_texts(self) -> dict[Path, str]:
        """For searches, since parsing all of vLLM would take most of a minute."""
        folder = self.sources.folders[self.host]
        return {file.relative_to(folder): file.read_text() for file in folder.rglob("*.py")}

    @functools.cached_property
    def _vllm_attributes(self) -> set[str]:
        text = "".join(self._vllm_texts.values())
        return {name for pattern in ATTRIBUTES for name in re.findall(pattern, text)}

    def _is_keyword(self, method: str, parameter: str) -> bool:
        """Whether vLLM, its single models aside, ever passes a method this parameter by name."""
        return any(
            getattr(node.func, "attr", None) == method and keyword.arg == parameter
            for file, text in self._vllm_texts.items()
            if "models" not in file.parts and f".{method}(" in text and f"{parameter}=" in text
            for node in ast.walk(ast.parse(text))
            if isinstance(node, ast.Call)
            for keyword in node.keywords
        )

    @functools.cached_property
    def _our_attributes(self) -> set[str]:
        """Those of our classes that owe nothing to vLLM."""
        classes = (it for module in self.sources.modules("vllm_volley") for it in _classes(module))
        return {name for it in classes if not self._host_bases(it) for name in it.names}


def _is_written(node: ast.AST) -> bool:
    return isinstance(getattr(node, "ctx", None), (ast.Store, ast.Del))


def _classes(module: Definition) -> Iterator[Definition]:
    return (it for it in module.names.values() if it.is_class)


def _text(scope: Definition, node: ast.AST) -> str:
    """A string's value, with an f-string's constants and module names filled in."""
    match node:
        case ast.Constant(value=str(text)):
            return text
        case ast.JoinedStr():
            return "".join(_text(scope, it) for it in node.values)
        case ast.FormattedValue(value=ast.Name(id=name)):
            if (found := scope.look_up(name)) and found.parent is found.module:
                return _text(found.module, found.node)
        case ast.FormattedValue(value=ast.Attribute(value=module, attr="__name__")):
            if (found := scope.evaluate(module)) and not found.parent:
                return found.name
    return "?"
