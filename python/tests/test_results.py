"""Whole jobs whose ranks check their own results."""

import ctypes
import itertools
import os
import sys
import tempfile
import unittest
from pathlib import Path

import torch
import torch.distributed as dist
from jobs import HERE, fork_ranks, held_port, output_of, torchrun
from ranks import IS_LONG, TIMEOUT, run_modules

EVERYTHING = ["calls", "overlap.Overlap", "training", "tensors"]


class Results(unittest.TestCase):
    def test_under_torchrun(self) -> None:
        for size, backend in itertools.product([2, 3, 4], ["shm", "tcp"]) if IS_LONG else [(2, "shm")]:
            with self.subTest(size=size, backend=backend):
                modules = EVERYTHING if IS_LONG else ["calls"]
                self.assertEqual(torchrun(size, "ranks.py", *modules, WEFTLINK_BACKEND=backend).count("passed"), size)

    def test_the_layers_above_on_tcp(self) -> None:
        # Imported once, and not by each rank.
        unittest.defaultTestLoader.loadTestsFromNames(EVERYTHING)
        fork_ranks(3, lambda _: run_modules(EVERYTHING[1:]), WEFTLINK_BACKEND="tcp")

    def test_on_libfabric(self) -> None:
        modules = ["calls.Messages", "calls.Collectives.test_uneven_blocks", "overlap.Overlap"]
        if IS_LONG:
            output = torchrun(3, "ranks.py", *EVERYTHING, WEFTLINK_BACKEND="ofi", FI_PROVIDER="tcp")
            self.assertEqual(output.count("passed"), 3)
        fork_ranks(2, lambda _: run_modules(modules), WEFTLINK_BACKEND="ofi", FI_PROVIDER="tcp")

    def test_memory(self) -> None:
        # On a busy machine, each step of two ranks waits for a time slice.
        fork_ranks(2 if IS_LONG else 1, lambda _: run_modules(["overlap.Memory"]))

    def test_device_memory(self) -> None:
        with tempfile.TemporaryDirectory() as folder:
            library, source = f"{folder}/libcuda.so.1", HERE / "../../tests/stand-ins/gpu/cuda.c"
            output_of(["cc", "-shared", "-fPIC", "-pthread", "-Wl,-soname,libcuda.so.1", "-o", library, source])
            fork_ranks(3, lambda _: run_modules(["device"]), STAND_IN_CUDA=library)

    def test_calls_show_in_a_trace(self) -> None:
        def body(rank: int) -> None:
            os.environ["WEFTLINK_RANK"] = str(rank)
            dist.init_process_group("weftlink", os.environ["STORE"], TIMEOUT, 2, rank)
            dist.all_reduce(torch.ones(1000))
            dist.broadcast(torch.ones(77), 0, async_op=True).wait()
            ctypes.CDLL(None).fflush(None)
            lines = Path(f"{folder}/log.{rank}").read_text().splitlines()
            self.assertLessEqual({("allreduce", "4000"), ("broadcast", "308")}, {(*it.split()[2:],) for it in lines})

        with tempfile.TemporaryDirectory() as folder:
            tool, source = f"{folder}/tool.so", HERE / "../../tests/tracing/nvtx_tool.c"
            output_of(["cc", "-shared", "-fPIC", "-I", os.environ["NVTX_HEADERS"], "-o", tool, source])
            fork_ranks(2, body, timeout=None, NVTX_INJECTION64_PATH=tool, NVTX_LOG=f"{folder}/log")

    def test_arrays_without_pytorch(self) -> None:
        def rank_of_job(rank: int) -> None:
            place = {"WEFTLINK_RANK": str(rank), "WEFTLINK_SIZE": "3", "WEFTLINK_ROOT": f"127.0.0.1:{port}"}
            self.assertIn("passed", output_of([sys.executable, "arrays.py"], **place))

        with held_port() as port:
            fork_ranks(3, rank_of_job, timeout=None)

    def test_the_example_learns(self) -> None:
        import train

        def learn(rank: int) -> None:
            first, *_, last = train.train(steps=60 if IS_LONG else 8)
            self.assertLess(last, first * (0.7 if IS_LONG else 0.95))

        fork_ranks(2, learn)
        if IS_LONG:
            self.assertIn("loss", torchrun(2, train.__file__, "--steps", 5))
