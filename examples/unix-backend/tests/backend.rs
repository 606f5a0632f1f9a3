//! What every backend should pass: the conformance suite, and a job.

use std::net::TcpListener;
use std::process::{Command, Stdio};

use unix_backend::Unix;
use weftlink::transport::Options;
use weftlink::transport::conformance::{self, Alone};

#[test]
fn it_conforms() {
    let report = conformance::run(&Unix, &Options::default(), &mut Alone, &mut |_| {}).unwrap();
    assert!(report.passed(), "{report}");
}

#[test]
fn three_processes_run_an_allreduce() {
    let root = TcpListener::bind("127.0.0.1:0").unwrap().local_addr().unwrap();
    let ranks = ["0", "1", "2"].map(|rank| {
        let mut command = Command::new(env!("CARGO_BIN_EXE_unix-backend"));
        command.env("WEFTLINK_RANK", rank).env("WEFTLINK_SIZE", "3");
        command.env("WEFTLINK_ROOT", root.to_string()).env("WEFTLINK_TIMEOUT", "60s");
        command.env("WEFTLINK_SECRET", "only for this test on loopback");
        command.stdout(Stdio::piped()).spawn().unwrap()
    });
    for output in ranks.map(|rank| rank.wait_with_output().unwrap()) {
        assert!(output.status.success(), "{output:?}");
        assert_eq!(String::from_utf8_lossy(&output.stdout), "the total is 600000, by unix\n");
    }
}
