"""Executes the linalg, memref and scf operations that triton-ascend hands to its last compiler.

A tensor, or a buffer on the chip, is a NumPy array. An operation that is not known here raises.
"""

import functools
import itertools
import math
import re

import numpy as np
import torch

from tests.ascend.lowered.memory import DTYPES, Extent, UnsafeAccess, Window, garbage
from tests.ascend.lowered.mlir import DYNAMIC


def _unsigned(x):
    return x if x.dtype == bool else x.view(f"u{x.dtype.itemsize}")


def _signed(x):
    return -x.astype(np.int8) if x.dtype == bool else x


# In the order of MLIR's predicates.
ORDERS = np.less, np.less_equal, np.greater, np.greater_equal
INTEGER_TESTS = [np.equal, np.not_equal, *ORDERS]
INTEGER_TESTS += [lambda a, b, test=test: test(_unsigned(a), _unsigned(b)) for test in ORDERS]
FLOAT_TESTS = {1: np.equal, 2: np.greater, 3: np.greater_equal, 4: np.less, 5: np.less_equal}
FLOAT_TESTS[13] = np.not_equal
# Each result is then converted to the operation's own type.
ELEMENTWISE = {
    name: function
    for names, function in {
        "addi addf": np.add,
        "subi subf": np.subtract,
        "muli mulf": np.multiply,
        "divf": np.divide,
        "divsi": lambda a, b: (a - np.fmod(a, b)) // b,
        "remsi": np.fmod,
        "andi": np.bitwise_and,
        "ori": np.bitwise_or,
        "xori": np.bitwise_xor,
        "shli": np.left_shift,
        "shrsi": np.right_shift,
        "shrui": lambda a, b: _unsigned(a) >> _unsigned(b),
        "maxsi maximumf": np.maximum,
        "minsi minimumf": np.minimum,
        "maxnumf": np.fmax,
        "minnumf": np.fmin,
        "select": np.where,
        "extsi index_cast sitofp": _signed,
        "extui index_castui uitofp": _unsigned,
        "extf truncf fptosi": np.asarray,
        "trunci": lambda x: x,
        "absf absi": np.abs,
        "exp": np.exp,
        "log": np.log,
        "__hmf_isnan": np.isnan,
        "__hmf_log1pf": np.log1p,
    }.items()
    for name in names.split()
}


def _convert(values, element):
    if element == "bf16":
        return torch.tensor(np.float32(values)).bfloat16().float().numpy()[()]
    if element == "i1" and values.dtype != bool:
        values = values & 1
    return values.astype(DTYPES[element], copy=False)[()]


@functools.cache
def _constant(text, shape, element):
    if text.startswith("dense"):
        values = np.array(re.findall(r"-?\d+", text.partition(">")[0]), DTYPES[element])
        return np.broadcast_to(values, shape)
    text = text.split()[0]
    if text.startswith("0x"):  # The bits of an infinity or a NaN.
        bits = int(text, 16) << 16 * (element == "bf16")
        return (np.uint16 if element == "f16" else np.uint32)(bits).view(DTYPES[element])
    if element == "i1":
        return np.bool_(text == "true")
    return _convert(np.array(float(text) if "f" in element else int(text)), element)


def _read(source):
    return source.read() if isinstance(source, Window) else source


def _layout(operation, operands):
    """The offsets, sizes and strides of a view."""
    given = map(int, operands)
    return [
        [next(given) if it == DYNAMIC else it for it in operation.arrays[f"static_{name}"]]
        for name in ("offsets", "sizes", "strides")
    ]


def _part(array, offsets, sizes, strides):
    spans = zip(offsets, sizes, strides, strict=True)
    part = array[tuple(slice(start, start + n * step, step) for start, n, step in spans)]
    if part.shape != tuple(sizes) or min(offsets) < 0:
        raise UnsafeAccess(f"it takes {sizes} elements at {offsets} from a buffer of {array.shape}")
    return part


