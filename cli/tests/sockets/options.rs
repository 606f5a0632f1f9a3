//! The command's options, its report, and where it keeps the library.

use std::fs::{self, Permissions};
use std::os::unix::fs::PermissionsExt;
use std::path::Path;
use std::process::Command;

use tempfile::TempDir;

use crate::printed::{Printed, fails, succeeds};
use crate::{FOLDER, accelerated, sockets};

/// The lines for the connections that have carried 64 KiB.
fn report_of(command: &mut Command) -> Vec<String> {
    let printed = Printed::by(command);
    assert_eq!(printed.code, Some(0), "{printed:?}");
    let is_busy = |line: &&str| count(line, "fast_sent") + count(line, "tcp_sent") >= 65536;
    printed.stderr.lines().filter(is_busy).map(str::to_owned).collect()
}

fn count(line: &str, name: &str) -> u64 {
    let value = line.split(' ').find_map(|word| word.strip_prefix(name)?.strip_prefix('='));
    value.unwrap_or_else(|| panic!("no {name} in {line}")).parse().unwrap()
}

#[test]
fn the_report_counts_the_bytes_on_each_path() {
    let lines = report_of(&mut accelerated("--report --ports 1-65535", "many idle 1"));
    let [one, other] = &lines[..] else { panic!("{lines:?}") };
    for (sender, receiver) in [(one, other), (other, one)] {
        assert!(sender.contains(" path=shm ") && count(sender, "fast_sent") > 65536, "{sender}");
        assert_eq!(count(sender, "fast_sent"), count(receiver, "fast_received"));
        assert_eq!(count(sender, "tcp_sent"), count(receiver, "tcp_received"));
    }
}

#[test]
fn the_report_says_why_a_connection_is_not_accelerated() {
    for (options, reason) in
        [("--after 0 --ports 1,2", "--ports lists neither"), ("--after 1000", "see --after")]
    {
        let lines = report_of(&mut sockets(&format!("--report {options} ./many idle 1")));
        assert_eq!(lines.len(), 2);
        assert!(
            lines.iter().all(|it| it.contains("path=kernel") && it.contains(reason)),
            "{lines:?}"
        );
    }
    for (case, reason) in [
        ("splice", "(the program uses splice)"),
        ("splice", "(the peer has returned it to TCP)"),
        ("raw_calls_at_first", "calls that a preload library cannot see"),
        ("no_descriptor_left", "(set-up failed: Too many open files"),
        ("escape_after_the_peer_has_closed", "(it was reset, because the peer could not take"),
    ] {
        fails(&mut accelerated("--report", &format!("cases {case}")), 0, reason);
    }
}

#[test]
fn a_report_goes_to_the_end_of_its_file() {
    let folder = TempDir::new().unwrap();
    fs::write(folder.path().join("a report"), "earlier\n").unwrap();
    let mut command = sockets("");
    command.current_dir(&folder).args(["--report=a report", "sh", "-c", "cd / && \"$0\" idle 1"]);
    succeeds(command.arg(FOLDER.join("many")));
    let report = fs::read_to_string(folder.path().join("a report")).unwrap();
    assert!(
        report.starts_with("earlier\nweftlink: pid=") && report.lines().count() == 5,
        "{report}"
    );
}

#[test]
fn bad_input_is_refused_with_a_remedy() {
    for (arguments, status, words) in [
        ("--ports http true", 2, "such as 80,6379"),
        ("--buffer 1 true", 2, "a size from 4k to 1G"),
        ("--after -1 true", 2, "a number of calls"),
        ("--discovery on true", 2, "at most 256 UDP ports"),
        ("--backend udp true", 2, "no backend named"),
        ("--report=/dev/null/report true", 1, "cannot write the report to /dev/null/report"),
        ("no-such-program", 127, "check its name"),
    ] {
        fails(&mut sockets(arguments), status, words);
    }
    fails(sockets("true").env("WEFTLINK_SECRET", "short"), 1, "16 characters");
    fails(sockets("true").env("WEFTLINK_SOCKETS_PORTS", "0"), 1, "WEFTLINK_SOCKETS_PORTS is");
    let mut later = sockets("env WEFTLINK_STREAM_BUFFER=big ./many idle 1");
    fails(&mut later, 0, "from 4k to 1G; connections stay on TCP");
}

#[test]
fn the_program_keeps_its_status_and_its_own_preloads() {
    let mut command = sockets("sh -c");
    let printed =
        Printed::by(command.arg("echo $LD_PRELOAD; exit 7").env("LD_PRELOAD", "libm.so.6"));
    assert!(printed.code == Some(7) && printed.stdout.starts_with("libm.so.6:/"), "{printed:?}");
}

#[test]
fn the_library_is_stored_where_only_its_user_can_change_it() {
    let home = TempDir::new().unwrap();
    let with_cache = |name: &str| {
        let mut command = sockets("printenv LD_PRELOAD");
        command.env("XDG_CACHE_HOME", home.path().join(name)).env("TMPDIR", home.path());
        command
    };
    let path = succeeds(&mut with_cache("cache"));
    let path = Path::new(path.trim());
    assert_eq!(path.parent().unwrap(), home.path().join("cache/weftlink"));
    let whole = fs::read(path).unwrap();
    fs::write(path, "damaged").unwrap();
    succeeds(&mut with_cache("cache"));
    assert!(fs::read(path).unwrap() == whole);

    let elsewhere = succeeds(&mut with_cache("a space"));
    let elsewhere = Path::new(elsewhere.trim()).parent().unwrap();
    assert_eq!(elsewhere.parent().unwrap(), home.path());
    fs::set_permissions(elsewhere, Permissions::from_mode(0o777)).unwrap();
    fails(&mut with_cache("a space"), 1, "another user can change it; set XDG_CACHE_HOME");
}
