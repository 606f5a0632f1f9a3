"""What an NVTX tool receives."""

import unittest
from collections import Counter
from pathlib import Path

from support import JOB, PREFIX, events, launch, new_path, run, traced


class Nvtx(unittest.TestCase):
    def calls(self, log: Path, rank: int) -> tuple[list[tuple[str, int]], list[tuple[str, int]]]:
        """A rank's ranges, which must be balanced, and its marks: the name and payload of each."""
        first, *lines = Path(f"{log}.{rank}").read_text().splitlines()
        self.assertEqual(first, "domain weftlink")
        ranges, marks, unended = [], [], set[str]()
        for call, number, *rest in map(str.split, lines):
            if call == "end":
                unended.remove(number)
            elif call == "start":
                unended.add(number)
                ranges.append((rest[0], int(rest[1])))
            else:
                marks.append((rest[0], int(rest[1])))
        self.assertEqual(unended, set())
        return ranges, marks

    def test_ranges_are_balanced_and_carry_sizes(self) -> None:
        for backend in "shm", "tcp":
            log = new_path("log")
            run(*launch(2, backend, JOB, "mixed"), NVTX_INJECTION64_PATH=f"{PREFIX}/nvtx_tool.so", NVTX_LOG=str(log))
            (sender, steps), (receiver, arrivals) = self.calls(log, 0), self.calls(log, 1)
            self.assertEqual(sender[:43], [("send", size) for size in [8, 100_000, 3 << 20] + [100_000] * 40])
            self.assertEqual(receiver[:3], [("recv", 3 << 20)] * 3)
            collectives = [("barrier", 0), ("allreduce", 8), ("allreduce", 1 << 20), ("broadcast", 1000)]
            self.assertEqual([call for call in sender if call[0] not in ("send", "recv")][:4], collectives)
            self.assertIn(("eager_send_start", 8), steps)
            self.assertIn(("recv_match", 100_000), arrivals)

    def test_it_gets_what_lttng_gets(self) -> None:
        folder, log = new_path(), new_path("log")
        tool = {"NVTX_INJECTION64_PATH": f"{PREFIX}/nvtx_tool.so", "NVTX_LOG": str(log)}
        run(*traced(folder), *launch(2, "shm", JOB, "mixed"), status=0, **tool)
        ranges, marks = self.calls(log, 1)
        names = Counter(event.name for event in events(folder) if event.rank == 1)
        self.assertEqual(len(ranges), sum(count for name, count in names.items() if name.endswith("_begin")))
        steps = {name: count for name, count in names.items() if not name.endswith(("_begin", "_end"))}
        self.assertEqual(Counter(name for name, _ in marks), steps)
