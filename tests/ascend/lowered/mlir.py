"""A reader for MLIR's generic form, in which every operation has the same syntax on one line."""

import re
from dataclasses import dataclass, field
from functools import cached_property

OPERATION = re.compile(r'(?:(%\w+)(?::(\d+))? = )?"([\w.]+)"\(([^)]*)\)(.*)')
VALUE = re.compile(r"%[\w#]+")
# Where a list of offsets, sizes or strides has this, the next operand gives the value.
DYNAMIC = -(2**63)


@dataclass
class Region:
    arguments: list[str] = field(default_factory=list)
    operations: list["Operation"] = field(default_factory=list)


@dataclass
class Operation:
    name: str
    results: list[str]
    operands: list[str]
    # Its attributes, then its type.
    text: str
    regions: list[Region] = field(default_factory=list)

    def attribute(self, name):
        return re.search(rf"\b{name} = (.*?)(?:, \w+ = |}}>)", self.text)[1]

    @cached_property
    def arrays(self):
        found = re.findall(r"(\w+) = array<i\d+:?([^>]*)>", self.text)
        return {name: [int(it) for it in re.findall(r"-?\d+", items)] for name, items in found}

    @cached_property
    def type(self):
        """The shape and the element type of its first result."""
        result = self.text.rpartition(" -> ")[2].lstrip("(")
        sizes, element = re.match(r"(?:\w+<)?((?:[\d?]+x)*)(\w+)", result).groups()
        return tuple(map(int, re.findall(r"\d+", sizes))), element


def parse(text):
    """The first function of a module."""
    top = Operation("top", [], [], "", [Region()])
    unfinished = [top]
    for line in map(str.strip, text.splitlines()):
        owner = unfinished[-1]
        if line.startswith("^"):
            owner.regions[-1].arguments = VALUE.findall(line)
        elif line == "}, {":
            owner.regions.append(Region())
        elif line.startswith("})"):
            unfinished.pop().text += line
        elif line:
            result, count, name, operands, rest = OPERATION.fullmatch(line).groups()
            results = [f"{result}#{i}" for i in range(int(count))] if count else [result]
            operation = Operation(name, results, VALUE.findall(operands), rest)
            owner.regions[-1].operations.append(operation)
            if rest.endswith("({"):
                operation.regions.append(Region())
                unfinished.append(operation)
    (module,) = top.regions[0].operations
    return next(it for it in module.regions[0].operations if it.regions[0].operations)
