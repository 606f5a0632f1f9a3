"""Messages and collectives for PyTorch and NumPy.

Importing this package makes `torch.distributed.init_process_group("weftlink")` work. It does not import
PyTorch. `init` joins a job for NumPy arrays, and `weftlink.torch` has what PyTorch has no call for.
"""

from . import _native, _registration
from ._arrays import Communicator, Request, Status, init, zeros
from ._errors import Abandoned, Error, Forked, Mismatch, PeerLost, Timeout
from ._native import set_trace_label

__all__ = [
    "Abandoned",
    "Communicator",
    "Error",
    "Forked",
    "Mismatch",
    "PeerLost",
    "Request",
    "Status",
    "Timeout",
    "init",
    "set_trace_label",
    "zeros",
]
__version__ = _native.VERSION

_registration.register_when_imported()
