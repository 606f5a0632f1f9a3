"""Times Weftlink beside Gloo, in the same two processes, and checks every result.

    python benches/pytorch/compare.py [all_reduce] [ddp] [ctrl_c]

The backends take turns for several rounds. A time is the median of the rounds' means, on the slower rank.
"""

import os
import signal
import statistics
import sys
import tempfile
import threading
import time
from collections.abc import Callable
from functools import partial

import torch
import torch.distributed as dist
import torch.multiprocessing
import weftlink  # noqa: F401
from torch import nn
from torch.nn.parallel import DistributedDataParallel

RANKS, ROUNDS, SECONDS_PER_TURN = 2, 7, 0.1
SIZES = {"8 B": 8, "4 KiB": 4 << 10, "64 KiB": 64 << 10, "1 MiB": 1 << 20, "4 MiB": 4 << 20, "25 MiB": 25 << 20}
# The width of each of four layers, and the rows of a rank's batch.
MODELS = {"DDP, bound by communication": (2048, 1), "DDP, bound by compute": (512, 2048)}

Groups = dict[str, dist.ProcessGroup]
Step = Callable[[], object]


def slowest(seconds: float) -> float:
    dist.all_reduce(greatest := torch.tensor(seconds, dtype=torch.float64), dist.ReduceOp.MAX)
    return float(greatest)


def mean_time(step: Step, count: int) -> float:
    dist.barrier()
    step()
    began = time.perf_counter()
    for _ in range(count):
        step()
    return slowest((time.perf_counter() - began) / count)


def race(title: str, steps: dict[str, Step], count: int | None = None) -> None:
    counts = {name: count or max(3, int(SECONDS_PER_TURN / mean_time(step, 5))) for name, step in steps.items()}
    rounds = [{name: mean_time(step, counts[name]) for name, step in steps.items()} for _ in range(ROUNDS)]
    times = {name: statistics.median(one[name] for one in rounds) for name in steps}
    cells = [f"{name} {it * 1e6:9.1f} µs ({times['gloo'] / it:6.2f}×)" for name, it in times.items()]
    if dist.get_rank() == 0:
        print(f"{title:28}", *cells, sep="  ", flush=True)


def all_reduce(groups: Groups) -> None:
    for title, size in SIZES.items():
        tensor, own = torch.zeros(size // 4), torch.arange(size // 4) % 1000.0
        race(title, {name: partial(dist.all_reduce, tensor, group=group) for name, group in groups.items()})
        assert not tensor.any()
        for group in groups.values():
            dist.all_reduce(tensor.copy_(own + dist.get_rank()), group=group)
            assert torch.equal(tensor, RANKS * own + sum(range(RANKS)))


def training(group: dist.ProcessGroup, width: int, rows: int) -> tuple[nn.Module, Step]:
    torch.manual_seed(0)
    layers = nn.Sequential(*(part for _ in range(4) for part in (nn.Linear(width, width), nn.ReLU())))
    model, optimiser = DistributedDataParallel(layers, process_group=group), torch.optim.SGD(layers.parameters(), 0.01)
    batch = torch.randn(RANKS, rows, width)[dist.get_rank()]

    def step() -> None:
        optimiser.zero_grad()
        (model(batch) - 1).square().mean().backward()
        optimiser.step()

    # DDP makes its buckets again after the first.
    step()
    return layers, step


def ddp(groups: Groups) -> None:
    for title, shape in MODELS.items():
        trained = {name: training(group, *shape) for name, group in groups.items()}
        race(title, {name: step for name, (_, step) in trained.items()}, count=3)
        for model, _ in trained.values():
            torch.testing.assert_close(model.state_dict(), trained["gloo"][0].state_dict())


def time_to_interrupt(title: str, call: Step) -> None:
    timer, began = threading.Timer(0.5, os.kill, [os.getpid(), signal.SIGINT]), time.perf_counter()
    timer.start()
    try:
        call()
    except (KeyboardInterrupt, RuntimeError):
        print(f"Ctrl-C ends {title} after {(time.perf_counter() - began - timer.interval) * 1e3:.0f} ms", flush=True)


def ctrl_c(groups: Groups) -> None:
    signal.signal(signal.SIGINT, signal.default_int_handler)
    small, large, buckets = (dist.new_group(backend="weftlink") for _ in range(3))
    _, step = training(buckets, 8, 1)
    step()
    dist.barrier(groups["gloo"])
    if dist.get_rank() == 0:
        time_to_interrupt("a small all_reduce", lambda: dist.all_reduce(torch.ones(1), group=small))
        time_to_interrupt("DDP's backward pass", step)
        time_to_interrupt("a large send", lambda: dist.send(torch.ones(1 << 22), 1, large))
    dist.barrier(groups["gloo"])


PARTS = {"all_reduce": all_reduce, "ddp": ddp, "ctrl_c": ctrl_c}


def run(rank: int, folder: str, parts: list[str]) -> None:
    torch.set_num_threads(1)
    dist.init_process_group("gloo", f"file://{folder}/store", rank=rank, world_size=RANKS)
    groups = {"gloo": dist.group.WORLD}
    for backend in ("shm", "tcp"):
        os.environ["WEFTLINK_BACKEND"] = backend
        groups[backend] = dist.new_group(backend="weftlink")
        assert groups[backend].backend(1 - rank) == backend
    for part in parts:
        PARTS[part](groups)
    dist.destroy_process_group()


if __name__ == "__main__":
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    print("PyTorch", torch.__version__, flush=True)
    with tempfile.TemporaryDirectory() as store:
        torch.multiprocessing.start_processes(run, (store, sys.argv[1:] or list(PARTS)), RANKS, start_method="fork")
