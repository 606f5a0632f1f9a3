"""Rank 1 of 2. It ends without destroying its group, amid calls that rank 0 never makes."""

import os
import sys
import threading
import time
import warnings

import torch
import torch.distributed as dist
import weftlink

warnings.simplefilter("ignore")
dist.init_process_group("weftlink", sys.argv[1], rank=1, world_size=2)
dist.all_reduce(torch.tensor(2))


def receive() -> None:
    try:
        dist.recv(torch.zeros(1), 0)
    except weftlink.Error:
        pass


threading.Thread(target=receive, daemon=True).start()
dist.irecv(torch.zeros(3, 3).T, 0)
dist.isend(torch.zeros(1 << 22), 0)
dist.all_reduce(torch.zeros(5), async_op=True).get_future().then(lambda _: time.sleep(0.1))
if os.fork() == 0:
    try:
        dist.barrier()
    except weftlink.Forked:
        sys.exit(0)
    sys.exit(1)
assert os.wait()[1] == 0
print("the end")
