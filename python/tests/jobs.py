"""Starting the jobs that the tests watch from outside."""

import contextlib
import faulthandler
import multiprocessing
import os
import socket
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from datetime import timedelta
from pathlib import Path

# DDP and the optimisers import it, which would take every forked rank some seconds.
import torch._dynamo  # noqa: F401
import torch.distributed as dist
from ranks import TIMEOUT

HERE = Path(__file__).parent
PATIENCE = 600


def fork_ranks(
    size: int,
    body: Callable[[int], object],
    *,
    statuses: Mapping[int, int] | None = None,
    timeout: timedelta | None = TIMEOUT,
    **variables: str,
) -> None:
    """Forking spares each rank the import of PyTorch. With no `timeout`, `body` has to make the group."""

    def run(rank: int) -> None:
        faulthandler.dump_traceback_later(PATIENCE, exit=True)
        os.environ.update(variables, STORE=f"file://{folder}/store")
        if timeout is not None:
            dist.init_process_group("weftlink", os.environ["STORE"], timeout, size, rank)
        body(rank)

    expected = [(statuses or {}).get(rank, 0) for rank in range(size)]
    with tempfile.TemporaryDirectory() as folder:
        processes = [multiprocessing.get_context("fork").Process(target=run, args=[rank]) for rank in range(size)]
        try:
            for process in processes:
                process.start()
            # The others may wait for long for one that has failed.
            while (ended := [it.exitcode for it in processes]) != expected:
                if any(status not in (None, wanted) for status, wanted in zip(ended, expected, strict=True)):
                    raise AssertionError(f"the ranks' statuses are {ended}")
                time.sleep(0.01)
        finally:
            for process in processes:
                process.kill()


def output_of(command: Sequence[object], **variables: str) -> str:
    ended = subprocess.run(
        list(map(str, command)),
        env={**os.environ, **variables},
        cwd=HERE,
        text=True,
        timeout=PATIENCE,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
    )
    assert ended.returncode == 0, f"status {ended.returncode}:\n{ended.stdout}"
    return ended.stdout


def torchrun(size: int, *program: object, **variables: str) -> str:
    launcher = [Path(sys.executable).with_name("torchrun"), "--nproc-per-node", size, "--local-addr", "127.0.0.1"]
    return output_of([*launcher, "--rdzv-backend", "c10d", "--rdzv-endpoint", "127.0.0.1:0", *program], **variables)


@contextlib.contextmanager
def held_port() -> Iterator[int]:
    """A port that a rank can listen on, and that the kernel gives to nobody else meanwhile."""
    with socket.socket() as holder:
        holder.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        holder.bind(("127.0.0.1", 0))
        yield holder.getsockname()[1]
