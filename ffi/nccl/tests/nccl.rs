//! Compiles the C host in `host/`, and has it drive the plugin between two real processes.

#[path = "../../../tests/common/gpu_stand_ins.rs"]
mod gpu_stand_ins;
#[cfg(feature = "urma")]
#[path = "../../../tests/common/urma_stand_in.rs"]
mod urma_stand_in;

use std::ops::RangeInclusive;
use std::path::{Path, PathBuf};
use std::process::Command;
use std::sync::OnceLock;

const VERSIONS: RangeInclusive<u32> = 6..=12;
const PLUGIN: &str = "libnccl-net-weftlink.so";

/// Has the host, and the plugin under its installed name.
fn folder() -> &'static Path {
    static FOLDER: OnceLock<PathBuf> = OnceLock::new();
    FOLDER.get_or_init(|| {
        let this = std::env::current_exe().unwrap();
        let folder = Path::new(env!("CARGO_TARGET_TMPDIR")).join(this.file_name().unwrap());
        std::fs::create_dir_all(&folder).unwrap();
        std::fs::copy(this.with_file_name("libweftlink_nccl.so"), folder.join(PLUGIN)).unwrap();
        let sources = Path::new(env!("CARGO_MANIFEST_DIR")).join("tests/host").read_dir().unwrap();
        let sources = sources.map(|entry| entry.unwrap().path());
        let mut compiler = Command::new("cc");
        compiler.args(["-std=gnu11", "-O1", "-g", "-Wall", "-Wextra", "-Werror", "-pthread"]);
        compiler.args(sources.filter(|path| path.extension().is_some_and(|it| it == "c")));
        output_of(compiler.arg("-ldl").arg("-o").arg(folder.join("host")));
        folder
    })
}

#[track_caller]
fn output_of(command: &mut Command) -> String {
    let output = command.output().unwrap_or_else(|cause| panic!("{command:?}: {cause}"));
    let [out, err] = [&output.stdout, &output.stderr].map(|bytes| String::from_utf8_lossy(bytes));
    assert!(output.status.success(), "{command:?}:\n{out}{err}");
    out.into_owned()
}

fn prepare(mut command: Command, backend: &str) -> Command {
    command.env_clear().env("PATH", std::env::var_os("PATH").unwrap_or_default());
    command.env("LD_LIBRARY_PATH", folder()).env("NCCL_NET_PLUGIN", "weftlink");
    command.env("NCCL_SOCKET_IFNAME", "lo");
    if !backend.is_empty() {
        command.env("WEFTLINK_BACKEND", backend);
    }
    command
}

fn host(backend: &str, version: u32) -> Command {
    let mut command = prepare(Command::new(folder().join("host")), backend);
    command.arg(version.to_string());
    command
}

/// Every version in the long run.
fn sample(versions: &[u32]) -> Vec<u32> {
    let is_long =
        std::env::var_os("WEFTLINK_TEST_LONG").is_some_and(|it| !it.is_empty() && it != "0");
    if is_long { VERSIONS.collect() } else { versions.to_vec() }
}

#[track_caller]
fn assert_passes_all(command: &mut Command) {
    assert!(output_of(command).ends_with(" death: passed\n"));
}

#[test]
fn every_version_keeps_every_rule_on_shm() {
    for version in VERSIONS {
        // Progress must not depend on the plugin's thread.
        let thread = if version % 2 == 0 { "off" } else { "on" };
        assert_passes_all(host("shm", version).env("WEFTLINK_NCCL_THREAD", thread));
    }
}

#[test]
fn on_tcp() {
    for version in sample(&[6, 12]) {
        let secret = if version % 2 == 1 || version == 6 { "the secret of this test" } else { "" };
        assert_passes_all(host("tcp", version).env("WEFTLINK_SECRET", secret));
    }
}

#[test]
fn peers_on_one_host_take_shared_memory() {
    output_of(host("", 12).env("WEFTLINK_DEVICES", "lo").args(["connecting", "sizes"]));
}

