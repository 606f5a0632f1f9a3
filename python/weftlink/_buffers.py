"""What tensors and arrays have in common: spans of memory, the names of reductions, and our allocator."""

import ctypes
import functools
import operator
from collections.abc import Iterable
from itertools import pairwise

from . import _native

# An address, and a length in bytes.
Span = tuple[int, int]
NOTHING: Span = (0, 0)
# Tags from here on are the package's own.
PRIVATE_TAGS = 1 << 63

_NUMBERS = {f"{sign}int{bits}" for sign in ("", "u") for bits in (8, 16, 32, 64)}
_FLOATS = {"float16", "bfloat16", "float32", "float64"}
_PARTS = {"complex32": "float16", "complex64": "float32", "complex128": "float64"}
_BITWISE = {"bit_and", "bit_or", "bit_xor"}
_OPS = {"sum", "product", "min", "max", "average", *_BITWISE}
_ON_BOOLS = {"sum": "max", "product": "min"}


@functools.cache
def combination(dtype: str, op: str) -> tuple[str, str]:
    """The type and the operation that Weftlink reduces such elements by."""
    op = op.strip().lower().replace("-", "_")
    if op not in _OPS:
        raise ValueError(f"the operation is {op!r}, but must be one of: {', '.join(sorted(_OPS))}")
    if dtype in _NUMBERS or (dtype in _FLOATS and op not in _BITWISE):
        return dtype, op
    if dtype == "bool" and op != "average":
        return "uint8", _ON_BOOLS.get(op, op)
    if dtype in _PARTS and op in ("sum", "average"):
        return _PARTS[dtype], op
    raise ValueError(f"{op} is not defined for {dtype}; convert the elements, or use another operation")


def are_apart(spans: Iterable[Span]) -> bool:
    ordered = sorted(span for span in spans if span[1])
    return all(start + length <= following for (start, length), (following, _) in pairwise(ordered))


def can_share(input: Span, output: Span, rank: int) -> bool:
    """Whether they lie apart, or the shorter is this rank's block of the longer, which is in place."""
    shorter, longer = (input, output) if input[1] <= output[1] else (output, input)
    if shorter[0] + shorter[1] <= longer[0] or longer[0] + longer[1] <= shorter[0] or not shorter[1]:
        return True
    return shorter[0] == longer[0] + (rank * shorter[1] if shorter[1] < longer[1] else 0)


def check_tag(tag: int) -> int:
    if not 0 <= tag < PRIVATE_TAGS:
        raise ValueError(f"the tag is {tag}, but must be from 0 to 2**63 - 1")
    return tag


def check_shape(shape: int | Iterable[int]) -> tuple[int, ...]:
    dimensions = tuple(map(operator.index, shape if isinstance(shape, Iterable) else [shape]))
    if any(length < 0 for length in dimensions):
        raise ValueError(f"the shape {dimensions} has a negative length")
    return dimensions


def shared_bytes(length: int) -> "ctypes.Array[ctypes.c_ubyte]":
    """Zeros that the ranks of this host can map, and that are freed with the result."""
    memory = _native.Memory(length)
    buffer = (ctypes.c_ubyte * length).from_address(memory.address)
    vars(buffer)["memory"] = memory
    return buffer
