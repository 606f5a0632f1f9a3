"""Messages and collectives on NumPy arrays."""

from __future__ import annotations

import contextlib
import math
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import numpy

from . import _native
from ._buffers import NOTHING, Span, can_share, check_shape, check_tag, combination, shared_bytes
from ._errors import Error
from ._exit import close_at_exit

if TYPE_CHECKING:
    from typing import TypeAlias

    from numpy.typing import DTypeLike, NDArray

    Array: TypeAlias = NDArray[Any]


def init(*, timeout: float | None = None, settings: Mapping[str, object] | None = None) -> Communicator:
    """Joins the job that a launcher has started, or else starts a job of one. It returns when every rank has come.

    `timeout` bounds each wait, in seconds. `settings` overrule the `WEFTLINK_` variables of those names.
    """
    return Communicator(_native.join({name: str(value) for name, value in (settings or {}).items()}, timeout, None))


def zeros(shape: int | Iterable[int], dtype: DTypeLike = float) -> Array:
    """An array that the ranks of this host can map, so that a large message from it is copied once."""
    shape, element = check_shape(shape), numpy.dtype(dtype)
    if element.hasobject:
        raise TypeError("an array of objects cannot be shared")
    return numpy.ndarray(shape, element, shared_bytes(math.prod(shape) * element.itemsize))


def _dense(array: Array, *, is_written: bool = False) -> Array:
    """A view of the array, which keeps it from being resized, or a copy if it has gaps."""
    if not isinstance(array, numpy.ndarray):
        raise TypeError(f"a NumPy array is needed, and not {type(array).__name__}")
    if array.dtype.hasobject:
        raise TypeError("an array of objects cannot be sent; pickle them into an array of bytes")
    if is_written and not array.flags.writeable:
        raise ValueError("the output is read-only")
    return array.view() if array.flags.c_contiguous and array.flags.aligned else array.copy()


def _span(array: Array | None) -> Span:
    return NOTHING if array is None else (array.ctypes.data, array.nbytes)


def _copy_back(array: Array, dense: Array) -> None:
    if dense.ctypes.data != array.ctypes.data:
        array[...] = dense


@dataclass(frozen=True)
class Status:
    """A message that was received."""

    source: int
    tag: int
    bytes: int


class Request:
    """A send or a receive that advances while Python computes. Leave its array alone until it is done."""

    def __init__(self, request: _native.Request, arrays: tuple[Array, Array] | None = None) -> None:
        self._request, self._arrays, self._is_receive = request, arrays, arrays is not None

    def wait(self, timeout: float | None = None) -> Status | None:
        """Gives a receive's status. A timeout or Ctrl-C cancels it."""
        status = Status(*self._request.wait(timeout))
        arrays, self._arrays = self._arrays, None
        if arrays is not None:
            _copy_back(*arrays)
        return status if self._is_receive else None

    def is_done(self) -> bool:
        """Whether it has ended, well or badly, so that `wait` returns at once."""
        if not self._request.is_done():
            return False
        # The wait fills an array with gaps. It raises the same error each time.
        with contextlib.suppress(Error, ValueError):
            self.wait()
        return True

    def cancel(self) -> None:
        """Gives it up, unless it has ended."""
        self._request.cancel()


