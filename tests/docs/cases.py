"""How each block is run. A line `# block: NAME`, here or in around/, stands for that block's text."""

from dataclasses import dataclass, field
from pathlib import Path


@dataclass
class Case:
    """A script for a new folder, in which `./program` is the README's. It has to succeed."""

    script: str
    # Patterns that its output has to contain.
    prints: list[str]
    files: dict[str, str] = field(default_factory=dict)
    is_long: bool = False
    # It may fetch packages, so it keeps this host's network.
    builds: bool = False


def block(name: str) -> str:
    return f"\n# block: {name}\n"


def around(file: str) -> str:
    return (Path(__file__).parent / "around" / file).read_text()


def shell(name: str, *prints: str, before: str = "", after: str = "", is_long: bool = False) -> Case:
    return Case(before + block(name) + after, list(prints), is_long=is_long)


def rust(function: str, ranks: int = 1, before: str = "") -> Case:
    """Runs a function of around/blocks.rs."""
    return Case(f"{before}\nweftlink run -n {ranks} -- blocks {function}", [f"(?s)(passed.*){{{ranks}}}"])


def build(script: str, *prints: str, files: dict[str, str] | None = None) -> Case:
    return Case(script, list(prints), files or {}, is_long=True, builds=True)


def python(file: str, text: str, launcher: str, ranks: int, is_long: bool = False) -> Case:
    return Case(f"{launcher} {ranks} {file}", [f"(?s)(passed.*){{{ranks}}}"], {file: text}, is_long)


SUM = "rank 3 of 4: the sum is 10"
C_SUM = "rank 3: the sum is 4"
C_PROGRAM = {"program.c": block("guide.md#c")}
TORCHRUN = "torchrun --standalone --nproc-per-node"
MPI = "mpicc -Wall -Werror embedding.c $(pkg-config --cflags --libs weftlink)\nmpirun -n 3 ./a.out"
# Other stages are using the programs in the checkout's own build folder.
OWN_TARGET = """
mkdir -p "$BUILT/../docs" "$CHECKOUT/target"
mount --bind "$BUILT/../docs" "$CHECKOUT/target"
unset CARGO_TARGET_DIR
cd "$CHECKOUT"
"""
# `make test` is what runs this. CI gives that command word for word.
MAKE = """
make() { if [[ $* == test ]]; then grep -qx 'exec make test' .ci/run; else command make "$@"; fi; }
"""

