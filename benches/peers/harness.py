"""Builds bench.c for each library, and times them in turns.

The peers come from conda-forge on first use; $PEERS_DIR is where they are kept.
"""

import math
import os
import select
import shlex
import statistics
import subprocess
import sys
import tempfile
from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path

HERE = Path(__file__).resolve().parent
CACHE = Path(os.environ.get("PEERS_DIR", Path.home() / ".cache/comm-peers"))
# A case normally takes under three seconds. A library that spins where ranks share a core can need an hour.
CASE_SECONDS = 30
PACKAGES = {"openmpi": ["openmpi=5", "ucx=1.22", "ucc"], "mpich": ["mpich=5"]}
CASES = """latency:8 latency:4096 latency:65536 latency:1048576 latency+w:1048576
    stream:8 stream:65536 stream:4194304 barrier:0
    allreduce:8 allreduce:4096 allreduce+w:65536 allreduce+w:1048576 allreduce:67108864
    allgather+w:1048576 reduce_scatter+w:1048576 alltoall:1024 alltoall+w:1048576""".split()
# Where bench.c gets its buffers.
MEMORY = {
    "heap": [],
    "allocator": ["-Daligned_alloc=lib_allocate", "-Dfree=lib_free"],
    "unaligned": ["-Daligned_alloc=unaligned_allocate", "-Dfree=unaligned_free", f"{HERE}/unaligned.c"],
}
OURS = "ours"
# A peer that takes this many times as long as another is timed only twice.
HOPELESS = 3
# The least and the most microseconds in which a cache line may cross for a batch to count. See distance.h.
Distance = tuple[float, float]
ANY_DISTANCE = (0.0, math.inf)
# Crossings that differ by this factor are at two distances.
GAP = 2.5


def program(prefix: Path, memory: str) -> Path:
    return prefix / ("bench" if memory == "heap" else f"bench-{memory}")


def build_peer(name: str, memory: str) -> Path:
    prefix = CACHE / name
    subprocess.run([HERE / "../../scripts/require-conda", prefix, "bin/mpicc", *PACKAGES[name]], check=True)
    mpicc = [f"{prefix}/bin/mpicc", "-O2", "-w", f"-Wl,-rpath,{prefix}/lib", *MEMORY[memory]]
    sources = [f"{HERE}/bench.c", f"{HERE}/adapter_mpi.c"]
    environment = {**os.environ, "OMPI_CC": "cc", "MPICH_CC": "cc"}
    subprocess.run([*mpicc, *sources, "-o", program(prefix, memory)], check=True, env=environment)
    return prefix


def build_ours(prefix: Path, arguments: list[str], output: Path) -> None:
    """Compiles a C program against the Weftlink that is installed under `prefix`."""
    search = {**os.environ, "PKG_CONFIG_PATH": f"{prefix}/lib/pkgconfig"}
    flags = subprocess.check_output(["pkg-config", "--cflags", "--libs", "weftlink"], env=search, text=True)
    subprocess.run(["cc", "-O2", *arguments, *shlex.split(flags), "-o", output], check=True)


def ours(prefix: Path, link: str, ranks: int, memory: str = "heap") -> str:
    bench = program(prefix, memory)
    build_ours(prefix, [*MEMORY[memory], f"{HERE}/bench.c", f"{HERE}/adapter_weftlink.c"], bench)
    return shlex.join([f"{prefix}/bin/weftlink", "run", "-n", str(ranks), "--backend", link, "--", str(bench)])


def peers(link: str, ranks: int, memory: str = "heap") -> dict[str, str]:
    ompi, mpich = build_peer("openmpi", memory), build_peer("mpich", memory)
    crowded = ranks > len(os.sched_getaffinity(0))
    placement = "--oversubscribe --bind-to none" if crowded else "--bind-to core"
    mpirun = f"{ompi}/bin/mpirun --allow-run-as-root -n {ranks} {placement} --mca btl_tcp_if_include lo"
    ucx_links = "sm,self" if link == "shm" else "tcp,self"
    ucx_env = f"env UCX_TLS={ucx_links} UCX_NET_DEVICES=lo UCX_LOG_LEVEL=error"
    ucx = f"{ucx_env} {mpirun} --mca pml ucx --mca pml_ucx_tls any --mca pml_ucx_devices any"
    mpich_link = "" if link == "shm" else "MPIR_CVAR_NOLOCAL=1 MPIR_CVAR_CH4_NETMOD=ofi"
    bench = program(ompi, memory)
    return {
        "Open MPI": f"{mpirun} --mca pml ob1 --mca btl self,{'sm' if link == 'shm' else 'tcp'} {bench}",
        "UCX": f"{ucx} {bench}",
        "UCC": f"{ucx} --mca coll_ucc_enable 1 --mca coll_ucc_priority 100 {bench}",
        "MPICH": f"{ucx_env} FI_PROVIDER=tcp FI_TCP_IFACE=lo {mpich_link} {mpich}/bin/mpiexec -hosts 127.0.0.1"
        f" -n {ranks} -bind-to {'none' if crowded else 'core'} {program(mpich, memory)}",
    }


