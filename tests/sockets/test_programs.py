"""Unchanged servers and clients under `weftlink sockets`. Use `make test-sockets`.

It runs in a network namespace of its own. Each pair runs with the library at both ends, and with a plain
program at either end. The report says which path has carried the bytes.
"""

import json
import os
import random
import re
import shutil
import signal
import socket
import subprocess
import sys
import tempfile
import time
import unittest
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path

WEFTLINK = os.environ["WEFTLINK"]
PATIENCE = 300
# Whether the server and the client have the library.
PAIRINGS = [(True, True), (True, False), (False, True)]
MIB = 1 << 20

ECHO_SERVER = """
import asyncio, signal, sys
async def echo(reader, writer):
    while data := await reader.read(100_000):
        writer.write(data)
        await writer.drain()
    writer.close()
async def main():
    stop = asyncio.Event()
    asyncio.get_running_loop().add_signal_handler(signal.SIGTERM, stop.set)
    async with await asyncio.start_server(echo, "::1", sys.argv[1]):
        await stop.wait()
asyncio.run(main())
"""
ECHO_CLIENT = """
import asyncio, os, sys
async def converse():
    reader, writer = await asyncio.open_connection("::1", sys.argv[1])
    for length in [*range(1, 200), 4_000_000]:
        writer.write(data := os.urandom(length))
        assert await reader.readexactly(length) == data
    writer.write(data)
    writer.write_eof()
    assert await reader.read() == data
    writer.close()
async def main():
    await asyncio.gather(*(converse() for _ in range(4)))
asyncio.run(main())
"""
NGINX = """
daemon off; worker_processes 3; pid {folder}/pid; error_log {folder}/errors;
events {{}}
http {{
    access_log off; sendfile on; tcp_nopush on;
    client_body_temp_path {folder}; proxy_temp_path {folder}; fastcgi_temp_path {folder};
    uwsgi_temp_path {folder}; scgi_temp_path {folder};
    server {{
        listen 127.0.0.1:{port};
        root {folder};
        location /word {{ return 200 {word}; }}
        location /slow {{ alias {folder}/file; limit_rate 16m; }}
        location /proxied {{ proxy_pass http://127.0.0.1:{port}/file; proxy_max_temp_file_size 0; }}
    }}
}}
"""


def wait_until(has_happened: Callable[[], object]) -> None:
    deadline = time.monotonic() + PATIENCE
    while not has_happened():
        assert time.monotonic() < deadline, "it has not happened"
        time.sleep(0.01)


def run(command: Sequence[str | Path], given: bytes = b"") -> bytes:
    return subprocess.run(command, input=given, stdout=subprocess.PIPE, check=True, timeout=PATIENCE).stdout


