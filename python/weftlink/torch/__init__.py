"""What Weftlink offers on tensors, beside the calls of `torch.distributed`."""

from . import kv
from ._experts import Dispatcher, Route
from ._group import ProcessGroup
from ._reshard import Layout, reshard, start_reshard
from ._tensors import zeros

__all__ = ["Dispatcher", "Layout", "ProcessGroup", "Route", "kv", "reshard", "start_reshard", "zeros"]
