"""Deaths, timeouts, mismatches and Ctrl-C."""

import os
import signal
import threading
import time
import unittest
from collections.abc import Callable
from datetime import timedelta
from functools import partial

import torch
import torch.distributed as dist
import weftlink
from jobs import fork_ranks
from ranks import IS_LONG, TIMEOUT
from torch.distributed.algorithms.ddp_comm_hooks.default_hooks import allreduce_hook
from torch.nn.parallel import DistributedDataParallel
from weftlink.torch import Dispatcher

Prepare = Callable[[dist.ProcessGroup], Callable[[], object]]
BRIEF = timedelta(seconds=1)


def backward(group: dist.ProcessGroup, *, has_hook: bool = False, **options: object) -> Callable[[], object]:
    model = DistributedDataParallel(torch.nn.Linear(3, 3), process_group=group, **options)
    if has_hook:
        model.register_comm_hook(group, allreduce_hook)
    return lambda: model(torch.ones(3)).sum().backward()


def dispatch(group: dist.ProcessGroup) -> Callable[[], object]:
    dispatcher = Dispatcher(3, 1, 1, torch.float32, group)
    return lambda: dispatcher.dispatch(torch.ones(1, 1), torch.tensor([[0]]), torch.ones(1, 1))


# Each makes, on every rank, a call that would block without rank 1.
BLOCKING: dict[str, Prepare] = {
    "all_reduce": lambda group: lambda: dist.all_reduce(torch.ones(3), group=group),
    "work": lambda group: lambda: dist.all_reduce(torch.ones(1 << 20), group=group, async_op=True).wait(),
    "future": lambda group: lambda: dist.barrier(group, async_op=True).get_future().wait(),
    "send": lambda group: lambda: dist.send(torch.ones(1 << 22), 1, group),
    "recv": lambda group: lambda: dist.recv(torch.ones(1), 1, group),
    "backward": backward,
    "backward with a hook": lambda group: backward(group, has_hook=True),
    "backward of a static graph": lambda group: backward(group, static_graph=True),
}


def stay_away(rank: int, key: str) -> None:
    """Rank 1 makes no call until the others have been here."""
    store = dist.group.WORLD.get_group_store()
    store.set(f"{key}/{rank}", "")
    store.wait([f"{key}/{other}" for other in range(dist.get_world_size())])


