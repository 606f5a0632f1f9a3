"""Calls that do not block, and the threads that finish them when nobody waits."""

import itertools
import threading
import time
from collections import deque
from collections.abc import Callable, Sequence

from . import _native
from ._errors import Error
from ._exit import close_at_exit

# How long the exit waits for a callback of the user's to return.
CALLBACK_GRACE = 5.0


class Couriers:
    """The threads that run a job's callbacks. One is always free, since a callback may wait for another's."""

    def __init__(self, communicator: _native.Communicator) -> None:
        self._completions = communicator.completions()
        self._lock = threading.Condition()
        self._threads = self._busy = 0
        self._is_exiting = False
        close_at_exit(self)

    def hire(self) -> None:
        with self._lock:
            if self._threads == self._busy and not self._is_exiting:
                threading.Thread(target=self._run, name="weftlink-callbacks", daemon=True).start()
                self._threads += 1

    def _run(self) -> None:
        while (callback := self._completions.next()) is not None:
            with self._lock:
                if self._is_exiting:
                    return
                self._busy += 1
            try:
                self.hire()
                callback()
                del callback
            finally:
                with self._lock:
                    self._busy -= 1
                    self._lock.notify_all()

    def close(self) -> None:
        """A thread that is inside PyTorch when the interpreter ends would abort the process."""
        with self._lock:
            self._is_exiting = True
            self._lock.wait_for(lambda: self._busy == 0, CALLBACK_GRACE)


class Task:
    """Some requests, and the steps that follow them. A step may add more of either.

    Whichever thread finds the requests done runs the next step: one that waits or asks, or else a courier.
    """

    def __init__(self, couriers: Couriers) -> None:
        self.requests: list[_native.Request] = []
        self.steps: deque[Callable[[], object]] = deque()
        self.error: Exception | None = None
        self.has_ended = False
        self._couriers = couriers
        self._listeners: list[Callable[[], object]] = []
        self._is_watched = False
        self._lock = threading.RLock()

    def wait(self, timeout: float | None = None) -> None:
        """Returns once the listeners have run too. However it ends, nothing touches the buffers afterwards."""
        deadline = None if timeout is None else time.monotonic() + timeout
        try:
            while not self._advance():
                for request in list(self.requests):
                    request.wait(timeout)
                    timeout = None if deadline is None else max(deadline - time.monotonic(), 0)
        except BaseException as error:
            self.error = self.error or (error if isinstance(error, Exception) else None)
            self.cancel()
            raise
        if self.error is not None:
            raise self.error

    def is_done(self) -> bool:
        return self.has_ended or self._advance()

    def cancel(self) -> None:
        for request in list(self.requests):
            request.cancel()
        self._advance()

    def interrupt(self) -> None:
        """Cancels one that is watched. The couriers do the rest, so this thread runs nothing of the user's."""
        if unfinished := [request for request in list(self.requests) if not request.is_done()]:
            self.error = self.error or Error("the call was interrupted by Ctrl-C")
        for request in unfinished:
            request.cancel()

    def watch(self, listener: Callable[[], object] | None = None) -> None:
        """Has it end by itself, within its timeout, and then call `listener`."""
        with self._lock:
            if listener is not None:
                self._listeners.append(listener)
            self._is_watched = True
            self._advance()

    def release(self) -> None:
        """Lets go of the buffers, for it has ended."""

    def _advance(self) -> bool:
        with self._lock:
            while not self.has_ended:
                if (unfinished := self._first_unfinished()) is not None:
                    if self._is_watched:
                        self._couriers.hire()
                        unfinished.watch(self._advance)
                    return False
                if self.error is None and self.steps:
                    self._attempt(self.steps.popleft())
                else:
                    self.steps.clear()
                    self.release()
                    self.has_ended = True
            while self._listeners:
                self._listeners.pop(0)()
            return True

    def _first_unfinished(self) -> _native.Request | None:
        while self.requests:
            request = self.requests[0]
            if self.error is not None:
                request.cancel()
            if not request.is_done():
                return request
            del self.requests[0]
            self._attempt(request.wait, None)
        return None

    def _attempt(self, action: Callable[..., object], *arguments: object) -> None:
        try:
            action(*arguments)
        except Exception as error:
            self.error = self.error or error


class Several:
    """Tasks that are waited for as one. There is at least one."""

    def __init__(self, tasks: Sequence[Task]) -> None:
        self._tasks = tasks

    @property
    def error(self) -> Exception | None:
        return next((task.error for task in self._tasks if task.error is not None), None)

    def wait(self, timeout: float | None = None) -> None:
        began = time.monotonic()
        try:
            for task in self._tasks:
                task.wait(None if timeout is None else max(began + timeout - time.monotonic(), 0))
        except BaseException:
            for task in self._tasks:
                task.cancel()
            raise

    def is_done(self) -> bool:
        return all(task.is_done() for task in self._tasks)

    def interrupt(self) -> None:
        for task in self._tasks:
            task.interrupt()

    def watch(self, listener: Callable[[], object]) -> None:
        ended, count = itertools.count(1), len(self._tasks)
        for task in self._tasks:
            task.watch(lambda: listener() if next(ended) == count else None)