class Communicator:
    """The ranks of a job, or some of them. Every rank makes the same collectives in the same order.

    A *block* is an array's worth of elements for one rank, whatever the shapes. An `op` is "sum", "product",
    "min", "max", "average", "bit_and", "bit_or" or "bit_xor". A reduction with no output is in place.
    """

    def __init__(self, native: _native.Communicator) -> None:
        self._native = native
        close_at_exit(self)

    @property
    def rank(self) -> int:
        """This process's number, from 0."""
        return self._native.rank

    @property
    def size(self) -> int:
        """The number of ranks."""
        return self._native.size

    def backend(self, rank: int) -> str:
        """The name of the backend that carries messages to a rank."""
        return self._native.backend(rank)

    def send(self, array: Array, to: int, tag: int = 0) -> None:
        """Returns when the array may be reused, which may be only once it has been received."""
        self.start_send(array, to, tag).wait()

    def recv(self, array: Array, source: int | None = None, tag: int | None = None) -> Status:
        """Receives a message into the start of the array. `None` is any source, or any tag."""
        status = self.start_recv(array, source, tag).wait()
        assert status is not None
        return status

    def start_send(self, array: Array, to: int, tag: int = 0) -> Request:
        """A `send` that does not block."""
        dense = _dense(array)
        return Request(self._native.send(_span(dense), to, check_tag(tag), (self, dense)))

    def start_recv(self, array: Array, source: int | None = None, tag: int | None = None) -> Request:
        """A `recv` that does not block."""
        dense, tag = _dense(array, is_written=True), None if tag is None else check_tag(tag)
        return Request(self._native.recv(_span(dense), source, tag, (self, dense)), (array, dense))

    def barrier(self) -> None:
        """Returns when every rank has called it."""
        self._run("barrier", None, None)

    def broadcast(self, array: Array, root: int = 0) -> None:
        """Fills every rank's array with the root's."""
        if self.rank == root:
            dense = _dense(array)
            self._native.collective("broadcast", NOTHING, _span(dense), None, root, None)
        else:
            self._run("broadcast", None, array, root=root)

    def allreduce(self, input: Array, output: Array | None = None, op: str = "sum") -> None:
        """Gives every rank the reduction of all inputs."""
        self._run("allreduce", input, input if output is None else output, op)

    def reduce(self, input: Array, output: Array | None = None, op: str = "sum", root: int = 0) -> None:
        """The same, for the root alone."""
        self._run("reduce", input, None if self.rank != root else input if output is None else output, op, root)

    def scan(self, input: Array, output: Array | None = None, op: str = "sum") -> None:
        """Gives each rank the reduction of the inputs up to its own."""
        self._run("scan", input, input if output is None else output, op)

    def exclusive_scan(self, input: Array, output: Array | None = None, op: str = "sum") -> None:
        """The same, without its own. Rank 0's output stays as it is."""
        self._run("exclusive-scan", input, input if output is None else output, op)

    def reduce_scatter(self, input: Array, output: Array, op: str = "sum") -> None:
        """Reduces inputs of a block for each rank, and gives each rank its block."""
        self._run("reduce-scatter", input, output, op)

    def allgather(self, input: Array, output: Array) -> None:
        """Fills the output with each rank's block."""
        self._run("allgather", input, output)

    def gather(self, input: Array, output: Array | None, root: int = 0) -> None:
        """The same, for the root alone."""
        self._run("gather", input, output if self.rank == root else None, root=root)

    def scatter(self, input: Array | None, output: Array, root: int = 0) -> None:
        """Gives each rank its block of the root's input."""
        self._run("scatter", input if self.rank == root else None, output, root=root)

    def alltoall(self, input: Array, output: Array) -> None:
        """Sends block j of rank i's input to block i of rank j's output."""
        self._run("alltoall", input, output)

    def subset(self, ranks: Sequence[int]) -> Communicator:
        """The communicator of these ranks, in this order. Only they call it."""
        return Communicator(self._native.subset(ranks, None))

    def close(self) -> None:
        """Ends this rank's part, as the end of the process does. It is not a collective."""
        self._native.close()

    def __enter__(self) -> Communicator:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def _run(self, kind: str, input: Array | None, output: Array | None, op: str | None = None, root: int = 0) -> None:
        target = None if output is None else _dense(output, is_written=True)
        source = target if input is output else None if input is None else _dense(input)
        if source is not None and target is not None:
            if source.dtype != target.dtype:
                raise TypeError(f"{kind}'s input is {source.dtype}, but its output is {target.dtype}")
            if not can_share(_span(source), _span(target), self.rank):
                source = source.copy()
        # The name of a type in the other byte order is not that of any which is reduced.
        how = None if op is None or source is None else combination(str(source.dtype), op)
        self._native.collective(kind, _span(source), _span(target), how, root, None)
        if output is not None and target is not None:
            _copy_back(output, target)