def measure(command: str, cases: list[str], held: Distance | None = None) -> dict[str, float]:
    """Microseconds by case. A case that takes over CASE_SECONDS gets infinity, and the rest run again."""
    results: dict[str, float] = {}
    shared = tempfile.NamedTemporaryFile()
    shared.truncate(4096)
    variables = {"BENCH_CROSSING": f"{held[0]}:{held[1]}", "BENCH_LINES": shared.name} if held else {}
    arguments, environment = shlex.split(command) + cases, os.environ | variables
    with shared, subprocess.Popen(arguments, env=environment, stdin=subprocess.DEVNULL, stdout=subprocess.PIPE) as run:
        assert run.stdout is not None
        unread = b""
        while (ready := select.select([run.stdout], [], [], CASE_SECONDS)[0]) and (
            chunk := os.read(run.stdout.fileno(), 4096)
        ):
            *lines, unread = (unread + chunk).split(b"\n")
            rows = (line.decode().split("\t") for line in lines if line.count(b"\t") == 2)
            results |= {f"{test}:{size}": float(micros) for test, size, micros in rows}
        if not ready:
            run.terminate()
            run.communicate()
    left = [case for case in cases if case not in results]
    if not ready and left:
        return results | {left[0]: math.inf} | (measure(command, left[1:], held) if left[1:] else {})
    if run.returncode != 0 or left:
        sys.exit(f"{command} ended with status {run.returncode}, with {len(left)} cases left")
    return results


def distance(command: str, is_close: bool = False) -> Distance:
    """That of cores which are apart, or close. They are watched for up to a minute, to see if there are both."""
    samples: list[float] = []
    for _ in range(20):
        samples += measure(command, [f"crossing:{number}" for number in range(150)], ANY_DISTANCE).values()
        # A stray sample is no distance.
        low, high = sorted(samples)[20], sorted(samples)[-20]
        if high > GAP * low:
            between = math.sqrt(low * high)
            return (0, between) if is_close else (between, GAP * high)
    print(f"The cores stayed at one distance, {low:.2f} to {high:.2f} µs, so the times are for that.", file=sys.stderr)
    return low / math.sqrt(GAP), high * math.sqrt(GAP)


def cell(micros: float) -> str:
    if math.isinf(micros):
        return "gave up"
    return f"{micros:.3f}" if micros < 100 else f"{micros:.0f}"


def markdown(columns: list[str], rows: Iterable[list[str]]) -> str:
    return "\n".join("| " + " | ".join(row) + " |" for row in [columns, ["---"] * len(columns), *rows])


@dataclass
class Times:
    """The microseconds of each round, by case and then by library."""

    rounds: dict[str, dict[str, list[float]]]

    def medians(self, case: str) -> dict[str, float]:
        return {name: statistics.median(rounds) for name, rounds in self.rounds[case].items()}

    def lead(self, case: str) -> float:
        times = self.medians(case)
        return min(time for name, time in times.items() if name != OURS) / times[OURS]

    def report(self) -> str:
        names = list(next(iter(self.rounds.values())))
        rows = ([case, *map(cell, self.medians(case).values()), f"{self.lead(case):.2f}"] for case in self.rounds)
        leads = list(map(self.lead, self.rounds))
        return (
            f"{markdown(['case', *names, 'lead'], rows)}\n\n"
            f"The mean lead is {statistics.geometric_mean(leads):.2f}, and the least {min(leads):.2f}."
        )


def in_turns(commands: dict[str, str], cases: list[str], rounds: int, held: Distance | None = None) -> Times:
    samples: dict[tuple[str, str], list[float]] = defaultdict(list)

    def is_outrun(name: str, case: str) -> bool:
        """Whether another round could not make this peer the fastest."""
        best = {peer: min(samples[peer, case], default=0) for peer in commands if peer != OURS}
        # One round may have been disturbed.
        factor = HOPELESS if len(samples[name, case]) > 1 else 10 * HOPELESS
        return best[name] > 0 and best[name] >= factor * min(best.values())

    for _ in range(rounds):
        for name, command in commands.items():
            left = [case for case in cases if name == OURS or not is_outrun(name, case)]
            for case, sample in (measure(command, left, held) if left else {}).items():
                if name == OURS and math.isinf(sample):
                    sys.exit(f"{case} took our library over {CASE_SECONDS} s")
                samples[name, case].append(sample)
    return Times({case: {name: samples[name, case] for name in commands} for case in cases})
