"""Ctrl-C, for a main thread that waits for one of PyTorch's futures, as DDP does.

That wait is in C++, and never looks for signals. But Python's own handler reports each to the wake-up
descriptor. A thread reads that, and fails the futures, after which Python raises `KeyboardInterrupt` as usual.
"""

import os
import signal
import threading
import time
import weakref

from .._tasks import Several, Task

# A program that catches the exception and carries on keeps the calls that end this soon.
PATIENCE = 0.2

_pipe: tuple[int, int] | None = None
_guarded: weakref.WeakSet[Task | Several] = weakref.WeakSet()
_lock = threading.Lock()


def listen() -> None:
    """An event loop that has the descriptor keeps it."""
    global _pipe
    if _pipe is not None or threading.current_thread() is not threading.main_thread():
        return
    reader, writer = os.pipe()
    os.set_blocking(writer, False)
    if (other := signal.set_wakeup_fd(writer, warn_on_full_buffer=False)) != -1:
        signal.set_wakeup_fd(other)
        os.close(reader)
        os.close(writer)
        return
    _pipe = (reader, writer)
    threading.Thread(target=_read, args=[reader], name="weftlink-ctrl-c", daemon=True).start()


def guard(task: Task | Several) -> None:
    with _lock:
        _guarded.add(task)


def _read(reader: int) -> None:
    while signals := os.read(reader, 256):
        if signal.SIGINT in signals and signal.getsignal(signal.SIGINT) is signal.default_int_handler:
            with _lock:
                tasks = list(_guarded)
            time.sleep(PATIENCE)
            while tasks:
                tasks.pop().interrupt()


def _forget() -> None:
    """A child's signals are not its parent's."""
    global _pipe, _lock
    _lock = threading.Lock()
    _guarded.clear()
    if _pipe is not None:
        if (current := signal.set_wakeup_fd(-1)) != _pipe[1]:
            signal.set_wakeup_fd(current)
        for descriptor in _pipe:
            os.close(descriptor)
        _pipe = None


os.register_at_fork(after_in_child=_forget)
