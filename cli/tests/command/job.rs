//! What the subcommands share: how they get a job and a backend, and how they print.

use std::ffi::OsStr;
use std::fs::File;
use std::os::unix::ffi::OsStrExt;

use serde_json::json;

use crate::bench::document;
use crate::launcher::{shell, weftlink};
use crate::printed::{fails, succeeds};

const WITH_A_JOB: [&str; 2] = ["bench barrier", "check"];

/// As `WEFTLINK_HOST_ID`, it makes shm unavailable, and nothing else.
pub(crate) fn unreadable_host_id() -> &'static OsStr {
    OsStr::from_bytes(b"\xff")
}

#[test]
fn a_launchers_job_is_joined() {
    for arguments in ["", "-n 3"] {
        let report = document(&mut shell(3, &format!("$W bench barrier --json {arguments}")));
        assert_eq!(report["ranks"], 3);
    }
}

#[test]
fn a_number_of_ranks_that_is_not_the_launchers_is_refused() {
    for subcommand in WITH_A_JOB {
        let words = "rank 2: -n is 2, but the launcher started 3 ranks";
        fails(&mut shell(3, &format!("$W {subcommand} -n 2")), 1, words);
    }
}

#[test]
fn the_backend_option_wins_over_the_variable() {
    for (variable, option, backend) in
        [("tcp", "", "tcp"), ("shm", "--backend TCP", "tcp"), ("udp", "--backend tcp,shm", "shm")]
    {
        let arguments = format!("bench barrier --json {option}");
        for mut command in [weftlink(&arguments), shell(2, &format!("$W {arguments}"))] {
            let report = document(command.env("WEFTLINK_BACKEND", variable));
            assert_eq!(report["backends"], json!([backend]), "{command:?}");
        }
    }
}

#[test]
fn bad_values_are_refused_once() {
    let unknown = "no backend named \"udp\"; this build has: shm, tcp";
    for subcommand in WITH_A_JOB {
        fails(&mut weftlink(&format!("{subcommand} --backend udp")), 2, unknown);
        fails(&mut weftlink(&format!("{subcommand} -n 0")), 2, "must be from 1 to");
        for (name, value, words) in [
            ("WEFTLINK_BACKEND", "udp", unknown),
            ("WEFTLINK_TIMEOUT", "soon", "WEFTLINK_TIMEOUT is \"soon\""),
            ("WEFTLINK_RANK", "0", "must be set too"),
        ] {
            fails(weftlink(subcommand).env(name, value), 1, words);
        }
    }
}

#[test]
fn a_named_backend_that_is_unavailable_is_an_error() {
    for subcommand in WITH_A_JOB {
        let mut command = weftlink(&format!("{subcommand} -n 1 --backend shm"));
        command.env("WEFTLINK_DEVICES", "^memfd");
        let printed = fails(&mut command, 1, "backend shm is unavailable");
        assert!(printed.stderr.contains("WEFTLINK_DEVICES"), "{printed:?}");
    }
}

#[test]
fn a_missing_rank_is_named_at_the_timeout() {
    for subcommand in WITH_A_JOB {
        let mut command = shell(2, &format!("[ $R = 1 ] || exec $W {subcommand}"));
        let words = "rank 0: start-up timed out after 300ms waiting for rank 1";
        fails(command.env("WEFTLINK_TIMEOUT", "300ms"), 1, words);
    }
}

#[test]
fn a_closed_stdout_is_no_error_but_a_full_one_is() {
    for arguments in ["bench put", "bench atomic --json", "check --backend shm", "info"] {
        let (reader, writer) = std::io::pipe().unwrap();
        drop(reader);
        succeeds(weftlink(arguments).stdout(writer));
        let full = File::options().write(true).open("/dev/full").unwrap();
        fails(weftlink(arguments).stdout(full), 1, "cannot write to standard output");
    }
}

#[test]
fn a_misspelt_setting_gets_one_warning() {
    let words = "WEFTLINK_TIMOUT is not a setting, and is ignored; the nearest is WEFTLINK_TIMEOUT";
    fails(weftlink("bench barrier").env("WEFTLINK_TIMOUT", "5s"), 0, words);
}
