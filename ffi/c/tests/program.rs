//! Compiles `program/` against the shared library, and runs it as real jobs.

#[path = "../../../tests/common/gpu_stand_ins.rs"]
mod gpu_stand_ins;

use std::net::SocketAddr;
use std::path::Path;
use std::process::{Command, Stdio};

use socket2::{Domain, Socket, Type};
use tempfile::TempDir;

fn compile() -> TempDir {
    let (package, folder) = (Path::new(env!("CARGO_MANIFEST_DIR")), TempDir::new().unwrap());
    let library = folder.path().join("libweftlink.so.0");
    let built = std::env::current_exe().unwrap().with_file_name("libweftlink_c.so");
    std::os::unix::fs::symlink(built, &library).unwrap();
    let mut compiler = Command::new("cc");
    compiler.args(["-std=c99", "-pedantic", "-Wall", "-Wextra", "-Werror", "-pthread", "-I"]);
    let files = std::fs::read_dir(package.join("tests/program")).unwrap();
    let files = files.map(|entry| entry.unwrap().path());
    let sources = files.filter(|path| path.extension().is_some_and(|it| it == "c"));
    compiler.arg(package.join("include")).args(sources).arg(library).arg("-g");
    compiler.arg("-Wl,-rpath,$ORIGIN").arg("-o").arg(folder.path().join("program"));
    assert!(compiler.status().expect("a C compiler named cc").success());
    folder
}

fn prepared(mut command: Command) -> Command {
    command.env_clear().env("WEFTLINK_TIMEOUT", "60").stdout(Stdio::piped()).stderr(Stdio::piped());
    command.env("WEFTLINK_SECRET", "the secret of this test").env("WEFTLINK_FLIGHT_DIR", "off");
    command.env("PATH", std::env::var_os("PATH").unwrap_or_default());
    command
}

fn rank_of(folder: &TempDir) -> Command {
    prepared(Command::new(folder.path().join("program")))
}

fn assert_passes(backend: &str, ranks: usize, rank: impl Fn() -> Command) {
    // Bound and not listening, it keeps the port for rank 0.
    let port = Socket::new(Domain::IPV4, Type::STREAM, None).unwrap();
    port.set_reuse_address(true).unwrap();
    port.bind(&SocketAddr::from(([127, 0, 0, 1], 0)).into()).unwrap();
    let root = port.local_addr().unwrap().as_socket().unwrap().to_string();
    let start = |number: usize| {
        let mut command = rank();
        command.env("WEFTLINK_RANK", number.to_string()).env("WEFTLINK_SIZE", ranks.to_string());
        command.env("WEFTLINK_ROOT", &root);
        command.env("WEFTLINK_BACKEND", backend).spawn().unwrap()
    };
    let job: Vec<_> = (0..ranks).map(start).collect();
    let outputs: Vec<_> = job.into_iter().map(|rank| rank.wait_with_output().unwrap()).collect();
    let passed = outputs.iter().all(|it| it.status.success() && it.stdout == b"passed\n");
    assert!(passed, "{ranks} ranks on {backend}: {outputs:#?}");
}

#[test]
fn a_c_program_passes_its_checks_on_every_backend() {
    let folder = compile();
    for (backend, ranks, mode) in [
        ("shm", 1, ""),
        ("shm", 2, "single"),
        ("shm", 3, "cuda"),
        ("tcp", 2, "rocm"),
        ("tcp", 3, ""),
    ] {
        assert_passes(backend, ranks, || {
            let mut command = rank_of(&folder);
            if matches!(mode, "cuda" | "rocm") {
                command.env("LD_LIBRARY_PATH", gpu_stand_ins::folder());
            }
            command.arg(mode);
            command
        });
    }
}

#[test]
#[ignore = "needs valgrind; `make test-valgrind` runs it"]
fn valgrind_finds_nothing() {
    let folder = compile();
    for backend in ["shm", "tcp"] {
        assert_passes(backend, 2, || {
            let mut command = prepared(Command::new("valgrind"));
            command.args(["--quiet", "--error-exitcode=1", "--fair-sched=yes"]);
            command.args(["--leak-check=full", "--errors-for-leak-kinds=definite"]);
            command.arg(folder.path().join("program"));
            command
        });
    }
}

#[test]
fn a_failed_start_gives_its_code_and_names_the_value() {
    let folder = compile();
    let settings = [
        ("WEFTLINK_BACKEND", "smoke", 9),
        ("WEFTLINK_TIMEOUT", "soon", 8),
        ("WEFTLINK_LOG", "loud", 8),
    ];
    for (name, value, code) in settings {
        let output = rank_of(&folder).env(name, value).output().unwrap();
        assert_eq!(output.status.code(), Some(code));
        assert!(String::from_utf8_lossy(&output.stderr).contains(value), "{output:?}");
    }
}

#[test]
fn the_library_logs_only_when_it_is_asked_to() {
    let folder = compile();
    let line = "weftlink: info: joined a job of 1\n";
    for (level, logs) in [("", false), ("off", false), ("Warning", false), (" INFO\r", true)] {
        let output = rank_of(&folder).env("WEFTLINK_LOG", level).output().unwrap();
        assert!(output.status.success(), "{output:?}");
        assert_eq!(String::from_utf8_lossy(&output.stderr).contains(line), logs, "{level:?}");
    }
}
