"""The ways in which a group comes to be, and the ways in which a process ends."""

import os
import sys
import tempfile
import unittest
from datetime import timedelta
from importlib.metadata import entry_points

import torch
import torch.distributed as dist
import torch.multiprocessing
import weftlink
from jobs import fork_ranks, held_port, output_of
from overlap import until
from ranks import IS_LONG, TIMEOUT

ALONE = "dist.init_process_group('weftlink', store=dist.HashStore(), rank=0, world_size=1); print(dist.get_backend())"


def check_sum() -> None:
    dist.all_reduce(tensor := torch.tensor(dist.get_rank() + 1))
    assert tensor.item() == sum(range(dist.get_world_size() + 1))


def join(rank: int, method: str) -> None:
    dist.init_process_group("weftlink", method, TIMEOUT, 2, rank)
    check_sum()
    dist.destroy_process_group()


class Start(unittest.TestCase):
    def test_spawn_with_a_tcp_store(self) -> None:
        with held_port() as port:
            how = "spawn" if IS_LONG else "fork"
            torch.multiprocessing.start_processes(join, (f"tcp://127.0.0.1:{port}",), 2, start_method=how)

    def test_a_store_is_used_again_also_after_a_failed_start(self) -> None:
        def body(rank: int) -> None:
            store = dist.FileStore(os.environ["STORE"].removeprefix("file://"))
            for absent in range(3):
                if rank != absent:
                    with self.assertRaisesRegex(weftlink.Timeout, f"rank {absent}"):
                        brief = timedelta(seconds=0.2)
                        dist.init_process_group("weftlink", store=store, rank=rank, world_size=3, timeout=brief)
                    # PyTorch would give the next attempt another name.
                    dist.distributed_c10d._world.group_count = 0
                store.set(f"{absent}/{rank}", "")
                store.wait([f"{absent}/{other}" for other in range(3)])
                dist.init_process_group("weftlink", store=store, rank=rank, world_size=3, timeout=TIMEOUT)
                check_sum()
                dist.destroy_process_group()

        fork_ranks(3, body, timeout=None)

    def test_beside_gloo(self) -> None:
        def body(rank: int) -> None:
            dist.init_process_group("gloo", os.environ["STORE"], TIMEOUT, 3, rank)
            group = dist.new_group([1, 2], backend="weftlink")
            if rank > 0:
                dist.all_reduce(tensor := torch.tensor(rank), group=group)
                self.assertEqual((tensor.item(), group.name()), (3, "weftlink"))
            check_sum()

        fork_ranks(3, body, timeout=None, GLOO_SOCKET_IFNAME="lo")

    def test_the_import_may_come_first_and_leaves_pytorch_alone(self) -> None:
        first = "import sys, weftlink; assert 'torch' not in sys.modules; import torch.distributed as dist"
        is_known = "assert 'WEFTLINK' in dist.Backend._plugins"
        self.assertIn("weftlink", output_of([sys.executable, "-c", f"{first}; {is_known}; {ALONE}"]))

    @unittest.skipUnless(IS_LONG, "only the long run installs a wheel")
    def test_an_installed_wheel_needs_no_import_where_pytorch_has_the_entry_point(self) -> None:
        [ours] = entry_points(group="torch.distributed.backends", name="weftlink")
        self.assertTrue(callable(ours.load()))
        if torch.__version__ >= "2.14":
            self.assertIn("weftlink", output_of([sys.executable, "-c", f"import torch.distributed as dist; {ALONE}"]))

    def test_the_interpreter_exits_whatever_is_unfinished(self) -> None:
        def body(rank: int) -> None:
            if rank == 1:
                output = output_of([sys.executable, "exiting.py", f"file://{folder}/store"])
                self.assertEqual(output, "the end\n")
                open(f"{folder}/ended", "w").close()
                return
            dist.init_process_group("weftlink", f"file://{folder}/store", TIMEOUT, 2, 0)
            check_sum()
            until(lambda: os.path.exists(f"{folder}/ended"))
            self.assertRaisesRegex(weftlink.Error, "rank 1", dist.barrier)

        with tempfile.TemporaryDirectory() as folder:
            fork_ranks(2, body, timeout=None)
