"""Closing what is still open when the process ends, so that its peers see it finish, and not crash."""

import atexit
import itertools
import multiprocessing.util
import os
import warnings
import weakref
from typing import Protocol

from ._errors import Error


class Closable(Protocol):
    def close(self) -> None: ...


_open: weakref.WeakValueDictionary[int, Closable] = weakref.WeakValueDictionary()
_numbers = itertools.count()
_process = 0


def close_at_exit(handle: Closable) -> None:
    global _process
    if _process != os.getpid():
        _process = os.getpid()
        # What a forked child has inherited is its parent's to close.
        _open.clear()
        atexit.register(_close_all)
        # A worker that `multiprocessing` has forked skips `atexit`.
        multiprocessing.util.Finalize(None, _close_all, exitpriority=0)
    _open[next(_numbers)] = handle


def _close_all() -> None:
    if _process != os.getpid():
        return
    for handle in reversed(list(_open.values())):
        try:
            handle.close()
        except Error as error:
            warnings.warn(str(error), RuntimeWarning, stacklevel=1)
