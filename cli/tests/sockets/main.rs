//! `weftlink sockets`, on the C programs in `programs/`. `scripts/test-sockets` has the real servers.

#[allow(dead_code)]
#[path = "../../../tests/common/mod.rs"]
mod common;
#[allow(dead_code)]
#[path = "../command/launcher.rs"]
mod launcher;
#[path = "../command/printed.rs"]
mod printed;

mod behaviour;
mod options;

use std::path::{Path, PathBuf};
use std::process::Command;
use std::sync::LazyLock;

/// It has the programs, and stands in for the user's cache.
static FOLDER: LazyLock<PathBuf> = LazyLock::new(|| {
    let this = std::env::current_exe().unwrap();
    let folder = Path::new(env!("CARGO_TARGET_TMPDIR")).join(this.file_name().unwrap());
    std::fs::create_dir_all(&folder).unwrap();
    for sources in [&["differential"][..], &["many"], &["cases", "escapes", "waits", "faults"]] {
        let mut compiler = Command::new("cc");
        compiler.current_dir(Path::new(env!("CARGO_MANIFEST_DIR")).join("tests/sockets/programs"));
        compiler.args(["-std=gnu11", "-O1", "-g", "-Wall", "-Wextra", "-pthread", "common.c"]);
        compiler.args(sources.iter().map(|name| format!("{name}.c")));
        let printed = printed::Printed::by(compiler.arg("-o").arg(folder.join(sources[0])));
        assert_eq!(printed.code, Some(0), "{}", printed.stderr);
    }
    folder
});

/// One of the programs with its arguments, on the kernel's TCP.
fn plain(line: &str) -> Command {
    let (name, arguments) = line.split_once(' ').unwrap_or((line, ""));
    let mut command = Command::new(FOLDER.join(name));
    command.args(arguments.split_whitespace()).current_dir(&*FOLDER);
    command
}

/// `weftlink sockets` with these arguments, separated by spaces.
fn sockets(arguments: &str) -> Command {
    let mut command = launcher::weftlink(&format!("sockets {arguments}"));
    command.current_dir(&*FOLDER).env("XDG_CACHE_HOME", &*FOLDER);
    command.env("WEFTLINK_SECRET", "the secret of these tests");
    command
}

/// One of the programs, which fails unless its connections reach the fast path.
fn accelerated(options: &str, line: &str) -> Command {
    let mut command = sockets(&format!("{options} -- ./{line}"));
    command.env("EXPECT_FAST_PATH", "1");
    command
}
