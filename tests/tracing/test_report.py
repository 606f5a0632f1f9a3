"""`weftlink trace report`, on the traces of real jobs."""

import json
import os
import re
import shutil
import signal
import subprocess
import unittest
from collections import Counter
from pathlib import Path
from typing import Any

from support import (
    BACKENDS,
    JOB,
    LONG,
    WEFTLINK,
    converse,
    cut_rail,
    daemon,
    events,
    finish,
    killed,
    launch,
    mixed,
    new_path,
    record,
    report,
    run,
    select,
    start,
    traced,
)

MS = 1_000_000


def text_report(*arguments: Path, status: int = 0) -> subprocess.CompletedProcess[str]:
    return run(WEFTLINK, "trace", "report", *arguments, status=status)


def copy_of(trace: Path) -> tuple[Path, Path]:
    """A copy, and the folder in it that has the files."""
    copy = Path(shutil.copytree(trace, new_path()))
    return copy, next(copy.rglob("metadata")).parent


def edit_metadata(folder: Path, pattern: bytes, replacement: bytes) -> None:
    """The replacement must be as long as what it replaces."""
    metadata = next(folder.rglob("metadata"))
    metadata.write_bytes(re.sub(pattern, replacement, metadata.read_bytes()))


class Findings(unittest.TestCase):
    def assert_rank_1_is_late(self, job: dict[str, Any]) -> None:
        late = job["late_ranks"][0]
        self.assertEqual((late["rank"], late["worst_operation"]), (1, "allreduce"))
        # A loaded machine may make it later, or hold the others back for a while too.
        self.assertTrue(450 * MS < late["total_ns"] < job["duration_ns"] < 60_000 * MS, job)

    def test_the_late_rank_is_named(self) -> None:
        trace = record(*launch(4, "shm", JOB, "late"))
        (job,) = report(trace)["jobs"]
        self.assert_rank_1_is_late(job)
        allreduce = job["collectives"][0]
        self.assertEqual((allreduce["operation"], allreduce["calls"], allreduce["max_bytes"]), ("allreduce", 3, 1024))
        self.assertAlmostEqual(allreduce["gb_per_s"], 1024 / allreduce["mean_ns"])
        self.assertEqual((job["ranks"], job["unfinished"], job["failures"]), ([0, 1, 2, 3], [], []))
        self.assertIn("Rank 1 kept the others waiting longest", text_report(trace).stdout)

    def test_hosts_are_merged_although_a_clock_is_wrong(self) -> None:
        for options in [], ["--events", "collective"]:
            hosts = new_path("hosts")
            with daemon():
                each_rank = 'exec "$0" trace --lossless -o "$HOSTS/$WEFTLINK_RANK" "$@"'
                run(*launch(3, "tcp", "sh", "-c", each_rank, WEFTLINK, *options, "--", JOB, "late"), HOSTS=str(hosts))
            # By its own clock, rank 2 is now 1,000 s later than the others.
            offset = re.search(rb"offset = (\d+);", next((hosts / "2").rglob("metadata")).read_bytes())
            assert offset
            edit_metadata(hosts / "2", offset[1], b"%d" % (int(offset[1]) + 1_000_000 * MS))
            found = report(hosts / "0", hosts / "1", hosts / "2")
            self.assert_rank_1_is_late(found["jobs"][0])
            for trace, ahead in zip(found["traces"], [0, 0, 1_000_000 * MS], strict=True):
                self.assertLessEqual(abs(trace["clock_ahead_ns"] - ahead), trace["clock_within_ns"] + MS)
            self.assertEqual(report(hosts, hosts / "1")["events"], found["events"])

    def test_the_unfinished_request_of_a_killed_rank_is_named(self) -> None:
        (job,) = report(killed())["jobs"]
        (request,) = job["unfinished"]
        expected = {"rank": 1, "operation": "recv", "peer": 0, "tag": 77, "bytes": 4096, "caller": "0xdead"}
        self.assertEqual(request | expected, request)
        self.assertIn("rank 1 is gone", job["failures"][0]["cause"])
        self.assertRegex(
            text_report(killed()).stdout, r"Never ended\n.*\n +1 .* recv: 4.00 KiB, peer 0, comm 0, tag 77"
        )

    def test_the_rank_that_never_entered_a_collective_is_named(self) -> None:
        folder = new_path()
        job = start(*traced(folder), *launch(2, "shm", JOB, "stuck"))
        converse(job, None, "stuck")
        job.send_signal(signal.SIGTERM)
        finish(job, 128 + signal.SIGTERM)
        first = report(folder)["jobs"][0]["unfinished"][0]
        self.assertEqual([first[name] for name in ("rank", "operation", "absent_ranks")], [0, "barrier", [1]])

    def test_traffic_and_queues_add_up(self) -> None:
        for backend in BACKENDS:
            trace, found = events(mixed(backend)), report(mixed(backend))
            (job,) = found["jobs"]
            sent, reported = Counter[tuple[int, int]](), Counter[tuple[int, int]]()
            for event in select(trace, "send_begin"):
                sent[event.rank, event.peer] += event.size
            for flow in job["traffic"]:
                self.assertTrue(flow["device"].startswith(backend + "/"))
                reported[flow["from"], flow["to"]] += flow["bytes"]
            self.assertEqual((found["events"], reported), (len(trace), sent))

            queued = {wait["queue"]: wait for wait in job["queued"] if (wait["from"], wait["to"]) == (0, 1)}
            entered, left = (select(trace, name, rank=0, peer=1) for name in ("queue_insert", "queue_remove"))
            self.assertEqual(queued["sender"]["total_ns"], sum(e.time for e in left) - sum(e.time for e in entered))
            self.assertGreaterEqual(queued["receiver"]["total_ns"], 40 * 20 * MS)

    def test_traffic_is_split_by_rail(self) -> None:
        (job,) = report(cut_rail())["jobs"]
        busy = {(flow["from"], flow["rail"], flow["device"]) for flow in job["traffic"] if flow["bytes"] > 100_000}
        self.assertEqual(busy, {(0, 0, "tcp/rail0"), (0, 1, "tcp/rail1")})
        self.assertEqual([failure["event"] for failure in job["failures"]], ["rail_failure"] * 2)

    def test_the_timeline_has_an_arrow_from_each_send_to_its_receive(self) -> None:
        file = new_path("timeline.json")
        report("--timeline", file, mixed("tcp"))
        inside: dict[tuple[int, int], Any] = {}
        sends, arrows = {}, 0
        for item in json.loads(file.read_text())["traceEvents"]:
            track = item["pid"], item["tid"]
            if item["ph"] == "B":
                self.assertIs(inside.setdefault(track, item), item)
            elif item["ph"] == "E":
                del inside[track]
            elif item["ph"] == "s":
                sends[item["id"]] = inside[track]
            elif item["ph"] == "f":
                send, receive = sends.pop(item["id"]), inside[track]
                self.assertEqual((send["name"], receive["name"]), ("send", "recv"))
                self.assertEqual(send["args"]["tag"], receive["args"]["tag"])
                arrows += 1
        self.assertEqual((inside, arrows), ({}, len(select(events(mixed("tcp")), "recv_end"))))

    def test_memory_does_not_grow_with_the_trace(self) -> None:
        """A round of the ring makes 400 events on each rank. The limit includes Babeltrace."""
        count, limit_mib = (10_000_000, 200) if LONG else (1_000_000, 60)
        folder = record(*launch(2, "shm", JOB, "ring", str(count // 800)))
        # A process's peak starts at its parent's, so the parent has to be a small one.
        measured = ["/usr/bin/time", "--format=%M", str(WEFTLINK), "trace", "report", "--json", str(folder)]
        reporter = subprocess.run(measured, capture_output=True, text=True, check=True)
        found, peak_kib = json.loads(reporter.stdout), int(reporter.stderr.split()[-1])
        shutil.rmtree(folder)
        self.assertEqual(found["jobs"][0]["unfinished"], [])
        self.assertGreaterEqual(found["events"], count)
        # It is the larger of the two processes.
        self.assertLess(2 * peak_kib, limit_mib << 10)


class BadInput(unittest.TestCase):
    def test_what_is_no_trace_is_named_and_the_rest_is_reported(self) -> None:
        absent, empty, other, file, junk = (new_path() for _ in range(5))
        for folder in empty, other, junk:
            folder.mkdir()
        for path in other / "notes", file, junk / "metadata":
            path.write_text("not a trace")
        (other / "loop").symlink_to(other)
        newer, foreign = copy_of(killed())[0], copy_of(killed())[0]
        edit_metadata(newer, b"weftlink:trace:1", b"weftlink:trace:9")
        edit_metadata(foreign, b"weftlink", b"somebody")
        for folder, words in [
            (absent, "No such file"),
            (empty, "is empty"),
            (other, "is not a trace"),
            (file, "Not a directory"),
            (junk, "is not LTTng's"),
            (newer, "version 9"),
            (foreign, "none of Weftlink's events"),
        ]:
            alone, beside = text_report(folder, status=1), text_report(killed(), folder, status=1)
            for done in alone, beside:
                self.assertRegex(done.stderr, f"{re.escape(str(folder))}.*{words}")
            self.assertEqual((alone.stdout, "Never ended" in beside.stdout), ("", True))

    def test_a_stream_that_is_cut_short_gives_what_it_has(self) -> None:
        trace = new_path()
        run(*traced(trace, "--buffer", "512k"), "taskset", "-c", str(min(os.sched_getaffinity(0))), JOB, "ring", "10")
        stream = max(trace.rglob("weftlink_*[0-9]"), key=lambda path: path.stat().st_size)
        counts = []
        # Within the first packet, between two, within a header, within an event, and within the last.
        for size in 30_000, 65_536, 65_536 + 40, 200_001, stream.stat().st_size - 4096:
            copy, folder = copy_of(trace)
            os.truncate(folder / stream.name, size)
            found = report(copy, status=1)
            self.assertRegex(" ".join(found["problems"]), f'^"{folder}/{stream.name}" is cut short[^"]*$')
            counts.append(found["events"])
        self.assertTrue(0 < counts[0] < counts[1] == counts[2] < counts[3] < counts[4] <= len(events(trace)), counts)
        (folder / stream.name).unlink()
        self.assertIn("is cut short", text_report(copy, status=1).stderr)

    def test_metadata_that_is_cut_short(self) -> None:
        whole = report(killed())["events"]
        copy, folder = copy_of(killed())
        metadata = folder / "metadata"
        for size, readable in (metadata.read_bytes().rindex(b"};") + 3, True), (1000, False), (0, False):
            os.truncate(metadata, size)
            done = text_report(copy, status=1)
            self.assertIn("cut short", done.stderr)
            self.assertEqual(f"{whole} events" in done.stdout, readable)

    def test_garbage_in_a_stream(self) -> None:
        copy, folder = copy_of(mixed("shm"))
        with max(folder.glob("weftlink_*"), key=lambda path: path.stat().st_size).open("r+b") as stream:
            stream.seek(20_000)
            # No event has that id, and the zeros end any text that it starts in.
            stream.write((b"\xff" * 199 + b"\0") * 10)
        found = report(copy, status=1)
        self.assertIn("could not read all of", found["problems"][0])
        self.assertGreater(found["events"], 100)
