"""Making a group, as PyTorch asks for it."""

import torch.distributed as dist
from torch._C._distributed_c10d import _DistributedBackendOptions

from .. import _native
from .._tasks import Couriers
from . import _ctrl_c
from ._group import ProcessGroup
from ._store import StoreAllgather


def create_group(description: _DistributedBackendOptions) -> ProcessGroup:
    store, rank, size = description.store, description.group_rank, description.group_size
    timeout, members, world = description.timeout.total_seconds(), description.global_ranks_in_group, dist.group.WORLD
    if timeout <= 0:
        raise ValueError(f"the group's timeout is {timeout:g}s, but must be above zero")
    _ctrl_c.listen()
    if members and isinstance(world, ProcessGroup):
        # It shares the world's links and threads, and its errors name ranks as the world does.
        return ProcessGroup(store, world._native.subset(members, timeout), world._couriers)
    native = _native.join({}, timeout, (rank, size, StoreAllgather(store, rank, size, timeout)))
    return ProcessGroup(store, native, Couriers(native))
