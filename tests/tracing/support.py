"""Records jobs, and reads their traces with no help from `weftlink trace report`."""

import contextlib
import functools
import itertools
import json
import os
import re
import subprocess
import tempfile
import time
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

PREFIX = Path(os.environ["PREFIX"])
WEFTLINK = PREFIX / "bin/weftlink"
JOB = PREFIX / "job"
LONG = os.environ.get("WEFTLINK_TEST_LONG") == "1"
PATIENCE = 600 if LONG else 120
BACKENDS = ("shm", "tcp", "ofi")

Word = str | Path


@dataclass
class Event:
    time: int
    name: str
    fields: dict[str, Any]

    def __getattr__(self, name: str) -> Any:  # noqa: ANN401
        return self.fields[name]


def new_path(name: str = "trace") -> Path:
    return Path(tempfile.mkdtemp(dir=PREFIX)) / name


def run(*words: Word, status: int = 0, **variables: str) -> subprocess.CompletedProcess[str]:
    done = subprocess.run(
        words, env=os.environ | variables, stdin=subprocess.DEVNULL, capture_output=True, text=True, timeout=PATIENCE
    )
    assert done.returncode == status, done
    return done


def start(*words: Word, **variables: str) -> subprocess.Popen[str]:
    pipe = subprocess.PIPE
    return subprocess.Popen(
        words, env=os.environ | variables, stdin=pipe, stdout=pipe, stderr=pipe, text=True, start_new_session=True
    )


def converse(process: subprocess.Popen[str], line: str | None, answer: str) -> None:
    assert process.stdin and process.stdout
    if line is not None:
        print(line, file=process.stdin, flush=True)
    assert process.stdout.readline() == answer + "\n"


def finish(process: subprocess.Popen[str], status: int = 0) -> str:
    """Gives what it wrote on stderr."""
    _, said = process.communicate(timeout=PATIENCE)
    assert process.returncode == status, (process.returncode, said)
    return said


def launch(ranks: int, backend: str, *command: Word) -> list[Word]:
    return [WEFTLINK, "run", "-n", str(ranks), "--backend", backend, "--", *command]


def traced(folder: Path, *options: str) -> list[Word]:
    return [WEFTLINK, "trace", "--lossless", "-o", folder, *options, "--"]


@functools.cache
def record(*command: Word, status: int = 0) -> Path:
    folder = new_path()
    assert "no events were lost" in run(*traced(folder), *command, status=status).stderr
    return folder


def mixed(backend: str) -> Path:
    return record(*launch(3, backend, JOB, "mixed"))


def killed() -> Path:
    return record(*launch(2, "shm", JOB, "killed"), status=137)


@functools.cache
def cut_rail() -> Path:
    run("ip", "link", "add", "rail0", "up", "type", "veth", "peer", "name", "rail1")
    try:
        for rail in 0, 1:
            run("ip", "address", "add", f"10.77.{rail}.1/24", "dev", f"rail{rail}")
        run("ip", "link", "set", "rail1", "up")
        return record("env", "WEFTLINK_DEVICES=rail0,rail1", *launch(2, "tcp", JOB, "cut", "10.77.1.1"))
    finally:
        run("ip", "link", "delete", "rail0")


@functools.cache
def events(folder: Path, limit: int | None = None) -> list[Event]:
    def parse(line: str) -> Event:
        found = re.match(r"\[(\d+)\.(\d+)\] \S+ weftlink:(\w+): \{ cpu_id = \d+ \}, (.*)", line)
        assert found, line
        pairs = re.findall(r'(\w+) = ("(?:[^"\\]|\\.)*"|[-\w]+)', found[4])
        fields = {name: text[1:-1] if text[0] == '"' else int(text, 0) for name, text in pairs}
        return Event(int(found[1] + found[2]), found[3], fields)

    command: list[Word] = ["babeltrace2", "--clock-seconds", "--no-delta", folder]
    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.DEVNULL, text=True) as reader:
        assert reader.stdout
        found = [parse(line) for line in itertools.islice(reader.stdout, limit)]
    assert limit or reader.returncode == 0
    return found


def select(trace: list[Event], name: str, **fields: object) -> list[Event]:
    return [event for event in trace if event.name == name and fields.items() <= event.fields.items()]


def only(trace: list[Event], name: str, **fields: object) -> Event:
    found = select(trace, name, **fields)
    assert len(found) == 1, (name, fields, found)
    return found[0]


def report(*arguments: Word, status: int = 0) -> Any:  # noqa: ANN401
    return json.loads(run(WEFTLINK, "trace", "report", "--json", *arguments, status=status).stdout)


def lttng(*words: Word) -> str:
    return run("lttng", "--no-sessiond", *words).stdout


def has_daemon() -> bool:
    return subprocess.run(["lttng", "--no-sessiond", "list"], capture_output=True).returncode == 0


@contextlib.contextmanager
def daemon() -> Iterator[None]:
    with subprocess.Popen(["lttng-sessiond", "--no-kernel"], stderr=subprocess.DEVNULL) as process:
        try:
            while not has_daemon():
                assert process.poll() is None
                time.sleep(0.01)
            yield
        finally:
            process.terminate()


@contextlib.contextmanager
def session(folder: Path, pattern: str = "weftlink:*") -> Iterator[None]:
    """What a user types, in a daemon that is running."""
    lttng("create", "by-hand", "--output", folder)
    lttng("enable-event", "-u", pattern)
    lttng("start")
    yield
    lttng("destroy")
