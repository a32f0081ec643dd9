"""The part of a definition in vLLM that Volley depends on, as a line of text."""

import ast
import copy
import hashlib
import re
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

from .sources import FUNCTIONS, Definition

# The decorators that change how a function is called.
KINDS = {"property", "cached_property", "staticmethod", "classmethod", "contextmanager"}
# Comes before the hash of a function's code.
BODY = " body "


class Parameter(NamedTuple):
    name: str  # With its stars, if it has any.
    is_optional: bool = False
    is_keyword: bool = False  # It cannot be passed by position.

    def __str__(self) -> str:
        return self.name + "=" * (self.is_optional and not self.name.startswith("*"))


def parameters(found: Definition) -> list[Parameter]:
    """Those that a caller passes to a function or a class, so without `self`."""
    if found.is_class:
        init = found.member("__init__")
        return parameters(init) if init else list({it.name: it for it in _fields(found)}.values())
    if not isinstance(found.node, FUNCTIONS):
        return []
    given = found.node.args
    positional = given.posonlyargs + given.args
    first_optional = len(positional) - len(given.defaults)
    result = [Parameter(it.arg, index >= first_optional) for index, it in enumerate(positional)]
    if given.vararg:
        result.append(Parameter(f"*{given.vararg.arg}", True))
    for it, default in zip(given.kwonlyargs, given.kw_defaults, strict=True):
        result.append(Parameter(it.arg, default is not None, True))
    if given.kwarg:
        result.append(Parameter(f"**{given.kwarg.arg}", True, True))
    is_method = found.parent and found.parent.is_class and "staticmethod" not in found.decorators
    return result[1:] if is_method else result


def _fields(record: Definition) -> Iterator[Parameter]:
    for owner in reversed(record.lineage):
        for node in ast.iter_child_nodes(owner.node):
            if isinstance(node, ast.AnnAssign) and "ClassVar" not in ast.unparse(node.annotation):
                yield Parameter(ast.unparse(node.target), node.value is not None)


def _write(found: Definition, shown: Sequence[Parameter]) -> str:
    words = [str(it) for it in shown]
    count = sum(not it.is_keyword for it in shown)
    if count < len(shown) and "*" not in "".join(words[: count + 1]):
        words.insert(count, "*")
    kinds = sorted(found.decorators & KINDS)
    if isinstance(found.node, ast.AsyncFunctionDef):
        kinds.append("async")
    return " ".join([f"({', '.join(words)})", *kinds])


def whole(found: Definition) -> str:
    return _write(found, parameters(found)) if found.is_function else ""


def with_body(found: Definition, *, with_helpers: bool) -> str:
    """For a function whose place Volley takes, or which it wraps: any change may matter.

    with_helpers: also the functions that it uses from its own file, such as a launcher's kernel.
    """
    if not found.is_function:
        return ""
    functions = [found]
    for function in functions if with_helpers else ():  # It grows as it is read.
        names = (it.id for it in ast.walk(function.node) if isinstance(it, ast.Name))
        used = dict.fromkeys(filter(None, map(found.module.names.get, names)))
        functions += [it for it in used if it.is_function and it not in functions]
    text = "".join(_behaviour(it.node) for it in functions)
    return f"{whole(found)}{BODY}{hashlib.sha256(text.encode()).hexdigest()[:8]}"


def _behaviour(function: ast.AST) -> str:
    """Its code, without comments, docstrings, annotations or layout."""
    function = copy.deepcopy(function)
    for node in ast.walk(function):
        if isinstance(node, FUNCTIONS):
            node.returns, node.body = None, node.body[ast.get_docstring(node) is not None :]
        elif isinstance(node, ast.arg):
            node.annotation = None
    # Python's versions differ in where they put brackets and which quotes they choose.
    return re.sub(r"[()'\"]", "", ast.unparse(function))


def fields(config: Definition) -> str:
    return " ".join(sorted({it.name for it in _fields(config)}))


def as_called(found: Definition, calls: Sequence[ast.Call]) -> str:
    """The parameters that `calls` pass or must pass. A new optional one changes nothing."""
    if not (found.is_class or found.is_function):
        return ""
    keywords = {it.arg for call in calls for it in call.keywords}
    unpacks = any(isinstance(it, ast.Starred) for call in calls for it in call.args)
    count = max(len(call.args) for call in calls)
    shown = []
    for index, it in enumerate(parameters(found)):
        if not it.is_keyword and (unpacks or index < count):
            shown.append(it)
        elif it.name in keywords or not it.is_optional:
            shown.append(it._replace(is_keyword=True))
    by_position = [it for it in shown if not it.is_keyword]
    return _write(found, by_position + sorted(it for it in shown if it.is_keyword))


def abstract_methods(base: Definition) -> str:
    """For a base class. A subclass that lacks one of these cannot be made."""
    members = {name: it for owner in reversed(base.lineage) for name, it in owner.names.items()}
    names = sorted(name for name, it in members.items() if "abstractmethod" in it.decorators)
    return f"abstract: {', '.join(names)}" if names else ""


def accepts(ours: Definition, theirs: Definition, is_keyword: Callable[[str], bool]) -> bool:
    """Whether an override takes all that vLLM may pass.

    is_keyword: whether vLLM ever passes a parameter by name. If not, the override may rename it.
    """
    mine, wanted = parameters(ours), parameters(theirs)
    my_names, their_names = ({it.name for it in side} for side in (mine, wanted))
    stars = {name.count("*") for name in my_names}
    has_args, has_kwargs = 1 in stars, 2 in stars
    by_position = [it.name for it in mine if not it.is_keyword and it.name[0] != "*"]
    for index, it in enumerate(wanted):
        if it.name[0] == "*":  # The method's subclasses say what it takes.
            return True
        if it.is_keyword:
            fits = it.name in my_names or has_kwargs
        elif index >= len(by_position):
            fits = has_args and (has_kwargs or not is_keyword(it.name))
        else:
            name = by_position[index]
            fits = name == it.name or not (name in their_names or is_keyword(it.name))
        if not fits:
            return False
    return all(it.is_optional or it.name in their_names for it in mine[len(wanted) :])