class Program:
    """One point of a launch's grid. Each method runs the operation that it is named after."""

    def __init__(self, addressed):
        self.addressed, self.values, self.blocks_written = addressed, {}, []

    def run(self, region, *arguments):
        values = self.values
        values.update(zip(region.arguments, arguments, strict=False))
        for operation in region.operations:
            operands = [values[name] for name in operation.operands]
            dialect, _, name = operation.name.partition(".")
            if name in ("yield", "condition", "return"):
                return operands
            if dialect in ("arith", "math") and name in ELEMENTWISE:
                results = _convert(ELEMENTWISE[name](*operands), operation.type[1])
            else:
                results = getattr(self, operation.name.replace(".", "_"))(operation, *operands)
            if not isinstance(results, list):
                results = [results]
            values.update(zip(operation.results, results, strict=False))
        return []

    def write(self, destination, values):
        if not isinstance(destination, Window):
            destination[...] = values
            return
        destination.write(values)
        if math.prod(destination.shape) > 1:
            self.blocks_written += destination.rows()

    def arith_constant(self, op):
        return _constant(op.attribute("value"), *op.type)

    def arith_cmpi(self, op, a, b):
        return INTEGER_TESTS[int(op.attribute("predicate").split()[0])](a, b)

    def arith_cmpf(self, op, a, b):
        return FLOAT_TESTS[int(op.attribute("predicate").split()[0])](a, b)

    def func_call(self, op, *operands):
        return ELEMENTWISE[op.attribute("callee")[1:]](*operands)

    def scf_if(self, op, condition):
        return self.run(op.regions[not condition])

    def scf_for(self, op, start, stop, step, *carried):
        for index in np.arange(start, stop, step, dtype=start.dtype):
            carried = self.run(op.regions[0], index, *carried)
        return list(carried)

    def scf_while(self, op, *carried):
        while True:
            condition, *carried = self.run(op.regions[0], *carried)
            if not condition:
                return carried
            carried = self.run(op.regions[1], *carried)

    def linalg_fill(self, op, value, target):
        if op.results == [None]:
            return self.write(target, value)
        return np.full(target.shape, value)

    def linalg_broadcast(self, op, source, target):
        return np.broadcast_to(np.expand_dims(source, op.arrays["dimensions"]), target.shape)

    def linalg_map(self, op, *operands):
        return self.run(op.regions[0], *operands)

    def linalg_generic(self, op, *operands):
        """Either `tl.arange` or an atomic, and both are elementwise."""
        self.shape = operands[-1].shape
        (result,) = self.run(op.regions[0], *map(_read, operands))
        return operands[-1].write(result) if "GenericAtomicRMW" in op.text else result

    def linalg_index(self, op):
        return np.arange(*self.shape)

    def linalg_reduce(self, op, *operands):
        (axis,), count = op.arrays["dimensions"], len(operands) // 2
        parts = [np.moveaxis(it, axis, 0) for it in operands[:count]]
        while half := len(parts[0]) // 2:
            halves = [it[:half] for it in parts] + [it[half:] for it in parts]
            parts = self.run(op.regions[0], *halves)
        return self.run(op.regions[0], *(it[0] for it in parts), *operands[count:])

    def tensor_empty(self, op):
        return garbage(*op.type)

    bufferization_alloc_tensor = memref_alloc = tensor_empty

    def tensor_extract(self, op, tensor, *index):
        return tensor[index]

    def tensor_insert(self, op, value, tensor, *index):
        tensor = np.array(tensor)
        tensor[index] = value
        return tensor

    def tensor_extract_slice(self, op, tensor, *operands):
        return _part(tensor, *_layout(op, operands))

    def tensor_insert_slice(self, op, values, tensor, *operands):
        tensor = np.array(tensor)
        _part(tensor, *_layout(op, operands))[...] = values
        return tensor

    def tensor_reshape(self, op, tensor, *_):
        return tensor.reshape(op.type[0])

    tensor_expand_shape = tensor_collapse_shape = tensor_reshape

    def bufferization_to_tensor(self, op, source):
        return np.array(_read(source))

    bufferization_to_memref = bufferization_to_tensor

    def bufferization_materialize_in_destination(self, op, values, destination):
        self.write(destination, values)

    def memref_copy(self, op, source, destination):
        self.write(destination, _read(source))

    def memref_load(self, op, source, *index):
        return _read(source)[index]

    def memref_reinterpret_cast(self, op, source, *operands):
        (offset,), sizes, strides = _layout(op, operands)
        return source.moved(offset, sizes, strides)

    def memref_subview(self, op, source, *operands):
        offsets, sizes, steps = _layout(op, operands)
        if not isinstance(source, Window):
            return _part(source, offsets, sizes, steps)
        offset = sum(map(int.__mul__, offsets, source.strides))
        return source.moved(offset, sizes, map(int.__mul__, steps, source.strides))

    def hivm_hir_pointer_cast(self, op, address, *_):
        return Window(self.addressed, int(address), op.type[1])

    def annotation_mark(self, op, *_):
        pass


def launch(function, grid, arguments, addressed):
    """Runs each program in turn.

    arguments: by name, those that are not constants. addressed: tensors whose address was taken.
    """
    grid = (*grid, 1, 1)[:3]
    if not math.prod(grid):
        raise UnsafeAccess("its grid is empty, which the device refuses")
    signature = re.search(r"function_type = \((.*?)\) ->", function.text)[1]
    # The first two are a lock and a workspace, and the last six give the grid and a place in it.
    elements = re.findall(r"(?:x|\b)(b?[if]\d+)", signature)[2:-6]
    given = [None, None]
    for (name, value), element in zip(arguments.items(), elements, strict=True):
        if isinstance(value, torch.Tensor):
            extent = Extent.of(name, value)
            given.append(Window((extent,), extent.start, element))
        else:
            given.append(DTYPES[element](value))
    addressed = tuple(Extent.of("a tensor that it has the address of", it) for it in addressed)
    written = []
    for place in itertools.product(*map(range, grid)):
        program = Program(addressed)
        with np.errstate(all="ignore"):
            program.run(function.regions[0], *given, *np.int32([*grid, *place]))
        written += [(*span, place) for span in program.blocks_written]
    _check_for_races(written)


def _check_for_races(written):
    """A store that rewrites lanes with their old values would undo another core's store."""
    reach, owner = 0, None
    for start, end, place in sorted(written):
        if start < reach and place != owner:
            raise UnsafeAccess(f"programs {owner} and {place} write the same elements")
        if end > reach:
            reach, owner = end, place
