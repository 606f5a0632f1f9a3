"""Starting the jobs that the tests watch from outside."""

import contextlib
import multiprocessing
import os
import socket
import subprocess
import sys
import tempfile
from collections.abc import Callable, Iterator, Mapping, Sequence
from datetime import timedelta
from pathlib import Path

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
        os.environ.update(variables, STORE=f"file://{folder}/store")
        if timeout is not None:
            dist.init_process_group("weftlink", os.environ["STORE"], timeout, size, rank)
        body(rank)

    with tempfile.TemporaryDirectory() as folder:
        processes = [multiprocessing.get_context("fork").Process(target=run, args=[rank]) for rank in range(size)]
        try:
            for process in processes:
                process.start()
            for process in processes:
                process.join(PATIENCE)
            ended = [process.exitcode for process in processes]
        finally:
            for process in processes:
                process.kill()
    assert ended == [(statuses or {}).get(rank, 0) for rank in range(size)], f"the ranks' statuses are {ended}"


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
