"""The process group.

It is a Python subclass, so that nothing is linked to PyTorch. Some methods have two names, because PyTorch has
renamed them, or because its C++ looks for another name than its Python does.
"""

from __future__ import annotations

import itertools
import threading
import weakref
from collections.abc import Sequence
from datetime import timedelta
from typing import TypeVar

import torch
import torch.distributed as dist
from torch import Tensor
from torch._C import _distributed_c10d as c10d
from torch.autograd import profiler

from .. import _native
from .._buffers import NOTHING, check_tag
from .._errors import Mismatch
from .._exit import close_at_exit
from .._registration import NAME
from .._tasks import Couriers, Several, Task
from . import _collectives as collectives
from . import _sparse
from ._call import Call, plain_combination
from ._overloads import Options, method
from ._tensors import plain_span, span
from ._work import ENDED, Work, seconds, wait_for_hook

Item = TypeVar("Item")
Tensors = Sequence[Tensor]


def _only(items: Sequence[Item]) -> Item:
    if len(items) != 1:
        raise ValueError(f"a rank gives one tensor or list to a call, and not {len(items)}; use a coalesced form")
    return items[0]


def _pairs(outputs: Sequence[Item], inputs: Tensors) -> zip[tuple[Item, Tensor]]:
    if len(outputs) != len(inputs):
        raise ValueError(f"a coalesced call has {len(inputs)} inputs, but {len(outputs)} outputs")
    return zip(outputs, inputs, strict=True)


def group_of(group: dist.ProcessGroup | None) -> ProcessGroup:
    group = dist.group.WORLD if group is None else group
    if not isinstance(group, ProcessGroup):
        raise ValueError('this needs a group that was made with the backend "weftlink", and has this rank')
    return group