class Faults(unittest.TestCase):
    def test_a_death_is_named(self) -> None:
        def body(rank: int) -> None:
            calls = {name: prepare(dist.new_group()) for name, prepare in {**BLOCKING, "dispatch": dispatch}.items()}
            stay_away(rank, "ready")
            if rank == 1:
                time.sleep(0.2)
                os.kill(os.getpid(), signal.SIGKILL)
            # The first is under way when it dies.
            for name in ["backward", *(name for name in calls if name != "backward")]:
                self.assertRaisesRegex(RuntimeError, "rank 1 is gone", calls[name])
            with self.assertRaises(weftlink.PeerLost) as caught:
                dist.barrier()
            self.assertEqual(caught.exception.ranks, (1,))
            dist.destroy_process_group()

        for backend in ("shm", "tcp"):
            fork_ranks(3, body, statuses={1: -signal.SIGKILL}, WEFTLINK_BACKEND=backend)

    def test_a_timeout_names_the_rank(self) -> None:
        def body(rank: int, name: str) -> None:
            call = BLOCKING[name](group := dist.new_group())
            group.set_timeout(BRIEF)
            if rank != 1:
                self.assertRaisesRegex(RuntimeError, "timed out after 1s waiting for .*rank 1", call)
            stay_away(rank, name)

        for name in BLOCKING if IS_LONG else ["all_reduce", "backward"]:
            with self.subTest(name):
                fork_ranks(2, partial(body, name=name))

    def test_every_way_to_give_a_timeout(self) -> None:
        def body(rank: int) -> None:
            groups, brief = [dist.new_group() for _ in range(2)], timedelta(seconds=0.2)
            calls: list[Callable[[], object]] = [
                lambda: dist.irecv(torch.ones(1), 1).wait(brief),
                lambda: groups[0].monitored_barrier(timedelta(0)),
                lambda: groups[1].allreduce(torch.ones(1), timeout=brief).wait(),
                lambda: dist.new_group(timeout=brief),
            ]
            for at, call in enumerate(calls):
                if rank == 0:
                    with self.assertRaises(weftlink.Timeout) as caught:
                        call()
                    self.assertEqual(caught.exception.ranks, (1,))
                stay_away(rank, str(at))

        fork_ranks(2, body)

    def test_a_mismatch_shows_both_calls(self) -> None:
        def body(rank: int) -> None:
            def refuse(texts: list[str], call: Callable[[dist.ProcessGroup], object]) -> None:
                group = dist.new_group()
                with self.assertRaises(RuntimeError) as caught:
                    call(group)
                    dist.barrier(group)
                    dist.barrier(group)
                for text in texts:
                    self.assertIn(text, str(caught.exception))

            ones, dtype = torch.ones(4), [torch.float32, torch.int32][rank]
            refuse(["of 3 f32", "of 4 f32"], lambda it: dist.all_reduce(torch.ones(3 + rank), group=it))
            refuse(["f32", "i32"], lambda it: dist.all_reduce(ones.to(dtype), group=it, async_op=True).wait())
            refuse(["allreduce", "barrier"], lambda it: dist.all_reduce(ones, group=it) if rank else dist.barrier(it))
            refuse(["(3,)", "(4,)"], lambda it: dist.all_reduce(torch.ones(3 + rank).to_sparse(), group=it))
            refuse(["of 12 f32", "of 4 f32"], lambda it: _backward_or(it, rank, ones))
            for sent, room in [(3, 2), (1, 2), (0, 2), (2, 0)]:
                splits = [[1, sent], [1, 1]][rank], [[1, 1], [room, 1]][rank]
                output, input = torch.ones(sum(splits[1])), torch.ones(sum(splits[0]))
                refuse(["alltoall"], partial(dist.all_to_all_single, output, input, splits[1], splits[0]))
            for length in (3, 5):
                if rank == 1:
                    dist.send(torch.ones(length), 0, tag=length)
                else:
                    with self.assertRaisesRegex(weftlink.Mismatch, f"{4 * length} bytes"):
                        dist.recv(ones, 1, tag=length)
            dist.all_reduce(ones := torch.ones(1))
            self.assertEqual(ones.item(), 2)

        fork_ranks(2, body)

    def test_ctrl_c_ends_a_blocked_call(self) -> None:
        def interrupt(call: Callable[[], object]) -> None:
            timer = threading.Timer(0.1, os.kill, [os.getpid(), signal.SIGINT])
            with self.assertRaises((KeyboardInterrupt, RuntimeError)) as caught:
                try:
                    timer.start()
                    call()
                finally:
                    timer.join()
            # A future fails first. The interrupt follows, unless PyTorch loses it while it words that error.
            self.assertTrue(isinstance(caught.exception, KeyboardInterrupt) or "Ctrl-C" in str(caught.exception))
            # Unless the signal had ended it, the call would have lasted for the group's timeout.
            self.assertLess(time.monotonic() - began, TIMEOUT.total_seconds() / 2)

        def body(rank: int) -> None:
            signal.signal(signal.SIGINT, signal.default_int_handler)
            prepares: dict[str, Prepare] = {**BLOCKING, "dispatch": dispatch, "new_group": lambda _: dist.new_group}
            calls = {name: prepare(dist.new_group(timeout=TIMEOUT)) for name, prepare in prepares.items()}
            # A large message to a rank that does not answer costs their link.
            for name in sorted(calls, key=lambda name: name in ("work", "send"))[:-1]:
                if rank == 0:
                    interrupt(calls[name])
            stay_away(rank, "done")

        def start_alone(rank: int) -> None:
            signal.signal(signal.SIGINT, signal.default_int_handler)
            interrupt(lambda: dist.init_process_group("weftlink", os.environ["STORE"], TIMEOUT, 2, 0))

        began = time.monotonic()
        fork_ranks(2, body)
        fork_ranks(1, start_alone, timeout=None)

    def test_an_abort_fails_the_other_ranks(self) -> None:
        def body(rank: int) -> None:
            dist.barrier()
            stay_away(rank, "ready")
            if rank == 1:
                dist.distributed_c10d._abort_process_group()
            else:
                self.assertRaisesRegex(weftlink.Abandoned, "rank 1.*aborted", dist.barrier)

        fork_ranks(2, body)


def _backward_or(group: dist.ProcessGroup, rank: int, tensor: torch.Tensor) -> None:
    call = backward(group)
    if rank == 0:
        call()
    else:
        dist.all_reduce(tensor, group=group)
