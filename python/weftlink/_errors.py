"""What a call raises once it has begun. Bad arguments are a `ValueError` or a `TypeError`."""

from collections.abc import Iterable


class Error(RuntimeError):
    """A call has failed. `ranks` are those at fault, where they are known."""

    def __init__(self, message: str, ranks: Iterable[int] = ()) -> None:
        super().__init__(message)
        self.ranks = tuple(ranks)


class PeerLost(Error):
    """A rank has finished, died or become unreachable."""


class Timeout(Error):
    """A call took too long, and was cancelled."""


class Mismatch(Error):
    """The ranks made different calls."""


class Abandoned(Error):
    """Another rank gave up its side of the call."""


class Forked(Error):
    """A forked child has used its parent's job, which is unharmed."""


for _class in (Error, *Error.__subclasses__()):
    _class.__module__ = "weftlink"
