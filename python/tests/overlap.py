"""Calls that do not block. Ranks take turns through the store, which moves no Weftlink call along."""

import ctypes
import gc
import threading
import time
from collections.abc import Callable

import torch
import torch.distributed as dist
from ranks import IS_LONG, TIMEOUT, Case
from torch.multiprocessing.reductions import StorageWeakRef

LARGE = 1 << 20


def until(is_so: Callable[[], object]) -> None:
    deadline = time.monotonic() + TIMEOUT.total_seconds()
    while not is_so():
        assert time.monotonic() < deadline
        time.sleep(0.001)


def resident_bytes() -> int:
    gc.collect()
    ctypes.CDLL(None).malloc_trim(0)
    with open("/proc/self/status") as status:
        return next(int(line.split()[1]) << 10 for line in status if line.startswith("RssAnon"))


class Overlap(Case):
    def after_rank_0(self, announce: bool = False) -> None:
        store = dist.group.WORLD.get_group_store()
        if self.rank != 0:
            store.wait([self.id()])
        elif announce:
            store.set(self.id(), "")

    def test_a_call_returns_at_once_and_ends_while_python_computes(self) -> None:
        self.after_rank_0()
        work = dist.all_reduce(tensor := torch.ones(LARGE), async_op=True)
        self.assertFalse(self.rank == 0 and work.is_completed())
        self.after_rank_0(announce=True)
        until(lambda: tensor.min() == self.size)
        until(work.is_completed)
        self.assertTrue(work.is_success())
        self.assertIs(work.get_future().wait()[0], tensor)

    def test_callbacks_run_unasked_and_may_wait_for_other_calls(self) -> None:
        def again(future: torch.futures.Future) -> torch.Tensor:
            return dist.all_reduce(future.value()[0], async_op=True).get_future().wait()[0]

        self.after_rank_0()
        last = dist.all_reduce(torch.ones(3, 2).T, async_op=True).get_future().then(again)
        self.after_rank_0(announce=True)
        until(last.done)
        self.assert_same(last.value(), torch.full([2, 3], self.size**2 + 0.0))

    def test_other_threads_run_while_one_waits(self) -> None:
        helper = threading.Timer(0.1, self.after_rank_0, [True])
        helper.start()
        self.after_rank_0()
        dist.all_reduce(tensor := torch.ones(1))
        helper.join()
        self.assertEqual(tensor.item(), self.size)

    def test_a_tensor_lives_until_its_transfer_ends_and_no_longer(self) -> None:
        self.after_rank_0()
        if self.rank == 0:
            dist.all_reduce(tensor := torch.ones(LARGE), async_op=True)
            storage = StorageWeakRef(tensor.untyped_storage())
            tensor.set_()
            del tensor
            gc.collect()
            self.assertFalse(storage.expired())
            self.after_rank_0(announce=True)
            dist.barrier()
            until(lambda: dist.group.WORLD.backend(0) and storage.expired())
        else:
            dist.all_reduce(tensor := torch.ones(LARGE))
            self.assertEqual(tensor.min(), self.size)
            dist.barrier()

    def test_a_barrier_follows_the_calls_that_nobody_waits_for(self) -> None:
        for barrier in (dist.barrier, lambda: dist.barrier(async_op=True).get_future().wait()):
            tensors = [torch.full([100, 1000], at + 0.0).T if at % 2 else torch.ones(LARGE) for at in range(12)]
            expected = [tensor * self.size for tensor in tensors]
            for tensor in tensors:
                dist.all_reduce(tensor, async_op=True)
            barrier()
            self.assert_same(tensors, expected)

    def test_threads_use_groups_at_once(self) -> None:
        def add_up(group: dist.ProcessGroup) -> None:
            for index in range(50):
                work = dist.all_reduce(tensor := torch.tensor(index), group=group, async_op=True)
                (work.get_future() if index % 2 else work).wait()
                sums.append(tensor.item())

        sums: list[int] = []
        threads = [threading.Thread(target=add_up, args=[dist.new_group()]) for _ in range(3)]
        for thread in threads:
            thread.start()
        for thread in threads:
            thread.join()
        self.assertCountEqual(sums, [index * self.size for index in range(50)] * 3)


class Memory(Case):
    def test_ten_thousand_steps_leave_it_flat(self) -> None:
        def run(steps: int) -> int:
            for step in range(steps):
                dist.all_reduce(torch.ones(100))
                if IS_LONG or step % 10 == 0:
                    dist.all_reduce(torch.ones(10, 10).T, async_op=True).get_future().wait()
                    dist.isend(torch.ones(100), self.next)
                    dist.irecv(torch.ones(100)).wait()
                    dist.all_gather([torch.ones(9) for _ in self.ranks], torch.ones(9))
            return resident_bytes()

        before = run(500)
        # The least that a step could leak, one small object, would be twice this.
        self.assertLess(run(10_000) - before, 256 << 10)
