"""What the tests that every rank runs have in common. As a program, it runs the named modules on one rank.

torchrun --standalone --nproc-per-node 3 ranks.py calls training
"""

import io
import os
import sys
import unittest
import warnings
from collections.abc import Sequence
from datetime import timedelta

import torch
import torch.distributed as dist
import weftlink.torch
from torch import Tensor

IS_LONG = os.environ.get("WEFTLINK_TEST_LONG", "0") != "0"
TIMEOUT = timedelta(seconds=120)


def values(seed: int, shape: Sequence[int], dtype: torch.dtype = torch.float32) -> Tensor:
    """Any rank can make any other's. They are so small that sums and products are exact in every type."""
    generator = torch.Generator().manual_seed(seed)
    lowest = -2 if dtype.is_signed else 0
    real, imaginary = (torch.randint(lowest, 3, tuple(shape), generator=generator, device="cpu") for _ in range(2))
    return (real + 1j * imaginary if dtype.is_complex else real).to(torch.get_default_device(), dtype)


class Case(unittest.TestCase):
    def setUp(self) -> None:
        self.rank, self.size = dist.get_rank(), dist.get_world_size()
        self.ranks = range(self.size)
        self.next, self.previous = (self.rank + 1) % self.size, (self.rank - 1) % self.size

    def assert_same(self, got: Tensor | Sequence[Tensor], expected: Tensor | Sequence[Tensor]) -> None:
        if not isinstance(got, Tensor):
            for pair in zip(got, expected, strict=True):
                self.assert_same(*pair)
            return
        assert isinstance(expected, Tensor)
        self.assertEqual((got.dtype, got.shape), (expected.dtype, expected.shape))
        wide = torch.complex128 if got.is_complex() else torch.float64
        if not torch.equal(got.to(wide), expected.to(wide)):
            self.fail(f"got {got}, and not {expected}")

    def bytes_sent(self) -> int:
        return sum(dist.group.WORLD._native.bytes_sent(rank) for rank in self.ranks if rank != self.rank)


def run_modules(names: Sequence[str]) -> None:
    warnings.simplefilter("ignore", FutureWarning)
    if expected := os.environ.get("WEFTLINK_BACKEND"):
        assert isinstance(dist.group.WORLD, weftlink.torch.ProcessGroup)
        assert dist.group.WORLD.backend((dist.get_rank() + 1) % dist.get_world_size()) == expected
    report = io.StringIO()
    tests = unittest.defaultTestLoader.loadTestsFromNames(names)
    result = unittest.TextTestRunner(report, verbosity=2, failfast=True, warnings="ignore").run(tests)
    if not result.wasSuccessful() or result.testsRun == 0:
        sys.exit(f"rank {dist.get_rank()}:\n{report.getvalue()}")
    print(f"rank {dist.get_rank()} passed {result.testsRun} tests\n", end="", flush=True)


if __name__ == "__main__":
    dist.init_process_group("weftlink", timeout=TIMEOUT)
    run_modules(sys.argv[1:])
    dist.destroy_process_group()
