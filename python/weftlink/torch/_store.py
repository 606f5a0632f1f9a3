"""An allgather through PyTorch's store.

A store outlives a group: one that is made again, or after a restart, finds its keys already set, perhaps by
ranks that died half way. So nothing counts unless it quotes a fresh random word from whoever reads it.
"""

import secrets
import time
from collections.abc import Callable

import torch.distributed as dist

from .._errors import Timeout

# The number is the version of these keys and their values.
PREFIX = "weftlink-1"
WORD_BYTES = 16
LONGEST_NAP = 0.05
MOST_NAMED = 16


class StoreAllgather:
    def __init__(self, store: dist.Store, rank: int, size: int, timeout: float) -> None:
        self._store, self._rank, self._size, self._timeout = store, rank, size, timeout
        self._began = time.monotonic()
        self._calls = 0

    def __call__(self, mine: bytes) -> bytes:
        self._calls += 1
        invitation, word = f"{PREFIX}/{self._calls}", secrets.token_bytes(WORD_BYTES)
        gather = self._collect if self._rank == 0 else self._contribute
        shares = gather(invitation, word + mine)
        length = WORD_BYTES + len(mine)
        return b"".join(shares[start + WORD_BYTES : start + length] for start in range(0, len(shares), length))

    def _collect(self, invitation: str, share: bytes) -> bytes:
        folder = f"{PREFIX}/{share[:WORD_BYTES].hex()}"
        self._store.set(invitation, folder)
        keys = [f"{folder}/{rank}" for rank in range(1, self._size)]
        self._wait(lambda: not keys or self._store.check(keys), lambda: self._absent(folder))
        shares = b"".join([share, *(self._store.get(key) for key in keys)])
        self._store.set(f"{folder}/all", shares)
        return shares

    def _contribute(self, invitation: str, share: bytes) -> bytes:
        folder, shares = "", b""

        def has_answer() -> bool:
            nonlocal folder, shares
            if not self._store.check([invitation]):
                return False
            if (latest := self._store.get(invitation).decode()) != folder:
                folder = latest
                self._store.set(f"{folder}/{self._rank}", share)
            shares = self._store.get(f"{folder}/all") if self._store.check([f"{folder}/all"]) else b""
            return share in shares

        self._wait(has_answer, lambda: (self._absent(folder) if folder and not shares else []) or [0])
        return shares

    def _absent(self, folder: str) -> list[int]:
        return [rank for rank in range(1, self._size) if not self._store.check([f"{folder}/{rank}"])]

    def _wait(self, is_over: Callable[[], bool], absent: Callable[[], list[int]]) -> None:
        """The store's own waits do not notice Ctrl-C, and do not say who is missing."""
        began = time.monotonic()
        while not is_over():
            if time.monotonic() - self._began > self._timeout and (ranks := absent()):
                names = ", ".join(f"rank {rank}" for rank in ranks[:MOST_NAMED])
                more = f" and {len(ranks) - MOST_NAMED} more" if len(ranks) > MOST_NAMED else ""
                raise Timeout(f"timed out after {self._timeout:g}s waiting for {names}{more} to join the group", ranks)
            time.sleep(min(0.001 + (time.monotonic() - began) / 8, LONGEST_NAP))