#[test]
fn with_memory_of_the_cuda_stand_in() {
    let libraries = std::env::join_paths([folder(), &gpu_stand_ins::folder()]).unwrap();
    for (backend, buffers) in [("shm", "auto"), ("tcp", "on")] {
        let mut command = host(backend, 12);
        command.env("LD_LIBRARY_PATH", &libraries).env("WEFTLINK_NCCL_GPU_BUFFERS", buffers);
        output_of(command.arg("gpu"));
    }
}

#[cfg(feature = "ofi")]
#[test]
fn on_libfabric() {
    for version in sample(&[11]) {
        assert_passes_all(host("ofi", version).env("FI_PROVIDER", "tcp"));
    }
}

#[cfg(feature = "urma")]
fn urma_host(version: u32) -> Command {
    let mut command = host("urma", version);
    let release = urma_stand_in::RELEASES[version as usize % urma_stand_in::RELEASES.len()];
    command.env("WEFTLINK_URMA_LIBRARY", urma_stand_in::stand_in(release));
    command.env("URMA_STAND_IN_DEVICES", "udma0,udma1").env("WEFTLINK_DEVICES", "udma0,udma1");
    command
}

#[cfg(feature = "urma")]
#[test]
fn on_two_rails_of_the_urma_stand_in() {
    for version in sample(&[12]) {
        assert_passes_all(&mut urma_host(version));
    }
}

#[cfg(feature = "urma")]
#[test]
fn a_rail_of_the_urma_stand_in_fails_and_returns() {
    let control = tempfile::NamedTempFile::new().unwrap();
    let mut command = urma_host(9);
    command.env("URMA_STAND_IN_CONTROL", control.path()).env("WEFTLINK_RAIL_TIMEOUT", "1s");
    command.env("HOST_FAULT", r#"echo port-down udma0 >>"$URMA_STAND_IN_CONTROL""#);
    command.env("HOST_REPAIR", r#"echo port-up udma0 >>"$URMA_STAND_IN_CONTROL""#);
    output_of(command.arg("rail"));
}

#[test]
fn a_malformed_setting_fails_init_and_is_named() {
    for (name, value) in [
        ("WEFTLINK_BACKEND", "smoke"),
        ("WEFTLINK_TIMEOUT", "soon"),
        ("WEFTLINK_FAILOVER", "maybe"),
        ("WEFTLINK_NCCL_THREAD", "maybe"),
        ("WEFTLINK_NCCL_GPU_BUFFERS", "maybe"),
        ("NCCL_SOCKET_IFNAME", "pigeon0"),
    ] {
        let output = host("shm", 12).env(name, value).output().unwrap();
        let log = String::from_utf8_lossy(&output.stderr);
        assert!(!output.status.success() && log.contains("init: ") && log.contains(value), "{log}");
    }
}

#[test]
fn the_library_exports_the_tables_alone_and_links_no_vendor_library() {
    let plugin = folder().join(PLUGIN);
    let symbols = output_of(Command::new("nm").args(["-D", "--defined-only", "-j"]).arg(&plugin));
    let mut expected = Vec::from_iter(VERSIONS.map(|version| format!("ncclNetPlugin_v{version}")));
    expected.sort();
    assert_eq!(Vec::from_iter(symbols.lines()), expected);

    let dynamic = output_of(Command::new("readelf").arg("-d").arg(&plugin));
    assert!(dynamic.contains("NODELETE"), "{dynamic}");
    let system = ["[libc.", "[libm.", "[libdl.", "[libpthread.", "[librt.", "[libgcc_s.", "[ld-"];
    for line in dynamic.lines().filter(|line| line.contains("(NEEDED)")) {
        assert!(system.iter().any(|name| line.contains(name)), "{line}");
    }
}

#[test]
#[ignore = "needs valgrind; `make test-valgrind` runs it"]
fn valgrind_finds_nothing() {
    for (backend, version) in [("shm", 12), ("tcp", 7)] {
        let mut command = prepare(Command::new("valgrind"), backend);
        command.args(["--quiet", "--error-exitcode=1", "--exit-on-first-error=yes"]);
        command.args(["--fair-sched=yes", "--leak-check=full", "--show-leak-kinds=definite"]);
        command.args(["--errors-for-leak-kinds=definite"]).env("WEFTLINK_TEST_SCALE", "20");
        assert_passes_all(command.arg(folder().join("host")).arg(version.to_string()));
    }
}