class Pair(unittest.TestCase):
    def setUp(self) -> None:
        self.folder = Path(tempfile.mkdtemp())
        self.addCleanup(shutil.rmtree, self.folder)
        with socket.create_server(("", 0)) as reserved:
            self.port = str(reserved.getsockname()[1])

    def prefix(self, end: str, *options: str) -> list[str]:
        """What starts a program with the library. It clears that end's report."""
        (self.folder / end).write_text("")
        return [WEFTLINK, "sockets", f"--report={self.folder / end}", *options, "--"]

    def pairings(self) -> Iterator[tuple[list[str], list[str]]]:
        for both in PAIRINGS:
            server, client = self.prefix("server"), self.prefix("client")
            yield server if both[0] else [], client if both[1] else []

    @contextmanager
    def serving(self, *command: str | Path) -> Iterator["subprocess.Popen[bytes]"]:
        listening = re.compile(f":{int(self.port):04X} 0+:0000 0A ")
        with subprocess.Popen(command, stdout=subprocess.DEVNULL) as server:
            try:
                tables = [Path(f"/proc/{server.pid}/net/{name}") for name in ("tcp", "tcp6")]
                wait_until(lambda: server.poll() is not None or any(listening.search(it.read_text()) for it in tables))
                yield server
                server.terminate()
                server.wait(PATIENCE)
            finally:
                server.kill()

    def carried(self, end: str, path: str) -> int:
        counts = re.findall(rf" {path}_(?:sent|received)=(\d+)", (self.folder / end).read_text())
        return sum(map(int, counts))

    def assert_fast(self, least: int, backend: str = "shm") -> None:
        for end in ("server", "client"):
            report = (self.folder / end).read_text()
            self.assertGreater(self.carried(end, "fast"), least, report)
            self.assertIn(f" path={backend} ", report)

    def assert_on_tcp(self, end: str, least: int, reason: str = "the peer did not answer") -> None:
        self.assertGreater(self.carried(end, "tcp"), least)
        self.assertIn(reason, (self.folder / end).read_text())

    def assert_paths(self, server: list[str], client: list[str], least: int) -> None:
        if server and client:
            self.assert_fast(least)
        else:
            self.assert_on_tcp("server" if server else "client", least)
            self.assertEqual(self.carried("client", "fast"), 0)

    def redis(self, host: str = "127.0.0.1") -> list[str]:
        places = ["--bind", host, "--port", self.port, "--dir", str(self.folder)]
        return ["redis-server", *places, "--save", "", "--protected-mode", "no"]

    def count_with_redis(self, client: list[str], host: str = "127.0.0.1", count: int = 2000) -> None:
        """On one connection, with a background save in the middle."""
        half = b"INCR count\n" * (count // 2)
        printed = run([*client, "redis-cli", "-h", host, "-p", self.port], half + b"BGSAVE\n" + half)
        lines = printed.decode().splitlines()
        self.assertEqual(lines.pop(count // 2), "Background saving started")
        self.assertEqual(lines, [str(number + 1) for number in range(count)])
        wait_until((self.folder / "dump.rdb").exists)
        (self.folder / "dump.rdb").unlink()


class OnOneHost(Pair):
    def test_redis_with_a_background_save(self) -> None:
        for server, client in self.pairings():
            with self.serving(*server, *self.redis()):
                self.count_with_redis(client)
                if server and client:
                    # More than came before the fork.
                    self.assertGreater(self.carried("client", "fast"), 50_000)
                run([*client, "redis-benchmark", "-p", self.port, "-n", "5000", "-t", "incr", "-q"])
                self.assertEqual(run(["redis-cli", "-p", self.port, "GET", "counter:__rand_int__"]), b"5000\n")
            self.assert_paths(server, client, 150_000)

    def test_nginx_with_workers_sendfile_and_a_reload(self) -> None:
        content = random.Random(1).randbytes(12 * MIB)
        (self.folder / "file").write_bytes(content)
        settings, url = self.folder / "nginx.conf", f"http://127.0.0.1:{self.port}"

        def configure(word: str) -> None:
            settings.write_text(NGINX.format(folder=self.folder, port=self.port, word=word))

        for server, client in self.pairings():
            curl = [*client, "curl", "--silent", "--show-error", "--fail", "--noproxy", "*"]
            configure("before")
            with self.serving(*server, "nginx", "-e", self.folder / "errors", "-c", settings) as master:
                self.assertEqual(run([*curl, f"{url}/word?[1-100]"]), b"before" * 100)
                # On a busy machine, a file or two pass before the connection has moved.
                self.assertTrue(run([*curl, f"{url}/file", f"{url}/proxied", f"{url}/file?[1-8]"]) == content * 10)
                with subprocess.Popen([*curl, f"{url}/slow"], stdout=subprocess.PIPE) as download:
                    assert download.stdout
                    first = download.stdout.read(MIB)
                    configure("after")
                    master.send_signal(signal.SIGHUP)
                    wait_until(lambda: run(["curl", "--silent", "--noproxy", "*", f"{url}/word"]) == b"after")
                    self.assertTrue(first + download.stdout.read() == content)
                self.assertTrue(run([*curl, f"{url}/file"]) == content)
            # Its errors are lines of the log, and its workers' deaths too.
            self.assertNotRegex((self.folder / "errors").read_text(), r"\[(error|crit|alert|emerg)\]")
            self.assert_paths(server, client, 3 * len(content))

    def test_iperf3(self) -> None:
        for options in ([], ["--reverse", "--parallel", "2"], ["--bidir", "--zerocopy"]):
            for server, client in self.pairings():
                with self.serving(*server, "iperf3", "--server", "--one-off", "--port", self.port) as process:
                    where = ["--client", "127.0.0.1", "--port", self.port]
                    result = json.loads(run([*client, "iperf3", *where, "--json", "--bytes", "200M", *options]))
                    self.assertEqual(process.wait(PATIENCE), 0)
                self.assertGreater(result["end"]["sum_received"]["bytes"], 20 * MIB)
                self.assert_paths(server, client, 100 * MIB)

    def test_asyncio_over_ipv6(self) -> None:
        for server, client in self.pairings():
            with self.serving(*server, sys.executable, "-c", ECHO_SERVER, self.port):
                run([*client, sys.executable, "-c", ECHO_CLIENT, self.port])
            self.assert_paths(server, client, 40 * MIB)

    def test_another_secret_is_a_plain_peer(self) -> None:
        with self.serving(*self.prefix("server"), *self.redis()):
            self.count_with_redis(["env", "WEFTLINK_SECRET=the secret of somebody else", *self.prefix("client")])
        self.assert_on_tcp("client", 50_000)

    def test_a_static_program_stays_on_tcp(self) -> None:
        with self.serving(*self.prefix("server"), *self.redis()):
            lines = b"PING\r\n" * 20_000 + b"QUIT\r\n"
            printed = run([*self.prefix("client"), "busybox", "nc", "127.0.0.1", self.port], lines)
        self.assertEqual(printed, b"+PONG\r\n" * 20_000 + b"+OK\r\n")
        self.assert_on_tcp("server", 200_000)


class BetweenHosts(Pair):
    """The server is in the namespace `far`. The engine's tcp backend stands in for RDMA."""

    def count_across(self, server: list[str], client: list[str], host: str = "10.79.0.2") -> None:
        with self.serving("ip", "netns", "exec", "far", *self.prefix("server", *server), *self.redis(host)):
            self.count_with_redis(self.prefix("client", *client), host)

    def test_discovery_is_off_at_first(self) -> None:
        self.count_across(["--backend", "tcp"], ["--backend", "tcp"])
        self.assert_on_tcp("client", 50_000, "the peer is on another host; see --discovery")
        self.count_across(["--backend", "tcp"], ["--backend", "tcp", "--discovery", "7470-7473"])
        self.assert_on_tcp("client", 50_000)

    def test_discovery_finds_the_peer(self) -> None:
        options = ["--backend", "tcp", "--discovery", "7470-7473"]
        for host in ("10.79.0.2", "fd79::2"):
            with socket.socket(type=socket.SOCK_DGRAM) as taken:
                taken.bind(("", 7470))
                self.count_across(options, options, host)
            self.assert_fast(50_000, "tcp")

    def test_hosts_with_no_fast_fabric_stay_on_tcp(self) -> None:
        options = ["--backend", "shm", "--discovery", "7470"]
        self.count_across(options, options)
        self.assertIn(
            "no backend reaches the peer", (self.folder / "server").read_text() + (self.folder / "client").read_text()
        )
        self.assertEqual(self.carried("client", "fast"), 0)


class OnSoftRoce(Pair):
    """For the guest of scripts/rdma-vm."""

    def test_redis(self) -> None:
        options = ["--backend", "verbs", "--after", "0"]
        with self.serving("env", "WEFTLINK_DEVICES=rxe0", *self.prefix("server", *options), *self.redis()):
            self.count_with_redis(["env", "WEFTLINK_DEVICES=rxe1", *self.prefix("client", *options)])
        self.assert_fast(40_000, "verbs")
        print((self.folder / "client").read_text(), end="")


if __name__ == "__main__":
    unittest.main()
