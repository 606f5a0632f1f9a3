//! `weftlink flight`, on the records of real jobs.

use std::path::Path;
use std::process::Command;
use std::time::Duration;

use tempfile::TempDir;
use weftlink::{Communicator, Op};

use crate::launcher::{Launcher, run, weftlink};
use crate::printed::{Printed, fails, succeeds};

const IS_RANK: &str = "TEST_IS_RANK";

/// Four copies of the calling test, in which this runs `body` and exits.
fn job(folder: &Path, body: impl FnOnce(&Communicator) -> weftlink::Result<()>) -> Command {
    if std::env::var_os(IS_RANK).is_some() {
        let world = weftlink::init().unwrap();
        world.allreduce_in_place(&mut [0u32; 5], Op::Sum).unwrap();
        world.agree(0).unwrap();
        let _ = body(&world);
        drop(world);
        std::process::exit(0);
    }
    let mut command = run(&["-n", "4", "--keep-going", "--"]);
    command
        .arg(std::env::current_exe().unwrap())
        .env(IS_RANK, "1")
        .env("WEFTLINK_FLIGHT_DIR", folder);
    command.args(["--nocapture", "--exact", std::thread::current().name().unwrap()]);
    command
}

/// A rank needs none, and would leave it behind.
fn folder() -> Option<TempDir> {
    std::env::var_os(IS_RANK).is_none().then(|| TempDir::new().unwrap())
}

fn path(folder: &Option<TempDir>) -> &Path {
    folder.as_ref().map_or(Path::new(""), TempDir::path)
}

#[track_caller]
fn assert_report(body: impl FnOnce(&Communicator) -> weftlink::Result<()>, parts: &[&str]) {
    let folder = folder();
    Printed::by(&mut job(path(&folder), body));
    let report = succeeds(weftlink("flight").env("WEFTLINK_FLIGHT_DIR", path(&folder)));
    parts.iter().for_each(|part| assert!(report.contains(part), "no {part:?} in:\n{report}"));
}

#[test]
fn a_death() {
    let body = |world: &Communicator| match world.rank() {
        2 => std::process::exit(9),
        0 => world.recv(&mut [0u8], 1, 0).map(drop),
        _ => world.barrier(),
    };
    let parts =
        ["3 of 4 ranks wrote", "rank 2:\n  no record", "failed in barrier", "culprit: rank 2 died"];
    assert_report(body, &parts);
}

#[test]
fn a_mismatch() {
    let body = |world: &Communicator| {
        world.allreduce_in_place(&mut [0u32], if world.rank() == 1 { Op::Max } else { Op::Sum })
    };
    let verdict = "culprit: rank 1 called allreduce (max) of 1 u32, but rank 0, rank 2 and rank 3 called allreduce (sum)";
    assert_report(body, &["4 of 4 ranks wrote", verdict]);
}

#[test]
fn a_timeout() {
    let body = |world: &Communicator| match world.rank() {
        3 => Ok(std::thread::sleep(Duration::from_secs(3))),
        _ => world.with_timeout(Duration::from_millis(1500)).barrier(),
    };
    assert_report(body, &["culprit: rank 3: stopped, or busy outside Weftlink"]);
}

#[test]
fn a_program_writes_one_itself() {
    let body = |world: &Communicator| {
        let _request = world.start_recv(vec![0u8], weftlink::Any, 4);
        world.write_flight_record().map(|path| assert!(path.is_file()))
    };
    let story = "rank 0, rank 1, rank 2 and rank 3:\n  was last in allreduce (sum) of 5 u32";
    assert_report(body, &[story, "waits for a message with tag 4 from any rank", "culprit: none"]);
}

#[test]
fn a_job_that_hangs_is_asked_from_outside() {
    let folder = folder();
    let job = Launcher::start(&mut job(path(&folder), |world| {
        println!("waiting");
        if world.rank() == 1 { world.recv(&mut [0u8], 0, 6).map(drop) } else { world.barrier() }
    }));
    (0..4).for_each(|_| while !job.lines(1)[0].ends_with("waiting") {});
    let report = succeeds(weftlink("flight --request").arg(path(&folder)));
    for part in
        ["4 of 4 ranks", "waits for a message with tag 6 from rank 0", "rank 1", "in a deadlock"]
    {
        assert!(report.contains(part), "no {part:?} in:\n{report}");
    }
}

#[test]
fn the_default_folder_keeps_the_latest_jobs_and_records_can_be_off() {
    let state = folder();
    let mut command =
        job(Path::new(""), |world| world.abort("a test").and_then(|()| world.barrier()));
    let jobs = path(&state).join("weftlink/flight");
    Printed::by(command.env("XDG_STATE_HOME", path(&state)).env("WEFTLINK_FLIGHT_DIR", " Off\r"));
    assert!(!jobs.exists());

    (0..40).for_each(|old| std::fs::create_dir_all(jobs.join(format!("job-{old}"))).unwrap());
    std::fs::create_dir(jobs.join("the user's own")).unwrap();
    Printed::by(command.env_remove("WEFTLINK_FLIGHT_DIR"));
    assert_eq!(std::fs::read_dir(&jobs).unwrap().count(), 32 + 1);
    assert!(
        succeeds(weftlink("flight").env("XDG_STATE_HOME", path(&state))).contains("4 of 4 ranks")
    );
}

#[test]
fn version_1_is_read_and_anything_else_is_named() {
    let folder = TempDir::new().unwrap();
    let flight = || {
        let mut command = weftlink("flight");
        command.arg(folder.path());
        command
    };
    fails(&mut flight(), 1, "there is no flight record in");
    let record = r#"{"version": 1, "job": "ab", "rank": 0, "size": 2, "host": "node", "process": 7,
        "error": {"kind": "peer-lost", "text": "gone\u001b[2J", "ranks": [1]}, "finished": [1],
        "communicators": [{"id": 1, "ranks": [{"start": 0, "end": 2}],
            "calls": [{"number": 0, "call": "barrier", "state": "failed"}]}],
        "requests": [{"waits_for": "a message from any rank", "rank": null}]}"#;
    let write = |text: &str| std::fs::write(folder.path().join("rank-0.json"), text).unwrap();
    write(record);
    let report = succeeds(&mut flight());
    assert!(
        report.contains("error: gone [2J") && report.contains("rank 1 finished too early"),
        "{report}"
    );
    for (text, words) in [
        (&record[..40], "rank-0.json: it is no flight record"),
        (&record.replace(r#""version": 1"#, r#""version": 2"#), "its format has version 2"),
        (&record.replace(r#""size": 2"#, r#""size": 99999999999"#), "out of range"),
    ] {
        write(text);
        fails(&mut flight(), 1, words);
    }
}
