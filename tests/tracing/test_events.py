"""The events of real jobs: their fields, and how they pair."""

import os
import re
import shutil
import time
import unittest
from collections import Counter
from pathlib import Path

from support import (
    BACKENDS,
    JOB,
    PATIENCE,
    PREFIX,
    WEFTLINK,
    Event,
    converse,
    cut_rail,
    daemon,
    events,
    finish,
    killed,
    launch,
    mixed,
    new_path,
    only,
    record,
    run,
    select,
    session,
    start,
    traced,
)

LIBRARY = PREFIX / "lib/libweftlink.so.0"


def window_events(benchmark: str, backend: str) -> list[Event]:
    """The start of a trace of the command, which is a Rust program."""
    sizes = ["--min-bytes", "256k", "--max-bytes", "256k"]
    return events(record(WEFTLINK, "bench", benchmark, "--backend", backend, *sizes), 2000)


def tensor_events() -> list[Event]:
    shape = ["--tokens=2", "--hidden=8", "--experts=4", "--top-k=2"]
    return events(record(WEFTLINK, "bench", "moe", *shape), 5000)


def lock_events() -> list[Event]:
    """Those of remote calls too."""
    script = '"$0" lock serve --state-file "$1" & until "$0" lock run name -- true; do sleep 0.1; done; kill $!; wait'
    secret = "WEFTLINK_SECRET=sixteen characters or more"
    return events(record("env", secret, "sh", "-c", script, WEFTLINK, new_path("state")))