CASES = {
    "readme_commands": build(OWN_TARGET + MAKE + block("README.md/2"), SUM),
    "readme_install": build(
        'export HOME=$PWD; cd "$CHECKOUT"' + block("README.md#install-and-use-it") + "~/.local/bin/weftlink info",
        "shm: available",
    ),
    "readme_project": build(
        'ln -s "$CHECKOUT" weftlink; unset CARGO_TARGET_DIR' + block("README.md#install-and-use-it/2"),
        SUM,
        files={"solver.rs": block("README.md")},
    ),
    "guide_by_hand": shell("guide.md#starting-a-job", "rank 0 of 2: the sum is 3", after="wait $!"),
    "guide_messages": rust("messages", 3),
    "guide_windows": rust("windows", 3),
    "guide_async": rust("awaiting", 2),
    "guide_c": Case("rm program" + block("guide.md#c/2"), [C_SUM], C_PROGRAM),
    "guide_cmake": Case(block("guide.md#c/4"), [C_SUM], C_PROGRAM | {"CMakeLists.txt": block("guide.md#c/3")}),
    "backends_dependency": Case(
        'ln -s "$CHECKOUT" weftlink; cp weftlink/Cargo.lock mine; cd mine; cargo tree --offline -e normal -f "{p} {f}"',
        [r"weftlink-transport v.*conformance"],
        {"mine/Cargo.toml": '[package]\nname = "mine"\nedition = "2024"' + block("backends.md"), "mine/src/lib.rs": ""},
    ),
    "backends_conformance": rust("conformance"),
    "backends_register": rust("register", 2),
    "clusters_open_mpi": shell("clusters.md#open-mpi", SUM),
    "clusters_mpich": shell("clusters.md#mpich", SUM),
    "clusters_torchrun": shell("clusters.md#torchrun", SUM, is_long=True),
    "clusters_embedding": Case(MPI, ["(?s)(passed.*){3}"], {"embedding.c": around("embedding.c")}),
    "collectives_forms": rust("forms", 2),
    "collectives_choice": shell("collectives.md#the-choice", SUM),
    "command_run": shell("command.md#weftlink-run", f"(?s){SUM}.*{SUM}"),
    "command_joining": shell("command.md#where-bench-check-and-tune-run", "(?s)barrier.*barrier"),
    "command_bench": shell("command.md#weftlink-bench", "busbw", '"bytes": ?65536'),
    "command_check": shell("command.md#weftlink-check", " 0 failed"),
    "command_plan": shell("command.md#weftlink-plan", "two-level", '"hosts": ?16'),
    "command_tune": shell("command.md#weftlink-tune", SUM, is_long=True),
    "command_info": shell("command.md#weftlink-info", "shm: available"),
    "experts": rust("experts", 2),
    "faults_recovery": Case("weftlink run -n 4 --keep-going -- blocks recovery", ["SIGABRT", "(?s)(passed.*){3}"]),
    "faults_flight": shell(
        "faults.md#the-flight-recorder",
        "(?s)culprit: rank 2 died.*culprit: rank 0 and rank 1 wait for each other",
        before="weftlink run -n 4 --keep-going -- blocks recovery\nweftlink run -n 2 -- blocks deadlock >waiting &\n"
        "until [[ -s waiting ]]; do sleep 0.05; done",
    ),
    "gpu": rust(
        "gpu",
        2,
        before='cc -shared -fPIC -pthread -o libcuda.so.1 "$CHECKOUT/tests/stand-ins/gpu/cuda.c"\n'
        "export LD_LIBRARY_PATH=$PWD",
    ),
    "hosts_ports": shell("hosts.md#firewalls", SUM),
    "kv_cache": rust("kv_cache", 2),
    "libfabric": build(OWN_TARGET + "export FI_TCP_IFACE=lo" + block("libfabric.md"), " 0 failed"),
    "locks": Case(
        "chmod +x backup.sh" + block("locks.md") + "blocks locks",
        [r"backed up with \d+", "passed"],
        {"backup.sh": "#!/bin/sh\necho backed up with $WEFTLINK_LOCK_TOKEN"},
    ),
    "locks_commands": shell("locks.md#the-commands", r"(?m)^\d+$"),
    "offload": rust("offload", 2, before=block("offload.md")),
    "offload_dpu_mpi": shell(
        "offload.md#programs-for-dpu-mpi",
        "rank 1 has passed",
        before='cp "$CHECKOUT/tests/programs/dpu_mpi.c" program.c' + block("offload.md"),
        after="mpirun -n 3 ./a.out results 9999",
        is_long=True,
    ),
    "offload_overlap": shell("offload.md#overlap", "offloaded"),
    "pytorch_install": build(
        'python -m venv --system-site-packages venv; . venv/bin/activate; unset PYTHONPATH; cd "$CHECKOUT"\n'
        # PyTorch's own command would leave the environment.
        'torchrun() { python -m torch.distributed.run "$@"; }' + block("pytorch.md"),
        r"step 200: loss [0-2]\.",
    ),
    "pytorch_backend": python(
        "train.py", block("pytorch.md/2") + "assert total.tolist() == [2] * 4\nprint('passed')", TORCHRUN, 2
    ),
    "pytorch_tensors": python("tensors.py", around("tensors.py"), TORCHRUN, 4, is_long=True),
    "pytorch_numpy": Case(
        "weftlink run -n 2 -- python total.py",
        ["(?s)passed.*passed"],
        {"total.py": block("pytorch.md#numpy") + "assert (total == 3).all()\nprint('passed')"},
    ),
    "resharding": rust("resharding", 12),
    "resharding_command": shell("resharding.md#the-command", "Predicted time", "On 4 ranks"),
    "rpc": rust("rpc"),
    "rpc_lending": rust("lending"),
    "rpc_tokio": rust("under_tokio"),
    "sockets": shell("sockets.md", "path=shm"),
    "sockets_discovery": shell(
        "sockets.md#between-hosts",
        "DISCOVERY=7470-7485",
        before="ln -s /usr/bin/env PROGRAM; PATH=$PWD:$PATH",
    ),
    "sockets_streams": rust("streams", 2),
    "tracing": shell("tracing.md", "4 ranks", "allreduce", after="test -s timeline.json"),
    "tracing_report": shell(
        "tracing.md#the-report",
        "Late ranks",
        before=block("tracing.md#recording"),
        after="grep -q format_version report.json",
    ),
    "tracing_plain_lttng": shell("tracing.md#recording/2", "allreduce", after="weftlink trace report trace"),
}
