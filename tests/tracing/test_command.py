"""`weftlink trace`: what it sets up, what it tears down, and what it refuses."""

import os
import re
import signal
import unittest
from pathlib import Path

from support import (
    JOB,
    WEFTLINK,
    converse,
    daemon,
    events,
    finish,
    has_daemon,
    launch,
    lttng,
    new_path,
    report,
    run,
    select,
    session,
    start,
    traced,
)


def children(process: int) -> list[int]:
    return [int(word) for path in Path(f"/proc/{process}/task").glob("*/children") for word in path.read_text().split()]


class Recording(unittest.TestCase):
    def tearDown(self) -> None:
        self.assertFalse(has_daemon())

    def test_a_daemon_and_a_session_that_were_there_stay(self) -> None:
        with daemon(), session(new_path()):
            run(*traced(new_path()), JOB, "ring", "1")
            self.assertNotIn("weftlink-", lttng("list"))
            self.assertRegex(lttng("status"), r"by-hand: \[active\]")

    def test_two_at_once_record_only_their_own_and_share_the_daemon(self) -> None:
        folders = new_path(), new_path()
        jobs = []
        for folder in folders:
            jobs.append(start(*traced(folder), JOB, "prompted"))
            converse(jobs[-1], "0", "0")
        converse(jobs[0], "1", "1")
        left = re.search(r"lttng-sessiond \(process (\d+)\) is left running", finish(jobs[0]))
        assert left
        converse(jobs[1], "2", "2")
        finish(jobs[1])
        os.kill(int(left[1]), signal.SIGTERM)
        while os.path.exists(f"/proc/{left[1]}/fd/0"):
            os.sched_yield()
        tags = [[event.tag for event in select(events(folder), "send_begin")] for folder in folders]
        self.assertEqual(tags, [[0, 1], [0, 2]])

    def test_a_signal_ends_the_command_and_keeps_the_trace(self) -> None:
        for number, send in (signal.SIGINT, os.killpg), (signal.SIGTERM, os.kill), (signal.SIGHUP, os.kill):
            folder = new_path()
            job = start("env", "--default-signal", *traced(folder), JOB, "prompted")
            converse(job, "1", "1")
            send(job.pid, number)
            job.wait()
            self.assertIn("no events were lost", finish(job, 128 + number))
            self.assertEqual(len(select(events(folder), "recv_end")), 1)
            self.assertFalse(has_daemon())

    def test_ctrl_c_on_a_terminal(self) -> None:
        folder, (keyboard, terminal) = new_path(), os.openpty()
        on_terminal = ["sh", "-c", 'exec env --default-signal "$@" <"$0"', os.ttyname(terminal)]
        job = start(*on_terminal, *traced(folder), JOB, "prompted")
        os.write(keyboard, b"1\n")
        converse(job, None, "1")
        os.write(keyboard, b"\x03")
        self.assertIn("no events were lost", finish(job, 130))
        self.assertEqual(len(select(events(folder), "recv_end")), 1)

    def test_lost_events_are_counted(self) -> None:
        folder = new_path()
        job = start(WEFTLINK, "trace", "-o", folder, "--buffer", "32 KiB", "--", JOB, "prompted")
        converse(job, "1", "1")
        # While the daemon's children are stopped, nothing empties the buffers.
        consumers = [grandchild for child in children(job.pid) for grandchild in children(child)]
        for number in signal.SIGSTOP, signal.SIGCONT:
            for consumer in consumers:
                os.kill(consumer, number)
            for _ in range(200):
                converse(job, "2", "2")
        lost = re.search(r"but lost (\d+) events", finish(job))
        assert lost
        found = report(folder)
        self.assertEqual(found["lost_events"], int(lost[1]))
        self.assertIn(f"lost {lost[1]} events", found["notes"][0])

    def test_a_lossless_trace_outlasts_its_buffer(self) -> None:
        folder = new_path()
        run(*traced(folder, "--buffer", "32k"), JOB, "ring", "20")
        self.assertEqual(len(select(events(folder), "send_begin")), 1000)

    def test_only_the_chosen_events_are_recorded(self) -> None:
        folder = new_path()
        run(*traced(folder, "--events", "Collective-End, weftlink:collective_b*"), *launch(2, "shm", JOB, "mixed"))
        self.assertEqual([event.name[:10] for event in events(folder)], ["collective"] * 20)
        said = run(*traced(new_path(), "--events", "sned"), "true", status=2).stderr
        self.assertIn("send_begin", said)

    def test_names_with_spaces_and_quotes_stay_text(self) -> None:
        name = "-a b 'c' \"d\" $(touch e); `f` %s ?*#\\ é,:"
        folder, timeline = new_path(name), new_path(name)
        script = 'printf %s "$1" && exec "$0" ring 1'
        self.assertEqual(run(*traced(folder), "sh", "-c", script, JOB, name).stdout, name)
        self.assertEqual(os.listdir(folder.parent), [name])
        self.assertEqual(report("--timeline", timeline, folder)["jobs"][0]["traffic"][0]["bytes"], 400)
        self.assertTrue(timeline.exists())

    def test_nothing_is_overwritten(self) -> None:
        folder = new_path()
        folder.mkdir()
        run(*traced(folder), JOB, "ring", "1")
        files = {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}
        for output in folder, next(iter(files)):
            self.assertIn("never overwritten", run(*traced(output), "true", status=1).stderr)
        self.assertIn("exists", run(WEFTLINK, "trace", "report", "--timeline", output, folder, status=1).stderr)
        self.assertEqual({path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}, files)

    def test_a_missing_tool_names_its_package(self) -> None:
        folder = new_path()
        self.assertIn("package lttng-tools", run(*traced(folder), JOB, status=1, PATH="/nonexistent").stderr)
        self.assertFalse(folder.exists())
        run(*traced(folder), JOB, "ring", "1")
        said = run(WEFTLINK, "trace", "report", folder, status=1, PATH="/nonexistent").stderr
        self.assertIn("package babeltrace2", said)

    def test_a_command_that_fails_or_records_nothing(self) -> None:
        folder = new_path()
        self.assertIn('cannot start "no-such-program"', run(*traced(folder), "no-such-program", status=127).stderr)
        self.assertFalse(folder.exists())
        self.assertIn("holds no events", run(*traced(folder), "sh", "-c", "exit 7", status=7).stderr)