class Messages(unittest.TestCase):
    def test_an_offload_server_shows_a_collective_and_its_reads_and_writes(self) -> None:
        trace = events(record(WEFTLINK, "bench", "overlap", "-n", "1", "--max-bytes", "8"), 5000)
        server = [event for event in trace if event.job == select(trace, "get_begin")[0].job]
        self.assertTrue(select(server, "collective_begin", operation="alltoall", size=8))
        self.assertTrue(select(server, "put_begin", size=8))

    def test_a_plain_shm_job_shows_at_least_twelve_kinds(self) -> None:
        self.assertGreaterEqual(len({event.name for event in events(mixed("shm"))}), 12)

    def test_every_event_is_seen_with_the_fields_that_the_reference_lists(self) -> None:
        page = (Path(__file__).parents[2] / "docs/events.md").read_text()
        rows = re.findall(r"^\| `(\w+)` \| .* \| (`.*`) \| .* \|$", page, re.MULTILINE)
        listed = {name: ["job", "rank", *re.findall(r"\w+", fields)] for name, fields in rows}
        traces = [events(killed()), events(cut_rail()), *(events(mixed(backend)) for backend in BACKENDS)]
        traces += [window_events(benchmark, "shm") for benchmark in ("put", "get", "atomic")]
        traces += [tensor_events(), lock_events()]
        self.assertEqual({event.name: list(event.fields) for trace in traces for event in trace}, listed)

    def test_the_nccl_plugins_events_carry_nccls_request(self) -> None:
        folder, plugin = new_path(), {"LD_LIBRARY_PATH": str(PREFIX / "lib"), "NCCL_NET_PLUGIN": "weftlink"}
        printed = run(*traced(folder), PREFIX / "nccl-host", "12", "label", status=0, **plugin).stdout
        requests = dict(re.findall(r"(\w+_begin) (0x\w+)", printed))
        self.assertEqual(requests.keys(), {"send_begin", "recv_begin"})
        for name, request in requests.items():
            self.assertEqual(only(events(folder), name, size=777).caller, int(request, 16))

    def test_every_byte_of_a_mapped_message_is_in_a_segment_that_arrives(self) -> None:
        trace = events(record(*launch(2, "shm", JOB, "mapped")))
        self.assertEqual(sum(event.size for event in select(trace, "segment_recv", rank=1)), 3 << 20)

    def test_what_begins_ends(self) -> None:
        request, packet = ("rank", "request"), ("rank", "peer", "rail", "device", "sequence", "request")
        pairs = [
            ("send_begin", "send_end", (*request, "peer", "comm")),
            ("recv_begin", "recv_match", (*request, "comm")),
            ("recv_match", "recv_end", (*request, "peer", "comm", "size")),
            ("queue_insert", "queue_remove", (*request, "peer")),
            ("collective_begin", "collective_end", ("rank", "comm", "number", "operation", "algorithm")),
        ]
        for backend in BACKENDS:
            trace = events(mixed(backend))
            self.assertEqual(len({event.job for event in trace}), 1)
            self.assertFalse([event for event in trace if event.fields.get("failed") or event.name == "error"])
            for first, second, key in pairs:
                with self.subTest(backend=backend, first=first):
                    self.assertEqual(self.pair(trace, first, second, key, key), [])
            for kind, detail in ("eager", "size"), ("control", "kind"), ("segment", "size"):
                with self.subTest(backend=backend, kind=kind):
                    key = (*packet, detail)
                    refused = self.pair(trace, f"{kind}_send_start", f"{kind}_send_finish", key, key)
                    # Another packet took the place of one that the transport had no room for, or the peer had left.
                    for event in (event for event in refused if event.fields.get("kind") != "goodbye"):
                        taken = [e for e in trace if e.name.endswith("_send_finish") and e.time > event.time]
                        self.assertIn((event.rank, event.peer), [(e.rank, e.peer) for e in taken])
                    self.assertLess(len(refused), len(select(trace, f"{kind}_send_start")) / 2)

    def test_what_arrives_was_sent_before(self) -> None:
        for backend in BACKENDS:
            trace = [event for event in events(mixed(backend)) if event.fields.get("way", "message") == "message"]
            for kind, detail in ("eager", "size"), ("control", "kind"), ("segment", "size"):
                with self.subTest(backend=backend, kind=kind):
                    sent, came = ("rank", "peer", "sequence", detail), ("peer", "rank", "sequence", detail)
                    self.pair(trace, f"{kind}_send_start", f"{kind}_recv", sent, came)

    def pair(
        self, trace: list[Event], first: str, second: str, key: tuple[str, ...], second_key: tuple[str, ...]
    ) -> list[Event]:
        """Each `second` must follow a `first` of its own. Gives those that none followed."""
        waiting: dict[tuple[object, ...], list[Event]] = {}
        for event in trace:
            if event.name == first:
                waiting.setdefault(tuple(event.fields[name] for name in key), []).append(event)
            elif event.name == second:
                earlier = waiting.get(tuple(event.fields[name] for name in second_key))
                assert earlier, event
                earlier.pop()
        self.assertTrue(select(trace, second))
        return [event for left in waiting.values() for event in left]

    def test_a_message_can_be_followed_to_its_receiver(self) -> None:
        for backend in BACKENDS:
            for number, (tag, size) in enumerate([(1, 8), (2, 100_000), (3, 3 << 20)]):
                with self.subTest(backend=backend, size=size):
                    self.follow(events(mixed(backend)), backend, number, tag, size)

    def follow(self, trace: list[Event], backend: str, number: int, tag: int, size: int) -> None:
        label = 0xCA11000 + tag
        send = only(trace, "send_begin", rank=0, peer=1, comm=0, tag=tag, number=number, size=size, caller=label)
        recv = only(trace, "recv_begin", rank=1, peer=-1, comm=0, tag=tag, size=3 << 20, caller=label)
        match = only(trace, "recv_match", rank=1, peer=0, request=recv.request, tag=tag, size=size)
        end = only(trace, "recv_end", rank=1, peer=0, request=recv.request, size=size, failed=0)
        self.assertTrue(end.device.startswith(backend + "/"), end)
        ours, theirs = {"rank": 0, "peer": 1, "request": send.request}, {"rank": 1, "peer": 0}
        if select(trace, "eager_send_start", **ours):
            only(trace, "eager_send_finish", **ours, sequence=match.sequence, size=size)
            only(trace, "eager_recv", **theirs, sequence=match.sequence, size=size)
            return
        self.assertEqual(match.peer_request, send.request)
        only(trace, "control_send_finish", **ours, kind="offer", sequence=match.sequence)
        only(trace, "control_recv", **theirs, kind="offer", sequence=match.sequence, peer_request=send.request)
        sent = select(trace, "segment_send_finish", **ours)
        came = select(trace, "segment_recv", **theirs, request=recv.request)
        # What comes before its receive is posted belongs to no request yet.
        packets = {event.sequence for event in sent if event.way == "message"}
        came += [e for e in select(trace, "segment_recv", **theirs, request=0) if e.sequence in packets]
        read = sum(event.size for event in came if event.way == "read")
        self.assertEqual((sum(event.size for event in sent) + read, sum(event.size for event in came)), (size, size))
        self.assertLess(max(event.time for event in came), end.time)
        if size > 1 << 20:
            answer = only(trace, "control_send_finish", **theirs, request=recv.request, peer_request=send.request)
            only(trace, "control_recv", **ours, kind=answer.kind, sequence=answer.sequence)

    def test_collectives_name_their_algorithms(self) -> None:
        trace = events(mixed("shm"))
        calls = [("barrier", 0), ("allreduce", 8), ("allreduce", 1 << 20), ("broadcast", 1000), ("barrier", 0)]
        for rank in range(3):
            begun = select(trace, "collective_begin", rank=rank, comm=1, ranks=3, leader=0)
            self.assertEqual([(e.number, (e.operation, e.size)) for e in begun], list(enumerate(calls)))
            self.assertTrue(all(event.algorithm for event in begun))
            self.assertNotEqual(begun[1].algorithm, begun[2].algorithm)
            self.assertEqual(select(trace, "collective_round", rank=rank, comm=1, number=0)[0].round, 0)

    def test_a_collective_that_fails_ends_with_its_error(self) -> None:
        trace = events(record("env", "WEFTLINK_TIMEOUT=3s", *launch(2, "shm", JOB, "stuck"), status=1))
        only(trace, "collective_end", rank=0, number=1, operation="barrier", failed=1)
        self.assertIn("rank 1 in barrier", only(trace, "error", rank=0, request=0).cause)

    def test_connections_and_their_ends(self) -> None:
        trace = events(killed())
        self.assertTrue(only(trace, "connect", rank=0, peer=1, rail=0).device.startswith("shm/"))
        self.assertIn("rank 1", only(trace, "disconnect", rank=0, peer=1, failed=1).cause)
        request = only(trace, "recv_begin", rank=0, comm=0, tag=77).request
        self.assertIn("rank 1", only(trace, "error", rank=0, peer=1, request=request).cause)
        only(trace, "recv_end", rank=0, request=request, failed=1)

    def test_rails_are_told_apart_and_one_fails(self) -> None:
        trace = events(cut_rail())
        for rank, name in (0, "segment_send_finish"), (1, "segment_recv"):
            used = {(event.rail, event.device) for event in select(trace, name, rank=rank)}
            self.assertEqual(used, {(0, "tcp/rail0"), (1, "tcp/rail1")})
            failure = only(trace, "rail_failure", rank=rank, peer=1 - rank, rail=1, device="tcp/rail1")
            self.assertIn("through rail1 has failed", failure.cause)
        self.assertEqual(select(trace, "error"), [])

    def test_accesses_to_a_window(self) -> None:
        for backend in "shm", "tcp":
            for benchmark in "put", "get", "atomic":
                with self.subTest(backend=backend, benchmark=benchmark):
                    trace = window_events(benchmark, backend)
                    first = select(trace, f"{benchmark}_begin", rank=0, peer=1)[0]
                    self.assertEqual(first.request == 0, backend == "shm")
                    self.assertEqual(first.fields.get("size", 256 << 10), 256 << 10)
                    self.assertEqual(first.fields.get("operation", "fetch_add"), "fetch_add")
                    after = [event for event in trace if event.time > first.time and event.rank == 0]
                    end = select(after, "access_end")[0]
                    self.assertEqual((end.request, end.peer, end.failed), (first.request, 1, 0))
                    name = "segment_send_finish" if benchmark == "put" else "segment_recv"
                    moved = [e.size for e in select(after, name, request=first.request) if e.time < end.time]
                    self.assertEqual(sum(moved), first.fields.get("size", 0))


