"""Runs each case in namespaces of its own, so that it has every port and nothing outlives it."""

import json
import os
import re
import shutil
import subprocess
import tempfile
import unittest
from collections.abc import Callable
from pathlib import Path

from cases import CASES, Case, around
from pages import CHECKOUT, fill

BUILT = Path(os.environ["BUILT"])
IS_LONG = os.environ.get("WEFTLINK_TEST_LONG", "0") != "0"

PRELUDE = """
set -euo pipefail
# scripts/test-docs has installed them.
apt() { [[ $1 == install ]] && dpkg-query --status "${@:2}" >/dev/null; }
# A reader waits for a server to start before typing the next line.
until_listening() { until [[ $(ss -Hltn) ]]; do kill -0 $!; sleep 0.05; done; }
"""
SERVER = re.compile(r"^weftlink .*serve.* &( +#.*)?$", re.M)
# The hosts that the pages name are all this one.
NETWORK = """
ip link set lo up
hostname node0
echo 127.0.0.1 localhost node0 dpu0 >hosts
mount --bind hosts /etc/hosts
mount -t tmpfs none /run
mount -t tmpfs none /dev/shm
"""


def write(path: Path, text: str) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(text)


def lay_out(prefix: Path) -> None:
    """What `make install` and pip would give, from the debug build."""
    source = CHECKOUT / "ffi/c"
    links: dict[str, Path | str] = {
        "bin/weftlink": BUILT / "weftlink",
        "bin/mpicc": "/usr/bin/mpicc.openmpi",
        "bin/mpirun": "/usr/bin/mpirun.openmpi",
        "bin/mpiexec": "/usr/bin/mpiexec.mpich",
        "bin/hydra_pmi_proxy": "/usr/bin/hydra_pmi_proxy",
        "bin/python": Path(os.environ["PYTORCH"], "bin/python"),
        "bin/torchrun": Path(os.environ["PYTORCH"], "bin/torchrun"),
        "include/weftlink.h": source / "include/weftlink.h",
        "include/weftlink-dpu": source / "include/dpu",
        "lib/libweftlink.so": "libweftlink.so.0",
        "lib/libweftlink.so.0": BUILT / "deps/libweftlink_c.so",
        "lib/cmake/weftlink/weftlink-config.cmake": source / "weftlink-config.cmake",
    }
    for name, target in links.items():
        (prefix / name).parent.mkdir(parents=True, exist_ok=True)
        (prefix / name).symlink_to(target)
    for package in "weftlink", "weftlink-dpu":
        text = (source / f"{package}.pc.in").read_text()
        write(prefix / f"lib/pkgconfig/{package}.pc", f"prefix={prefix}\nversion=0\n{text}")
    shutil.copytree(CHECKOUT / "python/weftlink", prefix / "site/weftlink")
    (prefix / "site/weftlink/_native.abi3.so").symlink_to(BUILT / "deps/libweftlink_python.so")


def compile_rust(prefix: Path) -> None:
    """Makes one program of all the Rust blocks."""
    # With the packages and features of scripts/test-programs, this builds nothing and names the libraries.
    cargo = [os.environ.get("CARGO", "cargo"), "test", "--locked", "--workspace", "--all-features", "--no-run"]
    cargo += ["--test=misuse", f"--target-dir={BUILT.parent}", "--message-format=json-render-diagnostics"]
    libraries = {
        message["target"]["name"]: file
        for message in map(json.loads, subprocess.check_output(cargo, cwd=CHECKOUT).splitlines())
        for file in message.get("filenames", [])
        if file.endswith(".rlib")
    }
    scripts = "\n".join(case.script for case in CASES.values())
    arms = "".join(f'"{name}" => {name}(),\n' for name in sorted(set(re.findall(r"\bblocks (\w+)", scripts))))
    write(prefix / "blocks.rs", fill(around("blocks.rs")).replace("// functions\n", arms))
    shutil.copy(CHECKOUT / "examples/unix-backend/src/lib.rs", prefix / "unix_backend.rs")
    # A function that no case runs is dead code.
    rustc = ["rustc", "--edition=2024", "-Dwarnings", "-Aunused-variables", "-Cstrip=debuginfo", f"-L{BUILT}/deps"]
    rustc += [f"--extern={name}={libraries[name]}" for name in ("weftlink", "tokio", "libc", "socket2")]
    subprocess.run([*rustc, prefix / "blocks.rs", "-o", prefix / "bin/blocks"], check=True, cwd=CHECKOUT)


class Blocks(unittest.TestCase):
    home: Path

    @classmethod
    def setUpClass(cls) -> None:
        cls.home = Path(tempfile.mkdtemp())
        cls.addClassCleanup(shutil.rmtree, cls.home)
        lay_out(cls.home / ".local")
        compile_rust(cls.home / ".local")

    def environment(self, case: Case, folder: Path) -> dict[str, str]:
        prefix = self.home / ".local"
        # Without its compiled files, every process would compile PyTorch's source again.
        dropped = ("WEFTLINK_", "XDG_", "PYTHONDONTWRITEBYTECODE", "MAKE")
        return {name: value for name, value in os.environ.items() if not name.startswith(dropped)} | {
            "CARGO_HOME": os.environ.get("CARGO_HOME", f"{Path.home()}/.cargo"),
            "RUSTUP_HOME": os.environ.get("RUSTUP_HOME", f"{Path.home()}/.rustup"),
            "CHECKOUT": str(CHECKOUT),
            "HOME": str(Path.home() if case.builds else self.home),
            "PATH": f"{prefix}/bin:{os.environ['PATH']}",
            "PKG_CONFIG_PATH": f"{prefix}/lib/pkgconfig",
            "PYTHONPATH": f"{prefix}/site",
            "TMPDIR": str(folder),
            "XDG_STATE_HOME": str(folder),
            "WEFTLINK_KEY_FILE": f"{folder}/key",
            "OMP_NUM_THREADS": "1",
            "OMPI_ALLOW_RUN_AS_ROOT": "1",
            "OMPI_ALLOW_RUN_AS_ROOT_CONFIRM": "1",
            "OMPI_MCA_rmaps_base_oversubscribe": "1",
            "OMPI_MCA_pml": "ob1",
        }

    def run_case(self, case: Case) -> None:
        folder = Path(tempfile.mkdtemp(dir=self.home))
        (folder / "program").symlink_to(self.home / ".local/bin/blocks")
        for name, text in case.files.items():
            write(folder / name, fill(text))
        script = SERVER.sub(r"\g<0>\nuntil_listening", fill(case.script))
        write(folder / "case.sh", PRELUDE + ("" if case.builds else NETWORK) + script)

        command = ["unshare", "--mount", "--pid", "--fork", "--mount-proc", "--kill-child"]
        command += [] if case.builds else ["--net", "--uts"]
        command += [] if os.geteuid() == 0 else ["--map-root-user"]
        command += ["timeout", "3600" if case.builds else "600", "bash", "case.sh"]
        result = subprocess.run(
            command,
            cwd=folder,
            env=self.environment(case, folder),
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            text=True,
        )
        self.assertEqual(result.returncode, 0, f"\n{script}\n{result.stdout}")
        for pattern in case.prints:
            self.assertTrue(re.search(pattern, result.stdout), f"no {pattern!r} from\n{script}\n{result.stdout}")


def as_test(case: Case) -> Callable[[Blocks], None]:
    return lambda self: self.run_case(case)


for name, case in CASES.items():
    if IS_LONG or not case.is_long:
        setattr(Blocks, f"test_{name}", as_test(case))