class ProcessGroup(dist.ProcessGroup):
    """What `init_process_group("weftlink")` and `new_group` make."""

    # PyTorch asks these of a group's backend, which this is too.
    supports_coalescing = supports_splitting = supports_shrinking = False
    supports_time_estimate = supports_tensor_alloc = False

    def __init__(self, store: dist.Store, native: _native.Communicator, couriers: Couriers) -> None:
        super().__init__(native.rank, native.size)
        self._store, self._native, self._couriers = store, native, couriers
        self._name = ""
        self._collectives: weakref.WeakSet[Task] = weakref.WeakSet()
        self._lock = threading.Lock()
        self._coalesced: list[Task] | None = None
        self._sparse_calls = itertools.count()
        close_at_exit(self)

    def backend(self, rank: int) -> str:
        """The name of Weftlink's backend that carries messages to a rank of this group, such as "shm"."""
        return self._native.backend(rank)

    def allreduce(self, tensors: Tensors, *rest: Options, **keywords: object) -> Work:
        """A short cut for the call whose latency matters most: a blocking one, on a plain tensor."""
        if (
            len(rest) == 1
            and type(opts := rest[0]) is c10d.AllreduceOptions
            and not (opts.asyncOp or keywords or profiler._is_profiler_enabled)
            and type(tensors) is list
            and len(tensors) == 1
            and (whole := plain_span(tensor := tensors[0])) is not None
            and (how := plain_combination(tensor.dtype, hash(opts.reduceOp))) is not None
        ):
            wait_for_hook()
            self._native.collective("allreduce", whole, whole, how, 0, None, seconds(opts.timeout))
            return ENDED
        return self._allreduce(tensors, *rest, **keywords)

    @method("all_reduce", c10d.AllreduceOptions, (1,), ("op",))
    def _allreduce(self, tensors: Tensors, opts: Options) -> Work:
        call, tensor = Call(self, opts), _only(tensors)
        (_sparse.all_reduce if tensor.is_sparse else collectives.all_reduce)(call, tensor, opts.reduceOp)
        return call.run(tensors)

    @method("all_reduce_coalesced", c10d.AllreduceCoalescedOptions, (1,), ("op",))
    def allreduce_coalesced(self, tensors: Tensors, opts: Options) -> Work:
        call = Call(self, opts)
        for tensor in tensors:
            collectives.all_reduce(call, tensor, opts.reduceOp)
        return call.run(tensors)

    @method("reduce", c10d.ReduceOptions, (1,), ("root", "op"))
    def reduce(self, tensors: Tensors, opts: Options) -> Work:
        call = Call(self, opts)
        collectives.reduce(call, _only(tensors), opts.reduceOp, opts.rootRank)
        return call.run(tensors)

    @method("broadcast", c10d.BroadcastOptions, (1,), ("root",))
    def broadcast(self, tensors: Tensors, opts: Options) -> Work:
        call = Call(self, opts)
        collectives.broadcast(call, _only(tensors), opts.rootRank)
        return call.run(tensors)

    @method("all_gather", c10d.AllgatherOptions, (2, 1))
    def allgather(self, outputs: Sequence[Tensors], inputs: Tensors, opts: Options) -> Work:
        call = Call(self, opts)
        collectives.all_gather(call, _only(outputs), _only(inputs))
        return call.run(outputs[0])

    @method("all_gather_coalesced", c10d.AllgatherOptions, (2, 1))
    def allgather_coalesced(self, outputs: Sequence[Tensors], inputs: Tensors, opts: Options) -> Work:
        call = Call(self, opts)
        for from_one_rank in outputs:
            _pairs(from_one_rank, inputs)
        for index, input in enumerate(inputs):
            collectives.all_gather(call, [from_one_rank[index] for from_one_rank in outputs], input)
        return call.run([output for from_one_rank in outputs for output in from_one_rank])

    @method("all_gather", c10d.AllgatherOptions, (0, 0))
    def all_gather_single(self, output: Tensor, input: Tensor, opts: Options) -> Work:
        call = Call(self, opts)
        collectives.all_gather_single(call, output, input)
        return call.run([output])

    @method("all_gather_coalesced", c10d.AllgatherOptions, (1, 1))
    def all_gather_single_coalesced(self, outputs: Tensors, inputs: Tensors, opts: Options) -> Work:
        call = Call(self, opts)
        for output, input in _pairs(outputs, inputs):
            collectives.all_gather_single(call, output, input)
        return call.run(outputs)

    @method("gather", c10d.GatherOptions, (2, 1), ("root",))
    def gather(self, outputs: Sequence[Tensors], inputs: Tensors, opts: Options) -> Work:
        call, blocks = Call(self, opts), _only(outputs) if outputs else []
        collectives.gather(call, blocks, _only(inputs), opts.rootRank)
        return call.run(blocks)

    @method("gather", c10d.GatherOptions, (0, 0), ("root",))
    def gather_single(self, output: Tensor, input: Tensor, opts: Options) -> Work:
        call = Call(self, opts)
        collectives.gather_single(call, output, input, opts.rootRank)
        return call.run([output])

    @method("scatter", c10d.ScatterOptions, (1, 2), ("root",))
    def scatter(self, outputs: Tensors, inputs: Sequence[Tensors], opts: Options) -> Work:
        call = Call(self, opts)
        collectives.scatter(call, _only(outputs), _only(inputs) if inputs else [], opts.rootRank)
        return call.run(outputs)

    @method("reduce_scatter", c10d.ReduceScatterOptions, (1, 2), ("op",))
    def reduce_scatter(self, outputs: Tensors, inputs: Sequence[Tensors], opts: Options) -> Work:
        call = Call(self, opts)
        collectives.reduce_scatter(call, _only(outputs), _only(inputs), opts.reduceOp)
        return call.run(outputs)

    @method("reduce_scatter", c10d.ReduceScatterOptions, (0, 0), ("op",))
    def reduce_scatter_single(self, output: Tensor, input: Tensor, opts: Options) -> Work:
        call = Call(self, opts)
        collectives.reduce_scatter_single(call, output, input, opts.reduceOp)
        return call.run([output])

    @method("reduce_scatter_coalesced", c10d.ReduceScatterOptions, (1, 1), ("op",))
    def reduce_scatter_single_coalesced(self, outputs: Tensors, inputs: Tensors, opts: Options) -> Work:
        call = Call(self, opts)
        for output, input in _pairs(outputs, inputs):
            collectives.reduce_scatter_single(call, output, input, opts.reduceOp)
        return call.run(outputs)

    @method("all_to_all", c10d.AllToAllOptions, (1, 1))
    def alltoall(self, outputs: Tensors, inputs: Tensors, opts: Options) -> Work:
        call = Call(self, opts)
        collectives.all_to_all(call, outputs, inputs)
        return call.run(outputs)

    @method("all_to_all", c10d.AllToAllOptions, (0, 0, 0, 0))
    def all_to_all_single(
        self, output: Tensor, input: Tensor, output_splits: Sequence[int], input_splits: Sequence[int], opts: Options
    ) -> Work:
        call = Call(self, opts)
        collectives.all_to_all_single(call, output, input, output_splits, input_splits)
        return call.run([output])

    _allgather_base = all_gather_single
    allgather_into_tensor_coalesced = all_gather_single_coalesced
    gather_into_tensor = gather_single
    _reduce_scatter_base = reduce_scatter_single
    reduce_scatter_tensor_coalesced = reduce_scatter_single_coalesced
    alltoall_base = all_to_all_single

    @method("barrier", c10d.BarrierOptions)
    def barrier(self, opts: Options) -> Work:
        """As on Gloo, it ends only after the group's earlier collectives have."""
        call = Call(self, opts)
        with self._lock:
            earlier = [task for task in self._collectives if not task.has_ended]
        call.plan("barrier", NOTHING, NOTHING)
        call.run([])
        work = Work([], Several([call, *earlier]))
        if not opts.asyncOp:
            work.wait()
        return work

    def monitored_barrier(self, timeout: timedelta | None = None, wait_all_ranks: bool = False) -> None:
        """Every timeout names all the ranks that are missing, so this is an ordinary barrier."""
        options = c10d.BarrierOptions()
        options.asyncOp = False
        self.barrier(opts=options, timeout=timeout)

    @method("send")
    def send(self, tensors: Tensors, dstRank: int, tag: int) -> Work:
        call = Call(self)
        data = span(call.read(_only(tensors)))
        call.begin()
        call.requests.append(self._native.send(data, dstRank, check_tag(tag), call))
        return call.leave(tensors)

    @method("recv")
    def recv(self, tensors: Tensors, srcRank: int | None, tag: int) -> Work:
        call, source = Call(self), list[int]()
        buffer = span(call.write(_only(tensors)))
        call.begin()
        request = self._native.recv(buffer, srcRank, check_tag(tag), call)

        def check() -> None:
            sender, _, length = request.wait(None)
            source.append(sender)
            if length != buffer[1]:
                sender = dist.get_global_rank(self, sender)
                raise Mismatch(f"rank {sender} sent {length} bytes to a tensor of {buffer[1]}; give both one size")

        call.requests.append(request)
        call.steps.appendleft(check)
        work = call.leave(tensors)
        work._source = source
        return work

    def recv_anysource(self, tensors: Tensors, tag: int) -> Work:
        return self.recv(tensors, None, tag)

    recvAnysource = recv_anysource

    def _start_coalescing(self, device: torch.device) -> None:
        """Calls start at once all the same, since none waits for another. They only share a `Work`."""
        self._coalesced = []

    def _note(self, task: Task, is_collective: bool) -> None:
        if is_collective:
            with self._lock:
                self._collectives.add(task)
        if self._coalesced is not None:
            self._coalesced.append(task)

    def _end_coalescing(self, device: torch.device) -> Work:
        tasks, self._coalesced = self._coalesced, None
        return Work([], Several(tasks) if tasks else None)

    start_coalescing = _start_coalescing
    end_coalescing = _end_coalescing

    def set_timeout(self, timeout: timedelta) -> None:
        if timeout <= timedelta(0):
            raise ValueError(f"the group's timeout is {timeout}, but must be above zero")
        self._native.set_timeout(timeout.total_seconds())

    def abort(self) -> None:
        """Fails the group's calls on every rank, and closes it here."""
        self._native.abort("the group was aborted")
        self._native.close()

    def shutdown(self) -> None:
        self._native.close()

    close = shutdown

    def getBackendName(self) -> str:
        return NAME

    def getGroupName(self) -> str:
        return self._name

    def setGroupName(self, name: str) -> None:
        self._name = name

    def get_group_store(self) -> dist.Store:
        return self._store

    def _get_backend(self, device: torch.device) -> ProcessGroup:
        return self

    get_backend = _get_backend

    @property
    def _device_types(self) -> list[torch.device]:
        return [torch.device("cpu"), *([torch.device("cuda")] if torch.cuda.is_available() else [])]