class PlainLttng(unittest.TestCase):
    """Sessions that are made with `lttng` alone."""

    def test_a_rust_program_and_a_c_program_are_recorded(self) -> None:
        folder = new_path()
        with daemon(), session(folder):
            run(*launch(2, "shm", JOB, "ring", "1"))
            run(WEFTLINK, "bench", "barrier", "-n", "1")
        trace = events(folder, 2000)
        self.assertEqual(len(select(trace, "send_begin", job=trace[0].job)), 100)
        self.assertTrue(select(trace, "collective_begin", operation="barrier", ranks=1))

    def test_a_session_can_start_and_stop_while_the_job_runs(self) -> None:
        everything, some = new_path(), new_path()
        with daemon():
            job = start(JOB, "prompted")
            converse(job, "1", "1")
            with session(everything):
                converse(job, "2", "2")
            converse(job, "3", "3")
            with session(some, "weftlink:recv_begin"):
                for _ in range(2000):
                    converse(job, "4", "4")
            finish(job)
        self.assertEqual([event.tag for event in events(everything) if event.name.endswith("_begin")], [2, 2])
        self.assertEqual({(event.name, event.tag) for event in events(some)}, {("recv_begin", 4)})

    def test_lttng_is_loaded_only_once_there_is_a_daemon(self) -> None:
        def has_lttng(process: int) -> bool:
            return "lttng" in Path(f"/proc/{process}/maps").read_text()

        folder, job, unwilling = new_path(), start(JOB, "prompted"), start(JOB, "prompted", WEFTLINK_LTTNG=" Off")
        converse(job, "1", "1")
        self.assertFalse(has_lttng(job.pid))
        with daemon(), session(folder):
            deadline = time.monotonic() + PATIENCE
            while not has_lttng(job.pid):
                self.assertLess(time.monotonic(), deadline)
                converse(job, "2", "2")
                converse(unwilling, "4", "4")
            converse(job, "3", "3")
            self.assertFalse(has_lttng(unwilling.pid))
            finish(job)
            finish(unwilling)
        only(events(folder), "send_begin", tag=3)

    def test_two_copies_of_the_library_can_be_opened_and_closed(self) -> None:
        folder, copy = new_path(), shutil.copy(LIBRARY, new_path("copy.so"))
        with daemon():
            with session(folder):
                loader = start(PREFIX / "loader", LIBRARY, copy)
                converse(loader, None, "closed")
            # Starting and ending a session writes to every call site that is still registered.
            with session(new_path()):
                pass
            finish(loader)
        barriers = Counter(event.job for event in select(events(folder), "collective_begin"))
        self.assertEqual(list(barriers.values()), [1, 1])

    def test_a_program_runs_untraced_without_lttng_ust(self) -> None:
        for program in WEFTLINK, LIBRARY:
            self.assertNotIn("lttng", run("ldd", program).stdout)
        unusable = new_path("liblttng-ust.so.1")
        unusable.touch()
        done = run(
            *launch(2, "shm", JOB, "mixed"),
            LD_LIBRARY_PATH=str(unusable.parent),
            WEFTLINK_LOG="info",
            WEFTLINK_LTTNG="on",
        )
        self.assertIn("LTTng cannot trace this process", done.stderr)

    def test_all_this_needs_no_build_folder(self) -> None:
        self.assertEqual(os.listdir(os.environ["HIDDEN_BUILD_FOLDER"]), [])
